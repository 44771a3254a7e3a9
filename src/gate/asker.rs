//! Who is at the gate, and how long they can wait there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::api::{Caller, Project, Result};
use crate::policy::Policy;

/// One client's connection.
pub trait Patron: Send + Sync {
    fn caller(&self) -> &Caller;

    /// As its files are at this moment.
    fn policy(&self, project: &Project) -> Result<Arc<Policy>>;
}

#[derive(Clone)]
pub struct Asker {
    pub patron: Arc<dyn Patron>,
    pub project: Arc<Project>,
    pub policy: Arc<Policy>,
    pub patience: Patience,
    /// The other name that the call's sandbox has for /workspace. A rule on a path holds under both.
    pub workdir: Option<Arc<str>>,
    /// Tells one call from another.
    pub errand: u64,
}

/// For the user's answer.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Patience {
    /// Whatever would ask is refused, and no grant counts. So is whatever may change something outside.
    NeverAsks,
    /// Nobody may see the question until the caller has passed it on, so only a second try waits.
    OnRetry,
    /// `approvals.wait_seconds`.
    Usual,
    /// Until the request expires. For work that no retry could take up again.
    Endless,
}

impl Asker {
    pub fn new(patron: Arc<dyn Patron>, project: Project, patience: Patience) -> Result<Self> {
        Ok(Self::under(patron.policy(&project)?, patron, project, patience))
    }

    pub fn under(policy: Arc<Policy>, patron: Arc<dyn Patron>, project: Project, patience: Patience) -> Self {
        static ERRANDS: AtomicU64 = AtomicU64::new(0);
        Self {
            patron,
            project: Arc::new(project),
            policy,
            patience,
            workdir: None,
            errand: ERRANDS.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub fn caller(&self) -> &Caller {
        self.patron.caller()
    }

    /// The same, under the policy as it is now.
    pub fn afresh(&self) -> Result<Self> {
        Ok(Self { policy: self.patron.policy(&self.project)?, ..self.clone() })
    }

    pub fn with(&self, patience: Patience) -> Self {
        Self { patience, ..self.clone() }
    }

    pub fn project_name(&self) -> String {
        self.project.folder.to_string_lossy().into_owned()
    }

    /// Whoever answers through this connection, which only the daemon's own user can make, for themselves or an approver.
    pub fn person(&self) -> String {
        if let Some(approver) = &self.caller().person {
            return approver.clone();
        }
        let uid = rustix::process::getuid().as_raw();
        self.caller().variable("USER").map_or(format!("uid {uid}"), |name| format!("{name} (uid {uid})"))
    }
}
