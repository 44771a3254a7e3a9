//! The file system calls that both the staging and the moves of an apply make.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use cap_std::fs::Dir;
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use crate::workspace::host;

/// Returns a function that puts `path` in front of an error's message.
pub fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        io::Error::new(error.kind(), format!("{}: {error}", crate::api::quoted(&path.to_string_lossy())))
    }
}

pub fn sync(folder: &Dir) -> io::Result<()> {
    Ok(rustix::fs::fsync(host::readable(folder)?)?)
}

/// Renames a file, and fails if the new name is taken.
pub fn rename(from: &Dir, name: &OsStr, to: &Dir, new_name: &OsStr) -> io::Result<()> {
    match rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        // Some file systems cannot check as they move.
        Err(Errno::INVAL | Errno::NOTSUP) if to.symlink_metadata(new_name).is_err() => {
            from.rename(name, to, new_name)
        }
        moved => Ok(moved?),
    }
}
