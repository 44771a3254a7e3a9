//! Decides, as a sandbox stops, whether its [leftover](super::leftover) stays: for its unsaved work, or to be resumed.

use super::leftover::{Leftover, LeftoverState};
use super::managed::ManagedSandbox;
use crate::runtime::DISK_LIMIT_EXCEEDED;
use crate::sandbox::{Ending, Stop, StopReason, WorkOutcome};

/// Has the files go with the machine, unless they are to stay. Work that would be lost is left in them.
pub fn before_kill(sandbox: &ManagedSandbox, ending: &mut Ending) {
    let Some(leftover) = sandbox.leftover.as_ref().filter(|leftover| !is_failed_resume(leftover, ending))
    else {
        return;
    };
    let is_forced = ending.stop.reason == StopReason::Destroyed { is_forced: true };
    match ending.work.clone() {
        WorkOutcome::Lost { cause, saved } if !is_forced && leftover.kept_files().is_some() => {
            ending.notes.push(
                "its files stay until its work is saved, and `list` shows what has become of that".into(),
            );
            ending.work = WorkOutcome::Left { cause, saved };
        }
        WorkOutcome::Saved(_)
            if is_resumable(sandbox, leftover, &ending.stop) && leftover.kept_files().is_some() => {}
        _ => leftover.release_files(),
    }
}

/// Stores or deletes the leftover, once the machine has ended and the autosave is settled.
pub async fn after_kill(sandbox: &ManagedSandbox, ending: &Ending) {
    let leftovers = &sandbox.leftovers;
    let Some(leftover) = sandbox.leftover.as_ref().filter(|leftover| !is_failed_resume(leftover, ending))
    else {
        return;
    };
    let is_resumable = is_resumable(sandbox, leftover, &ending.stop);
    match &ending.work {
        WorkOutcome::Left { cause, saved } => {
            let state = LeftoverState::Unsaved {
                cause: cause.clone(),
                is_resumable,
                is_partly_saved: saved.is_some(),
            };
            // If this fails, the next daemon takes the sandbox for one that died with this daemon.
            leftover.update(|record| record.state = state).ok();
            // A save that has just failed would fail again.
            if *cause == ending.stop.cause && ending.stop.reason != StopReason::Recovered {
                leftovers.request_recovery(sandbox.started_by.clone());
            }
        }
        WorkOutcome::Saved(snapshot) | WorkOutcome::Lost { saved: Some(snapshot), .. } if is_resumable => {
            if leftover.kept_files().is_none() {
                leftover.delete_files().await;
            }
            leftovers.mark_saved(leftover, snapshot.clone());
        }
        _ => leftovers.delete(leftover).await,
    }
}

/// A `create` that fails leaves the leftover that it was to resume as it was.
fn is_failed_resume(leftover: &Leftover, ending: &Ending) -> bool {
    ending.work == WorkOutcome::Discarded && leftover.has_ended()
}

/// A sandbox with a name comes back after a crash, and an agent's also after its client or the daemon has gone.
fn is_resumable(sandbox: &ManagedSandbox, leftover: &Leftover, Stop { reason, cause }: &Stop) -> bool {
    sandbox.info.name.is_some()
        && match reason {
            StopReason::Recovered => {
                matches!(leftover.state(), LeftoverState::Unsaved { is_resumable: true, .. })
            }
            _ if cause == DISK_LIMIT_EXCEEDED => false,
            StopReason::Exited | StopReason::Unresponsive | StopReason::Evicted(_) => true,
            StopReason::ClientGone | StopReason::DaemonShutdown => {
                sandbox.started_by.caller().frontend.is_mcp()
            }
            _ => false,
        }
}
