//! Taking, finding and destroying snapshots.

use std::sync::Arc;

use super::sandbox::{Lease, Sandbox};
use super::{Context, Service, guest, setup, timestamp};
use crate::api::{
    self, Destroy, Env, Error, Name, Reference, Result, SandboxInfo, Snapshot, SnapshotId, SnapshotInfo,
    SnapshotKind, SnapshotTaken, WorkspaceMode,
};
use crate::gate::Permit;
use crate::store::{Draft, Purpose, Shape, SnapshotRecord, Store};
use crate::threads::blocking;
use crate::wire::{Piece, Reply, Request};
use crate::workspace::Tree;

/// Bytes that go into the store in one transaction.
const BATCH: u64 = 8 << 20;
const MAX_OMISSIONS: usize = 20;

/// For a new snapshot of this sandbox, with no variables and no image.
pub fn record_of(sandbox: &SandboxInfo, name: Option<Name>) -> Result<SnapshotRecord> {
    let info = SnapshotInfo {
        snapshot_id: SnapshotId::random()?,
        name,
        project: sandbox.project.clone(),
        kind: SnapshotKind::Files,
        template: sandbox.template.clone(),
        size: 0,
        created_at: timestamp(),
        kept_until: None,
    };
    Ok(SnapshotRecord {
        info,
        workspace: sandbox.workspace.clone(),
        env: Env::default(),
        basis: None,
        machine: None,
    })
}

pub fn record_with_origin(sandbox: &Sandbox, name: Option<Name>) -> Result<SnapshotRecord> {
    let (env, basis) = (sandbox.origin.env.clone(), sandbox.origin.basis.clone());
    Ok(SnapshotRecord { env, basis, ..record_of(&sandbox.info, name)? })
}

/// It blocks. The base comes first, so that no snapshot is ever seen without it.
pub fn save_base(store: &Arc<Store>, record: &SnapshotRecord, base: &Tree) -> Result<()> {
    let info = SnapshotInfo { snapshot_id: SnapshotId::random()?, name: None, ..record.info.clone() };
    let base = base.filter(|_, node| node.leaf().is_none_or(|leaf| !leaf.is_ignored));
    store.save(
        Purpose::BaseOf(&record.info.snapshot_id),
        &SnapshotRecord { info, machine: None, ..record.clone() },
        |send| base.send(send),
    )
}

impl Service {
    pub(super) async fn snapshot(
        &self,
        (sandbox, permit): (Lease, Permit<Snapshot>),
    ) -> Result<SnapshotTaken> {
        let (Snapshot { name, kind, .. }, runtime) = (permit.into_inner(), sandbox.info.runtime);
        if name.as_deref().is_some_and(setup::is_reserved) {
            return Err(Error::invalid(
                "that name is of the kind that set-ups' snapshots have. Choose another",
            ));
        } else if kind != Some(SnapshotKind::Machine) {
            return save(&self.store, &sandbox, name).await;
        } else if !sandbox.guest.machine().can_save() {
            return Err(Error::unavailable(format!(
                "the {runtime} runtime cannot save memory and processes. Use kind `files`"
            )));
        }
        let machine = Some(Shape { runtime, limits: sandbox.limits });
        let record = SnapshotRecord { machine, ..record_with_origin(&sandbox, name)? };
        let (snapshot_id, draft) =
            (record.info.snapshot_id.clone(), begin(&self.store, &sandbox, record).await?);
        let saved = match self.machines.save(&sandbox, &snapshot_id).await {
            Ok(saved) => saved,
            Err(error) => return Err(sandbox.explain(error).await),
        };
        let of_files = add_files(&sandbox, draft).await?;
        saved.keep();
        let mut omitted = vec!["connections to the outside: they were cut, in this sandbox too".into()];
        let of_files = borrowed_workspace(&sandbox).into_iter().chain(of_files);
        omitted.extend(of_files.map(|what| format!("only if its files are restored alone: {what}")));
        Ok(SnapshotTaken { snapshot_id, kind: SnapshotKind::Machine, omitted })
    }

    pub(super) async fn base_of(&self, id: &SnapshotId) -> Result<Option<Tree>> {
        let (store, id) = (self.store.clone(), id.clone());
        match blocking(move || Ok(store.base_of(&id)?)).await? {
            Some(base) => self.tree_of(base).await.map(Some),
            None => Ok(None),
        }
    }

    /// Only for what the host itself has stored from a tree, whose paths have been checked.
    pub(super) async fn tree_of(&self, id: SnapshotId) -> Result<Tree> {
        let (store, packer) = (self.store.clone(), self.mirrors.packer());
        blocking(move || Tree::receive(packer, |send| store.restore(&id, send))).await
    }
}

pub async fn save(store: &Arc<Store>, sandbox: &Sandbox, name: Option<Name>) -> Result<SnapshotTaken> {
    let record = record_with_origin(sandbox, name)?;
    let (snapshot_id, draft) = (record.info.snapshot_id.clone(), begin(store, sandbox, record).await?);
    let running = sandbox.processes.list().iter().filter(|process| process.running).count();
    let mut omitted = Vec::from_iter(
        (running > 0)
            .then(|| format!("running commands ({running}): their files are as they were at that moment")),
    );
    omitted.extend(borrowed_workspace(sandbox));
    omitted.extend(add_files(sandbox, draft).await?);
    Ok(SnapshotTaken { snapshot_id, kind: SnapshotKind::Files, omitted })
}

fn borrowed_workspace(sandbox: &Sandbox) -> Option<String> {
    let is_borrowed = sandbox.work.as_ref().is_some_and(|work| work.mode != WorkspaceMode::Copy);
    is_borrowed.then(|| "/workspace: it is not the sandbox's own".into())
}

async fn begin(store: &Arc<Store>, sandbox: &Sandbox, record: SnapshotRecord) -> Result<Draft> {
    let base = match &sandbox.work {
        Some(work) if work.mode == WorkspaceMode::Copy => Some(work.base().await),
        _ => None,
    };
    let store = store.clone();
    blocking(move || {
        let draft = store.begin(&record)?;
        base.map_or(Ok(()), |base| save_base(&store, &record, &base)).map(|()| draft)
    })
    .await
}

/// Finishes the snapshot, and returns what the guest left out of it.
async fn add_files(sandbox: &Sandbox, mut draft: Draft) -> Result<Vec<String>> {
    let mut omitted = Vec::new();
    let mut channel = sandbox.guest.open(&Request::Export { only: None }).await?;
    let (mut batch, mut total, mut stored, mut omissions) = (Vec::new(), 0, 0, 0);
    loop {
        let Reply::Piece(piece) = guest::next(&mut channel.rx).await? else { return Err(guest::confused()) };
        total += cost(&piece);
        if total > sandbox.limits.disk_mb.get() << 20 {
            let limit = sandbox.limits.disk_mb;
            return Err(Error::limit(format!(
                "the sandbox's files add up to more than its disk_mb of {limit}. Delete some first"
            )));
        }
        let is_last = piece == Piece::End;
        match piece {
            Piece::Omitted(what) => {
                omissions += 1;
                omitted.extend((omissions <= MAX_OMISSIONS).then(|| api::abridged(&what, 300).into_owned()));
            }
            piece => batch.push(piece),
        }
        if is_last || total - stored >= BATCH {
            let pieces = std::mem::take(&mut batch);
            draft = blocking(move || Ok(draft.add(pieces).map(|()| draft)?)).await?;
            stored = total;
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
fn cost(piece: &Piece) -> u64 {
    const OVERHEAD: usize = 64;
    let size = match piece {
        Piece::Data(bytes) => bytes.len(),
        Piece::Omitted(what) => what.len(),
        Piece::Entry(entry) => match &entry.kind {
            crate::wire::EntryKind::Symlink(target) | crate::wire::EntryKind::HardLink(target) => {
                entry.path.len() + target.len()
            }
            _ => entry.path.len(),
        },
        Piece::End => 0,
    };
    size.max(OVERHEAD) as u64
}

pub async fn visible(
    store: &Arc<Store>,
    context: &Context,
    called: Option<Reference>,
) -> Result<Vec<SnapshotRecord>> {
    let (store, project) =
        (store.clone(), context.confinement().map(|project| project.to_string_lossy().into_owned()));
    blocking(move || {
        let (mut records, now) = (store.snapshots(project.as_deref(), called.as_deref())?, timestamp());
        let is_over =
            |record: &mut SnapshotRecord| record.info.kept_until.as_ref().is_some_and(|until| *until < now);
        records.extract_if(.., is_over).try_for_each(|record| store.remove(&record.info.snapshot_id))?;
        Ok(records)
    })
    .await
}

pub async fn find(store: &Arc<Store>, context: &Context, reference: &Reference) -> Result<SnapshotRecord> {
    let found =
        context.pick(reference, visible(store, context, Some(reference.clone())).await?, |record| {
            &record.info.project
        })?;
    found.ok_or_else(|| {
        Error::not_found(format!("there is no snapshot `{reference}`. List the ones that exist"))
    })
}

pub async fn destroy(
    store: &Arc<Store>,
    context: &Context,
    permit: Permit<Destroy>,
) -> Result<SnapshotRecord> {
    let reference =
        permit.into_inner().snapshot_id.ok_or_else(|| Error::invalid("`snapshot_id` is missing"))?;
    let (record, store) = (find(store, context, &reference).await?, store.clone());
    blocking(move || Ok(store.remove(&record.info.snapshot_id).map(|()| record)?)).await
}
