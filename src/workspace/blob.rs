//! A file's content as it was at one moment.
//!
//! Many blobs share one unnamed file, so each costs one write, and a crash leaves none behind.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::host::{self, open_regular};
use super::text::Lines;
use crate::api::{Error, Result};
use crate::util::lock;
use crate::wire::CHUNK;

/// How many bytes one `BlobWriter` keeps in memory, so that a few small edits hold no descriptor.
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
    /// The file's folder, with its links resolved.
    pub folder: Arc<Path>,
    pub name: Box<OsStr>,
    pub size: u64,
    pub owner: (u32, u32),
    /// A sandbox may see the host's later writes to the file, and so may share it by a hard link.
    pub may_be_linked: bool,
}

/// A part of a file.
#[derive(Debug)]
pub struct Extent {
    file: Arc<File>,
    offset: u64,
    size: u64,
    /// The file belongs to a `BlobWriter`, and nothing else needs these bytes.
    is_packed: bool,
}

/// Frees a large blob's space. Otherwise one long-lived small blob would keep the space of all the large blobs that
/// share its file.
#[cfg(target_os = "linux")]
impl Drop for Extent {
    fn drop(&mut self) {
        use rustix::fs::FallocateFlags as Flags;
        if self.is_packed && self.size >= CHUNK as u64 && Arc::strong_count(&self.file) > 1 {
            // If this fails, the space is freed with the whole file.
            let _ = rustix::fs::fallocate(
                &self.file,
                Flags::PUNCH_HOLE | Flags::KEEP_SIZE,
                self.offset,
                self.size,
            );
        }
    }
}

/// Returns the error for a failure to write or read workspace files in the state folder.
pub fn storage_error(error: io::Error) -> Error {
    Error::unavailable(format!(
        "cannot keep the workspace's files in the state folder: {error}. Check the space there"
    ))
}

impl Blob {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::Inline(bytes.as_ref().into())
    }

    /// Returns a blob for a part of a file, which is only ever read.
    pub fn within(file: Arc<File>, offset: u64, size: u64) -> Self {
        Self::Stored(Extent { file, offset, size, is_packed: false }.into())
    }

    /// Returns the host's file, if the blob covers all of a file that is kept open.
    pub fn open_file(&self) -> Option<&File> {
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

    fn part(&self, from: u64, limit: usize) -> io::Result<Vec<u8>> {
        let length = usize::try_from(self.size() - from).map_or(limit, |rest| rest.min(limit));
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
        self.parts().map(|part| part.map_err(storage_error))
    }

    pub fn write_to(&self, mut target: impl Write) -> io::Result<()> {
        self.parts().try_for_each(|part| target.write_all(&part?))
    }

    /// Reads the whole content, or its first [`MAX_TEXT`] bytes.
    pub fn read_start(&self) -> Result<Vec<u8>> {
        self.part(0, MAX_TEXT).map_err(storage_error)
    }

    /// Reads the content as text. Returns `None` if it is binary or too large.
    pub fn lines(&self) -> Result<Option<Lines>> {
        let bytes = (self.size() <= MAX_TEXT as u64).then(|| self.read_start()).transpose()?;
        Ok(bytes.map(Lines::of).filter(|lines| !lines.bytes.contains(&0)))
    }

    /// Returns whether the two blobs are clones of each other.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Inline(one), Self::Inline(other)) => Arc::ptr_eq(one, other),
            (Self::Stored(one), Self::Stored(other)) => Arc::ptr_eq(one, other),
            (Self::Host(one), Self::Host(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    /// Compares the bytes. A blob that cannot be read equals only its clones.
    pub fn equals(&self, other: &Self) -> bool {
        let is_equal = |pair| matches!(pair, (Ok::<Vec<u8>, io::Error>(one), Ok::<Vec<u8>, io::Error>(other)) if one == other);
        self.ptr_eq(other) || self.size() == other.size() && self.parts().zip(other.parts()).all(is_equal)
    }
}

/// Stores blobs in one shared file, whose space is freed when the last of them is dropped.
pub struct BlobWriter {
    folder: PathBuf,
    pack: Mutex<Option<Arc<File>>>,
    end: AtomicU64,
    offered: AtomicU64,
}

impl BlobWriter {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), pack: Mutex::default(), end: 0.into(), offered: 0.into() }
    }

    /// Reserves `size` bytes, writes `start` at their beginning, and returns the file and the offset.
    fn reserve(&self, start: &[u8], size: u64) -> Result<(Arc<File>, u64)> {
        let file = match &mut *lock(&self.pack) {
            Some(file) => file.clone(),
            none => none.insert(tempfile::tempfile_in(&self.folder).map_err(storage_error)?.into()).clone(),
        };
        let offset = self.end.fetch_add(size, Ordering::Relaxed);
        file.write_all_at(start, offset).map(|()| (file, offset)).map_err(storage_error)
    }

    pub fn add(&self, bytes: &[u8]) -> Result<Blob> {
        let size = bytes.len() as u64;
        if self.offered.fetch_add(size, Ordering::Relaxed) + size <= IN_MEMORY {
            return Ok(Blob::of(bytes));
        }
        self.reserve(bytes, size)
            .map(|(file, offset)| Blob::Stored(Extent { file, offset, size, is_packed: true }.into()))
    }

    /// Stores `start` and then `rest`. A file that grows meanwhile is cut off at `limit`. The inner error is the
    /// reader's.
    pub fn add_rest(&self, start: &[u8], rest: impl Read, limit: u64) -> Result<io::Result<Blob>> {
        let mut size = start.len() as u64;
        if start.len() < CHUNK || size >= limit {
            return self.add(start).map(Ok);
        }
        let (file, offset) = self.reserve(start, limit)?;
        let mut rest = rest.take(limit - size);
        let mut chunk = vec![0; CHUNK];
        loop {
            match rest.read(&mut chunk) {
                Ok(0) => return Ok(Ok(Blob::Stored(Extent { file, offset, size, is_packed: true }.into()))),
                Ok(read) => {
                    file.write_all_at(&chunk[..read], offset + size).map_err(storage_error)?;
                    size += read as u64;
                }
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    /// Appends to a blob whose content comes in parts. `blob` must be empty, or the latest that this writer made.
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
        let writer = BlobWriter::new(&std::env::temp_dir());
        let large = writer.add(&vec![1; (4 << 20) + 1]).unwrap();
        let small = writer.add(b"small").unwrap();
        drop(large);
        let pack = lock(&writer.pack).take().unwrap();
        assert!(pack.metadata().unwrap().blocks() < 2048 && small.read_start().unwrap() == b"small");
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 32, ..crate::seeded() })]

        #[test]
        fn content_comes_back_however_it_was_cut(files in prop::collection::vec(prop::collection::vec((any::<u8>(), 0usize..200_000), 0..4), 1..5)) {
            let mut writer = BlobWriter::new(&std::env::temp_dir());
            let mut packed = Vec::new();
            for parts in files {
                let mut blob = Blob::of([]);
                let parts = Vec::from_iter(parts.into_iter().map(|(byte, count)| vec![byte; count]));
                parts.iter().for_each(|part| writer.extend(&mut blob, part).unwrap());
                let whole = parts.concat();
                let (start, rest) = whole.split_at(whole.len().min(CHUNK));
                packed.push((blob, writer.add_rest(start, rest, whole.len() as u64).unwrap().unwrap(), whole));
            }
            for (one, other, whole) in packed {
                prop_assert!(one.read_start().unwrap() == whole && one.equals(&other));
            }
        }
    }
}
