//! Names where a request goes.

use http::Uri;

use crate::api::{Destination, Error, Result};

/// A destination, and whether it is reached over TLS.
#[derive(Clone)]
pub struct Target {
    pub to: Destination,
    pub is_tls: bool,
}

impl Target {
    pub fn of(uri: &Uri) -> std::result::Result<Self, String> {
        let host = uri.host().unwrap_or_default().parse()?;
        let is_tls = uri.scheme_str() == Some("https");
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
