//! The paths of a mounted host folder that a sandbox cannot write or cannot see.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::api::{Error, Result};
use crate::workspace::{Inspector, View};

/// Each read-only path is a mount of its own.
const MAX_SEALED: usize = 2000;

/// The paths of a folder that are read-only, and those that are covered.
#[derive(Default)]
pub struct MountGuards {
    pub folder: PathBuf,
    pub sealed: Vec<PathBuf>,
    pub hidden: Vec<PathBuf>,
    /// Each guarded file as it was at the start. While a file is open, no other file can get its number.
    pub held: Vec<(PathBuf, File)>,
}

impl MountGuards {
    pub fn of(view: &View) -> Result<Self> {
        let folder = view.source.folder.clone();
        let sealed = Vec::from_iter(Inspector::new(view).protected_paths());
        if sealed.len() > MAX_SEALED {
            return Err(Error::limit(format!(
                "over {MAX_SEALED} paths in this folder would have to be read-only. Mount a subfolder, or use the workspace_mode `copy`"
            )));
        }
        let hidden = Vec::from_iter(
            view.source.own_paths.iter().filter_map(|own| Some(own.strip_prefix(&folder).ok()?.to_owned())),
        );
        let open = |path: &Path| {
            File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
                .open(folder.join(path))
        };
        let held =
            sealed.iter().chain(&hidden).filter_map(|path| Some((path.clone(), open(path).ok()?))).collect();
        Ok(Self { folder, sealed, hidden, held })
    }

    /// Returns the paths that are no longer guarded. A file that the host replaces, as some editors do when they save, takes its mount with it.
    pub fn broken(&self) -> Vec<&PathBuf> {
        let is_replaced = |(path, held): &&(PathBuf, File)| {
            self.folder
                .join(path)
                .symlink_metadata()
                .is_ok_and(|now| held.metadata().is_ok_and(|then| now.ino() != then.ino()))
        };
        self.held.iter().filter(is_replaced).map(|(path, _)| path).collect()
    }
}
