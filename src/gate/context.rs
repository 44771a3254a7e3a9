//! Who makes a request, under which policy, and how long they wait for an approval.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use crate::api::{Caller, Project, Result};
use crate::policy::Policy;
use crate::util::lock;

/// One client's connection, which knows where its config files are.
pub trait PolicySource: Send + Sync {
    fn caller(&self) -> &Caller;

    /// Returns the policy as its files are at this moment.
    fn policy(&self, project: &Project) -> Result<Arc<Policy>>;

    /// Does as [`Self::policy`], with the project's file as the keeper has it.
    fn kept_policy(&self, project: &Project, _: &Arc<ProjectFileKeeper>) -> Result<Arc<Policy>> {
        self.policy(project)
    }
}

/// Keeps the project's config file as it last was on a sandbox's branch, while the user has another checkout.
pub struct ProjectFileKeeper {
    /// It returns `None` while git may be between two checkouts.
    is_user_away: Box<dyn Fn() -> Option<bool> + Send + Sync>,
    /// The inner `None` is no file.
    content: Mutex<Option<Option<Vec<u8>>>>,
    is_keeping: AtomicBool,
}

impl ProjectFileKeeper {
    pub fn new(is_user_away: impl Fn() -> Option<bool> + Send + Sync + 'static) -> Self {
        Self { is_user_away: Box::new(is_user_away), content: Mutex::default(), is_keeping: false.into() }
    }

    /// Returns whether the file that was read last differs from the one that binds the sandbox.
    pub fn is_keeping(&self) -> bool {
        self.is_keeping.load(Ordering::Relaxed)
    }

    /// Returns the content that binds the sandbox, given what has just been read.
    pub fn choose(&self, read: Result<Option<Vec<u8>>>) -> Result<Option<Vec<u8>>> {
        let mut content = lock(&self.content);
        let is_user_away = content
            .as_ref()
            .filter(|kept| read.as_ref() != Ok(kept))
            .map(|kept| (kept, (self.is_user_away)()));
        self.is_keeping.store(matches!(is_user_away, Some((_, Some(true)))), Ordering::Relaxed);
        match is_user_away {
            Some((kept, Some(true))) => Ok(kept.clone()),
            Some((_, None)) => read,
            _ => Ok(content.insert(read?).clone()),
        }
    }
}

#[derive(Clone)]
pub struct RequestContext {
    pub policy_source: Arc<dyn PolicySource>,
    pub project: Arc<Project>,
    pub policy: Arc<Policy>,
    pub approval_wait: ApprovalWait,
    /// The other name that the call's sandbox has for /workspace. A rule on a path holds under both.
    pub workdir: Option<Arc<str>>,
    /// The project's file comes from here, for a sandbox that follows a branch.
    pub project_file: Option<Arc<ProjectFileKeeper>>,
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
            project_file: None,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub fn caller(&self) -> &Caller {
        self.policy_source.caller()
    }

    /// Returns the same context under the policy as it is now.
    pub fn with_current_policy(&self) -> Result<Self> {
        let policy = match &self.project_file {
            Some(keeper) => self.policy_source.kept_policy(&self.project, keeper),
            None => self.policy_source.policy(&self.project),
        };
        Ok(Self { policy: policy?, ..self.clone() })
    }

    /// Returns the same context with the project's file as a sandbox has it.
    pub fn with_project_file(&self, project_file: Option<Arc<ProjectFileKeeper>>) -> Result<Self> {
        if project_file.as_ref().map(Arc::as_ptr) == self.project_file.as_ref().map(Arc::as_ptr) {
            return Ok(self.clone());
        }
        Self { project_file, ..self.clone() }.with_current_policy()
    }

    pub fn with_approval_wait(&self, approval_wait: ApprovalWait) -> Self {
        Self { approval_wait, ..self.clone() }
    }

    pub fn project_name(&self) -> String {
        self.project.folder.to_string_lossy().into_owned()
    }

    /// Returns what tells the project's folder from any other, under whatever name. A file system without birth times has none.
    pub fn project_identity(&self) -> Option<String> {
        let folder = Some(&self.project).filter(|project| !project.is_remote())?.folder.metadata().ok()?;
        let born = folder.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some(format!("{} {}", folder.ino(), born.as_nanos()))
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
