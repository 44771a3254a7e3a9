//! PID 1's first moments: from a fork of the keeper, holding every capability in its new namespaces, to
//! the agent, holding none, or in an image the few that its root needs.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::written::Written;
use super::{MappedFolders, Mount, Outcome, Plan, Root, network, root};
use crate::confine::{self, powers, seccomp};
use crate::guest::jailed::{self, Setup};
use crate::guest::{self, Account, furnish};
use crate::sys;
use crate::wire::{self, HOSTNAME, SetupError, Step};

/// Returns only if a step fails.
pub fn become_agent(
    plan: &Plan,
    is_root: bool,
    mapped: MappedFolders,
    mut keeper: &UnixStream,
) -> Result<Infallible, SetupError> {
    join_cgroups(plan).step("join the cgroups")?;
    keeper.read_exact(&mut [0]).step("wait for the keeper")?;
    network::open_loopback().step("set up the loopback network")?;
    let tun = plan.has_tun.then(network::open_tun).transpose().step("make a tun device")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    // Opened as the host's user, who can reach them; the sandbox's user may not be able to.
    let sources = root::Sources::open(&plan.root, mapped)?;
    let written = Written::open(plan)?;
    change_user(&plan.account, is_root).step("change user")?;
    let read_only_caches = root::build(&plan.root, plan.account.uid == 0, sources)?;
    let report = wire::encode(&Outcome::Ok(read_only_caches.clone())).map_err(io::Error::other);
    report.and_then(|frame| keeper.write_all(&frame)).step("report to the keeper")?;
    let mut start = plan.epoch.unwrap_or_else(guest::coarse_now);
    if plan.root.overlay.is_some() {
        start = plan.epoch.unwrap_or(guest::change_time(&fs::metadata("/").step("date the root")?));
        furnish::image(&plan.account, plan.has_tun, plan.epoch)?;
        seccomp::ignore_owners().step("install the filter for owners")?;
    }
    furnish::home(&plan.account)?;
    // Linux counts processes for each user namespace, so that limit holds without a cgroup.
    confine::set_limits(Some(plan.pids), plan.disk_bytes).step("set resource limits")?;
    plan.cores.as_deref().map_or(Ok(()), confine::pin_to_cores).step("pin the sandbox to its cores")?;
    // After the change of user, which clears it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the keeper")?;
    // The exec takes away every capability that is not kept here.
    let kept = if plan.account.uid == 0 { powers::OF_ROOT } else { CapabilitySet::empty() };
    powers::bound(kept).step("drop privileges")?;
    seccomp::install().step("install the system call filter")?;
    sys::landlock::refuse_outside_sockets().step("close the host's socket files")?;
    let rename_listener = hold_renames(&plan.root).step("supervise renames")?;
    let setup = Setup {
        has_tun: plan.has_tun,
        rename_listener: rename_listener.as_ref().map(AsRawFd::as_raw_fd),
        workdir: plan.root.workdir.clone(),
        start,
        has_image: plan.root.overlay.is_some(),
        has_layered_workspace: plan.root.has_layered_workspace,
        writable: plan.root.writable().filter(|at| !read_only_caches.contains(at)).collect(),
        written: written.pass_on().step("pass on the writable folders")?,
        caches: plan.root.caches().collect(),
    };
    connect_stdio(tun, &setup).step("connect the agent")?;
    let mut agent = Command::new("/proc/self/exe");
    agent.arg0("fumehood-guest").arg(jailed::MODE);
    Err(agent.env_clear().envs(plan.env.iter().cloned()).exec()).step("start the agent")
}

/// Returns a listener that stays open across the exec, if the root has a use for one.
///
/// A process can have only one, and a container around Fumehood may have taken it. A layered workspace then fails.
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

fn change_user(account: &Account, is_root: bool) -> io::Result<()> {
    if is_root {
        rustix::thread::set_thread_groups(&[])?;
    }
    let (user, group) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

/// Leaves the agent its door, its tun device and its set-up, and nothing that leads to the keeper's socket or the daemon's log.
fn connect_stdio(tun: Option<File>, setup: &Setup) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(tun.as_ref().unwrap_or(&null))?;
    let mut setup_file = File::from(rustix::fs::memfd_create("setup", rustix::fs::MemfdFlags::CLOEXEC)?);
    setup_file.write_all(&wire::encode(setup).map_err(io::Error::other)?)?;
    setup_file.rewind()?;
    Ok(rustix::stdio::dup2_stderr(&setup_file)?)
}
