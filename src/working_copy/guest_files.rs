//! Writes single files into a sandbox's workspace from the host.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::fetch;
use crate::api::Result;
use crate::api::audit::Event;
use crate::guest_client::{self, GuestClient, REPLY_TIMEOUT};
use crate::wire::{Batch, Expect, Put, Reply, Request, WorkspaceEdit};
use crate::workspace::{Blob, Leaf, Tree};

/// An update of more bytes than this at once ends a recording.
const MAX_RECORDED: u64 = 32 << 20;
pub const SCRIPT_TIMEOUT: Duration = Duration::from_mins(10);

/// How a workspace tells its sandbox what has happened.
pub trait WorkspaceObserver: Send + Sync {
    /// Adds an event to the audit log.
    fn note(&self, event: Event);

    /// Reports files that the host has written. `updates` gives `None` if they are too large to record.
    fn files_updated(&self, updates: &dyn Fn() -> Option<Vec<RecordedUpdate>>);

    /// Reports paths of a mounted folder that the sandbox could now write. The sandbox must end.
    fn guards_broken(&self, paths: Vec<String>);
}

/// A sandbox's files, whether or not they are bound to a host folder.
pub struct GuestFiles {
    pub guest: Arc<GuestClient>,
    pub observer: Arc<dyn WorkspaceObserver>,
    /// Whoever writes a file holds this, from reading the file to writing it.
    pub write_lock: tokio::sync::Mutex<()>,
}

pub struct FileUpdate {
    pub path: PathBuf,
    pub expect: Expect,
    pub what: Update,
}

pub enum Update {
    /// Writes a file or a link, or removes it.
    Leaf(Option<Leaf>),
    Folder,
    /// Removes a folder, if it is empty.
    NoFolder,
}

impl FileUpdate {
    pub fn new(path: impl Into<PathBuf>, what: Update) -> Self {
        Self { path: path.into(), expect: Expect::Anything, what }
    }

    fn leaf(&self) -> Option<&Leaf> {
        if let Update::Leaf(leaf) = &self.what { leaf.as_ref() } else { None }
    }

    /// What makes room comes first, and a folder goes only after what it holds.
    fn rank(&self) -> (u8, isize) {
        let depth = self.path.iter().count().cast_signed();
        match self.what {
            Update::Leaf(None) => (0, 0),
            Update::NoFolder => (1, -depth),
            Update::Folder => (2, depth),
            Update::Leaf(_) => (3, 0),
        }
    }
}

impl GuestFiles {
    /// Makes the updates, and returns the paths of the files that were not as expected, or could not be written.
    pub async fn update(&self, mut updates: Vec<FileUpdate>) -> Result<HashSet<PathBuf>> {
        if updates.is_empty() {
            return Ok(HashSet::new());
        }
        updates.sort_by_key(FileUpdate::rank);
        let mut channel = self.guest.open(&Request::Edit).await?;
        let mut batch = Batch::new(&mut channel.tx);
        let sent = async {
            for update in &updates {
                let what = match &update.what {
                    Update::Leaf(Some(leaf)) if leaf.is_link => Put::Link(leaf.content.read_start()?.into()),
                    Update::Leaf(Some(leaf)) => Put::File { mode: leaf.mode },
                    Update::Leaf(None) => Put::NoLeaf,
                    Update::Folder => Put::Folder,
                    Update::NoFolder => Put::NoFolder,
                };
                for chunk in update
                    .leaf()
                    .filter(|leaf| !leaf.is_link)
                    .map(|leaf| leaf.content.chunks())
                    .into_iter()
                    .flatten()
                {
                    push(&mut batch, WorkspaceEdit::Data(chunk?.into())).await?;
                }
                push(
                    &mut batch,
                    WorkspaceEdit::Put { path: fetch::bytes(&update.path), expect: update.expect, what },
                )
                .await?;
            }
            push(&mut batch, WorkspaceEdit::End).await?;
            guest_client::with_timeout(REPLY_TIMEOUT, async { Ok(batch.flush().await?) }).await
        };
        let sent = sent.await;
        // A guest that stopped reading has said why.
        let Reply::Refused(refused) =
            guest_client::next(&mut channel.rx).await.and_then(|reply| sent.map(|()| reply))?
        else {
            return Err(guest_client::protocol_error());
        };
        let refused: HashSet<_> = refused.into_iter().collect();
        let (failed, done): (Vec<_>, Vec<_>) =
            updates.into_iter().zip(0..).partition(|(_, number)| refused.contains(number));
        self.observer.files_updated(&|| {
            let size: u64 =
                done.iter().filter_map(|(update, _)| update.leaf()).map(|leaf| leaf.content.size()).sum();
            (size <= MAX_RECORDED)
                .then(|| done.iter().map(|(update, _)| RecordedUpdate::of(update)).collect())
                .flatten()
        });
        Ok(failed
            .into_iter()
            .filter(|(update, _)| matches!(update.what, Update::Leaf(_)))
            .map(|(update, _)| update.path)
            .collect())
    }

    /// Runs a script of Fumehood's own that changes the workspace.
    pub async fn run(&self, script: String) -> Result<()> {
        self.guest.stream_internal(&script, Vec::new(), SCRIPT_TIMEOUT, |_| Ok(())).await?;
        self.observer.files_updated(&|| Some(vec![RecordedUpdate::Script { script: script.clone() }]));
        Ok(())
    }

    /// Removes the files of a tree that the sandbox began with, and has not touched. Returns the paths of the others.
    pub async fn remove_untouched(&self, tree: &Tree) -> Result<HashSet<PathBuf>> {
        let mut updates = Vec::new();
        tree.walk(&mut |path, node| {
            updates.push(match node.leaf() {
                Some(leaf) => FileUpdate {
                    path: path.into(),
                    expect: Expect::Leaf(leaf.pristine_stamp()),
                    what: Update::Leaf(None),
                },
                None => FileUpdate::new(path, Update::NoFolder),
            });
            true
        });
        self.update(updates).await
    }

    /// Makes the updates that a recording has.
    pub async fn replay(&self, files: Vec<RecordedUpdate>) -> Result<()> {
        let mut updates = Vec::new();
        for file in files {
            updates.push(match file {
                RecordedUpdate::Leaf { path, is_link, mode, base64 } => {
                    let content = Blob::of(BASE64_STANDARD.decode(base64).unwrap_or_default());
                    FileUpdate::new(path, Update::Leaf(Some(Leaf { is_link, ..Leaf::file(content, mode) })))
                }
                RecordedUpdate::NoLeaf { path } => FileUpdate::new(path, Update::Leaf(None)),
                RecordedUpdate::Folder { path } => FileUpdate::new(path, Update::Folder),
                RecordedUpdate::NoFolder { path } => FileUpdate::new(path, Update::NoFolder),
                // A script may name commits that have other ids in a replay. The later steps show what differs.
                RecordedUpdate::Script { script } => {
                    self.run(script).await.ok();
                    continue;
                }
            });
        }
        self.update(updates).await.map(drop)
    }
}

async fn push(batch: &mut Batch<'_>, edit: WorkspaceEdit) -> Result<()> {
    guest_client::with_timeout(REPLY_TIMEOUT, async { Ok(batch.push(&edit).await?) }).await
}

/// An update, as a recording keeps it. It is a stored format.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum RecordedUpdate {
    Leaf { path: String, is_link: bool, mode: u32, base64: String },
    NoLeaf { path: String },
    Folder { path: String },
    NoFolder { path: String },
    Script { script: String },
}

impl RecordedUpdate {
    fn of(update: &FileUpdate) -> Option<Self> {
        let path = update.path.to_string_lossy().into();
        Some(match &update.what {
            Update::Leaf(Some(Leaf { content, is_link, mode, .. })) => {
                let bytes = content.chunks().collect::<Result<Vec<_>>>().ok()?.concat();
                Self::Leaf { path, is_link: *is_link, mode: *mode, base64: BASE64_STANDARD.encode(bytes) }
            }
            Update::Leaf(None) => Self::NoLeaf { path },
            Update::Folder => Self::Folder { path },
            Update::NoFolder => Self::NoFolder { path },
        })
    }
}
