//! Names the only two commands that a sandbox can have run on an SSH server, and the requests that lead to them.

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Fetch,
    Push,
}

impl Service {
    pub fn command(self) -> &'static str {
        match self {
            Self::Fetch => "git-upload-pack",
            Self::Push => "git-receive-pack",
        }
    }
}

/// One of the four requests of git's smart HTTP protocol.
#[derive(Clone, Copy)]
pub struct GitRequest {
    pub service: Service,
    /// Whether the request asks only for the server's advertisement of its refs or its capabilities.
    pub is_discovery: bool,
}

impl GitRequest {
    /// Returns the request that a path and query end with, and what comes before that ending.
    pub fn split(target: &str) -> Option<(&str, Self)> {
        let both = |service| [true, false].map(|is_discovery| Self { service, is_discovery });
        let mut all = [Service::Fetch, Service::Push].into_iter().flat_map(both);
        all.find_map(|request| Some((target.strip_suffix(&request.ending())?, request)))
    }

    pub fn ending(self) -> String {
        format!("/{}{}", if self.is_discovery { "info/refs?service=" } else { "" }, self.service.command())
    }

    pub fn method(self) -> http::Method {
        if self.is_discovery { http::Method::GET } else { http::Method::POST }
    }

    /// Returns a content type of the service. `part` is `request`, `result` or `advertisement`.
    pub fn content_type(self, part: &str) -> String {
        format!("application/x-{}-{part}", self.service.command())
    }
}
