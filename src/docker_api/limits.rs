//! Holds a sandbox and its containers together to the sandbox's limits on memory and disk.
//!
//! Each machine has those limits by itself too, and that holds even if its guest lies.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::engine::Engine;
use super::life;
use crate::api::{Limits, Usage};

const INTERVAL: Duration = Duration::from_secs(1);
/// The time between measurements is at least this many times as long as one takes.
const INTERVAL_PER_MEASUREMENT: u32 = 20;

pub async fn enforce(engine: Arc<Engine>) {
    let mut took = Duration::ZERO;
    loop {
        tokio::time::sleep(INTERVAL.max(took * INTERVAL_PER_MEASUREMENT)).await;
        let began = Instant::now();
        if engine.containers().iter().any(|container| container.status().is_running())
            && !engine.head.lifecycle.is_paused()
        {
            check(&engine).await;
        }
        took = began.elapsed();
    }
}

/// Kills the running container that uses the most of whatever is over its limit.
async fn check(engine: &Engine) {
    let Ok(of_head) = engine.head.guest.usage().await else { return };
    let mut measured = Vec::new();
    for container in engine.containers() {
        measured.extend(container.sidecar().guest.usage().await.ok().map(|usage| (container, usage)));
    }
    let Limits { memory_mb, disk_mb, .. } = engine.head.spec.limits;
    let memory: fn(&Usage) -> u64 = |usage| usage.memory_bytes;
    for (kind, limit, used) in
        [("memory", memory_mb.get(), memory), ("disk", disk_mb.get(), |usage| usage.disk_bytes)]
    {
        let total =
            measured.iter().fold(used(&of_head), |total, (_, usage)| total.saturating_add(used(usage)));
        let running = measured.iter().filter(|(container, _)| container.status().is_running());
        if let Some((largest, _)) =
            running.max_by_key(|(_, usage)| used(usage)).filter(|_| total > limit << 20)
        {
            largest.status.send_modify(|status| status.was_out_of_memory = kind == "memory");
            engine.head.add_note(format!(
                "the container {} was killed: the sandbox and its containers passed the {kind} limit of {limit} MB",
                largest.name()
            ));
            life::kill_processes(largest).await;
        }
    }
}
