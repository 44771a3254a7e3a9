//! The proxy at the gate: putting each attempt to it, and keeping its refusals for the next result.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::Request;
use http::header::{ACCEPT_ENCODING, HeaderValue};

use super::Egress;
use super::credentials::{self, Plan};
use super::exchange::Target;
use super::mask::Mask;
use super::outward::ancestry::Branch;
use super::outward::{Finding, Form, Held, Scene};
use super::relay::{self, Body};
use crate::api::{Approval, Blocked, Code, Error, Result};
use crate::gate::{Outbound, Permit};
use crate::policy::EGRESS;
use crate::policy::network::{self, Attempt, Use};
use crate::util::lock;

/// Refusals that one result tells of.
pub(super) const MAX_BLOCKED: usize = 12;
/// Each refusal is a line in the audit log, so a loop of them is slowed to this pace.
const REFUSAL_PAUSE: Duration = Duration::from_millis(20);

/// A request that has passed the gate.
pub(super) struct Cleared {
    pub permit: Permit<Outbound>,
    /// What must be masked in the answer.
    pub mask: Option<Mask>,
    /// If it is a push, its branches as they will be once the server accepts it.
    pub branches: Vec<Branch>,
}

impl Egress {
    /// What was refused since the last time this was asked, and what is held at this moment.
    pub fn take_blocked(&self) -> Vec<Blocked> {
        let entry = |approval: Approval| {
            let to = approval.effects.first()?.destination()?;
            Some(Blocked {
                host: to.host.to_string(),
                port: Some(to.port),
                reason: approval.held().to_string(),
            })
        };
        let held = self
            .gate
            .queue
            .awaited(|_, approval| approval.tool == EGRESS && approval.sandbox_id.as_ref() == Some(&self.id));
        std::mem::take(&mut *lock(&self.blocked))
            .into_iter()
            .chain(held.into_iter().filter_map(entry))
            .collect()
    }

    /// Whether policy would let it pass. Nothing is recorded, and so nothing may be done on this answer.
    pub(super) fn would_allow(&self, attempt: &Attempt) -> bool {
        self.policy().is_ok_and(|policy| policy.judge(&self.reach(), attempt).is_ok())
    }

    /// Whether policy would refuse it only because nothing allows it.
    pub(super) fn is_unlisted(&self, attempt: &Attempt) -> bool {
        self.policy().is_ok_and(|policy| policy.is_unlisted(&self.reach(), attempt))
    }

    /// An attempt that nobody can be asked about, until it is given an effect.
    pub(super) fn outbound(&self, attempt: Attempt, objection: Option<Error>) -> Outbound {
        Outbound {
            attempt,
            reach: self.reach(),
            credentials: Vec::new(),
            objection,
            effect: None,
            is_outward: false,
            is_last: true,
        }
    }

    pub(super) async fn admit(&self, act: Outbound) -> Result<Permit<Outbound>> {
        let attempt = act.attempt.clone();
        let admitted = self.pass_gate(act).await.inspect_err(|refusal| self.note(&attempt, refusal));
        self.pace(admitted).await
    }

    /// As [`Self::admit`], but a refusal is not kept for `blocked`.
    pub(super) async fn admit_untold(&self, act: Outbound) -> Result<Permit<Outbound>> {
        self.pace(self.pass_gate(act).await).await
    }

    async fn pass_gate(&self, mut act: Outbound) -> Result<Permit<Outbound>> {
        let is_outward = act.is_outward;
        let admit = async {
            let asker = self.asker.afresh()?;
            act.objection = act.objection.take().or_else(|| self.check_sent(&asker.policy).err());
            self.gate.admit(&asker, Some(&self.id), act).await
        };
        let admitted = admit.await;
        let is_referred = match &admitted {
            Ok(permit) => permit.is_approved || self.needs_grant(permit),
            Err(refusal) => is_outward || refusal.code == Code::ApprovalPending,
        };
        self.referred.fetch_add(is_referred.into(), Ordering::Relaxed);
        admitted
    }

    async fn pace(&self, admitted: Result<Permit<Outbound>>) -> Result<Permit<Outbound>> {
        if admitted.is_err() {
            let _turn = self.refusals.lock().await;
            tokio::time::sleep(REFUSAL_PAUSE).await;
        }
        admitted
    }

    fn needs_grant(&self, Outbound { reach, attempt, .. }: &Outbound) -> bool {
        let ungranted = || network::Reach { granted: Vec::new(), ..network::Reach::clone(reach) };
        !reach.granted.is_empty()
            && self.policy().is_ok_and(|policy| policy.judge(&ungranted(), attempt).is_err())
    }

    /// For a name or a connection whose use is not known yet. Nothing leaves, so only a refusal is recorded.
    pub(super) async fn screen(self: &Arc<Self>, attempt: Attempt, objection: Option<Error>) -> Result<()> {
        self.ask_registries_about(&attempt).await;
        if objection.is_none() && self.would_allow(&attempt) {
            return Ok(());
        }
        self.admit(self.outbound(attempt, objection)).await.map(drop)
    }

    /// Passes the gate, and puts the secrets in. `None` is for git's probe, which is not sent.
    pub(super) async fn clear(
        self: &Arc<Self>,
        target: &Target,
        mut seen: network::Request,
        request: &mut Request<Body>,
        objection: Option<Error>,
    ) -> Result<Option<Cleared>> {
        let form = Form::of(&seen, request.headers());
        seen.is_query = form.may_be_query();
        let mut act = self.outbound(Attempt::new(&target.to, Use::Http(seen.clone())), objection);
        let asker = self.asker.afresh().inspect_err(|error| self.note(&act.attempt, error))?;
        let (policy, reach) = (&asker.policy, act.reach.clone());
        let logins = self.survey.findings().logins();
        let credentials = credentials::of_host(policy, &logins, &target.to);
        let is_safe_way = credentials::is_safe_way(policy, &reach, target);
        let plan = Plan::new(&credentials, reach.phase, is_safe_way, &seen, request.headers());
        let mut branches = Vec::new();
        match (&plan, policy.judge_whole(&reach, &act.attempt)) {
            (Ok(plan), Ok(pass)) if act.objection.is_none() => {
                act.credentials = plan.names();
                let scene = Scene {
                    target,
                    request: &seen,
                    credentials: &act.credentials,
                    is_as_user: plan.asks_before_writes(),
                    is_doubted: pass.caution.is_some(),
                    is_granted: &|effect| self.gate.is_granted(&asker, &self.id, effect),
                };
                let _turn = if form == Form::Push { Some(self.assessments.lock().await) } else { None };
                match self.examine(&scene, &form, request.body_mut()).await {
                    Ok(Finding::Probe) => return Ok(None),
                    Ok(Finding::Push(held)) => {
                        let headers = request.headers_mut();
                        // The proxy reads the server's report.
                        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
                        let (effect, after) = self.assess_push(target, headers, held).await?;
                        (act.effect, act.is_outward, branches) = (Some(effect), true, after);
                    }
                    Ok(Finding::Tag { upload, manifest }) => {
                        let effect =
                            self.assess_tag(target, seen.path(), request.headers(), upload, manifest);
                        (act.effect, act.is_outward) = (Some(effect.await), true);
                    }
                    Ok(Finding::Outward { effect, is_last }) => {
                        (act.effect, act.is_outward, act.is_last, seen.is_query) =
                            (Some(effect), true, is_last, false);
                    }
                    Ok(Finding::Ordinary { effect, is_query }) => {
                        (act.effect, seen.is_query) = (effect, is_query)
                    }
                    Err(objection) => act.objection = Some(objection),
                }
                act.attempt.kind = Use::Http(seen);
            }
            // It was not examined, so it must not pass even if the policy changes just now.
            (plan, verdict) => {
                act.objection = act.objection.or(plan.as_ref().err().cloned()).or(verdict.err())
            }
        }
        let permit = self.admit(act).await?;
        let mask = plan?.carry_out(&self.vault, self.asker.caller(), request.headers_mut()).await;
        mask.inspect_err(|error| self.note(&permit.attempt, error))
            .map(|mask| Some(Cleared { permit, mask, branches }))
    }

    async fn examine(&self, scene: &Scene<'_>, form: &Form, body: &mut Body) -> Result<Finding> {
        let mut held =
            Some(Held::new(std::mem::replace(body, relay::empty()), &self.scratch, self.held.clone()));
        let finding = scene.examine(form, &mut held).await;
        if let Some(held) = held {
            *body = held.into_body()?;
        }
        finding
    }

    pub(super) fn note(&self, attempt: &Attempt, refusal: &Error) {
        let reason =
            if refusal.code == Code::ApprovalPending { refusal.to_string() } else { refusal.message.clone() };
        let entry = Blocked { host: attempt.host.to_string(), port: attempt.port, reason };
        let mut blocked = lock(&self.blocked);
        let alike = blocked.iter().filter(|other| other.host == entry.host).count();
        if blocked.len() < MAX_BLOCKED && alike < MAX_BLOCKED / 4 && !blocked.contains(&entry) {
            blocked.push(entry);
        }
    }
}
