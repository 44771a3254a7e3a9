//! A workspace's files as its guest lists them, and how two such lists differ.

use std::collections::BTreeSet;

use super::format::FileDigests;
use crate::api::{Difference, Digest, Error, FileDifference, Result};
use crate::guest_client::{self, GuestClient};
use crate::wire::{Reply, Request};

/// The most bytes of paths in one list, with each path counted as at least as long as a digest.
const MAX_SIZE: usize = 16 << 20;

/// Lists the workspace with a digest for every file. The caller must bound the wait.
pub async fn digest_all_files(guest: &GuestClient) -> Result<FileDigests> {
    list(guest, &Request::Digest { whole: true }).await
}

/// Lists the workspace with a digest for each file that has changed. The caller must bound the wait.
pub async fn digest_changed_files(guest: &GuestClient) -> Result<FileDigests> {
    list(guest, &Request::Digest { whole: false }).await
}

async fn list(guest: &GuestClient, request: &Request) -> Result<FileDigests> {
    let mut channel = guest.open(request).await?;
    let mut files = FileDigests::new();
    let mut size = 0;
    while size < MAX_SIZE {
        match guest_client::receive(&mut channel.rx).await? {
            Reply::Digests(batch) => {
                size += 1 + batch.iter().map(|(path, _)| path.len().max(64)).sum::<usize>();
                files.extend(batch.into_iter().map(|(path, digest)| (path, digest.map(Digest::from_sha256))));
            }
            Reply::Done => return Ok(files),
            _ => return Err(guest_client::protocol_error()),
        }
    }
    Err(Error::limit("the workspace has too many files to compare"))
}

/// Compares a replay's files with the original's. `first` has the digests that both began with.
pub fn differences(
    first: &FileDigests,
    recorded: &FileDigests,
    replayed: &FileDigests,
) -> Vec<FileDifference> {
    let recorded = &with_folders_listed(recorded, first);
    let replayed = &with_folders_listed(replayed, first);
    let compare = |path: &String| {
        let digest = |files: &FileDigests| {
            files.get(path).map(|digest| digest.clone().or_else(|| first.get(path)?.clone()))
        };
        let difference = match (digest(recorded), digest(replayed)) {
            (Some(one), Some(other)) => (one != other).then_some(Difference::Content)?,
            (Some(_), None) => Difference::OnlyRecorded,
            (None, _) => Difference::OnlyReplayed,
        };
        Some(FileDifference { path: path.clone(), difference })
    };
    BTreeSet::from_iter(recorded.keys().chain(replayed.keys())).into_iter().filter_map(compare).collect()
}

/// Replaces each path that stands for a whole folder with the files that the folder had at the beginning.
fn with_folders_listed(files: &FileDigests, first: &FileDigests) -> FileDigests {
    let mut listed = files.clone();
    for folder in files.keys().filter(|path| path.ends_with('/')) {
        listed.remove(folder);
        let beneath = first.range(folder.clone()..).take_while(|(path, _)| path.starts_with(folder));
        listed.extend(beneath.map(|(path, _)| (path.clone(), None)));
    }
    listed
}
