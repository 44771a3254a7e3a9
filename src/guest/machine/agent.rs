//! The agent in a virtual machine. The steward starts it as root, and as the PID 1 of a new namespace.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::mount::MountAttrFlags;
use rustix::process::{Resource, Rlimit};
use rustix::thread::UnshareFlags;

use super::hardware::{DISK, IMAGE};
use super::{CGROUP, set};
use crate::confine::{self, seccomp};
use crate::guest::{Agent, Counters, Layout, change_time, door, settle, warden};
use crate::jail::{MappedFolders, Mount, Overlay, Root, network, root};
use crate::sys;
use crate::wire::machine::Setup;
use crate::wire::{self, HOSTNAME, SetupError, Step, WORKDIR};

/// The argument that makes the guest binary such an agent. Its stdin brings a [`Setup`] and takes back a
/// `Result<(), SetupError>`. From then on it is the agent's [`door`].
pub const MODE: &str = "machine-agent";

/// On the disk, beside the overlay's folders.
const WORKSPACE: &str = "workspace";
/// The kernel's own default is too few for a bundler or a database.
const OPEN_FILES: Rlimit = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };

pub fn main() -> io::Result<()> {
    let mut steward = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let setup: Setup = wire::decode(&steward, wire::REQUEST_LIMIT).map_err(io::Error::other)?;
    let ready = set_up(&setup);
    steward.write_all(&wire::encode(&ready.as_ref().map(drop)).map_err(io::Error::other)?)?;
    let Ok((agent, _hatch)) = ready else { return Ok(()) };
    agent.run(async |agent| {
        tokio::select! {
            ended = door::attend(&agent, steward.into()) => ended,
            ended = warden::keep(&agent, &setup.boot, None) => ended,
        }
    })
}

/// With the writable mount behind a sealed workspace, which must stay open.
fn set_up(setup: &Setup) -> Result<(Agent, Option<OwnedFd>), SetupError> {
    let Setup { boot, is_workspace_sealed, .. } = setup;
    set("cgroup.procs", 0).step("join the cgroup")?;
    sys::unshare(UnshareFlags::NEWCGROUP | UnshareFlags::NEWNS).step("make namespaces")?;
    rustix::process::setsid().step("leave the console")?;
    rustix::system::sethostname(HOSTNAME.as_bytes()).step("set the host name")?;
    network::open_loopback().step("set up the loopback network")?;
    let tun = network::can_make_tun().then(network::open_tun).transpose().step("make a tun device")?;

    let plan = lay_out(setup).step("make folders on the disk")?;
    let hatch =
        is_workspace_sealed.then(|| root::detach(DISK.as_ref(), MountAttrFlags::empty())).transpose()?;
    root::build(&plan, true, root::Sources::open(&plan, MappedFolders::default())?)?;
    let start = change_time(&fs::metadata("/").step("date the root")?);
    let account = settle::furnish_for_user(boot, tun.is_some())?;
    let writable = ["/"].into_iter().chain((!is_workspace_sealed).then_some(WORKDIR)).map(PathBuf::from);
    let mut layout = Layout::new(writable.collect(), Some(start), account.home.as_ref())
        .step("read the mounts")?
        .on_own_disk();
    if let Some(disk) = &hatch {
        layout = layout.with_hatch(format!("/proc/self/fd/{}/{WORKSPACE}", disk.as_raw_fd()).into());
    }

    confine::set_limits(None, boot.disk_bytes).step("set resource limits")?;
    rustix::process::setrlimit(Resource::Nofile, OPEN_FILES).step("allow more open files")?;
    settle::become_user(&account)?;
    seccomp::install().step("install the system call filter")?;
    let env = crate::guest::inherited_with(setup.env.iter().cloned().chain(account.variables()));
    Ok((Agent::new(layout, env, Counters::of_container(), tun.map(Into::into)), hatch))
}

fn lay_out(setup: &Setup) -> io::Result<Root> {
    let on_disk = |name| Path::new(DISK).join(name);
    let folders = [WORKSPACE, "work", "root/dev", "root/proc", "root/sys", "root/workspace"];
    folders.map(on_disk).into_iter().chain(["/tmp".into()]).try_for_each(fs::create_dir_all)?;
    let (host, at) = (on_disk(WORKSPACE), WORKDIR.into());
    let shown = |host: &str, at: &str| Mount::ReadOnly { host: host.into(), at: at.into() };
    Ok(Root {
        overlay: Some(Overlay::new(vec![IMAGE.into()], on_disk("root"), on_disk("work"))),
        mounts: vec![
            if setup.is_workspace_sealed {
                Mount::ReadOnly { host, at }
            } else {
                Mount::Writable { host, at }
            },
            shown("/sys/devices/system/cpu", "/sys/devices/system/cpu"),
            shown(CGROUP, "/sys/fs/cgroup"),
        ],
        shared: None,
        workdir: None,
        has_layered_workspace: false,
        shm_bytes: setup.boot.memory_bytes / 2,
    })
}
