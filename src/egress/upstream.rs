//! A sandbox's own pools of HTTP connections. A change to the config starts new ones.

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

use super::Egress;
use super::exchange::Target;
use super::relay::{BUFFER, Body, MAX_HEADERS, causes};
use super::route::{Link, Route};
use crate::api::{Error, Result};
use crate::util::lock;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    /// HTTP/2 where TLS agrees on it.
    Any,
    /// For a WebSocket.
    Http1,
    /// For a program that spoke it without TLS, as gRPC does.
    Http2,
}

#[derive(Default)]
pub struct Upstream(Mutex<Option<Arc<Pools>>>);

struct Pools {
    route: Arc<Route>,
    /// In the order of [`Dialect`].
    clients: [Client<Connector, Body>; 3],
}

impl Egress {
    pub(super) fn route(self: &Arc<Self>) -> Result<Arc<Route>> {
        Ok(self.upstream.pools(self)?.route.clone())
    }
}

impl Upstream {
    fn pools(&self, egress: &Arc<Egress>) -> Result<Arc<Pools>> {
        let (policy, mut slot) = (egress.policy()?, lock(&self.0));
        if let Some(pools) = slot.as_ref().filter(|pools| Arc::ptr_eq(&pools.route.policy, &policy)) {
            return Ok(pools.clone());
        }
        let route = Arc::new(Route::new(egress, policy)?);
        let clients = [Dialect::Any, Dialect::Http1, Dialect::Http2].map(|dialect| {
            let mut builder = Client::builder(egress.tasks.clone());
            builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).pool_max_idle_per_host(32);
            builder
                .http1_preserve_header_case(true)
                .http1_title_case_headers(true)
                .http1_max_buf_size(2 * BUFFER);
            builder.http1_max_headers(MAX_HEADERS).http2_max_header_list_size(64 << 10);
            builder.http2_only(dialect == Dialect::Http2).build(Connector { route: route.clone(), dialect })
        });
        Ok(slot.insert(Arc::new(Pools { route, clients })).clone())
    }

    pub async fn send(
        &self,
        egress: &Arc<Egress>,
        target: &Target,
        dialect: Dialect,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>> {
        let pools = self.pools(egress)?;
        let login = pools.route.login_for(target, dialect);
        request.headers_mut().extend(login.map(|login| (header::PROXY_AUTHORIZATION, login)));
        pools.clients[dialect as usize].request(request).await.map_err(|fault| {
            let chain = std::iter::successors(Some(&fault as &dyn std::error::Error), |error| error.source());
            let ours = chain.filter_map(|error| error.downcast_ref::<Error>()).next().cloned();
            let spent = egress.check_sent(&pools.route.policy).err();
            ours.or(spent).unwrap_or_else(|| {
                Error::unavailable(format!("{} gave no answer: {}", target.to, causes(&fault)))
            })
        })
    }
}

impl Route {
    /// The header that a request carries for a company's proxy.
    pub fn login_for(&self, target: &Target, dialect: Dialect) -> Option<HeaderValue> {
        self.proxy_for(&target.to, true).filter(|_| goes_whole(target, dialect))?.basic_auth().cloned()
    }
}

/// Whether a company's proxy would be handed the request itself, and not asked for a tunnel.
fn goes_whole(target: &Target, dialect: Dialect) -> bool {
    !target.is_tls && dialect == Dialect::Any
}

#[derive(Clone)]
struct Connector {
    route: Arc<Route>,
    dialect: Dialect,
}

impl Connector {
    async fn open(self, uri: Uri) -> Result<Opened> {
        let (Self { route, dialect }, target) = (self, Target::of(&uri).map_err(Error::internal)?);
        let (to, plain) =
            (&target.to, |link| Opened { link: TokioIo::new(link), is_proxy: false, is_http2: false });
        if goes_whole(&target, dialect) {
            return Ok(match route.proxy_for(to, true) {
                Some(proxy) => Opened { is_proxy: true, ..plain(route.to_proxy(&proxy, to).await?) },
                None => plain(route.direct(to).await?),
            });
        }
        let link = route.tunnel(to).await?;
        if !target.is_tls {
            return Ok(plain(link));
        }
        let protocols = (dialect == Dialect::Any).then_some("h2").into_iter().chain(["http/1.1"]);
        let link = route.handshake(link, to, protocols.map(Into::into).collect()).await?;
        Ok(Opened { is_http2: link.get_ref().1.alpn_protocol() == Some(b"h2"), ..plain(Box::new(link)) })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = Opened;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Opened>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().open(uri))
    }
}

struct Opened {
    link: TokioIo<Link>,
    is_proxy: bool,
    is_http2: bool,
}

impl Connection for Opened {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.is_proxy);
        if self.is_http2 { connected.negotiated_h2() } else { connected }
    }
}

impl hyper::rt::Read for Opened {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.link).poll_read(cx, buffer)
    }
}

impl hyper::rt::Write for Opened {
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
