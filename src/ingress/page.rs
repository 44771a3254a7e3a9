//! Decides what a browser may ask of an exposed port, and where the page that it gets may send anything.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use url::Url;

use crate::api::{self, Destination, Error, Host, HostPattern, Result};

/// Each of these headers would have the browser call a host that no policy of a page covers.
const REPORTING_HEADERS: [&str; 5] = [
    "nel",
    "report-to",
    "reporting-endpoints",
    "content-security-policy-report-only",
    "connection-allowlist-report-only",
];
const CONNECTION_ALLOWLIST: HeaderName = HeaderName::from_static("connection-allowlist");

/// What a sandbox's pages may reach.
#[derive(Default)]
pub struct PageReach {
    /// The hosts that the sandbox may send anything to.
    pub hosts: Vec<HostPattern>,
    /// The host name in the URLs of the sandbox's exposed ports.
    pub own_host: String,
    /// The sandbox's exposed ports on the host's loopback.
    pub own_ports: Vec<u16>,
    /// The user has chosen to open the pages in a browser that cannot keep them to this reach.
    pub is_unconfined_allowed: bool,
}

fn loopback_port(authority: &str) -> Option<Option<u16>> {
    Host::with_port(authority).ok().filter(|(host, _)| host.is_loopback()).map(|(_, port)| port)
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

impl PageReach {
    fn is_own_origin(&self, origin: &str) -> bool {
        let port = origin.strip_prefix("http://").and_then(loopback_port).flatten();
        port.is_some_and(|port| self.own_ports.contains(&port))
    }

    /// Returns whether a request has the host name that `expose` returned.
    pub fn is_named_by(&self, headers: &HeaderMap) -> bool {
        let name = text(headers, "host").and_then(|authority| authority.rsplit_once(':'));
        name.is_some_and(|(name, _)| blake3::hash(name.as_bytes()) == blake3::hash(self.own_host.as_bytes()))
    }

    /// Refuses another site's request. Any page that the user has open can aim their browser at a loopback port.
    pub fn check_request(&self, headers: &HeaderMap) -> Result<()> {
        let text = |name| text(headers, name);
        let is_own_origin = text("origin")
            .map(|origin| self.is_own_origin(origin) || origin.strip_prefix("http://") == text("host"));
        let is_navigation = text("sec-fetch-dest") == Some("document");
        // To a browser every port of loopback is the same site, and another user may serve a page on one.
        let is_from_own_page = match text("sec-fetch-site") {
            Some("cross-site") => false,
            Some("same-site") => text("referer")
                .and_then(|page| Url::parse(page).ok())
                .is_some_and(|page| self.is_own_origin(&page.origin().ascii_serialization())),
            _ => true,
        };
        let refusal = if text("host").and_then(loopback_port).is_none() {
            "this port answers only to 127.0.0.1 and localhost"
        } else if !is_own_origin.unwrap_or(is_from_own_page || is_navigation) {
            "another site's page may not call a sandbox"
        } else if headers.contains_key("service-worker") {
            "a sandbox may not leave a service worker in the browser"
        } else {
            return Ok(());
        };
        Err(Error::denied(refusal))
    }

    /// Refuses a redirect to a host that the sandbox cannot reach, since it could carry anything there. `authority`
    /// is the request's.
    pub fn check_redirect(&self, authority: &str, headers: &HeaderMap) -> Result<()> {
        let own = Url::parse(&format!("http://{authority}/")).map_err(Error::invalid)?;
        for location in headers.get_all(header::LOCATION) {
            let target = own.join(&String::from_utf8_lossy(location.as_bytes())).map_err(Error::invalid)?;
            let is_allowed = |to: Destination| self.hosts.iter().any(|host| host.allows(&to));
            if target.origin() != own.origin()
                && !self.is_own_origin(&target.origin().ascii_serialization())
                && !Destination::of_url(&target).is_some_and(is_allowed)
            {
                return Err(Error::denied(format!(
                    "the sandbox's server redirects to {}, which the sandbox may not reach. Add that host to network.allow",
                    api::quoted(&api::abridged(&target.origin().ascii_serialization(), 200))
                )));
            }
        }
        Ok(())
    }

    /// Adds the headers that keep a page to this reach, and removes those that would let it past.
    pub fn confine(&self, headers: &mut HeaderMap) {
        for name in REPORTING_HEADERS {
            headers.remove(name);
        }
        for (_, own) in headers.iter_mut().filter(|(name, _)| *name == header::CONTENT_SECURITY_POLICY) {
            *own = without_reports(own);
        }
        let sources = self.origins(&["https", "http", "wss", "ws"]).join(" ");
        let policy = format!(
            "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob: {sources}; form-action 'self' {sources}"
        );
        // A browser keeps to this policy and to any of the site's own.
        let policy = policy.try_into().unwrap_or(HeaderValue::from_static("default-src 'none'"));
        headers.append(header::CONTENT_SECURITY_POLICY, policy);
        // Unlike that policy, this list covers navigation and WebRTC. Redirects have been checked here.
        let patterns =
            String::from_iter(self.origins(&["https", "http"]).iter().map(|origin| format!(" \"{origin}\"")));
        let list = format!("(response-origin{patterns});redirects=allow");
        headers.insert(CONNECTION_ALLOWLIST, list.try_into().unwrap_or(HeaderValue::from_static("()")));
        headers.insert(header::X_DNS_PREFETCH_CONTROL, HeaderValue::from_static("off"));
    }

    fn origins(&self, schemes: &[&str]) -> Vec<String> {
        let outside =
            self.hosts.iter().flat_map(|host| schemes.iter().map(move |scheme| format!("{scheme}://{host}")));
        let plain = schemes.iter().filter(|scheme| matches!(**scheme, "http" | "ws"));
        let own = self
            .own_ports
            .iter()
            .flat_map(|port| plain.clone().map(move |scheme| format!("{scheme}://{}:{port}", self.own_host)));
        outside.chain(own).collect()
    }
}

/// Removes `report-uri` from a policy, because a browser posts reports to whatever host that directive names.
fn without_reports(policy: &HeaderValue) -> HeaderValue {
    let directives = policy.to_str().unwrap_or_default().split_inclusive([';', ',']);
    let kept: String =
        directives.filter(|directive| !directive.to_ascii_lowercase().contains("report-uri")).collect();
    kept.try_into().unwrap_or(HeaderValue::from_static(""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach() -> PageReach {
        let hosts = vec![serde_json::from_str(r#""*.example.com""#).unwrap()];
        PageReach {
            hosts,
            own_host: "4f1c09.localhost".into(),
            own_ports: vec![4000, 4001],
            ..PageReach::default()
        }
    }

    fn with(name: HeaderName, value: &'static str) -> HeaderMap {
        HeaderMap::from_iter([(name, HeaderValue::from_static(value))])
    }

    #[test]
    fn a_redirect_leads_only_where_the_sandbox_may_go() {
        let passes = |target| reach().check_redirect("localhost:9", &with(header::LOCATION, target)).is_ok();
        for target in
            ["/login?a=b", "next", "http://localhost:9/", "http://127.0.0.1:4001/", "https://id.example.com/"]
        {
            assert!(passes(target), "{target}");
        }
        for target in [
            "https://other.test/?data",
            "//other.test",
            r"/\other.test",
            "http://127.0.0.1:22/",
            "https://id.example.com:8443/",
            "https://id.example.com@other.test/",
            "vscode://file/a",
        ] {
            assert!(!passes(target), "{target}");
        }
    }

    #[test]
    fn a_secret_host_name_is_told_from_any_other_name_of_loopback() {
        let own = with(header::HOST, "4f1c09.localhost:4000");
        assert!(reach().is_named_by(&own) && reach().check_request(&own).is_ok());
        for other in ["127.0.0.1:4000", "localhost:4000", "4f1c0a.localhost:4000"] {
            assert!(!reach().is_named_by(&with(header::HOST, other)), "{other}");
        }
    }
}
