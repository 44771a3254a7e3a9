//! The fake node's one route, by which the API server passes an exec on.

use std::process::Stdio;
use std::sync::Arc;

use fumehood::wire::pod::{IsolationReport, NetworkIsolation, RELAY_READY, Setup};
use fumehood::wire::{self, Channel, SetupError};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server;

use super::blank;
use super::node::{Node, SCRIPTED, class_of, container};

/// Starts serving execs, and returns the port.
pub async fn listen(node: Arc<Node>) -> u16 {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed(["node".into()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(signing_key.serialize_der()).into();
    let tls =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![cert.into()], key);
    let (tls, listener) =
        (TlsAcceptor::from(Arc::new(tls.unwrap())), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(exec(node.clone(), tls.clone(), stream));
        }
    });
    port
}

async fn exec(node: Arc<Node>, tls: TlsAcceptor, stream: TcpStream) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut target = String::new();
    let agree = |request: &server::Request, mut response: server::Response| {
        target = request.uri().to_string();
        response.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    let (mut sink, mut stream) =
        tokio_tungstenite::accept_hdr_async(tls.accept(stream).await.ok()?, agree).await.ok()?.split();
    let (path, query) = target.split_once('?')?;
    let ["", "exec", namespace, name, within] = Vec::from_iter(path.split('/'))[..] else { return None };
    let (pod, (near, far)) = (node.pod(namespace, name)?, tokio::io::duplex(128 << 10));
    let mut complaints: Box<dyn AsyncRead + Send + Unpin> = Box::new(tokio::io::empty());
    if class_of(&pod) == SCRIPTED {
        tokio::spawn(run_guest(far));
    } else {
        let words = url::form_urlencoded::parse(query.as_bytes()).filter(|(name, _)| name == "command");
        let mut command = node.client();
        command
            .args(["exec", "--interactive", &container(&pod, within)])
            .args(words.map(|(_, word)| word.into_owned()));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().ok()?;
        let ((mut from, mut to), mut input, mut output) =
            (tokio::io::split(far), child.stdin.take()?, child.stdout.take()?);
        complaints = Box::new(child.stderr.take()?);
        tokio::spawn(async move {
            tokio::select! {
                _ = tokio::io::copy(&mut from, &mut input) => {}
                _ = tokio::io::copy(&mut output, &mut to) => {}
            }
        });
    }
    let (mut from, mut to) = tokio::io::split(near);
    let inward = async {
        while let Some(Ok(message)) = stream.next().await {
            if let Message::Binary(bytes) = message {
                to.write_all(&bytes[1..]).await.ok()?;
            }
        }
        None
    };
    let outward = async {
        loop {
            let mut bytes = Vec::with_capacity(32 << 10);
            bytes.push(1);
            tokio::select! {
                read = from.read_buf(&mut bytes) => read.ok().filter(|&size| size > 0).map(drop)?,
                Ok(byte) = complaints.read_u8() => bytes = vec![2, byte],
            }
            sink.send(Message::binary(bytes)).await.ok()?;
        }
    };
    tokio::select! {
        ended = inward => ended,
        ended = outward => ended,
        () = node.hang_up.notified() => None,
    }
}

/// Answers the host as a [`blank`] guest.
async fn run_guest(mut host: DuplexStream) -> Result<(), wire::Error> {
    host.write_u8(RELAY_READY).await?;
    wire::receive::<Setup>(&mut host, wire::REQUEST_LIMIT).await?;
    wire::send(
        &mut host,
        &Ok::<_, SetupError>(IsolationReport {
            isolation: NetworkIsolation::Namespace,
            kernel_age_seconds: 0,
        }),
    )
    .await?;
    let answer = async |mut channel: Channel| {
        let reply = blank::reply(channel.rx.receive().await?, &mut channel).await?;
        channel.tx.send(&reply).await
    };
    wire::serve(host, wire::REQUEST_LIMIT, |channel| drop(tokio::spawn(answer(channel)))).await;
    Ok(())
}
