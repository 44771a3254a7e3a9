//! Authorizes one HTTP request: inspects what it would do, gets its permit from the gate, and adds its credentials.

use std::path::PathBuf;
use std::sync::Arc;

use http::Request;
use http::header::{ACCEPT_ENCODING, HeaderValue};
use tokio::sync::Semaphore;

use super::admission::Admission;
use super::agent::{self, AgentRoutes};
use super::client::HttpClient;
use super::credentials::{self, InjectionPlan};
use super::inspect::{Inspection, Inspector, MAX_SPOOLED, RequestKind, SpooledBody};
use super::mask::Mask;
use super::overwrites::{OverwriteChecker, PendingPush};
use super::presets::Registries;
use super::relay::{self, Body};
use super::secrets::SecretReader;
use super::target::Target;
use crate::api::{Error, Result};
use crate::gate::{Outbound, Permit};
use crate::policy::network::{self, Attempt, TrafficKind};

/// A request that has passed the gate.
pub struct Authorized {
    pub permit: Permit<Outbound>,
    /// The secrets that must be masked in the response.
    pub mask: Option<Mask>,
    /// The branches to record when the server accepts the request, if the request is a push.
    pub push: Option<PendingPush>,
}

pub struct Authorizer {
    admission: Arc<Admission>,
    registries: Arc<Registries>,
    secrets: Arc<SecretReader>,
    pub agent: AgentRoutes,
    overwrites: OverwriteChecker,
    spool_folder: PathBuf,
    /// This semaphore has a permit for each byte that the sandbox's requests may still spool.
    spool_quota: Arc<Semaphore>,
    /// This lock is held while a push is unpacked and assessed, which bounds the memory that pushes take.
    push_lock: tokio::sync::Mutex<()>,
}

impl Authorizer {
    pub fn new(
        admission: Arc<Admission>,
        client: Arc<HttpClient>,
        registries: Arc<Registries>,
        secrets: Arc<SecretReader>,
        agent: AgentRoutes,
        spool_folder: PathBuf,
    ) -> Self {
        Self {
            admission,
            registries,
            secrets,
            agent,
            overwrites: OverwriteChecker::new(client),
            spool_folder,
            spool_quota: Arc::new(Semaphore::new(MAX_SPOOLED)),
            push_lock: tokio::sync::Mutex::default(),
        }
    }

    /// Takes the request through the gate, and puts its secrets in. Returns `None` for git's probe, which is not sent.
    pub async fn authorize(
        &self,
        target: &Target,
        mut seen: network::Request,
        request: &mut Request<Body>,
        objection: Option<Error>,
    ) -> Result<Option<Authorized>> {
        let admission = &self.admission;
        let kind = RequestKind::of(&seen, request.headers());
        seen.is_query = kind.may_be_query();
        let mut act =
            admission.outbound(Attempt::new(&target.to, TrafficKind::Http(seen.clone())), objection);
        let context = admission
            .context
            .with_current_policy()
            .inspect_err(|error| admission.blocked.add_refusal(&act.attempt, error))?;
        let policy = &context.policy;
        let reach = act.reach.clone();
        let logins = self.registries.presets().logins();
        let credentials = credentials::of_target(policy, &logins, target);
        let is_secure_path = credentials::is_secure_path(policy, &reach, target);
        let plan = InjectionPlan::new(&credentials, reach.phase, is_secure_path, &seen, request.headers());
        let mut push = None;
        match (&plan, policy.check_egress_with_general_rules(&reach, &act.attempt)) {
            (Ok(plan), Ok(pass)) if act.objection.is_none() => {
                act.credentials = plan.names();
                let inspector = Inspector {
                    target,
                    request: &seen,
                    credentials: &act.credentials,
                    asks_before_writes: plan.asks_before_writes(),
                    rule_asks: pass.ask_rule.is_some(),
                    is_granted: &|effect| admission.is_granted(&context, effect),
                };
                let _guard = if kind == RequestKind::Push { Some(self.push_lock.lock().await) } else { None };
                match self.inspect(&inspector, &kind, request).await {
                    Ok(Inspection::Probe) => return Ok(None),
                    Ok(Inspection::Push(spooled)) => {
                        let headers = request.headers_mut();
                        // The proxy reads the server's report.
                        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
                        let (effect, pending) = self.overwrites.assess_push(target, headers, spooled).await?;
                        act.effect = Some(effect);
                        act.is_outward = true;
                        push = Some(pending);
                    }
                    Ok(Inspection::Tag { upload, manifest }) => {
                        let effect = self.overwrites.assess_tag(
                            target,
                            seen.path(),
                            request.headers(),
                            upload,
                            manifest,
                        );
                        act.effect = Some(effect.await);
                        act.is_outward = true;
                    }
                    Ok(Inspection::NeedsApproval { effect, is_last }) => {
                        act.effect = Some(effect);
                        act.is_outward = true;
                        act.is_last = is_last;
                        seen.is_query = false;
                    }
                    Ok(Inspection::Ordinary { effect, is_query }) => {
                        act.effect = effect;
                        seen.is_query = is_query;
                    }
                    Err(objection) => act.objection = Some(objection),
                }
                act.attempt.kind = TrafficKind::Http(seen);
            }
            // The request was not inspected, so it must not pass even if the policy changes just now.
            (plan, verdict) => {
                act.objection = act.objection.or(plan.as_ref().err().cloned()).or(verdict.err())
            }
        }
        let permit = admission.admit(act).await?;
        let mask = plan?.apply(&self.secrets, admission.caller(), request.headers_mut()).await;
        mask.inspect_err(|error| admission.blocked.add_refusal(&permit.attempt, error))
            .map(|mask| Some(Authorized { permit, mask, push }))
    }

    /// Inspects the body, and puts a body with the same content back in its place.
    async fn inspect(
        &self,
        inspector: &Inspector<'_>,
        kind: &RequestKind,
        request: &mut Request<Body>,
    ) -> Result<Inspection> {
        if self.agent.is_checked(&inspector.target.to, inspector.request) {
            let spooled = self.take_body(request);
            let (body, verdict) = agent::check_request(request.headers(), spooled).await?;
            *request.body_mut() = body;
            verdict?;
        }
        let mut spooled = Some(self.take_body(request));
        let inspection = inspector.inspect(kind, &mut spooled).await;
        if let Some(spooled) = spooled {
            *request.body_mut() = spooled.into_body()?;
        }
        inspection
    }

    fn take_body(&self, request: &mut Request<Body>) -> SpooledBody {
        let body = std::mem::replace(request.body_mut(), relay::empty());
        SpooledBody::new(body, &self.spool_folder, self.spool_quota.clone())
    }
}
