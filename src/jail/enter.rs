//! PID 1's first moments: from a fork of the keeper, holding every capability in its new namespaces, to
//! the agent, holding none, or in an image the few that its root needs.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Signal, Uid};
use rustix::thread::{CapabilitySet, UnshareFlags};

use super::{Plan, network, root};
use crate::confine::{self, powers, seccomp};
use crate::guest::{self, Account, furnish};
use crate::sys;
use crate::wire::{HOSTNAME, SetupError, Step};

/// Returns only if a step fails. `lent` is the shared folder, where the keeper had to open it.
pub fn become_agent(
    plan: &Plan,
    is_root: bool,
    lent: Option<OwnedFd>,
    mut keeper: &UnixStream,
) -> Result<Infallible, SetupError> {
    join_cgroups(plan).step("join the cgroups")?;
    keeper.read_exact(&mut [0]).step("wait for the keeper")?;
    network::open_loopback().step("set up the loopback network")?;
    let tun = plan.has_tun.then(network::open_tun).transpose().step("make a tun device")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    // Opened as the host's user, who can reach them; the sandbox's user may not be able to.
    let sources = root::Sources::open(&plan.root, lent)?;
    change_user(&plan.account, is_root).step("change user")?;
    root::build(&plan.root, plan.account.uid == 0, sources)?;
    let mut start = None;
    if plan.root.overlay.is_some() {
        start = plan.epoch.or(Some(guest::change_time(&fs::metadata("/").step("date the root")?)));
        furnish::image(&plan.account, plan.has_tun, plan.epoch)?;
        seccomp::ignore_owners().step("install the filter for owners")?;
    }
    furnish::home(&plan.account)?;
    // Linux counts processes for each user namespace, so that limit holds without a cgroup.
    confine::set_limits(Some(plan.pids), plan.disk_bytes).step("set resource limits")?;
    // After the change of user, which clears it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the keeper")?;
    connect_stdio(tun).step("connect the agent")?;
    // The exec takes away every capability that is not kept here.
    let kept = if plan.account.uid == 0 { powers::OF_ROOT } else { CapabilitySet::empty() };
    powers::bound(kept).step("drop privileges")?;
    seccomp::install().step("install the system call filter")?;
    let mut agent = Command::new("/proc/self/exe");
    agent.arg0("fumehood-guest").args(guest::jailed::arguments(plan.has_tun, start, plan.root.writable()));
    Err(agent.env_clear().envs(plan.env.iter().cloned()).exec()).step("start the agent")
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

/// Leaves the agent its door and its tun device, and nothing that leads to the keeper's socket or the daemon's log.
fn connect_stdio(tun: Option<File>) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(tun.as_ref().unwrap_or(&null))?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}
