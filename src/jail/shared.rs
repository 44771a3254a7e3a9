//! The user's own folder as the workspace, with some of it read-only and some covered.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags};
use serde::{Deserialize, Serialize};

use super::mount::hide;
use super::mount_point::path_of;
use crate::sys;

const CLONE: OpenTreeFlags =
    OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC).union(OpenTreeFlags::AT_RECURSIVE);

#[derive(Debug, Serialize, Deserialize)]
pub struct Shared {
    pub folder: PathBuf,
    /// The paths to make read-only and to hide. Both kinds are relative to `folder`, and not always UTF-8.
    pub sealed: Vec<Vec<u8>>,
    pub hidden: Vec<Vec<u8>>,
}

impl Shared {
    /// Hides and makes read-only the listed paths, in the folder as it is mounted `at`. The folder may be changing, so
    /// no link in it is followed.
    pub fn protect(&self, at: &Path) -> io::Result<()> {
        let top = File::open(at)?;
        let each = |paths: &[Vec<u8>], work: fn(OwnedFd) -> io::Result<()>| {
            paths.iter().try_for_each(|path| {
                let path = std::ffi::OsString::from_vec(path.clone());
                let beneath = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
                match rustix::fs::openat2(&top, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), beneath)
                {
                    Err(Errno::NOENT | Errno::LOOP) => Ok(()),
                    place => work(place?),
                }
            })
        };
        // A folder that could be renamed would take the protected mounts along, and leave their paths free.
        let all = self.sealed.iter().chain(&self.hidden);
        let above = all.flat_map(|path| {
            (0..path.len()).filter(|&end| path[end] == b'/').map(|end| path[..end].to_vec())
        });
        each(&Vec::from_iter(BTreeSet::from_iter(above)), |place| bind(place, MountAttrFlags::empty()))?;
        each(&self.hidden, |place| hide(&path_of(&place), MountFlags::RDONLY))?;
        each(&self.sealed, |place| bind(place, MountAttrFlags::MOUNT_ATTR_RDONLY))
    }
}

/// Bind-mounts a path onto itself, with these restrictions.
fn bind(place: OwnedFd, restrictions: MountAttrFlags) -> io::Result<()> {
    let tree = rustix::mount::open_tree(&place, "", CLONE | OpenTreeFlags::AT_EMPTY_PATH)?;
    sys::restrict_mount(tree.as_fd(), restrictions.bits(), sys::MountScope::Recursive)?;
    let both = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", place, "", both)?)
}
