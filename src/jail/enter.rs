//! The steps by which an embedded sandbox's PID 1 becomes the guest. It begins as a fork of the shim, with every
//! capability in its new namespaces. It ends with none, or in an image with the few that its root needs.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::account::Account;
use super::guest_setup::{GUEST_MODE, GuestSetup};
use super::idmap::MappedFolders;
use super::plan::{Mount, Outcome, Plan, Root};
use super::root::{self, CommandUser};
use super::written::WrittenFolders;
use super::{network, prepare};
use crate::confine::{self, capabilities, seccomp};
use crate::wire::{self, HOSTNAME, SetupError, Step};
use crate::{disk, sys};

/// Builds the sandbox around this process, and executes the guest. Returns only if a step fails.
pub fn become_guest(
    plan: &Plan,
    is_root: bool,
    mapped: MappedFolders,
    binds: Vec<OwnedFd>,
    mut shim: &UnixStream,
) -> Result<Infallible, SetupError> {
    join_cgroups(plan).step("join the cgroups")?;
    shim.read_exact(&mut [0]).step("wait for the shim")?;
    network::set_up_loopback().step("set up the loopback network")?;
    let tun = plan.has_tun.then(network::open_tun).transpose().step("make a tun device")?;
    let hostname = plan.neighbour.as_ref().map_or(HOSTNAME, |neighbour| &neighbour.hostname);
    rustix::system::sethostname(hostname.as_bytes()).step("set the host name")?;
    // The sources are opened as the host's user, who can reach them. The sandbox's user may not be able to.
    let sources = root::Sources::open(&plan.root, mapped)?;
    let written = WrittenFolders::open(plan)?;
    change_user(&plan.account, is_root).step("change user")?;
    let user = if plan.account.uid == 0 { CommandUser::MaybeRoot } else { CommandUser::Unprivileged };
    let read_only_caches = root::build(&plan.root, user, sources)?;
    let report = wire::encode(&Outcome::Ok(read_only_caches.clone())).map_err(io::Error::other);
    report.and_then(|frame| shim.write_all(&frame)).step("report to the shim")?;
    let mut start = plan.epoch.unwrap_or_else(disk::coarse_now);
    if plan.root.overlay.is_some() {
        start = plan.epoch.unwrap_or(disk::change_time(&fs::metadata("/").step("date the root")?));
        prepare::rootfs(&plan.account, network::name_server(plan.has_tun), plan.epoch)?;
        seccomp::ignore_owners().step("install the filter for owners")?;
    }
    prepare::home(&plan.account)?;
    let borrowed = plan.neighbour.as_ref().map_or(Ok(Vec::new()), |neighbour| neighbour.attach_all(binds))?;
    // Linux counts processes for each user namespace, so that limit holds without a cgroup.
    confine::set_limits(Some(plan.pids), plan.disk_bytes).step("set resource limits")?;
    plan.cores.as_deref().map_or(Ok(()), confine::pin_to_cores).step("pin the sandbox to its cores")?;
    // This must follow the change of user, which clears the signal.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the shim")?;
    // The exec takes away every capability that is not kept here.
    let kept = if plan.account.uid == 0 { capabilities::ROOT_SET } else { CapabilitySet::empty() };
    capabilities::limit_bounding_set(kept).step("drop privileges")?;
    seccomp::install().step("install the system call filter")?;
    sys::landlock::refuse_outside_sockets().step("close the host's socket files")?;
    let rename_listener = hold_renames(&plan.root).step("supervise renames")?;
    let setup = GuestSetup {
        has_tun: plan.has_tun,
        rename_listener: rename_listener.as_ref().map(AsRawFd::as_raw_fd),
        workdir: plan.root.workdir.clone(),
        start,
        has_image: plan.root.overlay.is_some(),
        has_layered_workspace: plan.root.has_layered_workspace,
        writable: plan
            .root
            .writable()
            .filter(|at| !read_only_caches.contains(at) && !borrowed.iter().any(|top| at.starts_with(top)))
            .collect(),
        written: written.keep_across_exec().step("pass on the writable folders")?,
        caches: plan.root.caches().collect(),
    };
    connect_stdio(tun, &setup).step("connect the agent")?;
    let mut guest = Command::new("/proc/self/exe");
    guest.arg0("fumehood-guest").arg(GUEST_MODE);
    Err(guest.env_clear().envs(plan.env.iter().cloned()).exec()).step("start the agent")
}

/// Returns a listener that stays open across the exec, if the root has a use for one.
///
/// A process can have only one listener, and a container around Fumehood may have taken it. A layered workspace then
/// fails.
fn hold_renames(root: &Root) -> io::Result<Option<OwnedFd>> {
    let is_overlay = |mount: &Mount| matches!(mount, Mount::Layered { .. } | Mount::Cache { .. });
    if root.overlay.is_none() && root.workdir.is_none() && !root.mounts.iter().any(is_overlay) {
        return Ok(None);
    }
    let listener = match seccomp::hold_renames() {
        Err(_) if !root.has_layered_workspace => return Ok(None),
        listener => listener?,
    };
    rustix::io::fcntl_setfd(&listener, rustix::io::FdFlags::empty())?;
    Ok(Some(listener))
}

fn join_cgroups(plan: &Plan) -> io::Result<()> {
    // A thread that moves itself skips the global lock, and the wait for RCU, that `cgroup.procs` takes.
    plan.cgroups.v1.iter().try_for_each(|cgroup| fs::write(cgroup.join("tasks"), "0"))?;
    sys::unshare(UnshareFlags::NEWCGROUP)
}

pub(super) fn change_user(account: &Account, is_root: bool) -> io::Result<()> {
    if is_root {
        rustix::thread::set_thread_groups(&[])?;
    }
    let user = Uid::from_raw(account.uid);
    let group = Gid::from_raw(account.gid);
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

/// Gives the guest its control socket as stdin, its tun device as stdout and its set-up as stderr. Nothing is left that
/// leads to the shim's socket or the daemon's log.
fn connect_stdio(tun: Option<File>, setup: &GuestSetup) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(tun.as_ref().unwrap_or(&null))?;
    let mut setup_file = File::from(rustix::fs::memfd_create("setup", rustix::fs::MemfdFlags::CLOEXEC)?);
    setup_file.write_all(&wire::encode(setup).map_err(io::Error::other)?)?;
    setup_file.rewind()?;
    Ok(rustix::stdio::dup2_stderr(&setup_file)?)
}
