//! The VM init: a virtual machine's first process. It stays outside the sandbox, and keeps its capabilities.
//!
//! It starts the guest in namespaces and a cgroup of its own, hands it each connection from the host, and does what the
//! guest may not: sets the clock, reseeds the kernel and freezes the sandbox. None of this is the security boundary.
//! The machine is.

mod cgroup;
pub mod guest;
mod hardware;
mod privileged;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::system::RebootCommand;
use rustix::thread::UnshareFlags;
use rustix::time::{ClockId, Timespec};

use super::control_socket;
use crate::jail::network;
use crate::sys;
use crate::wire::machine::{self, ClockAndSeed, InitRequest, KernelFeatures, Setup};
use crate::wire::{self, SetupError, Step, Timestamp};

/// How long a request may take to arrive.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub fn main() -> io::Result<()> {
    let Err(error) = serve();
    eprintln!("fumehood-guest: {error}");
    // A reboot ends the monitor. An exit would too, but with a kernel panic that buries the line above.
    Ok(rustix::system::reboot(RebootCommand::Restart)?)
}

#[derive(Default)]
struct VmInit {
    /// The guest's control socket, once the guest runs.
    control: Option<UnixStream>,
    /// The time of the boot. The clock is never set to before it, because changes are told from the image's files by
    /// their time.
    booted_at: Option<Timestamp>,
}

fn serve() -> Result<std::convert::Infallible, SetupError> {
    hardware::bring_up()?;
    let listener = listen().step("listen on vsock")?;
    let mut init = VmInit::default();
    let features = KernelFeatures { has_tun: network::can_make_tun() };
    loop {
        let mut host = File::from(init.accept(&listener).step("go on")?);
        // A host that gave up waiting has dialled again.
        let Ok(request) = wire::decode(&host, wire::REQUEST_LIMIT) else { continue };
        let outcome = init.handle(&request).map(|()| features);
        let is_answered = wire::encode(&outcome).is_ok_and(|frame| host.write_all(&frame).is_ok());
        if let (InitRequest::Wake(_), Ok(_), true, Some(control)) =
            (request, outcome, is_answered, &init.control)
        {
            // If this fails, the connection closes, and the host sees that.
            let _ = control_socket::send_connection(control, host.as_fd());
        }
    }
}

fn listen() -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sys::bind_vsock(socket.as_fd(), machine::PORT)?;
    Ok(rustix::net::listen(&socket, 16).map(|()| socket)?)
}

impl VmInit {
    /// Waits for the host's next connection. Fails once the guest has ended.
    fn accept(&self, listener: &OwnedFd) -> io::Result<OwnedFd> {
        let mut events = vec![PollFd::new(listener, PollFlags::IN)];
        events.extend(self.control.as_ref().map(|control| PollFd::new(control, PollFlags::IN)));
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut events, None))?;
        if events[1..].iter().any(|control| !control.revents().is_empty()) {
            return Err(io::Error::other(
                "the sandbox's first process has ended, most likely for lack of memory",
            ));
        }
        let host = rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?;
        Ok(set_socket_timeout(&host, Timeout::Recv, Some(REQUEST_TIMEOUT)).map(|()| host)?)
    }

    fn handle(&mut self, request: &InitRequest) -> Result<(), SetupError> {
        match request {
            InitRequest::Boot(..) if self.control.is_some() => Ok(()),
            InitRequest::Boot(clock, setup) => {
                self.sync_clock_and_seed(clock)?;
                cgroup::create(setup).step("make the sandbox's cgroup")?;
                start_guest(setup).map(|control| self.control = Some(control))
            }
            InitRequest::Freeze => cgroup::freeze().step("freeze the sandbox"),
            InitRequest::Wake(clock) => {
                self.sync_clock_and_seed(clock)?;
                cgroup::thaw().step("thaw the sandbox")
            }
        }
    }

    fn sync_clock_and_seed(&mut self, ClockAndSeed { time, seed }: &ClockAndSeed) -> Result<(), SetupError> {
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

fn start_guest(setup: &Setup) -> Result<UnixStream, SetupError> {
    let (mut control, far_control) = UnixStream::pair().step("make a socket pair")?;
    sys::unshare(UnshareFlags::NEWPID).step("make a PID namespace")?;
    let mut command = Command::new(machine::INIT_PATH);
    command.arg0("fumehood-guest").arg(guest::MODE).env_clear().stdin(OwnedFd::from(far_control));
    command.spawn().step("start the agent")?;
    drop(command);
    let mut ask = || -> Result<Result<(), SetupError>, wire::Error> {
        control.write_all(&wire::encode(setup)?)?;
        wire::decode(&control, wire::REPLY_LIMIT)
    };
    ask().map_err(io::Error::other).step("hear from the agent")?.map(|()| control)
}
