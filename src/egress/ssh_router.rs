//! Turns a request to the proxy's name for SSH into a request to the remote's real server, for the gate to judge.

use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderMap, HeaderValue};
use http::request::Parts;
use http::{Response, StatusCode};
use http_body_util::Full;
use percent_encoding::utf8_percent_encode;
use tokio::sync::Semaphore;

use super::admission::Admission;
use super::relay::{self, Body};
use super::ssh::bridge::{PROTOCOL_HEADER, VERSION_2};
use super::ssh::remotes::{ENCODED_IN_PATH, PROXY_HOST, SshRemotes};
use super::ssh::service::GitRequest;
use super::target::Target;
use crate::api::{Destination, Error, Host, Result};
use crate::policy::network::{Attempt, Request, TrafficKind};

/// The most runs of `ssh -G` at once.
const MAX_RESOLVING: usize = 4;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(60);
const LFS_REFUSAL: &str = "Git LFS cannot move files over an SSH remote from a sandbox. Have the user fetch or push them on the host, or set lfs.url to the server's HTTPS address";

pub struct SshRouter {
    admission: Arc<Admission>,
    remotes: Arc<SshRemotes>,
    resolving: Semaphore,
}

/// Returns whether a destination is the proxy's name for SSH.
pub fn is_for_ssh(to: &Destination) -> bool {
    matches!(&to.host, Host::Name(name) if name == PROXY_HOST)
}

impl SshRouter {
    pub fn new(admission: Arc<Admission>, remotes: Arc<SshRemotes>) -> Self {
        Self { admission, remotes, resolving: Semaphore::new(MAX_RESOLVING) }
    }

    /// Returns the request's real target, and replaces its path and its headers with the host's own. Otherwise returns
    /// the response that refuses it.
    pub async fn route(
        &self,
        to: &Destination,
        head: &mut Parts,
    ) -> std::result::Result<Target, Response<Body>> {
        let path = head.uri.path().to_owned();
        if path.contains("/info/lfs/locks") {
            // Git LFS takes this for a server without locks, and goes on with a push that has no large files.
            return Err(lfs_response(StatusCode::NOT_IMPLEMENTED));
        } else if path.contains("/info/lfs/") {
            self.record(to, head, Error::denied(LFS_REFUSAL)).await;
            return Err(lfs_response(StatusCode::UNPROCESSABLE_ENTITY));
        }
        match self.rewrite(head).await {
            Ok(target) => Ok(target),
            Err(refusal) => Err(relay::refusal(&self.record(to, head, refusal).await)),
        }
    }

    async fn rewrite(&self, head: &mut Parts) -> Result<Target> {
        let asked = head.uri.path_and_query().map_or("", |asked| asked.as_str());
        let (name, request) = GitRequest::split(asked)
            .filter(|(_, request)| request.method() == head.method)
            .ok_or_else(|| Error::denied("only git's fetches and pushes reach an SSH remote. Use git"))?;
        let program = self.remotes.find(name, request.service)?;
        let policy = self.admission.policy()?;
        if !policy.network.uses_credentials {
            return Err(Error::denied(format!(
                "the user's SSH key is not used, because network.use_credentials is false in {}. Do not work around it",
                policy.source_of("network.use_credentials")
            )));
        }
        let resolve = async {
            let _slot = self.resolving.acquire().await.map_err(Error::internal)?;
            program.resolve().await
        };
        let server = tokio::time::timeout(RESOLVE_TIMEOUT, resolve).await.map_err(|_| {
            Error::unavailable("the host's ssh was too slow to read its settings. Try again")
        })??;
        let target = Target { to: server.to.clone(), is_tls: false, ssh: Some(Arc::new(server)) };
        let repository = utf8_percent_encode(program.url.path.trim_matches('/'), ENCODED_IN_PATH);
        head.uri = format!("/{repository}{}", request.ending()).parse().map_err(Error::internal)?;
        head.headers = plain_headers(request, &head.headers)?;
        Ok(target)
    }

    /// Refuses a request through the gate, so that the refusal is in the audit log and in the next result.
    async fn record(&self, to: &Destination, head: &Parts, refusal: Error) -> Error {
        let request = Request {
            methods: vec![head.method.to_string()],
            target: head.uri.path().into(),
            is_over_ssh: true,
            ..Request::default()
        };
        let act =
            self.admission.outbound(Attempt::new(to, TrafficKind::Http(request)), Some(refusal.clone()));
        self.admission.admit(act).await.err().unwrap_or(refusal)
    }
}

/// Builds the few headers that the inspection and the bridge read, so that both take the request for the same thing.
fn plain_headers(request: GitRequest, sent: &HeaderMap) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    headers.insert(header::CONTENT_TYPE, request.content_type("request").parse().map_err(Error::internal)?);
    for (name, value) in [(PROTOCOL_HEADER, VERSION_2), (header::CONTENT_ENCODING, "gzip")] {
        if sent.get(&name).is_some_and(|found| found == value) {
            headers.insert(name, HeaderValue::from_static(value));
        }
    }
    Ok(headers)
}

/// Git LFS shows a server's message only if it comes in this form.
fn lfs_response(status: StatusCode) -> Response<Body> {
    let message = serde_json::json!({"message": format!("Fumehood: {LFS_REFUSAL}")});
    let mut response = Response::new(relay::boxed(Full::from(message.to_string())));
    *response.status_mut() = status;
    let kind = HeaderValue::from_static("application/vnd.git-lfs+json");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}
