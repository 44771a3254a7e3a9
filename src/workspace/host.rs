//! Reaching a path in a host folder, one name at a time, and through no link.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, MetadataExt, OpenOptions, Permissions, PermissionsExt};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid};

use super::Leaf;
use super::intake::{self, Opened};

/// For a path that had its links resolved. If one has since taken a folder's place, it is refused.
pub fn open(folder: &Path) -> io::Result<Dir> {
    let top = Dir::open_ambient_dir("/", cap_std::ambient_authority())?;
    descend(&top, folder.strip_prefix("/").map_err(io::Error::other)?)
}

pub fn descend(top: &Dir, folder: &Path) -> io::Result<Dir> {
    folder.iter().try_fold(top.try_clone()?, |folder, name| folder.open_dir_nofollow(name))
}

/// The folder that holds a path, and its name there.
pub fn parent<'a>(top: &Dir, path: &'a Path) -> io::Result<(Dir, &'a OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Ok((descend(top, folder)?, name))
}

/// A file or a link, whose content is read only when it is needed.
pub fn leaf(folder: &Dir, name: &OsStr) -> io::Result<Leaf> {
    match folder.symlink_metadata(name)?.is_symlink() {
        true => intake::link(folder, name),
        false => Opened::new(folder, name).map(Opened::hold),
    }
}

/// The name must be free.
pub fn write_leaf(folder: &Dir, name: &OsStr, leaf: &Leaf) -> io::Result<Option<cap_std::fs::File>> {
    if leaf.is_link {
        return Ok(
            rustix::fs::symlinkat(leaf.target().map_err(io::Error::other)?, folder, name).map(|()| None)?
        );
    }
    let file = folder.open_with(name, OpenOptions::new().write(true).create_new(true))?;
    leaf.content.write_to(&file)?;
    file.set_permissions(Permissions::from_mode(leaf.mode)).map(|()| Some(file))
}

/// One that is there already stays as it is. With no mode, the umask or the parent's default access control list decides.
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
    give_away(parent, name, parent)
}

/// Root's work in another user's project is that user's.
pub fn give_away(folder: &Dir, name: &OsStr, to_owner_of: &Dir) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let owner = to_owner_of.dir_metadata()?;
    let (user, group) = (Some(Uid::from_raw(owner.uid())), Some(Gid::from_raw(owner.gid())));
    Ok(rustix::fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// A folder's handle may be one that can only be passed through.
pub fn readable(folder: impl AsFd) -> io::Result<std::os::fd::OwnedFd> {
    Ok(rustix::fs::openat(folder, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
