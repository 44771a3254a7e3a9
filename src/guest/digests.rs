//! The workspace's files and their digests, by which a replay is compared with its original.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::shared::SharedFiles;
use crate::disk::change_time;
use crate::wire::{CHUNK, Failure, Reply, Sender, WORKDIR};

/// These folders differ from run to run whatever the steps are, as does any folder that holds one of the markers.
const SKIPPED_NAMES: [&str; 3] = [".git", "node_modules", "__pycache__"];
const CACHE_MARKERS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
/// The most paths in one reply. Each may be 4 KiB long.
const BATCH: usize = 48;

/// Sends the path and digest of each file in the workspace. With `since`, an older file gets no digest, and a folder in
/// which nothing was written is one path that ends in `/`.
pub async fn send(
    shared: &SharedFiles,
    since: Option<(i64, i64)>,
    tx: &mut Sender,
) -> Result<Reply, Failure> {
    let mut folders = vec![PathBuf::from(WORKDIR)];
    let mut batch = Vec::new();
    while let Some(folder) = folders.pop() {
        let entries: Vec<_> = fs::read_dir(&folder).into_iter().flatten().flatten().collect();
        let is_among = |names: &[&str], entry: &DirEntry| names.iter().any(|name| entry.file_name() == *name);
        if folder != Path::new(WORKDIR) && entries.iter().any(|entry| is_among(&CACHE_MARKERS, entry)) {
            continue;
        }
        for entry in entries.iter().filter(|entry| !is_among(&SKIPPED_NAMES, entry)) {
            let Ok(metadata) = entry.metadata() else { continue };
            let path = entry.path();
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
                let digest = if since.is_none_or(|since| change_time(&metadata) >= since) {
                    Some(digest(&path).await.unwrap_or_default())
                } else {
                    None
                };
                batch.push((name(), digest));
            }
            if batch.len() == BATCH {
                tx.send(&Reply::Digests(std::mem::take(&mut batch))).await?;
            }
        }
    }
    Ok(tx.send(&Reply::Digests(batch)).await.map(|()| Reply::Done)?)
}

async fn digest(path: &Path) -> io::Result<[u8; 32]> {
    if let Ok(target) = fs::read_link(path) {
        return Ok(Sha256::digest([b"-> ", target.as_os_str().as_bytes()].concat()).into());
    }
    let (file, _) = super::files::open(path, File::options().read(true))?;
    let mut hash = Sha256::new();
    let mut chunk = Vec::new();
    while (&file).take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
        hash.update(&chunk);
        chunk.clear();
        tokio::task::yield_now().await;
    }
    Ok(hash.finalize().into())
}
