//! Reads host files into leaves, within the sandbox's disk limit, and writes leaves as host files.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use cap_std::fs::{Dir, File, Metadata, MetadataExt, OpenOptions, Permissions, PermissionsExt};

use super::host::{self, modified, open_regular};
use super::{Blob, BlobWriter, Leaf};
use crate::api::{Error, Result};
use crate::wire::{CHUNK, ENTRY_COST, Stamp, Timestamp};

/// The deepest nesting that is copied. It bounds the stack and the open descriptors.
pub const MAX_DEPTH: usize = 128;

/// A regular file, and its first chunk.
pub struct OpenedFile {
    pub file: File,
    pub metadata: Metadata,
    /// The file's stamp from before the first byte was read.
    stamp: Option<Stamp>,
    pub start: Vec<u8>,
}

impl OpenedFile {
    pub fn new(folder: &Dir, name: impl AsRef<Path>) -> io::Result<Self> {
        let (file, metadata) = open_regular(folder, name)?;
        let stamp = stamp(&metadata);
        let length = metadata.len().min(CHUNK as u64);
        let mut start = Vec::with_capacity(length.try_into().unwrap_or(CHUNK));
        (&file).take(length).read_to_end(&mut start)?;
        Ok(Self { file, metadata, stamp, start })
    }

    /// Reads the content of a file that lists patterns or commits, up to 16 MiB.
    pub fn read_list(mut self) -> io::Result<Vec<u8>> {
        const MAX_LIST: u64 = 16 << 20;
        self.file.take(MAX_LIST - self.start.len() as u64).read_to_end(&mut self.start)?;
        Ok(self.start)
    }

    /// Returns a leaf that keeps the file open and does not copy it. The file must never change.
    pub fn into_open_leaf(self) -> Leaf {
        let content = Blob::within(self.file.into_std().into(), 0, self.metadata.len());
        Leaf {
            modified: modified(&self.metadata),
            stamp: self.stamp,
            ..Leaf::file(content, self.metadata.mode())
        }
    }
}

/// Returns a file's stamp, or `None` if the file is so new that its next change might leave the stamp as it is.
pub fn stamp(metadata: &Metadata) -> Option<Stamp> {
    let changed = Timestamp { seconds: metadata.ctime(), nanos: metadata.ctime_nsec() };
    let stamp = Stamp::pristine(metadata.len(), false, modified(metadata)).touched(metadata.ino(), changed);
    Stamp::is_stable(changed).then_some(stamp)
}

/// Returns `old` if the file has not changed since `old` was read.
pub fn unchanged<'a>(folder: &Dir, name: &OsStr, old: Option<&'a Leaf>) -> Option<&'a Leaf> {
    old.filter(|old| {
        old.stamp.is_some() && folder.symlink_metadata(name).is_ok_and(|found| stamp(&found) == old.stamp)
    })
}

pub fn read_link(folder: &Dir, name: &OsStr) -> io::Result<Leaf> {
    let metadata = folder.symlink_metadata(name)?;
    let stamp = stamp(&metadata);
    let target = folder.read_link_contents(name)?;
    Ok(Leaf { modified: modified(&metadata), stamp, ..Leaf::link(target.as_os_str().as_bytes()) })
}

/// Opens a file or a link, whose content is read only when it is needed.
pub fn open_leaf(folder: &Dir, name: &OsStr) -> io::Result<Leaf> {
    if folder.symlink_metadata(name)?.is_symlink() {
        read_link(folder, name)
    } else {
        OpenedFile::new(folder, name).map(OpenedFile::into_open_leaf)
    }
}

/// Writes a file or a link under a name that must be free. Returns the file, unless it is a link.
pub fn write_leaf(folder: &Dir, name: &OsStr, leaf: &Leaf) -> io::Result<Option<File>> {
    if leaf.is_link {
        return Ok(
            rustix::fs::symlinkat(leaf.target().map_err(io::Error::other)?, folder, name).map(|()| None)?
        );
    }
    let file = folder.open_with(name, OpenOptions::new().write(true).create_new(true))?;
    leaf.content.write_to(&file)?;
    file.set_permissions(Permissions::from_mode(leaf.mode)).map(|()| Some(file))
}

/// Reads the first 256 KiB of a file, following links.
pub fn read_small(file: &Path) -> io::Result<Vec<u8>> {
    Ok(open_through_links(file)?.start)
}

/// Reads an ignore file or an attributes file, up to 16 MiB.
pub fn read_rules(file: &Path) -> io::Result<Vec<u8>> {
    open_through_links(file)?.read_list()
}

fn open_through_links(file: &Path) -> io::Result<OpenedFile> {
    let file = file.canonicalize()?;
    let folder = Dir::open_ambient_dir(file.parent().unwrap_or(&file), cap_std::ambient_authority())?;
    OpenedFile::new(&folder, file.file_name().unwrap_or_default())
}

/// Reads the first 256 KiB of a file at or beneath a folder, through no link.
pub fn read_start(folder: &Path, path: &str) -> io::Result<Vec<u8>> {
    Ok(open_beneath(folder, path)?.start)
}

/// Reads as [`read_start`] does, but up to 16 MiB.
pub fn read_list(folder: &Path, path: &str) -> io::Result<Vec<u8>> {
    open_beneath(folder, path)?.read_list()
}

fn open_beneath(folder: &Path, path: &str) -> io::Result<OpenedFile> {
    let (parent, name) = host::parent(&host::open(folder)?, path.as_ref())?;
    OpenedFile::new(&parent, name)
}

/// Copies host files into blobs, and fails once their total size passes a limit.
pub struct FileReader {
    writer: BlobWriter,
    max_bytes: u64,
    bytes: AtomicU64,
}

impl FileReader {
    pub fn new(writer: BlobWriter, max_bytes: u64) -> Self {
        Self { writer, max_bytes, bytes: 0.into() }
    }

    /// Copies a file's content into a leaf. The inner error is about this file alone.
    pub fn file(&self, OpenedFile { file, metadata, stamp, start }: OpenedFile) -> Result<io::Result<Leaf>> {
        let cost = metadata.len() + ENTRY_COST;
        check_size(self.bytes.fetch_add(cost, Ordering::Relaxed).saturating_add(cost), self.max_bytes)?;
        let leaf =
            |content| Leaf { modified: modified(&metadata), stamp, ..Leaf::file(content, metadata.mode()) };
        Ok(self.writer.add_rest(&start, file, metadata.len())?.map(leaf))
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

/// The stamp of a file that affects what is copied, and that no watch covers.
#[derive(Clone)]
pub struct CachedStat(std::path::PathBuf, Option<Option<Stamp>>);

impl CachedStat {
    /// Records the file's present stamp. Call this before reading the file.
    pub fn of(file: impl Into<std::path::PathBuf>) -> Self {
        let file = file.into();
        let found = std::fs::metadata(&file).ok().map(|found| stamp(&Metadata::from_just_metadata(found)));
        Self(file, found)
    }

    pub fn is_current(&self) -> bool {
        self.1 != Some(None) && Self::of(&self.0).1 == self.1
    }
}
