//! Typed frames on a byte stream: a little-endian `u32` length, then that many bytes of postcard.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::OwnedSemaphorePermit;

use super::Error;

const HEADER: usize = size_of::<u32>();

/// Encodes a message as one frame, header included.
pub fn encode<T: Serialize>(message: &T) -> Result<Vec<u8>, Error> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER])?;
    let size = frame.len() - HEADER;
    let header = u32::try_from(size).map_err(|_| Error::Oversized { size, limit: u32::MAX as usize })?;
    frame[..HEADER].copy_from_slice(&header.to_le_bytes());
    Ok(frame)
}

/// Reads one frame from a blocking stream, and not a byte beyond it.
pub fn decode<T: DeserializeOwned>(mut stream: impl std::io::Read, limit: usize) -> Result<T, Error> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; body_size(header, limit)?];
    stream.read_exact(&mut body)?;
    Ok(postcard::from_bytes(&body)?)
}

/// Sends one frame on a stream that is not a channel.
pub async fn send<T: Serialize>(stream: &mut (impl AsyncWrite + Unpin), message: &T) -> Result<(), Error> {
    Ok(stream.write_all(&encode(message)?).await?)
}

/// Reads one frame, and not a byte beyond it.
pub async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> Result<T, Error> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header).await?;
    let mut body = vec![0; body_size(header, limit)?];
    stream.read_exact(&mut body).await?;
    Ok(postcard::from_bytes(&body)?)
}

fn body_size(header: [u8; HEADER], limit: usize) -> Result<usize, Error> {
    let size = u32::from_le_bytes(header) as usize;
    if size > limit { Err(Error::Oversized { size, limit }) } else { Ok(size) }
}

/// The sending half of a channel.
pub struct Sender(Box<dyn AsyncWrite + Send + Sync + Unpin>);

impl Sender {
    pub(super) fn new(stream: impl AsyncWrite + Send + Sync + Unpin + 'static) -> Self {
        Self(Box::new(stream))
    }

    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<(), Error> {
        self.send_encoded(&encode(message)?).await
    }

    /// Sends frames made by [`encode`]. Many small ones go quicker as one batch.
    pub async fn send_encoded(&mut self, frames: &[u8]) -> Result<(), Error> {
        self.0.write_all(frames).await?;
        Ok(self.0.flush().await?)
    }
}

/// Gathers small frames, which go quicker together.
pub struct Batch<'a> {
    sender: &'a mut Sender,
    frames: Vec<u8>,
}

impl<'a> Batch<'a> {
    pub fn new(sender: &'a mut Sender) -> Self {
        Self { sender, frames: Vec::new() }
    }

    pub async fn push<T: Serialize>(&mut self, message: &T) -> Result<(), Error> {
        self.frames.extend(encode(message)?);
        if self.frames.len() >= super::CHUNK / 4 { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        self.sender.send_encoded(&std::mem::take(&mut self.frames)).await
    }
}

/// The receiving half of a channel.
pub struct Receiver {
    stream: Box<dyn AsyncRead + Send + Sync + Unpin>,
    limit: usize,
}

impl Receiver {
    pub(super) fn new(stream: impl AsyncRead + Send + Sync + Unpin + 'static, limit: usize) -> Self {
        Self { stream: Box::new(stream), limit }
    }

    /// Reads the next frame. This is not cancel-safe: after a dropped call, drop the channel too.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        receive(&mut self.stream, self.limit).await
    }

    /// Adds a read buffer, for a channel of many small frames that will not go on as plain bytes.
    pub fn buffered(self) -> Self {
        Self::new(tokio::io::BufReader::with_capacity(64 << 10, self.stream), self.limit)
    }

    /// Resolves when the peer hangs up, or sends a byte when none is expected.
    pub async fn hung_up(&mut self) {
        // A byte, an error and the end of the stream all mean the same here.
        let _ = self.stream.read(&mut [0]).await;
    }
}

/// The stream of one request. Dropping it tells the peer to stop. After its frames it may go on as plain bytes.
pub struct Channel {
    pub tx: Sender,
    pub rx: Receiver,
    /// The permits that count this channel among those that may be open at once.
    pub(super) slots: Vec<OwnedSemaphorePermit>,
}

impl Channel {
    /// Keeps a permit until the channel is dropped.
    pub fn hold(&mut self, slot: OwnedSemaphorePermit) {
        self.slots.push(slot);
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.rx.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Channel {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tx.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tx.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tx.0).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::{Piece, Reply, Request};

    #[test]
    fn a_lying_header_is_refused_before_anything_is_allocated() {
        let error = decode::<Reply>(&u32::MAX.to_le_bytes()[..], 1024).unwrap_err();
        assert!(matches!(error, Error::Oversized { limit: 1024, .. }), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_come_back_as_they_went(messages: Vec<(String, Vec<u8>)>) {
            let stream: Vec<u8> = messages.iter().flat_map(|message| encode(message).unwrap()).collect();
            let mut rest = &stream[..];
            for message in &messages {
                prop_assert_eq!(&decode::<(String, Vec<u8>)>(&mut rest, 4096).unwrap(), message);
            }
            prop_assert!(matches!(decode::<u8>(rest, 4096), Err(Error::Closed)));
        }

        #[test]
        fn a_damaged_reply_is_malformed_or_no_larger_than_its_frame(frame in crate::fuzz::reply()) {
            match decode::<Reply>(&frame[..], 4096) {
                Ok(reply) => prop_assert!(encode(&reply).unwrap().len() <= frame.len()),
                Err(error) => prop_assert!(matches!(error, Error::Malformed(_))),
            }
        }

        #[test]
        fn garbage_is_a_message_or_malformed(tag in 0u8..16, body: Vec<u8>) {
            let frame = [&u32::try_from(body.len() + 1).unwrap().to_le_bytes()[..], &[tag], &body].concat();
            prop_assert!(matches!(decode::<Reply>(&frame[..], 4096), Ok(_) | Err(Error::Malformed(_))));
            prop_assert!(matches!(decode::<Request>(&frame[..], 4096), Ok(_) | Err(Error::Malformed(_))));
            prop_assert!(matches!(decode::<Piece>(&frame[..], 4096), Ok(_) | Err(Error::Malformed(_))));
        }
    }
}
