//! `fumehood cp`: the user's own copy of a file or a folder, as a stream, with no filter and no review.
//!
//! What comes out of a sandbox is still never written in a `.git` or through a link, and makes no link that leads
//! outside.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, time};

use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{Dir, File, Metadata, OpenOptions};

use super::file_attributes::Attributes;
use super::merge::with_executable;
use super::{Blob, Leaf, MAX_DEPTH, host, host_file, is_plain_name, names};
use crate::api::{self, Copied, Error, Result};
use crate::wire::{Area, CHUNK, ENTRY_COST, Entry, EntryKind, Piece, Timestamp};

const MAX_OMISSIONS: usize = 20;

fn failed(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let message = format!("cannot copy {}: {error}", api::quoted(&path.to_string_lossy()));
        if error.kind() == io::ErrorKind::NotFound {
            Error::not_found(message)
        } else {
            Error::unavailable(message)
        }
    }
}

struct Progress {
    copied: Copied,
    budget: u64,
}

impl Progress {
    fn charge(&mut self, bytes: u64) -> Result<()> {
        let full = || Error::limit("it is larger than the sandbox's disk_mb, so the copy is incomplete");
        self.budget = self.budget.checked_sub(bytes).ok_or_else(full)?;
        Ok(())
    }

    fn omit(&mut self, what: impl std::fmt::Display) -> Result<()> {
        let omitted = &mut self.copied.omitted;
        match omitted.len() {
            ..MAX_OMISSIONS => omitted.push(api::abridged(&what.to_string(), 400).into()),
            MAX_OMISSIONS => omitted.push("and more".into()),
            _ => {}
        }
        self.charge(ENTRY_COST)
    }
}

/// Sends what is at `from`, to be `to` in an area. The folder `own` stays behind.
pub fn send(
    from: &Path,
    (area, to): (Area, &Path),
    own: &Path,
    budget: u64,
    send: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<Copied> {
    let mut progress = Progress { copied: Copied::default(), budget };
    let mut pending = vec![(from.canonicalize().map_err(failed(from))?, to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        let metadata = fs::symlink_metadata(&from).map_err(failed(&from))?;
        let (kind, file) = if from.starts_with(own)
            || !(metadata.is_dir() || metadata.is_file() || metadata.is_symlink())
        {
            progress.omit(format_args!("{}: it is Fumehood's own, or holds no data", from.display()))?;
            continue;
        } else if metadata.is_dir() {
            for child in fs::read_dir(&from).map_err(failed(&from))? {
                let name = child.map_err(failed(&from))?.file_name();
                pending.push((from.join(&name), to.join(name)));
            }
            (EntryKind::Folder, None)
        } else if metadata.is_symlink() {
            (
                EntryKind::Symlink(fs::read_link(&from).map_err(failed(&from))?.into_os_string().into_vec()),
                None,
            )
        } else {
            (EntryKind::File, Some(fs::File::open(&from).map_err(failed(&from))?))
        };
        progress.charge(ENTRY_COST + metadata.len())?;
        let path = to.into_os_string().into_vec();
        let modified = Timestamp { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() };
        send(Piece::Entry(Entry { area, path, kind, mode: metadata.mode() & 0o777, owner: None, modified }))?;
        if let Some(file) = file {
            let mut rest = file.take(metadata.len());
            let mut chunk = Vec::new();
            while rest.by_ref().take(CHUNK as u64).read_to_end(&mut chunk).map_err(failed(&from))? > 0 {
                progress.copied.bytes += chunk.len() as u64;
                send(Piece::Data(std::mem::take(&mut chunk)))?;
            }
            progress.copied.files += 1;
        }
    }
    Ok(progress.copied)
}

/// Writes a guest's tree at one host path. Each file appears whole, in place of any that has its name.
pub struct Extraction {
    /// The folder that holds the path.
    parent: Dir,
    name: PathBuf,
    umask: u32,
    progress: Progress,
    open: Option<Incoming>,
}

struct Incoming {
    folder: Dir,
    path: PathBuf,
    file: Option<File>,
    modified: Timestamp,
}

const INCOMING: &str = ".fumehood-incoming";

impl Drop for Incoming {
    fn drop(&mut self) {
        // The file is already gone if it was renamed into place.
        let _ = self.folder.remove_file(INCOMING);
    }
}

impl Extraction {
    pub fn new(to: &Path, budget: u64, umask: u16) -> Result<Self> {
        let (parent, name) = to
            .parent()
            .zip(to.file_name())
            .ok_or_else(|| Error::invalid("give a path below / to copy to"))?;
        let parent = Dir::open_ambient_dir(parent, cap_std::ambient_authority()).map_err(failed(parent))?;
        if names::reaches_git(to) {
            return Err(Error::denied(
                "nothing from a sandbox is written in a .git folder. Copy it elsewhere",
            ));
        }
        let copied = Copied { path: to.to_string_lossy().into(), ..Copied::default() };
        Ok(Self {
            parent,
            name: name.into(),
            umask: umask.into(),
            progress: Progress { copied, budget },
            open: None,
        })
    }

    pub fn add(&mut self, piece: Piece) -> Result<()> {
        self.progress.charge(if let Piece::Data(bytes) = &piece {
            bytes.len().max(1) as u64
        } else {
            ENTRY_COST
        })?;
        match (piece, &mut self.open) {
            (Piece::Data(bytes), Some(Incoming { file: Some(file), path, .. })) => {
                self.progress.copied.bytes += bytes.len() as u64;
                file.write_all(&bytes).map_err(failed(path))
            }
            (Piece::Data(_), _) | (Piece::End, None) => Ok(()),
            (Piece::Omitted(what), _) => self.progress.omit(what),
            (Piece::Entry(entry), _) => self.close().and_then(|()| self.begin(entry)),
            (Piece::End, _) => self.close(),
            (Piece::Reuse { .. }, _) => {
                Err(Error::unavailable("the sandbox withheld a file that was asked for"))
            }
        }
    }

    fn begin(&mut self, Entry { path, kind, mode, modified, .. }: Entry) -> Result<()> {
        let inner = Path::new(OsStr::from_bytes(&path));
        if !path.is_empty() && !path.split(|&byte| byte == b'/').all(is_plain_name)
            || inner.iter().count() > MAX_DEPTH
        {
            return Err(Error::unavailable("the sandbox sent a path that is not valid, or too deep"));
        }
        let path: PathBuf = self.name.iter().chain(inner).collect();
        let leaf = match kind {
            _ if names::reaches_git(inner.parent().unwrap_or(inner)) => return Ok(()),
            _ if names::reaches_git(inner) => {
                return self.progress.omit(format_args!("{}: git would obey it", path.display()));
            }
            EntryKind::Folder => {
                let made = host::parent(&self.parent, &path).and_then(|(folder, name)| {
                    host::make_folder(&folder, name, Some(mode & 0o755 & !self.umask | 0o700))
                });
                return made.map_err(failed(&path));
            }
            EntryKind::File => Leaf::file(Blob::of([]), mode & 0o755 & !self.umask | 0o600),
            EntryKind::Symlink(target)
                if names::destination(inner, OsStr::from_bytes(&target).as_ref()).is_some() =>
            {
                Leaf::link(target)
            }
            _ => {
                return self
                    .progress
                    .omit(format_args!("{}: it links to something outside the copy", path.display()));
            }
        };
        let (folder, _) = host::parent(&self.parent, &path).map_err(failed(&path))?;
        // An interrupted copy may have left this file. If it stays, the write below fails.
        let _ = folder.remove_file(INCOMING);
        let file = host_file::write_leaf(&folder, INCOMING.as_ref(), &leaf).map_err(failed(&path))?;
        self.open = Some(Incoming { folder, path, file, modified });
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let Some(mut incoming) = self.open.take() else { return Ok(()) };
        let file = incoming.file.take();
        let Incoming { folder, path, modified, .. } = &incoming;
        let age = time::Duration::new(
            modified.seconds.try_into().unwrap_or(0),
            u32::try_from(modified.nanos).unwrap_or(0) % 1_000_000_000,
        );
        self.progress.copied.files += u64::from(file.is_some());
        let file = file.map(File::into_std);
        let name = path.file_name().unwrap_or_default();
        place(folder, name, file, time::UNIX_EPOCH.checked_add(age)).map_err(failed(path))
    }

    pub fn finish(self) -> Copied {
        self.progress.copied
    }
}

/// Gives the incoming file or link its name. As with `cp`, a file that it replaces keeps its attributes and its other names.
fn place(
    folder: &Dir,
    name: &OsStr,
    file: Option<fs::File>,
    modified: Option<time::SystemTime>,
) -> io::Result<()> {
    host::chown_if_root(folder, INCOMING.as_ref(), folder)?;
    if let Some(file) = file {
        modified.map_or(Ok(()), |time| file.set_modified(time))?;
        if let Some(old) = folder.symlink_metadata(name).ok().filter(Metadata::is_file) {
            let attributes = Attributes::at(folder, name)?.ok_or(io::ErrorKind::NotFound)?;
            let mode = with_executable(attributes.mode & 0o777, file.metadata()?.mode() & 0o100 != 0);
            if cap_std::fs::MetadataExt::nlink(&old) > 1 || attributes.give_to(&file).is_err() {
                let mut target = folder.open_with(
                    name,
                    OpenOptions::new().write(true).truncate(true).follow(FollowSymlinks::No),
                )?;
                return io::copy(&mut folder.open(INCOMING)?, &mut target).map(drop);
            }
            file.set_permissions(PermissionsExt::from_mode(mode))?;
        }
    }
    folder.rename(INCOMING, folder, name)
}
