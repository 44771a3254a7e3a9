//! The agent of the embedded runtime, whose keeper has built the walls already.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::task::spawn_local;

use super::{Agent, Counters, Layout};

/// The argument that makes the guest binary such an agent.
pub const MODE: &str = "agent";

/// The arguments that tell an agent whether its stdout is a tun device, and its [`Layout`].
pub fn arguments(
    has_tun: bool,
    start: Option<(i64, i64)>,
    writable: impl Iterator<Item = PathBuf>,
) -> Vec<PathBuf> {
    let start = start.map_or("-".into(), |(seconds, nanos)| format!("{seconds}+{nanos}"));
    [MODE.into(), has_tun.to_string().into(), start.into()].into_iter().chain(writable).collect()
}

/// Serves each connection that is passed in over stdin, a Unix socket, until that socket closes.
pub fn main() -> io::Result<()> {
    let mut arguments = std::env::args().skip(2);
    let tun = arguments
        .next()
        .filter(|has_tun| has_tun == "true")
        .map(|_| io::stdout().as_fd().try_clone_to_owned());
    let start = arguments.next().and_then(|start| {
        let (seconds, nanos) = start.split_once('+')?;
        Some((seconds.parse().ok()?, nanos.parse().ok()?))
    });
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    let layout = Layout::new(arguments.map(PathBuf::from).collect(), start, &home)?;
    Agent::new(layout, Vec::new(), Counters::default(), tun.transpose()?).run(async |agent| {
        let door = socket(io::stdin().as_fd().try_clone_to_owned()?)?;
        while let Some(connection) = door.async_io(Interest::READABLE, || next_connection(&door)).await? {
            spawn_local(agent.clone().serve(socket(connection)?));
        }
        Ok(())
    })
}

fn socket(descriptor: OwnedFd) -> io::Result<UnixStream> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    UnixStream::from_std(descriptor.into())
}

fn next_connection(door: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(door, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}
