//! The bearer token: the user's own, or one that is made once and kept in the state folder.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::api::{Digest, Door, Error, Result};
use crate::daemon;
use crate::store::{StateFolder, read_settings};

const VARIABLE: &str = "FUMEHOOD_TOKEN";
/// Where other machines can make guesses.
const SHORTEST_REMOTE: usize = 16;

/// With its file, if it has one.
pub fn find(is_remote: bool) -> Result<(String, Option<PathBuf>)> {
    let (token, file) = match std::env::var_os(VARIABLE).filter(|token| !token.is_empty()) {
        Some(token) => (token.into_encoded_bytes(), None),
        None => {
            let state = StateFolder(daemon::surroundings(Door::Http)?.0);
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
        let (mut secret, mut draft) =
            ([0; 32], tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?);
        getrandom::fill(&mut secret).map_err(|error| io::Error::other(error.to_string()))?;
        writeln!(draft, "{}", Digest::from_sha256(secret).hex())?;
        draft.as_file().sync_all()?;
        // Another server may have been first.
        let _ = draft.persist_noclobber(file);
    }
    read_settings(file)
}
