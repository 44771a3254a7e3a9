//! The server's own token: one that the user sets, or one that is made once and kept in the state folder.

use std::io;
use std::path::{Path, PathBuf};

use crate::api::{self, Error, Result};
use crate::daemon;
use crate::store::{StateFolder, read_settings};
use crate::util::atomic_file;

const VARIABLE: &str = "FUMEHOOD_TOKEN";
/// The shortest token that is accepted where other machines can make guesses.
const MIN_REMOTE_LENGTH: usize = 16;

/// Returns the token, and its file unless it comes from the environment.
pub fn find(state: &StateFolder, is_remote: bool) -> Result<(String, Option<PathBuf>)> {
    let (token, file) = match std::env::var_os(VARIABLE).filter(|token| !token.is_empty()) {
        Some(token) => (token.into_encoded_bytes(), None),
        None => {
            let token = daemon::secure_folder(&state.0).and_then(|()| read_or_create(&state.token()));
            (
                token.map_err(|error| {
                    Error::unavailable(format!(
                        "cannot keep a token in {}: {error}. Mend that, or set {VARIABLE}",
                        state.0.display()
                    ))
                })?,
                Some(state.token()),
            )
        }
    };
    let token = token.trim_ascii();
    let min_length = if is_remote { MIN_REMOTE_LENGTH } else { 1 };
    if token.len() < min_length || !token.iter().all(u8::is_ascii_graphic) {
        let source = file.map_or(VARIABLE.into(), |file| file.display().to_string());
        return Err(Error::invalid(format!(
            "the token in {source} must be printable ASCII with no space, and {MIN_REMOTE_LENGTH} characters or more beyond loopback"
        )));
    }
    Ok((String::from_utf8_lossy(token).into(), file))
}

fn read_or_create(file: &Path) -> io::Result<Vec<u8>> {
    if !file.exists() {
        let token = api::random_secret().map_err(io::Error::other)?;
        // If another server was first, its token is the one that is read.
        atomic_file::write_if_absent(file, format!("{token}\n").as_bytes())?;
    }
    read_settings(file)
}
