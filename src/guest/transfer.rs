//! Streaming one file in or out, with exactly the rights that commands have.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::Access;
use rustix::io::Errno;

use super::files::{make_room, not_a_regular_file, open};
use super::layout::Layout;
use crate::wire::{CHUNK, Failure, Input, Receiver, Reply, Sender};

/// The prefix of a file's name while the file is being received.
pub const INCOMING_PREFIX: &str = ".fumehood-incoming-";

/// The files of /proc and /sys give their size as 0 or as a page, whatever they hold. So a small file is read first.
const PAGE: u64 = 64 << 10;
const MAX_UNSIZED: u64 = 16 << 20;

/// A new file, which is removed unless it has been renamed.
pub struct IncomingFile {
    pub path: PathBuf,
    pub file: File,
}

impl IncomingFile {
    pub fn new(folder: &Path) -> io::Result<Self> {
        static COUNTER: AtomicU64 = AtomicU64::new(0);
        let path = folder.join(format!("{INCOMING_PREFIX}{}", COUNTER.fetch_add(1, Ordering::Relaxed)));
        create_anew(&path).map(|file| Self { path, file })
    }
}

impl Drop for IncomingFile {
    fn drop(&mut self) {
        // After a rename there is nothing to remove.
        let _ = fs::remove_file(&self.path);
    }
}

/// Creates a file in place of whatever has its name. A command or a snapshot may have put anything there, a pipe or a
/// link too. If that cannot be removed, the creation fails.
pub fn create_anew(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    File::create_new(path)
}

/// Receives a file, which appears whole or not at all. It takes the mode of the file that it replaces, and a link to
/// that file stays.
pub async fn receive(layout: &Layout, path: &Path, rx: &mut Receiver) -> Result<Reply, Failure> {
    let failed = |error: io::Error| Failure::io(path.display(), error);
    let place = path.canonicalize().unwrap_or_else(|_| path.into());
    let old = fs::metadata(path).ok();
    match &old {
        _ if layout.may_use_write_path(path) => return Err(failed(Errno::ACCESS.into())),
        Some(old) if old.is_dir() => return Err(failed(Errno::ISDIR.into())),
        Some(old) if !old.is_file() => return Err(not_a_regular_file(path)),
        Some(_) => rustix::fs::access(path, Access::WRITE_OK).map_err(|error| failed(error.into()))?,
        None => place.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?,
    }
    let incoming = IncomingFile::new(place.parent().unwrap_or(&place)).map_err(failed)?;
    let mut size = 0;
    let mut file = &incoming.file;
    old.map_or(Ok(()), |old| file.set_permissions(old.permissions())).map_err(failed)?;
    while let Input::Data(bytes) = rx.receive().await? {
        make_room(layout, bytes.len() as u64).and_then(|()| file.write_all(&bytes)).map_err(failed)?;
        size += bytes.len() as u64;
    }
    fs::rename(&incoming.path, &place).map_err(failed)?;
    Ok(Reply::Written { size })
}

pub async fn send(path: &Path, skip: u64, tx: &mut Sender) -> Result<Reply, Failure> {
    let failed = |error: io::Error| Failure::io(path.display(), error);
    match fs::metadata(path).map_err(failed)? {
        found if found.is_dir() => return Err(failed(Errno::ISDIR.into())),
        found if !found.is_file() => return Err(not_a_regular_file(path)),
        _ => {}
    }
    let (mut file, metadata) = open(path, File::options().read(true)).map_err(failed)?;
    let (size, mut rest): (_, Box<dyn Read>) = if metadata.len() > PAGE {
        let start = file.seek(SeekFrom::Start(skip.min(metadata.len()))).map_err(failed)?;
        (metadata.len(), Box::new(file.take(metadata.len() - start)))
    } else {
        let mut whole = Vec::new();
        let size = file.take(MAX_UNSIZED + 1).read_to_end(&mut whole).map_err(failed)? as u64;
        if size > MAX_UNSIZED {
            return Err(failed(Errno::FBIG.into()));
        }
        let mut whole = io::Cursor::new(whole);
        whole.set_position(skip);
        (size, Box::new(whole))
    };
    tx.send(&Reply::File { size, more: false }).await?;
    loop {
        let mut chunk = Vec::with_capacity(CHUNK);
        if rest.by_ref().take(CHUNK as u64).read_to_end(&mut chunk).map_err(failed)? == 0 {
            return Ok(Reply::Done);
        }
        tx.send(&Reply::Data(chunk.into())).await?;
    }
}
