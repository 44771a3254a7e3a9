//! Submits a sandbox's attempts to the gate, and keeps the state that those decisions read and leave behind.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::blocked::BlockedList;
use super::reach::SharedReach;
use super::traffic::Traffic;
use crate::api::{Approval, Blocked, Caller, Code, Effect, Error, Result, SandboxId};
use crate::gate::{Gate, Outbound, Permit, RequestContext};
use crate::policy::network::{Attempt, NetworkAccess};
use crate::policy::{EGRESS, Policy};

/// Each refusal is a line in the audit log, so a loop of refusals is slowed to this pace.
const REFUSAL_PAUSE: Duration = Duration::from_millis(20);

pub struct Admission {
    id: SandboxId,
    pub context: RequestContext,
    gate: Arc<Gate>,
    /// What the sandbox may reach without the user's approvals. [`Self::reach`] adds those.
    pub base_reach: SharedReach,
    pub traffic: Traffic,
    pub blocked: BlockedList,
    user_decisions: AtomicU64,
    /// This lock is held during the pause after a refusal.
    refusal_lock: tokio::sync::Mutex<()>,
}

impl Admission {
    pub fn new(id: SandboxId, context: RequestContext, gate: Arc<Gate>, reach: NetworkAccess) -> Self {
        Self {
            traffic: Traffic::new(id.clone(), context.clone(), gate.audit_log.clone()),
            id,
            context,
            gate,
            base_reach: SharedReach::new(reach),
            blocked: BlockedList::default(),
            user_decisions: AtomicU64::new(0),
            refusal_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn caller(&self) -> &Caller {
        self.context.caller()
    }

    /// Returns the policy as the config files have it now.
    pub fn policy(&self) -> Result<Arc<Policy>> {
        self.context.policy_source.policy(&self.context.project)
    }

    /// Returns what the sandbox may reach, including the hosts that have been approved so far.
    pub fn reach(&self) -> Arc<NetworkAccess> {
        let mut reach = self.base_reach.snapshot();
        for host in self.gate.queue.granted_hosts(&self.id) {
            Arc::make_mut(&mut reach).granted.push(host);
        }
        reach
    }

    /// Counts the attempts whose outcome was the user's to decide.
    pub fn user_decisions(&self) -> u64 {
        self.user_decisions.load(Ordering::Relaxed)
    }

    /// Returns the attempts that are waiting for the user's answer.
    pub fn awaiting_approval(&self) -> Vec<Blocked> {
        let entry = |approval: Approval| {
            let to = approval.effects.first()?.destination()?;
            Some(Blocked {
                host: to.host.to_string(),
                port: Some(to.port),
                reason: approval.held_error().to_string(),
            })
        };
        let approvals = self.gate.queue.awaited_requests(|_, approval| {
            approval.tool == EGRESS && approval.sandbox_id.as_ref() == Some(&self.id)
        });
        approvals.into_iter().filter_map(entry).collect()
    }

    /// Returns whether policy would let the attempt pass. Nothing is recorded, so nothing may be sent on this answer.
    pub fn would_allow(&self, attempt: &Attempt) -> bool {
        self.policy().is_ok_and(|policy| policy.check_egress(&self.reach(), attempt).is_ok())
    }

    /// Returns whether policy would refuse the attempt only because nothing allows it.
    pub fn is_unlisted(&self, attempt: &Attempt) -> bool {
        self.policy().is_ok_and(|policy| policy.is_unlisted(&self.reach(), attempt))
    }

    /// Returns whether a standing approval covers the effect.
    pub fn is_granted(&self, context: &RequestContext, effect: &Effect) -> bool {
        self.gate.is_granted(context, &self.id, effect)
    }

    /// Describes an attempt for the gate. The user cannot be asked about it until the caller gives it an effect.
    pub fn outbound(&self, attempt: Attempt, objection: Option<Error>) -> Outbound {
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

    /// Asks the gate for a permit, and keeps a refusal for the next result.
    pub async fn admit(&self, act: Outbound) -> Result<Permit<Outbound>> {
        let attempt = act.attempt.clone();
        let admitted = self.ask_gate(act).await;
        if let Err(refusal) = &admitted {
            self.blocked.add_refusal(&attempt, refusal);
            self.pause_after_refusal().await;
        }
        admitted
    }

    /// Does as [`Self::admit`], but does not keep a refusal for the next result.
    pub async fn admit_unreported(&self, act: Outbound) -> Result<Permit<Outbound>> {
        let admitted = self.ask_gate(act).await;
        if admitted.is_err() {
            self.pause_after_refusal().await;
        }
        admitted
    }

    /// Gives back the approval that a permit has used, so that the program can try again.
    pub fn refund(&self, permit: &Permit<Outbound>) {
        self.gate.refund(permit);
    }

    async fn ask_gate(&self, mut act: Outbound) -> Result<Permit<Outbound>> {
        let is_outward = act.is_outward;
        let admit = async {
            let context = self.context.with_current_policy()?;
            act.objection = act.objection.take().or_else(|| self.traffic.check_sent(&context.policy).err());
            self.gate.admit(&context, Some(&self.id), act).await
        };
        let admitted = admit.await;
        let is_users_decision = match &admitted {
            Ok(permit) => permit.is_approved || self.needs_grant(permit),
            Err(refusal) => is_outward || refusal.code == Code::ApprovalPending,
        };
        self.user_decisions.fetch_add(is_users_decision.into(), Ordering::Relaxed);
        admitted
    }

    async fn pause_after_refusal(&self) {
        let _guard = self.refusal_lock.lock().await;
        tokio::time::sleep(REFUSAL_PAUSE).await;
    }

    /// Returns whether policy would refuse the attempt without the hosts that the user has approved.
    fn needs_grant(&self, Outbound { reach, attempt, .. }: &Outbound) -> bool {
        let ungranted = || NetworkAccess { granted: Vec::new(), ..NetworkAccess::clone(reach) };
        !reach.granted.is_empty()
            && self.policy().is_ok_and(|policy| policy.check_egress(&ungranted(), attempt).is_err())
    }
}
