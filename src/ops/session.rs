//! One client's connection, and the policy that each of its calls runs under.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::api::{Caller, Progress, Project, Result, Row, Secrets};
use crate::config::files::OVERRIDES;
use crate::config::{ConfigFiles, TrustedProjects};
use crate::gate::{ApprovalWait, CallContext, PolicySource, ProjectFileKeeper, RequestContext, SessionId};
use crate::policy::{self, Policy};
use crate::util::lock;

/// The most projects whose policies one session keeps parsed.
const REMEMBERED: usize = 8;

/// Returns the only variables of a client's environment that the daemon is told, besides the secrets that its config names.
pub fn wanted_variables() -> impl Iterator<Item = &'static str> {
    ["PATH", "USER", "XDG_CONFIG_HOME", "SSH_AUTH_SOCK", "GNUPGHOME", crate::peer::SUDO_VARIABLE]
        .into_iter()
        .chain(OVERRIDES.map(|(variable, _)| variable))
        .chain(crate::notify::browser::VARIABLES)
        .chain(crate::image::variables())
        .chain(crate::egress::variables())
        .chain(crate::runtime::variables())
}

pub struct Session {
    pub(super) id: SessionId,
    caller: Caller,
    trust: Arc<TrustedProjects>,
    /// For each project, its files as last read, and what they meant.
    parsed: Mutex<Vec<(PathBuf, ConfigFiles, Arc<Policy>)>>,
    /// The keeper of the project's file for the sandbox that was last used, with its project.
    keeper: Mutex<(PathBuf, Weak<ProjectFileKeeper>)>,
}

/// What a client sends with each call.
#[derive(Serialize, Deserialize)]
pub struct CallOptions {
    pub project: Project,
    /// Any call may start a persistent sandbox again, which needs the secrets.
    pub secrets: Secrets,
    pub approval_wait: ApprovalWait,
    pub agent: Option<String>,
}

impl Session {
    pub(super) fn new(caller: Caller, trust: Arc<TrustedProjects>) -> Arc<Self> {
        Arc::new(Self {
            id: SessionId::next(),
            caller,
            trust,
            parsed: Mutex::default(),
            keeper: Mutex::default(),
        })
    }

    /// Returns the context of a call. A call that works with a broken config then runs under the default policy.
    pub(super) fn context(
        self: &Arc<Self>,
        row: Row,
        options: CallOptions,
        progress: mpsc::Sender<Progress>,
    ) -> Result<CallContext> {
        let CallOptions { project, secrets, approval_wait, agent } = options;
        let mut project_file = None;
        // Another checkout's file may be broken, as in a merge, and must not stop the calls on a sandbox that keeps its own.
        let policy = self.policy(&project).or_else(|error| {
            let (folder, keeper) = lock(&self.keeper).clone();
            project_file = keeper.upgrade().filter(|_| folder == project.folder);
            project_file.as_ref().map_or(Err(error), |keeper| self.kept_policy(&project, keeper))
        });
        let policy = match policy {
            Err(_) if row.works_with_broken_config => {
                Arc::new(policy::merge(&self.caller.config, Vec::new())?)
            }
            policy => policy?,
        };
        Ok(CallContext {
            request: RequestContext {
                project_file,
                ..RequestContext::with_policy(policy, self.clone(), project, approval_wait)
            },
            session: self.id,
            secrets,
            agent,
            progress,
        })
    }
}

impl PolicySource for Session {
    fn caller(&self) -> &Caller {
        &self.caller
    }

    fn policy(&self, project: &Project) -> Result<Arc<Policy>> {
        self.read_policy(project, None)
    }

    fn kept_policy(&self, project: &Project, keeper: &Arc<ProjectFileKeeper>) -> Result<Arc<Policy>> {
        *lock(&self.keeper) = (project.folder.clone(), Arc::downgrade(keeper));
        self.read_policy(project, Some(keeper))
    }
}

impl Session {
    /// Reads the files afresh, so that a new rule binds the very next call.
    fn read_policy(&self, project: &Project, keeper: Option<&ProjectFileKeeper>) -> Result<Arc<Policy>> {
        let files = ConfigFiles::read(&self.caller, project, &self.trust, keeper)?;
        let mut parsed = lock(&self.parsed);
        if let Some((.., policy)) =
            parsed.iter().find(|(folder, known, _)| *folder == project.folder && *known == files)
        {
            return Ok(policy.clone());
        }
        let policy = Arc::new(files.policy(&self.caller, project)?);
        parsed.insert(0, (project.folder.clone(), files, policy.clone()));
        parsed.truncate(REMEMBERED);
        Ok(policy)
    }
}
