//! The user's store of the files of Git LFS.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::UserGit;
use crate::api::{Error, Result};
use crate::util::atomic_file::AtomicFile;
use crate::workspace::Blob;
use crate::workspace::lfs::Pointer;

pub const FILTER: &str = "lfs";

impl Pointer {
    pub(super) fn on_host(&self, git: &UserGit) -> PathBuf {
        let store = git.repository.config.get("lfs.storage").unwrap_or("lfs");
        git.repository.shared.join(store).join(self.path())
    }

    /// Puts the file in the user's store. The caller has checked its hash.
    pub(super) fn store(&self, git: &UserGit, content: &Blob) -> Result<()> {
        let path = self.on_host(git);
        let write = || {
            path.parent().map_or(Ok(()), |folder| make_folders(git, folder))?;
            let file = AtomicFile::create(&path)?;
            content.write_to(file.file())?;
            file.file().set_permissions(Permissions::from_mode(0o644))?;
            file.commit().and_then(|_| git.give_to_owner(&path))
        };
        write().map_err(|error| {
            Error::unavailable(format!(
                "no branch was changed, since {} cannot be written: {error}",
                path.display()
            ))
        })
    }
}

fn make_folders(git: &UserGit, folder: &Path) -> io::Result<()> {
    if !folder.exists() {
        folder.parent().map_or(Ok(()), |above| make_folders(git, above))?;
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        git.give_to_owner(folder)?;
    }
    Ok(())
}
