//! The memory that each of a sandbox's processes has to itself.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use super::procfs::{bytes, number_after, read};
use crate::disk;

/// What the kernel spends on a process besides its page tables, and on each of its threads.
const PROCESS_COST: u64 = 48 << 10;
const THREAD_COST: u64 = 24 << 10;
/// Flags in `stat`.
const PF_EXITING: u64 = 0x4;
const PF_FORKNOEXEC: u64 = 0x40;

pub struct Process {
    pub id: u64,
    parent: u64,
    flags: u64,
    /// The sum of the process's page faults and CPU time. Its memory cannot grow for long while this sum stays the
    /// same.
    pub activity: u64,
    /// The folder in /proc of a thread that still has the process's memory and descriptors.
    pub path: String,
    status: String,
    /// Anonymous memory, swapped or not, and the kernel's.
    pub private: u64,
    /// The shared memory that the process holds, which others may hold too.
    pub shared: u64,
}

impl Process {
    pub fn all(proc: &OwnedFd) -> Vec<Self> {
        Vec::from_iter(disk::names(proc).filter_map(|name| Self::of(proc, name.to_str().ok()?.parse().ok()?)))
    }

    fn of(proc: &OwnedFd, id: u64) -> Option<Self> {
        let stat = read(proc, &format!("{id}/stat"));
        // The process's name comes before these fields, and may hold anything.
        let fields = Vec::from_iter(stat.rsplit_once(')')?.1.split_whitespace().take(15));
        let field = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            id,
            parent: field(1)?,
            flags: field(6)?,
            activity: (7..15).filter_map(field).sum(),
            path: id.to_string(),
            status: String::new(),
            private: 0,
            shared: 0,
        })
    }

    pub fn open(&self, proc: &OwnedFd) -> Option<OwnedFd> {
        disk::open_folder(proc, self.id.to_string()).ok()
    }

    /// Estimates the private memory. This is quick, but counts a page again for each process that shares it after a
    /// fork.
    pub fn estimate(&mut self, proc: &OwnedFd) {
        self.status = read(proc, &format!("{}/status", self.id));
        // A process goes on without its first thread, whose folder then shows no memory.
        if self.flags & PF_EXITING != 0 {
            let threads =
                disk::open_folder(proc, format!("{}/task", self.id)).into_iter().flat_map(disk::names);
            let paths = threads.map(|thread| format!("{}/task/{}", self.id, thread.to_string_lossy()));
            let mut found = paths.map(|path| (read(proc, &format!("{path}/status")), path));
            if let Some(living) = found.find(|(status, _)| number_after(status, "RssAnon:").is_some()) {
                (self.status, self.path) = living;
            }
        }
        self.private = bytes(&self.status, &["RssAnon:", "VmSwap:"]) + self.in_kernel();
    }

    /// Returns the shared memory that is in the process's page tables.
    pub fn resident_shared(&self) -> u64 {
        bytes(&self.status, &["RssShmem:"])
    }

    fn in_kernel(&self) -> u64 {
        let threads =
            number_after(&self.status, "Threads:").filter(|_| number_after(&self.status, "VmPTE:").is_some());
        threads.map_or(0, |threads| PROCESS_COST + threads * THREAD_COST + bytes(&self.status, &["VmPTE:"]))
    }

    /// Returns whether this is a child of `vfork`, which runs in its parent's memory until its exec. A child of `fork`
    /// differs from its parent at once, because it does not inherit the pages of mapped files.
    fn borrows_memory_of(&self, parent: &Self, proc: &OwnedFd) -> bool {
        let is_alike = |_| {
            let [own, parents] =
                [self, parent].map(|process| read(proc, &format!("{}/status", process.path)));
            let anonymous = [&own, &parents].map(|status| bytes(status, &["RssAnon:"]));
            ["VmSize:", "RssFile:"]
                .iter()
                .all(|name| number_after(&own, name) == number_after(&parents, name))
                && anonymous[0].abs_diff(anonymous[1]) <= anonymous[1] / 64
        };
        // The parent's other threads may change its memory between the two reads.
        self.flags & PF_FORKNOEXEC != 0 && (0..3).any(is_alike)
    }
}

/// Gives each process only its share of the pages that it has in common with others. This walks their page tables.
pub fn measure_exactly(proc: &OwnedFd, processes: &mut [Process]) {
    let by_id: HashMap<_, _> = processes.iter().map(|process| (process.id, process)).collect();
    let exact = |process: &Process| {
        if by_id.get(&process.parent).is_some_and(|parent| process.borrows_memory_of(parent, proc)) {
            return PROCESS_COST;
        }
        let rollup = read(proc, &format!("{}/smaps_rollup", process.path));
        let anonymous = match number_after(&rollup, "Pss_Anon:") {
            Some(_) => bytes(&rollup, &["Pss_Anon:", "SwapPss:"]),
            None => bytes(&read(proc, &format!("{}/status", process.path)), &["RssAnon:", "VmSwap:"]),
        };
        anonymous + process.in_kernel()
    };
    let sizes = Vec::from_iter(processes.iter().map(exact));
    for (process, size) in processes.iter_mut().zip(sizes) {
        process.private = size;
    }
}
