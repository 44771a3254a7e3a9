//! A file's content as it was at one moment.
//!
//! Many share one file that has no name, so they cost one write each, and no crash leaves them behind.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::host;
use super::intake::open_regular;
use super::text::Lines;
use crate::api::{Error, Result};
use crate::util::lock;
use crate::wire::CHUNK;

/// What one packer keeps in memory, so that a few small edits hold no descriptor.
const IN_MEMORY: u64 = 256 << 10;
/// A larger file is neither merged nor shown line by line.
const MAX_TEXT: usize = 16 << 20;

#[derive(Debug, Clone)]
pub enum Blob {
    Inline(Arc<[u8]>),
    Stored(Arc<Extent>),
    Host(Arc<HostFile>),
}

/// A dependency's file. It stays on the host, and is read as it is by then.
#[derive(Debug)]
pub struct HostFile {
    /// With its links resolved.
    pub folder: Arc<Path>,
    pub name: Box<OsStr>,
    pub size: u64,
    pub owner: (u32, u32),
    /// A sandbox may see the host's later writes to it, and so may share it by a hard link.
    pub may_be_linked: bool,
}

/// A part of a file.
#[derive(Debug)]
pub struct Extent {
    file: Arc<File>,
    offset: u64,
    size: u64,
    /// The file is a [`Packer`]'s, and nothing else needs these bytes.
    is_packed: bool,
}

/// Or one small file that lasts would keep the space of all the large ones that were packed with it.
#[cfg(target_os = "linux")]
impl Drop for Extent {
    fn drop(&mut self) {
        use rustix::fs::FallocateFlags as Flags;
        if self.is_packed && self.size >= CHUNK as u64 && Arc::strong_count(&self.file) > 1 {
            let _ = rustix::fs::fallocate(
                &self.file,
                Flags::PUNCH_HOLE | Flags::KEEP_SIZE,
                self.offset,
                self.size,
            );
        }
    }
}

pub fn unstored(error: io::Error) -> Error {
    Error::unavailable(format!(
        "cannot keep the workspace's files in the state folder: {error}. Check the space there"
    ))
}

impl Blob {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::Inline(bytes.as_ref().into())
    }

    /// A part of a file that is only read.
    pub fn within(file: Arc<File>, offset: u64, size: u64) -> Self {
        Self::Stored(Extent { file, offset, size, is_packed: false }.into())
    }

    /// The host's file, if the blob is all of one that is held open.
    pub fn held_file(&self) -> Option<&File> {
        let Self::Stored(extent) = self else { return None };
        let is_whole =
            !extent.is_packed && extent.file.metadata().is_ok_and(|found| found.len() == extent.size);
        is_whole.then_some(&extent.file)
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Stored(extent) => extent.size,
            Self::Host(file) => file.size,
        }
    }

    fn part(&self, from: u64, most: usize) -> io::Result<Vec<u8>> {
        let length = usize::try_from(self.size() - from).map_or(most, |rest| rest.min(most));
        match self {
            Self::Inline(bytes) => {
                Ok(bytes[usize::try_from(from).map_err(io::Error::other)?..][..length].into())
            }
            Self::Stored(extent) => {
                let mut bytes = vec![0; length];
                extent.file.read_exact_at(&mut bytes, extent.offset + from).map(|()| bytes)
            }
            Self::Host(file) => {
                let mut bytes = vec![0; length];
                let (opened, _) = open_regular(&host::open(&file.folder)?, &*file.name)?;
                opened.into_std().read_exact_at(&mut bytes, from).map(|()| bytes)
            }
        }
    }

    fn parts(&self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        (0..self.size()).step_by(CHUNK).map(|from| self.part(from, CHUNK))
    }

    pub fn chunks(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.parts().map(|part| part.map_err(unstored))
    }

    pub fn write_to(&self, mut target: impl Write) -> io::Result<()> {
        self.parts().try_for_each(|part| target.write_all(&part?))
    }

    /// All of it, or as much as the largest text.
    pub fn start(&self) -> Result<Vec<u8>> {
        self.part(0, MAX_TEXT).map_err(unstored)
    }

    /// `None` if it is binary, or too large.
    pub fn lines(&self) -> Result<Option<Lines>> {
        let bytes = (self.size() <= MAX_TEXT as u64).then(|| self.start()).transpose()?;
        Ok(bytes.map(Lines::of).filter(|lines| !lines.bytes.contains(&0)))
    }

    /// Whether one is a clone of the other.
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Inline(one), Self::Inline(other)) => Arc::ptr_eq(one, other),
            (Self::Stored(one), Self::Stored(other)) => Arc::ptr_eq(one, other),
            (Self::Host(one), Self::Host(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    /// What cannot be read equals nothing else.
    pub fn equals(&self, other: &Self) -> bool {
        let is_equal = |pair| matches!(pair, (Ok::<Vec<u8>, io::Error>(one), Ok::<Vec<u8>, io::Error>(other)) if one == other);
        self.is(other) || self.size() == other.size() && self.parts().zip(other.parts()).all(is_equal)
    }
}

/// Makes blobs. Their space is free again once the last of them is dropped.
pub struct Packer {
    folder: PathBuf,
    pack: Mutex<Option<Arc<File>>>,
    end: AtomicU64,
    offered: AtomicU64,
}

impl Packer {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), pack: Mutex::default(), end: 0.into(), offered: 0.into() }
    }

    /// A place that holds `start`, and has room for `size` bytes in all.
    fn reserve(&self, start: &[u8], size: u64) -> Result<(Arc<File>, u64)> {
        let file = match &mut *lock(&self.pack) {
            Some(file) => file.clone(),
            none => none.insert(tempfile::tempfile_in(&self.folder).map_err(unstored)?.into()).clone(),
        };
        let offset = self.end.fetch_add(size, Ordering::Relaxed);
        file.write_all_at(start, offset).map(|()| (file, offset)).map_err(unstored)
    }

    pub fn add(&self, bytes: &[u8]) -> Result<Blob> {
        let size = bytes.len() as u64;
        if self.offered.fetch_add(size, Ordering::Relaxed) + size <= IN_MEMORY {
            return Ok(Blob::of(bytes));
        }
        self.reserve(bytes, size)
            .map(|(file, offset)| Blob::Stored(Extent { file, offset, size, is_packed: true }.into()))
    }

    /// A file that grows meanwhile is taken no further than `most`. The inner error is the reader's.
    pub fn add_rest(&self, start: &[u8], rest: impl Read, most: u64) -> Result<io::Result<Blob>> {
        let mut size = start.len() as u64;
        if start.len() < CHUNK || size >= most {
            return self.add(start).map(Ok);
        }
        let ((file, offset), mut rest, mut chunk) =
            (self.reserve(start, most)?, rest.take(most - size), vec![0; CHUNK]);
        loop {
            match rest.read(&mut chunk) {
                Ok(0) => return Ok(Ok(Blob::Stored(Extent { file, offset, size, is_packed: true }.into()))),
                Ok(read) => {
                    file.write_all_at(&chunk[..read], offset + size).map_err(unstored)?;
                    size += read as u64;
                }
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    /// For content that comes in parts. `blob` must be empty, or the latest that this made.
    pub fn extend(&mut self, blob: &mut Blob, bytes: &[u8]) -> Result<()> {
        match blob {
            Blob::Inline(start) => *blob = self.add(&[start, bytes].concat())?,
            Blob::Host(_) => return Err(Error::internal("a host's file cannot grow")),
            Blob::Stored(extent) => {
                let extent =
                    Arc::get_mut(extent).ok_or_else(|| Error::internal("a shared blob cannot grow"))?;
                self.reserve(bytes, bytes.len() as u64)?;
                extent.size += bytes.len() as u64;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_large_blob_gives_its_space_back_while_a_small_one_lasts() {
        use std::os::unix::fs::MetadataExt;
        let packer = Packer::new(&std::env::temp_dir());
        let (large, small) = (packer.add(&vec![1; (4 << 20) + 1]).unwrap(), packer.add(b"small").unwrap());
        drop(large);
        let pack = lock(&packer.pack).take().unwrap();
        assert!(pack.metadata().unwrap().blocks() < 2048 && small.start().unwrap() == b"small");
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 32, ..crate::seeded() })]

        #[test]
        fn content_comes_back_however_it_was_cut(files in prop::collection::vec(prop::collection::vec((any::<u8>(), 0usize..200_000), 0..4), 1..5)) {
            let mut packer = Packer::new(&std::env::temp_dir());
            let mut packed = Vec::new();
            for parts in files {
                let (mut blob, parts) = (Blob::of([]), Vec::from_iter(parts.into_iter().map(|(byte, count)| vec![byte; count])));
                parts.iter().for_each(|part| packer.extend(&mut blob, part).unwrap());
                let whole = parts.concat();
                let (start, rest) = whole.split_at(whole.len().min(CHUNK));
                packed.push((blob, packer.add_rest(start, rest, whole.len() as u64).unwrap().unwrap(), whole));
            }
            for (one, other, whole) in packed {
                prop_assert!(one.start().unwrap() == whole && one.equals(&other));
            }
        }
    }
}
