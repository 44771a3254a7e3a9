//! Handlers that show a sandbox's changes, apply them to the user's folder, and undo that.

use std::sync::Arc;

use async_trait::async_trait;

use super::components::Components;
use super::handler::{Handler, Invocation, sync_workspace};
use crate::api::{
    self, Applied, Apply, ChangeList, Changes, Code, Diff, Error, GuestPath, Patch, Reference, Result,
    SandboxId, SnapshotId, UndoApply, WorkspaceMode,
};
use crate::gate::{Act, ApplyPlan, CallContext, Gate, Permit, Undo};
use crate::manager::{Lease, ManagedSandbox, checkpoint};
use crate::store::{SnapshotRecord, StoredKind};
use crate::util::blocking;
use crate::working_copy::applier::LISTED;
use crate::working_copy::{
    Applier, DiffForm, HostFolders, Selection, UndoGuard, WorkingCopy, base, changes, folders, tool_use,
};
use crate::workspace::apply::RecordHeader;

/// Whose changes a call is about.
enum ChangeSource {
    Sandbox(Lease),
    Rescued(Box<SnapshotRecord>),
}

impl ChangeSource {
    /// Finds the sandbox or the rescued snapshot, and returns it with the context of its project.
    async fn find(
        components: &Components,
        context: &CallContext,
        reference: &Reference,
        act: &impl Act,
    ) -> Result<(Self, CallContext)> {
        let find = async {
            if !reference.starts_with(SnapshotId::PREFIX) {
                let sandbox = components.finder.find(context, reference).await?;
                let context = context.in_project(&sandbox.info.project)?;
                return Ok((Self::Sandbox(Lease::new(sandbox)), context));
            }
            let record = components.snapshots.find(context, reference).await?;
            if record.kind != StoredKind::RescuedChanges {
                return Err(Error::invalid(
                    "this snapshot holds a whole sandbox. Create one from it, and give that",
                ));
            }
            let context = context.in_project(&record.info.project)?;
            Ok((Self::Rescued(record.into()), context))
        };
        find.await.map_err(|cause| components.gate.refuse(context, act, cause))
    }

    fn sandbox(&self) -> Option<&Lease> {
        if let Self::Sandbox(sandbox) = self { Some(sandbox) } else { None }
    }

    fn id(&self) -> Option<&SandboxId> {
        self.sandbox().map(|sandbox| sandbox.id())
    }

    fn working_copy(&self) -> Option<(&Lease, &WorkingCopy)> {
        self.sandbox().and_then(|sandbox| Some((sandbox, sandbox.working_copy.as_ref()?)))
    }

    /// Returns the changes at or under `paths`, or else all.
    async fn select(
        &self,
        components: &Components,
        context: &CallContext,
        paths: Option<&[GuestPath]>,
    ) -> Result<Selection> {
        let folder = match self {
            Self::Sandbox(sandbox) => sandbox.info.workspace.as_deref(),
            Self::Rescued(record) => record.workspace.as_deref(),
        };
        let inside = |path: &GuestPath| {
            tool_use::in_workspace(path, folder).ok_or_else(|| {
                Error::invalid(format!("`paths`: {} is not in /workspace", api::abridged(path, 200)))
            })
        };
        let paths = paths.map(|paths| paths.iter().map(inside).collect()).transpose()?;
        let unbound = || {
            Error::invalid(
                "this sandbox is not tied to a folder of the user's. Create one with `workspace`, or take its files out with `fumehood cp` or a download",
            )
        };
        let all = match self {
            Self::Sandbox(sandbox) => {
                changes::of_working_copy(sandbox.working_copy.as_ref().ok_or_else(unbound)?).await?
            }
            Self::Rescued(record) => {
                changes::of_rescued(&components.folders, &components.snapshots, context, record).await?
            }
        };
        blocking(move || Selection::new(all, paths)).await
    }
}

#[async_trait]
impl Handler for Changes {
    async fn handle(self, Invocation { components, context, .. }: Invocation<'_>) -> Result<Self::Output> {
        list_changes(components, context, self, DiffForm::Paged).await
    }
}

#[async_trait]
impl Handler for Diff {
    async fn handle(self, Invocation { components, context, .. }: Invocation<'_>) -> Result<Self::Output> {
        list_changes(components, context, self.0, DiffForm::Whole).await
    }
}

#[async_trait]
impl Handler for Patch {
    async fn handle(self, Invocation { components, context, .. }: Invocation<'_>) -> Result<Self::Output> {
        list_changes(components, context, self.0, DiffForm::Patch).await
    }
}

async fn list_changes(
    components: &Components,
    context: &CallContext,
    request: Changes,
    form: DiffForm,
) -> Result<ChangeList> {
    let (source, context) = ChangeSource::find(components, context, &request.sandbox_id, &request).await?;
    let permit = components.gate.admit(&context, source.id(), request).await?;
    let list = async {
        if let Some(sandbox) = source.sandbox() {
            sync_workspace(&context, sandbox).await;
        }
        let selection = source.select(components, &context, permit.paths.as_deref()).await?;
        if form == DiffForm::Patch {
            selection.check_refused()?;
        }
        let page =
            permit.page.map_or(Ok(0), |page| usize::try_from(page.get() - 1)).map_err(Error::invalid)?;
        blocking(move || selection.list(page, form)).await
    };
    list.await.inspect_err(|error| components.gate.record_failure(&context, source.id(), permit.call, error))
}

/// What the user approves is held on the host from then on, so nothing in the sandbox can change it.
#[async_trait]
impl Handler for Apply {
    async fn handle(self, Invocation { components, context, .. }: Invocation<'_>) -> Result<Self::Output> {
        let (source, context) = ChangeSource::find(components, context, &self.sandbox_id, &self).await?;
        let refuse = |cause| components.gate.refuse(&context, &self, cause);
        let selection =
            Arc::new(select_to_apply(components, &context, &source, &self).await.map_err(refuse)?);
        // Nobody is asked about what cannot be done.
        if let Some((why, applied)) =
            find_obstacle(&components.applier, &selection, &self).await.map_err(refuse)?
        {
            let refusal = refuse(Error::conflict(format!("nothing was written: {why}")));
            if refusal.code != Code::Conflict {
                return Err(refusal);
            }
            return Ok(conclude(
                &context,
                &source,
                &selection,
                Applied { notes: vec![refusal.message], ..applied },
            )
            .await);
        }
        let plan = describe_for_gate(&components.folders, &context, self, selection);
        let permit = components.gate.admit(&context, source.id(), plan).await?;
        // The write is not cancelled with its call.
        let write = write_changes(
            components.gate.clone(),
            components.applier.clone(),
            context.detached(),
            source,
            Arc::new(permit),
        );
        components.background.spawn(write).await.map_err(Error::internal)?
    }
}

async fn select_to_apply(
    components: &Components,
    context: &CallContext,
    source: &ChangeSource,
    request: &Apply,
) -> Result<Selection> {
    context.policy.check_apply()?;
    if let Some((sandbox, copy)) = source.working_copy() {
        if copy.mode != WorkspaceMode::Copy {
            return Err(Error::invalid(format!(
                "a sandbox with the workspace_mode `{}` has nothing to apply",
                copy.mode
            )));
        }
        // Only a conflict that may have been resolved calls for a sync, since a sync can change what a digest stands for.
        if copy.has_conflicts().await {
            sync_workspace(context, sandbox).await;
        }
    }
    let selection = source.select(components, context, request.paths.as_deref()).await?;
    if request
        .digest
        .as_ref()
        .is_some_and(|digest| ![&selection.digest, &selection.whole_digest].contains(&digest))
    {
        return Err(Error::conflict(
            "these are no longer the changes that this digest stands for, so nothing was written. Call `changes` again",
        ));
    }
    selection.check_refused().map(|()| selection)
}

/// Returns why nothing can be written, if that is so, and the result for the caller.
async fn find_obstacle(
    applier: &Arc<Applier>,
    selection: &Arc<Selection>,
    request: &Apply,
) -> Result<Option<(&'static str, Applied)>> {
    let applier = applier.clone();
    let chosen = selection.clone();
    let request = request.clone();
    Ok(match blocking(move || applier.conflicts(&chosen, &request)).await? {
        Some(conflicts) => Some(("it has conflicts", Applied { conflicts, ..Applied::default() })),
        None if selection.files.is_empty() => Some(("there are no such changes", Applied::default())),
        None => None,
    })
}

fn describe_for_gate(
    folders: &HostFolders,
    context: &CallContext,
    request: Apply,
    selection: Arc<Selection>,
) -> ApplyPlan<Arc<Selection>> {
    let mut files = Vec::from_iter(selection.files.iter().map(|one| (one.file.clone(), one.lines.clone())));
    files.sort_by_key(|(file, _)| file.flags.first().copied().map_or((1, None), |worst| (0, Some(worst))));
    let source = &selection.view.source;
    let folder = source.folder.to_string_lossy().into_owned();
    // The approval that a `create` waited for may have made its folder a root since.
    let is_rooted = source.is_in_allowed_root()
        || folders.needs_approval(context, &folders::workspace_at(context, &folder, None)) == Ok(false);
    ApplyPlan { request, folder, is_rooted, digest: selection.digest.clone(), files, content: selection }
}

async fn write_changes(
    gate: Arc<Gate>,
    applier: Arc<Applier>,
    context: CallContext,
    source: ChangeSource,
    permit: Arc<Permit<ApplyPlan<Arc<Selection>>>>,
) -> Result<Applied> {
    let outcome = blocking({
        let context = context.clone();
        let id = source.id().cloned();
        let permit = permit.clone();
        move || applier.apply(&context, id, &permit)
    })
    .await;
    let conflict = Error::conflict("nothing was written: it has conflicts");
    if let Some(error) =
        outcome.as_ref().map_or_else(Some, |applied| (!applied.conflicts.is_empty()).then_some(&conflict))
    {
        gate.record_failure(&context, source.id(), permit.call, error);
        gate.refund(&permit);
    }
    Ok(conclude(&context, &source, &permit.content, outcome?).await)
}

/// Moves the sandbox's base past what was applied, and gives the sandbox the user's version of each conflict to merge.
async fn conclude(
    context: &CallContext,
    source: &ChangeSource,
    selection: &Selection,
    mut applied: Applied,
) -> Applied {
    applied.notes.extend(selection.notes.iter().filter(|_| applied.conflicts.is_empty()).cloned());
    if let Some((sandbox, copy)) = source.working_copy() {
        base::after_apply(copy, selection, &applied).await;
        checkpoint::after_exchange(sandbox).await;
        if !applied.conflicts.is_empty() {
            sync_workspace(context, sandbox).await;
            applied.notes.extend(base::conflict_notes(copy).await);
        }
    }
    applied.conflicts.truncate(LISTED);
    applied
}

#[async_trait]
impl Handler for UndoApply {
    async fn handle(self, Invocation { components, context, .. }: Invocation<'_>) -> Result<Self::Output> {
        let applier = components.applier.clone();
        let project = context.project_name();
        let record = blocking(move || applier.find(&project, self.0.as_ref())).await?;
        let RecordHeader { id, project, sandbox, .. } = record.header.clone();
        let context = context.in_project(&project)?;
        let permit = components.gate.admit(&context, sandbox.as_ref(), Undo(id)).await?;
        let call = permit.call;
        let gate = components.gate.clone();
        // A persistent sandbox that has stopped is started, since its base must go back too.
        let live =
            match async { Some(components.finder.find(&context, &sandbox.clone()?.into()).await) }.await {
                Some(Err(error)) if error.code == Code::NotFound => None,
                found => found
                    .transpose()
                    .inspect_err(|error| gate.record_failure(&context, sandbox.as_ref(), call, error))?,
            };
        let context = context.detached();
        let undo = undo_apply(
            components.folders.clone(),
            components.applier.clone(),
            context.clone(),
            live,
            record,
            permit,
        );
        // The write is not cancelled with its call.
        let undo = async move {
            undo.await.inspect_err(|error| gate.record_failure(&context, sandbox.as_ref(), call, error))
        };
        components.background.spawn(undo).await.map_err(Error::internal)?
    }
}

async fn undo_apply(
    folders: HostFolders,
    applier: Arc<Applier>,
    context: CallContext,
    sandbox: Option<Arc<ManagedSandbox>>,
    record: crate::workspace::apply::Record,
    permit: Permit<Undo>,
) -> Result<Applied> {
    let guard = match sandbox.as_ref().and_then(|sandbox| sandbox.working_copy.as_ref()) {
        Some(copy) => Some(UndoGuard::begin(copy).await),
        None => None,
    };
    let workspace = folders::workspace_at(&context, &record.header.folder.to_string_lossy(), None);
    let (_, view) = folders.view(&context, &workspace).await?;
    let (applied, edits) = blocking(move || applier.undo(&context, &view, &record, &permit)).await?;
    if let Some(guard) = guard {
        guard.finish(&edits);
    }
    if let Some(sandbox) = &sandbox {
        checkpoint::after_exchange(sandbox).await;
        checkpoint::after_write(sandbox).await;
    }
    Ok(applied)
}
