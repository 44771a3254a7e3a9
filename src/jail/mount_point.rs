//! Finding and making mount points in a root that is still being built.
//!
//! An image or an earlier sandbox may have put a link anywhere in that root, and the host's root is still in
//! reach. So every path is resolved as if the new root were `/` already.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;

/// Returns a path that leads to an open file, whatever becomes of the file's name.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

fn open_in(top: BorrowedFd<'_>, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    loop {
        match rustix::fs::openat2(top, Path::new("/").join(path), flags, Mode::empty(), resolve) {
            // The kernel gives up on a `..` if anything on the machine was renamed or mounted meanwhile.
            Err(Errno::AGAIN) => {}
            opened => return opened,
        }
    }
}

/// Opens what is at a path of the new root, which is the working folder.
pub fn existing(at: &Path) -> io::Result<OwnedFd> {
    Ok(open_in(CWD, at, OFlags::empty())?)
}

/// Opens a folder of the new root, and makes it if need be.
pub fn folder(at: &Path) -> io::Result<OwnedFd> {
    folder_in(CWD, at)
}

/// Opens a folder beneath `top`, and makes it if need be. Anything else that has its name is moved aside.
pub fn folder_in(top: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    match open_in(top, path, OFlags::DIRECTORY) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
        opened => return Ok(opened?),
    }
    let (parent, name) = split(path)?;
    let parent = folder_in(top, parent)?;
    move_aside(&parent, name)?;
    rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755))?;
    Ok(open_in(top, path, OFlags::DIRECTORY)?)
}

/// Opens a file of the new root, and makes it if need be.
pub fn file(at: &Path) -> io::Result<OwnedFd> {
    let (parent, name) = parent(at)?;
    let path = path_of(&parent).join(name);
    if !path.symlink_metadata().is_ok_and(|found| found.is_file()) {
        move_aside(&parent, name)?;
        std::fs::File::create_new(path)?;
    }
    existing(at)
}

/// Opens the folder that is to hold a path of the new root. Returns the path's last name too.
pub fn parent(at: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = split(at)?;
    Ok((folder(parent)?, name))
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput.into())
}

/// Frees a name. The entry that had the name is renamed to `NAME.moved-1`, or to the next free number.
fn move_aside(parent: &OwnedFd, name: &OsStr) -> io::Result<()> {
    for number in 1.. {
        let mut aside = name.to_owned();
        aside.push(format!(".moved-{number}"));
        match rustix::fs::renameat_with(parent, name, parent, aside, RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => {}
            Ok(()) | Err(Errno::NOENT) => break,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
