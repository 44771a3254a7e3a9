//! Bringing a sandbox's files into the store: for a snapshot, a checkpoint or a volume.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::MutexGuard;

use super::guest;
use super::sandbox::Sandbox;
use super::snapshots::{record_of, record_with_origin};
use super::work::Work;
use crate::api::{self, Error, Name, Result, SnapshotId, SnapshotInfo, WorkspaceMode};
use crate::store::{Draft, Purpose, SnapshotRecord, Store};
use crate::util::blocking;
use crate::wire::{EntryKind, Piece, Reply, Request};
use crate::workspace::{Tree, UserEdits};

/// Bytes that go into the store in one transaction.
const BATCH: u64 = 8 << 20;
const MAX_OMISSIONS: usize = 20;
const OVERHEAD: usize = 64;

/// A sandbox's latest snapshot, from which the next takes whatever has not changed.
#[derive(Default)]
pub struct Captured {
    id: Option<SnapshotId>,
    base: Option<Tree>,
    /// The agent has changed or named files since, which is stored with the base.
    is_stale: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Whole,
    /// The runtime keeps the files itself.
    WithoutFiles,
}

/// A snapshot that lacks only its own files.
pub struct Capture<'a> {
    sandbox: &'a Sandbox,
    id: SnapshotId,
    draft: Draft,
    base: Option<Tree>,
    omitted: Vec<String>,
    earlier: MutexGuard<'a, Captured>,
}

impl Captured {
    /// For a sandbox that goes on from this snapshot.
    pub fn from(id: SnapshotId, base: Option<Tree>) -> Self {
        Self { id: Some(id), base, is_stale: false }
    }

    fn has_base(&self, base: Option<&Tree>) -> bool {
        self.base.as_ref().zip(base).map_or(base.is_none(), |(known, base)| known.is(base))
    }
}

/// Returns what it leaves out. Boxed, because a service's sandbox leads back here.
pub fn save<'a>(
    store: &'a Arc<Store>,
    sandbox: &'a Sandbox,
    (record, purpose): (SnapshotRecord, Purpose),
    depth: Depth,
) -> BoxFuture<'a, Result<Vec<String>>> {
    Box::pin(
        async move { Capture::begin(store, sandbox, (record, purpose), depth).await?.finish(depth).await },
    )
}

/// What a snapshot's workspace is to be compared with.
pub async fn base_of(sandbox: &Sandbox) -> Option<Tree> {
    Some(sandbox.work.as_ref().filter(|work| work.mode == WorkspaceMode::Copy)?.base().await)
}

/// Whether that has changed since its latest snapshot.
pub async fn lags(sandbox: &Sandbox) -> bool {
    let base = base_of(sandbox).await;
    let captured = sandbox.captured.lock().await;
    captured.is_stale || !captured.has_base(base.as_ref())
}

/// Has the next checkpoint store what the agent has changed on purpose. Without that, `apply` only asks more often,
/// so it is not stored after every call.
pub async fn note_agents_edits(sandbox: &Sandbox) {
    if sandbox.work.as_ref().is_some_and(Work::take_has_acted) {
        sandbox.captured.lock().await.is_stale = true;
    }
}

fn record_of_base(record: &SnapshotRecord) -> Result<(Purpose, SnapshotRecord)> {
    let info = SnapshotInfo { snapshot_id: SnapshotId::random()?, name: None, ..record.info.clone() };
    Ok((
        Purpose::BaseOf(record.info.snapshot_id.clone()),
        SnapshotRecord { info, machine: None, ..record.clone() },
    ))
}

/// It blocks. The base comes first, so that no snapshot is ever seen without it.
pub fn save_base(
    store: &Arc<Store>,
    record: &SnapshotRecord,
    base: &Tree,
    user_edits: &UserEdits,
) -> Result<()> {
    let (purpose, record) = record_of_base(record)?;
    let base = user_edits.store_in(base.filter(|_, node| node.leaf().is_none_or(|leaf| !leaf.is_ignored)));
    store.save(&purpose, &record, |send| base.send(send))
}

/// Saves a base that is stored already, with what is known of the user's edits by now. It blocks.
fn renew_base(
    store: &Arc<Store>,
    record: &SnapshotRecord,
    stored: &SnapshotId,
    base: &Tree,
    user_edits: &UserEdits,
) -> Result<()> {
    let (purpose, record) = record_of_base(record)?;
    let mut draft = store.begin_for(&purpose, &record)?;
    draft.copy_without(stored, UserEdits::FOLDER.as_bytes())?;
    let edits = user_edits.store_in(base.clone()).filter(|path, _| path.starts_with(UserEdits::FOLDER));
    draft.finish_with(|send| edits.send(send))
}

impl<'a> Capture<'a> {
    pub async fn begin(
        store: &Arc<Store>,
        sandbox: &'a Sandbox,
        (record, purpose): (SnapshotRecord, Purpose),
        depth: Depth,
    ) -> Result<Self> {
        let (earlier, id) = (sandbox.captured.lock().await, record.info.snapshot_id.clone());
        let base = base_of(sandbox).await;
        // A persistent sandbox whose folder is away for now keeps the base that it had.
        let is_checkpoint = matches!(purpose, Purpose::Checkpoint(..));
        let same_base = earlier
            .id
            .clone()
            .filter(|_| earlier.has_base(base.as_ref()) && (base.is_some() || is_checkpoint));
        let user_edits = match &sandbox.work {
            Some(work) => work.user_edits().await,
            None => UserEdits::default(),
        };
        let (own_store, tree) = (store.clone(), base.clone());
        let draft = blocking(move || {
            let (store, draft) = (&own_store, own_store.begin_for(&purpose, &record)?);
            match (tree, same_base.map(|id| store.base_of(&id)).transpose()?.flatten()) {
                (None, Some(stored)) => {
                    let (purpose, record) = record_of_base(&record)?;
                    store.begin_for(&purpose, &record)?.copy(&stored)?;
                }
                (Some(tree), Some(stored)) => renew_base(store, &record, &stored, &tree, &user_edits)?,
                (Some(tree), None) => save_base(store, &record, &tree, &user_edits)?,
                (None, None) => {}
            }
            Ok(draft)
        });
        let mut capture = Self { sandbox, id, draft: draft.await?, base, omitted: Vec::new(), earlier };
        for (name, ..) in sandbox.origin.makeup.stack.images() {
            capture.add_part(store, name, depth).await?;
        }
        Ok(capture)
    }

    /// A service whose sandbox has ended keeps the files that it had at the last snapshot.
    async fn add_part(&mut self, store: &Arc<Store>, name: &Name, depth: Depth) -> Result<()> {
        let purpose = Purpose::PartOf(self.id.clone(), name.clone());
        if let Some(sidecar) = self.sandbox.origin.household.sidecar(name) {
            let omitted =
                save(store, &sidecar, (record_with_origin(&sidecar, None)?, purpose), depth).await?;
            self.omitted.extend(omitted.into_iter().map(|what| format!("in `{name}`, {what}")));
            return Ok(());
        }
        self.omitted
            .push(format!("what `{name}` has written since the last snapshot: its sandbox has ended"));
        let (store, earlier, name) = (store.clone(), self.earlier.id.clone(), name.clone());
        blocking(move || {
            let parts = earlier.map(|id| store.parts_of(&id)).transpose()?.unwrap_or_default();
            let Some(mut part) = parts.into_iter().find(|part| part.label == *name) else { return Ok(()) };
            let original = std::mem::replace(&mut part.record.info.snapshot_id, SnapshotId::random()?);
            Ok(store.begin_for(&purpose, &part.record)?.copy(&original)?)
        })
        .await
    }

    /// Returns what it leaves out.
    pub async fn finish(self, depth: Depth) -> Result<Vec<String>> {
        let Self { sandbox, id, mut draft, base, mut omitted, mut earlier } = self;
        if depth == Depth::WithoutFiles {
            blocking(move || Ok(draft.add(vec![Piece::End])?)).await?;
        } else {
            let known = earlier.id.clone();
            let (draft, after) = blocking(move || {
                let is_there = known.as_ref().map(|id| draft.follow(id)).transpose()?;
                Ok((draft, known.filter(|_| is_there == Some(true)).map(|id| id.to_string())))
            })
            .await?;
            omitted.extend(receive(sandbox, &Request::Capture { name: id.to_string(), after }, draft).await?);
        }
        *earlier = Captured::from(id, base);
        Ok(omitted)
    }
}

/// Saves all that is at one path. `project` owns it.
pub async fn save_path(
    store: &Arc<Store>,
    sandbox: &Sandbox,
    path: &str,
    project: String,
    purpose: Purpose,
) -> Result<()> {
    let (mut record, store) = (record_of(&sandbox.info, None)?, store.clone());
    (record.info.project, record.workspace) = (project, None);
    let draft = blocking(move || Ok(store.begin_for(&purpose, &record)?)).await?;
    // Only a `host` sandbox has files of the host's, and a guest elsewhere may be too old to know that request.
    let request = match sandbox.origin.makeup.basis {
        None => Request::ExportWritten(path.into()),
        Some(_) => Request::Export(path.into()),
    };
    receive(sandbox, &request, draft).await.map(drop)
}

/// Finishes a draft with the tree that the guest sends, and returns what the guest left out of that.
async fn receive(sandbox: &Sandbox, request: &Request, mut draft: Draft) -> Result<Vec<String>> {
    let mut channel = sandbox.guest.open(request).await?;
    channel.rx = channel.rx.buffered();
    let (mut batch, mut omitted) = (Vec::new(), Vec::new());
    let (mut total, mut unstored, mut omissions) = (0u64, 0, 0);
    loop {
        let Reply::Piece(piece) = guest::next(&mut channel.rx).await? else { return Err(guest::confused()) };
        total = total.saturating_add(cost(&piece));
        if total > sandbox.limits.disk_mb.get() << 20 {
            let limit = sandbox.limits.disk_mb;
            return Err(Error::limit(format!(
                "the sandbox's files add up to more than its disk_mb of {limit}. Delete some first"
            )));
        }
        unstored += if let Piece::Again { .. } = piece { OVERHEAD as u64 } else { cost(&piece) };
        let is_last = piece == Piece::End;
        match piece {
            Piece::Omitted(what) => {
                omissions += 1;
                omitted.extend((omissions <= MAX_OMISSIONS).then(|| api::abridged(&what, 300).into_owned()));
            }
            piece => batch.push(piece),
        }
        if is_last || unstored >= BATCH {
            let pieces = std::mem::take(&mut batch);
            (draft, unstored) = (blocking(move || Ok(draft.add(pieces).map(|()| draft)?)).await?, 0);
        }
        if is_last {
            omitted.extend(
                (omissions > MAX_OMISSIONS).then(|| format!("and {} more", omissions - MAX_OMISSIONS)),
            );
            return Ok(omitted);
        }
    }
}

/// What a piece counts for against the disk limit. Nothing is free, so no stream is endless.
pub fn cost(piece: &Piece) -> u64 {
    let size = match piece {
        Piece::Data(bytes) => bytes.len(),
        Piece::Omitted(what) => what.len(),
        Piece::Entry(entry) => match &entry.kind {
            EntryKind::Symlink(target) | EntryKind::HardLink(target) => entry.path.len() + target.len(),
            _ => entry.path.len(),
        },
        Piece::Again { size, .. } => usize::try_from(*size).unwrap_or(usize::MAX),
        Piece::End => 0,
    };
    size.max(OVERHEAD) as u64
}
