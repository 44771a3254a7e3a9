//! Telling the files that an embedded sandbox shares with the host from those that it has written.
//!
//! An overlay copies a file up before the first write to it, and each folder above it too. So whatever was born before
//! the sandbox began is as the lower layer has it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use crate::wire::{Times, Timestamp, WORKDIR};

#[derive(Default)]
pub struct SharedFiles {
    /// When the sandbox began, in seconds and nanoseconds.
    pub since: (i64, i64),
    /// The overlays over the user's caches and toolchains.
    pub caches: Vec<PathBuf>,
    /// Whether the workspace is an overlay over a copy that other sandboxes have too.
    pub has_layered_workspace: bool,
    /// The dependency folders and build output in the workspace, as the host has named them.
    pub dependencies: RefCell<HashSet<PathBuf>>,
}

impl SharedFiles {
    pub fn is_dependency(&self, path: &Path) -> bool {
        let dependencies = self.dependencies.borrow();
        path.strip_prefix(WORKDIR)
            .is_ok_and(|rest| rest.ancestors().any(|above| dependencies.contains(above)))
    }

    /// Returns whether the host can supply this file, or all of this folder, so that no snapshot need hold it.
    pub fn is_from_host(&self, path: &Path, metadata: &Metadata) -> bool {
        // A hard link that is made on the host moves the change time, and leaves the birth time.
        let Timestamp { seconds, nanos } = Times::of(metadata).born;
        let is_in_cache = || self.caches.iter().any(|cache| path.starts_with(cache) && path != cache);
        (seconds, nanos) < self.since
            && (is_in_cache() || self.has_layered_workspace && self.is_dependency(path))
    }

    /// Returns whether nothing has been written, at any depth, in a folder of the workspace that has this change time.
    pub fn is_unwritten_folder(&self, changed: (i64, i64)) -> bool {
        self.has_layered_workspace && changed < self.since
    }
}

/// Returns the times of a path of the workspace. A folder is copied up first, as it would be by a later write beneath
/// it.
pub fn times(path: &Path) -> io::Result<Times> {
    let path = Path::new(WORKDIR).join(path);
    let metadata = path.metadata()?;
    if metadata.is_dir() {
        fs::set_permissions(&path, metadata.permissions())?;
    }
    path.metadata().map(|metadata| Times::of(&metadata))
}
