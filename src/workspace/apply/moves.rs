//! The moves of an apply, and their reversal from any point.
//!
//! All new files are staged first, so a full disk changes nothing. Each then takes its old file's place in one rename,
//! so that a program which opens the name always finds a file. What the staging folder holds tells how far the moves came.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{Dir, File, MetadataExt, OpenOptions, Permissions, PermissionsExt};
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::fs_ops::{rename, sync, with_path};
use super::stage::{self, READY, Slot};
use super::{Record, RecordHeader};
use crate::workspace::file_attributes::Attributes;
use crate::workspace::{Blob, Differences, Edit, Leaf, host, host_file, is_same};

/// The suffix for the name of an old file that could not be put back, since the user has written another in its place.
pub const SET_ASIDE: &str = ".before-fumehood";
/// How long a reversal waits for a program to close a file that it has just opened.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns whether a program has the file open for writing. Only Linux reports that, and only to the file's owner.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn is_open_for_writing(folder: &Dir, name: &OsStr) -> bool {
    #[cfg(target_os = "linux")]
    if let Ok((file, _)) = host::open_regular(folder, name) {
        use crate::sys::lease::{self, Lease};
        return lease::take(&file, Lease::Read).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    }
    false
}

fn has_content(folder: &Dir, name: &OsStr, leaf: Option<&Leaf>) -> bool {
    is_same(host_file::open_leaf(folder, name).ok().as_ref(), leaf)
}

/// As [`has_content`], but fails if the disk does. A reversal that took an unreadable file for the user's would leave it in place.
fn try_has_content(folder: &Dir, name: &OsStr, leaf: &Leaf) -> io::Result<bool> {
    match host_file::open_leaf(folder, name) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => Err(error),
        Ok(found) if (found.is_link, found.is_executable()) == (leaf.is_link, leaf.is_executable()) => {
            try_equals(&found.content, &leaf.content)
        }
        _ => Ok(false),
    }
}

fn try_equals(one: &Blob, other: &Blob) -> io::Result<bool> {
    if one.size() != other.size() {
        return Ok(false);
    }
    for chunks in one.chunks().zip(other.chunks()) {
        let (Ok(one), Ok(other)) = chunks else { return Err(Errno::IO.into()) };
        if one != other {
            return Ok(false);
        }
    }
    Ok(true)
}

fn busy() -> io::Error {
    io::Error::other("another program is writing to it")
}

/// Fails if the file has changed or is open for writing. A program that still has a replaced file open would write to
/// no file.
fn check_idle(folder: &Dir, name: &OsStr, old: Option<&Leaf>) -> io::Result<()> {
    if is_open_for_writing(folder, name) || !has_content(folder, name, old) {
        return Err(busy());
    }
    Ok(())
}

/// The place of one edit, in the host folder and in the staging folder.
struct Move<'a> {
    folder: Dir,
    name: &'a OsStr,
    staging: &'a Dir,
    number: usize,
    old: Option<&'a Leaf>,
    new: Option<&'a Leaf>,
}

impl<'a> Move<'a> {
    fn new(top: &Dir, staging: &'a Dir, (number, edit): (usize, &'a Edit)) -> io::Result<Self> {
        let (folder, name) = host::parent(top, &edit.path)?;
        Ok(Self { folder, name, staging, number, old: edit.old.as_ref(), new: edit.new.as_ref() })
    }

    fn has(&self, slot: Slot) -> bool {
        self.staging.symlink_metadata(slot.of(self.number)).is_ok()
    }

    fn rename_slot(&self, from: Slot, to: Slot) -> io::Result<()> {
        rename(self.staging, &from.of(self.number), self.staging, &to.of(self.number))
    }

    fn take_into(&self, slot: Slot) -> io::Result<()> {
        rename(&self.folder, self.name, self.staging, &slot.of(self.number))
    }

    fn place(&self, slot: Slot) -> io::Result<()> {
        rename(self.staging, &slot.of(self.number), &self.folder, self.name)
    }

    /// Puts the file of one slot in place, and the file that was there in the other.
    fn swap(
        &self,
        from: Slot,
        into: Slot,
        before_move: &mut dyn FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        match rustix::fs::renameat_with(
            self.staging,
            from.of(self.number),
            &self.folder,
            self.name,
            RenameFlags::EXCHANGE,
        ) {
            // Some file systems cannot exchange.
            Err(Errno::INVAL | Errno::NOTSUP) => self.take_into(into).and_then(|()| self.place(from)),
            swapped => swapped
                .map_err(Into::into)
                .and_then(|()| before_move())
                .and_then(|()| self.rename_slot(from, into)),
        }
    }

    fn forward(&self, before_move: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        before_move()?;
        if let Some((old, new)) = self.old.zip(self.new).filter(|_| self.has(Slot::InPlace)) {
            // The file may have been written just now, under another of its names.
            if !has_content(&self.folder, self.name, self.new) {
                if !has_content(&self.folder, self.name, self.old) {
                    return Err(io::Error::other(
                        "it is a hard link to another of the changed files, or another program has written it",
                    ));
                }
                check_idle(&self.folder, self.name, self.old)?;
                self.rename_slot(Slot::InPlace, Slot::Writing).and_then(|()| sync(self.staging))?;
                self.write_in_place(new, Some(old))?;
            }
            return Ok(());
        }
        self.old.map_or(Ok(()), |_| check_idle(&self.folder, self.name, self.old))?;
        match (self.old, self.new) {
            (None, _) => self.place(Slot::New),
            (_, None) => self.take_into(Slot::Old),
            _ => self.swap(Slot::New, Slot::Old, before_move),
        }
    }

    /// Overwrites the file with `to`. If `from` is given, the file must hold that content, and gets it back if the
    /// write fails.
    fn write_in_place(&self, to: &Leaf, from: Option<&Leaf>) -> io::Result<()> {
        let open = || {
            self.folder
                .open_with(self.name, OpenOptions::new().read(true).write(true).follow(FollowSymlinks::No))
        };
        let (readable, metadata) = host::open_regular(&self.folder, self.name)?;
        if metadata.permissions().mode() & 0o200 == 0 {
            readable.set_permissions(Permissions::from_mode(metadata.permissions().mode() | 0o200))?;
        }
        drop(readable);
        let file = open()?;
        // Unless a program already has the file open, none can open it from here on. The lease is best effort.
        #[cfg(target_os = "linux")]
        let _ = crate::sys::lease::take(&file, crate::sys::lease::Lease::Write);
        let held = Blob::within(file.try_clone()?.into_std().into(), 0, file.metadata()?.len());
        if from.is_some_and(|from| !held.equals(&from.content)) {
            return Err(busy());
        }
        let written = overwrite(&file, to);
        if written.is_err()
            && let Some(from) = from
        {
            // If this fails too, the rollback writes the old content again.
            overwrite(&file, from).ok();
        }
        written
    }

    /// Takes the new file away, and leaves the old one in place or in its slot.
    fn roll_back(&self) -> io::Result<()> {
        let Some(new) = self.new else { return Ok(()) };
        if let Some(old) = self.old.filter(|_| self.has(Slot::Writing)) {
            if host_file::open_leaf(&self.folder, self.name).is_ok_and(|now| is_mix_of(&now, [old, new])) {
                self.write_in_place(old, None)?;
            } else if !self.has(Slot::Old) {
                host_file::write_leaf(
                    self.staging,
                    &Slot::Old.of(self.number),
                    &Leaf { mode: old.mode & 0o700, ..old.clone() },
                )?;
            }
            return Ok(());
        }
        // A swap that was cut short has left its two files in the wrong slots.
        let is_new = |slot: Slot| try_has_content(self.staging, &slot.of(self.number), new);
        if self.old.is_some() && self.has(Slot::New) && !self.has(Slot::Old) && !is_new(Slot::New)? {
            self.rename_slot(Slot::New, Slot::Old)?;
        } else if self.has(Slot::Old) && !self.has(Slot::New) && is_new(Slot::Old)? {
            self.rename_slot(Slot::Old, Slot::New)?;
        }
        if self.has(Slot::New) || self.has(Slot::InPlace) {
            Ok(())
        } else if self.has(Slot::Old) && self.begins_with(new)? {
            self.swap(Slot::Old, Slot::New, &mut || Ok(())).and_then(|()| self.carry_appended(new))
        } else if try_has_content(&self.folder, self.name, new)? {
            self.take_into(Slot::New)
        } else {
            Ok(())
        }
    }

    fn begins_with(&self, leaf: &Leaf) -> io::Result<bool> {
        let start = host::open_regular(&self.folder, self.name)
            .map(|(file, _)| Blob::within(file.into_std().into(), 0, leaf.content.size()));
        let may_have_grown =
            !leaf.is_link && self.old.is_some_and(|old| !old.is_link) && leaf.content.size() > 0;
        if may_have_grown && start.is_ok_and(|start| start.equals(&leaf.content)) {
            return Ok(true);
        }
        try_has_content(&self.folder, self.name, leaf)
    }

    /// Appends to the old file whatever a program appended to the new file while that was in place.
    fn carry_appended(&self, new: &Leaf) -> io::Result<()> {
        let slot = Slot::New.of(self.number);
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        while is_open_for_writing(self.staging, &slot) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let Ok((mut file, _)) = host::open_regular(self.staging, slot) else { return Ok(()) };
        let mut appended = Vec::new();
        if file.seek(SeekFrom::Start(new.content.size())).and_then(|_| file.read_to_end(&mut appended))? > 0 {
            let mut old = self
                .folder
                .open_with(self.name, OpenOptions::new().append(true).follow(FollowSymlinks::No))?;
            io::Write::write_all(&mut old, &appended)?;
        }
        Ok(())
    }

    /// Puts the old file back. If its name is taken, the old file is set aside.
    fn put_back(&self) -> io::Result<()> {
        let aside = OsString::from_iter([self.name, SET_ASIDE.as_ref()]);
        self.place(Slot::Old)
            .or_else(|_| rename(self.staging, &Slot::Old.of(self.number), &self.folder, &aside))
    }
}

/// Returns whether each byte is the old or the new one, as after a write in place that was cut short at any point.
fn is_mix_of(file: &Leaf, sides: [&Leaf; 2]) -> bool {
    let [mut old, mut new] = sides.map(|side| side.content.chunks().flatten());
    let is_mixed = |chunk: Vec<u8>| {
        let sides = [old.next(), new.next()].map(Option::unwrap_or_default);
        sides.contains(&chunk)
            || chunk
                .iter()
                .enumerate()
                .all(|(place, byte)| sides.iter().any(|side| side.get(place) == Some(byte)))
    };
    sides.iter().any(|side| side.content.size() <= file.content.size())
        && file.content.chunks().map(Result::unwrap_or_default).all(is_mixed)
}

fn overwrite(mut file: &File, leaf: &Leaf) -> io::Result<()> {
    file.rewind()
        .and_then(|()| leaf.content.write_to(file))
        .and_then(|()| file.set_len(leaf.content.size()))?;
    // Only the owner may set a mode, even the same one.
    if file.metadata()?.permissions().mode() & 0o7777 != leaf.mode {
        file.set_permissions(Permissions::from_mode(leaf.mode))?;
    }
    file.sync_all()
}

/// Stages the new files and moves them into place. `before_move` is called before each move, and its error stops them
/// there.
pub fn forward(record: &Record, before_move: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
    let Differences { edits, made, gone } = &record.differences;
    let top = host::open(&record.header.folder)?;
    let staging = stage::stage(&top, record)?;
    let (writes, deletions): (Vec<_>, Vec<_>) =
        edits.iter().enumerate().partition(|(_, edit)| edit.new.is_some());
    let mut move_all = |edits: Vec<(usize, &Edit)>| {
        edits.into_iter().try_for_each(|numbered| {
            Move::new(&top, &staging, numbered)
                .and_then(|one| one.forward(before_move))
                .map_err(with_path(&numbered.1.path))
        })
    };
    move_all(deletions)?;
    gone.iter().rev().try_for_each(|(path, _)| remove_folder(&top, path))?;
    make_folders(&top, record, made)?;
    move_all(writes)?;
    sync_all(&top, &record.differences)?;
    // Only now is it certain that no program has opened an old file since it was looked at.
    for (number, Edit { path, old, .. }) in edits.iter().enumerate() {
        // A file that has another name is not lost, and may have been written under that.
        if staging.symlink_metadata(Slot::Old.of(number)).is_ok_and(|file| file.nlink() == 1) {
            check_idle(&staging, &Slot::Old.of(number), old.as_ref()).map_err(with_path(path))?;
        }
    }
    Ok(())
}

fn remove_folder(top: &Dir, path: &Path) -> io::Result<()> {
    host::parent(top, path).and_then(|(parent, name)| parent.remove_dir(name)).map_err(with_path(path))
}

fn make_folders(top: &Dir, record: &Record, folders: &[(PathBuf, u32)]) -> io::Result<()> {
    let make = |path: &PathBuf, mode: u32| {
        let (parent, name) = host::parent(top, path)?;
        match (record.attributes.folders.get(path), record.header.umask) {
            (None, Some(_)) => host::make_folder(&parent, name, None),
            (None, None) => host::make_folder(&parent, name, Some(mode)),
            (Some(attributes), _) => {
                host::make_folder(&parent, name, Some(0o700))?;
                let folder = std::fs::File::from(host::readable(parent.open_dir_nofollow(name)?)?);
                // Under another owner or group, the old mode could let other people in.
                let mode = attributes.give_to(&folder).map_or(0o700, |()| attributes.mode);
                folder.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))
            }
        }
    };
    folders.iter().try_for_each(|(path, mode)| make(path, *mode).map_err(with_path(path)))
}

fn sync_all(top: &Dir, Differences { edits, made, gone }: &Differences) -> io::Result<()> {
    let paths = edits.iter().map(|edit| &edit.path).chain(made.iter().chain(gone).map(|(path, _)| path));
    let folders = BTreeSet::from_iter(paths.filter_map(|path| path.parent()));
    folders
        .into_iter()
        .filter_map(|folder| host::descend(top, folder).ok())
        .try_for_each(|folder| sync(&folder))
}

/// Rolls an apply back. This may itself be interrupted and called again. What the user has written since stays, beside
/// the old file.
pub fn roll_back(record: &Record) -> io::Result<()> {
    let Differences { edits, made, gone } = &record.differences;
    let header = &record.header;
    // A folder that is not there may only be unmounted, so that is an error, and the record stays.
    let top = host::open(&header.folder)?;
    let staging = match top.open_dir_nofollow(stage::folder_name(header)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Ok(staging) => staging,
        Err(_) if edits.iter().all(|edit| !is_same(present(&top, edit).as_ref(), edit.new.as_ref())) => {
            return Ok(());
        }
        Err(_) => restage(&top, record)?,
    };
    if staging.exists(READY) {
        for numbered @ (_, Edit { path, .. }) in edits.iter().enumerate() {
            Move::new(&top, &staging, numbered)
                .map_or(Ok(()), |one| one.roll_back().map_err(with_path(path)))?;
        }
        for (path, _) in made.iter().rev() {
            // The folder may never have been made, or may hold a file of the user's by now.
            remove_folder(&top, path).ok();
        }
        let missing =
            Vec::from_iter(gone.iter().filter(|(path, _)| host::descend(&top, path).is_err()).cloned());
        make_folders(&top, record, &missing)?;
        for numbered @ (number, Edit { path, .. }) in edits.iter().enumerate() {
            if staging.symlink_metadata(Slot::Old.of(number)).is_ok() {
                Move::new(&top, &staging, numbered)
                    .and_then(|one| one.put_back())
                    .map_err(with_path(path))?;
            }
        }
        sync_all(&top, &record.differences)?;
        // Without its new files, a ready folder would say that they had all been placed.
        staging.remove_file(READY)?;
    } else {
        let folders = edits.iter().filter_map(|edit| stage::nearest_folder(&top, &edit.path).ok());
        for folder in folders {
            // At most one of the folders has such a file.
            folder.remove_file(stage::temporary_name(header)).ok();
        }
    }
    remove_staging(header)
}

/// Returns the paths that a reversal has left with a newer file, and the old one beside it.
pub fn set_aside(record: &Record) -> Vec<&PathBuf> {
    let Ok(top) = host::open(&record.header.folder) else { return Vec::new() };
    let is_aside = |edit: &&Edit| {
        top.symlink_metadata(OsString::from_iter([edit.path.as_os_str(), SET_ASIDE.as_ref()])).is_ok()
            && !is_same(present(&top, edit).as_ref(), edit.old.as_ref())
    };
    record.differences.edits.iter().filter(is_aside).map(|edit| &edit.path).collect()
}

fn present(top: &Dir, edit: &Edit) -> Option<Leaf> {
    host::parent(top, &edit.path).and_then(|(folder, name)| host_file::open_leaf(&folder, name)).ok()
}

/// Rebuilds the staging folder from the record, after something such as `git clean` has removed the old files.
fn restage(top: &Dir, record: &Record) -> io::Result<Dir> {
    let staging = stage::make_folder(top, &record.header)?;
    for (number, edit) in record.differences.edits.iter().enumerate() {
        let is_moved = present(top, edit).is_none_or(|now| is_same(Some(&now), edit.new.as_ref()));
        if let Some(old) = edit.old.as_ref().filter(|_| is_moved) {
            // A new file has the attributes of the old one.
            let kept = host::parent(top, &edit.path).and_then(|(folder, name)| Attributes::at(&folder, name));
            let kept = kept.ok().flatten().filter(|_| edit.new.is_some());
            let attributes = kept.as_ref().or(record.attributes.files.get(&edit.path));
            stage::restore(&staging, &Slot::Old.of(number), old, attributes, top)?
                .map_or(Ok(()), |file| file.sync_all())?;
        }
    }
    staging.write(READY, "").map(|()| staging)
}

pub fn remove_staging(header: &RecordHeader) -> io::Result<()> {
    match host::open(&header.folder).and_then(|top| top.remove_dir_all(stage::folder_name(header))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
