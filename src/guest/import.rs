//! Writing a tree that the host sends.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::wire::{Area, Entry, EntryKind, Failure, Piece, Receiver};

pub async fn receive(rx: &mut Receiver) -> Result<(), Failure> {
    let mut open: Option<(File, PathBuf, Entry)> = None;
    let mut folders = Vec::new();
    loop {
        let piece = rx.receive().await?;
        if let (Piece::Data(bytes), Some((file, path, _))) = (&piece, &mut open) {
            append(file, bytes).map_err(|error| Failure::io(path.display(), error))?;
        } else if let Some((file, path, entry)) = open.take() {
            close(file, &entry).map_err(|error| Failure::io(path.display(), error))?;
        }
        match piece {
            Piece::Entry(entry) => {
                let path = locate(entry.area, &entry.path);
                match create(&path, &entry).map_err(|error| Failure::io(path.display(), error))? {
                    Some(file) => open = Some((file, path, entry)),
                    None if entry.kind == EntryKind::Folder => folders.push((path, entry)),
                    None => {}
                }
            }
            Piece::End => break,
            Piece::Data(_) | Piece::Omitted(_) => {}
        }
    }
    // Last, and children first: filling a folder changes its time, and its mode may forbid that.
    folders.iter().rev().try_for_each(|(path, entry)| {
        let result = set_time(path, entry)
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(entry.mode)));
        result.map_err(|error| Failure::io(path.display(), error))
    })
}

fn locate(area: Area, path: &[u8]) -> PathBuf {
    super::folder_of(area).join(OsStr::from_bytes(path))
}

fn create(path: &Path, entry: &Entry) -> io::Result<Option<File>> {
    match &entry.kind {
        EntryKind::File => return File::create(path).map(Some),
        EntryKind::Folder => fs::create_dir_all(path)?,
        EntryKind::HardLink(original) => fs::hard_link(locate(entry.area, original), path)?,
        EntryKind::Symlink(target) => {
            symlink(OsStr::from_bytes(target), path)?;
            set_time(path, entry)?;
        }
    }
    Ok(None)
}

/// Zeros become a hole, so that a sparse file stays sparse.
fn append(file: &mut File, bytes: &[u8]) -> io::Result<()> {
    if bytes.iter().any(|&byte| byte != 0) {
        return file.write_all(bytes);
    }
    file.seek_relative(bytes.len().try_into().map_err(io::Error::other)?)?;
    let end = file.stream_position()?;
    file.set_len(end)
}

fn close(file: File, entry: &Entry) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(entry.mode))?;
    Ok(rustix::fs::futimens(file, &times(entry))?)
}

fn set_time(path: &Path, entry: &Entry) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, path, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec { tv_sec: entry.modified.seconds, tv_nsec: entry.modified.nanos };
    Timestamps { last_access: time, last_modification: time }
}
