//! The pod gateway: the first process of the pod's second container. When it exits, so does the guest.
//!
//! The gateway exits once no host has been connected for its idle timeout, or at once if the kubelet has asked it to.
//! While a host is connected it stays, and forwards the kubelet's request, so that the host can save the sandbox's work
//! from a pod that is being evicted.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::{GUEST_SOCKET, RELAY_SOCKET};
use crate::guest::control_socket;
use crate::wire::pod::TERMINATION_NOTICE;

/// The least time that the gateway waits for the first host, so that the guest's container can start.
const FIRST_HOST_TIMEOUT: Duration = Duration::from_secs(120);

pub fn main() -> io::Result<()> {
    let seconds = std::env::args().nth(2).and_then(|seconds| seconds.parse().ok());
    let idle_timeout = Duration::from_secs(seconds.ok_or(io::ErrorKind::InvalidInput)?);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut sigterm = signal(SignalKind::terminate())?;
        let relays = UnixListener::bind(RELAY_SOCKET)?;
        let guest = tokio::select! {
            guest = accept_guest() => guest?,
            () = sleep(FIRST_HOST_TIMEOUT) => return Ok(()),
            _ = sigterm.recv() => return Ok(()),
        };
        serve(guest, relays, sigterm, idle_timeout).await
    })
}

async fn accept_guest() -> io::Result<UnixStream> {
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(GUEST_SOCKET)?)?;
    listener.set_nonblocking(true)?;
    Ok(UnixListener::from_std(listener)?.accept().await?.0)
}

/// Forwards each relay's connection to the guest. A new relay replaces the last, whose host may have vanished without
/// closing it.
async fn serve(
    mut guest: UnixStream,
    relays: UnixListener,
    mut sigterm: Signal,
    idle_timeout: Duration,
) -> io::Result<()> {
    let mut relay = None::<UnixStream>;
    let mut is_terminating = false;
    let mut deadline = Instant::now() + idle_timeout.max(FIRST_HOST_TIMEOUT);
    while relay.is_some() || !is_terminating {
        let is_alone = relay.is_none();
        tokio::select! {
            arrived = relays.accept() => relay = forward_connection(arrived?.0, &guest).await.or(relay),
            Some(_) = async { Some(relay.as_mut()?.read_u8().await) } => {
                relay = None;
                deadline = Instant::now() + idle_timeout;
            }
            _ = sigterm.recv() => is_terminating = true,
            () = sleep_until(deadline), if is_alone => break,
            _ = guest.read_u8() => break,
        }
        if let Some(relay) = relay.as_mut().filter(|_| is_terminating) {
            // If the relay has gone, the next read shows that.
            let _ = relay.write_u8(TERMINATION_NOTICE).await;
        }
    }
    Ok(())
}

async fn forward_connection(mut relay: UnixStream, guest: &UnixStream) -> Option<UnixStream> {
    control_socket::send_connection(guest, control_socket::next_connection(&relay).await.ok()??.as_fd())
        .ok()?;
    relay.write_u8(0).await.ok().map(|()| relay)
}
