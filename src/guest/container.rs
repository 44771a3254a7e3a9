//! The guest as a container's first process. It starts as root, and serves the host on stdin and stdout.
//!
//! Nothing from the image runs before the set-up here is done. When stdin closes, for whatever reason,
//! the guest exits, and the engine removes the container.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use tokio::net::unix::pipe;

use super::counters::Counters;
use super::layout::Layout;
use super::process::inherited_env_with;
use super::server::Guest;
use super::{gvisor, limit_enforcer, user};
use crate::confine::{self, seccomp};
use crate::disk::change_time;
use crate::jail::network::LOOPBACK_NAME_SERVER;
use crate::wire::{self, Boot, GUEST_PATH, SetupError, Step};

pub fn main() -> io::Result<()> {
    let (input, output) = take_stdio()?;
    let boot: Boot = wire::decode(&input, wire::REPLY_LIMIT).map_err(io::Error::other)?;
    let guest = set_up(&boot);
    (&output).write_all(&wire::encode(&guest.as_ref().map(drop)).map_err(io::Error::other)?)?;
    let Ok(guest) = guest else { return Ok(()) };
    guest.run(async |guest| {
        let connection = tokio::io::join(
            pipe::Receiver::from_owned_fd_unchecked(nonblocking(input)?)?,
            pipe::Sender::from_owned_fd_unchecked(nonblocking(output)?)?,
        );
        tokio::select! {
            () = guest.clone().serve(connection) => Ok(()),
            ended = limit_enforcer::enforce(&guest, &boot, boot.gvisor.then_some(limit_enforcer::memory_under_gvisor)) => ended,
        }
    })
}

/// Moves the wire to descriptors that no command inherits.
fn take_stdio() -> io::Result<(File, File)> {
    let input = io::stdin().as_fd().try_clone_to_owned()?;
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok((input.into(), output.into()))
}

fn nonblocking(file: File) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&file, true)?;
    Ok(file.into())
}

fn set_up(boot: &Boot) -> Result<Guest, SetupError> {
    if boot.gvisor {
        gvisor::verify().step("find gVisor as the kernel")?;
        gvisor::unshare_mounts().step("make a mount namespace")?;
    }
    // The guest's own file is the last that the engine unpacked.
    let (seconds, nanos) = change_time(&fs::metadata(GUEST_PATH).step("date the image")?);
    let account = user::prepare_rootfs(boot, LOOPBACK_NAME_SERVER)?;
    let layout = Layout::new(vec!["/".into()], Some((seconds, nanos + 1)), account.home.as_ref())
        .step("read the mounts")?;
    if boot.gvisor {
        user::replace_engine_mounts().and_then(|()| gvisor::adjust_mounts(boot)).step("mend the mounts")?;
    }
    // Linux would count the processes of the host's user with this id. There the pids cgroup does the job.
    confine::set_limits(boot.gvisor.then_some(boot.pids), boot.disk_bytes).step("set resource limits")?;
    user::become_user(&account)?;
    if boot.gvisor {
        seccomp::protect_init().step("shield the agent")?;
    }
    seccomp::install().step("install the system call filter")?;
    let counters = if boot.gvisor { Counters::default() } else { Counters::of_container() };
    Ok(Guest::new(layout, inherited_env_with(account.variables()), counters, None))
}
