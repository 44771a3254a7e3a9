//! Keeps a sandbox's pools of outgoing HTTP connections. A change to the config starts new pools.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response, Uri, header};
use hyper::body::Incoming;
use hyper::rt::ReadBufCursor;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioIo, TokioTimer};

use super::admission::Admission;
use super::dialer::{Dialer, Link, ProxyMode};
use super::relay::{BUFFER, Body, MAX_HEADERS, Tasks, error_chain};
use super::target::Target;
use crate::api::{Error, Result};
use crate::util::lock;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum HttpVersion {
    /// HTTP/2 is used if the TLS handshake agrees on it, and HTTP/1 otherwise.
    Any,
    /// A WebSocket needs HTTP/1.
    Http1,
    /// The program spoke HTTP/2 without TLS, as gRPC does.
    Http2,
}

pub struct Upstream {
    admission: Arc<Admission>,
    tasks: Tasks,
    pools: Mutex<Option<Arc<Pools>>>,
}

struct Pools {
    dialer: Arc<Dialer>,
    /// There is one client for each [`HttpVersion`], in the order of its variants.
    clients: [Client<Connector, Body>; 3],
}

impl Upstream {
    pub fn new(admission: Arc<Admission>, tasks: Tasks) -> Self {
        Self { admission, tasks, pools: Mutex::default() }
    }

    /// Returns the dialer for the current policy.
    pub fn dialer(&self) -> Result<Arc<Dialer>> {
        Ok(self.pools()?.dialer.clone())
    }

    /// Returns the `Proxy-Authorization` header that a request to `target` carries for the upstream proxy.
    pub fn proxy_login(&self, target: &Target, version: HttpVersion) -> Result<Option<HeaderValue>> {
        Ok(proxy_login(&self.pools()?.dialer, target, version))
    }

    fn pools(&self) -> Result<Arc<Pools>> {
        let policy = self.admission.policy()?;
        let mut slot = lock(&self.pools);
        if let Some(pools) = slot.as_ref().filter(|pools| Arc::ptr_eq(&pools.dialer.policy, &policy)) {
            return Ok(pools.clone());
        }
        let dialer = Arc::new(Dialer::new(&self.admission, policy)?);
        let clients = [HttpVersion::Any, HttpVersion::Http1, HttpVersion::Http2].map(|version| {
            let mut builder = Client::builder(self.tasks.clone());
            builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).pool_max_idle_per_host(32);
            builder
                .http1_preserve_header_case(true)
                .http1_title_case_headers(true)
                .http1_max_buf_size(2 * BUFFER);
            builder.http1_max_headers(MAX_HEADERS).http2_max_header_list_size(64 << 10);
            builder
                .http2_only(version == HttpVersion::Http2)
                .build(Connector { dialer: dialer.clone(), version })
        });
        Ok(slot.insert(Arc::new(Pools { dialer, clients })).clone())
    }

    pub async fn send(
        &self,
        target: &Target,
        version: HttpVersion,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>> {
        let pools = self.pools()?;
        let login = proxy_login(&pools.dialer, target, version);
        request.headers_mut().extend(login.map(|login| (header::PROXY_AUTHORIZATION, login)));
        pools.clients[version as usize].request(request).await.map_err(|error| {
            let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let ours = chain.filter_map(|error| error.downcast_ref::<Error>()).next().cloned();
            let limit_error = self.admission.traffic.check_sent(&pools.dialer.policy).err();
            ours.or(limit_error).unwrap_or_else(|| {
                Error::unavailable(format!("{} gave no answer: {}", target.to, error_chain(&error)))
            })
        })
    }
}

fn proxy_login(dialer: &Dialer, target: &Target, version: HttpVersion) -> Option<HeaderValue> {
    dialer
        .proxy_for(&target.to, ProxyMode::Forward)
        .filter(|_| can_be_forwarded(target, version))?
        .basic_auth()
        .cloned()
}

/// Returns whether an upstream proxy would be handed the request itself, and not asked for a tunnel.
fn can_be_forwarded(target: &Target, version: HttpVersion) -> bool {
    !target.is_tls && version == HttpVersion::Any
}

#[derive(Clone)]
struct Connector {
    dialer: Arc<Dialer>,
    version: HttpVersion,
}

impl Connector {
    async fn open(self, uri: Uri) -> Result<PooledConnection> {
        let Self { dialer, version } = self;
        let target = Target::of(&uri).map_err(Error::internal)?;
        let to = &target.to;
        let plain = |link| PooledConnection { link: TokioIo::new(link), is_proxy: false, is_http2: false };
        if can_be_forwarded(&target, version) {
            return Ok(match dialer.proxy_for(to, ProxyMode::Forward) {
                Some(proxy) => {
                    PooledConnection { is_proxy: true, ..plain(dialer.to_proxy(&proxy, to).await?) }
                }
                None => plain(dialer.direct(to).await?),
            });
        }
        let link = dialer.tunnel(to).await?;
        if !target.is_tls {
            return Ok(plain(link));
        }
        let protocols = (version == HttpVersion::Any).then_some("h2").into_iter().chain(["http/1.1"]);
        let link = dialer.handshake(link, to, protocols.map(Into::into).collect()).await?;
        Ok(PooledConnection {
            is_http2: link.get_ref().1.alpn_protocol() == Some(b"h2"),
            ..plain(Box::new(link))
        })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = PooledConnection;
    type Error = Error;
    type Future = BoxFuture<'static, Result<PooledConnection>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().open(uri))
    }
}

struct PooledConnection {
    link: TokioIo<Link>,
    is_proxy: bool,
    is_http2: bool,
}

impl Connection for PooledConnection {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.is_proxy);
        if self.is_http2 { connected.negotiated_h2() } else { connected }
    }
}

impl hyper::rt::Read for PooledConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.link).poll_read(cx, buffer)
    }
}

impl hyper::rt::Write for PooledConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.link).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.link).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.link).poll_shutdown(cx)
    }
}
