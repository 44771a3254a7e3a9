//! The walls of the embedded runtime, built by a single-threaded process of their own: the keeper.
//!
//! The keeper stays outside the sandbox, where nothing inside can name it. It watches the disk, and
//! memory where no cgroup does. When its socket to the daemon closes, for whatever reason, it kills the
//! sandbox and removes every trace. It never falls back: a wall that cannot be built fails the start.

mod enter;
mod idmap;
mod memory;
pub mod monitor;
mod mount_point;
pub mod network;
mod overlay;
pub mod root;
mod shared;
mod watchdog;
mod written;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::ThreadNameSpaceType;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::idmap::MappedFolders;
use self::memory::{MemoryLimit, Victim};
pub use self::shared::Shared;
use self::watchdog::Watchdog;
use crate::disk::quota::Verdict;
use crate::guest::Account;
use crate::wire::{SetupError, Step};
use crate::{disk, sys, wire};

/// The argument that makes the guest binary a keeper. Its stdin is the daemon's socket, which brings a
/// [`Plan`] and takes back an [`Outcome`]. Its stdout becomes the agent's stdin.
pub const MODE: &str = "keeper";

/// The byte that the keeper sends the daemon just before it kills commands for passing the disk limit.
pub const DISK_FULL: u8 = b'D';
/// The same, for the memory limit.
pub const OUT_OF_MEMORY: u8 = b'M';

/// The caches that could only be mounted read-only, or the step at which the start failed.
pub type Outcome = Result<Vec<PathBuf>, SetupError>;

/// All that makes one sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Is removed with the sandbox, and holds all that it writes, unless `kept` does.
    pub folder: PathBuf,
    /// Where that folder is moved to be removed, so that nobody waits for the removal.
    pub trash: PathBuf,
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
    /// The memory limit, if no cgroup keeps it.
    pub memory_bytes: Option<u64>,
    /// The only cores that it may run on, if no cgroup limits its CPU time.
    pub cores: Option<Vec<usize>>,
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
    /// Where the workspace is mounted a second time.
    pub workdir: Option<PathBuf>,
    /// The workspace is an overlay over a copy that other sandboxes have too.
    pub has_layered_workspace: bool,
    pub shm_bytes: u64,
}

/// For an image as the root, `upper` must already hold a folder for /dev, /proc, /sys and each writable
/// mount: those hide any link of the image's, which would lead out to the host while the root is built.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Overlay {
    /// Lowest first.
    pub layers: Vec<PathBuf>,
    pub upper: PathBuf,
    /// The upper layer is this folder beneath `upper`, and is made if need be. A sandbox may have written on the way.
    pub within_upper: PathBuf,
    pub work: PathBuf,
    /// It may be mounted again, even after a crash. That costs the host a sync of its disk when it ends.
    pub is_durable: bool,
}

impl Overlay {
    /// An overlay that is mounted once.
    pub fn new(layers: Vec<PathBuf>, upper: PathBuf, work: PathBuf) -> Self {
        Self { layers, upper, within_upper: PathBuf::new(), work, is_durable: false }
    }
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
    /// The same over a folder of the user's, which is the lowest layer. If that cannot be, it is shown read-only.
    Cache {
        overlay: Overlay,
        at: PathBuf,
    },
    /// Covers something that an earlier mount shows.
    Hide {
        at: PathBuf,
    },
    /// Takes the place of an earlier link, and of nothing else.
    Link {
        at: PathBuf,
        target: PathBuf,
    },
    /// Is written only if the path is free.
    File {
        at: PathBuf,
        content: String,
    },
}

impl Mount {
    pub fn at(&self) -> &Path {
        match self {
            Self::ReadOnly { at, .. }
            | Self::Writable { at, .. }
            | Self::Layered { at, .. }
            | Self::Cache { at, .. }
            | Self::Hide { at }
            | Self::Link { at, .. }
            | Self::File { at, .. } => at,
        }
    }
}

impl Root {
    fn caches(&self) -> impl Iterator<Item = PathBuf> {
        self.mounts.iter().filter(|mount| matches!(mount, Mount::Cache { .. })).map(|mount| mount.at().into())
    }

    /// Where each writable file system is.
    fn writable(&self) -> impl Iterator<Item = PathBuf> {
        let mounted = self.mounts.iter().filter_map(|mount| match mount {
            Mount::Writable { at, .. } | Mount::Layered { at, .. } | Mount::Cache { at, .. } => {
                Some(at.clone())
            }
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
    let lock = plan.kept.as_deref().map(lock).transpose()?;
    let started = start(&plan);
    let outcome = started.as_ref().map(|(_, read_only_caches)| read_only_caches);
    let outcome = wire::encode(&outcome).map_err(io::Error::other)?;
    // While this is open the mounts stay, and with them the kernel's slow work of taking them down.
    let mounts =
        started.as_ref().ok().and_then(|(init, _)| File::open(format!("/proc/{}/ns/mnt", init.pid)).ok());
    // A daemon that no longer listens has only changed its mind.
    let kept = match (daemon.write_all(&outcome), &started) {
        (Ok(()), Ok((init, _))) => keep(&plan, init, &daemon),
        _ => Ok(()),
    };
    drop(started);
    drop(daemon);
    // A kept folder may be mounted again as soon as its lock is free.
    let mounts = mounts.filter(|_| plan.kept.is_none());
    drop(lock);
    remove_cgroups(&plan.cgroups)?;
    remove_in_background(&plan, mounts).and(kept)
}

/// Moves the sandbox's folder to the trash, and leaves the rest to a child, so that the keeper can report the end.
fn remove_in_background(plan: &Plan, mounts: Option<File>) -> io::Result<()> {
    if fs::rename(&plan.folder, &plan.trash).is_err() {
        drop(mounts);
        return disk::remove(&plan.folder);
    }
    let (mut keeper_exit, keeper_alive) = io::pipe()?;
    match sys::fork_into(0, None) {
        Ok(Some(_)) => {
            std::mem::forget((mounts, keeper_alive));
            return Ok(());
        }
        // Whoever lets go of the mounts last waits for the kernel.
        Ok(None) => {
            drop(keeper_alive);
            keeper_exit.read_to_end(&mut Vec::new())?;
        }
        Err(_) => {}
    }
    drop(mounts);
    disk::remove(&plan.trash)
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

/// Returns PID 1, and the caches that are read-only.
fn start(plan: &Plan) -> Result<(Init, Vec<PathBuf>), SetupError> {
    const NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS;
    let (mut link, child_link) = std::os::unix::net::UnixStream::pair().step("make a socket pair")?;
    let cgroup = plan.cgroups.v2.as_ref().map(File::open).transpose().step("open the cgroup")?;
    let is_root = rustix::process::geteuid().is_root();
    let mapped =
        if is_root { MappedFolders::of(&plan.root, plan.host_ids) } else { MappedFolders::default() };

    let Some(pid) = sys::fork_into(NAMESPACES, cgroup.as_ref().map(AsFd::as_fd)).step("create namespaces")?
    else {
        drop(link);
        let Err(error) = enter::become_agent(plan, is_root, mapped, &child_link);
        let _ = wire::encode(&Outcome::Err(error)).map(|frame| (&child_link).write_all(&frame));
        std::process::exit(1);
    };
    drop((child_link, mapped));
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
    let mut read_only_caches = Vec::new();
    loop {
        match wire::decode::<Outcome>(&link, wire::REPLY_LIMIT) {
            Err(wire::Error::Closed) => return Ok((init, read_only_caches)),
            Err(error) => return Err(io::Error::other(error)).step("hear from PID 1"),
            Ok(outcome) => read_only_caches = outcome?,
        }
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
fn keep(plan: &Plan, init: &Init, daemon: &File) -> io::Result<()> {
    let watchers = Watchdog::new(plan, init.pid).and_then(|watchdog| {
        let memory = plan.memory_bytes.map(|limit| MemoryLimit::new(limit, init.pid, init.handle.as_fd()));
        Ok((watchdog, memory.transpose()?))
    });
    let (mut watchdog, mut memory) = match watchers {
        // The start was called off, and PID 1 has already left.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => return Ok(()),
        watchers => watchers?,
    };
    // A daemon that does not read must not hold up a kill.
    let tell = |news| rustix::net::send(daemon, &[news], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
    let mut disk_check = Instant::now() + watchdog.pause();
    loop {
        let mut events = [PollFd::new(daemon, PollFlags::IN), PollFd::new(&init.handle, PollFlags::IN)];
        let pause = disk_check.saturating_duration_since(Instant::now());
        let pause = memory.iter().map(MemoryLimit::pause).fold(pause, Duration::min);
        let timeout = pause.try_into().map_err(io::Error::other)?;
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, Some(&timeout)))? > 0 {
            return Ok(());
        }
        let victims = memory.as_mut().map(MemoryLimit::check).unwrap_or_default();
        if !victims.is_empty() {
            tell(OUT_OF_MEMORY);
            victims.into_iter().for_each(Victim::end);
        }
        if Instant::now() < disk_check {
            continue;
        }
        let verdict = watchdog.check()?;
        if verdict != Verdict::Within {
            tell(DISK_FULL);
        }
        match verdict {
            Verdict::Within => {}
            Verdict::Over => watchdog.kill_commands(),
            Verdict::Runaway => return Ok(()),
        }
        disk_check = Instant::now() + watchdog.pause();
    }
}

/// Removes what a sandbox leaves once its processes are gone. The daemon calls this too, for a keeper
/// that was killed.
pub fn clean_up(cgroups: &Cgroups, folder: &Path) -> io::Result<()> {
    // The folder names the cgroups, so it stays for the next sweep if any of them does.
    remove_cgroups(cgroups)?;
    disk::remove(folder)
}

fn remove_cgroups(cgroups: &Cgroups) -> io::Result<()> {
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
    cgroups.v1.iter().chain(&cgroups.v2).try_for_each(remove_cgroup)
}
