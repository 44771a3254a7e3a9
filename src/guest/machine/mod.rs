//! A virtual machine's first process: the steward. It stays outside the sandbox, and keeps its powers.
//!
//! It starts the agent in namespaces and a cgroup of its own, hands it each connection from the host, and
//! does what the agent may not: sets the clock, reseeds the kernel and freezes the sandbox. None of this is
//! the wall. The machine is.

pub mod agent;
mod hardware;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::system::RebootCommand;
use rustix::thread::UnshareFlags;
use rustix::time::{ClockId, Timespec};

use super::door;
use crate::jail::network;
use crate::sys;
use crate::wire::machine::{self, Abilities, Greeting, Moment, Setup};
use crate::wire::{self, SetupError, Step, Timestamp};

const CGROUP: &str = "/sys/fs/cgroup/sandbox";
/// How long a greeting may take to arrive, and the sandbox to stop.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn main() -> io::Result<()> {
    let Err(error) = serve();
    eprintln!("fumehood-guest: {error}");
    // That ends the monitor. An exit would too, but with a panic that buries the line above.
    Ok(rustix::system::reboot(RebootCommand::Restart)?)
}

#[derive(Default)]
struct Steward {
    /// The agent's, once it runs.
    door: Option<UnixStream>,
    /// The clock is never set to before the boot: changes are told from the image's files by their time.
    booted_at: Option<Timestamp>,
}

fn serve() -> Result<std::convert::Infallible, SetupError> {
    hardware::bring_up()?;
    let listener = listen().step("listen on vsock")?;
    let (mut steward, abilities) = (Steward::default(), Abilities { has_tun: network::can_make_tun() });
    loop {
        let mut host = File::from(steward.accept(&listener).step("go on")?);
        // A host that gave up waiting has dialled again.
        let Ok(greeting) = wire::decode(&host, wire::REQUEST_LIMIT) else { continue };
        let outcome = steward.obey(&greeting).map(|()| abilities);
        let is_told = wire::encode(&outcome).is_ok_and(|frame| host.write_all(&frame).is_ok());
        if let (Greeting::Wake(_), Ok(_), true, Some(agent)) = (greeting, outcome, is_told, &steward.door) {
            let _ = door::hand_in(agent, host.as_fd());
        }
    }
}

fn listen() -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sys::bind_vsock(socket.as_fd(), machine::PORT)?;
    Ok(rustix::net::listen(&socket, 16).map(|()| socket)?)
}

impl Steward {
    /// Fails once the agent has ended.
    fn accept(&self, listener: &OwnedFd) -> io::Result<OwnedFd> {
        let mut events = vec![PollFd::new(listener, PollFlags::IN)];
        events.extend(self.door.as_ref().map(|door| PollFd::new(door, PollFlags::IN)));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, None))?;
        if events[1..].iter().any(|door| !door.revents().is_empty()) {
            return Err(io::Error::other(
                "the sandbox's first process has ended, most likely for lack of memory",
            ));
        }
        let host = rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?;
        Ok(set_socket_timeout(&host, Timeout::Recv, Some(PATIENCE)).map(|()| host)?)
    }

    fn obey(&mut self, greeting: &Greeting) -> Result<(), SetupError> {
        match greeting {
            Greeting::Boot(..) if self.door.is_some() => Ok(()),
            Greeting::Boot(moment, setup) => {
                self.catch_up(moment)?;
                make_cgroup(setup).step("make the sandbox's cgroup")?;
                start_agent(setup).map(|door| self.door = Some(door))
            }
            Greeting::Freeze => freeze().step("freeze the sandbox"),
            Greeting::Wake(moment) => {
                self.catch_up(moment)?;
                set("cgroup.freeze", 0).step("thaw the sandbox")
            }
        }
    }

    fn catch_up(&mut self, Moment { time, seed }: &Moment) -> Result<(), SetupError> {
        let booted_at = *self.booted_at.get_or_insert(*time);
        let time =
            if *time < booted_at { Timestamp { seconds: booted_at.seconds + 1, nanos: 0 } } else { *time };
        rustix::time::clock_settime(
            ClockId::Realtime,
            Timespec { tv_sec: time.seconds, tv_nsec: time.nanos },
        )
        .step("set the clock")?;
        File::open("/dev/urandom")
            .and_then(|device| sys::reseed(device.as_fd(), seed))
            .step("reseed the kernel")
    }
}

fn set(file: &str, value: impl ToString) -> io::Result<()> {
    fs::write(Path::new(CGROUP).join(file), value.to_string())
}

fn make_cgroup(Setup { boot, cpu_millis, .. }: &Setup) -> io::Result<()> {
    fs::create_dir(CGROUP)?;
    set("../cgroup.subtree_control", "+cpu +memory +pids")?;
    set("cpu.max", format!("{} 100000", cpu_millis * 100))?;
    set("memory.max", boot.memory_bytes)?;
    set("pids.max", boot.pids)
}

fn start_agent(setup: &Setup) -> Result<UnixStream, SetupError> {
    let (mut door, far_door) = UnixStream::pair().step("make a socket pair")?;
    sys::unshare(UnshareFlags::NEWPID).step("make a PID namespace")?;
    let mut command = Command::new(machine::INIT_PATH);
    command.arg0("fumehood-guest").arg(agent::MODE).env_clear().stdin(OwnedFd::from(far_door));
    command.spawn().step("start the agent")?;
    drop(command);
    let mut ask = || -> Result<Result<(), SetupError>, wire::Error> {
        door.write_all(&wire::encode(setup)?)?;
        wire::decode(&door, wire::REPLY_LIMIT)
    };
    ask().map_err(io::Error::other).step("hear from the agent")?.map(|()| door)
}

fn freeze() -> io::Result<()> {
    let started = Instant::now();
    set("cgroup.freeze", 1)?;
    while !fs::read_to_string(Path::new(CGROUP).join("cgroup.events"))?.contains("frozen 1") {
        if started.elapsed() > PATIENCE {
            return set("cgroup.freeze", 0).and(Err(io::ErrorKind::TimedOut.into()));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
