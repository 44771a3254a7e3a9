//! The disk limit, enforced from outside the sandbox.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::CWD;
use rustix::process::{Pid, Signal};

use super::plan::Plan;
use crate::disk::quota::{self, Quota, Verdict};
use crate::disk::{self, Usage};

/// How many sweeps of the process table a kill makes before it gives up on commands that fork faster than they die.
const MAX_SWEEPS: usize = 200;

pub struct DiskLimit {
    quota: Quota,
    sandbox: Sandbox,
    guest: Pid,
}

struct Sandbox {
    folder: OwnedFd,
    /// The sandbox's own /proc.
    processes: OwnedFd,
    /// The devices of the folder, and of the overlays through which the sandbox sees it.
    devices: Vec<u64>,
}

impl DiskLimit {
    pub fn new(plan: &Plan, init: Pid) -> io::Result<Self> {
        let folder = disk::open_folder(CWD, plan.persistent_folder.as_ref().unwrap_or(&plan.folder))?;
        let processes = disk::open_folder(CWD, format!("/proc/{init}/root/proc"))?;
        let devices =
            devices_of(init, plan.root.writable()).chain([rustix::fs::fstat(&folder)?.st_dev]).collect();
        let mut quota =
            Quota::new(folder.try_clone()?, plan.disk_bytes, plan.used_bytes.unwrap_or_default())?;
        let sandbox = Sandbox { folder, processes, devices };
        if plan.used_bytes.is_none() {
            quota.accept(|| sandbox.usage());
        }
        Ok(Self { quota, sandbox, guest: init })
    }

    /// Counts the deleted files on these mounts of the sandbox too.
    pub fn add_mounts(&mut self, mounts: impl Iterator<Item = PathBuf>) {
        self.sandbox.devices.extend(devices_of(self.guest, mounts));
    }

    pub fn time_to_next_check(&self) -> Duration {
        self.quota.check_interval()
    }

    pub fn check(&mut self) -> io::Result<Verdict> {
        self.quota.check(|| self.sandbox.usage())
    }

    /// Kills every process but the guest.
    pub fn kill_commands(&mut self) {
        // The guest is stopped first, or it could report a death and start the next command, which a later sweep would
        // kill. Each signal here fails only if its process has ended.
        let _ = rustix::process::kill_process(self.guest, Signal::STOP);
        let mut killed = HashSet::new();
        for _ in 0..MAX_SWEEPS {
            let before = killed.len();
            for (name, process) in disk::commands(&self.sandbox.processes) {
                if killed.insert(name) {
                    // A process's folder in /proc serves as its pidfd.
                    let _ = rustix::process::pidfd_send_signal(process, Signal::KILL);
                }
            }
            if killed.len() == before {
                break;
            }
        }
        let _ = rustix::process::kill_process(self.guest, Signal::CONT);
        std::thread::sleep(quota::KILL_GRACE_PERIOD);
        self.quota.accept(|| self.sandbox.usage());
    }
}

fn devices_of(guest: Pid, mounts: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = u64> {
    let seen = mounts.flat_map(move |at| rustix::fs::stat(format!("/proc/{guest}/root{}", at.display())));
    seen.map(|stat| stat.st_dev)
}

impl Sandbox {
    fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        usage.add_folder(self.folder.as_fd());
        usage.add_deleted_files(&self.processes, &self.devices);
        usage
    }
}
