//! The memory limit where there is no cgroup, kept from outside the sandbox.
//!
//! Each check uses the cheapest measurement that shows the sandbox to be within its limit. Nothing is killed
//! on any but the exact one, which counts a page once however many processes share it.

mod process;
mod shared;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::fs::CWD;
use rustix::process::{Pid, Signal};

use self::process::Process;
use self::shared::{Shared, SharedMemory};
use crate::{disk, sys};

/// Memory is checked again before commands could have taken the rest at this pace.
const BYTES_PER_MILLISECOND: u64 = 2 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const USUAL_PAUSE: Duration = Duration::from_millis(200);
/// A slow measurement is followed by a pause so many times as long, up to [`LONGEST_PAUSE`].
const PAUSE_PER_MEASUREMENT: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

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

/// What can be ended to free memory.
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

    /// The time until the next check is due.
    pub fn pause(&self) -> Duration {
        self.next_check.saturating_duration_since(Instant::now())
    }

    /// Returns the largest users of memory, as many as must end for the rest to fit.
    pub fn check(&mut self) -> Vec<Victim> {
        if !self.pause().is_zero() {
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
        let for_cost = (cpu_time().saturating_sub(began) * PAUSE_PER_MEASUREMENT).min(LONGEST_PAUSE);
        self.next_check = Instant::now() + for_room.clamp(SHORTEST_PAUSE, USUAL_PAUSE).max(for_cost);
        victims
    }

    /// Returns the use if that is over the limit, and otherwise no less than the use.
    fn measure(&mut self, processes: &mut [Process]) -> (u64, Shared) {
        let private = |processes: &[Process]| processes.iter().map(|process| process.private).sum::<u64>();
        processes.iter_mut().for_each(|process| process.estimate(&self.processes));
        let bound = private(processes) + self.shared.of_whole_machine();
        if bound <= self.limit / 2 {
            return (bound, Shared::default());
        }
        let shared = self.shared.measure(&self.processes, processes);
        if private(processes) + shared.bytes > self.limit {
            process::measure_exactly(&self.processes, processes);
        }
        (private(processes) + shared.bytes, shared)
    }

    fn choose(&self, processes: Vec<Process>, shared: &Shared) -> Vec<Victim> {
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
    pub fn end(self) {
        // Either may have gone by itself.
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

/// A file in /proc. It is empty if it cannot be read, as when its process has ended.
fn read(folder: impl AsFd, path: &str) -> String {
    let flags = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::CLOEXEC;
    let mut bytes = Vec::with_capacity(4096);
    if let Ok(file) = rustix::fs::openat(folder, path, flags, rustix::fs::Mode::empty()) {
        let _ = io::Read::read_to_end(&mut std::fs::File::from(file), &mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The number on the line that begins with `name`.
fn figure(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The sum of some figures in kB, in bytes.
fn bytes(text: &str, names: &[&str]) -> u64 {
    names.iter().filter_map(|name| figure(text, name)).sum::<u64>() << 10
}
