//! The disk limit, kept from outside the sandbox.
//!
//! An ordinary user can set no quota on a folder. Measuring one is slow, but asking for the file
//! system's free space is not, so the folder is measured only when so much has been used since the last
//! time that the sandbox could be over its limit.

use std::collections::HashSet;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD};
use rustix::process::{Pid, Signal};

use crate::disk::{self, Usage};

const INTERVAL: Duration = Duration::from_millis(200);
/// Room to work in while over the limit, so that the command that tidies up is not killed too.
const SLACK: u64 = 1 << 20;
/// How far past its limit a sandbox may be when it is caught a second time, before it is ended.
const RUNAWAY: u64 = 4 << 30;
/// Sweeps of the process table before a kill gives up on commands that fork faster than they die.
const MAX_SWEEPS: usize = 200;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Within,
    Over,
    Runaway,
}

pub struct Watchdog {
    folder: OwnedFd,
    /// The sandbox's own /proc.
    processes: OwnedFd,
    limit: u64,
    /// The limit, or a little more than is in use while that is over the limit.
    allowed: u64,
    /// No less than is in use: the last measurement, and all that anyone has used on this disk since.
    estimate: u64,
    free: (u64, u64),
    last_walk: Duration,
}

impl Watchdog {
    pub fn new(folder: &Path, init: Pid, limit: u64) -> io::Result<Self> {
        let folder = disk::open_folder(CWD, folder)?;
        let processes = disk::open_folder(CWD, format!("/proc/{init}/root/proc"))?;
        let free = free_space(&folder)?;
        Ok(Self { folder, processes, limit, allowed: limit, estimate: 0, free, last_walk: Duration::ZERO })
    }

    /// The time until the next check. Walks take at most half of a CPU.
    pub fn pause(&self) -> Duration {
        INTERVAL.max(self.last_walk)
    }

    pub fn check(&mut self) -> io::Result<Verdict> {
        let (bytes, inodes) = free_space(&self.folder)?;
        self.estimate +=
            self.free.0.saturating_sub(bytes) + self.free.1.saturating_sub(inodes) * disk::ENTRY_COST;
        (self.free, self.last_walk) = ((bytes, inodes), Duration::ZERO);
        if self.estimate <= self.allowed {
            return Ok(Verdict::Within);
        }
        let was_allowed = self.allowed;
        let used = self.measure();
        Ok(if used <= was_allowed {
            self.allowed = self.allowed.min(was_allowed);
            Verdict::Within
        } else if was_allowed > self.limit && used > self.limit + RUNAWAY {
            Verdict::Runaway
        } else {
            Verdict::Over
        })
    }

    /// Kills every process but the agent.
    pub fn kill_commands(&mut self) {
        let mut killed = HashSet::new();
        for _ in 0..MAX_SWEEPS {
            let before = killed.len();
            for (name, process) in self.commands() {
                if killed.insert(name) {
                    // A process's folder in /proc serves as its pidfd.
                    let _ = rustix::process::pidfd_send_signal(process, Signal::KILL);
                }
            }
            if killed.len() == before {
                break;
            }
        }
        // Whatever they wrote in their last moments is no new offence.
        std::thread::sleep(INTERVAL / 4);
        self.measure();
    }

    fn measure(&mut self) -> u64 {
        let started = Instant::now();
        let mut usage = Usage::default();
        usage.add_folder(self.folder.as_fd());
        self.add_deleted_files(&mut usage);
        self.last_walk = started.elapsed();
        // What is nested too deep to measure may be all that the estimate has room for.
        if !usage.too_deep {
            self.estimate = usage.bytes;
        }
        self.allowed = if self.estimate > self.limit { self.estimate + SLACK } else { self.limit };
        self.estimate
    }

    /// Files that have no name any more, but that a command holds open.
    fn add_deleted_files(&self, usage: &mut Usage) {
        let device = rustix::fs::fstat(&self.folder).map(|stat| stat.st_dev);
        for descriptors in self.commands().filter_map(|(_, process)| disk::open_folder(process, "fd").ok()) {
            disk::names(&descriptors)
                .filter_map(|name| rustix::fs::statat(&descriptors, name, AtFlags::empty()).ok())
                .filter(|stat| stat.st_nlink == 0 && Ok(stat.st_dev) == device)
                .for_each(|stat| usage.add_file(&stat));
        }
    }

    fn commands(&self) -> impl Iterator<Item = (CString, OwnedFd)> {
        disk::names(&self.processes)
            .filter(|name| name.as_bytes() != b"1" && name.as_bytes().iter().all(u8::is_ascii_digit))
            .filter_map(|name| disk::open_folder(&self.processes, &name).ok().map(|process| (name, process)))
    }
}

/// Free bytes and free inodes.
fn free_space(folder: &OwnedFd) -> io::Result<(u64, u64)> {
    let status = rustix::fs::fstatvfs(folder)?;
    Ok((status.f_bfree * status.f_frsize, status.f_ffree))
}
