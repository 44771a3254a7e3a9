//! A `/` that the sandbox's user owns.
//!
//! Whatever an image says, a node makes that folder root's. Nothing new could be made there, and under gVisor dpkg
//! would fail on every package: it removes `/usr.dpkg-tmp`, and is refused before it learns that there is none.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags};

use crate::guest::layout::{Grafts, mount_points};

/// It is among the container's files, so what is written there counts as any other write does.
const TOP: &str = "/.fumehood/top";

/// It needs a mount namespace of its own.
pub fn take() -> io::Result<Grafts> {
    let (mounted, top, mut grafts) = (mount_points()?, Path::new(TOP), Grafts::default());
    fs::create_dir(top)?;
    rustix::mount::mount_bind(top, top)?;
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        let (kind, old, new) = (entry.file_type()?, entry.path(), top.join(entry.file_name()));
        if kind.is_symlink() {
            let target = fs::read_link(&old)?;
            symlink(&target, new)?;
            grafts.links.insert(old, target);
            continue;
        }
        if kind.is_dir() { fs::create_dir(&new) } else { File::create(&new).map(drop) }?;
        match top.starts_with(&old) {
            true => rustix::mount::mount_bind(&old, new)?,
            false => rustix::mount::mount_bind_recursive(&old, new)?,
        }
        grafts.bound.extend((!mounted.contains(&old)).then_some(old));
    }
    std::env::set_current_dir(top)?;
    rustix::process::pivot_root(".", &TOP[1..])?;
    std::env::set_current_dir("/")?;
    rustix::mount::unmount(top, UnmountFlags::DETACH)?;
    // Or each new file would have a second name.
    rustix::mount::mount("tmpfs", top, "tmpfs", MountFlags::RDONLY, c"")?;
    Ok(grafts)
}
