//! Decides, as a sandbox stops, whether its [leftover](super::leftover) stays: for its unsaved work, or to be resumed.

use std::sync::Arc;

use super::checkpoint;
use super::leftover::{Leftover, LeftoverState};
use super::managed::ManagedSandbox;
use crate::runtime::DISK_LIMIT_EXCEEDED;
use crate::sandbox::{Ending, Stop, StopReason, WorkOutcome};
use crate::snapshots::retention;
use crate::store::StoredKind;
use crate::util::blocking;
use crate::working_copy::WorkingCopy;

pub const RESUMED: &str = "its sandbox was resumed with it";

/// Has the files go with the machine, unless they are to stay. Work that would be lost is left in them.
pub fn before_kill(sandbox: &ManagedSandbox, ending: &mut Ending) {
    let Some(leftover) = leftover_of(sandbox, ending) else { return };
    let has_files = leftover.kept_files().is_some();
    match ending.work.clone() {
        WorkOutcome::Lost { cause, saved }
            if has_files && ending.stop.reason != (StopReason::Destroyed { is_forced: true }) =>
        {
            ending.notes.push(
                "its files stay until its work is saved, and `list` shows what has become of that".into(),
            );
            ending.work = WorkOutcome::Left { cause, saved };
        }
        _ if has_files && is_resumable(sandbox, leftover, ending) => {}
        _ => leftover.release_files(),
    }
}

/// Stores or deletes the leftover, once the machine has ended and the autosave is settled.
pub async fn after_kill(sandbox: &ManagedSandbox, ending: &Ending) {
    let leftovers = &sandbox.leftovers;
    let Some(leftover) = leftover_of(sandbox, ending) else { return };
    if let WorkOutcome::Saved(_) | WorkOutcome::Unchanged = ending.work {
        remove_superseded(sandbox).await;
    }
    if leftover.kept_files().is_some() {
        checkpoint::save_leftover_base(sandbox).await;
    } else {
        leftover.delete_files().await;
    }
    match &ending.work {
        WorkOutcome::Left { cause, saved } => {
            let has_died = *cause == ending.stop.cause;
            let is_resumable = may_come_back(sandbox, leftover, &ending.stop);
            let state = LeftoverState::Unsaved {
                cause: cause.clone(),
                is_resumable,
                is_partly_saved: saved.is_some() && !has_died,
            };
            // If this fails, the next daemon takes the sandbox for one that died with this daemon.
            leftover.update(|record| record.state = state).ok();
            // A save that has just failed would fail again.
            if has_died && ending.stop.reason != StopReason::Recovered {
                leftovers.request_recovery(sandbox.started_by.clone());
            }
        }
        _ if !is_resumable(sandbox, leftover, ending) => leftovers.delete(leftover).await,
        work if has_crashed_with_more(sandbox, leftover, ending) => {
            let snapshot = if let WorkOutcome::Saved(id) = work { Some(id.clone()) } else { None };
            leftovers.mark(leftover, LeftoverState::Crashed { snapshot, until: None })
        }
        WorkOutcome::Saved(id) | WorkOutcome::Lost { saved: Some(id), .. } => {
            leftovers.mark_saved(leftover, Some(id.clone()), None)
        }
        _ => leftovers.mark_saved(
            leftover,
            None,
            Some(retention::expiry_of_rescued_changes(&sandbox.started_by.policy)),
        ),
    }
}

/// Removes the snapshots that a sandbox was resumed with, once its work is safe elsewhere.
pub async fn remove_superseded(sandbox: &ManagedSandbox) {
    let Some(leftover) =
        sandbox.leftover.as_ref().filter(|leftover| leftover.matches(|record| !record.superseded.is_empty()))
    else {
        return;
    };
    let (store, audit_log, record) =
        (sandbox.snapshots.store.clone(), sandbox.journal.gate.audit_log.clone(), leftover.record());
    // What is saved without the host folder cannot be applied.
    let can_be_applied = sandbox.working_copy.is_some();
    let remove = move || {
        let mut kept = store.kept_of(record.id())?;
        kept.retain(|one| {
            record.superseded.contains(one.id()) && (can_be_applied || one.kind != StoredKind::RescuedChanges)
        });
        Ok(kept.iter().try_for_each(|one| retention::remove(&store, &audit_log, one, RESUMED))?)
    };
    // A snapshot that stays is listed, and can be destroyed.
    blocking(remove).await.and_then(|()| leftover.update(|record| record.superseded.clear())).ok();
}

/// A `create` that fails leaves the leftover that it was to resume as it was.
fn leftover_of<'a>(sandbox: &'a ManagedSandbox, ending: &Ending) -> Option<&'a Arc<Leftover>> {
    sandbox
        .leftover
        .as_ref()
        .filter(|leftover| ending.work != WorkOutcome::Discarded || !leftover.has_ended())
}

/// A sandbox with a name is resumable if it has work or output. One without is so only for files that a crash would cost.
fn is_resumable(sandbox: &ManagedSandbox, leftover: &Leftover, ending: &Ending) -> bool {
    let has_work = matches!(ending.work, WorkOutcome::Saved(_) | WorkOutcome::Lost { saved: Some(_), .. });
    let has_name = leftover.matches(|record| record.name().is_some());
    has_crashed_with_more(sandbox, leftover, ending)
        || has_name
            && may_come_back(sandbox, leftover, &ending.stop)
            && (has_work || has_output(sandbox, leftover))
}

fn has_output(sandbox: &ManagedSandbox, leftover: &Leftover) -> bool {
    sandbox.working_copy.as_ref().is_some_and(WorkingCopy::leaves_output) && leftover.kept_files().is_some()
}

/// Returns whether a sandbox was recovered from a crash, and its folder has files that its snapshot lacks.
fn has_crashed_with_more(
    sandbox: &ManagedSandbox,
    leftover: &Leftover,
    Ending { stop, work, .. }: &Ending,
) -> bool {
    let is_saved_whole = sandbox.working_copy.is_none() && matches!(work, WorkOutcome::Saved(_));
    let has_other_files =
        leftover.matches(|record| record.has_other_files) && leftover.kept_files().is_some();
    stop.reason == StopReason::Recovered
        && may_come_back(sandbox, leftover, stop)
        && !is_saved_whole
        && (has_other_files || has_output(sandbox, leftover))
}

/// A sandbox may come back after a crash, and an agent's also after its client or the daemon has gone.
fn may_come_back(sandbox: &ManagedSandbox, leftover: &Leftover, Stop { reason, cause }: &Stop) -> bool {
    match reason {
        StopReason::Recovered => {
            matches!(leftover.state(), LeftoverState::Unsaved { is_resumable: true, .. })
        }
        _ if cause == DISK_LIMIT_EXCEEDED => false,
        StopReason::Exited | StopReason::Unresponsive | StopReason::Evicted(_) => true,
        StopReason::ClientGone | StopReason::DaemonShutdown => sandbox.started_by.caller().frontend.is_mcp(),
        _ => false,
    }
}
