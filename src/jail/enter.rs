//! PID 1's first moments: from a fork of the keeper, holding every capability in its new namespaces, to
//! the agent, holding none.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::CapabilitySet;

use super::{Plan, SetupError, Step, USER_ID, root, seccomp};
use crate::{guest, sys};

/// Returns only if a step fails.
pub fn become_agent(plan: &Plan, is_root: bool, mut keeper: &UnixStream) -> Result<Infallible, SetupError> {
    join_cgroups(plan).step("join the cgroups")?;
    keeper.read_exact(&mut [0]).step("wait for the keeper")?;
    open_loopback().step("set up the loopback network")?;
    rustix::system::sethostname(plan.hostname.as_bytes()).step("set the host name")?;
    // Opened as the host's user, who can reach them; the sandbox's user may not be able to.
    let sources = root::Sources::open(&plan.mounts)?;
    change_user(is_root).step("change user")?;
    root::build(plan, sources)?;
    set_limits(plan).step("set resource limits")?;
    // After the change of user, which clears it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("follow the keeper")?;
    connect_stdio().step("connect the agent")?;
    drop_privileges().step("drop privileges")?;
    seccomp::install().step("install the system call filter")?;
    let mut agent = Command::new("/proc/self/exe");
    agent.arg0("fumehood-guest").arg(guest::MODE).env_clear().envs(plan.env.iter().cloned());
    Err(agent.exec()).step("start the agent")
}

fn join_cgroups(plan: &Plan) -> io::Result<()> {
    // A thread that moves itself skips the global lock, and the wait for RCU, that `cgroup.procs` takes.
    plan.cgroups.v1.iter().try_for_each(|cgroup| fs::write(cgroup.join("tasks"), "0"))?;
    sys::unshare_cgroups()
}

fn open_loopback() -> io::Result<()> {
    sys::raise_loopback(UnixDatagram::unbound()?.as_fd())?;
    // This network is the sandbox's own, so its user may serve on port 80.
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
}

fn change_user(is_root: bool) -> io::Result<()> {
    if is_root {
        rustix::thread::set_thread_groups(&[])?;
    }
    let (user, group) = (Uid::from_raw(USER_ID), Gid::from_raw(USER_ID));
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

fn set_limits(plan: &Plan) -> io::Result<()> {
    // Linux counts processes for each user namespace, so that limit holds without a cgroup. With a core
    // limit of one byte, the kernel does not even pipe a dump to a handler on the host.
    for (resource, limit) in
        [(Resource::Nproc, plan.pids), (Resource::Fsize, plan.disk_bytes), (Resource::Core, 1)]
    {
        let limit = Some(limit.min(rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}

/// Leaves the agent its door, and nothing that leads to the keeper's socket or the daemon's log.
fn connect_stdio() -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// The capabilities still held go at the exec, since the user is not root. These steps see that none
/// can come back.
fn drop_privileges() -> io::Result<()> {
    for bit in 0..u64::BITS {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(rustix::io::Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}
