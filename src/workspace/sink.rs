//! Turning host files into pieces of a tree, within the sandbox's disk limit.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, File, FileType, Metadata, MetadataExt, OpenOptions};

use crate::api::{Error, Result};
use crate::wire::{Area, CHUNK, Entry, EntryKind, Piece, Timestamp};

/// The deepest nesting that is copied. It bounds the stack and the open descriptors.
pub const MAX_DEPTH: usize = 128;

pub struct Sink<'a> {
    send: &'a mut dyn FnMut(Piece) -> Result<()>,
    max_bytes: u64,
    bytes: u64,
}

/// A regular file, and its first chunk.
pub struct Opened {
    file: File,
    metadata: Metadata,
    pub start: Vec<u8>,
}

impl Opened {
    /// Follows no link and waits for no pipe, even if the name has just come to mean one.
    pub fn new(folder: &Dir, name: impl AsRef<Path>) -> io::Result<Self> {
        let mut file = folder
            .open_with(name, OpenOptions::new().read(true).follow(FollowSymlinks::No).nonblock(true))?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let start = next_chunk(&mut file, metadata.len())?;
        Ok(Self { file, metadata, start })
    }
}

fn next_chunk(file: &mut File, size: u64) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(size.try_into().unwrap_or(CHUNK).min(CHUNK));
    file.take(CHUNK as u64).read_to_end(&mut chunk)?;
    Ok(chunk)
}

/// What a folder holds, in a stable order.
pub fn children(folder: &Dir) -> io::Result<Vec<(OsString, FileType)>> {
    let describe = |entry: cap_std::fs::DirEntry| {
        // Some file systems do not give a type with the name.
        let kind = entry.file_type().ok().filter(|kind| *kind != FileType::unknown());
        Ok((entry.file_name(), kind.map_or_else(|| entry.metadata().map(|found| found.file_type()), Ok)?))
    };
    let mut children = folder.entries()?.map(|entry| describe(entry?)).collect::<io::Result<Vec<_>>>()?;
    children.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(children)
}

impl<'a> Sink<'a> {
    pub fn new(send: &'a mut dyn FnMut(Piece) -> Result<()>, max_bytes: u64) -> Self {
        Self { send, max_bytes, bytes: 0 }
    }

    pub fn folder(&mut self, path: &Path, metadata: &Metadata) -> Result<()> {
        self.entry(path, EntryKind::Folder, metadata.mode() | 0o700, modified(metadata))
    }

    pub fn symlink(&mut self, path: &Path, target: OsString, metadata: &Metadata) -> Result<()> {
        self.entry(path, EntryKind::Symlink(target.into_vec()), 0o777, modified(metadata))
    }

    pub fn file(&mut self, path: &Path, Opened { mut file, metadata, start }: Opened) -> Result<()> {
        self.charge(metadata.len())?;
        self.entry(path, EntryKind::File, metadata.mode(), modified(&metadata))?;
        let (mut chunk, mut sent) = (start, 0);
        loop {
            let full = chunk.len() == CHUNK;
            sent += chunk.len() as u64;
            (self.send)(Piece::Data(chunk))?;
            // A file that grows meanwhile is taken no further than it was charged for.
            if !full || sent >= metadata.len() {
                return Ok(());
            }
            chunk = next_chunk(&mut file, metadata.len()).map_err(|error| {
                Error::unavailable(format!("cannot read {}: {error}. Try again", path.display()))
            })?;
        }
    }

    /// A file that the host does not have in this form.
    pub fn text(&mut self, path: &Path, text: String) -> Result<()> {
        self.entry(path, EntryKind::File, 0o644, Timestamp::now())?;
        text.as_bytes().chunks(CHUNK).try_for_each(|chunk| (self.send)(Piece::Data(chunk.to_vec())))
    }

    fn entry(&mut self, path: &Path, kind: EntryKind, mode: u32, modified: Timestamp) -> Result<()> {
        self.charge(crate::wire::ENTRY_COST)?;
        let path = path.as_os_str().as_bytes().to_vec();
        (self.send)(Piece::Entry(Entry {
            area: Area::Workspace,
            path,
            kind,
            mode: mode & 0o777,
            owner: None,
            modified,
        }))
    }

    fn charge(&mut self, bytes: u64) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes <= self.max_bytes {
            return Ok(());
        }
        Err(Error::limit(format!(
            "the workspace is larger than the sandbox's disk_mb of {}. Raise that, copy a subfolder, or have the \
             user add large files to workspace.exclude",
            self.max_bytes >> 20
        )))
    }
}

fn modified(metadata: &Metadata) -> Timestamp {
    Timestamp { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() }
}
