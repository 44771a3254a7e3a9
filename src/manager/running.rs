//! Notes which sandboxes would lose their work with this daemon, so that the next daemon can put each loss on record.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::api::SandboxInfo;

/// A file that exists for as long as its sandbox runs. It is not synced, so a power cut may take it.
pub struct RunningMark(PathBuf);

impl RunningMark {
    pub fn create(folder: &Path, info: &SandboxInfo) -> Self {
        let path = folder.join(&*info.sandbox_id);
        let write = || -> io::Result<()> {
            fs::create_dir_all(folder)?;
            fs::write(&path, serde_json::to_vec(info)?)
        };
        if let Err(error) = write() {
            tracing::warn!(sandbox = %info.sandbox_id, %error, "the loss of this sandbox would not be on record");
        }
        Self(path)
    }

    pub fn delete(&self) {
        // The file is missing if it could not be written.
        fs::remove_file(&self.0).ok();
    }
}

/// Returns the sandboxes that an earlier daemon did not stop, and deletes their marks.
pub fn take_leftovers(folder: &Path) -> Vec<SandboxInfo> {
    let take = |entry: fs::DirEntry| {
        let json = fs::read(entry.path()).ok()?;
        fs::remove_file(entry.path()).ok()?;
        serde_json::from_slice(&json).ok()
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(take).collect()
}
