//! The walls of the embedded runtime, built by a single-threaded process of their own: the keeper.
//!
//! The keeper stays outside the sandbox, where nothing inside can name it. It watches the disk, and when
//! its socket to the daemon closes, for whatever reason, it kills the sandbox and removes every trace.
//! It never falls back: a wall that cannot be built fails the start.

mod enter;
pub mod monitor;
pub mod network;
pub mod root;
mod shared;
mod watchdog;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::ThreadNameSpaceType;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::shared::Shared;
use self::watchdog::Watchdog;
use crate::disk::quota::Verdict;
use crate::guest::Account;
use crate::wire::{SetupError, Step};
use crate::{disk, sys, wire};

/// The argument that makes the guest binary a keeper. Its stdin is the daemon's socket, which brings a
/// [`Plan`] and takes back a `Result<(), SetupError>`. Later it may bring the size of files that were
/// moved in, as eight bytes. Its stdout becomes the agent's stdin.
pub const MODE: &str = "keeper";

/// The byte that the keeper sends the daemon just before it kills commands for passing the disk limit.
pub const DISK_FULL: u8 = b'D';

/// All that makes one sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Is removed with the sandbox, and holds all that it writes, unless `kept` does.
    pub folder: PathBuf,
    /// The keeper locks this, and leaves it.
    pub kept: Option<PathBuf>,
    /// When its files began to differ from the image, if that was before now.
    pub epoch: Option<(i64, i64)>,
    /// The sandbox's only user, and the host's user and group behind it.
    pub account: Account,
    pub host_ids: (u32, u32),
    pub cgroups: Cgroups,
    pub root: Root,
    pub env: Vec<(String, String)>,
    /// Whether the host lets this user make a tun device, by which the sandbox needs no reserved port.
    pub has_tun: bool,
    pub pids: u64,
    pub disk_bytes: u64,
    /// What is in `folder` already.
    pub used_bytes: u64,
}

/// What a sandbox's file system is made of.
#[derive(Debug, Serialize, Deserialize)]
pub struct Root {
    /// Without one, the root is empty and read-only.
    pub overlay: Option<Overlay>,
    pub mounts: Vec<Mount>,
    pub shared: Option<Shared>,
    pub shm_bytes: u64,
}

/// For an image as the root, `upper` must already hold a folder for /dev, /proc, /sys and each writable
/// mount: those hide any link of the image's, which would lead out to the host while the root is built.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    /// Lowest first.
    pub layers: Vec<PathBuf>,
    pub upper: PathBuf,
    pub work: PathBuf,
    /// It may be mounted again, even after a crash. That costs the host a sync of its disk when it ends.
    pub is_durable: bool,
}

/// Ready-made cgroups to join, and to remove afterwards.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Cgroups {
    pub v1: Vec<PathBuf>,
    pub v2: Option<PathBuf>,
}

/// One addition to the root, made in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Mount {
    ReadOnly {
        host: PathBuf,
        at: PathBuf,
    },
    Writable {
        host: PathBuf,
        at: PathBuf,
    },
    /// Writable, over files that other sandboxes have too.
    Layered {
        overlay: Overlay,
        at: PathBuf,
    },
    /// Covers something that an earlier mount shows.
    Hide {
        at: PathBuf,
    },
    Link {
        at: PathBuf,
        target: PathBuf,
    },
    File {
        at: PathBuf,
        content: String,
    },
}

impl Root {
    /// Where each writable file system is.
    fn writable(&self) -> impl Iterator<Item = PathBuf> {
        let mounted = self.mounts.iter().filter_map(|mount| match mount {
            Mount::Writable { at, .. } | Mount::Layered { at, .. } => Some(at.clone()),
            _ => None,
        });
        self.overlay.iter().map(|_| "/".into()).chain(mounted)
    }
}

/// Waits until no sandbox runs in a kept folder, and sees that none starts there.
pub fn lock(kept: &Path) -> io::Result<File> {
    File::open(kept).and_then(|folder| folder.lock().map(|()| folder))
}

pub fn main() -> io::Result<()> {
    let (mut daemon, plan) = take_plan::<Plan>()?;
    let _lock = plan.kept.as_deref().map(lock).transpose()?;
    let started = start(&plan);
    let outcome = wire::encode(&started.as_ref().map(drop)).map_err(io::Error::other)?;
    // A daemon that no longer listens has only changed its mind.
    let kept = match (daemon.write_all(&outcome), &started) {
        (Ok(()), Ok(init)) => keep(&plan, init, &daemon),
        _ => Ok(()),
    };
    drop(started);
    clean_up(&plan.cgroups, &plan.folder).and(kept)
}

/// The daemon's socket, and what it brought.
fn take_plan<T: DeserializeOwned>() -> io::Result<(File, T)> {
    sys::close_inherited_on_exec()?;
    let daemon = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    match wire::decode(&daemon, wire::REQUEST_LIMIT) {
        // The start was called off. On a failure the daemon removes what it had prepared.
        Err(wire::Error::Closed) => std::process::exit(1),
        plan => Ok((daemon, plan.map_err(io::Error::other)?)),
    }
}

/// The sandbox's PID 1. Dropping it ends every process in the sandbox, and waits until they are gone.
struct Init {
    pid: Pid,
    handle: OwnedFd,
}

impl Init {
    fn watch(pid: Pid) -> Result<Self, SetupError> {
        Ok(Self { pid, handle: rustix::process::pidfd_open(pid, PidfdFlags::empty()).step("watch PID 1")? })
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

fn start(plan: &Plan) -> Result<Init, SetupError> {
    const NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS;
    let (mut link, child_link) = std::os::unix::net::UnixStream::pair().step("make a socket pair")?;
    let cgroup = plan.cgroups.v2.as_ref().map(File::open).transpose().step("open the cgroup")?;
    let is_root = rustix::process::geteuid().is_root();
    let lent =
        plan.root.shared.as_ref().filter(|_| is_root).map(|shared| shared.lend(plan.host_ids)).transpose();
    let lent =
        lent.step("give the sandbox's user the folder, which needs a file system with idmapped mounts")?;

    let Some(pid) = sys::fork_into(NAMESPACES, cgroup.as_ref().map(AsFd::as_fd)).step("create namespaces")?
    else {
        drop(link);
        let Err(error) = enter::become_agent(plan, is_root, lent, &child_link);
        let _ = wire::encode(&error).map(|frame| (&child_link).write_all(&frame));
        std::process::exit(1);
    };
    drop(child_link);
    let init = Init::watch(pid)?;
    map_ids(pid, plan, is_root).step("map the user")?;
    if !is_root {
        // In the sandbox's user namespace, the keeper can measure what commands have made unreadable.
        rustix::thread::move_into_thread_name_spaces(init.handle.as_fd(), ThreadNameSpaceType::USER)
            .step("join the user namespace")?;
    }
    // If PID 1 has already failed, its own report follows.
    let _ = link.write_all(&[0]);
    // From here on only the agent holds the daemon's door, so the daemon sees when it dies.
    rustix::stdio::dup2_stdout(io::stderr()).step("close the door")?;
    match wire::decode(&link, wire::REPLY_LIMIT) {
        Err(wire::Error::Closed) => Ok(init),
        Err(error) => Err(io::Error::other(error)).step("hear from PID 1"),
        Ok(failure) => Err(failure),
    }
}

fn map_ids(pid: Pid, plan: &Plan, is_root: bool) -> io::Result<()> {
    let (Account { uid, gid, .. }, (user, group)) = (&plan.account, plan.host_ids);
    let write = |file, content: &str| fs::write(format!("/proc/{pid}/{file}"), content);
    if !is_root {
        write("setgroups", "deny")?;
    }
    write("uid_map", &format!("{uid} {user} 1"))?;
    write("gid_map", &format!("{gid} {group} 1"))
}

/// Returns when the sandbox should end: the daemon has let go, PID 1 has died, or the disk is in danger.
fn keep(plan: &Plan, init: &Init, mut daemon: &File) -> io::Result<()> {
    let mut watchdog = match Watchdog::new(plan, init.pid) {
        // The start was called off, and PID 1 has already left.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        watchdog => watchdog?,
    };
    loop {
        let mut events = [PollFd::new(daemon, PollFlags::IN), PollFd::new(&init.handle, PollFlags::IN)];
        let timeout = watchdog.pause().try_into().map_err(io::Error::other)?;
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, Some(&timeout)))? > 0 {
            let mut moved_in = [0; 8];
            if !events[1].revents().is_empty() || daemon.read_exact(&mut moved_in).is_err() {
                return Ok(());
            }
            watchdog.add(u64::from_le_bytes(moved_in));
        }
        let verdict = watchdog.check()?;
        if verdict != Verdict::Within {
            daemon.write_all(&[DISK_FULL])?;
        }
        match verdict {
            Verdict::Within => {}
            Verdict::Over => watchdog.kill_commands(),
            Verdict::Runaway => return Ok(()),
        }
    }
}

/// Removes what a sandbox leaves once its processes are gone. The daemon calls this too, for a keeper
/// that was killed.
pub fn clean_up(cgroups: &Cgroups, folder: &Path) -> io::Result<()> {
    const ATTEMPTS: usize = 200;
    let remove_cgroup = |cgroup: &PathBuf| {
        for _ in 0..ATTEMPTS {
            match fs::remove_dir(cgroup) {
                // A dying process stays in its cgroup for a moment.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                result => return result,
            }
        }
        Err(io::ErrorKind::ResourceBusy.into())
    };
    // The folder names the cgroups, so it stays for the next sweep if any of them does.
    cgroups.v1.iter().chain(&cgroups.v2).try_for_each(remove_cgroup)?;
    disk::remove(folder)
}
