//! Carries the wire over an exec of the relay in a pod's gateway container.
//!
//! This module speaks to the WebSocket itself. The kube crate's own loop reads nothing while a write is held up, so two
//! sides that both send could stall each other, and it never notices a peer that has vanished.

use std::time::Duration;

use futures_util::{Sink, SinkExt, Stream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, Request};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::{Error as ClientError, Message};
use tokio_util::sync::CancellationToken;

use super::api::Api;
use super::manifest::GATEWAY_CONTAINER;
use super::status::quoted;
use crate::api::{Error, Result};
use crate::util;
use crate::wire::GUEST_PATH;
use crate::wire::pod::{RELAY_MODE, RELAY_READY, TERMINATION_NOTICE};

/// The channel numbers. Each message begins with one of them.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const BUFFER: usize = 128 << 10;
/// Pings also keep a load balancer from taking the connection for idle.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const READ_TIMEOUT: Duration = Duration::from_secs(65);
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

/// Opens a connection to the pod's guest, which ends when `stop` is cancelled, if not before. The gateway's [`TERMINATION_NOTICE`]
/// cancels `stop_notice`.
pub async fn dial(
    api: &Api,
    pod: &str,
    stop_notice: CancellationToken,
    stop: CancellationToken,
) -> Result<DuplexStream> {
    let streams = AttachParams::default().container(GATEWAY_CONTAINER).stdin(true).stderr(true);
    let request = Request::new(api.of::<Pod>().resource_url()).exec(pod, [GUEST_PATH, RELAY_MODE], &streams);
    let socket = api.call("exec in a pod", api.client().connect(request.map_err(Error::internal)?)).await?;
    let (sink, stream) = socket.into_stream().split();
    let (mut near, far) = tokio::io::duplex(BUFFER);
    let (outgoing, incoming) = tokio::io::split(far);
    let carrying = util::spawn(async move {
        tokio::select! {
            () = stop.cancelled() => None,
            _ = send(outgoing, sink) => None,
            exit_message = receive(stream, incoming, stop_notice) => exit_message,
        }
    });
    let cause = match timeout(OPEN_TIMEOUT, near.read_u8()).await {
        Ok(Ok(RELAY_READY)) => return Ok(near),
        Ok(Err(_)) => carrying.await.ok().flatten(),
        _ => None,
    };
    let cause = cause.unwrap_or("its guest does not answer".into());
    Err(Error::unavailable(format!("cannot exec in the pod {pod}: {cause}. Try again")))
}

async fn send(mut from: impl AsyncRead + Unpin, mut sink: impl Sink<Message> + Unpin) -> Option<()> {
    let mut pings = tokio::time::interval_at(tokio::time::Instant::now() + PING_INTERVAL, PING_INTERVAL);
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

/// Copies the relay's output to `to`, and returns what the kubelet said about the end of the exec.
async fn receive(
    mut stream: impl Stream<Item = std::result::Result<Message, ClientError>> + Unpin,
    mut to: impl AsyncWrite + Unpin,
    stop_notice: CancellationToken,
) -> Option<String> {
    loop {
        let Message::Binary(message) = timeout(READ_TIMEOUT, stream.next()).await.ok()??.ok()? else {
            continue;
        };
        match &*message {
            [STDOUT, bytes @ ..] => to.write_all(bytes).await.ok()?,
            [STDERR, TERMINATION_NOTICE, ..] => stop_notice.cancel(),
            [STATUS, status @ ..] if !status.is_empty() => {
                let status: kube::core::Status = serde_json::from_slice(status).ok()?;
                return Some(quoted(&status.message)).filter(|words| !words.is_empty());
            }
            _ => {}
        }
    }
}
