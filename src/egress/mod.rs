//! The proxy: all that a sandbox sends out, on any runtime, comes here over the wire.
//!
//! Nothing leaves without a permit from the gate, and no secret enters the sandbox. Whatever arrives is
//! hostile: each wait has an end, and each count a cap of this sandbox's own.

mod authority;
mod clearance;
mod connection;
mod credentials;
mod exchange;
mod half_close;
mod hookup;
mod losses;
mod mask;
mod opening;
mod outward;
pub mod presets;
pub mod relay;
mod revalidation;
pub mod roots;
mod route;
mod ruling;
mod stream;
mod traffic;
mod upstream;
mod vault;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

pub use self::authority::Authority;
pub use self::hookup::{GuestSettings, variables};
use self::outward::ancestry::Pushed;
use self::presets::{Findings, Hints, RegistryFinder, Survey};
use self::relay::Tasks;
pub use self::ruling::rule;
use self::traffic::Traffic;
use self::upstream::Upstream;
use self::vault::Vault;
use crate::api::{Blocked, Error, Result, SandboxId, Secrets};
use crate::gate::{Asker, Gate};
use crate::policy::Policy;
use crate::policy::network::Reach;
use crate::util::lock;
use crate::wire::Channel;

/// Requests that are under way at once, over all connections.
const MAX_REQUESTS: usize = 256;

/// The sandboxes of a sandbox's own services. What goes to them does not leave, so no policy applies.
#[async_trait::async_trait]
pub trait Neighbours: Send + Sync {
    /// Their names. `None` if they are all that it can reach, so that it needs no proxy.
    fn unproxied(&self) -> Option<Vec<String>>;

    /// The ports of its `localhost` that lead to them.
    fn published(&self) -> Vec<u16>;

    /// `None` if that is no neighbour, as for `dial`.
    async fn ports(&self, name: &str) -> Option<Vec<u16>>;

    async fn dial(&self, host: &str, port: u16) -> Option<Result<Channel>>;
}

/// Whose sandbox it is, and what it was given.
pub struct Terms {
    pub id: SandboxId,
    /// Its policy is read again for every decision, so that a change to the config holds at once.
    pub asker: Asker,
    pub reach: Reach,
    /// It is slow to make, so that is done while the machine starts.
    pub authority: Authority,
    /// What its presets stand for.
    pub findings: Findings,
    pub finder: Box<dyn RegistryFinder>,
    /// Its home may hold a copy of the user's own settings for cargo, which a preset must not replace.
    pub has_users_home: bool,
    pub neighbours: Box<dyn Neighbours>,
    pub secrets: Secrets,
    pub gate: Arc<Gate>,
    /// Where a body that waits for approval is kept.
    pub scratch: PathBuf,
}

/// One sandbox's side of the proxy.
pub struct Egress {
    id: SandboxId,
    asker: Asker,
    gate: Arc<Gate>,
    reach: Mutex<Arc<Reach>>,
    survey: Survey,
    finder: Box<dyn RegistryFinder>,
    hints: Hints,
    pub has_users_home: bool,
    /// The count of package managers' settings that the guest has. It is held while the guest is given more.
    pub settings_in_guest: tokio::sync::Mutex<usize>,
    neighbours: Box<dyn Neighbours>,
    authority: Authority,
    vault: Vault,
    upstream: Upstream,
    connections: AtomicU64,
    requests: Arc<Semaphore>,
    scratch: PathBuf,
    /// In bytes.
    held: Arc<Semaphore>,
    pushed: Mutex<Pushed>,
    /// Held while a push is unpacked and assessed, which bounds the memory that a sandbox's pushes take.
    assessments: tokio::sync::Mutex<()>,
    sent: AtomicU64,
    traffic: Traffic,
    /// Attempts whose fate was the user's to decide.
    referred: AtomicU64,
    blocked: Mutex<Vec<Blocked>>,
    /// Hosts for which uv was told that its cached pages still hold.
    revalidated: Mutex<Vec<Blocked>>,
    refusals: tokio::sync::Mutex<()>,
    tasks: Tasks,
}

impl Egress {
    /// All its work ends with `tasks`.
    pub fn new(terms: Terms, tasks: Tasks) -> Result<Arc<Self>> {
        let Terms {
            id,
            asker,
            reach,
            authority,
            findings,
            finder,
            has_users_home,
            neighbours,
            secrets,
            gate,
            scratch,
        } = terms;
        Ok(Arc::new(Self {
            authority,
            vault: Vault::new(secrets, gate.ledger.clone()),
            reach: Mutex::new(Arc::new(Reach { registries: findings.registries(), ..reach })),
            survey: Survey::new(findings),
            finder,
            hints: Hints::default(),
            has_users_home,
            settings_in_guest: tokio::sync::Mutex::default(),
            revalidated: Mutex::default(),
            upstream: Upstream::default(),
            connections: AtomicU64::new(0),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            held: Arc::new(Semaphore::new(outward::MAX_HELD)),
            pushed: Mutex::default(),
            assessments: tokio::sync::Mutex::default(),
            sent: AtomicU64::new(0),
            traffic: Traffic::default(),
            referred: AtomicU64::new(0),
            blocked: Mutex::default(),
            refusals: tokio::sync::Mutex::default(),
            id,
            neighbours,
            asker,
            gate,
            scratch,
            tasks,
        }))
    }

    pub fn policy(&self) -> Result<Arc<Policy>> {
        self.asker.patron.policy(&self.asker.project)
    }

    /// With the hosts that have been approved so far.
    pub fn reach(&self) -> Arc<Reach> {
        let mut reach = lock(&self.reach).clone();
        for host in self.gate.queue.granted_hosts(&self.id) {
            Arc::make_mut(&mut reach).granted.push(host);
        }
        reach
    }

    pub fn referred(&self) -> u64 {
        self.referred.load(Ordering::Relaxed)
    }

    fn check_sent(&self, policy: &Policy) -> Result<()> {
        let most = policy.network.max_sent_mb;
        if self.sent.load(Ordering::Relaxed) < most.get() << 20 {
            return Ok(());
        }
        Err(Error::limit(format!(
            "this sandbox has sent its {most} MB. The user can raise network.max_sent_mb in {}",
            policy.source_of("network.max_sent_mb")
        )))
    }
}
