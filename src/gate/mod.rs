//! The one place where an act is allowed, put to the user or refused, and recorded whichever it is.
//!
//! Code that acts takes a [`Permit`], which only this module can make, so a forgotten check does not
//! compile. The record is written first: if it cannot be, the act does not happen. Every refusal is
//! weighed before any approval, and again after the wait for one.

mod acts;
mod asker;
mod audit;
mod ledger;
mod queue;
mod request;
#[cfg(test)]
pub mod tests;

use std::path::Path;
use std::sync::Arc;

use tokio::time::Instant;

pub use self::acts::{
    Act, Admission, Build, Delivery, Equip, History, Import, Launch, Outbound, Pull, Remove, Undo,
};
pub use self::asker::{Asker, Patience, Patron};
pub use self::audit::{Log, Written};
pub use self::ledger::{Ledger, Listener};
use self::queue::Petition;
pub use self::queue::{Queue, unknown};
use crate::api::audit::{Decision, Event};
use crate::api::{self, ApprovalId, Digest, Effect, Error, Extent, Grant, Result, SandboxId};
use crate::policy::Caution;
pub use crate::policy::secret_text::has_token;
use crate::store::Store;

/// An act that may go ahead, and that the audit log holds. It owns the arguments that were checked.
#[must_use]
pub struct Permit<A> {
    act: A,
    /// The number of its record.
    pub call: u64,
    pub is_approved: bool,
    redeemed: Option<ApprovalId>,
}

impl<A> Permit<A> {
    pub fn into_inner(self) -> A {
        self.act
    }
}

impl<A> std::ops::Deref for Permit<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.act
    }
}

/// What policy leaves to the user.
#[derive(Default)]
pub struct Doubts {
    pub effects: Vec<Effect>,
    pub caution: Option<Caution>,
}

enum Standing {
    /// With what stood in for the user's answer, and the approval that this used up.
    Clear(Vec<String>, Option<ApprovalId>),
    Doubtful(Petition),
}

pub struct Gate {
    pub ledger: Arc<Ledger>,
    pub queue: Arc<Queue>,
}

impl Gate {
    pub fn open(audit_folder: &Path, store: Arc<Store>, listener: Listener) -> Result<Self> {
        let unusable =
            |error| Error::unavailable(format!("cannot set up {}: {error}", audit_folder.display()));
        let ledger = Arc::new(Ledger::open(audit_folder, listener).map_err(unusable)?);
        Ok(Self { queue: Queue::open(ledger.clone(), store)?, ledger })
    }

    /// `sandbox` is the one that the act is in, or would make.
    pub async fn admit<A: Act>(
        &self,
        asker: &Asker,
        sandbox: Option<&SandboxId>,
        act: A,
    ) -> Result<Permit<A>> {
        let (mut asker, since) = (asker.clone(), Instant::now());
        loop {
            let record = |decision, refusal, approvals| {
                self.record(&asker, sandbox, &act, decision, refusal, approvals)
            };
            match self.weigh(&asker, sandbox.filter(|_| A::IS_IN_SANDBOX), &act) {
                Err(refusal) => return record(Decision::Deny, Some(&refusal), Vec::new()).and(Err(refusal)),
                Ok(Standing::Clear(approvals, redeemed)) => {
                    let (is_approved, call) =
                        (!approvals.is_empty(), record(Decision::Allow, None, approvals)?);
                    return Ok(Permit { act, call, is_approved, redeemed });
                }
                Ok(Standing::Doubtful(petition)) => {
                    record(Decision::Ask, None, Vec::new())?;
                    self.queue.ask(&asker, petition, since).await?;
                }
            }
            asker = asker.afresh()?;
        }
    }

    /// For an act on what does not exist. It is on record, nobody is asked, and policy's refusal comes first.
    pub fn refuse<A: Act>(&self, asker: &Asker, act: &A, cause: Error) -> Error {
        let refusal = doubts(asker, act).err().unwrap_or(cause);
        self.record(asker, None, act, Decision::Deny, Some(&refusal), Vec::new()).err().unwrap_or(refusal)
    }

    /// The act came to nothing, so the same may be tried again without a second question.
    pub fn refund<A>(&self, permit: &Permit<A>) {
        if let Some(Err(error)) = permit.redeemed.as_ref().map(|id| self.queue.refund(id)) {
            tracing::warn!(%error, "an unused approval was not given back");
        }
    }

    /// Whether such an effect would pass unasked, whatever its details. Nothing may be done on this answer.
    pub fn is_granted(&self, asker: &Asker, sandbox: &SandboxId, effect: &Effect) -> bool {
        let standing = self.standing(asker, Some(sandbox), false);
        let grants = effect.grants();
        !grants.is_empty() && grants.iter().all(|grant| standing.iter().any(|(known, _)| known == grant))
    }

    /// Each grant, with what gave it.
    fn standing(&self, asker: &Asker, sandbox: Option<&SandboxId>, is_managed: bool) -> Vec<(Grant, String)> {
        let for_life = sandbox
            .into_iter()
            .flat_map(|id| self.queue.grants(id))
            .map(|(grant, id)| (grant, id.to_string()));
        let always =
            asker.policy.grants.iter().filter(|_| !is_managed).map(|grant| (grant.clone(), "config".into()));
        for_life.chain(always).collect()
    }

    fn weigh<A: Act>(&self, asker: &Asker, sandbox: Option<&SandboxId>, act: &A) -> Result<Standing> {
        let Doubts { mut effects, caution } = doubts(asker, act)?;
        let Some(first) = effects.first() else {
            return match act.change_outside().filter(|_| asker.patience == Patience::NeverAsks) {
                Some(change) => Err(Error::pending(format!(
                    "a replay does not repeat {change}, since that may change something outside"
                ))),
                None => Ok(Standing::Clear(Vec::new(), None)),
            };
        };
        if asker.patience == Patience::NeverAsks {
            return Err(Error::pending(format!(
                "a replay has no approval to {}",
                api::abridged(&first.to_string(), 400)
            )));
        }
        let is_managed = caution.as_ref().is_some_and(|caution| caution.is_managed);
        let (standing, mut approvals) = (self.standing(asker, sandbox, is_managed), Vec::new());
        effects.retain(|effect| {
            let find = |grant| standing.iter().find(|(known, _)| *known == grant).map(|(_, by)| by.clone());
            let by = effect.grants().into_iter().map(find).collect::<Option<Vec<_>>>();
            by.filter(|by| !by.is_empty()).map(|by| approvals.extend(by)).is_none()
        });
        approvals.dedup();
        if effects.is_empty() {
            return Ok(Standing::Clear(approvals, None));
        }
        let petition = petition(asker, sandbox, act, Doubts { effects, caution })?;
        Ok(match self.queue.redeem(&petition)? {
            Some(id) => Standing::Clear([approvals, vec![id.to_string()]].concat(), Some(id)),
            None => Standing::Doubtful(petition),
        })
    }

    /// It comes before the act's own record, which may hold them already.
    fn learn_secrets(&self, asker: &Asker, act: &impl Act) {
        let (redactor, project, policy) = (&self.ledger.redactor, asker.project_name(), &asker.policy);
        let of_services = policy.services.values().map(|service| &service.env);
        of_services.chain([&policy.env]).chain(act.env()).for_each(|env| redactor.learn_env(&project, env));
        act.script().inspect(|script| redactor.learn_command(&project, script));
    }

    fn record<A: Act>(
        &self,
        asker: &Asker,
        sandbox: Option<&SandboxId>,
        act: &A,
        decision: Decision,
        refusal: Option<&Error>,
        approvals: Vec<String>,
    ) -> Result<u64> {
        let (door, tool, arguments) = (asker.caller().door, A::TOOL.into(), Box::new(act.arguments()));
        let refusal = refusal.map(Error::to_string);
        self.learn_secrets(asker, act);
        self.ledger.record(
            asker,
            sandbox,
            Event::Call { door, tool, arguments, decision, refusal, approvals },
        )
    }
}

fn doubts<A: Act>(asker: &Asker, act: &A) -> Result<Doubts> {
    let facts = act.facts();
    let respelled = facts.path.zip(asker.workdir.as_deref()).and_then(|(path, workdir)| {
        path.respelled(workdir, crate::api::WORKDIR).or_else(|| path.respelled(crate::api::WORKDIR, workdir))
    });
    let facts = crate::policy::Facts { same_path: respelled.as_ref(), ..facts };
    let mut doubts = Doubts { caution: asker.policy.rules.check(A::TOOL, facts)?, effects: Vec::new() };
    act.check(&asker.policy, &mut doubts)?;
    if doubts.caution.is_some() {
        doubts.effects.extend(act.as_effect().filter(|effect| !doubts.effects.contains(effect)));
    }
    Ok(doubts)
}

fn petition<A: Act>(
    asker: &Asker,
    sandbox: Option<&SandboxId>,
    act: &A,
    Doubts { effects, caution }: Doubts,
) -> Result<Petition> {
    let is_host = sandbox.is_some() && effects.iter().all(|effect| matches!(effect, Effect::Host { .. }));
    let may_stay = caution.as_ref().is_none_or(|caution| !caution.is_managed)
        && effects.iter().flat_map(Effect::grants).all(|grant| asker.policy.ceiling.has_room_for(&grant));
    let can_stand = effects.iter().all(Effect::can_stand);
    let choices = [
        (Extent::Once, !is_host),
        (Extent::Sandbox, can_stand && sandbox.is_some()),
        (Extent::Always, can_stand && may_stay),
    ];
    let mut choices =
        Vec::from_iter(choices.into_iter().filter_map(|(extent, is_offered)| is_offered.then_some(extent)));
    let rest = Vec::from_iter(effects.iter().filter(|effect| !effect.is_remembered()).cloned());
    if rest.is_empty() {
        choices.sort_by_key(|extent| *extent != Extent::Always);
    }
    let fingerprint = |effects: &[Effect]| {
        let bound = (asker.project_name(), sandbox, A::TOOL, effects, act.particulars());
        serde_json::to_vec(&bound).map(|bound| Digest::of(&bound)).map_err(Error::internal)
    };
    Ok(Petition {
        fingerprint: fingerprint(&effects)?,
        fingerprint_of_rest: (rest.len() < effects.len()).then(|| fingerprint(&rest)).transpose()?,
        choices,
        sandbox: sandbox.cloned(),
        tool: A::TOOL,
        rule: caution.map(|caution| caution.rule),
        reason: act.reason(),
        is_last: act.is_last(),
        effects,
    })
}
