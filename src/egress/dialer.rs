//! Opens outgoing connections: checks their addresses, goes through an upstream proxy, adds TLS and counts bytes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{HeaderValue, Request, header};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::admission::Admission;
use super::relay::{self, error_chain};
use super::roots;
use super::target::Target;
use super::traffic::Counters;
use crate::api::{Caller, Destination, Error, Host, Result};
use crate::policy::Policy;
use crate::policy::network::{Attempt, TrafficKind};
use crate::wire::Transport;

pub const VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Behind a company's proxy, outside names often do not resolve at all.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The delay between tries of a host's addresses.
const CONNECT_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The most sockets that a sandbox may have open, including idle sockets in its pools.
const MAX_SOCKETS: usize = 512;

/// Makes connections under one reading of the config.
pub struct Dialer {
    admission: Weak<Admission>,
    pub policy: Arc<Policy>,
    proxies: Matcher,
    tls: OnceLock<Result<ClientConfig>>,
    sockets: Arc<Semaphore>,
}

pub type Link = Box<dyn Transport>;

/// Says how an upstream proxy would be used, which decides between `HTTP_PROXY` and `HTTPS_PROXY`.
#[derive(Clone, Copy, PartialEq)]
pub enum ProxyMode {
    /// The proxy is handed a plain HTTP request.
    Forward,
    /// The proxy is asked to `CONNECT`.
    Tunnel,
}

/// Returns the upstream proxies that the config names, or else those of the client's variables.
pub fn proxies(policy: &Policy, caller: &Caller) -> Result<Matcher> {
    let [http, https] =
        ["HTTP_PROXY", "HTTPS_PROXY"].map(|name| policy.upstream_proxy(caller, name).unwrap_or_default());
    let is_usable = |url: &str| {
        let found =
            Matcher::builder().all(url).build().intercept(&http::Uri::from_static("http://example.com"));
        url.is_empty()
            || found.is_some_and(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")))
    };
    if !is_usable(http) || !is_usable(https) {
        return Err(Error::invalid(format!(
            "the upstream proxy is not an http:// or https:// URL. The user must correct HTTPS_PROXY and HTTP_PROXY, or network.proxy in {}",
            policy.source.display()
        )));
    }
    Ok(Matcher::builder()
        .http(http)
        .https(https)
        .no(caller.proxy_variable("NO_PROXY").unwrap_or_default())
        .build())
}

/// Returns the upstream proxy for a destination. No proxy knows the user's pinned addresses, or can reach the
/// user's loopback, so those go direct.
pub fn proxy_for(proxies: &Matcher, policy: &Policy, to: &Destination, mode: ProxyMode) -> Option<Intercept> {
    let uri = format!("{}://{to}", if mode == ProxyMode::Forward { "http" } else { "https" }).parse().ok()?;
    proxies.intercept(&uri).filter(|_| policy.network.pin(&to.host).is_none() && !to.host.is_loopback())
}

impl Dialer {
    pub fn new(admission: &Arc<Admission>, policy: Arc<Policy>) -> Result<Self> {
        let proxies = proxies(&policy, admission.caller())?;
        let sockets = Arc::new(Semaphore::new(MAX_SOCKETS));
        Ok(Self { admission: Arc::downgrade(admission), policy, proxies, tls: OnceLock::new(), sockets })
    }

    pub fn proxy_for(&self, to: &Destination, mode: ProxyMode) -> Option<Intercept> {
        proxy_for(&self.proxies, &self.policy, to, mode)
    }

    /// Opens a connection on which bytes reach the destination unchanged.
    pub async fn tunnel(&self, to: &Destination) -> Result<Link> {
        let Some(proxy) = self.proxy_for(to, ProxyMode::Tunnel) else { return self.direct(to).await };
        let link = self.to_proxy(&proxy, to).await?;
        let refused =
            |cause: String| Error::unavailable(format!("the upstream proxy gave no tunnel to {to}: {cause}"));
        let answer = timeout(CONNECT_TIMEOUT, ask_for_tunnel(link, to, proxy.basic_auth())).await;
        answer.map_err(|elapsed| refused(elapsed.to_string()))?.map_err(|error| refused(error_chain(&*error)))
    }

    pub async fn direct(&self, to: &Destination) -> Result<Link> {
        let addresses = self.look_up(to, CONNECT_TIMEOUT).await.map_err(|error| unreachable(to, &error))?;
        self.connect(to, self.allowed_addresses(to, addresses).await?, to).await
    }

    /// Connects to an upstream proxy on the way to `to`. That proxy does its own look-up, so the address check can
    /// only see what the name means on this machine.
    pub async fn to_proxy(&self, proxy: &Intercept, to: &Destination) -> Result<Link> {
        if let Ok(addresses) = self.look_up(to, PROXIED_LOOKUP_TIMEOUT).await {
            self.allowed_addresses(to, addresses).await?;
        }
        let Target { to: at, is_tls, .. } = Target::of(proxy.uri()).map_err(Error::invalid)?;
        let addresses = self.look_up(&at, CONNECT_TIMEOUT).await.map_err(|error| unreachable(&at, &error))?;
        self.wrap_in_tls(self.connect(&at, addresses, to).await?, &at, is_tls.then(Vec::new)).await
    }

    /// Wraps a connection in verified TLS, if any list of protocols is given.
    pub async fn wrap_in_tls(
        &self,
        link: Link,
        to: &Destination,
        protocols: Option<Vec<Vec<u8>>>,
    ) -> Result<Link> {
        let Some(protocols) = protocols else { return Ok(link) };
        Ok(Box::new(self.handshake(link, to, protocols).await?))
    }

    pub async fn handshake(
        &self,
        link: Link,
        to: &Destination,
        protocols: Vec<Vec<u8>>,
    ) -> Result<tokio_rustls::client::TlsStream<Link>> {
        let config =
            self.tls.get_or_init(|| roots::client(roots::all(&self.policy, self.admission()?.caller())?));
        let mut config = config.clone()?;
        config.alpn_protocols = protocols;
        let name = match &to.host {
            Host::Name(name) => {
                ServerName::try_from(name.clone()).map_err(|error| unreachable(to, &error))?
            }
            Host::Address(address) => (*address).into(),
        };
        let handshake =
            timeout(CONNECT_TIMEOUT, TlsConnector::from(Arc::new(config)).connect(name, link)).await;
        handshake.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
            Error::unavailable(format!(
                "TLS with {to} failed: {}. For a company's own certificates, the user can add its authority to network.extra_ca in {}",
                error_chain(&error),
                self.policy.source.display()
            ))
        })
    }

    async fn look_up(&self, to: &Destination, limit: Duration) -> io::Result<Vec<IpAddr>> {
        match (&to.host, self.policy.network.pin(&to.host)) {
            (_, Some(address)) | (&Host::Address(address), _) => Ok(vec![address]),
            (host, _) if host.is_in("test") || host.is_in("invalid") => {
                Err(io::Error::other("no name server has such a name"))
            }
            (Host::Name(name), _) => {
                let found = timeout(limit, tokio::net::lookup_host((name.as_str(), to.port))).await??;
                Ok(found.map(|address| address.ip()).take(8).collect())
            }
        }
    }

    /// Returns the addresses that may be connected to. If there is none, the gate records the refusal.
    async fn allowed_addresses(&self, to: &Destination, mut addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>> {
        let admission = self.admission()?;
        let attempt = |address| Attempt::new(to, TrafficKind::Address(address));
        let first = *addresses.first().ok_or_else(|| Error::unavailable(format!("{to} has no address")))?;
        addresses.retain(|&address| admission.would_allow(&attempt(address)));
        let permit =
            admission.admit(admission.outbound(attempt(*addresses.first().unwrap_or(&first)), None)).await;
        permit.map(|_| addresses)
    }

    /// Connects to the first address that answers. The bytes count for `counted_for`, which lies beyond `to` if
    /// `to` is a proxy.
    async fn connect(
        &self,
        to: &Destination,
        addresses: Vec<IpAddr>,
        counted_for: &Destination,
    ) -> Result<Link> {
        let slot = self.sockets.clone().try_acquire_owned();
        let slot = slot
            .map_err(|_| Error::limit("this sandbox has too many connections open. Try again in a minute"))?;
        let try_one = async |(address, index): (IpAddr, u32)| {
            if index > 0 {
                tokio::time::sleep(CONNECT_ATTEMPT_DELAY * index).await;
            }
            timeout(CONNECT_TIMEOUT, TcpStream::connect(SocketAddr::new(address, to.port))).await?
        };
        let mut tries = FuturesUnordered::new();
        let mut failure = io::ErrorKind::NotFound.into();
        for numbered in addresses.into_iter().zip(0..) {
            tries.push(try_one(numbered));
        }
        while let Some(tried) = tries.next().await {
            match tried.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => {
                    let admission = self.admission.clone();
                    let policy = self.policy.clone();
                    return Ok(Box::new(MeteredSocket {
                        stream,
                        to: counted_for.clone(),
                        counters: self.admission()?.traffic.counters(counted_for),
                        admission,
                        policy,
                        _slot: slot,
                    }));
                }
                Err(error) => failure = error,
            }
        }
        Err(unreachable(to, &failure))
    }

    fn admission(&self) -> Result<Arc<Admission>> {
        self.admission.upgrade().ok_or_else(|| Error::unavailable("the sandbox has ended"))
    }
}

async fn ask_for_tunnel(
    link: Link,
    to: &Destination,
    login: Option<&HeaderValue>,
) -> std::result::Result<Link, relay::BoxError> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(link)).await?;
    let mut request =
        Request::connect(to.to_string()).header(header::HOST, to.to_string()).body(relay::empty())?;
    request.headers_mut().extend(login.map(|login| (header::PROXY_AUTHORIZATION, login.clone())));
    let ask = async {
        let response = sender.send_request(request).await?;
        if !response.status().is_success() {
            return Err(format!("it answered {}", response.status()).into());
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)) as Link)
    };
    crate::wire::with_background(ask, connection.with_upgrades()).await
}

fn unreachable(to: &Destination, error: &dyn std::error::Error) -> Error {
    Error::unavailable(format!("{to} cannot be reached from the host: {}", error_chain(error)))
}

/// A socket whose bytes are counted, and whose writes fail once the sandbox has sent its limit.
struct MeteredSocket {
    stream: TcpStream,
    to: Destination,
    counters: Arc<Counters>,
    admission: Weak<Admission>,
    policy: Arc<Policy>,
    _slot: OwnedSemaphorePermit,
}

impl AsyncRead for MeteredSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        std::task::ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.counters.received.fetch_add((buffer.filled().len() - before) as u64, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let admission = self.admission.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
        if let Err(refusal) = admission.traffic.check_sent(&self.policy) {
            admission.blocked.add_refusal(&Attempt::new(&self.to, TrafficKind::Unknown), &refusal);
            return Poll::Ready(Err(io::Error::other(refusal)));
        }
        let written = std::task::ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        admission.traffic.add_sent(written as u64);
        self.counters.sent.fetch_add(written as u64, Ordering::Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
