//! Measuring and removing a folder that a sandbox has written.
//!
//! The folder is hostile and may change meanwhile, so both walks go by directory handle, follow no link
//! and bound their depth.

mod epoch;
pub mod quota;
mod usage;

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

pub use self::epoch::{Epoch, change_time, coarse_now};
pub use self::usage::{Usage, commands};

/// The deepest nesting that is walked. It bounds the stack and the open descriptors.
const MAX_DEPTH: usize = 256;

pub fn open_folder(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

/// Lists the names in a folder, without `.` and `..`.
pub fn names(folder: impl AsFd) -> impl Iterator<Item = CString> {
    let entries = Dir::read_from(folder).into_iter().flatten().map_while(Result::ok);
    entries.map(|entry| entry.file_name().to_owned()).filter(|name| ![c".", c".."].contains(&name.as_c_str()))
}

/// Removes a folder whatever its modes and depth. Nothing may be writing to it.
pub fn remove(path: &Path) -> io::Result<()> {
    let top = match open_folder(CWD, path) {
        Err(Errno::NOENT) => return Ok(()),
        top => top?,
    };
    let mut removal = Removal { top: top.as_fd(), hoisted: 0 };
    loop {
        let hoisted = removal.hoisted;
        removal.empty(top.as_fd(), 0)?;
        if removal.hoisted == hoisted {
            return Ok(ignore_missing(rustix::fs::rmdir(path))?);
        }
    }
}

struct Removal<'a> {
    top: BorrowedFd<'a>,
    /// The number of folders that were too deep, and were moved to the top for a later pass.
    hoisted: u64,
}

impl Removal<'_> {
    fn empty(&mut self, folder: BorrowedFd<'_>, depth: usize) -> rustix::io::Result<()> {
        names(folder).try_for_each(|name| match rustix::fs::unlinkat(folder, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => ignore_missing(self.remove_folder(folder, &name, depth)),
            result => ignore_missing(result),
        })
    }

    fn remove_folder(&mut self, parent: BorrowedFd<'_>, name: &CStr, depth: usize) -> rustix::io::Result<()> {
        rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty())?;
        if depth == MAX_DEPTH {
            self.hoisted += 1;
            let inode = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_ino;
            return rustix::fs::renameat(parent, name, self.top, format!("deep-{inode}"));
        }
        self.empty(open_folder(parent, name)?.as_fd(), depth + 1)?;
        rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
    }
}

/// Takes a missing file as success, since a shim and a new daemon may both be removing the same leftovers.
fn ignore_missing(result: rustix::io::Result<()>) -> rustix::io::Result<()> {
    if result == Err(Errno::NOENT) { Ok(()) } else { result }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn measure(path: &Path) -> Usage {
        let mut usage = Usage::default();
        usage.add_folder(open_folder(CWD, path).unwrap().as_fd());
        usage
    }

    #[test]
    fn hard_links_count_once_and_symlinks_are_not_followed() {
        let scratch = tempfile::tempdir().unwrap();
        let inside = scratch.path().join("inside");
        fs::create_dir(&inside).unwrap();
        fs::write(scratch.path().join("outside"), vec![1; 4 << 20]).unwrap();
        fs::write(inside.join("a"), vec![1; 1 << 20]).unwrap();
        fs::hard_link(inside.join("a"), inside.join("b")).unwrap();
        symlink("..", inside.join("up")).unwrap();
        assert!((1..2 << 20).contains(&measure(&inside).bytes));
    }

    #[test]
    fn removal_copes_with_depth_and_modes_and_stays_inside() {
        let scratch = tempfile::tempdir().unwrap();
        let inside = scratch.path().join("inside");
        let canary = scratch.path().join("canary");
        fs::create_dir_all(inside.join("locked/child")).unwrap();
        fs::set_permissions(inside.join("locked"), fs::Permissions::from_mode(0o0)).unwrap();
        fs::write(&canary, "alive").unwrap();
        symlink(scratch.path(), inside.join("out")).unwrap();
        let mut folder = open_folder(CWD, &inside).unwrap();
        for _ in 0..3000 {
            rustix::fs::mkdirat(&folder, "d", Mode::RWXU).unwrap();
            folder = open_folder(&folder, "d").unwrap();
        }
        assert!(measure(&inside).too_deep);
        remove(&inside).unwrap();
        assert!(!inside.exists());
        assert!(canary.exists());
    }
}
