//! The agent as the first process of a pod's container. It starts with no privilege, and owns the image's files.
//!
//! Nothing from the image runs before the set-up here is done, and the host has accepted what it found.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;

use super::{AGENTS_SOCKET, knock, top, wall};
use crate::confine::{self, powers, seccomp};
use crate::guest::layout::Grafts;
use crate::guest::{
    Account, Agent, Counters, Layout, account, change_time, door, furnish, gvisor, settle, warden,
};
use crate::wire::pod::{Findings, Setup, USER, Wall};
use crate::wire::{self, Boot, GUEST_PATH, SetupError, Step, WORKDIR};

pub fn main() -> io::Result<()> {
    let address = SocketAddr::from_abstract_name(AGENTS_SOCKET)?;
    let doorman = knock(|| UnixStream::connect_addr(&address))?;
    let mut first = File::from(door::take(&doorman)?.ok_or(io::ErrorKind::BrokenPipe)?);
    let setup: Setup = wire::decode(&first, wire::REQUEST_LIMIT).map_err(io::Error::other)?;
    let ready = set_up(&setup);
    first
        .write_all(&wire::encode(&ready.as_ref().map(|(_, findings)| findings)).map_err(io::Error::other)?)?;
    let Ok((agent, Findings { wall: Wall::Namespace | Wall::NoInterface | Wall::Silence, .. })) = ready
    else {
        // Were the pod to end now, the answer could be lost on its way.
        return io::copy(&mut first, &mut io::sink()).map(drop);
    };
    let memory = if setup.boot.gvisor { warden::memory_under_gvisor } else { warden::memory_of_container };
    agent.run(async |agent| {
        // The kubelet tells both containers, and the door alone is to heed it. gVisor would let this kill PID 1.
        let _ignored = signal(SignalKind::terminate())?;
        spawn_local(agent.clone().serve(door::socket(first.into())?));
        tokio::select! {
            ended = door::attend(&agent, doorman.into()) => ended,
            ended = warden::keep(&agent, &setup.boot, Some(memory)) => ended,
        }
    })
}

fn set_up(Setup { boot, env, is_workspace_sealed }: &Setup) -> Result<(Agent, Findings), SetupError> {
    if boot.gvisor {
        gvisor::verify().step("find gVisor as the kernel")?;
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let [passwd, group] = ["passwd", "group"].map(furnish::account_file);
    let wanted = Account::find(&boot.user, boot.home.as_deref(), &passwd, &group).step("find the user")?;
    let wall = wall::raise(&wanted)?;
    let has_namespaces = wall == Wall::Namespace;
    let account = match has_namespaces {
        true => wanted,
        false => Account { name: account::NAME.into(), uid: USER, gid: USER, ..wanted },
    };
    seccomp::ignore_owners().step("install the filter on owners")?;
    let mut grafts = Grafts::default();
    if has_namespaces {
        grafts = top::take().step("make the top folder")?;
        settle::own_engines_files().step("mend the mounts")?;
    }
    furnish::image(&account, false, None)?;
    if account.uid != 0 {
        furnish::packages_without_root().step("write to /etc")?;
    }
    let hatch = is_workspace_sealed.then(|| seal_workspace(has_namespaces)).transpose();
    let layout =
        lay_out(&account, grafts, hatch.step("make the workspace read-only")?).step("read the mounts")?;
    confine(boot, has_namespaces)?;
    furnish::home(&account)?;

    let counters = if boot.gvisor { Counters::default() } else { Counters::of_container() };
    // The container's own variables are left out: they name the cluster's addresses.
    let env = env.iter().cloned().chain(account.variables()).collect();
    let kernel_age_seconds = rustix::system::sysinfo().uptime.try_into().unwrap_or(u64::MAX);
    Ok((Agent::new(layout, env, counters, None), Findings { wall, kernel_age_seconds }))
}

/// Returns the way by which the agent can still write it: its own working folder, which is then covered.
fn seal_workspace(has_namespaces: bool) -> io::Result<PathBuf> {
    const HATCH: (&str, &str) = ("/.fumehood/hatch", "workspace");
    if !has_namespaces {
        return Err(io::Error::other("that needs a kubernetes.runtime_class such as gVisor's or Kata's"));
    }
    fs::create_dir_all(Path::new(HATCH.0).join(HATCH.1))?;
    std::env::set_current_dir(HATCH.0)?;
    rustix::mount::mount_bind(WORKDIR, HATCH.1)?;
    rustix::mount::mount("tmpfs", HATCH.0, "tmpfs", MountFlags::RDONLY, c"")?;
    rustix::mount::mount_bind(WORKDIR, WORKDIR)?;
    rustix::mount::mount_remount(WORKDIR, MountFlags::BIND | MountFlags::RDONLY, c"")?;
    Ok(HATCH.1.into())
}

fn lay_out(account: &Account, mut grafts: Grafts, hatch: Option<PathBuf>) -> io::Result<Layout> {
    // The guest's own file is the last that the node unpacked.
    let (seconds, nanos) = change_time(&fs::metadata(GUEST_PATH)?);
    let layout =
        Layout::new(vec!["/".into()], Some((seconds, nanos + 1)), account.home.as_ref())?.with_one_owner();
    grafts.bound.retain(|path| hatch.is_none() || path != Path::new(WORKDIR));
    let layout = layout.with_grafts(grafts);
    Ok(match hatch {
        Some(hatch) => layout.with_hatch(hatch),
        None if layout.is_mount(WORKDIR.as_ref()) => layout.with_volume(),
        None => layout,
    })
}

fn confine(boot: &Boot, has_namespaces: bool) -> Result<(), SetupError> {
    if boot.gvisor {
        gvisor::mend_views(boot).step("mend the mounts")?;
        seccomp::shield_init().step("shield the agent")?;
    }
    // Without a user namespace, Linux would count the processes of every pod on the node.
    confine::set_limits(has_namespaces.then_some(boot.pids), boot.disk_bytes).step("set resource limits")?;
    if has_namespaces {
        powers::settle_with_low_ports().step("drop privileges")?;
    }
    seccomp::install().step("install the system call filter")
}
