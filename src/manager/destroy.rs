//! `destroy` of a sandbox. A persistent sandbox stays rather than lose its unapplied work, unless the caller forces that.

use std::sync::Arc;

use super::finder::SandboxFinder;
use super::leftover::{Leftover, LeftoverRecord, LeftoverState};
use super::managed::{Lease, ManagedSandbox};
use super::persistence::SandboxRecord;
use super::recover::RestartFor;
use super::resolve::Resolver;
use super::start::Launcher;
use super::{checkpoint, recovery};
use crate::api::{Code, Destroy, Destroyed, Error, Isolation, Result};
use crate::gate::{CallContext, Permit};
use crate::runtime::RuntimeRequest;
use crate::sandbox::{Ending, SandboxState, StopReason, WorkOutcome};

pub async fn destroy_live(sandbox: &ManagedSandbox, permit: Permit<Destroy>) -> Result<Destroyed> {
    let is_forced = permit.force == Some(true);
    let stays = |cause: &str| {
        Error::unavailable(format!(
            "the sandbox stays: {cause}. Mend that, or give its unapplied work up with `force`"
        ))
    };
    // Without a folder, the machine may have the only copy of the work.
    if let Some(persistence) = sandbox.persistence.as_ref().filter(|persistence| !persistence.has_folder())
        && !is_forced
        && sandbox.info.workspace.is_some()
    {
        checkpoint::renew(sandbox, persistence).await.map_err(|error| stays(&error.message))?;
    }
    sandbox.lifecycle.request_stop(StopReason::Destroyed { is_forced });
    let Ending { stop, work, notes } = sandbox.lifecycle.ended().await;
    if let SandboxState::Stopped(_) = sandbox.lifecycle.state() {
        if !matches!(stop.reason, StopReason::Destroyed { .. }) {
            return Err(Error::unavailable(format!(
                "the sandbox stopped meanwhile, and stays: {}. Destroy it again",
                stop.cause
            )));
        }
        return Err(stays(&[vec!["it has stopped with its work unsaved".into()], notes].concat().join("; ")));
    }
    let (snapshot_id, lost) = match work {
        WorkOutcome::Saved(id) => (Some(id), false),
        WorkOutcome::Lost { saved, .. } => (saved, true),
        WorkOutcome::Left { saved, .. } => (saved, false),
        WorkOutcome::Unchanged | WorkOutcome::Persisted | WorkOutcome::Discarded => (None, false),
    };
    Ok(Destroyed { removed: sandbox.id().to_string(), snapshot_id, lost, notes })
}

/// Starts a stored sandbox, so that its unapplied work can be saved, and destroys it. If it cannot start, only `force` gives that work up.
pub async fn destroy_stored(
    finder: &SandboxFinder,
    context: &CallContext,
    record: &SandboxRecord,
    permit: Permit<Destroy>,
) -> Result<Destroyed> {
    let info = &record.info;
    let cause = match finder.restart(context, info, RestartFor::Destroy).await {
        Ok(sandbox) => return destroy_live(&Lease::new(sandbox), permit).await,
        Err(error) if error.code == Code::ApprovalPending => return Err(error),
        Err(error) if info.workspace.is_some() && permit.force != Some(true) => {
            let message =
                format!("{}. It may hold unapplied work, which `force` would give up", error.message);
            return Err(Error { message, ..error });
        }
        Err(error) => error.message,
    };
    let Resolver { launcher, runtimes, .. } = &*finder.resolver;
    launcher.records.keep_autosaves(Some(&info.sandbox_id))?;
    launcher.records.delete(&info.sandbox_id).await?;
    launcher.records.record_end(info, &format!("it was destroyed without a start: {cause}"));
    let wanted = RuntimeRequest {
        runtime: info.runtime,
        floor: Isolation::default(),
        mounts: false,
        is_privileged: false,
    };
    if record.claim_at.is_some()
        && let Some(claims) =
            runtimes.choose(context, wanted, false).await.ok().and_then(|chosen| chosen.runtime.claims())
    {
        claims.release(&info.sandbox_id).await;
    }
    let notes =
        Vec::from_iter(info.workspace.as_ref().map(|_| format!("any unapplied work is lost: {cause}")));
    Ok(Destroyed { removed: info.sandbox_id.to_string(), snapshot_id: None, lost: !notes.is_empty(), notes })
}

/// Deletes what an ended sandbox has left, but for its kept work. If its work cannot be saved, only `force` gives that up.
pub async fn destroy_leftover(
    finder: &SandboxFinder,
    context: &CallContext,
    leftover: &Arc<Leftover>,
    permit: Permit<Destroy>,
) -> Result<Destroyed> {
    let is_forced = permit.force == Some(true);
    if !is_forced {
        recovery::recover(finder, context, leftover).await;
    }
    let _in_use = leftover.in_use.lock().await;
    let Launcher { records, snapshots, .. } = &*finder.resolver.launcher;
    let LeftoverRecord { info, state, .. } = leftover.record();
    let mut notes = Vec::new();
    match state {
        _ if !records.leftovers.has(leftover) => {}
        LeftoverState::Running => {
            return Err(Error::conflict("the sandbox was resumed meanwhile. Destroy it again"));
        }
        LeftoverState::Unsaved { cause, .. } if !is_forced => {
            return Err(Error::unavailable(format!(
                "the sandbox stays, since its work cannot be saved: {cause}. Any other call resumes it, and `force` gives that work up"
            )));
        }
        LeftoverState::Unsaved { cause, .. } => {
            records.record_lost(&info, &cause);
            notes.push(format!("any work that no snapshot has is lost: {cause}"));
        }
        LeftoverState::Saved { .. } | LeftoverState::Crashed { .. } => {}
    }
    records.leftovers.delete(leftover).await;
    let id = info.sandbox_id.clone();
    let snapshot_id =
        snapshots.with_store(move |store| store.kept_of(&id)).await?.pop().map(|kept| kept.id().clone());
    Ok(Destroyed { removed: info.sandbox_id.to_string(), snapshot_id, lost: !notes.is_empty(), notes })
}
