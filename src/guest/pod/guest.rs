//! The guest as the first process of a pod's container. It starts with no privilege, and owns the image's files.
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

use super::{GUEST_SOCKET, connect_with_retry, isolation, root};
use crate::confine::{self, capabilities, seccomp};
use crate::disk::change_time;
use crate::guest::counters::Counters;
use crate::guest::layout::{Layout, RootEntries};
use crate::guest::server::Guest;
use crate::guest::{control_socket, gvisor, limit_enforcer, user};
use crate::jail::account::{self, Account};
use crate::jail::network::LOOPBACK_NAME_SERVER;
use crate::jail::prepare;
use crate::wire::pod::{IsolationReport, NetworkIsolation, Setup, USER};
use crate::wire::{self, Boot, GUEST_PATH, SetupError, Step, WORKDIR};

pub fn main() -> io::Result<()> {
    let address = SocketAddr::from_abstract_name(GUEST_SOCKET)?;
    let gateway = connect_with_retry(|| UnixStream::connect_addr(&address))?;
    let mut first =
        File::from(control_socket::receive_connection(&gateway)?.ok_or(io::ErrorKind::BrokenPipe)?);
    let setup: Setup = wire::decode(&first, wire::REQUEST_LIMIT).map_err(io::Error::other)?;
    let ready = set_up(&setup);
    first
        .write_all(&wire::encode(&ready.as_ref().map(|(_, findings)| findings)).map_err(io::Error::other)?)?;
    let Ok((
        guest,
        IsolationReport {
            isolation:
                NetworkIsolation::Namespace | NetworkIsolation::NoInterface | NetworkIsolation::Unreachable,
            ..
        },
    )) = ready
    else {
        // Were the pod to end now, the answer could be lost on its way.
        return io::copy(&mut first, &mut io::sink()).map(drop);
    };
    let memory = if setup.boot.gvisor {
        limit_enforcer::memory_under_gvisor
    } else {
        limit_enforcer::memory_of_container
    };
    guest.run(async |guest| {
        // The kubelet sends SIGTERM to both containers, and only the gateway is to act on it. gVisor would let it kill
        // PID 1.
        let _ignored = signal(SignalKind::terminate())?;
        spawn_local(guest.clone().serve(control_socket::into_async(first.into())?));
        tokio::select! {
            ended = guest.serve_control_socket(gateway.into()) => ended,
            ended = limit_enforcer::enforce(&guest, &setup.boot, Some(memory)) => ended,
        }
    })
}

fn set_up(Setup { boot, env, is_workspace_sealed }: &Setup) -> Result<(Guest, IsolationReport), SetupError> {
    if boot.gvisor {
        gvisor::verify().step("find gVisor as the kernel")?;
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let [passwd, group] = ["passwd", "group"].map(prepare::account_file);
    let wanted = Account::find(&boot.user, boot.home.as_deref(), &passwd, &group).step("find the user")?;
    let isolation = isolation::isolate_network(&wanted)?;
    let has_namespaces = isolation == NetworkIsolation::Namespace;
    let account = if has_namespaces {
        wanted
    } else {
        Account { name: account::NAME.into(), uid: USER, gid: USER, ..wanted }
    };
    seccomp::ignore_owners().step("install the filter on owners")?;
    let mut root_entries = RootEntries::default();
    if has_namespaces {
        root_entries = root::pivot_to_owned_root().step("make the top folder")?;
        user::replace_engine_mounts().step("mend the mounts")?;
    }
    prepare::rootfs(&account, LOOPBACK_NAME_SERVER, None)?;
    if account.uid != 0 {
        prepare::packages_without_root().step("write to /etc")?;
    }
    let write_path = is_workspace_sealed.then(|| make_workspace_read_only(has_namespaces)).transpose();
    let layout = make_layout(&account, root_entries, write_path.step("make the workspace read-only")?)
        .step("read the mounts")?;
    confine(boot, has_namespaces)?;
    prepare::home(&account)?;

    let counters = if boot.gvisor { Counters::default() } else { Counters::of_container() };
    // The container's own variables are left out: they name the cluster's addresses.
    let env = env.iter().cloned().chain(account.variables()).collect();
    let kernel_age_seconds = rustix::system::sysinfo().uptime.try_into().unwrap_or(u64::MAX);
    Ok((Guest::new(layout, env, counters, None), IsolationReport { isolation, kernel_age_seconds }))
}

/// Makes the workspace read-only. Returns the path by which the guest can still write it, which is relative to the
/// guest's working folder. That folder is then covered.
fn make_workspace_read_only(has_namespaces: bool) -> io::Result<PathBuf> {
    const WRITE_PATH: (&str, &str) = ("/.fumehood/hatch", "workspace");
    if !has_namespaces {
        return Err(io::Error::other("that needs a kubernetes.runtime_class such as gVisor's or Kata's"));
    }
    fs::create_dir_all(Path::new(WRITE_PATH.0).join(WRITE_PATH.1))?;
    std::env::set_current_dir(WRITE_PATH.0)?;
    rustix::mount::mount_bind(WORKDIR, WRITE_PATH.1)?;
    rustix::mount::mount("tmpfs", WRITE_PATH.0, "tmpfs", MountFlags::RDONLY, c"")?;
    rustix::mount::mount_bind(WORKDIR, WORKDIR)?;
    rustix::mount::mount_remount(WORKDIR, MountFlags::BIND | MountFlags::RDONLY, c"")?;
    Ok(WRITE_PATH.1.into())
}

fn make_layout(
    account: &Account,
    mut root_entries: RootEntries,
    write_path: Option<PathBuf>,
) -> io::Result<Layout> {
    // The guest's own file is the last that the node unpacked.
    let (seconds, nanos) = change_time(&fs::metadata(GUEST_PATH)?);
    let layout =
        Layout::new(vec!["/".into()], Some((seconds, nanos + 1)), account.home.as_ref())?.with_one_owner();
    root_entries.bound.retain(|path| write_path.is_none() || path != Path::new(WORKDIR));
    let layout = layout.with_root_entries(root_entries);
    Ok(match write_path {
        Some(write_path) => layout.with_write_path(write_path),
        None if layout.is_mount(WORKDIR.as_ref()) => layout.with_volume(),
        None => layout,
    })
}

fn confine(boot: &Boot, has_namespaces: bool) -> Result<(), SetupError> {
    if boot.gvisor {
        gvisor::adjust_mounts(boot).step("mend the mounts")?;
        seccomp::protect_init().step("shield the agent")?;
    }
    // Without a user namespace, Linux would count the processes of every pod on the node.
    confine::set_limits(has_namespaces.then_some(boot.pids), boot.disk_bytes).step("set resource limits")?;
    if has_namespaces {
        capabilities::limit_with_low_ports().step("drop privileges")?;
    }
    seccomp::install().step("install the system call filter")
}
