//! Linux's own counts of the times that a cgroup's limits were hit.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::wire::Incident;

#[derive(Default)]
pub struct Counters(Vec<Counter>);

struct Counter {
    path: PathBuf,
    /// The file stays open, since it is read after every command.
    file: OnceLock<Option<File>>,
    key: &'static str,
    incident: Incident,
    seen: AtomicU64,
}

impl Counters {
    /// Makes the counters from the cgroup of each controller. `unified` means cgroup v2.
    pub fn new(unified: bool, memory: Option<&Path>, pids: Option<&Path>) -> Self {
        let memory_events = if unified { "memory.events" } else { "memory.oom_control" };
        let counters = [
            (memory, memory_events, "oom_kill ", Incident::OutOfMemory),
            (pids, "pids.events", "max ", Incident::TooManyProcesses),
        ];
        let counter = |(folder, file, key, incident): (Option<&Path>, &str, _, _)| {
            Some(Counter {
                path: folder?.join(file),
                file: OnceLock::new(),
                key,
                incident,
                seen: AtomicU64::new(0),
            })
        };
        Self(counters.into_iter().filter_map(counter).collect())
    }

    /// Returns the counters of the cgroups that a container engine shows in /sys.
    pub fn of_container() -> Self {
        let top = Path::new("/sys/fs/cgroup");
        let unified = top.join("cgroup.controllers").exists();
        let folder = |controller| if unified { top.to_owned() } else { top.join(controller) };
        Self::new(unified, Some(&folder("memory")), Some(&folder("pids")))
    }

    /// Returns the limits that were hit since the last call.
    pub fn incidents(&self) -> Vec<Incident> {
        let has_risen = |counter: &&Counter| {
            let file = counter.file.get_or_init(|| File::open(&counter.path).ok());
            let mut bytes = [0; 512];
            let size = file.as_ref().and_then(|file| file.read_at(&mut bytes, 0).ok()).unwrap_or(0);
            let events = String::from_utf8_lossy(&bytes[..size]);
            let count =
                events.lines().find_map(|line| line.strip_prefix(counter.key)?.parse().ok()).unwrap_or(0);
            counter.seen.fetch_max(count, Ordering::Relaxed) < count
        };
        self.0.iter().filter(has_risen).map(|counter| counter.incident).collect()
    }
}
