//! The cgroup that holds the sandbox inside a virtual machine, for its limits and for freezing it.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use crate::wire::machine::Setup;

pub const PATH: &str = "/sys/fs/cgroup/sandbox";
pub const CONTROLLERS: &str = "+cpu +memory +pids";
/// How long the sandbox's processes may take to stop.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);

/// Creates the cgroup, with the sandbox's CPU, memory and process limits.
pub fn create(Setup { boot, cpu_millis, .. }: &Setup) -> io::Result<()> {
    fs::create_dir(PATH)?;
    set("../cgroup.subtree_control", CONTROLLERS)?;
    set("cpu.max", format!("{} 100000", cpu_millis * 100))?;
    set("memory.max", boot.memory_bytes)?;
    set("pids.max", boot.pids)
}

/// Moves the calling process into the cgroup.
pub fn join() -> io::Result<()> {
    set("cgroup.procs", 0)
}

/// Stops every process in the cgroup. If that times out, the cgroup is thawed again.
pub fn freeze() -> io::Result<()> {
    let started = Instant::now();
    set("cgroup.freeze", 1)?;
    while !fs::read_to_string(Path::new(PATH).join("cgroup.events"))?.contains("frozen 1") {
        if started.elapsed() > FREEZE_TIMEOUT {
            return thaw().and(Err(io::ErrorKind::TimedOut.into()));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

pub fn thaw() -> io::Result<()> {
    set("cgroup.freeze", 0)
}

fn set(file: &str, value: impl ToString) -> io::Result<()> {
    fs::write(Path::new(PATH).join(file), value.to_string())
}
