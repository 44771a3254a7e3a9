//! Taking, finding and destroying snapshots.

use std::sync::Arc;

use super::capture::{self, Capture, Depth};
use super::makeup::Makeup;
use super::sandbox::{Lease, Sandbox};
use super::{Context, Service, setup, timestamp};
use crate::api::{
    Destroy, Env, Error, Name, Reference, Result, SandboxInfo, Snapshot, SnapshotId, SnapshotInfo,
    SnapshotKind, SnapshotTaken, Stack, WorkspaceMode,
};
use crate::gate::Permit;
use crate::store::{Purpose, Shape, SnapshotRecord, Store};
use crate::util::blocking;
use crate::workspace::Tree;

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
        stack: Stack::default(),
        dependencies_at: None,
    })
}

pub fn record_with_origin(sandbox: &Sandbox, name: Option<Name>) -> Result<SnapshotRecord> {
    let Makeup { env, basis, stack, .. } = sandbox.origin.makeup.clone();
    let dependencies_at = sandbox.origin.dependencies_at;
    Ok(SnapshotRecord { env, basis, stack, dependencies_at, ..record_of(&sandbox.info, name)? })
}

impl Service {
    pub(super) async fn snapshot(
        &self,
        context: &Context,
        (sandbox, permit): (Lease, Permit<Snapshot>),
    ) -> Result<SnapshotTaken> {
        let (Snapshot { name, kind, .. }, runtime) = (permit.into_inner(), sandbox.info.runtime);
        let _turn = self.reserve_snapshot(context).await?;
        self.check_room(context).await?;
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
        let snapshot_id = record.info.snapshot_id.clone();
        let capture = Capture::begin(&self.store, &sandbox, (record, Purpose::Listed), Depth::Whole).await?;
        let saved = match self.machines.save(&sandbox, &snapshot_id).await {
            Ok(saved) => saved,
            Err(error) => return Err(sandbox.explain(error).await),
        };
        let of_files = capture.finish(Depth::Whole).await?;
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
    let is_unasked = name.as_deref().is_some_and(setup::is_reserved) || sandbox.cause_of_end().is_some();
    let record = record_with_origin(sandbox, name)?;
    let record = if is_unasked { record.without_secrets() } else { record };
    let snapshot_id = record.info.snapshot_id.clone();
    let running = sandbox
        .processes
        .list()
        .iter()
        .filter(|process| process.running && process.service.is_none())
        .count();
    let mut omitted = Vec::from_iter(
        (running > 0)
            .then(|| format!("running commands ({running}): their files are as they were at that moment")),
    );
    omitted.extend(borrowed_workspace(sandbox));
    omitted.extend(capture::save(store, sandbox, (record, Purpose::Listed), Depth::Whole).await?);
    Ok(SnapshotTaken { snapshot_id, kind: SnapshotKind::Files, omitted })
}

fn borrowed_workspace(sandbox: &Sandbox) -> Option<String> {
    let is_borrowed = sandbox.work.as_ref().is_some_and(|work| work.mode != WorkspaceMode::Copy);
    is_borrowed.then(|| "/workspace: it is not the sandbox's own".into())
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
