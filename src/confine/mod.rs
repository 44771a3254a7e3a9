//! What a sandbox's first process gives up before any command runs, on every runtime.
//!
//! Commands inherit all of it, and none of it can be undone.

pub mod capabilities;
pub mod seccomp;

use std::io;

use rustix::process::{Resource, Rlimit};

/// Limits the size of files and of core dumps. `processes` is given only where the kernel counts them for this sandbox
/// alone.
pub fn set_limits(processes: Option<u64>, disk_bytes: u64) -> io::Result<()> {
    // With a core limit of one byte, the kernel does not even pipe a dump to a handler on the host.
    let limits = [(Resource::Fsize, disk_bytes), (Resource::Core, 1)];
    for (resource, limit) in processes.map(|limit| (Resource::Nproc, limit)).into_iter().chain(limits) {
        let limit = Some(limit.min(rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}

/// Returns the sandbox's disk limit, which [`set_limits`] has made the limit on each file's size too.
pub fn disk_limit() -> u64 {
    rustix::process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Restricts the sandbox to these cores. A later change of affinity seems to succeed, and does nothing.
pub fn pin_to_cores(cores: &[usize]) -> io::Result<()> {
    let mut set = rustix::thread::CpuSet::new();
    for &core in cores {
        set.set(core);
    }
    rustix::thread::sched_setaffinity(None, &set)?;
    seccomp::ignore_affinity()
}
