//! Who makes a request, under which policy, and how long they wait for an approval.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::api::{Caller, Project, Result};
use crate::policy::Policy;

/// One client's connection, which knows where its config files are.
pub trait PolicySource: Send + Sync {
    fn caller(&self) -> &Caller;

    /// Returns the policy as its files are at this moment.
    fn policy(&self, project: &Project) -> Result<Arc<Policy>>;
}

#[derive(Clone)]
pub struct RequestContext {
    pub policy_source: Arc<dyn PolicySource>,
    pub project: Arc<Project>,
    pub policy: Arc<Policy>,
    pub approval_wait: ApprovalWait,
    /// The other name that the call's sandbox has for /workspace. A rule on a path holds under both.
    pub workdir: Option<Arc<str>>,
    /// Tells one call from another.
    pub id: u64,
}

/// How long a request waits for the user's answer.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum ApprovalWait {
    /// Whatever would ask is refused, and no grant counts. So is whatever may change something outside.
    NeverAsks,
    /// Nobody may see the question until the caller has passed it on, so only a second try waits.
    OnRetry,
    /// The request waits for `approvals.wait_seconds`.
    AsConfigured,
    /// The request waits until it expires. This is for work that no retry could take up again.
    Endless,
}

impl RequestContext {
    #[cfg(test)]
    pub fn new(
        policy_source: Arc<dyn PolicySource>,
        project: Project,
        approval_wait: ApprovalWait,
    ) -> Result<Self> {
        Ok(Self::with_policy(policy_source.policy(&project)?, policy_source, project, approval_wait))
    }

    pub fn with_policy(
        policy: Arc<Policy>,
        policy_source: Arc<dyn PolicySource>,
        project: Project,
        approval_wait: ApprovalWait,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            policy_source,
            project: Arc::new(project),
            policy,
            approval_wait,
            workdir: None,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub fn caller(&self) -> &Caller {
        self.policy_source.caller()
    }

    /// Returns the same context under the policy as it is now.
    pub fn with_current_policy(&self) -> Result<Self> {
        Ok(Self { policy: self.policy_source.policy(&self.project)?, ..self.clone() })
    }

    pub fn with_approval_wait(&self, approval_wait: ApprovalWait) -> Self {
        Self { approval_wait, ..self.clone() }
    }

    pub fn project_name(&self) -> String {
        self.project.folder.to_string_lossy().into_owned()
    }

    /// Names whoever answers through this connection, which only the daemon's own user can make, for themselves or an approver.
    pub fn person(&self) -> String {
        if let Some(approver) = &self.caller().person {
            return approver.clone();
        }
        let uid = rustix::process::getuid().as_raw();
        self.caller().variable("USER").map_or(format!("uid {uid}"), |name| format!("{name} (uid {uid})"))
    }
}
