//! Linux's own counts of the times that a cgroup's limits were hit.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::wire::Incident;

#[derive(Default)]
pub struct Counters(Vec<Counter>);

struct Counter {
    file: PathBuf,
    key: &'static str,
    incident: Incident,
    seen: AtomicU64,
}

impl Counters {
    /// Takes the cgroup of each controller. `unified` is cgroup v2.
    pub fn new(unified: bool, memory: Option<&Path>, pids: Option<&Path>) -> Self {
        let memory_events = if unified { "memory.events" } else { "memory.oom_control" };
        let counters = [
            (memory, memory_events, "oom_kill ", Incident::OutOfMemory),
            (pids, "pids.events", "max ", Incident::TooManyProcesses),
        ];
        let counter = |(folder, file, key, incident): (Option<&Path>, &str, _, _)| {
            Some(Counter { file: folder?.join(file), key, incident, seen: AtomicU64::new(0) })
        };
        Self(counters.into_iter().filter_map(counter).collect())
    }

    /// Those of the cgroups that a container engine shows in /sys.
    pub fn of_container() -> Self {
        let top = Path::new("/sys/fs/cgroup");
        match top.join("cgroup.controllers").exists() {
            true => Self::new(true, Some(top), Some(top)),
            false => Self::new(false, Some(&top.join("memory")), Some(&top.join("pids"))),
        }
    }

    /// The limits that were hit since the last time this was asked.
    pub fn incidents(&self) -> Vec<Incident> {
        let has_risen = |counter: &&Counter| {
            let events = fs::read_to_string(&counter.file).unwrap_or_default();
            let count =
                events.lines().find_map(|line| line.strip_prefix(counter.key)?.parse().ok()).unwrap_or(0);
            counter.seen.fetch_max(count, Ordering::Relaxed) < count
        };
        self.0.iter().filter(has_risen).map(|counter| counter.incident).collect()
    }
}
