//! Replaces a file in one step. After a crash or a power cut the file is wholly old or wholly new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A file's next content, in a temporary file beside it. Dropping it leaves the file as it was.
pub struct AtomicFile {
    draft: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// Creates the file's folder if that is missing. Only the owner may read the new file.
    pub fn create(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let folder = folder_of(&path)?;
        fs::create_dir_all(folder)?;
        Ok(Self { draft: NamedTempFile::new_in(folder)?, path })
    }

    pub fn file(&self) -> &File {
        self.draft.as_file()
    }

    /// Syncs the content, renames it over the file, and syncs the folder.
    pub fn commit(self) -> io::Result<File> {
        self.file().sync_all()?;
        let file = self.draft.persist(&self.path)?;
        sync_folder(folder_of(&self.path)?).map(|()| file)
    }

    /// Commits only if there is no such file yet. Returns whether it did.
    pub fn commit_if_absent(self) -> io::Result<bool> {
        self.file().sync_all()?;
        match self.draft.persist_noclobber(&self.path) {
            Ok(_) => sync_folder(folder_of(&self.path)?).map(|()| true),
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(failure) => Err(failure.error),
        }
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.draft.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.draft.flush()
    }
}

/// Replaces a file with this content.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write_all(content)?;
    file.commit().map(drop)
}

/// Creates a file with this content unless it exists. Returns whether it did.
pub fn write_if_absent(path: &Path, content: &[u8]) -> io::Result<bool> {
    let mut file = AtomicFile::create(path)?;
    file.write_all(content)?;
    file.commit_if_absent()
}

/// Makes the names in a folder durable, where its file system can sync a folder.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}

fn folder_of(path: &Path) -> io::Result<&Path> {
    path.parent().ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_at_the_commit_and_no_draft_stays() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/file");
        assert!(write_if_absent(&path, b"first").unwrap());
        assert!(!write_if_absent(&path, b"second").unwrap());
        AtomicFile::create(&path).unwrap().write_all(b"dropped").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"first");
        write(&path, b"last").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"last");
        assert_eq!(fs::read_dir(folder.path().join("new")).unwrap().count(), 1);
    }
}
