//! Names where a request goes.

use std::sync::Arc;

use http::Uri;

use super::ssh::program::SshServer;
use crate::api::{Destination, Error, Result};

/// A destination, and how it is reached.
#[derive(Clone)]
pub struct Target {
    pub to: Destination,
    pub is_tls: bool,
    /// This is set if the host's ssh carries the request.
    pub ssh: Option<Arc<SshServer>>,
}

impl Target {
    pub fn new(to: Destination, is_tls: bool) -> Self {
        Self { to, is_tls, ssh: None }
    }

    pub fn of(uri: &Uri) -> std::result::Result<Self, String> {
        let host = uri.host().unwrap_or_default().parse()?;
        let is_tls = uri.scheme_str() == Some("https");
        let port = uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        Ok(Self::new(Destination { host, port }, is_tls))
    }

    pub fn uri(&self, path: &str) -> Result<Uri> {
        let (scheme, usual_port) = if self.is_tls { ("https", 443) } else { ("http", 80) };
        let place = if self.to.port == usual_port { self.to.host.to_string() } else { self.to.to_string() };
        let origin =
            self.ssh.as_ref().map_or_else(|| format!("{scheme}://{place}"), |server| server.origin());
        format!("{origin}{path}").parse().map_err(|_| Error::invalid("the request's path is malformed"))
    }
}
