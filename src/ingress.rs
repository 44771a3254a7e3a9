//! A URL on the host's loopback for one port of a sandbox. Only HTTP comes in, and only to that port.
//!
//! Only the user's own programs may connect. The user's browser runs what the sandbox serves, outside any wall. So the page is kept to the hosts that
//! the sandbox could reach itself, and is not handed the cookies of the user's other local programs.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Request, Response, StatusCode, Version};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::api::{Error, Host, HostPattern, Result};
use crate::egress::relay::{self, Body, Tasks};
use crate::peer::Users;
use crate::threads::lock;
use crate::wire::Channel;

const MAX_CONNECTIONS: usize = 256;
/// How long another user's connection is kept, to tell it why it is refused.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_COOKIES: usize = 256;
/// Each would have the browser call a host that no policy of a page covers.
const CALLS_OUT: [&str; 4] =
    ["nel", "report-to", "reporting-endpoints", "content-security-policy-report-only"];

/// The sandbox's side.
#[async_trait]
pub trait Site: Send + Sync + 'static {
    async fn dial(&self) -> Result<Channel>;

    /// What its pages may load: these hosts, and these ports of the host's loopback.
    fn neighbours(&self) -> (Vec<HostPattern>, Vec<u16>);
}

struct Entrance<S> {
    site: S,
    tasks: Tasks,
    /// What the site has set, as `name=value`. Browsers keep no cookies apart by port.
    cookies: Mutex<VecDeque<blake3::Hash>>,
}

/// Serves until `tasks` end, and returns the host's port.
pub fn open(site: impl Site, users: Users, tasks: &Tasks) -> io::Result<u16> {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let (port, listener) = (listener.local_addr()?.port(), TcpListener::from_std(listener)?);
    let entrance = Arc::new(Entrance { site, tasks: tasks.clone(), cookies: Mutex::default() });
    tasks.spawn(async move {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(slot) = room.clone().acquire_owned().await {
            let Ok((visitor, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (entrance, tasks, _) = (entrance.clone(), entrance.tasks.clone(), visitor.set_nodelay(true));
            tasks.clone().spawn(async move {
                if is_admitted(&visitor, users).await {
                    relay::serve(visitor, &tasks, move |request| entrance.clone().answer(request)).await;
                } else {
                    let refuse = relay::serve(visitor, &tasks, |_| async { refusal_of_other_user() });
                    let _ = tokio::time::timeout(REFUSAL_TIMEOUT, refuse).await;
                }
                drop(slot);
            });
        }
    });
    Ok(port)
}

async fn is_admitted(visitor: &TcpStream, users: Users) -> bool {
    let (Ok(client), Ok(server)) = (visitor.peer_addr(), visitor.local_addr()) else { return false };
    // After a reset, the socket that was looked up may have been another with the same addresses.
    users.own_client(client, server).await && visitor.peer_addr().is_ok()
}

fn refusal_of_other_user() -> Response<Body> {
    let mut response = relay::refusal(&Error::denied(
        "this port answers only to programs of the user who runs Fumehood. Connect as that user, as with `ssh -L`",
    ));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

impl<S: Site> Entrance<S> {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let (hosts, ports) = self.site.neighbours();
        let mut response = match check(request.headers(), &ports) {
            Ok(()) => self.forward(request).await,
            Err(error) => Err(error),
        }
        .unwrap_or_else(|error| relay::refusal(&error));
        let headers = response.headers_mut();
        CALLS_OUT.into_iter().for_each(|name| drop(headers.remove(name)));
        for (_, own) in headers.iter_mut().filter(|(name, _)| *name == header::CONTENT_SECURITY_POLICY) {
            *own = without_reports(own);
        }
        // Beside any of the site's own. A browser keeps to both.
        let policy = HeaderValue::try_from(page_policy(&hosts, &ports));
        headers.append(
            header::CONTENT_SECURITY_POLICY,
            policy.unwrap_or(HeaderValue::from_static("default-src 'none'")),
        );
        headers.insert(header::X_DNS_PREFETCH_CONTROL, HeaderValue::from_static("off"));
        response
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>> {
        let near = hyper::upgrade::on(&mut request);
        let is_websocket = relay::strip_hop(request.headers_mut());
        self.keep_own_cookies(request.headers_mut());
        relay::declare_body(&mut request);
        *request.version_mut() = Version::HTTP_11;
        let failed = |fault| {
            Error::unavailable(format!("the sandbox's server gave no HTTP answer: {}", relay::causes(&fault)))
        };
        let mut client = hyper::client::conn::http1::Builder::new();
        client.max_headers(relay::MAX_HEADERS);
        let handshake = client
            .preserve_header_case(true)
            .max_buf_size(relay::BUFFER)
            .handshake(TokioIo::new(self.site.dial().await?));
        let (mut sender, connection) = handshake.await.map_err(failed)?;
        self.tasks.spawn(connection.with_upgrades());
        let mut response = sender.send_request(request).await.map_err(failed)?;

        let is_switched = relay::strip_hop(response.headers_mut()) && is_websocket;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS && is_switched {
            let far = hyper::upgrade::on(&mut response);
            self.tasks.spawn(async {
                let (near, far) = relay::upgraded(near, far).await?;
                relay::splice(near, far).await;
                Some(())
            });
        }
        let mut cookies = lock(&self.cookies);
        for cookie in response
            .headers()
            .get_all(header::SET_COOKIE)
            .iter()
            .filter_map(|cookie| pairs(cookie).next())
            .map(blake3::hash)
        {
            cookies.retain(|known| *known != cookie);
            cookies.push_front(cookie);
            cookies.truncate(MAX_COOKIES);
        }
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(relay::boxed))
    }

    fn keep_own_cookies(&self, headers: &mut HeaderMap) {
        let is_browser = headers.contains_key("sec-fetch-site")
            || headers.contains_key(header::ORIGIN)
            || headers.get(header::USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"));
        if !is_browser {
            return;
        }
        let known = lock(&self.cookies);
        let own: Vec<_> = headers
            .get_all(header::COOKIE)
            .iter()
            .flat_map(pairs)
            .filter(|pair| known.contains(&blake3::hash(pair)))
            .collect();
        match HeaderValue::from_bytes(&own.join(&b"; "[..])) {
            Ok(value) if !own.is_empty() => headers.insert(header::COOKIE, value),
            _ => headers.remove(header::COOKIE),
        };
    }
}

fn pairs(header: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    header.as_bytes().split(|&byte| byte == b';').map(<[u8]>::trim_ascii)
}

/// Any page that the user has open can aim their browser at a loopback port.
fn check(headers: &HeaderMap, ports: &[u16]) -> Result<()> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let local_port = |place: &str| {
        Host::with_port(place).ok().filter(|(host, _)| host.is_loopback()).map(|(_, port)| port)
    };
    let is_ours = |origin: &str| {
        origin
            .strip_prefix("http://")
            .and_then(local_port)
            .flatten()
            .is_some_and(|port| ports.contains(&port))
    };
    let is_own_origin =
        text("origin").map(|origin| is_ours(origin) || origin.strip_prefix("http://") == text("host"));
    let is_visit = text("sec-fetch-dest") == Some("document");
    // To a browser every port of loopback is the same site, and another user may serve a page on one.
    let is_from_own_page = match text("sec-fetch-site") {
        Some("cross-site") => false,
        Some("same-site") => text("referer")
            .and_then(|page| url::Url::parse(page).ok())
            .is_some_and(|page| is_ours(&page.origin().ascii_serialization())),
        _ => true,
    };
    let refusal = if text("host").and_then(local_port).is_none() {
        "this port answers only to 127.0.0.1 and localhost"
    } else if !is_own_origin.unwrap_or(is_from_own_page || is_visit) {
        "another site's page may not call a sandbox"
    } else if headers.contains_key("service-worker") {
        "a sandbox may not leave a service worker in the browser"
    } else {
        return Ok(());
    };
    Err(Error::denied(refusal))
}

/// A browser posts a policy's reports to whatever host it names.
fn without_reports(policy: &HeaderValue) -> HeaderValue {
    let directives = policy.to_str().unwrap_or_default().split_inclusive([';', ',']);
    let kept: String =
        directives.filter(|directive| !directive.to_ascii_lowercase().contains("report-uri")).collect();
    kept.try_into().unwrap_or(HeaderValue::from_static(""))
}

fn page_policy(hosts: &[HostPattern], ports: &[u16]) -> String {
    let outside = hosts
        .iter()
        .flat_map(|host| ["https", "http", "wss", "ws"].map(|scheme| format!(" {scheme}://{host}")));
    let local =
        ports.iter().flat_map(|port| ["http", "ws"].map(|scheme| format!(" {scheme}://127.0.0.1:{port}")));
    let sources: String = outside.chain(local).collect();
    format!(
        "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:{sources}; form-action 'self'{sources}"
    )
}
