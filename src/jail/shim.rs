//! The shim: a single-threaded process that starts one embedded sandbox and supervises it.
//!
//! The shim stays outside the sandbox, where nothing inside can name it. It enforces the disk limit, and the memory
//! limit where no cgroup does. When its socket to the daemon closes, for whatever reason, it kills the sandbox and
//! removes every trace, but for a folder that the daemon has marked to be kept.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use rustix::process::Pid;
use rustix::thread::ThreadNameSpaceType;

use super::account::Account;
use super::cleanup::{is_kept, lock, remove_cgroups, remove_in_background};
use super::disk_limit::DiskLimit;
use super::enter;
use super::idmap::MappedFolders;
use super::memory::MemoryLimit;
use super::neighbour::Neighbour;
use super::plan::{Outcome, Plan};
use super::supervisor::{Init, take_plan};
use super::system_layer::Service;
use crate::disk::quota::Verdict;
use crate::sys;
use crate::wire::{self, SetupError, Step};

/// The argument that makes the guest binary a shim. Its stdin is the daemon's socket, which brings a
/// [`Plan`] and takes back an [`Outcome`], with the id of PID 1. Its stdout becomes the guest's stdin.
pub const MODE: &str = "keeper";

/// The byte that the shim sends the daemon just before it kills commands for passing the disk limit.
pub const DISK_FULL: u8 = b'D';
/// The byte that the shim sends the daemon just before it kills commands for passing the memory limit.
pub const OUT_OF_MEMORY: u8 = b'M';

pub fn main() -> io::Result<()> {
    let (mut daemon, plan) = take_plan::<Plan>()?;
    let lock = lock(plan.persistent_folder.as_ref().unwrap_or(&plan.folder))?;
    let started = start(&plan);
    let system = started.as_ref().map_or(Service::Unavailable, |(init, _)| Service::start(&plan, init.pid));
    let outcome = started.as_ref().map(|(init, read_only_caches)| (init.pid.as_raw_pid(), read_only_caches));
    let outcome = wire::encode(&outcome).map_err(io::Error::other)?;
    // While this is open the mounts stay, and with them the kernel's slow work of taking them down.
    let mounts =
        started.as_ref().ok().and_then(|(init, _)| File::open(format!("/proc/{}/ns/mnt", init.pid)).ok());
    // A daemon that no longer listens has cancelled the start, which is no error.
    let supervised = match (daemon.write_all(&outcome), &started) {
        (Ok(()), Ok((init, _))) => supervise(&plan, init, &daemon, system),
        _ => Ok(()),
    };
    drop(started);
    drop(daemon);
    let is_kept = is_kept(&plan.folder);
    // A folder that stays may be mounted again as soon as its lock is free.
    let mounts = mounts.filter(|_| plan.persistent_folder.is_none() && !is_kept);
    drop(lock);
    if plan.neighbour.is_none() {
        remove_cgroups(&plan.cgroups)?;
    }
    if is_kept { supervised } else { remove_in_background(&plan, mounts).and(supervised) }
}

/// Forks PID 1 into new namespaces, and waits for its exec. Returns PID 1, and the caches that are read-only.
fn start(plan: &Plan) -> Result<(Init, Vec<PathBuf>), SetupError> {
    const NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
        | libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUTS;
    let (mut socket, child_socket) = std::os::unix::net::UnixStream::pair().step("make a socket pair")?;
    let cgroup = plan.cgroups.v2.as_ref().map(File::open).transpose().step("open the cgroup")?;
    let is_root = rustix::process::geteuid().is_root();
    let mapped =
        if is_root { MappedFolders::of(&plan.root, plan.host_ids) } else { MappedFolders::default() };
    let binds =
        plan.neighbour.as_ref().map(Neighbour::detach_all).transpose().step("mount the sandbox's files")?;

    let Some(pid) = sys::fork_into(NAMESPACES, cgroup.as_ref().map(AsFd::as_fd)).step("create namespaces")?
    else {
        drop(socket);
        let Err(error) = enter::become_guest(plan, is_root, mapped, binds.unwrap_or_default(), &child_socket);
        // If the shim has gone, there is nobody to tell.
        let _ = wire::encode(&Outcome::Err(error)).map(|frame| (&child_socket).write_all(&frame));
        std::process::exit(1);
    };
    drop((child_socket, mapped, binds));
    let init = Init::watch(pid)?;
    map_ids(pid, plan, is_root).step("map the user")?;
    if !is_root {
        // In the sandbox's user namespace, the shim can measure what commands have made unreadable.
        rustix::thread::move_into_thread_name_spaces(init.handle.as_fd(), ThreadNameSpaceType::USER)
            .step("join the user namespace")?;
    }
    // If PID 1 has already failed, its own report follows.
    let _ = socket.write_all(&[0]);
    // From here on only the guest holds the control socket, so the daemon sees when the guest dies.
    rustix::stdio::dup2_stdout(io::stderr()).step("give up the control socket")?;
    let mut read_only_caches = Vec::new();
    loop {
        match wire::decode::<Outcome>(&socket, wire::REPLY_LIMIT) {
            Err(wire::Error::Closed) => return Ok((init, read_only_caches)),
            Err(error) => return Err(io::Error::other(error)).step("hear from PID 1"),
            Ok(outcome) => read_only_caches = outcome?,
        }
    }
}

fn map_ids(pid: Pid, plan: &Plan, is_root: bool) -> io::Result<()> {
    let Account { uid, gid, .. } = &plan.account;
    let (user, group) = plan.host_ids;
    let write = |file, content: &str| fs::write(format!("/proc/{pid}/{file}"), content);
    if !is_root {
        write("setgroups", "deny")?;
    }
    write("uid_map", &format!("{uid} {user} 1"))?;
    write("gid_map", &format!("{gid} {group} 1"))
}

/// Enforces the limits until the sandbox should end: the daemon has closed its socket, PID 1 has died, or the disk is
/// in danger.
fn supervise(plan: &Plan, init: &Init, daemon: &File, mut system: Service) -> io::Result<()> {
    let limits = DiskLimit::new(plan, init.pid).and_then(|disk_limit| {
        let memory = plan.memory_bytes.map(|limit| MemoryLimit::new(limit, init.pid, init.handle.as_fd()));
        Ok((disk_limit, memory.transpose()?))
    });
    let (mut disk_limit, mut memory) = match limits {
        // The start was called off, and PID 1 has already left.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => return Ok(()),
        limits => limits?,
    };
    disk_limit.add_mounts(system.writable());
    // A daemon that does not read must not hold up a kill.
    let notify_daemon =
        |event| rustix::net::send(daemon, &[event], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
    let mut disk_check = Instant::now() + disk_limit.time_to_next_check();
    loop {
        let watched = [daemon.as_fd(), init.handle.as_fd()].into_iter().chain(system.event());
        let mut events = Vec::from_iter(watched.map(|event| PollFd::from_borrowed_fd(event, PollFlags::IN)));
        let wait = disk_check.saturating_duration_since(Instant::now());
        let wait = memory.iter().map(MemoryLimit::time_to_next_check).fold(wait, Duration::min);
        let timeout = wait.try_into().map_err(io::Error::other)?;
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, Some(&timeout)))? > 0 {
            if events[..2].iter().any(|event| !event.revents().is_empty()) {
                return Ok(());
            }
            system.advance(plan, init.pid);
            disk_limit.add_mounts(system.writable());
        }
        let victims = memory.as_mut().map(MemoryLimit::check).unwrap_or_default();
        if !victims.is_empty() {
            notify_daemon(OUT_OF_MEMORY);
            for victim in victims {
                victim.kill();
            }
        }
        if Instant::now() < disk_check {
            continue;
        }
        let verdict = disk_limit.check()?;
        if verdict != Verdict::Within {
            notify_daemon(DISK_FULL);
        }
        match verdict {
            Verdict::Within => {}
            Verdict::Over => disk_limit.kill_commands(),
            Verdict::Runaway => return Ok(()),
        }
        disk_check = Instant::now() + disk_limit.time_to_next_check();
    }
}
