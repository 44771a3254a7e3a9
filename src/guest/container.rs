//! The agent as a container's first process. It starts as root, and serves the host on stdin and stdout.
//!
//! Nothing from the image runs before the set-up here is done. When stdin closes, for whatever reason,
//! the agent exits, and the engine removes the container.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use tokio::net::unix::pipe;

use super::{Agent, Counters, Layout, change_time, gvisor, settle, warden};
use crate::confine::{self, seccomp};
use crate::wire::{self, Boot, GUEST_PATH, SetupError, Step};

pub fn main() -> io::Result<()> {
    let (input, output) = take_stdio()?;
    let boot: Boot = wire::decode(&input, wire::REPLY_LIMIT).map_err(io::Error::other)?;
    let agent = set_up(&boot);
    (&output).write_all(&wire::encode(&agent.as_ref().map(drop)).map_err(io::Error::other)?)?;
    let Ok(agent) = agent else { return Ok(()) };
    agent.run(async |agent| {
        let connection = tokio::io::join(
            pipe::Receiver::from_owned_fd_unchecked(nonblocking(input)?)?,
            pipe::Sender::from_owned_fd_unchecked(nonblocking(output)?)?,
        );
        tokio::select! {
            () = agent.clone().serve(connection) => Ok(()),
            ended = warden::keep(&agent, &boot, boot.gvisor.then_some(warden::memory_under_gvisor)) => ended,
        }
    })
}

/// Moves the wire to descriptors that no command inherits.
fn take_stdio() -> io::Result<(File, File)> {
    let (input, output) =
        (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok((input.into(), output.into()))
}

fn nonblocking(file: File) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&file, true)?;
    Ok(file.into())
}

fn set_up(boot: &Boot) -> Result<Agent, SetupError> {
    if boot.gvisor {
        gvisor::verify().step("find gVisor as the kernel")?;
        gvisor::take_mounts().step("make a mount namespace")?;
    }
    // The guest's own file is the last that the engine unpacked.
    let (seconds, nanos) = change_time(&fs::metadata(GUEST_PATH).step("date the image")?);
    let account = settle::furnish_for_user(boot, false)?;
    let layout = Layout::new(vec!["/".into()], Some((seconds, nanos + 1)), account.home.as_ref())
        .step("read the mounts")?;
    if boot.gvisor {
        settle::own_engines_files().and_then(|()| gvisor::mend_views(boot)).step("mend the mounts")?;
    }
    // Linux would count the processes of the host's user with this id. There the pids cgroup does the job.
    confine::set_limits(boot.gvisor.then_some(boot.pids), boot.disk_bytes).step("set resource limits")?;
    settle::become_user(&account)?;
    if boot.gvisor {
        seccomp::shield_init().step("shield the agent")?;
    }
    seccomp::install().step("install the system call filter")?;
    let counters = if boot.gvisor { Counters::default() } else { Counters::of_container() };
    Ok(Agent::new(layout, super::inherited_with(account.variables()), counters, None))
}
