//! Saves the work that a sandbox left in its folder: a new machine starts there, and goes through the usual [`stop`](super::stop::stop).
//!
//! That takes a caller's config and toolchains, so a new daemon waits for a call that lists or names the sandbox. No `create` waits for it.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;

use super::files;
use super::finder::SandboxFinder;
use super::leftover::{self, Leftover, LeftoverRecord, LeftoverState};
use super::options::{MachineOrigin, Purpose, StartRequest, UserOptions};
use super::resolve::{Resolver, StoredTarget};
use super::start::Launcher;
use crate::api::{Error, Reference, Result};
use crate::gate::{ApprovalWait, CallContext};
use crate::sandbox::{WorkDisposal, WorkOutcome};
use crate::working_copy::InitialFiles;

/// The most sandboxes that one call recovers at once.
const AT_ONCE: usize = 4;

/// Recovers the work of each sandbox that the caller may see, and asks nobody.
pub async fn recover_all(finder: &SandboxFinder, context: &CallContext) {
    let Launcher { registry, records, .. } = &*finder.resolver.launcher;
    for sandbox in registry.stopping().into_iter().filter(|sandbox| context.may_see(&sandbox.info.project)) {
        if sandbox.lifecycle.stop().is_some_and(|stop| stop.reason.disposal() == WorkDisposal::Abandon) {
            sandbox.lifecycle.ended().await;
        }
    }
    let context =
        CallContext { request: context.with_approval_wait(ApprovalWait::NeverAsks), ..context.clone() };
    let mut unsaved = records.leftovers.unsaved(&context);
    unsaved
        .retain(|leftover| !matches!(leftover.state(), LeftoverState::Unsaved { is_partly_saved: true, .. }));
    let each = Vec::from_iter(unsaved.iter().map(|leftover| recover(finder, &context, leftover)));
    futures_util::stream::iter(each).buffer_unordered(AT_ONCE).count().await;
}

/// Returns the latest leftover of this id or name, once its work is saved if that can be done.
pub async fn find(
    finder: &SandboxFinder,
    context: &CallContext,
    reference: &Reference,
) -> Result<Option<Arc<Leftover>>> {
    let Launcher { registry, records, .. } = &*finder.resolver.launcher;
    let named = || records.leftovers.visible(context, |record| record.has_id_or_name(reference));
    for leftover in named() {
        let is_its_own = |other: &Arc<Leftover>| Arc::ptr_eq(other, &leftover);
        for sandbox in
            registry.stopping().iter().filter(|sandbox| sandbox.leftover.as_ref().is_some_and(is_its_own))
        {
            sandbox.lifecycle.ended().await;
        }
        if matches!(leftover.state(), LeftoverState::Unsaved { is_partly_saved: false, .. }) {
            recover(finder, context, &leftover).await;
        }
    }
    let mut ended = Vec::from_iter(named().into_iter().rev().map(|leftover| (leftover.record(), leftover)));
    ended.retain(|(record, _)| record.state != LeftoverState::Running);
    Ok(context.pick(reference, ended, |(record, _)| &record.info.project)?.map(|(_, leftover)| leftover))
}

/// Tries to save a leftover's work. If that fails, the leftover has the cause, and its autosave is kept. It is not cancelled with its call.
pub fn recover<'a>(
    finder: &'a SandboxFinder,
    context: &'a CallContext,
    leftover: &'a Arc<Leftover>,
) -> BoxFuture<'a, ()> {
    Box::pin(async move {
        let (resolver, context, leftover) =
            (finder.resolver.clone(), context.without_progress(), leftover.clone());
        let recover = async move {
            let _in_use = leftover.in_use.lock().await;
            let records = &resolver.launcher.records;
            if !records.leftovers.has(&leftover) || !matches!(leftover.state(), LeftoverState::Unsaved { .. })
            {
                return;
            }
            let record = leftover.record();
            let Err(error) = Box::pin(save_work(&resolver, &context, &leftover, &record)).await else {
                return;
            };
            records.keep_autosaves(Some(record.id())).ok();
            if leftover.record().files.is_none_or(|files| matches!(files.folder.try_exists(), Ok(false))) {
                records.record_lost(&record.info, "its folder in the state folder has gone");
                return records.leftovers.delete(&leftover).await;
            }
            let noted = leftover.update(|record| {
                if let LeftoverState::Unsaved { cause, .. } = &mut record.state {
                    *cause = error.message;
                }
            });
            // On a full disk, only this daemon knows the cause.
            noted.ok();
        };
        // A panic is in the daemon's log.
        finder.background.spawn(recover).await.ok();
    })
}

async fn save_work(
    resolver: &Resolver,
    context: &CallContext,
    leftover: &Arc<Leftover>,
    record: &LeftoverRecord,
) -> Result<()> {
    let launcher @ Launcher { folders, records, .. } = &*resolver.launcher;
    let LeftoverRecord { info, spec: stored, files: left, .. } = record;
    let context = &context.in_project(&info.project)?;
    let target =
        StoredTarget { id: record.id(), name: info.name.as_ref(), folder: info.workspace.as_deref() };
    let spec = resolver.resolve_stored(context, target, stored, None, &mut Vec::new()).await?;
    if spec.basis != stored.basis {
        return Err(Error::unavailable("the image that it ran on has gone"));
    }
    leftover.note_other_files().await;
    let origin = record.as_snapshot()?;
    let binding = match &info.workspace {
        Some(folder) => {
            files::bind_leftover(folders, leftover, folders.view_for_snapshot(context, &origin, folder))
                .await
                .ok()
        }
        None => None,
    };
    // Without a base, only the autosave can be applied. After a power cut, only the autosave is sure to be whole.
    let is_rebooted = left.as_ref().is_some_and(|files| files.boot != leftover::boot_id());
    if binding.is_none() || is_rebooted {
        records.keep_autosaves(Some(record.id()))?;
    }
    let options = UserOptions {
        name: info.name.clone(),
        binding,
        stack: stored.stack.clone(),
        earlier: Some(info.clone()),
        ..UserOptions::default()
    };
    let request = StartRequest {
        id: record.id().clone(),
        spec: &spec,
        files: &InitialFiles::default(),
        env: stored.env.clone(),
        origin: MachineOrigin::Continue(leftover.clone()),
        purpose: Purpose::Recovery(Box::new(options)),
    };
    let (sandbox, _) = launcher.start(context, request).await?;
    match sandbox.lifecycle.ended().await.work {
        WorkOutcome::Left { cause, .. } | WorkOutcome::Lost { cause, .. } => Err(Error::unavailable(cause)),
        _ => Ok(()),
    }
}
