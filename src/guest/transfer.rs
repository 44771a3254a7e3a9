//! Streaming one file in or out, with exactly the rights that commands have.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::Access;
use rustix::io::Errno;

use super::Layout;
use super::files::{make_room, open, special};
use crate::wire::{CHUNK, Failure, Input, Receiver, Reply, Sender};

/// How the name of a file begins while it is on its way.
pub const INCOMING: &str = ".fumehood-incoming-";

/// The files of /proc and /sys give their size as 0 or as a page, whatever they hold. So a small file is read first.
const PAGE: u64 = 64 << 10;
const MAX_UNSIZED: u64 = 16 << 20;

/// A new file, which is removed unless it has been renamed.
pub struct Draft {
    pub path: PathBuf,
    pub file: File,
}

impl Draft {
    pub fn new(folder: &Path) -> io::Result<Self> {
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        let path = folder.join(format!("{INCOMING}{}", DRAFTS.fetch_add(1, Ordering::Relaxed)));
        create_anew(&path).map(|file| Self { path, file })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A command or a snapshot may have put anything there, a pipe or a link too.
pub fn create_anew(path: &Path) -> io::Result<File> {
    let _ = fs::remove_file(path);
    File::create_new(path)
}

/// The file appears whole or not at all. One that it replaces hands down its mode, and a link to that stays.
pub async fn receive(layout: &Layout, path: &Path, rx: &mut Receiver) -> Result<Reply, Failure> {
    let failed = |error: io::Error| Failure::io(path.display(), error);
    let (place, old) = (path.canonicalize().unwrap_or_else(|_| path.into()), fs::metadata(path).ok());
    match &old {
        _ if layout.may_use_hatch(path) => return Err(failed(Errno::ACCESS.into())),
        Some(old) if old.is_dir() => return Err(failed(Errno::ISDIR.into())),
        Some(old) if !old.is_file() => return Err(special(path)),
        Some(_) => rustix::fs::access(path, Access::WRITE_OK).map_err(|error| failed(error.into()))?,
        None => place.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?,
    }
    let (draft, mut size) = (Draft::new(place.parent().unwrap_or(&place)).map_err(failed)?, 0);
    let mut file = &draft.file;
    old.map_or(Ok(()), |old| file.set_permissions(old.permissions())).map_err(failed)?;
    while let Input::Data(bytes) = rx.receive().await? {
        make_room(layout, bytes.len() as u64).and_then(|()| file.write_all(&bytes)).map_err(failed)?;
        size += bytes.len() as u64;
    }
    fs::rename(&draft.path, &place).map_err(failed)?;
    Ok(Reply::Written { size })
}

pub async fn send(path: &Path, skip: u64, tx: &mut Sender) -> Result<Reply, Failure> {
    let failed = |error: io::Error| Failure::io(path.display(), error);
    match fs::metadata(path).map_err(failed)? {
        found if found.is_dir() => return Err(failed(Errno::ISDIR.into())),
        found if !found.is_file() => return Err(special(path)),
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
