//! The server's own token: the user's own, or one that is made once and kept in the state folder.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::api::{self, Error, Result};
use crate::daemon;
use crate::store::{StateFolder, read_settings};

const VARIABLE: &str = "FUMEHOOD_TOKEN";
/// Where other machines can make guesses.
const SHORTEST_REMOTE: usize = 16;

/// With its file, if it has one.
pub fn find(state: &StateFolder, is_remote: bool) -> Result<(String, Option<PathBuf>)> {
    let (token, file) = match std::env::var_os(VARIABLE).filter(|token| !token.is_empty()) {
        Some(token) => (token.into_encoded_bytes(), None),
        None => {
            let token = daemon::secure_folder(&state.0).and_then(|()| kept(&state.token()));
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
    let (token, shortest) = (token.trim_ascii(), if is_remote { SHORTEST_REMOTE } else { 1 });
    if token.len() < shortest || !token.iter().all(u8::is_ascii_graphic) {
        let source = file.map_or(VARIABLE.into(), |file| file.display().to_string());
        return Err(Error::invalid(format!(
            "the token in {source} must be printable ASCII with no space, and {SHORTEST_REMOTE} characters or more beyond loopback"
        )));
    }
    Ok((String::from_utf8_lossy(token).into(), file))
}

fn kept(file: &Path) -> io::Result<Vec<u8>> {
    if !file.exists() {
        let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        writeln!(draft, "{}", api::random_secret().map_err(io::Error::other)?)?;
        draft.as_file().sync_all()?;
        // Another server may have been first.
        let _ = draft.persist_noclobber(file);
    }
    read_settings(file)
}
