//! A long history's graph on disk, so that the next daemon need not read that history again.
//!
//! A file holds ids and paths, and no content. A missing or damaged file only costs time.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use super::graph::Graph;
use crate::util::atomic_file::AtomicFile;

/// This version is part of each file's name, and changes with the form of a [`Graph`].
const FORMAT: &str = "2";
const KEPT_FOR: Duration = Duration::from_hours(30 * 24);

pub struct SavedGraph(PathBuf);

impl SavedGraph {
    /// Returns the graph's file in `folder`. `top` is the host folder that the history belongs to.
    pub fn of(folder: &Path, top: &Path) -> Self {
        Self(folder.join(format!("{}.{FORMAT}", blake3::hash(top.as_os_str().as_bytes()))))
    }

    pub fn load(&self) -> Option<Graph> {
        let content = fs::read(&self.0).ok()?;
        let (hash, graph) = content.split_first_chunk()?;
        // If the time is not updated, the file is only pruned sooner.
        let _ = fs::File::open(&self.0).and_then(|file| file.set_modified(SystemTime::now()));
        (blake3::hash(graph) == *hash).then(|| postcard::from_bytes(graph).ok())?
    }

    pub fn save(&self, graph: &Graph) -> io::Result<()> {
        let content = postcard::to_stdvec(graph).map_err(io::Error::other)?;
        let mut file = AtomicFile::create(&self.0)?;
        file.write_all(blake3::hash(&content).as_bytes())?;
        file.write_all(&content)?;
        file.commit().map(drop)
    }

    /// Removes the files that have not been used for 30 days.
    pub fn prune(folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let age =
                entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if age > Some(KEPT_FOR) {
                // The next daemon tries again.
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
