//! The workspace's files and their digests, by which a replay is compared with its original.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::time::ClockId;
use sha2::{Digest, Sha256};

use super::change_time;
use super::shared::SharedFiles;
use crate::wire::{CHUNK, Failure, Reply, Sender, WORKDIR};

/// These differ from run to run whatever the steps are, as does any folder that holds one of the marks.
const PASSED_OVER: [&str; 3] = [".git", "node_modules", "__pycache__"];
const MARKS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
/// Of paths that may each be 4 KiB long, in one reply.
const BATCH: usize = 48;

/// No later change can have an earlier time.
pub fn now() -> (i64, i64) {
    let time = rustix::time::clock_gettime(ClockId::RealtimeCoarse);
    (time.tv_sec, time.tv_nsec)
}

/// With `since`, an older file gets no digest, and a folder in which nothing was written is one path that ends in `/`.
pub async fn send(
    shared: &SharedFiles,
    since: Option<(i64, i64)>,
    tx: &mut Sender,
) -> Result<Reply, Failure> {
    let (mut folders, mut batch) = (vec![PathBuf::from(WORKDIR)], Vec::new());
    while let Some(folder) = folders.pop() {
        let entries: Vec<_> = fs::read_dir(&folder).into_iter().flatten().flatten().collect();
        let is_among = |names: &[&str], entry: &DirEntry| names.iter().any(|name| entry.file_name() == *name);
        if folder != Path::new(WORKDIR) && entries.iter().any(|entry| is_among(&MARKS, entry)) {
            continue;
        }
        for entry in entries.iter().filter(|entry| !is_among(&PASSED_OVER, entry)) {
            let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else { continue };
            let name = || path.strip_prefix(WORKDIR).unwrap_or(&path).to_string_lossy().into_owned();
            if shared.is_dependency(&path) {
                continue;
            } else if metadata.is_dir()
                && since.is_some()
                && shared.is_unwritten_folder(change_time(&metadata))
            {
                batch.push((name() + "/", None));
            } else if metadata.is_dir() {
                folders.push(path);
            } else if metadata.is_file() || metadata.is_symlink() {
                let digest = match since.is_none_or(|since| change_time(&metadata) >= since) {
                    true => Some(digest(&path).await.unwrap_or_default()),
                    false => None,
                };
                batch.push((name(), digest));
            }
            if batch.len() == BATCH {
                tx.send(&Reply::Surveyed(std::mem::take(&mut batch))).await?;
            }
        }
    }
    Ok(tx.send(&Reply::Surveyed(batch)).await.map(|()| Reply::Done)?)
}

async fn digest(path: &Path) -> io::Result<[u8; 32]> {
    if let Ok(target) = fs::read_link(path) {
        return Ok(Sha256::digest([b"-> ", target.as_os_str().as_bytes()].concat()).into());
    }
    let (file, _) = super::files::open(path, File::options().read(true))?;
    let (mut hash, mut chunk) = (Sha256::new(), Vec::new());
    while (&file).take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
        hash.update(&chunk);
        chunk.clear();
        tokio::task::yield_now().await;
    }
    Ok(hash.finalize().into())
}
