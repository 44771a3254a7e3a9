//! A workspace's files as its guest lists them, and how two such lists differ.

use std::collections::BTreeSet;

use super::guest::{self, Guest};
use super::recording::Files;
use crate::api::{Difference, Digest, Error, FileDifference, Result};
use crate::wire::{Reply, Request};

/// Of all the paths in one list, each counted as at least as long as a digest.
const MAX_SIZE: usize = 16 << 20;

/// Unless `whole`, only the files that have changed get a digest. The caller must bound the wait.
pub async fn take(guest: &Guest, whole: bool) -> Result<Files> {
    let (mut channel, mut files, mut size) = (guest.open(&Request::Survey { whole }).await?, Files::new(), 0);
    while size < MAX_SIZE {
        match guest::receive(&mut channel.rx).await? {
            Reply::Surveyed(batch) => {
                size += 1 + batch.iter().map(|(path, _)| path.len().max(64)).sum::<usize>();
                files.extend(batch.into_iter().map(|(path, digest)| (path, digest.map(Digest::from_sha256))));
            }
            Reply::Done => return Ok(files),
            _ => return Err(guest::confused()),
        }
    }
    Err(Error::limit("the workspace has too many files to compare"))
}

/// `first` has the digests of both at their beginning.
pub fn differences(first: &Files, recorded: &Files, replayed: &Files) -> Vec<FileDifference> {
    let recorded = &with_folders_listed(recorded, first);
    let replayed = &with_folders_listed(replayed, first);
    let compare = |path: &String| {
        let digest =
            |files: &Files| files.get(path).map(|digest| digest.clone().or_else(|| first.get(path)?.clone()));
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
fn with_folders_listed(files: &Files, first: &Files) -> Files {
    let mut listed = files.clone();
    for folder in files.keys().filter(|path| path.ends_with('/')) {
        listed.remove(folder);
        let beneath = first.range(folder.clone()..).take_while(|(path, _)| path.starts_with(folder));
        listed.extend(beneath.map(|(path, _)| (path.clone(), None)));
    }
    listed
}
