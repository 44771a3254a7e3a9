//! Finds the files that the sandbox's processes have open for writing.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub struct WrittenFiles(BTreeSet<(u64, u64)>);

impl WrittenFiles {
    /// A process that has ended meanwhile, or is another user's, is passed over.
    pub fn find() -> Self {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_process =
            |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
        let links =
            list("/proc".into()).filter(is_process).flat_map(|process| list(process.path().join("fd")));
        // The mode of a descriptor's link shows how it was opened.
        let written = links.filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0));
        let files = written.filter_map(|link| fs::metadata(link.path()).ok()).filter(Metadata::is_file);
        Self(files.map(|file| (file.dev(), file.ino())).collect())
    }

    pub fn has(&self, file: &Metadata) -> bool {
        self.0.contains(&(file.dev(), file.ino()))
    }
}
