//! Reading host files into leaves, within the sandbox's disk limit.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, File, FileType, Metadata, MetadataExt, OpenOptions};

use super::{Blob, Leaf, Packer};
use crate::api::{Error, Result};
use crate::wire::{CHUNK, ENTRY_COST, Stamp, Timestamp};

/// The deepest nesting that is copied. It bounds the stack and the open descriptors.
pub const MAX_DEPTH: usize = 128;

/// A regular file, and its first chunk.
pub struct Opened {
    pub file: File,
    pub metadata: Metadata,
    /// As it stood before the first byte was read.
    stamp: Option<Stamp>,
    pub start: Vec<u8>,
}

impl Opened {
    pub fn new(folder: &Dir, name: impl AsRef<Path>) -> io::Result<Self> {
        let (file, metadata) = open_regular(folder, name)?;
        let (stamp, length) = (stamp(&metadata), metadata.len().min(CHUNK as u64));
        let mut start = Vec::with_capacity(length.try_into().unwrap_or(CHUNK));
        (&file).take(length).read_to_end(&mut start)?;
        Ok(Self { file, metadata, stamp, start })
    }

    /// The content of a file that lists patterns or commits, up to 16 MiB.
    pub fn list(mut self) -> io::Result<Vec<u8>> {
        const MAX_LIST: u64 = 16 << 20;
        self.file.take(MAX_LIST - self.start.len() as u64).read_to_end(&mut self.start)?;
        Ok(self.start)
    }

    /// For a file that never changes, which is then not copied.
    pub fn hold(self) -> Leaf {
        let content = Blob::within(self.file.into_std().into(), 0, self.metadata.len());
        Leaf {
            modified: modified(&self.metadata),
            stamp: self.stamp,
            ..Leaf::file(content, self.metadata.mode())
        }
    }
}

/// Follows no link and waits for no pipe, even if the name has just come to mean one.
pub fn open_regular(folder: &Dir, name: impl AsRef<Path>) -> io::Result<(File, Metadata)> {
    let file =
        folder.open_with(name, OpenOptions::new().read(true).follow(FollowSymlinks::No).nonblock(true))?;
    let metadata = file.metadata()?;
    if metadata.is_file() { Ok((file, metadata)) } else { Err(io::Error::other("not a regular file")) }
}

/// What a folder holds.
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

/// `None` if the next change might leave it as it is.
pub fn stamp(metadata: &Metadata) -> Option<Stamp> {
    let changed = Timestamp { seconds: metadata.ctime(), nanos: metadata.ctime_nsec() };
    let stamp = Stamp::pristine(metadata.len(), false, modified(metadata)).touched(metadata.ino(), changed);
    Stamp::is_settled(changed).then_some(stamp)
}

/// `old`, if the file has not changed since that was read.
pub fn unchanged<'a>(folder: &Dir, name: &OsStr, old: Option<&'a Leaf>) -> Option<&'a Leaf> {
    old.filter(|old| {
        old.stamp.is_some() && folder.symlink_metadata(name).is_ok_and(|found| stamp(&found) == old.stamp)
    })
}

pub fn link(folder: &Dir, name: &OsStr) -> io::Result<Leaf> {
    let metadata = folder.symlink_metadata(name)?;
    let (stamp, target) = (stamp(&metadata), folder.read_link_contents(name)?);
    Ok(Leaf { modified: modified(&metadata), stamp, ..Leaf::link(target.as_os_str().as_bytes()) })
}

pub struct Intake {
    packer: Packer,
    max_bytes: u64,
    bytes: AtomicU64,
}

impl Intake {
    pub fn new(packer: Packer, max_bytes: u64) -> Self {
        Self { packer, max_bytes, bytes: 0.into() }
    }

    /// The inner error is about this file alone.
    pub fn file(&self, Opened { file, metadata, stamp, start }: Opened) -> Result<io::Result<Leaf>> {
        let cost = metadata.len() + ENTRY_COST;
        check_size(self.bytes.fetch_add(cost, Ordering::Relaxed).saturating_add(cost), self.max_bytes)?;
        let leaf =
            |content| Leaf { modified: modified(&metadata), stamp, ..Leaf::file(content, metadata.mode()) };
        Ok(self.packer.add_rest(&start, file, metadata.len())?.map(leaf))
    }
}

pub fn check_size(bytes: u64, max_bytes: u64) -> Result<()> {
    if bytes <= max_bytes {
        return Ok(());
    }
    Err(Error::limit(format!(
        "the workspace is larger than the sandbox's disk_mb of {}. Raise that, copy a subfolder, or have the \
         user add large files to workspace.exclude",
        max_bytes >> 20
    )))
}

/// A file that bears on what is copied, and that no watch covers.
#[derive(Clone)]
pub struct Witness(std::path::PathBuf, Option<Option<Stamp>>);

impl Witness {
    /// To be made before the file is read.
    pub fn of(file: impl Into<std::path::PathBuf>) -> Self {
        let file = file.into();
        let found = std::fs::metadata(&file).ok().map(|found| stamp(&Metadata::from_just_metadata(found)));
        Self(file, found)
    }

    pub fn holds(&self) -> bool {
        self.1 != Some(None) && Self::of(&self.0).1 == self.1
    }
}
