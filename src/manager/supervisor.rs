//! One task for each sandbox, which runs its idle timer, watches its machine and carries out its stop.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;

use super::autosave::Autosave;
use super::managed::ManagedSandbox;
use super::registry::{SandboxRegistry, Slot};
use super::{checkpoint, stop};
use crate::api::Result;
use crate::sandbox::{Stop, StopReason};
use crate::{util, wire};

/// Adds a sandbox to the registry, and supervises it until it has ended. It fails if the sandbox's name was taken meanwhile.
pub fn spawn(registry: &Arc<SandboxRegistry>, sandbox: Arc<ManagedSandbox>, slot: Slot) -> Result<()> {
    let inserted = registry.insert(sandbox.clone());
    let registry = registry.clone();
    util::spawn(async move {
        let requested = run_until_stop(&sandbox).await;
        let last_state = stop::stop(&sandbox, requested).await;
        registry.remove(&sandbox, last_state.ending());
        drop(slot);
        sandbox.lifecycle.advance(last_state);
    });
    inserted
}

async fn run_until_stop(sandbox: &ManagedSandbox) -> Stop {
    let machine = sandbox.guest.machine();
    let autosave = OptionFuture::from(sandbox.autosave.as_ref().map(Autosave::keep_current));
    let upkeep = async {
        tokio::join!(checkpoint::keep_current(sandbox), autosave, sandbox.guest.connection().stay_connected())
    };
    let find_reason = async {
        let reason = tokio::select! {
            () = machine.ended() => StopReason::Exited,
            cause = machine.termination_notice() => StopReason::Evicted(cause),
            reason = expire(sandbox) => reason,
        };
        sandbox.lifecycle.request_stop(reason);
    };
    wire::with_background(sandbox.lifecycle.stop_requested(), async { tokio::join!(find_reason, upkeep) })
        .await
}

/// Returns when the sandbox has been idle for its `ttl_seconds`. A persistent sandbox is paused instead, and a sidecar
/// lasts as long as its head.
async fn expire(sandbox: &ManagedSandbox) -> StopReason {
    if sandbox.is_sidecar() {
        sandbox.group.head_ended().await;
        return StopReason::HeadEnded;
    }
    let ttl = sandbox.spec.limits.ttl_seconds;
    loop {
        while !sandbox.time_left().is_zero() {
            tokio::time::sleep(sandbox.time_left()).await;
        }
        if sandbox.persistence.is_none() {
            return StopReason::Idle(ttl);
        } else if !sandbox.lifecycle.is_paused() {
            pause_idle(sandbox).await;
        }
        tokio::time::sleep(Duration::from_secs(ttl.get())).await;
    }
}

async fn pause_idle(sandbox: &ManagedSandbox) {
    if let Err(error) = sandbox.pause_if(|| sandbox.time_left().is_zero()).await {
        tracing::warn!(sandbox = %sandbox.id(), %error, "an idle sandbox was not paused");
    }
    checkpoint::after_write(sandbox).await;
    for failure in stop::save_volumes(sandbox).await {
        sandbox.add_note(failure);
    }
}
