//! Git LFS: its pointers, and the user's store of the files that they stand for.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest as _, Sha256};

use super::UserGit;
use crate::api::{Digest, Error, Result};
use crate::util::atomic_file::AtomicFile;
use crate::workspace::Blob;

pub const FILTER: &str = "lfs";
/// The format allows no larger pointer.
pub const MAX_POINTER: u64 = 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pointer {
    /// The file's SHA-256, in lower-case hex digits.
    hash: String,
}

impl Pointer {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let is_pointer = text.starts_with(b"version https://git-lfs") && text.len() as u64 <= MAX_POINTER;
        let hash = str::from_utf8(text).ok()?.lines().find_map(|line| line.strip_prefix("oid sha256:"))?;
        let is_hash =
            hash.len() == 64 && hash.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        (is_pointer && is_hash).then(|| Self { hash: hash.into() })
    }

    pub fn of(blob: &Blob) -> Option<Self> {
        Self::parse(&(blob.size() <= MAX_POINTER).then(|| blob.read_start())?.ok()?)
    }

    pub fn stands_for(&self, content: &Blob) -> Result<bool> {
        let mut hash = Sha256::new();
        content.chunks().try_for_each(|chunk| chunk.map(|chunk| hash.update(chunk)))?;
        Ok(Digest::from_sha256(hash.finalize().into()).hex() == self.hash)
    }

    /// Returns the file's place in a store.
    pub fn path(&self) -> PathBuf {
        ["objects", &self.hash[..2], &self.hash[2..4], &self.hash].iter().collect()
    }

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
