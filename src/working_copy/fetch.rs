//! Lists and fetches a guest's files. All that the guest answers is checked and counted.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde_bytes::ByteBuf;

use crate::api::{Error, Result};
use crate::guest_client::{self, GuestClient};
use crate::wire::{Child, Fetched, Listing, Receiver, Reply, Request, Stamp};
use crate::workspace::{Blob, BlobWriter, Leaf, is_plain_name};

/// The most paths in one request.
pub const BATCH: usize = 1000;
/// The most bytes of whole paths in one scan of a workspace, each counted with its stamp. That is some two million files.
const MAX_NAMES: u64 = 256 << 20;
const MAX_TARGET: usize = 4096;

pub struct Fetcher<'a> {
    guest: &'a GuestClient,
    blob_writer: BlobWriter,
    room: u64,
    room_for_names: u64,
}

pub enum FetchedFile {
    Nothing,
    Unreadable,
    Leaf { leaf: Leaf, stamp: Stamp, is_stable: bool },
}

pub fn bytes(path: &Path) -> ByteBuf {
    path.as_os_str().as_bytes().to_vec().into()
}

fn spend(room: &mut u64, bytes: usize, what: &str) -> Result<()> {
    let over = || Error::limit(format!("the workspace has {what}. Delete some, or name them in .gitignore"));
    *room = room.checked_sub(bytes.max(1) as u64).ok_or_else(over)?;
    Ok(())
}

impl<'a> Fetcher<'a> {
    pub fn new(guest: &'a GuestClient, blob_writer: BlobWriter) -> Self {
        Self { guest, blob_writer, room: guest.disk_bytes(), room_for_names: MAX_NAMES }
    }

    pub fn with_more_room(self, bytes: u64) -> Self {
        Self { room: self.room + bytes, ..self }
    }

    /// Returns each folder's entries, sorted by name, or `None` for a folder that is unreadable.
    pub async fn list(&mut self, folders: &[&Path]) -> Result<Vec<Option<Vec<(OsString, Child)>>>> {
        let mut channel = self
            .guest
            .open_buffered(&Request::List(folders.iter().map(|path| bytes(path)).collect()))
            .await?;
        let mut listings = Vec::new();
        let mut children = Vec::<(OsString, Child)>::new();
        while listings.len() < folders.len() {
            match guest_client::next(&mut channel.rx).await? {
                Reply::Listed(Listing::Children(some))
                    if some.iter().all(|(name, _)| is_plain_name(name)) =>
                {
                    spend(
                        &mut self.room_for_names,
                        some.iter()
                            .map(|(name, _)| folders[listings.len()].as_os_str().len() + name.len() + 48)
                            .sum(),
                        "too many files",
                    )?;
                    children.extend(
                        some.into_iter().map(|(name, child)| (OsString::from_vec(name.into_vec()), child)),
                    );
                }
                Reply::Listed(Listing::Complete) => {
                    children.sort_unstable_by(|one, other| one.0.cmp(&other.0));
                    children.dedup_by(|one, other| one.0 == other.0);
                    listings.push(Some(std::mem::take(&mut children)));
                }
                Reply::Listed(Listing::Unreadable) if children.is_empty() => listings.push(None),
                _ => return Err(guest_client::protocol_error()),
            }
        }
        Ok(listings)
    }

    pub async fn fetch(&mut self, paths: &[PathBuf]) -> Result<Vec<FetchedFile>> {
        let mut all = Vec::new();
        for some in paths.chunks(BATCH) {
            let mut channel = self
                .guest
                .open_buffered(&Request::Fetch(some.iter().map(|path| bytes(path)).collect()))
                .await?;
            for _ in some {
                all.push(self.receive(&mut channel.rx).await?);
            }
        }
        Ok(all)
    }

    async fn receive(&mut self, rx: &mut Receiver) -> Result<FetchedFile> {
        let mut content = Blob::of([]);
        loop {
            match guest_client::next(rx).await? {
                Reply::Data(bytes) => {
                    spend(&mut self.room, bytes.len(), "changed files that add up to more than its disk_mb")?;
                    self.blob_writer.extend(&mut content, &bytes)?;
                }
                Reply::Fetched(Fetched::Nothing) => return Ok(FetchedFile::Nothing),
                Reply::Fetched(Fetched::Unreadable) => return Ok(FetchedFile::Unreadable),
                Reply::Fetched(Fetched::Leaf { stamp, is_stable, mode, target }) => {
                    let leaf = match target {
                        Some(target) if target.len() > MAX_TARGET || target.contains(&0) => {
                            return Err(guest_client::protocol_error());
                        }
                        Some(target) => Leaf { content: self.blob_writer.add(&target)?, ..Leaf::link([]) },
                        None => Leaf::file(content, mode),
                    };
                    return Ok(FetchedFile::Leaf { leaf, stamp, is_stable });
                }
                _ => return Err(guest_client::protocol_error()),
            }
        }
    }
}
