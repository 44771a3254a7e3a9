//! The memory limit where there is no cgroup, enforced from outside the sandbox.
//!
//! Each check uses the cheapest measurement that shows the sandbox to be within its limit. Nothing is killed
//! on any but the exact one, which counts a page once however many processes share it.

mod process;
mod procfs;
mod shared;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::CWD;
use rustix::process::{Pid, Signal};

use self::process::Process;
use self::shared::{SharedMemory, SharedUsage};
use crate::{disk, sys};

/// Memory is checked again before commands could have taken the rest at this pace.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const USUAL_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A slow measurement is followed by an interval so many times as long, up to [`MAX_CHECK_INTERVAL`].
const INTERVAL_PER_MEASUREMENT: u32 = 4;
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct MemoryLimit {
    limit: u64,
    /// The sandbox's own /proc.
    processes: OwnedFd,
    shared: SharedMemory,
    /// Each process with its CPU time and page faults, at the last measurement that was within the limit.
    activity: Vec<(u64, u64)>,
    used: u64,
    next_check: Instant,
}

/// What can be killed or removed to free memory.
pub enum Victim {
    Process(OwnedFd),
    /// A System V segment that no process has attached.
    Segment(i32),
}

impl MemoryLimit {
    pub fn new(limit: u64, init: Pid, init_handle: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self {
            limit,
            processes: disk::open_folder(CWD, format!("/proc/{init}/root/proc"))?,
            shared: SharedMemory::new(init, init_handle)?,
            activity: Vec::new(),
            used: 0,
            next_check: Instant::now(),
        })
    }

    /// Returns the time until the next check is due.
    pub fn time_to_next_check(&self) -> Duration {
        self.next_check.saturating_duration_since(Instant::now())
    }

    /// Returns the largest users of memory, as many as must end for the rest to fit.
    pub fn check(&mut self) -> Vec<Victim> {
        if !self.time_to_next_check().is_zero() {
            return Vec::new();
        }
        let began = cpu_time();
        let mut processes = Process::all(&self.processes);
        let activity = Vec::from_iter(processes.iter().map(|process| (process.id, process.activity)));
        let mut victims = Vec::new();
        if activity != self.activity {
            let shared;
            (self.used, shared) = self.measure(&mut processes);
            self.activity = if self.used > self.limit { Vec::new() } else { activity };
            victims = self.choose(processes, &shared);
        }
        let for_room = Duration::from_millis(self.limit.saturating_sub(self.used) / BYTES_PER_MILLISECOND);
        let for_cost = (cpu_time().saturating_sub(began) * INTERVAL_PER_MEASUREMENT).min(MAX_CHECK_INTERVAL);
        self.next_check =
            Instant::now() + for_room.clamp(MIN_CHECK_INTERVAL, USUAL_CHECK_INTERVAL).max(for_cost);
        victims
    }

    /// Returns the use if that is over the limit, and otherwise no less than the use.
    fn measure(&mut self, processes: &mut [Process]) -> (u64, SharedUsage) {
        let private = |processes: &[Process]| processes.iter().map(|process| process.private).sum::<u64>();
        for process in processes.iter_mut() {
            process.estimate(&self.processes);
        }
        let bound = private(processes) + self.shared.of_whole_machine();
        if bound <= self.limit / 2 {
            return (bound, SharedUsage::default());
        }
        let shared = self.shared.measure(&self.processes, processes);
        if private(processes) + shared.bytes > self.limit {
            process::measure_exactly(&self.processes, processes);
        }
        (private(processes) + shared.bytes, shared)
    }

    fn choose(&self, processes: Vec<Process>, shared: &SharedUsage) -> Vec<Victim> {
        let mut excess = self.used.saturating_sub(self.limit);
        let commands = processes.iter().filter(|process| process.id != 1);
        let commands = commands.map(|process| (process.private + process.shared, Ok(process)));
        let segments = shared.detached_segments.iter().map(|&(id, bytes)| (bytes, Err(id)));
        let mut by_size = Vec::from_iter(commands.chain(segments).filter(|(bytes, _)| *bytes > 0));
        by_size.sort_by_key(|(bytes, _)| *bytes);
        let mut victims = Vec::new();
        while let Some((bytes, holder)) = by_size.pop().filter(|_| excess > 0) {
            excess = excess.saturating_sub(bytes);
            victims.extend(match holder {
                Ok(process) => process.open(&self.processes).map(Victim::Process),
                Err(id) => Some(Victim::Segment(id)),
            });
        }
        victims
    }
}

impl Victim {
    pub fn kill(self) {
        // The process or the segment may have gone by itself.
        match self {
            // A process's folder in /proc serves as its pidfd.
            Self::Process(folder) => drop(rustix::process::pidfd_send_signal(folder.as_fd(), Signal::KILL)),
            Self::Segment(id) => drop(sys::remove_shared_segment(id)),
        }
    }
}

fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
