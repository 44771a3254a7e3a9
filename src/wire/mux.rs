//! Channels over one byte stream, by yamux. Only the dialling side may open one.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncWrite, BufStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use super::{Channel, Error, Receiver, Sender};

/// Channels open at once; further ones wait. Yamux drops the whole connection at its own limit and
/// forgets closed streams a moment late, so its limit is twice this.
const OPEN_CHANNELS: usize = 256;

/// Any byte stream that a runtime can dial.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Transport for T {}

type Connection<T> = yamux::Connection<Compat<BufStream<T>>>;

fn connection<T: Transport>(transport: T, mode: yamux::Mode) -> Connection<T> {
    let streams = 2 * OPEN_CHANNELS;
    let mut config = yamux::Config::default();
    config.set_max_num_streams(streams);
    config.set_max_connection_receive_window(Some(streams * yamux::DEFAULT_CREDIT as usize + (8 << 20)));
    config.set_split_send_size(64 << 10);
    // Buffered, so that a small frame's header and body cost one system call and one wake-up.
    yamux::Connection::new(BufStream::new(transport).compat(), config, mode)
}

fn channel(stream: yamux::Stream, frame_limit: usize, slot: Option<OwnedSemaphorePermit>) -> Channel {
    let (reader, writer) = tokio::io::split(stream.compat());
    Channel { tx: Sender::new(writer), rx: Receiver::new(reader, frame_limit), _slot: slot }
}

/// Hands each channel that the peer opens to `accept`, until the connection ends.
pub async fn serve(transport: impl Transport, frame_limit: usize, mut accept: impl FnMut(Channel)) {
    let mut connection = connection(transport, yamux::Mode::Server);
    while let Some(Ok(stream)) = poll_fn(|cx| connection.poll_next_inbound(cx)).await {
        accept(channel(stream, frame_limit, None));
    }
}

/// The side that opens channels. The connection closes when the last clone is dropped.
#[derive(Clone)]
pub struct Dialer {
    wanted: mpsc::UnboundedSender<oneshot::Sender<yamux::Stream>>,
    slots: Arc<Semaphore>,
    frame_limit: usize,
}

impl Dialer {
    /// `frame_limit` caps each frame that the peer sends.
    pub fn new(transport: impl Transport, frame_limit: usize) -> Self {
        let (wanted, queue) = mpsc::unbounded_channel();
        tokio::spawn(drive(connection(transport, yamux::Mode::Client), queue));
        Self { wanted, slots: Arc::new(Semaphore::new(OPEN_CHANNELS)), frame_limit }
    }

    pub async fn open(&self) -> Result<Channel, Error> {
        let slot = self.slots.clone().acquire_owned().await.map_err(|_| Error::Closed)?;
        let (reply, stream) = oneshot::channel();
        self.wanted.send(reply).map_err(|_| Error::Closed)?;
        Ok(channel(stream.await.map_err(|_| Error::Closed)?, self.frame_limit, Some(slot)))
    }

    pub fn is_closed(&self) -> bool {
        self.wanted.is_closed()
    }
}

async fn drive<T: Transport>(
    mut connection: Connection<T>,
    mut queue: mpsc::UnboundedReceiver<oneshot::Sender<yamux::Stream>>,
) {
    let mut waiting = None;
    poll_fn(|cx| {
        loop {
            if waiting.is_none() {
                match queue.poll_recv(cx) {
                    Poll::Ready(None) => return Poll::Ready(()),
                    Poll::Ready(reply) => waiting = reply,
                    Poll::Pending => break,
                }
            }
            match connection.poll_new_outbound(cx) {
                Poll::Ready(Ok(stream)) => drop(waiting.take().map(|reply| reply.send(stream))),
                Poll::Ready(Err(_)) => return Poll::Ready(()),
                Poll::Pending => break,
            }
        }
        // This poll does the connection's I/O. It is ready when the connection ends, or when the peer
        // opens a channel, which is against the protocol and ends the connection too.
        connection.poll_next_inbound(cx).map(drop)
    })
    .await;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A peer that echoes one number on each channel, and never reads on after a zero.
    fn echo() -> Dialer {
        let (near, far) = tokio::io::duplex(4096);
        tokio::spawn(serve(far, 64, |mut channel| {
            tokio::spawn(async move {
                match channel.rx.receive::<u32>().await.unwrap() {
                    0 => std::future::pending().await,
                    number => channel.tx.send(&number).await.unwrap(),
                }
            });
        }));
        Dialer::new(near, 64)
    }

    async fn ask(dialer: Dialer, number: u32) -> u32 {
        let mut channel = dialer.open().await.unwrap();
        channel.tx.send(&number).await.unwrap();
        channel.rx.receive().await.unwrap()
    }

    #[tokio::test]
    async fn a_stalled_channel_delays_no_other() {
        let dialer = echo();
        let mut stalled = dialer.open().await.unwrap();
        stalled.tx.send(&0u32).await.unwrap();
        let flood = tokio::spawn(async move { stalled.tx.send_encoded(&vec![0; 32 << 20]).await });
        for number in 1..100 {
            assert_eq!(ask(dialer.clone(), number).await, number);
        }
        assert!(!flood.is_finished());
    }

    #[tokio::test]
    async fn more_calls_than_channels_wait_their_turn() {
        let dialer = echo();
        let calls: Vec<_> =
            (1..2000).map(|number| (number, tokio::spawn(ask(dialer.clone(), number)))).collect();
        for (number, call) in calls {
            assert_eq!(call.await.unwrap(), number);
        }
    }

    #[tokio::test]
    async fn a_peer_that_opens_a_channel_is_cut_off() {
        let (near, far) = tokio::io::duplex(4096);
        let dialer = Dialer::new(near, 64);
        let (wanted, queue) = mpsc::unbounded_channel();
        tokio::spawn(drive(connection(far, yamux::Mode::Server), queue));
        let rogue = Dialer { wanted, slots: Arc::new(Semaphore::new(1)), frame_limit: 64 };
        let mut channel = rogue.open().await.unwrap();
        channel.tx.send(&1u32).await.unwrap();
        assert!(channel.rx.receive::<u32>().await.is_err());
        assert!(dialer.is_closed());
    }
}
