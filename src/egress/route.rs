//! Opening a connection outward: the address guard, a company's proxy, TLS, and the count of bytes sent.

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

use super::exchange::Target;
use super::relay::{self, causes};
use super::traffic::Tally;
use super::{Egress, roots};
use crate::api::{Caller, Destination, Error, Host, Result};
use crate::policy::Policy;
use crate::policy::network::{Attempt, Use};
use crate::wire::Transport;

pub const VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Behind a company's proxy, outside names often do not resolve at all.
const LOOKUP_BEHIND_PROXY: Duration = Duration::from_secs(2);
/// Between tries of a host's addresses.
const STAGGER: Duration = Duration::from_millis(250);
/// Idle ones included.
const MAX_SOCKETS: usize = 512;

/// How connections are made, under one reading of the config.
pub struct Route {
    egress: Weak<Egress>,
    pub policy: Arc<Policy>,
    proxies: Matcher,
    tls: OnceLock<Result<ClientConfig>>,
    sockets: Arc<Semaphore>,
}

pub type Link = Box<dyn Transport>;

/// The company's proxies: the config's, or else those of the client's variables.
pub fn proxies(policy: &Policy, caller: &Caller) -> Result<Matcher> {
    let [http, https] =
        ["HTTP_PROXY", "HTTPS_PROXY"].map(|name| policy.upstream(caller, name).unwrap_or_default());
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

/// No proxy knows the user's pins, or can reach their loopback.
pub fn proxy_for(
    proxies: &Matcher,
    policy: &Policy,
    to: &Destination,
    is_plain_http: bool,
) -> Option<Intercept> {
    let uri = format!("{}://{to}", if is_plain_http { "http" } else { "https" }).parse().ok()?;
    proxies.intercept(&uri).filter(|_| policy.network.pin(&to.host).is_none() && !to.host.is_loopback())
}

impl Route {
    pub fn new(egress: &Arc<Egress>, policy: Arc<Policy>) -> Result<Self> {
        let (proxies, sockets) =
            (proxies(&policy, egress.asker.caller())?, Arc::new(Semaphore::new(MAX_SOCKETS)));
        Ok(Self { egress: Arc::downgrade(egress), policy, proxies, tls: OnceLock::new(), sockets })
    }

    pub fn proxy_for(&self, to: &Destination, is_plain_http: bool) -> Option<Intercept> {
        proxy_for(&self.proxies, &self.policy, to, is_plain_http)
    }

    /// A connection on which bytes reach the destination as they are.
    pub async fn tunnel(&self, to: &Destination) -> Result<Link> {
        let Some(proxy) = self.proxy_for(to, false) else { return self.direct(to).await };
        let link = self.to_proxy(&proxy, to).await?;
        let refused =
            |cause: String| Error::unavailable(format!("the upstream proxy gave no tunnel to {to}: {cause}"));
        let answer = timeout(CONNECT_TIMEOUT, ask_for_tunnel(link, to, proxy.basic_auth())).await;
        answer.map_err(|late| refused(late.to_string()))?.map_err(|fault| refused(causes(&*fault)))
    }

    pub async fn direct(&self, to: &Destination) -> Result<Link> {
        let addresses = self.look_up(to, CONNECT_TIMEOUT).await.map_err(|error| unreachable(to, &error))?;
        self.connect(to, self.guard(to, addresses).await?, to).await
    }

    /// The proxy does its own look-up, so here the guard can only see what the name means on this machine.
    pub async fn to_proxy(&self, proxy: &Intercept, to: &Destination) -> Result<Link> {
        if let Ok(addresses) = self.look_up(to, LOOKUP_BEHIND_PROXY).await {
            self.guard(to, addresses).await?;
        }
        let Target { to: at, is_tls } = Target::of(proxy.uri()).map_err(Error::invalid)?;
        let addresses = self.look_up(&at, CONNECT_TIMEOUT).await.map_err(|error| unreachable(&at, &error))?;
        self.secure(self.connect(&at, addresses, to).await?, &at, is_tls.then(Vec::new)).await
    }

    /// Wraps a connection in verified TLS, if any list of protocols is given.
    pub async fn secure(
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
            self.tls.get_or_init(|| roots::client(roots::all(&self.policy, self.egress()?.asker.caller())?));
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
        handshake.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            Error::unavailable(format!(
                "TLS with {to} failed: {}. For a company's own certificates, the user can add its authority to network.extra_ca in {}",
                causes(&error),
                self.policy.source.display()
            ))
        })
    }

    async fn look_up(&self, to: &Destination, patience: Duration) -> io::Result<Vec<IpAddr>> {
        match (&to.host, self.policy.network.pin(&to.host)) {
            (_, Some(address)) | (&Host::Address(address), _) => Ok(vec![address]),
            (host, _) if host.is_in("test") || host.is_in("invalid") => {
                Err(io::Error::other("no name server has such a name"))
            }
            (Host::Name(name), _) => {
                let found = timeout(patience, tokio::net::lookup_host((name.as_str(), to.port))).await??;
                Ok(found.map(|address| address.ip()).take(8).collect())
            }
        }
    }

    /// Those of the addresses that may be connected to. If there is none, the gate records the refusal.
    async fn guard(&self, to: &Destination, mut addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>> {
        let (egress, attempt) = (self.egress()?, |address| Attempt::new(to, Use::Address(address)));
        let first = *addresses.first().ok_or_else(|| Error::unavailable(format!("{to} has no address")))?;
        addresses.retain(|&address| egress.would_allow(&attempt(address)));
        let permit = egress.admit(egress.outbound(attempt(*addresses.first().unwrap_or(&first)), None)).await;
        permit.map(|_| addresses)
    }

    /// Its bytes count for `meant`, which lies beyond `to` if that is a proxy.
    async fn connect(&self, to: &Destination, addresses: Vec<IpAddr>, meant: &Destination) -> Result<Link> {
        let slot = self.sockets.clone().try_acquire_owned();
        let slot = slot
            .map_err(|_| Error::limit("this sandbox has too many connections open. Try again in a minute"))?;
        let try_one = async |(address, turn): (IpAddr, u32)| {
            if turn > 0 {
                tokio::time::sleep(STAGGER * turn).await;
            }
            timeout(CONNECT_TIMEOUT, TcpStream::connect(SocketAddr::new(address, to.port))).await?
        };
        let (mut tries, mut failure) = (FuturesUnordered::new(), io::ErrorKind::NotFound.into());
        for numbered in addresses.into_iter().zip(0..) {
            tries.push(try_one(numbered));
        }
        while let Some(tried) = tries.next().await {
            match tried.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => {
                    let (egress, policy) = (self.egress.clone(), self.policy.clone());
                    return Ok(Box::new(Counted {
                        stream,
                        to: meant.clone(),
                        tally: self.egress()?.tally(meant),
                        egress,
                        policy,
                        _slot: slot,
                    }));
                }
                Err(error) => failure = error,
            }
        }
        Err(unreachable(to, &failure))
    }

    fn egress(&self) -> Result<Arc<Egress>> {
        self.egress.upgrade().ok_or_else(|| Error::unavailable("the sandbox has ended"))
    }
}

async fn ask_for_tunnel(
    link: Link,
    to: &Destination,
    login: Option<&HeaderValue>,
) -> std::result::Result<Link, relay::Fault> {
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
    crate::wire::beside(ask, connection.with_upgrades()).await
}

fn unreachable(to: &Destination, error: &dyn std::error::Error) -> Error {
    Error::unavailable(format!("{to} cannot be reached from the host: {}", causes(error)))
}

/// A socket whose bytes are tallied, and whose writes count against the sandbox's cap.
struct Counted {
    stream: TcpStream,
    to: Destination,
    tally: Arc<Tally>,
    egress: Weak<Egress>,
    policy: Arc<Policy>,
    _slot: OwnedSemaphorePermit,
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        std::task::ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.tally.received.fetch_add((buffer.filled().len() - before) as u64, Ordering::Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let egress = self.egress.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
        if let Err(refusal) = egress.check_sent(&self.policy) {
            egress.note(&Attempt::new(&self.to, Use::Unknown), &refusal);
            return Poll::Ready(Err(io::Error::other(refusal)));
        }
        let written = std::task::ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        egress.sent.fetch_add(written as u64, Ordering::Relaxed);
        self.tally.sent.fetch_add(written as u64, Ordering::Relaxed);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
