//! The control socket: a Unix socket over which the daemon, the VM init or the pod gateway passes connections to the
//! guest.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

/// Sends a connection's descriptor. This never waits, so it fails if the guest has left too many connections unread.
pub fn send_connection(socket: impl AsFd, connection: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [connection];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(
        socket,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Wraps a descriptor for async I/O. A stream socket of any family is read and written alike.
pub(super) fn into_async(descriptor: OwnedFd) -> io::Result<UnixStream> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    UnixStream::from_std(descriptor.into())
}

/// Waits for the next connection. Returns `None` once the socket has closed.
pub(super) async fn next_connection(socket: &UnixStream) -> io::Result<Option<OwnedFd>> {
    socket.async_io(Interest::READABLE, || receive_connection(socket)).await
}

/// Receives one connection's descriptor. Returns `None` once the socket has closed.
pub(super) fn receive_connection(socket: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}
