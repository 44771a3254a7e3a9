//! Reaches a path in a host folder, one name at a time, and through no link.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, File, FileType, Metadata, MetadataExt, OpenOptions};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};

use crate::wire::Timestamp;

/// Opens a folder whose path has had its links resolved. Fails if a link has since taken a folder's place.
pub fn open(folder: &Path) -> io::Result<Dir> {
    let top = Dir::open_ambient_dir("/", cap_std::ambient_authority())?;
    descend(&top, folder.strip_prefix("/").map_err(io::Error::other)?)
}

pub fn descend(top: &Dir, folder: &Path) -> io::Result<Dir> {
    folder.iter().try_fold(top.try_clone()?, |folder, name| folder.open_dir_nofollow(name))
}

/// Opens the folder that holds a path, and returns it with the path's last name.
pub fn parent<'a>(top: &Dir, path: &'a Path) -> io::Result<(Dir, &'a OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((descend(top, folder)?, name))
}

/// Opens a regular file. This follows no link and waits for no pipe, even if the name has just come to mean one.
pub fn open_regular(folder: &Dir, name: impl AsRef<Path>) -> io::Result<(File, Metadata)> {
    let file =
        folder.open_with(name, OpenOptions::new().read(true).follow(FollowSymlinks::No).nonblock(true))?;
    let metadata = file.metadata()?;
    if metadata.is_file() { Ok((file, metadata)) } else { Err(io::Error::other("not a regular file")) }
}

/// Lists the names in a folder, with their types.
pub fn children(folder: &Dir) -> io::Result<Vec<(OsString, FileType)>> {
    let describe = |entry: cap_std::fs::DirEntry| {
        // Some file systems do not give a type with the name.
        let kind = entry.file_type().ok().filter(|kind| *kind != FileType::unknown());
        Ok((entry.file_name(), kind.map_or_else(|| entry.metadata().map(|found| found.file_type()), Ok)?))
    };
    folder.entries()?.map(|entry| describe(entry?)).collect()
}

pub fn modified(metadata: &Metadata) -> Timestamp {
    Timestamp { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() }
}

/// Creates a folder. An existing folder stays as it is. With no mode, the umask or the parent's default access control
/// list decides.
pub fn make_folder(parent: &Dir, name: &OsStr, mode: Option<u32>) -> io::Result<()> {
    match parent.create_dir(name) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            return parent.open_dir_nofollow(name).map(drop);
        }
        made => made?,
    }
    if let Some(mode) = mode {
        std::fs::File::from(readable(parent.open_dir_nofollow(name)?)?)
            .set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
    }
    chown_if_root(parent, name, parent)
}

/// When running as root, gives a file to the owner of a folder, so that work in another user's project belongs to that
/// user.
pub fn chown_if_root(folder: &Dir, name: &OsStr, to_owner_of: &Dir) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let owner = to_owner_of.dir_metadata()?;
    let user = Some(Uid::from_raw(owner.uid()));
    let group = Some(Gid::from_raw(owner.gid()));
    Ok(rustix::fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Reopens a folder for reading, since its handle may only allow path lookups.
pub fn readable(folder: impl AsFd) -> io::Result<std::os::fd::OwnedFd> {
    Ok(rustix::fs::openat(folder, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
