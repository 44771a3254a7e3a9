//! What every request must pass: its Host and Origin, then its token, then its size.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use http_body_util::BodyExt;

use super::{MAX_MESSAGE, Options, refusal};
use crate::api::{self, Error};

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];
const BODY_PATIENCE: Duration = Duration::from_secs(60);
/// How long the rest of an oversized body is read. A client that is cut off in mid-send never sees the answer.
const DRAINED_FOR: Duration = Duration::from_secs(2);

pub struct Guard {
    hosts: Vec<String>,
    origins: Vec<String>,
    /// Hashes compare in constant time.
    token: blake3::Hash,
}

/// In lower case, without a port or a final dot.
pub fn host_name(text: &str) -> Result<String, &'static str> {
    let authority = text.parse::<Authority>().ok().filter(|_| !text.contains('@'));
    authority
        .map(|found| found.host().trim_end_matches('.').to_lowercase())
        .ok_or("give a name alone, such as agents.example.com")
}

/// `None` if it is there twice, or is not text.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name).filter(|_| headers.get_all(name).iter().count() == 1)?.to_str().ok()
}

impl Guard {
    pub fn new(options: &Options, token: &str) -> Self {
        let own =
            host_name(&options.listen.to_string()).ok().filter(|_| !options.listen.ip().is_unspecified());
        Self {
            hosts: LOOPBACK
                .map(String::from)
                .into_iter()
                .chain(own)
                .chain(options.allow_host.clone())
                .collect(),
            origins: options
                .allow_origin
                .iter()
                .map(|origin| origin.trim_end_matches('/').to_lowercase())
                .collect(),
            token: blake3::hash(token.as_bytes()),
        }
    }

    /// A page that a sandbox serves is on loopback too, so an origin must have this very port.
    fn check_place(&self, headers: &HeaderMap) -> api::Result<()> {
        let host = only(headers, &header::HOST).unwrap_or_default().to_lowercase();
        if !host_name(&host).is_ok_and(|name| self.hosts.contains(&name)) {
            return Err(Error::denied(
                "this server does not go by that Host. If it should, start it with --allow-host",
            ));
        }
        let is_known = |origin: &String| {
            self.origins.contains(origin)
                || ["http", "https"].iter().any(|scheme| *origin == format!("{scheme}://{host}"))
        };
        if headers.contains_key(header::ORIGIN)
            && !only(headers, &header::ORIGIN).map(str::to_lowercase).as_ref().is_some_and(is_known)
        {
            return Err(Error::denied(
                "this server takes no request from that Origin. If it should, start it with --allow-origin",
            ));
        }
        Ok(())
    }

    fn has_token(&self, headers: &HeaderMap) -> bool {
        let given = only(headers, &header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        given.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && blake3::hash(token.trim().as_bytes()) == self.token
        })
    }
}

pub async fn screen(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    match guard.check_place(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) => closing(refusal(StatusCode::FORBIDDEN, error)),
    }
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    if !guard.has_token(request.headers()) {
        let error = Error::denied(
            "the token is missing or wrong. Send `Authorization: Bearer TOKEN`, with the one that `fumehood serve` named",
        );
        let mut response = closing(refusal(StatusCode::UNAUTHORIZED, error));
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"fumehood\""));
        return response;
    }
    let (parts, mut body) = request.into_parts();
    match tokio::time::timeout(BODY_PATIENCE, gather(&mut body)).await {
        Ok(Ok(Some(bytes))) => next.run(Request::from_parts(parts, bytes.into())).await,
        Ok(Ok(None)) => {
            if !parts.headers.contains_key(header::EXPECT) {
                let _ = tokio::time::timeout(DRAINED_FOR, async {
                    while let Some(Ok(_)) = body.frame().await {}
                })
                .await;
            }
            let error = Error::limit(format!(
                "the message is over the limit of {} MiB. Send less at once",
                MAX_MESSAGE >> 20
            ));
            closing(refusal(StatusCode::PAYLOAD_TOO_LARGE, error))
        }
        Ok(Err(_)) | Err(_) => closing(refusal(
            StatusCode::REQUEST_TIMEOUT,
            Error::invalid("the body did not arrive whole. Send it again"),
        )),
    }
}

/// `None` if it is too large.
async fn gather(body: &mut Body) -> Result<Option<Vec<u8>>, axum::Error> {
    let mut bytes = Vec::new();
    while bytes.len() as u64 + body.size_hint().lower() <= MAX_MESSAGE as u64 {
        match body.frame().await.transpose()? {
            Some(frame) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
            None => return Ok(Some(bytes)),
        }
    }
    Ok(None)
}

/// So that a stranger holds no connection.
fn closing(mut response: Response) -> Response {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn passes(host: &str, origin: Option<&str>) -> bool {
        let guard =
            Guard { hosts: LOOPBACK.map(String::from).into(), origins: Vec::new(), token: blake3::hash(b"") };
        let headers = [(header::HOST, host)].into_iter().chain(origin.map(|origin| (header::ORIGIN, origin)));
        guard.check_place(&headers.map(|(name, value)| (name, value.parse().unwrap())).collect()).is_ok()
    }

    #[test]
    fn only_its_own_origin_passes() {
        assert!(passes("LOCALHOST:80", None) && passes("[::1]:7", Some("http://[::1]:7")));
        for origin in ["null", "", "http://localhost:8", "http://localhost", "http://localhost:7.example.com"]
        {
            assert!(!passes("localhost:7", Some(origin)), "{origin}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_that_only_holds_loopbacks_is_foreign(before in "([a-z]{1,3}[.@-]?)?", own in r"localhost|127\.0\.0\.1", after in "([.@-][a-z]{1,3})?") {
            prop_assert_eq!(passes(&format!("{before}{own}{after}:7"), None), before.is_empty() && after.is_empty());
        }
    }
}
