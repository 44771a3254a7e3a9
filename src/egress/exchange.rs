//! One HTTP request: judged, given its secrets, sent, and its answer cleaned.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use http::header::{self, HeaderMap, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode, Uri, Version};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use hyper_util::rt::TokioIo;

use super::clearance::Cleared;
use super::connection::Connection;
use super::mask::{self, Mask};
use super::opening::Peeked;
use super::relay::{self, Body};
use super::upstream::Dialect;
use super::{Egress, MAX_REQUESTS};
use crate::api::{Destination, Error, Host, Result, Secret};
use crate::gate::{Outbound, Permit};
use crate::policy::network::{self, Attempt, Use};

/// How much of a refused request is read and dropped.
const DRAINED: usize = 64 << 20;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// Some servers take the host or the path from these, in place of those that were judged.
const OTHER_OVERRIDES: [&str; 3] = ["x-original-url", "x-rewrite-url", "x-forwarded-host"];

/// How a request arrived.
#[derive(Clone)]
pub enum Front {
    /// It names its own destination.
    Proxy,
    Tunnel {
        to: Destination,
        is_tls: bool,
    },
}

/// Where a request goes.
#[derive(Clone)]
pub struct Target {
    pub to: Destination,
    pub is_tls: bool,
}

impl Target {
    pub fn of(uri: &Uri) -> std::result::Result<Self, String> {
        let (host, is_tls) = (uri.host().unwrap_or_default().parse()?, uri.scheme_str() == Some("https"));
        let port = uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        Ok(Self { to: Destination { host, port }, is_tls })
    }

    pub fn uri(&self, path: &str) -> Result<Uri> {
        let (scheme, usual_port) = if self.is_tls { ("https", 443) } else { ("http", 80) };
        let place = if self.to.port == usual_port { self.to.host.to_string() } else { self.to.to_string() };
        format!("{scheme}://{place}{path}")
            .parse()
            .map_err(|_| Error::invalid("the request's path is malformed"))
    }
}

impl Connection {
    pub async fn answer(self, front: Front, request: Request<Incoming>) -> Response<Body> {
        let answer = match (locate(&front, &request), front) {
            (Ok(target), Front::Proxy) if request.method() == Method::CONNECT => {
                self.connect(target.to, request).await
            }
            (Ok(target), _) => self.forward(target, request).await,
            (Err(error), _) => Err(error),
        };
        answer.unwrap_or_else(|error| {
            let mut refusal = relay::refusal(&error);
            if self.excess.is_some() {
                refusal.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            refusal
        })
    }

    async fn connect(&self, to: Destination, request: Request<Incoming>) -> Result<Response<Body>> {
        let attempt = Attempt::new(&to, Use::Unknown);
        self.egress.guess_preset(&to, request.headers());
        let mut connection = self.clone();
        connection.defers_refusal =
            self.excess.is_none() && self.egress.is_left_to_cache(&attempt, request.headers());
        if !connection.defers_refusal {
            self.egress.screen(attempt, self.excess.clone()).await?;
        }
        self.egress.tasks.spawn(async move {
            let program = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
            connection.tunnel(Peeked::new(program), to).await
        });
        Ok(Response::new(relay::empty()))
    }

    async fn forward(&self, target: Target, mut request: Request<Incoming>) -> Result<Response<Body>> {
        let (egress, near) = (&self.egress, hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let objection = self.excess.clone().or(check_form(&head, &target.to).err());
        let is_websocket = relay::strip_hop(&mut head.headers);
        let seen = describe(&head, is_websocket || !body.is_end_stream());
        let turn = egress.requests.clone().try_acquire_owned().map_err(|_| {
            Error::limit(format!(
                "this sandbox has {MAX_REQUESTS} requests under way, which is the most. Let some finish"
            ))
        });
        let dialect = match head.version {
            _ if is_websocket => Dialect::Http1,
            Version::HTTP_2 if !target.is_tls => Dialect::Http2,
            _ => Dialect::Any,
        };
        let attempt = Attempt::new(&target.to, Use::Http(seen.clone()));
        egress.guess_preset(&target.to, &head.headers);
        egress.ask_registries_about(&attempt).await;
        let objection = objection.or(turn.as_ref().err().cloned());
        if objection.is_none() && egress.is_left_to_cache(&attempt, &head.headers) {
            return Ok(egress.leave_to_cache(attempt, &head.headers).await);
        }
        let mut request = Request::from_parts(head, relay::boxed(body));
        let Cleared { permit, mask, branches } =
            match egress.clear(&target, seen, &mut request, objection).await {
                Ok(Some(cleared)) => cleared,
                Ok(None) => return Ok(answer_to_probe()),
                Err(refusal) => {
                    // Many programs read no answer until they have sent all that they meant to.
                    let rest = Limited::new(request.into_body(), DRAINED)
                        .into_data_stream()
                        .try_for_each(async |_| Ok(()));
                    let _ = tokio::time::timeout(DRAIN_TIMEOUT, rest).await;
                    return Err(refusal);
                }
            };
        let mut response = egress.send(permit, &target, dialect, request, mask.as_ref()).await?;

        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !(relay::strip_hop(response.headers_mut()) && is_websocket) {
                return Err(Error::unavailable(format!(
                    "{} switched to a protocol that was not asked for",
                    target.to
                )));
            }
            let (far, counted, mask) = (hyper::upgrade::on(&mut response), self.clone(), mask.clone());
            egress.tasks.spawn(async move {
                let ((near, far), _counted) = (relay::upgraded(near, far).await?, counted);
                relay::splice(near, mask::stream(mask, far)).await;
                Some(())
            });
        }
        let (mut head, body) = response.into_parts();
        if relay::has_transfer_coding(&head.headers) {
            return Err(Error::unavailable(format!(
                "{} answered in a transfer coding that was not asked for",
                target.to
            )));
        }
        relay::strip_hop(&mut head.headers);
        head.version = Version::HTTP_11;
        let mut response =
            Response::from_parts(head, egress.follow_push(branches, relay::holding(body, turn)));
        if let Some(mask) = mask {
            response = mask.over(mask::laid_open(response)?);
        }
        // A company's proxy may quote the request on its error page.
        let login = egress.route()?.login_for(&target, dialect);
        if let Some((_, pair)) = login.as_ref().and_then(|login| login.to_str().ok()?.split_once(' ')) {
            response = Mask::new(&[Secret::new(pair)]).over(response);
        }
        Ok(response)
    }
}

impl Egress {
    pub(super) async fn send(
        self: &Arc<Self>,
        permit: Permit<Outbound>,
        target: &Target,
        dialect: Dialect,
        mut request: Request<Body>,
        mask: Option<&Mask>,
    ) -> Result<Response<Incoming>> {
        let Use::Http(seen) = &permit.attempt.kind else {
            return Err(Error::internal("not a request's permit"));
        };
        *request.uri_mut() = target.uri(&seen.target)?;
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        for name in ["host", "expect"].into_iter().chain(OTHER_OVERRIDES) {
            headers.remove(name);
        }
        join_cookies(headers);
        relay::declare_body(&mut request);
        let response = self.upstream.send(self, target, dialect, request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // The program may now send the same again, with its login.
            self.gate.refund(&permit);
            mask.inspect(|_| self.vault.expire());
        }
        self.learn_from(target, seen, &response, mask);
        Ok(response)
    }
}

fn answer_to_probe() -> Response<Body> {
    let mut response = Response::new(relay::empty());
    let kind = HeaderValue::from_static("application/x-git-receive-pack-result");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

fn locate(front: &Front, request: &Request<Incoming>) -> Result<Target> {
    let uri = request.uri();
    let (is_tls, usual_port) = match (front, uri.scheme_str()) {
        (Front::Tunnel { to, is_tls }, _) => return Ok(Target { to: to.clone(), is_tls: *is_tls }),
        (_, Some("http" | "ws")) => (false, Some(80)),
        (_, Some("https" | "wss")) => (true, Some(443)),
        _ => (false, None),
    };
    let unplaced = || {
        Error::invalid("this is a proxy: ask it for a whole http:// URL, or to CONNECT to a host and port")
    };
    let (host, port) =
        Host::with_port(uri.authority().ok_or_else(unplaced)?.as_str()).map_err(Error::invalid)?;
    Ok(Target { to: Destination { host, port: port.or(usual_port).ok_or_else(unplaced)? }, is_tls })
}

/// Every name in a request must be that of its connection, or a shared server could be asked for another site.
fn check_form(head: &Parts, to: &Destination) -> Result<()> {
    let hosts = head.headers.get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
    let agrees = |named: &&str| {
        Host::with_port(named)
            .is_ok_and(|(host, port)| host == to.host && port.is_none_or(|port| port == to.port))
    };
    if let Some(other) =
        hosts.chain(head.uri.authority().map(|named| named.as_str())).find(|named| !agrees(named))
    {
        let other = crate::api::abridged(other, 80);
        return Err(Error::denied(format!(
            "a request to {to} names {other:?} as its host. The two must agree"
        )));
    }
    let method = head.method.as_str().to_ascii_uppercase();
    if ["CONNECT", "TRACE", "TRACK"].contains(&method.as_str()) || !head.uri.path().starts_with('/') {
        return Err(Error::denied(format!("a request to {to} must be for a path, and no CONNECT or TRACE")));
    } else if relay::has_transfer_coding(&head.headers) {
        return Err(Error::denied(format!("a request to {to} may have no transfer coding but `chunked`")));
    }
    Ok(())
}

fn describe(head: &Parts, sends: bool) -> network::Request {
    let overrides = METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
    let methods =
        [head.method.as_str()].into_iter().chain(overrides.map(|method| method.to_str().unwrap_or("?")));
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    network::Request {
        methods: methods.map(|method| method.trim().to_ascii_uppercase()).collect(),
        target: format!("{}{query}", head.uri.path()),
        sends,
        is_query: false,
    }
}

/// HTTP/2 may split them, and HTTP/1 takes one line.
fn join_cookies(headers: &mut HeaderMap) {
    let parts: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let (2.., Ok(joined)) = (parts.len(), HeaderValue::from_bytes(&parts.join(&b"; "[..]))) {
        headers.insert(header::COOKIE, joined);
    }
}
