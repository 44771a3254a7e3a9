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

use super::stage::{self, READY, Slot};
use super::{Heading, Record};
use crate::workspace::file_attributes::Attributes;
use crate::workspace::{Blob, Differences, Edit, Leaf, host, intake, is_same};

/// Ends the name of an old file that could not be put back, since the user has written another in its place.
pub const SET_ASIDE: &str = ".before-fumehood";
/// How long a reversal waits for a program to close a file that it has just opened.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        io::Error::new(error.kind(), format!("{}: {error}", crate::api::quoted(&path.to_string_lossy())))
    }
}

pub fn sync(folder: &Dir) -> io::Result<()> {
    Ok(rustix::fs::fsync(host::readable(folder)?)?)
}

/// Overwrites nothing.
pub fn rename(from: &Dir, name: &OsStr, to: &Dir, new_name: &OsStr) -> io::Result<()> {
    match rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        // Some file systems cannot check as they move.
        Err(Errno::INVAL | Errno::NOTSUP) if to.symlink_metadata(new_name).is_err() => {
            from.rename(name, to, new_name)
        }
        moved => Ok(moved?),
    }
}

/// Only Linux tells, and only the file's owner.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn is_open_for_writing(folder: &Dir, name: &OsStr) -> bool {
    #[cfg(target_os = "linux")]
    if let Ok((file, _)) = intake::open_regular(folder, name) {
        use crate::sys::lease::{self, Lease};
        return lease::take(&file, Lease::Read).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    }
    false
}

fn holds(folder: &Dir, name: &OsStr, leaf: Option<&Leaf>) -> bool {
    is_same(host::leaf(folder, name).ok().as_ref(), leaf)
}

fn busy() -> io::Error {
    io::Error::other("another program is writing to it")
}

/// A program that still has a replaced file open would write to no file.
fn check_idle(folder: &Dir, name: &OsStr, old: Option<&Leaf>) -> io::Result<()> {
    if is_open_for_writing(folder, name) || !holds(folder, name, old) {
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
    fn swap(&self, from: Slot, into: Slot, between: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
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
                .and_then(|()| between())
                .and_then(|()| self.rename_slot(from, into)),
        }
    }

    fn forward(&self, between: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        between()?;
        if let Some((old, new)) = self.old.zip(self.new).filter(|_| self.has(Slot::InPlace)) {
            // It may have been written just now, under another of its names.
            if !holds(&self.folder, self.name, self.new) {
                if !holds(&self.folder, self.name, self.old) {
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
            _ => self.swap(Slot::New, Slot::Old, between),
        }
    }

    /// Where `from` is given, the file must hold that, and gets it back if the write fails.
    fn write_in_place(&self, to: &Leaf, from: Option<&Leaf>) -> io::Result<()> {
        let open = || {
            self.folder
                .open_with(self.name, OpenOptions::new().read(true).write(true).follow(FollowSymlinks::No))
        };
        let (readable, metadata) = intake::open_regular(&self.folder, self.name)?;
        if metadata.permissions().mode() & 0o200 == 0 {
            readable.set_permissions(Permissions::from_mode(metadata.permissions().mode() | 0o200))?;
        }
        drop(readable);
        let file = open()?;
        // Unless a program has it open, none can open it from here on.
        #[cfg(target_os = "linux")]
        let _ = crate::sys::lease::take(&file, crate::sys::lease::Lease::Write);
        let held = Blob::within(file.try_clone()?.into_std().into(), 0, file.metadata()?.len());
        if from.is_some_and(|from| !held.equals(&from.content)) {
            return Err(busy());
        }
        overwrite(&file, to).inspect_err(|_| drop(from.map(|from| overwrite(&file, from))))
    }

    /// Takes the new file away, and leaves the old one in place or in its slot.
    fn take_back(&self) -> io::Result<()> {
        let Some(new) = self.new else { return Ok(()) };
        if let Some(old) = self.old.filter(|_| self.has(Slot::Writing)) {
            if host::leaf(&self.folder, self.name).is_ok_and(|now| is_mix_of(&now, [old, new])) {
                self.write_in_place(old, None)?;
            } else if !self.has(Slot::Old) {
                host::write_leaf(
                    self.staging,
                    &Slot::Old.of(self.number),
                    &Leaf { mode: old.mode & 0o700, ..old.clone() },
                )?;
            }
            return Ok(());
        }
        // A swap that was cut short has left its two files in the wrong slots.
        let is_new = |slot: Slot| holds(self.staging, &slot.of(self.number), self.new);
        if self.old.is_some() && self.has(Slot::New) && !self.has(Slot::Old) && !is_new(Slot::New) {
            self.rename_slot(Slot::New, Slot::Old)?;
        } else if self.has(Slot::Old) && !self.has(Slot::New) && is_new(Slot::Old) {
            self.rename_slot(Slot::Old, Slot::New)?;
        }
        if self.has(Slot::New) || self.has(Slot::InPlace) {
            Ok(())
        } else if self.has(Slot::Old) && self.begins_with(new) {
            self.swap(Slot::Old, Slot::New, &mut || Ok(())).and_then(|()| self.carry_appended(new))
        } else if holds(&self.folder, self.name, self.new) {
            self.take_into(Slot::New)
        } else {
            Ok(())
        }
    }

    fn begins_with(&self, leaf: &Leaf) -> bool {
        let start = intake::open_regular(&self.folder, self.name)
            .map(|(file, _)| Blob::within(file.into_std().into(), 0, leaf.content.size()));
        let may_have_grown =
            !leaf.is_link && self.old.is_some_and(|old| !old.is_link) && leaf.content.size() > 0;
        may_have_grown && start.is_ok_and(|start| start.equals(&leaf.content))
            || holds(&self.folder, self.name, Some(leaf))
    }

    /// What a program appended to the new file while that was in place goes to the end of the old one.
    fn carry_appended(&self, new: &Leaf) -> io::Result<()> {
        let (slot, deadline) = (Slot::New.of(self.number), Instant::now() + CLOSE_TIMEOUT);
        while is_open_for_writing(self.staging, &slot) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let Ok((mut file, _)) = intake::open_regular(self.staging, slot) else { return Ok(()) };
        let mut appended = Vec::new();
        if file.seek(SeekFrom::Start(new.content.size())).and_then(|_| file.read_to_end(&mut appended))? > 0 {
            let mut old = self
                .folder
                .open_with(self.name, OpenOptions::new().append(true).follow(FollowSymlinks::No))?;
            io::Write::write_all(&mut old, &appended)?;
        }
        Ok(())
    }

    /// If the name is taken, the old file is set aside.
    fn put_back(&self) -> io::Result<()> {
        let aside = OsString::from_iter([self.name, SET_ASIDE.as_ref()]);
        self.place(Slot::Old)
            .or_else(|_| rename(self.staging, &Slot::Old.of(self.number), &self.folder, &aside))
    }
}

/// Whether each byte is the old or the new one, as after a write in place that was cut short at any point.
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

/// `between` is called before each move, and its error stops them there.
pub fn forward(record: &Record, between: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
    let (Differences { edits, made, gone }, top) = (&record.differences, host::open(&record.heading.folder)?);
    let staging = stage::stage(&top, record)?;
    let mut move_all = |has_new| {
        edits.iter().enumerate().filter(|(_, edit)| edit.new.is_some() == has_new).try_for_each(|numbered| {
            Move::new(&top, &staging, numbered)
                .and_then(|one| one.forward(between))
                .map_err(about(&numbered.1.path))
        })
    };
    move_all(false)?;
    gone.iter().rev().try_for_each(|(path, _)| remove_folder(&top, path))?;
    make_folders(&top, record, made)?;
    move_all(true)?;
    sync_all(&top, &record.differences)?;
    // Only now is it certain that no program has opened an old file since it was looked at.
    for (number, Edit { path, old, .. }) in edits.iter().enumerate() {
        // One that has another name is not lost, and may have been written under that.
        if staging.symlink_metadata(Slot::Old.of(number)).is_ok_and(|file| file.nlink() == 1) {
            check_idle(&staging, &Slot::Old.of(number), old.as_ref()).map_err(about(path))?;
        }
    }
    Ok(())
}

fn remove_folder(top: &Dir, path: &Path) -> io::Result<()> {
    host::parent(top, path).and_then(|(parent, name)| parent.remove_dir(name)).map_err(about(path))
}

fn make_folders(top: &Dir, record: &Record, folders: &[(PathBuf, u32)]) -> io::Result<()> {
    let make = |path: &PathBuf, mode: u32| {
        let (parent, name) = host::parent(top, path)?;
        match (record.attributes.folders.get(path), record.heading.umask) {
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
    folders.iter().try_for_each(|(path, mode)| make(path, *mode).map_err(about(path)))
}

fn sync_all(top: &Dir, Differences { edits, made, gone }: &Differences) -> io::Result<()> {
    let paths = edits.iter().map(|edit| &edit.path).chain(made.iter().chain(gone).map(|(path, _)| path));
    let folders = BTreeSet::from_iter(paths.filter_map(|path| path.parent()));
    folders
        .into_iter()
        .filter_map(|folder| host::descend(top, folder).ok())
        .try_for_each(|folder| sync(&folder))
}

/// It may itself be interrupted and called again. What the user has written since stays, beside the old file.
pub fn back(record: &Record) -> io::Result<()> {
    let (Differences { edits, made, gone }, heading) = (&record.differences, &record.heading);
    // A folder that is not there may only be unmounted, so that is an error, and the record stays.
    let top = host::open(&heading.folder)?;
    let staging = match top.open_dir_nofollow(stage::folder_name(heading)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Ok(staging) => staging,
        Err(_) if edits.iter().all(|edit| !is_same(present(&top, edit).as_ref(), edit.new.as_ref())) => {
            return Ok(());
        }
        Err(_) => restage(&top, record)?,
    };
    if staging.exists(READY) {
        for numbered @ (_, Edit { path, .. }) in edits.iter().enumerate() {
            Move::new(&top, &staging, numbered).map_or(Ok(()), |one| one.take_back().map_err(about(path)))?;
        }
        made.iter().rev().for_each(|(path, _)| drop(remove_folder(&top, path)));
        let missing =
            Vec::from_iter(gone.iter().filter(|(path, _)| host::descend(&top, path).is_err()).cloned());
        make_folders(&top, record, &missing)?;
        for numbered @ (number, Edit { path, .. }) in edits.iter().enumerate() {
            if staging.symlink_metadata(Slot::Old.of(number)).is_ok() {
                Move::new(&top, &staging, numbered).and_then(|one| one.put_back()).map_err(about(path))?;
            }
        }
        sync_all(&top, &record.differences)?;
        // Without its new files, a ready folder would say that they had all been placed.
        staging.remove_file(READY)?;
    } else {
        let folders = edits.iter().filter_map(|edit| stage::nearest_folder(&top, &edit.path).ok());
        folders.for_each(|folder| drop(folder.remove_file(stage::passing_name(heading))));
    }
    tidy(heading)
}

/// The paths that a reversal has left with a newer file, and the old one beside it.
pub fn set_aside(record: &Record) -> Vec<&PathBuf> {
    let Ok(top) = host::open(&record.heading.folder) else { return Vec::new() };
    let is_aside = |edit: &&Edit| {
        top.symlink_metadata(OsString::from_iter([edit.path.as_os_str(), SET_ASIDE.as_ref()])).is_ok()
            && !is_same(present(&top, edit).as_ref(), edit.old.as_ref())
    };
    record.differences.edits.iter().filter(is_aside).map(|edit| &edit.path).collect()
}

fn present(top: &Dir, edit: &Edit) -> Option<Leaf> {
    host::parent(top, &edit.path).and_then(|(folder, name)| host::leaf(&folder, name)).ok()
}

/// For when something such as `git clean` has removed the old files. The record has them too.
fn restage(top: &Dir, record: &Record) -> io::Result<Dir> {
    let staging = stage::make_folder(top, &record.heading)?;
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

pub fn tidy(heading: &Heading) -> io::Result<()> {
    match host::open(&heading.folder).and_then(|top| top.remove_dir_all(stage::folder_name(heading))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
