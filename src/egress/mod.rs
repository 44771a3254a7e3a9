//! The proxy: all that a sandbox sends out, on any runtime, comes here over the wire.
//!
//! Nothing leaves without a permit from the gate, and no secret enters the sandbox. Whatever arrives is
//! hostile: each wait has an end, and each count a cap of this sandbox's own.

mod authority;
mod connection;
mod credentials;
mod exchange;
mod half_close;
mod hookup;
mod mask;
mod opening;
pub mod presets;
pub mod relay;
mod roots;
mod route;
mod ruling;
mod upstream;
mod vault;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Semaphore;

use self::authority::Authority;
pub use self::hookup::variables;
use self::presets::{Findings, Survey};
use self::relay::Tasks;
pub use self::ruling::rule;
use self::upstream::Upstream;
use self::vault::Vault;
use crate::api::{Blocked, Caller, Error, Project, Result, SandboxId, Secrets};
use crate::gate::{Asker, Gate, Outbound, Permit};
use crate::policy::Policy;
use crate::policy::network::{Attempt, Reach};
use crate::threads::lock;

/// Refusals that one result tells of.
const MAX_BLOCKED: usize = 12;
/// Requests that are under way at once, over all connections.
const MAX_REQUESTS: usize = 256;
/// Each refusal is a line in the audit log, so a loop of them is slowed to this pace.
const REFUSAL_PAUSE: Duration = Duration::from_millis(20);

/// Whose sandbox it is, and what it was given.
pub struct Terms {
    pub id: SandboxId,
    pub project: Project,
    pub caller: Caller,
    /// Asked for every decision, so that a change to the config holds at once.
    pub policy: Box<dyn Fn() -> Result<Arc<Policy>> + Send + Sync>,
    pub reach: Reach,
    /// What its presets stand for.
    pub findings: Findings,
    pub secrets: Secrets,
    pub gate: Arc<Gate>,
}

/// One sandbox's side of the proxy.
pub struct Egress {
    id: SandboxId,
    project: Project,
    caller: Caller,
    policy: Box<dyn Fn() -> Result<Arc<Policy>> + Send + Sync>,
    gate: Arc<Gate>,
    reach: Mutex<Arc<Reach>>,
    survey: Survey,
    authority: Authority,
    vault: Vault,
    upstream: Upstream,
    connections: AtomicU64,
    requests: Arc<Semaphore>,
    sent: AtomicU64,
    blocked: Mutex<Vec<Blocked>>,
    refusals: tokio::sync::Mutex<()>,
    tasks: Tasks,
}

impl Egress {
    /// All its work ends with `tasks`.
    pub fn new(terms: Terms, tasks: Tasks) -> Result<Arc<Self>> {
        let Terms { id, project, caller, policy, reach, findings, secrets, gate } = terms;
        Ok(Arc::new(Self {
            authority: Authority::new(&id)?,
            vault: Vault::new(secrets),
            reach: Mutex::new(Arc::new(Reach { registries: findings.registries(), ..reach })),
            survey: Survey::new(findings),
            upstream: Upstream::default(),
            connections: AtomicU64::new(0),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            sent: AtomicU64::new(0),
            blocked: Mutex::default(),
            refusals: tokio::sync::Mutex::default(),
            id,
            project,
            caller,
            policy,
            gate,
            tasks,
        }))
    }

    pub fn policy(&self) -> Result<Arc<Policy>> {
        (self.policy)()
    }

    pub fn reach(&self) -> Arc<Reach> {
        lock(&self.reach).clone()
    }

    /// What was refused since the last time this was asked.
    pub fn take_blocked(&self) -> Vec<Blocked> {
        std::mem::take(&mut lock(&self.blocked))
    }

    /// Whether policy would let it pass. Nothing is recorded, and so nothing may be done on this answer.
    fn would_allow(&self, attempt: &Attempt) -> bool {
        self.policy().is_ok_and(|policy| policy.judge(&self.reach(), attempt).is_ok())
    }

    /// Passes the gate, and keeps a refusal for the next result.
    async fn admit(
        &self,
        attempt: Attempt,
        objection: Option<Error>,
        credentials: Vec<String>,
    ) -> Result<Permit<Outbound>> {
        let admitted = self.policy().and_then(|policy| {
            let asker = Asker { door: self.caller.door, project: &self.project, policy: &policy };
            let objection = objection.or_else(|| self.check_sent(&policy).err());
            let act = Outbound { attempt: attempt.clone(), reach: self.reach(), credentials, objection };
            self.gate.admit(&asker, Some(&self.id), act)
        });
        if let Err(refusal) = &admitted {
            self.note(&attempt, refusal);
            let _turn = self.refusals.lock().await;
            tokio::time::sleep(REFUSAL_PAUSE).await;
        }
        admitted
    }

    /// For a name or a connection whose use is not known yet. Nothing leaves, so only a refusal is recorded.
    async fn screen(self: &Arc<Self>, attempt: Attempt, objection: Option<Error>) -> Result<()> {
        self.ask_registries_about(&attempt).await;
        if objection.is_none() && self.would_allow(&attempt) {
            return Ok(());
        }
        self.admit(attempt, objection, Vec::new()).await.map(drop)
    }

    fn note(&self, attempt: &Attempt, refusal: &Error) {
        let entry =
            Blocked { host: attempt.host.to_string(), port: attempt.port, reason: refusal.message.clone() };
        let mut blocked = lock(&self.blocked);
        let alike = blocked.iter().filter(|other| other.host == entry.host).count();
        if blocked.len() < MAX_BLOCKED && alike < MAX_BLOCKED / 4 && !blocked.contains(&entry) {
            blocked.push(entry);
        }
    }

    fn check_sent(&self, policy: &Policy) -> Result<()> {
        let most = policy.network.max_sent_mb;
        if self.sent.load(Ordering::Relaxed) < most.get() << 20 {
            return Ok(());
        }
        Err(Error::limit(format!(
            "this sandbox has sent its {most} MB. The user can raise network.max_sent_mb in {}",
            policy.source.display()
        )))
    }
}
