//! The first process of the door's container. When it exits, so does the agent.
//!
//! It does once no host has been connected for its patience, or at once if the kubelet has asked it to. While a host
//! is connected it stays, and passes that on, so that the host can save the sandbox's work from a pod that is being evicted.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use super::{AGENTS_SOCKET, RELAYS_SOCKET};
use crate::guest::door;
use crate::wire::pod::NOTICE;

/// The least that the first host gets, for the agent's container to start in.
const FIRST_PATIENCE: Duration = Duration::from_secs(120);

pub fn main() -> io::Result<()> {
    let seconds = std::env::args().nth(2).and_then(|seconds| seconds.parse().ok());
    let patience = Duration::from_secs(seconds.ok_or(io::ErrorKind::InvalidInput)?);
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut told, relays) = (signal(SignalKind::terminate())?, UnixListener::bind(RELAYS_SOCKET)?);
        let agent = tokio::select! {
            agent = await_agent() => agent?,
            () = sleep(FIRST_PATIENCE) => return Ok(()),
            _ = told.recv() => return Ok(()),
        };
        attend(agent, relays, told, patience).await
    })
}

async fn await_agent() -> io::Result<UnixStream> {
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(AGENTS_SOCKET)?)?;
    listener.set_nonblocking(true)?;
    Ok(UnixListener::from_std(listener)?.accept().await?.0)
}

/// A new relay replaces the last, whose host may have vanished without a word.
async fn attend(
    mut agent: UnixStream,
    relays: UnixListener,
    mut told: Signal,
    patience: Duration,
) -> io::Result<()> {
    let (mut relay, mut is_told) = (None::<UnixStream>, false);
    let mut give_up = Instant::now() + patience.max(FIRST_PATIENCE);
    while relay.is_some() || !is_told {
        let is_alone = relay.is_none();
        tokio::select! {
            arrived = relays.accept() => relay = admit(arrived?.0, &agent).await.or(relay),
            Some(_) = async { Some(relay.as_mut()?.read_u8().await) } => {
                (relay, give_up) = (None, Instant::now() + patience);
            }
            _ = told.recv() => is_told = true,
            () = sleep_until(give_up), if is_alone => break,
            _ = agent.read_u8() => break,
        }
        if let Some(relay) = relay.as_mut().filter(|_| is_told) {
            let _ = relay.write_u8(NOTICE).await;
        }
    }
    Ok(())
}

async fn admit(mut relay: UnixStream, agent: &UnixStream) -> Option<UnixStream> {
    door::hand_in(agent, door::next(&relay).await.ok()??.as_fd()).ok()?;
    relay.write_u8(0).await.ok().map(|()| relay)
}
