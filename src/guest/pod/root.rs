//! A `/` that the sandbox's user owns.
//!
//! Whatever an image says, a node makes that folder root's. Nothing new could be made there, and under gVisor dpkg
//! would fail on every package: it removes `/usr.dpkg-tmp`, and is refused before it learns that there is none.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags};

use crate::guest::layout::{RootEntries, mount_points};

/// The folder that becomes `/`. It is among the container's files, so what is written there counts as any other write
/// does.
const NEW_ROOT: &str = "/.fumehood/top";

/// Builds the new `/` from bind mounts of the old one's entries, and pivots into it. The process needs a mount
/// namespace of its own.
pub fn pivot_to_owned_root() -> io::Result<RootEntries> {
    let mounted = mount_points()?;
    let new_root = Path::new(NEW_ROOT);
    let mut root_entries = RootEntries::default();
    fs::create_dir(new_root)?;
    rustix::mount::mount_bind(new_root, new_root)?;
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        let kind = entry.file_type()?;
        let old = entry.path();
        let new = new_root.join(entry.file_name());
        if kind.is_symlink() {
            let target = fs::read_link(&old)?;
            symlink(&target, new)?;
            root_entries.links.insert(old, target);
            continue;
        }
        if kind.is_dir() { fs::create_dir(&new) } else { File::create(&new).map(drop) }?;
        if new_root.starts_with(&old) {
            rustix::mount::mount_bind(&old, new)?
        } else {
            rustix::mount::mount_bind_recursive(&old, new)?
        }
        root_entries.bound.extend((!mounted.contains(&old)).then_some(old));
    }
    std::env::set_current_dir(new_root)?;
    rustix::process::pivot_root(".", &NEW_ROOT[1..])?;
    std::env::set_current_dir("/")?;
    rustix::mount::unmount(new_root, UnmountFlags::DETACH)?;
    // The folder is covered, or each new file would have a second name.
    rustix::mount::mount("tmpfs", new_root, "tmpfs", MountFlags::RDONLY, c"")?;
    Ok(root_entries)
}
