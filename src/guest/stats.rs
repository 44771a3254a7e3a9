//! What /proc tells of the sandbox's processes.

use std::fs;

use rustix::process::Pid;

use super::layout::Layout;
use super::process_tree::{all_pids, commands};
use crate::wire::ResourceUsage;

const MS_PER_TICK: u64 = 10;

pub struct Stat {
    /// Whether the process is neither stopped nor dead.
    pub is_running: bool,
    /// The CPU time of the process and of the children that it has reaped, in clock ticks.
    ticks: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The process's name comes before these fields, and may hold anything.
        let fields = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
        let is_running = !"TtZX".contains(fields.clone().next()?);
        Some(Self { is_running, ticks: fields.skip(11).take(4).flat_map(str::parse::<u64>).sum() })
    }
}

pub fn measure(layout: &Layout) -> ResourceUsage {
    let memory = |pid| match kilobytes(&format!("/proc/{pid}/smaps_rollup"), "Pss:") {
        0 => kilobytes(&format!("/proc/{pid}/status"), "VmRSS:"),
        share => share,
    };
    ResourceUsage {
        cpu_ms: all_pids().into_iter().filter_map(Stat::of).map(|stat| stat.ticks * MS_PER_TICK).sum(),
        memory_bytes: commands().into_iter().map(memory).sum(),
        disk_bytes: layout.usage().bytes,
    }
}

/// Reads a figure that /proc gives in kB, and returns it in bytes.
pub fn kilobytes(file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    let figure =
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    figure.map_or(0, |figure: u64| figure << 10)
}

/// Returns the inodes of the files that a process may write through its memory, which leaves their times as they are.
pub fn mapped_for_writing() -> Vec<u64> {
    let inode = |line: &str| {
        let mut fields = line.split_whitespace().skip(1);
        fields.next().filter(|rights| rights.ends_with('s')).and_then(|_| fields.nth(2)?.parse().ok())
    };
    let of = |pid| {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        Vec::from_iter(String::from_utf8_lossy(&maps).lines().filter_map(inode))
    };
    commands().into_iter().flat_map(of).collect()
}
