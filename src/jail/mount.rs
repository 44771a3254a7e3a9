//! Single mount operations: detaching a tree of the host's, attaching it to the new root, and hiding a path.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, FileType};
use rustix::mount::{MountAttrFlags, MountFlags, MoveMountFlags, OpenTreeFlags};

use super::mount_point;
use crate::sys;
use crate::wire::{SetupError, Step};

/// The flags of each file system that is mounted for a sandbox.
pub(super) const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Clones the mount tree at a path of the host, and sets `attributes` on all of the clone.
pub fn detach(host: &Path, attributes: MountAttrFlags) -> Result<OwnedFd, SetupError> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(CWD, host, flags).step(format_args!("open {}", host.display()))?;
    sys::restrict_mount(tree.as_fd(), attributes.bits(), sys::MountScope::Recursive)
        .step(format_args!("restrict {}", host.display()))?;
    Ok(tree)
}

/// Returns whether the path cannot be reached. What this user cannot find now, with every capability, it never will.
pub(super) fn is_inaccessible(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
}

/// Mounts a detached tree. `at` is a path in the working folder, as if that folder were `/`.
pub(super) fn attach(tree: OwnedFd, at: &Path) -> io::Result<()> {
    let place = match FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode) {
        FileType::Directory => mount_point::folder(at)?,
        _ => mount_point::file(at)?,
    };
    let both = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", place, "", both)?)
}

/// Covers a folder with an empty one that has these flags, and anything else with /dev/null.
pub(super) fn hide(at: &Path, flags: MountFlags) -> io::Result<()> {
    match fs::metadata(at) {
        Ok(found) if found.is_dir() => {
            Ok(rustix::mount::mount("tmpfs", at, "tmpfs", NOSUID_NODEV | flags, c"mode=755")?)
        }
        Ok(_) => Ok(rustix::mount::mount_bind("/dev/null", at)?),
        Err(error) if is_inaccessible(&error) => Ok(()),
        Err(error) => Err(error),
    }
}
