//! The limits that an engine or a virtual machine cannot keep, or cannot keep gently.
//!
//! Few engines can cap a container's disk, and a machine's disk is a little larger than its limit.
//! And at the memory cap the whole sandbox would be killed: to the host all of gVisor is one process, and a kubelet
//! has a container's processes die together. So the cap is set higher, and here a command dies first.

use std::fs::File;
use std::io;
use std::time::Duration;

use rustix::process::{Pid, Signal};

use super::Agent;
use super::family::commands;
use super::layout::disk_usage;
use super::vitals::kilobytes;
use crate::disk::quota::{self, Quota, Verdict};
use crate::wire::{Boot, Incident, WORKDIR};

/// What gVisor itself spends on each process, which its /proc/meminfo leaves out.
const PROCESS_COST: u64 = 512 << 10;
const PROCESS_COST_ON_LINUX: u64 = 128 << 10;
/// Memory is checked again before commands could have taken the rest at this pace.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// How long a killed process takes to give its memory back.
const DYING: Duration = Duration::from_millis(100);

/// The memory in use, given the number of commands.
pub type Gauge = fn(u64) -> u64;

pub fn memory_under_gvisor(commands: u64) -> u64 {
    kilobytes("/proc/meminfo", "AnonPages:") + commands * PROCESS_COST
}

/// By cgroup v2, or else v1.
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

/// Returns only if the sandbox must end. Without a gauge, memory is the kernel's to keep.
pub async fn keep(agent: &Agent, boot: &Boot, memory: Option<Gauge>) -> io::Result<()> {
    let mut quota = Quota::new(File::open("/")?.into(), boot.disk_bytes, 0)?;
    if agent.layout.has_volume {
        quota.watch(File::open(WORKDIR)?.into())?;
        quota.add(disk_usage(WORKDIR)?);
        // What it had when it stopped is no new offence.
        agent.filled.notified().await;
        quota.catch_up(|| agent.layout.usage())?;
    }
    loop {
        let commands = commands();
        match quota.check(|| agent.layout.usage())? {
            Verdict::Within => {}
            Verdict::Over => {
                agent.note(Incident::DiskFull);
                crate::sys::kill_all_others();
                tokio::time::sleep(quota::LAST_WRITES).await;
                quota.accept(|| agent.layout.usage());
            }
            Verdict::Runaway => return Err(io::Error::other("it kept writing far past its disk_mb")),
        }
        let mut pause = quota.pause();
        if let Some(used) = memory.map(|gauge| gauge(commands.len() as u64)) {
            pause = pause.min(keep_memory(agent, &commands, used, boot.memory_bytes));
        }
        if commands.is_empty() {
            agent.processes.next_start().await;
        }
        tokio::time::sleep(pause).await;
    }
}

/// Kills the largest processes until the rest fit. Returns the time until the next check.
fn keep_memory(agent: &Agent, commands: &[Pid], used: u64, limit: u64) -> Duration {
    if let Some(room) = limit.checked_sub(used) {
        return Duration::from_millis(room / BYTES_PER_MILLISECOND).max(SHORTEST_PAUSE);
    }
    let sized = |&pid| (kilobytes(&format!("/proc/{pid}/status"), "VmRSS:") + PROCESS_COST, pid);
    let mut by_size: Vec<(u64, Pid)> = commands.iter().map(sized).collect();
    by_size.sort_by_key(|(size, _)| *size);
    let mut excess = used - limit;
    while let Some((size, pid)) = by_size.pop().filter(|_| excess > 0) {
        agent.note(Incident::OutOfMemory);
        let _ = rustix::process::kill_process(pid, Signal::KILL);
        excess = excess.saturating_sub(size);
    }
    DYING
}
