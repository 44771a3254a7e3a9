//! Enforcing the limits that an engine or a virtual machine cannot enforce, or only by killing the whole sandbox.
//!
//! Few engines can cap a container's disk, and a machine's disk is a little larger than its limit.
//! And at the memory cap the whole sandbox would be killed: to the host all of gVisor is one process, and a kubelet
//! has a container's processes die together. So the cap is set higher, and here a command dies first.

use std::fs::File;
use std::io;
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::layout::disk_usage;
use super::process_tree::commands;
use super::server::Guest;
use super::stats::kilobytes;
use crate::confine::capabilities::RaisedCapabilities;
use crate::disk::quota::{self, Quota, Verdict};
use crate::wire::{Boot, Incident, WORKDIR};

/// What gVisor itself spends on each process, which its /proc/meminfo leaves out.
const PROCESS_COST: u64 = 512 << 10;
const PROCESS_COST_ON_LINUX: u64 = 128 << 10;
/// Memory is checked again before commands could have taken the rest at this pace.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// How long a killed process takes to give its memory back.
const MEMORY_RELEASE_DELAY: Duration = Duration::from_millis(100);

/// A function that returns the memory in use, given the number of commands.
pub type MemoryGauge = fn(u64) -> u64;

pub fn memory_under_gvisor(commands: u64) -> u64 {
    kilobytes("/proc/meminfo", "AnonPages:") + commands * PROCESS_COST
}

/// Returns the memory in use as cgroup v2 counts it, or else v1.
pub fn memory_of_container(commands: u64) -> u64 {
    let figure = |(file, name): (&str, &str)| {
        let text = std::fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name)?.parse().ok())
    };
    commands * PROCESS_COST_ON_LINUX
        + [("memory.stat", "anon "), ("memory/memory.stat", "total_rss ")]
            .into_iter()
            .find_map(figure)
            .unwrap_or(0)
}

/// Enforces the disk and memory limits, and returns only if the sandbox must end. Without a gauge, memory is left to
/// the kernel.
pub async fn enforce(guest: &Guest, boot: &Boot, memory: Option<MemoryGauge>) -> io::Result<()> {
    let mut quota = Quota::new(File::open("/")?.into(), boot.disk_bytes, 0)?;
    if guest.layout.has_volume {
        quota.watch(File::open(WORKDIR)?.into())?;
        quota.add(disk_usage(WORKDIR)?);
        // What the volume held when the sandbox last stopped is accepted, even if it is over the limit.
        guest.populated.notified().await;
        quota.rebaseline(|| guest.layout.usage())?;
    }
    loop {
        let commands = commands();
        match quota.check(|| guest.layout.usage())? {
            Verdict::Within => {}
            Verdict::Over => {
                guest.record_incident(Incident::DiskFull);
                let _capabilities = RaisedCapabilities::raise();
                crate::sys::kill_all_others();
                tokio::time::sleep(quota::KILL_GRACE_PERIOD).await;
                quota.accept(|| guest.layout.usage());
            }
            Verdict::Runaway => return Err(io::Error::other("it kept writing far past its disk_mb")),
        }
        let mut interval = quota.check_interval();
        if let Some(used) = memory.map(|gauge| gauge(commands.len() as u64)) {
            interval = interval.min(enforce_memory(guest, &commands, used, boot.memory_bytes));
        }
        if commands.is_empty() {
            guest.processes.next_start().await;
        }
        tokio::time::sleep(interval).await;
    }
}

/// Kills the largest processes until the rest fit. Returns the time until the next check.
fn enforce_memory(guest: &Guest, commands: &[Pid], used: u64, limit: u64) -> Duration {
    if let Some(room) = limit.checked_sub(used) {
        return Duration::from_millis(room / BYTES_PER_MILLISECOND).max(MIN_CHECK_INTERVAL);
    }
    let sized = |&pid| (kilobytes(&format!("/proc/{pid}/status"), "VmRSS:") + PROCESS_COST, pid);
    let mut by_size: Vec<(u64, Pid)> = commands.iter().map(sized).collect();
    by_size.sort_by_key(|(size, _)| *size);
    let mut excess = used - limit;
    while let Some((size, pid)) = by_size.pop().filter(|_| excess > 0) {
        guest.record_incident(Incident::OutOfMemory);
        // The process may have ended by itself.
        let _capabilities = RaisedCapabilities::raise();
        let _ = rustix::process::kill_process(pid, Signal::KILL);
        excess = excess.saturating_sub(size);
    }
    MEMORY_RELEASE_DELAY
}
