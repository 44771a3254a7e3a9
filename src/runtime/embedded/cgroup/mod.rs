//! Limits CPU, memory and processes through cgroups, v1 or v2.
//!
//! A sandbox's cgroup is always created beneath the daemon's own, so a cap on the daemon's cgroup covers the sandbox
//! too.

mod find;

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::find::Hierarchy;
use crate::api::Limits;
use crate::guest::Counters;
use crate::jail::{Cgroups, Mount};

const CPU_PERIOD: Duration = Duration::from_millis(100);

/// One sandbox's cgroup for each controller that is available. On v2 they are all one folder.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Group {
    unified: bool,
    cpu: Option<PathBuf>,
    memory: Option<PathBuf>,
    pids: Option<PathBuf>,
}

impl Group {
    fn child(&self, name: &str) -> Self {
        let child = |parent: &Option<PathBuf>| parent.as_ref().map(|parent| parent.join(name));
        Self {
            unified: self.unified,
            cpu: child(&self.cpu),
            memory: child(&self.memory),
            pids: child(&self.pids),
        }
    }

    fn folders(&self) -> Vec<PathBuf> {
        let mut folders: Vec<_> =
            [&self.cpu, &self.memory, &self.pids].into_iter().flatten().cloned().collect();
        folders.sort();
        folders.dedup();
        folders
    }

    pub fn cgroups(&self) -> Cgroups {
        if self.unified {
            Cgroups { v1: vec![], v2: self.folders().pop() }
        } else {
            Cgroups { v1: self.folders(), v2: None }
        }
    }

    /// Returns mounts of the sandbox's own cgroups, where language runtimes look to size their heaps and thread pools.
    pub fn mounts(&self) -> Vec<Mount> {
        let shown = |host: &PathBuf, name| Mount::ReadOnly {
            host: host.clone(),
            at: Path::new("/sys/fs/cgroup").join::<&str>(name),
        };
        match self.cgroups().v2 {
            Some(unified) => vec![shown(&unified, "")],
            None => [(&self.cpu, "cpu"), (&self.memory, "memory")]
                .iter()
                .filter_map(|(host, name)| Some(shown(host.as_ref()?, name)))
                .collect(),
        }
    }

    /// Returns a plain file that shows the memory limit to language runtimes, if there is no memory cgroup.
    pub fn memory_limit_file(&self, bytes: u64) -> Option<Mount> {
        let name = if self.unified { "memory.max" } else { "memory/memory.limit_in_bytes" };
        (!self.limits_memory() && self.cgroups().v2.is_none()).then(|| Mount::File {
            at: Path::new("/sys/fs/cgroup").join(name),
            content: format!("{bytes}\n"),
        })
    }

    pub fn limits_cpu(&self) -> bool {
        self.cpu.is_some()
    }

    pub fn limits_memory(&self) -> bool {
        self.memory.is_some()
    }

    pub fn create(&self, limits: &Limits) -> io::Result<()> {
        for folder in self.folders() {
            let made = fs::create_dir(&folder)
                .and_then(|()| fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)));
            made.map_err(|error| with_path(&folder, error))?;
        }
        if let Some(folder) = &self.cpu {
            let quota = limits.cpus.share_of(CPU_PERIOD).as_micros();
            let period = CPU_PERIOD.as_micros();
            if self.unified {
                set(folder, "cpu.max", format!("{quota} {period}"))?;
            } else {
                // v1 refuses a quota above the parent's, and the parent's lower quota then applies.
                ignoring(io::ErrorKind::InvalidInput, set(folder, "cpu.cfs_quota_us", quota))?;
            }
        }
        if let Some(folder) = &self.memory {
            let bytes = limits.memory_mb.get() << 20;
            let (memory, swap, swap_bytes) = if self.unified {
                ("memory.max", "memory.swap.max", 0)
            } else {
                ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes)
            };
            set(folder, memory, bytes)?;
            // A kernel that does not account for swap lacks the file.
            ignoring(io::ErrorKind::NotFound, set(folder, swap, swap_bytes))?;
        }
        self.pids.iter().try_for_each(|folder| set(folder, "pids.max", limits.pids))
    }

    pub fn counters(&self) -> Counters {
        Counters::new(self.unified, self.memory.as_deref(), self.pids.as_deref())
    }
}

fn set(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    let written = fs::File::options()
        .write(true)
        .open(&path)
        .and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()));
    written.map_err(|error| with_path(&path, error))
}

fn ignoring(harmless: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

fn with_path(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
