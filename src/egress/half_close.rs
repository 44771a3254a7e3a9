//! Lets the proxy answer a client that has stopped sending, as `nc -N` does after its request.
//!
//! Hyper either takes a half-close for a hang-up, or never notices a real hang-up. So while a request is in flight,
//! the end of input is hidden from hyper until nothing has been written for a while.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

/// How long a connection that is closed one way may be idle the other way.
pub const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Requests {
    count: AtomicUsize,
    reader: AtomicWaker,
}

/// Counts as a request under way until it is dropped.
pub struct InFlight(Arc<Requests>);

impl Requests {
    pub fn begin(self: &Arc<Self>) -> InFlight {
        self.count.fetch_add(1, Ordering::SeqCst);
        InFlight(self.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, Ordering::SeqCst);
        self.0.reader.wake();
    }
}

/// A client's connection, whose end of input is delayed while a request is in flight.
pub struct DeferredEof<T> {
    client: T,
    requests: Arc<Requests>,
    idle: Option<Pin<Box<Sleep>>>,
}

impl<T> DeferredEof<T> {
    pub fn new(client: T, requests: Arc<Requests>) -> Self {
        Self { client, requests, idle: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for DeferredEof<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.client).poll_read(cx, buffer))?;
        if buffer.filled().len() == before {
            self.requests.reader.register(cx.waker());
            if self.requests.count.load(Ordering::SeqCst) > 0 {
                ready!(
                    self.idle
                        .get_or_insert_with(|| Box::pin(tokio::time::sleep(HALF_CLOSE_TIMEOUT)))
                        .as_mut()
                        .poll(cx)
                );
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for DeferredEof<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Some(idle) = &mut self.idle {
            idle.as_mut().reset(tokio::time::Instant::now() + HALF_CLOSE_TIMEOUT);
        }
        Pin::new(&mut self.client).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.client).poll_shutdown(cx)
    }
}
