//! Listing, fetching and amending a guest's files. All that it answers is checked and counted.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Work;
use crate::api::{Error, Result};
use crate::service::guest::{self, PATIENCE};
use crate::service::recording::Step;
use crate::service::sandbox::Sandbox;
use crate::wire::{
    Amendment, Batch, Channel, Child, Expect, Fetched, Listing, Put, Receiver, Reply, Request, Stamp,
};
use crate::workspace::{Blob, Leaf, Packer, Tree, is_plain_name};

/// Paths in one request.
pub const BATCH: usize = 1000;
/// Bytes of whole paths in one look at a workspace, each counted with its stamp. That is some two million files.
const MAX_NAMES: u64 = 256 << 20;
const MAX_TARGET: usize = 4096;
/// More than this at once ends a recording.
const MAX_RECORDED: u64 = 32 << 20;

pub struct Fetcher<'a> {
    sandbox: &'a Sandbox,
    packer: Packer,
    room: u64,
    room_for_names: u64,
}

pub enum Got {
    Nothing,
    Unreadable,
    Leaf { leaf: Leaf, stamp: Stamp, is_settled: bool },
}

fn bytes(path: &Path) -> ByteBuf {
    path.as_os_str().as_bytes().to_vec().into()
}

fn spend(room: &mut u64, bytes: usize, what: &str) -> Result<()> {
    let over = || Error::limit(format!("the workspace has {what}. Delete some, or name them in .gitignore"));
    *room = room.checked_sub(bytes.max(1) as u64).ok_or_else(over)?;
    Ok(())
}

impl<'a> Fetcher<'a> {
    pub fn new(sandbox: &'a Sandbox, work: &Work) -> Self {
        Self {
            sandbox,
            packer: work.mirrors.packer(),
            room: sandbox.limits.disk_mb.get() << 20,
            room_for_names: MAX_NAMES,
        }
    }

    async fn ask(&self, request: Request) -> Result<Channel> {
        let mut channel = self.sandbox.guest.open(&request).await?;
        channel.rx = channel.rx.buffered();
        Ok(channel)
    }

    /// Each folder's names come back sorted, or `None` if it is unreadable.
    pub async fn list(&mut self, folders: &[&Path]) -> Result<Vec<Option<Vec<(OsString, Child)>>>> {
        let mut channel = self.ask(Request::List(folders.iter().map(|path| bytes(path)).collect())).await?;
        let (mut listings, mut children) = (Vec::new(), Vec::<(OsString, Child)>::new());
        while listings.len() < folders.len() {
            match guest::next(&mut channel.rx).await? {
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
                _ => return Err(guest::confused()),
            }
        }
        Ok(listings)
    }

    pub async fn fetch(&mut self, paths: &[PathBuf]) -> Result<Vec<Got>> {
        let mut all = Vec::new();
        for some in paths.chunks(BATCH) {
            let mut channel = self.ask(Request::Fetch(some.iter().map(|path| bytes(path)).collect())).await?;
            for _ in some {
                all.push(self.receive(&mut channel.rx).await?);
            }
        }
        Ok(all)
    }

    async fn receive(&mut self, rx: &mut Receiver) -> Result<Got> {
        let mut content = Blob::of([]);
        loop {
            match guest::next(rx).await? {
                Reply::Data(bytes) => {
                    spend(&mut self.room, bytes.len(), "changed files that add up to more than its disk_mb")?;
                    self.packer.extend(&mut content, &bytes)?;
                }
                Reply::Fetched(Fetched::Nothing) => return Ok(Got::Nothing),
                Reply::Fetched(Fetched::Unreadable) => return Ok(Got::Unreadable),
                Reply::Fetched(Fetched::Leaf { stamp, is_settled, mode, target }) => {
                    let leaf = match target {
                        Some(target) if target.len() > MAX_TARGET || target.contains(&0) => {
                            return Err(guest::confused());
                        }
                        Some(target) => Leaf { content: self.packer.add(&target)?, ..Leaf::link([]) },
                        None => Leaf::file(content, mode),
                    };
                    return Ok(Got::Leaf { leaf, stamp, is_settled });
                }
                _ => return Err(guest::confused()),
            }
        }
    }
}

pub struct Order {
    pub path: PathBuf,
    pub expect: Expect,
    pub what: What,
}

pub enum What {
    Leaf(Option<Leaf>),
    Folder,
    /// It stays if it is not empty.
    NoFolder,
}

impl Order {
    pub fn new(path: impl Into<PathBuf>, what: What) -> Self {
        Self { path: path.into(), expect: Expect::Anything, what }
    }

    fn leaf(&self) -> Option<&Leaf> {
        if let What::Leaf(leaf) = &self.what { leaf.as_ref() } else { None }
    }

    /// What makes room comes first, and a folder goes only after what it holds.
    fn rank(&self) -> (u8, isize) {
        let depth = self.path.iter().count().cast_signed();
        match self.what {
            What::Leaf(None) => (0, 0),
            What::NoFolder => (1, -depth),
            What::Folder => (2, depth),
            What::Leaf(_) => (3, 0),
        }
    }
}

/// Returns the paths of the leaves that were not as expected, or could not be written.
pub async fn amend(sandbox: &Sandbox, mut orders: Vec<Order>) -> Result<HashSet<PathBuf>> {
    if orders.is_empty() {
        return Ok(HashSet::new());
    }
    orders.sort_by_key(Order::rank);
    let mut channel = sandbox.guest.open(&Request::Amend).await?;
    let mut batch = Batch::new(&mut channel.tx);
    let sent = async {
        for order in &orders {
            let what = match &order.what {
                What::Leaf(Some(leaf)) if leaf.is_link => Put::Link(leaf.content.start()?.into()),
                What::Leaf(Some(leaf)) => Put::File { mode: leaf.mode },
                What::Leaf(None) => Put::NoLeaf,
                What::Folder => Put::Folder,
                What::NoFolder => Put::NoFolder,
            };
            for chunk in order
                .leaf()
                .filter(|leaf| !leaf.is_link)
                .map(|leaf| leaf.content.chunks())
                .into_iter()
                .flatten()
            {
                push(&mut batch, Amendment::Data(chunk?.into())).await?;
            }
            push(&mut batch, Amendment::Put { path: bytes(&order.path), expect: order.expect, what }).await?;
        }
        push(&mut batch, Amendment::End).await?;
        guest::within(PATIENCE, async { Ok(batch.flush().await?) }).await
    };
    let sent = sent.await;
    // A guest that stopped reading has said why.
    let Reply::Refused(refused) =
        guest::next(&mut channel.rx).await.and_then(|reply| sent.map(|()| reply))?
    else {
        return Err(guest::confused());
    };
    let refused: HashSet<_> = refused.into_iter().collect();
    let (failed, done): (Vec<_>, Vec<_>) =
        orders.into_iter().zip(0..).partition(|(_, number)| refused.contains(number));
    sandbox.journal.record(|| {
        let size: u64 =
            done.iter().filter_map(|(order, _)| order.leaf()).map(|leaf| leaf.content.size()).sum();
        let files = (size <= MAX_RECORDED)
            .then(|| done.iter().map(|(order, _)| Amended::of(order)).collect())
            .flatten();
        files.map_or(Step::Cut, |files| Step::Amend { files })
    });
    Ok(failed
        .into_iter()
        .filter(|(order, _)| matches!(order.what, What::Leaf(_)))
        .map(|(order, _)| order.path)
        .collect())
}

/// Removes the files of a tree that the sandbox began with, and has not touched. Returns the paths of the others.
pub async fn remove_untouched(sandbox: &Sandbox, tree: &Tree) -> Result<HashSet<PathBuf>> {
    let mut orders = Vec::new();
    tree.walk(&mut |path, node| {
        orders.push(match node.leaf() {
            Some(leaf) => Order {
                path: path.into(),
                expect: Expect::Leaf(leaf.pristine_stamp()),
                what: What::Leaf(None),
            },
            None => Order::new(path, What::NoFolder),
        });
        true
    });
    amend(sandbox, orders).await
}

async fn push(batch: &mut Batch<'_>, amendment: Amendment) -> Result<()> {
    guest::within(PATIENCE, async { Ok(batch.push(&amendment).await?) }).await
}

/// An order, as a recording keeps it.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Amended {
    Leaf { path: String, is_link: bool, mode: u32, base64: String },
    NoLeaf { path: String },
    Folder { path: String },
    NoFolder { path: String },
}

impl Amended {
    fn of(order: &Order) -> Option<Self> {
        let path = order.path.to_string_lossy().into();
        Some(match &order.what {
            What::Leaf(Some(Leaf { content, is_link, mode, .. })) => {
                let bytes = content.chunks().collect::<Result<Vec<_>>>().ok()?.concat();
                Self::Leaf { path, is_link: *is_link, mode: *mode, base64: BASE64_STANDARD.encode(bytes) }
            }
            What::Leaf(None) => Self::NoLeaf { path },
            What::Folder => Self::Folder { path },
            What::NoFolder => Self::NoFolder { path },
        })
    }
}

pub async fn replay(sandbox: &Sandbox, files: Vec<Amended>) -> Result<()> {
    let order = |file| match file {
        Amended::Leaf { path, is_link, mode, base64 } => {
            let content = Blob::of(BASE64_STANDARD.decode(base64).unwrap_or_default());
            Order::new(path, What::Leaf(Some(Leaf { is_link, ..Leaf::file(content, mode) })))
        }
        Amended::NoLeaf { path } => Order::new(path, What::Leaf(None)),
        Amended::Folder { path } => Order::new(path, What::Folder),
        Amended::NoFolder { path } => Order::new(path, What::NoFolder),
    };
    amend(sandbox, files.into_iter().map(order).collect()).await.map(drop)
}
