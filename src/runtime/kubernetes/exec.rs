//! The wire, as an exec of the relay in a pod's door.
//!
//! This speaks to the WebSocket itself. The kube crate's own loop reads nothing while a write is held up, so two
//! sides that both send could stall each other, and it never notices a peer that has vanished.

use std::time::Duration;

use futures_util::{Sink, SinkExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, Request};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::{Error as Fault, Message};
use tokio_util::sync::CancellationToken;

use super::api::Api;
use super::manifest::DOOR;
use super::status::quoted;
use crate::api::{Error, Result};
use crate::util;
use crate::wire::GUEST_PATH;
use crate::wire::pod::{NOTICE, OPEN, RELAY_MODE};

/// The first byte of each message.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const BUFFER: usize = 128 << 10;
/// That also keeps a load balancer from taking the connection for idle.
const PING: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(65);
const OPENING: Duration = Duration::from_secs(20);

/// The connection ends with `stop`, if not before. The door's [`NOTICE`] sets `told`.
pub async fn dial(
    api: &Api,
    pod: &str,
    told: CancellationToken,
    stop: CancellationToken,
) -> Result<DuplexStream> {
    let streams = AttachParams::default().container(DOOR).stdin(true).stderr(true);
    let request = Request::new(api.of::<Pod>().resource_url()).exec(pod, [GUEST_PATH, RELAY_MODE], &streams);
    let socket = api.call("exec in a pod", api.client().connect(request.map_err(Error::internal)?)).await?;
    let (sink, stream) = socket.into_stream().split();
    let (mut near, far) = tokio::io::duplex(BUFFER);
    let (outgoing, incoming) = tokio::io::split(far);
    let carrying = util::spawn(async move {
        tokio::select! {
            () = stop.cancelled() => None,
            _ = send(outgoing, sink) => None,
            last_words = receive(stream, incoming, told) => last_words,
        }
    });
    let cause = match timeout(OPENING, near.read_u8()).await {
        Ok(Ok(OPEN)) => return Ok(near),
        Ok(Err(_)) => carrying.await.ok().flatten(),
        _ => None,
    };
    let cause = cause.unwrap_or("its door does not answer".into());
    Err(Error::unavailable(format!("cannot exec in the pod {pod}: {cause}. Try again")))
}

async fn send(mut from: impl AsyncRead + Unpin, mut sink: impl Sink<Message> + Unpin) -> Option<()> {
    let mut pings = tokio::time::interval_at(tokio::time::Instant::now() + PING, PING);
    loop {
        let mut bytes = Vec::with_capacity(BUFFER / 2);
        bytes.push(STDIN);
        let message = tokio::select! {
            read = from.read_buf(&mut bytes) => read.ok().filter(|&size| size > 0).map(|_| Message::binary(bytes))?,
            _ = pings.tick() => Message::Ping(Default::default()),
        };
        sink.send(message).await.ok()?;
    }
}

/// Returns what the kubelet said of the end.
async fn receive(
    mut stream: impl Stream<Item = std::result::Result<Message, Fault>> + Unpin,
    mut to: impl AsyncWrite + Unpin,
    told: CancellationToken,
) -> Option<String> {
    loop {
        let Message::Binary(message) = timeout(SILENCE, stream.next()).await.ok()??.ok()? else { continue };
        match &*message {
            [STDOUT, bytes @ ..] => to.write_all(bytes).await.ok()?,
            [STDERR, NOTICE, ..] => told.cancel(),
            [STATUS, status @ ..] if !status.is_empty() => {
                let status: kube::core::Status = serde_json::from_slice(status).ok()?;
                return Some(quoted(&status.message)).filter(|words| !words.is_empty());
            }
            _ => {}
        }
    }
}
