//! The moves of an apply, and their reversal from any point.
//!
//! All new files are written in a staging folder first, so a full disk changes nothing. After that there are
//! only renames, and what the staging folder holds tells how far they came.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::{Heading, Record};
use crate::workspace::{Differences, Edit, Leaf, host, is_same};

/// In the staging folder, once all the new files are.
const READY: &str = "ready";
/// With more files than this, it is quicker to sync the whole file system.
const SYNCED_SINGLY: usize = if cfg!(target_os = "linux") { 100 } else { usize::MAX };

fn staging_name(heading: &Heading) -> String {
    format!(".fumehood-{}", heading.id)
}

fn slot(side: &str, number: usize) -> OsString {
    format!("{side}-{number}").into()
}

fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        io::Error::new(error.kind(), format!("{}: {error}", crate::api::quoted(&path.to_string_lossy())))
    }
}

fn sync(folder: &Dir) -> io::Result<()> {
    Ok(rustix::fs::fsync(host::readable(folder)?)?)
}

/// Overwrites nothing.
fn rename(from: &Dir, name: &OsStr, to: &Dir, new_name: &OsStr) -> io::Result<()> {
    match rustix::fs::renameat_with(from, name, to, new_name, RenameFlags::NOREPLACE) {
        // Some file systems cannot check as they move.
        Err(Errno::INVAL | Errno::NOTSUP) if to.symlink_metadata(new_name).is_err() => {
            from.rename(name, to, new_name)
        }
        moved => Ok(moved?),
    }
}

/// `between` is called before each move, and its error stops them there.
pub fn forward(record: &Record, between: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
    let (Differences { edits, made, gone }, top) = (&record.differences, host::open(&record.heading.folder)?);
    let staging = stage(&top, record)?;
    let mut exchange = |number, Edit { path, old, new }: &Edit| {
        let (folder, name) = host::parent(&top, path)?;
        if old.is_some() {
            between().and_then(|()| rename(&folder, name, &staging, &slot("old", number)))?;
            // Only now can nobody save over it.
            if !is_same(Some(&host::leaf(&staging, &slot("old", number))?), old.as_ref()) {
                return Err(io::Error::other("it was changed at that very moment"));
            }
        }
        if new.is_some() {
            host::give_away(&staging, &slot("new", number), &folder)?;
            between().and_then(|()| rename(&staging, &slot("new", number), &folder, name))?;
        }
        Ok(())
    };
    let mut exchange_all = |has_new| {
        let mut chosen = edits.iter().enumerate().filter(|(_, edit)| edit.new.is_some() == has_new);
        chosen.try_for_each(|(number, edit)| exchange(number, edit).map_err(about(&edit.path)))
    };
    exchange_all(false)?;
    gone.iter().rev().try_for_each(|(path, _)| remove_folder(&top, path))?;
    make_folders(&top, made)?;
    exchange_all(true)?;
    sync_all(&top, &record.differences)
}

fn stage(top: &Dir, record: &Record) -> io::Result<Dir> {
    let (name, edits) = (staging_name(&record.heading), &record.differences.edits);
    top.create_dir(&name)?;
    let staging = top.open_dir_nofollow(name)?;
    staging.write(".gitignore", "*\n")?;
    for (number, Edit { path, new, .. }) in edits.iter().enumerate() {
        let written =
            new.as_ref().map_or(Ok(None), |leaf| host::write_leaf(&staging, &slot("new", number), leaf));
        written
            .and_then(|file| {
                file.filter(|_| edits.len() <= SYNCED_SINGLY).map_or(Ok(()), |file| file.sync_all())
            })
            .map_err(about(path))?;
    }
    #[cfg(target_os = "linux")]
    if edits.len() > SYNCED_SINGLY {
        rustix::fs::syncfs(host::readable(&staging)?)?;
    }
    staging.write(READY, "")?;
    sync(&staging).and_then(|()| sync(top)).map(|()| staging)
}

fn remove_folder(top: &Dir, path: &Path) -> io::Result<()> {
    host::parent(top, path).and_then(|(parent, name)| parent.remove_dir(name)).map_err(about(path))
}

fn make_folders(top: &Dir, folders: &[(std::path::PathBuf, u32)]) -> io::Result<()> {
    folders.iter().try_for_each(|(path, mode)| {
        host::parent(top, path)
            .and_then(|(parent, name)| host::make_folder(&parent, name, *mode))
            .map_err(about(path))
    })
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
    let staging = match top.open_dir_nofollow(staging_name(heading)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Ok(staging) => staging,
        Err(_) if edits.iter().all(|edit| !is_same(present(&top, edit).as_ref(), edit.new.as_ref())) => {
            return Ok(());
        }
        Err(_) => restage(&top, record)?,
    };
    let has = |side, number| staging.symlink_metadata(slot(side, number)).is_ok();
    if staging.exists(READY) {
        for (number, Edit { path, new, .. }) in
            edits.iter().enumerate().filter(|(number, edit)| edit.new.is_some() && !has("new", *number))
        {
            if let Ok((folder, name)) = host::parent(&top, path)
                && is_same(host::leaf(&folder, name).ok().as_ref(), new.as_ref())
            {
                rename(&folder, name, &staging, &slot("new", number))?;
            }
        }
        made.iter().rev().for_each(|(path, _)| drop(remove_folder(&top, path)));
        make_folders(&top, gone)?;
        for (number, Edit { path, .. }) in edits.iter().enumerate().filter(|(number, _)| has("old", *number))
        {
            let (folder, name) = host::parent(&top, path)?;
            let restore = |name: &OsStr| rename(&staging, &slot("old", number), &folder, name);
            restore(name)
                .or_else(|_| restore(&OsString::from_iter([name, ".before-fumehood".as_ref()])))
                .map_err(about(path))?;
        }
        sync_all(&top, &record.differences)?;
        // Without its new files, a ready folder would say that they had all been placed.
        staging.remove_file(READY)?;
    }
    tidy(heading)
}

fn present(top: &Dir, edit: &Edit) -> Option<Leaf> {
    host::parent(top, &edit.path).and_then(|(folder, name)| host::leaf(&folder, name)).ok()
}

/// For when something such as `git clean` has removed the old files. The record has them too.
fn restage(top: &Dir, record: &Record) -> io::Result<Dir> {
    top.create_dir(staging_name(&record.heading))?;
    let staging = top.open_dir_nofollow(staging_name(&record.heading))?;
    for (number, edit) in record.differences.edits.iter().enumerate() {
        let is_moved = present(top, edit).is_none_or(|now| is_same(Some(&now), edit.new.as_ref()));
        if let Some(old) = edit.old.as_ref().filter(|_| is_moved) {
            host::write_leaf(&staging, &slot("old", number), old)?.map_or(Ok(()), |file| file.sync_all())?;
            host::give_away(&staging, &slot("old", number), top)?;
        }
    }
    staging.write(READY, "").map(|()| staging)
}

pub fn tidy(heading: &Heading) -> io::Result<()> {
    match host::open(&heading.folder).and_then(|top| top.remove_dir_all(staging_name(heading))) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
