//! Writes what the user has approved for always into their config file.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use super::files::read_optional;
use crate::api::{Error, Grant, Result};
use crate::policy;
use crate::util::atomic_file::AtomicFile;

/// Prepares the amended config, and returns the step that puts it in place. If the config is a link, it stays a link.
pub fn draft(config: &Path, grants: &[Grant]) -> Result<impl FnOnce() -> Result<()> + use<>> {
    let amended =
        policy::with_grants(&config.to_string_lossy(), &read_optional(config)?.unwrap_or_default(), grants)?;
    let shown = config.display().to_string();
    let failed = move |error: io::Error| {
        Error::unavailable(format!(
            "cannot write to {shown}: {error}. Mend that, or approve it for less than always"
        ))
    };
    let file = write_draft(config, &amended).map_err(&failed)?;
    Ok(move || file.commit().map(drop).map_err(failed))
}

fn write_draft(config: &Path, text: &str) -> io::Result<AtomicFile> {
    let target = config.canonicalize().unwrap_or_else(|_| config.into());
    let mut draft = AtomicFile::create(&target)?;
    if let Ok(old) = fs::metadata(&target) {
        if !old.is_file() || old.permissions().readonly() {
            return Err(io::Error::other("it is not a file that may be changed"));
        }
        draft.file().set_permissions(old.permissions())?;
    }
    draft.write_all(text.as_bytes())?;
    draft.file().sync_all()?;
    Ok(draft)
}
