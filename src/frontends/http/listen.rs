//! Accepts connections, with or without TLS, and limits how many there are and how slow they may be.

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
/// How long a TLS handshake, or a request's headers, may take.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// Parses the address to listen on. A bare port is on loopback.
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

/// A request extension with the two addresses of the request's connection.
#[derive(Clone, Copy)]
pub struct ConnectionAddresses {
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

    /// Serves connections for ever. A connection beyond `max_connections` waits until another has closed.
    pub async fn accept(&self, routes: Router, max_connections: usize, drain: &Drain) -> Infallible {
        let slots = Arc::new(Semaphore::new(max_connections));
        loop {
            let slot = slots.clone().acquire_owned().await;
            let Ok((stream, client)) = self.socket.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            // Without this option the connection is only slower.
            let _ = stream.set_nodelay(true);
            let tls = self.tls.clone();
            let routes = routes.clone();
            let addresses = ConnectionAddresses { client, server: self.address };
            let finished = drain.finished.clone();
            drain.connections.spawn(async move {
                match tls {
                    None => serve_connection(stream, addresses, routes, finished).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = tokio::time::timeout(HEADER_TIMEOUT, tls.accept(stream)).await
                        {
                            serve_connection(stream, addresses, routes, finished).await;
                        }
                    }
                }
                drop(slot);
            });
        }
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    addresses: ConnectionAddresses,
    routes: Router,
    finished: CancellationToken,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEADERS);
    let service = hyper::service::service_fn(|mut request: http::Request<_>| {
        request.extensions_mut().insert(addresses);
        routes.clone().call(request)
    });
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    // A connection that breaks is its client's concern.
    if finished.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
