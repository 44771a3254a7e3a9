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
use tower_service::Service;

use crate::api::{Error, Result};

/// A further one waits until one of these has closed.
const MAX_CONNECTIONS: usize = 200;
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

pub async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, routes: Router) -> Infallible {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let (slot, Ok((stream, _))) = (room.clone().acquire_owned().await, listener.accept().await) else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, routes, _) = (tls.clone(), routes.clone(), stream.set_nodelay(true));
        tokio::spawn(async move {
            match tls {
                None => converse(stream, routes).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await {
                        converse(stream, routes).await;
                    }
                }
            }
            drop(slot);
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, routes: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MAX_HEADERS);
    // A connection that breaks is its client's concern.
    let _ = http
        .serve_connection(
            TokioIo::new(stream),
            hyper::service::service_fn(|request| routes.clone().call(request)),
        )
        .await;
}
