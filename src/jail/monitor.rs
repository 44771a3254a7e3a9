//! The shim of a virtual machine monitor (VMM). The shim ends the monitor when its socket to the daemon closes, and the
//! kernel ends the monitor if the shim is killed.

use std::convert::Infallible;
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags};
use rustix::mount::{MountAttrFlags, MountFlags, MountPropagationFlags};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::mount;
use super::supervisor::{Init, take_plan};
use crate::wire::{SetupError, Step};
use crate::{disk, sys, wire};

/// The argument that makes the guest binary such a shim. Its stdin is the daemon's socket, which brings
/// a [`Plan`] and takes back a `Result<(), SetupError>`. Its stdout and stderr become the monitor's.
pub const MODE: &str = "monitor";

#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// This folder is removed when the monitor has ended.
    pub folder: PathBuf,
    /// The monitor's working folder, within `folder`.
    pub home: PathBuf,
    /// Files for the monitor to read, by the names that they have in `home`.
    #[serde(rename = "shown")]
    pub files: Vec<(String, PathBuf)>,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// Whether the program is the jailer, which makes `home` the root and changes user.
    pub is_jailer: bool,
}

pub fn main() -> io::Result<()> {
    let (mut daemon, plan) = take_plan::<Plan>()?;
    let started = start(&plan);
    let outcome = wire::encode(&started.as_ref().map(drop)).map_err(io::Error::other)?;
    if let (Ok(()), Ok(monitor)) = (daemon.write_all(&outcome), &started) {
        let mut events = [PollFd::new(&daemon, PollFlags::IN), PollFd::new(&monitor.handle, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, None))?;
    }
    drop(started);
    disk::remove(&plan.folder)
}

fn start(plan: &Plan) -> Result<Init, SetupError> {
    const NAMESPACES: libc::c_int =
        libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;
    let Some(pid) = sys::fork_into(if plan.is_jailer { NAMESPACES } else { 0 }, None).step("fork")? else {
        let Err(error) = become_monitor(plan);
        eprintln!("{error}");
        std::process::exit(1);
    };
    Init::watch(pid)
}

/// Runs the monitor in the forked child. Returns only if a step fails.
fn become_monitor(plan: &Plan) -> Result<Infallible, SetupError> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the shim")?;
    std::env::set_current_dir(&plan.home).step("enter the machine's folder")?;
    let mut command = Command::new(&plan.program);
    command.args(&plan.arguments).stdin(Stdio::null());
    let run = format!("run {}", plan.program.display());
    if !plan.is_jailer {
        let link = |(name, file): &(String, PathBuf)| std::os::unix::fs::symlink(file, name);
        plan.files.iter().try_for_each(link).step("link the machine's files")?;
        return Err(command.exec()).step(run);
    }
    prepare_jail(plan)?;
    // A change of user clears the signal set above. So this process stays, as the PID 1 that the monitor dies with.
    let status = command.status().step(run)?;
    Err(io::Error::other(status.to_string())).step("keep the monitor running")
}

fn prepare_jail(plan: &Plan) -> Result<(), SetupError> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .step("make mounts private")?;
    for (name, file) in &plan.files {
        let tree = mount::detach(file, MountAttrFlags::MOUNT_ATTR_RDONLY)?;
        mount::attach(tree, name.as_ref()).step(format_args!("show {}", file.display()))?;
    }
    // The jailer makes devices there, and the state folder's file system may forbid those.
    fs::create_dir("dev").step("make /dev")?;
    rustix::mount::mount("tmpfs", "dev", "tmpfs", MountFlags::NOSUID, c"size=64k").step("mount /dev")
}
