//! A Unix socket over which the agent is handed its connections, by whoever stands outside the sandbox.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::task::spawn_local;

use super::Agent;

/// Never waits: an agent that takes no connections gets only so many.
pub fn hand_in(door: impl AsFd, connection: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut space), [connection]);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(
        door,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Serves each connection that is handed in, until the door closes.
pub(super) async fn attend(agent: &Rc<Agent>, door: OwnedFd) -> io::Result<()> {
    let door = socket(door)?;
    while let Some(connection) = next(&door).await? {
        spawn_local(agent.clone().serve(socket(connection)?));
    }
    Ok(())
}

/// A stream socket of any family is read and written alike.
pub(super) fn socket(descriptor: OwnedFd) -> io::Result<UnixStream> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    UnixStream::from_std(descriptor.into())
}

pub(super) async fn next(door: &UnixStream) -> io::Result<Option<OwnedFd>> {
    door.async_io(Interest::READABLE, || take(door)).await
}

/// `None` once the door has closed.
pub(super) fn take(door: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(door, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}
