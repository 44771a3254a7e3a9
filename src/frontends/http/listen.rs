//! Connections: how many, how slow, and in TLS or not.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::drain::Drain;
use crate::api::{Error, Result};

const MAX_HEADERS: usize = 64 << 10;
/// For a handshake, and for each request's headers.
const PATIENCE: Duration = Duration::from_secs(10);

/// A bare port is on loopback.
pub fn address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    let local = format!("127.0.0.1:{}", text.strip_prefix("localhost:").unwrap_or(text));
    text.parse()
        .or_else(|_| local.parse())
        .map_err(|_| "give an IP address and a port, such as 127.0.0.1:7411")
}

pub fn tls((chain, key): (&Path, &Path)) -> Result<TlsAcceptor> {
    let unusable = |file: &Path, cause: &dyn std::fmt::Display| {
        Error::invalid(format!("cannot use {} for TLS: {cause}. It must be in PEM", file.display()))
    };
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .map_err(|error| unusable(chain, &error))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, &error))?;
    let config =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, secret));
    Ok(Arc::new(config.map_err(|error| unusable(chain, &error))?).into())
}

/// On a request: the two ends of its connection.
#[derive(Clone, Copy)]
pub struct Ends {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    pub address: SocketAddr,
}

impl Listener {
    pub async fn bind(address: SocketAddr, tls: Option<TlsAcceptor>) -> Result<Self> {
        let failed = |error| {
            Error::unavailable(format!("cannot listen on {address}: {error}. Choose another with --listen"))
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self { address: socket.local_addr().map_err(failed)?, socket, tls })
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.address)
    }

    /// A connection beyond `most` waits until another has closed.
    pub async fn accept(&self, routes: Router, most: usize, drain: &Drain) -> Infallible {
        let room = Arc::new(Semaphore::new(most));
        loop {
            let (slot, Ok((stream, client))) =
                (room.clone().acquire_owned().await, self.socket.accept().await)
            else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (tls, routes, _) = (self.tls.clone(), routes.clone(), stream.set_nodelay(true));
            let (ends, finished) = (Ends { client, server: self.address }, drain.finished.clone());
            drain.connections.spawn(async move {
                match tls {
                    None => converse(stream, ends, routes, finished).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await {
                            converse(stream, ends, routes, finished).await;
                        }
                    }
                }
                drop(slot);
            });
        }
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    ends: Ends,
    routes: Router,
    finished: CancellationToken,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEADERS);
    let service = hyper::service::service_fn(|mut request: http::Request<_>| {
        request.extensions_mut().insert(ends);
        routes.clone().call(request)
    });
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    // A connection that breaks is its client's concern.
    if finished.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
