//! Reads one of the user's settings files, within a limit on its size.

use std::path::Path;
use std::{fs, io};

use crate::api::{Error, Result};

/// The limit is high because Claude Code keeps its history in its settings file.
const MAX_SIZE: u64 = 256 << 20;

/// Returns a file's content, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let outcome = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        Ok(found) if !found.is_file() || found.len() > MAX_SIZE => {
            Err(io::Error::other(format!("it is not a file of up to {} MiB", MAX_SIZE >> 20)))
        }
        _ => fs::read(path),
    };
    outcome.map(Some).map_err(|error| {
        Error::invalid(format!(
            "{} was left as it is: {error}. Correct that, and run this again",
            path.display()
        ))
    })
}
