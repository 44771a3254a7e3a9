//! Keeps the stored record of a persistent or reattachable sandbox current.

use std::time::Duration;

use tokio::time::Instant;

use super::autosave;
use super::managed::ManagedSandbox;
use super::persistence::{Persistence, SandboxRecord};
use crate::api::{Error, Result};
use crate::sandbox::StopReason;
use crate::snapshots::{CaptureDepth, capture};
use crate::store::StoredKind;
use crate::util::{blocking, lock};
use crate::working_copy::WorkingCopy;

/// A call waits for its checkpoint if the last checkpoint took no longer than this, and then for up to twice as long.
const QUICK: Duration = Duration::from_millis(500);
/// The time between checkpoints that no call has asked for.
const INTERVAL: Duration = Duration::from_secs(60);
/// That time is at least this many times as long as a checkpoint takes.
const INTERVAL_PER_CHECKPOINT: u32 = 20;
/// After a checkpoint in the background, this many times as long passes before the next.
const REST_PER_CHECKPOINT: u32 = 4;

/// Stores a new sandbox, if it is to outlive its machine or its daemon.
pub async fn save_first(sandbox: &ManagedSandbox) -> Result<()> {
    match &sandbox.persistence {
        Some(persistence) => {
            save_timed(sandbox, persistence).await?;
            persistence.mark_stored()
        }
        None if has_reattach_checkpoint(sandbox) => save(sandbox, CaptureDepth::WithoutFiles).await,
        None => Ok(()),
    }
}

/// Replaces a persistent sandbox's checkpoint, unless that is known to be current.
pub async fn renew(sandbox: &ManagedSandbox, persistence: &Persistence) -> Result<()> {
    if persistence.has_folder() && !has_base_changed(sandbox).await {
        return Ok(());
    }
    save_timed(sandbox, persistence).await?;
    remove_replaced(sandbox).await
}

/// Has the sandbox's files outlast its processes, as a call that may write begins.
pub async fn before_write(sandbox: &ManagedSandbox) {
    if let Some(leftover) = &sandbox.leftover {
        note_failure(sandbox, leftover.keep(sandbox.working_copy.as_ref()).await);
    }
}

fn note_failure(sandbox: &ManagedSandbox, saved: Result<()>) {
    if let Err(error) = saved {
        autosave::note_failure(sandbox, &error);
    }
}

/// Renews the checkpoint or the autosave at the end of a call that may have written something.
pub async fn after_write(sandbox: &ManagedSandbox) {
    sandbox.autosave.iter().for_each(|autosave| autosave.request());
    if let Some(persistence) = current(sandbox).filter(|persistence| !persistence.has_folder()) {
        renew_soon(sandbox, persistence).await;
    }
}

/// Stores the base beside a folder that outlasts the sandbox's processes. With a base that lags, the user's edits would pass for the
/// agent's changes, and the work that an undo has made unapplied again for none.
pub async fn save_leftover_base(sandbox: &ManagedSandbox) {
    if let Some(leftover) = sandbox.leftover.as_ref().filter(|leftover| leftover.is_used()) {
        note_failure(sandbox, leftover.save_base(sandbox.working_copy.as_ref()).await);
    }
}

/// Renews the stored base after an apply or an undo.
pub async fn after_exchange(sandbox: &ManagedSandbox) {
    save_leftover_base(sandbox).await;
    renew_stored_base(sandbox).await;
}

/// Renews the stored base when the user's edits may have come in.
pub async fn after_sync(sandbox: &ManagedSandbox) {
    if let Some((leftover, copy)) = sandbox.leftover.as_ref().zip(sandbox.working_copy.as_ref())
        && leftover.has_base_changed(copy).await
    {
        save_leftover_base(sandbox).await;
    }
    renew_stored_base(sandbox).await;
}

/// A kept folder, or a machine that outlives the daemon, has the files that have passed to or from the host, so the stored base must not lag.
async fn renew_stored_base(sandbox: &ManagedSandbox) {
    if has_reattach_checkpoint(sandbox) && has_base_changed(sandbox).await {
        let renewed = async {
            save(sandbox, CaptureDepth::WithoutFiles).await?;
            remove_replaced(sandbox).await
        };
        if let Err(error) = renewed.await {
            sandbox.add_note(format!(
                "after a restart of the daemon its changes would be misjudged: {}",
                error.message
            ));
        }
    }
    match current(sandbox) {
        Some(persistence) if persistence.has_folder() => renew_soon(sandbox, persistence).await,
        Some(persistence) if sandbox.reattach.is_some() && has_base_changed(sandbox).await => {
            renew_or_note(sandbox, persistence).await;
        }
        _ => {}
    }
}

/// Renews a persistent sandbox's checkpoint for as long as the sandbox lives.
pub async fn keep_current(sandbox: &ManagedSandbox) {
    let Some(persistence) = &sandbox.persistence else { return };
    let took = || *lock(&persistence.checkpoint_time);
    loop {
        let interval = INTERVAL.max(took() * INTERVAL_PER_CHECKPOINT);
        let is_wanted =
            tokio::time::timeout(interval, persistence.checkpoint_wanted.notified()).await.is_ok();
        if persistence.is_stored()
            && (is_wanted || persistence.has_folder() || !sandbox.lifecycle.is_paused())
        {
            include_agents_edits(sandbox).await;
            renew_or_note(sandbox, persistence).await;
            tokio::time::sleep(took() * REST_PER_CHECKPOINT).await;
        }
    }
}

/// Has the next checkpoint store what the agent has changed on purpose. Without that, `apply` only asks more often,
/// so it is not stored after every call.
pub async fn include_agents_edits(sandbox: &ManagedSandbox) {
    if sandbox.working_copy.as_ref().is_some_and(WorkingCopy::take_has_new_edits) {
        sandbox.last_capture.lock().await.is_stale = true;
    }
}

/// Returns whether the sandbox is not persistent, and has a checkpoint only for a later daemon to take it over.
pub fn has_reattach_checkpoint(sandbox: &ManagedSandbox) -> bool {
    sandbox.reattach.is_some() && sandbox.persistence.is_none() && !sandbox.is_sidecar()
}

/// Returns the persistence of a sandbox whose checkpoint a call may renew. A checkpoint would bring a destroyed sandbox back.
fn current(sandbox: &ManagedSandbox) -> Option<&Persistence> {
    let is_destroyed =
        sandbox.lifecycle.stop().is_some_and(|stop| matches!(stop.reason, StopReason::Destroyed { .. }));
    sandbox.persistence.as_ref().filter(|persistence| persistence.is_stored() && !is_destroyed)
}

async fn has_base_changed(sandbox: &ManagedSandbox) -> bool {
    capture::has_base_changed(&sandbox.capture_source()).await
}

/// Renews the checkpoint now if that is quick, and otherwise in the background.
async fn renew_soon(sandbox: &ManagedSandbox, persistence: &Persistence) {
    let is_quick = *lock(&persistence.checkpoint_time) <= QUICK;
    if !is_quick || tokio::time::timeout(2 * QUICK, renew_or_note(sandbox, persistence)).await.is_err() {
        persistence.checkpoint_wanted.notify_one();
    }
}

async fn renew_or_note(sandbox: &ManagedSandbox, persistence: &Persistence) {
    if let Err(error) = renew(sandbox, persistence).await {
        sandbox.add_note(format!("its latest changes would not outlive the daemon: {}", error.message));
    }
}

async fn save_timed(sandbox: &ManagedSandbox, persistence: &Persistence) -> Result<()> {
    let began = Instant::now();
    let saved = save(
        sandbox,
        if persistence.has_folder() { CaptureDepth::WithoutFiles } else { CaptureDepth::Whole },
    )
    .await;
    *lock(&persistence.checkpoint_time) = began.elapsed();
    saved
}

async fn save(sandbox: &ManagedSandbox, depth: CaptureDepth) -> Result<()> {
    let persistence = sandbox.persistence.as_ref();
    let record = SandboxRecord {
        info: sandbox.info.clone(),
        spec: sandbox.spec.clone(),
        volumes: sandbox.volumes.as_ref().map(|attached| attached.paths.clone()).unwrap_or_default(),
        has_folder: persistence.is_some_and(Persistence::has_folder),
        claim_at: persistence.and_then(Persistence::claims).map(|claims| claims.location()),
    };
    let record = serde_json::to_string(&record).map_err(Error::internal)?;
    let checkpoint = sandbox.new_record(StoredKind::Checkpoint { sandbox: sandbox.id().clone(), record })?;
    capture::save(&sandbox.snapshots.store, &sandbox.capture_source(), checkpoint, depth).await.map(drop)
}

async fn remove_replaced(sandbox: &ManagedSandbox) -> Result<()> {
    let store = sandbox.snapshots.store.clone();
    blocking(move || Ok(store.remove_replaced()?)).await
}
