//! Sends the HTTP requests that have a permit, both the sandbox's and the proxy's own.

use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, Response, StatusCode, Version};

use super::admission::Admission;
use super::credentials::{self, InjectionPlan};
use super::mask::Mask;
use super::presets::Registries;
use super::relay::{self, Body};
use super::secrets::SecretReader;
use super::ssh::bridge::SshBridge;
use super::target::Target;
use super::upstream::{HttpVersion, Upstream};
use crate::api::{Error, Result};
use crate::gate::{Outbound, Permit};
use crate::policy::network::{self, Attempt, TrafficKind};

/// Some servers take the host or the path from these headers, in place of the host and path that were judged.
const TARGET_OVERRIDES: [&str; 3] = ["x-original-url", "x-rewrite-url", "x-forwarded-host"];

pub struct HttpClient {
    admission: Arc<Admission>,
    upstream: Arc<Upstream>,
    secrets: Arc<SecretReader>,
    registries: Arc<Registries>,
    ssh: SshBridge,
}

impl HttpClient {
    pub fn new(
        admission: Arc<Admission>,
        upstream: Arc<Upstream>,
        secrets: Arc<SecretReader>,
        registries: Arc<Registries>,
        ssh: SshBridge,
    ) -> Self {
        Self { admission, upstream, secrets, registries, ssh }
    }

    /// Sends a request to the path that its permit names.
    pub async fn send(
        &self,
        permit: Permit<Outbound>,
        target: &Target,
        version: HttpVersion,
        mut request: Request<Body>,
        mask: Option<&Mask>,
    ) -> Result<Response<Body>> {
        if let Some(server) = &target.ssh {
            return self.ssh.send(permit, server, request).await;
        }
        let TrafficKind::Http(seen) = &permit.attempt.kind else {
            return Err(Error::internal("not a request's permit"));
        };
        *request.uri_mut() = target.uri(&seen.target)?;
        *request.version_mut() = Version::HTTP_11;
        let headers = request.headers_mut();
        for name in ["host", "expect"].into_iter().chain(TARGET_OVERRIDES) {
            headers.remove(name);
        }
        join_cookies(headers);
        relay::declare_body(&mut request);
        let response = self.upstream.send(target, version, request).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // The program may now send the same request again, with its login.
            self.admission.refund(&permit);
            if mask.is_some() {
                self.secrets.expire();
            }
        }
        self.registries.learn_from(target, seen, &response, mask);
        Ok(response.map(relay::boxed))
    }

    /// Sends a read of the proxy's own, if the sandbox could send the same request without approval.
    pub async fn query(&self, target: &Target, mut request: Request<Body>) -> Option<Response<Body>> {
        let seen = network::Request {
            methods: vec![request.method().to_string()],
            target: request.uri().to_string(),
            sends_data: request.method() == Method::POST,
            is_query: request.method() == Method::POST,
            is_over_ssh: target.ssh.is_some(),
        };
        let act = self.admission.outbound(Attempt::new(&target.to, TrafficKind::Http(seen.clone())), None);
        let policy = self.admission.policy().ok()?;
        let logins = self.registries.presets().logins();
        policy
            .check_egress_with_general_rules(&act.reach, &act.attempt)
            .ok()
            .filter(|pass| pass.ask_rule.is_none())?;
        let known = credentials::of_target(&policy, &logins, target);
        let is_secure_path = credentials::is_secure_path(&policy, &act.reach, target);
        let plan =
            InjectionPlan::new(&known, act.reach.phase, is_secure_path, &seen, request.headers()).ok()?;
        let permit =
            self.admission.admit_unreported(Outbound { credentials: plan.names(), ..act }).await.ok()?;
        let mask = plan.apply(&self.secrets, self.admission.caller(), request.headers_mut()).await.ok()?;
        self.send(permit, target, HttpVersion::Any, request, mask.as_ref()).await.ok()
    }

    /// Returns the `Proxy-Authorization` header that a request to `target` carries for the upstream proxy.
    pub fn proxy_login(&self, target: &Target, version: HttpVersion) -> Result<Option<HeaderValue>> {
        if target.ssh.is_some() { Ok(None) } else { self.upstream.proxy_login(target, version) }
    }
}

/// Joins the cookies into one header. HTTP/2 may split them, but HTTP/1 takes only one line.
fn join_cookies(headers: &mut HeaderMap) {
    let parts: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if let (2.., Ok(joined)) = (parts.len(), HeaderValue::from_bytes(&parts.join(&b"; "[..]))) {
        headers.insert(header::COOKIE, joined);
    }
}
