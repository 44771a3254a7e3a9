//! The staging folder of an apply. It gets every new file, whole and with its attributes, before anything is moved.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use cap_fs_ext::DirExt;
use cap_std::fs::{
    Dir, DirBuilder, DirBuilderExt, File, MetadataExt, OpenOptions, OpenOptionsExt, Permissions,
    PermissionsExt,
};

use super::fs_ops::{rename, sync, with_path};
use super::relink::OtherNames;
use super::{Record, RecordHeader};
use crate::workspace::file_attributes::Attributes;
use crate::workspace::{Edit, Leaf, host, host_file};

/// This file appears in the staging folder once all the new files are there.
pub const READY: &str = "ready";
/// With more files than this, it is quicker to sync the whole file system.
const SYNCED_SINGLY: usize = if cfg!(target_os = "linux") { 100 } else { usize::MAX };

/// The files that one edit can have in the staging folder.
#[derive(Clone, Copy)]
pub enum Slot {
    /// The new file, until it is placed.
    New,
    /// The old file, once it is replaced.
    Old,
    /// The new content of a file that is to be written in place.
    InPlace,
    /// The same content, once that write has begun.
    Writing,
}

impl Slot {
    pub fn of(self, number: usize) -> OsString {
        let side = match self {
            Self::New => "new",
            Self::Old => "old",
            Self::InPlace => "in-place",
            Self::Writing => "writing",
        };
        format!("{side}-{number}").into()
    }
}

pub fn folder_name(header: &RecordHeader) -> String {
    format!(".fumehood-{}", header.id)
}

/// Returns the name that a new file has for a moment, in the folder whose group and default access control list it
/// inherits.
pub fn temporary_name(header: &RecordHeader) -> String {
    folder_name(header) + ".new"
}

pub fn make_folder(top: &Dir, header: &RecordHeader) -> io::Result<Dir> {
    top.create_dir_with(folder_name(header), DirBuilder::new().mode(0o700))?;
    top.open_dir_nofollow(folder_name(header))
}

/// Opens the deepest existing folder above a path.
pub fn nearest_folder(top: &Dir, path: &Path) -> io::Result<Dir> {
    path.ancestors()
        .skip(1)
        .find_map(|above| host::descend(top, above).ok())
        .ok_or(io::ErrorKind::NotFound.into())
}

pub fn stage(top: &Dir, record: &Record) -> io::Result<Dir> {
    let staging = make_folder(top, &record.header)?;
    let edits = &record.differences.edits;
    staging.write(".gitignore", "*\n")?;
    let other_names = OtherNames::find(top, record);
    for (number, edit) in edits.iter().enumerate() {
        let Some(new) = &edit.new else { continue };
        let kept = record.attributes.files.get(&edit.path).filter(|_| edit.old.is_none());
        if kept.is_some_and(|kept| other_names.link(kept, new, &staging, &Slot::New.of(number))) {
            continue;
        }
        stage_one(top, &staging, record, (number, edit), new)
            .and_then(|file| {
                file.filter(|_| edits.len() <= SYNCED_SINGLY).map_or(Ok(()), |file| file.sync_all())
            })
            .map_err(with_path(&edit.path))?;
    }
    #[cfg(target_os = "linux")]
    if edits.len() > SYNCED_SINGLY {
        rustix::fs::syncfs(host::readable(&staging)?)?;
    }
    staging.write(READY, "")?;
    sync(&staging).and_then(|()| sync(top)).map(|()| staging)
}

fn stage_one(
    top: &Dir,
    staging: &Dir,
    record: &Record,
    (number, Edit { path, old, .. }): (usize, &Edit),
    new: &Leaf,
) -> io::Result<Option<File>> {
    let folder = nearest_folder(top, path)?;
    let slot = Slot::New.of(number);
    if !new.is_link && old.as_ref().is_some_and(|old| !old.is_link) {
        let name = path.file_name().unwrap_or_default();
        let file = host_file::write_leaf(staging, &slot, &Leaf { mode: 0o600, ..new.clone() })?;
        let attributes = Attributes::at(&folder, name)?.ok_or(io::ErrorKind::NotFound)?;
        // No new file can stand for one that has other names, or an owner that this user cannot give it.
        // Only Linux tells whether a program has the old file open, and would go on writing to that.
        let is_replaceable = cfg!(target_os = "linux")
            && folder.symlink_metadata(name)?.nlink() == 1
            && file.as_ref().is_some_and(|file| give(file, &attributes, new.mode).is_ok());
        if !is_replaceable {
            staging.rename(slot, staging, Slot::InPlace.of(number))?;
        }
        return Ok(file);
    }
    match (record.attributes.files.get(path), record.header.umask) {
        (None, Some(_)) if !new.is_link => {
            create_in(&folder, &record.header, new, (staging, &slot)).map(Some)
        }
        (attributes, _) => restore(staging, &slot, new, attributes, &folder),
    }
}

/// Writes a file with exactly this mode, and with these attributes or else the owner of `folder`.
pub fn restore(
    staging: &Dir,
    slot: &OsStr,
    leaf: &Leaf,
    attributes: Option<&Attributes>,
    folder: &Dir,
) -> io::Result<Option<File>> {
    let file = host_file::write_leaf(staging, slot, leaf)?;
    host::chown_if_root(staging, slot, folder)?;
    if let Some((file, attributes)) = file.as_ref().zip(attributes)
        && give(file, attributes, leaf.mode).is_err()
    {
        // Under another owner or group, the old mode could let other people in.
        file.set_permissions(Permissions::from_mode(leaf.mode & 0o700))?;
    }
    Ok(file)
}

fn give(file: &File, attributes: &Attributes, mode: u32) -> io::Result<()> {
    attributes.give_to(file).and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
}

/// Makes a file as any program of the user's would make it in `folder`: the kernel applies the umask or the
/// folder's default access control list, and chooses the group. Whoever may read it may write it, as far as those allow.
fn create_in(
    folder: &Dir,
    header: &RecordHeader,
    leaf: &Leaf,
    (staging, slot): (&Dir, &OsStr),
) -> io::Result<File> {
    let name = temporary_name(header);
    let mode = leaf.mode | (leaf.mode & 0o044) >> 1;
    let file = folder.open_with(&name, OpenOptions::new().write(true).create_new(true).mode(mode))?;
    rename(folder, name.as_ref(), staging, slot)?;
    leaf.content.write_to(&file)?;
    host::chown_if_root(staging, slot, folder).map(|()| file)
}
