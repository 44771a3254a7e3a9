//! Keeps other sites' pages out: checks a request's Host and Origin, and adds security headers to the response.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, header};

use super::reply::close_connection;
use crate::api::{self, Error};

const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];
/// Each response gets these unless it has its own. No other page may frame it, embed it or keep a reference to it, and
/// nothing in it runs.
const SECURITY_HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'; sandbox"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

/// How clients reach the server. TLS may be the server's own or a proxy's.
pub enum Scheme {
    Http,
    Https,
}

pub struct Guard {
    hosts: Vec<String>,
    origins: Vec<String>,
    scheme: Scheme,
}

/// Returns a host's name in lower case, without a port or a final dot.
pub fn host_name(text: &str) -> Result<String, &'static str> {
    let authority = text.parse::<Authority>().ok().filter(|_| !text.contains('@'));
    authority
        .map(|found| found.host().trim_end_matches('.').to_lowercase())
        .ok_or("give a name alone, such as agents.example.com")
}

/// Returns a header's value, or `None` if the header is missing, repeated or not text.
pub fn single_header<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name).filter(|_| headers.get_all(name).iter().count() == 1)?.to_str().ok()
}

impl Guard {
    pub fn new(address: SocketAddr, hosts: &[String], origins: &[String], scheme: Scheme) -> Self {
        let own = host_name(&address.to_string()).ok().filter(|_| !address.ip().is_unspecified());
        Self {
            hosts: LOOPBACK.map(String::from).into_iter().chain(own).chain(hosts.to_vec()).collect(),
            origins: origins.iter().map(|origin| origin.trim_end_matches('/').to_lowercase()).collect(),
            scheme,
        }
    }

    /// Returns the server's origin, as the sender of an accepted request knows it.
    pub fn origin(&self, headers: &HeaderMap) -> String {
        let scheme = match self.scheme {
            Scheme::Http => "http",
            Scheme::Https => "https",
        };
        format!("{scheme}://{}", single_header(headers, &header::HOST).unwrap_or_default().to_lowercase())
    }

    /// Checks the Host and Origin headers. A page that a sandbox serves is on loopback too, so an origin must have the
    /// server's own port.
    fn check_host_and_origin(&self, headers: &HeaderMap) -> api::Result<()> {
        let host = single_header(headers, &header::HOST).unwrap_or_default().to_lowercase();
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
            && !single_header(headers, &header::ORIGIN).map(str::to_lowercase).as_ref().is_some_and(is_known)
        {
            return Err(Error::denied(
                "this server takes no request from that Origin. If it should, start it with --allow-origin",
            ));
        }
        Ok(())
    }
}

pub async fn check_request(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let mut response = match guard.check_host_and_origin(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) => close_connection(error.into_response()),
    };
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn passes(host: &str, origin: Option<&str>) -> bool {
        let guard = Guard::new(([127, 0, 0, 1], 7).into(), &[], &[], Scheme::Http);
        let headers = [(header::HOST, host)].into_iter().chain(origin.map(|origin| (header::ORIGIN, origin)));
        guard
            .check_host_and_origin(&headers.map(|(name, value)| (name, value.parse().unwrap())).collect())
            .is_ok()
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
