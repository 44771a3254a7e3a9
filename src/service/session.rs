//! One client's connection, and the policy and project that each of its calls runs under.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use super::settings::{self, Files, Trust};
use crate::api::{Caller, Door, Error, Progress, Project, Result, Secrets};
use crate::gate::{Asker, Patience, Patron};
use crate::policy::{self, Policy, Quota};
use crate::util::lock;

/// Projects whose policies one session keeps parsed.
const REMEMBERED: usize = 8;

/// The only variables of a client's environment that the daemon is told, besides [`settings::secrets`].
pub fn wanted_variables() -> impl Iterator<Item = &'static str> {
    ["PATH", "USER", "XDG_CONFIG_HOME", crate::peer::SUDO_VARIABLE]
        .into_iter()
        .chain(settings::VARIABLES.map(|(variable, _)| variable))
        .chain(crate::notify::browser::VARIABLES)
        .chain(crate::image::variables())
        .chain(crate::egress::variables())
        .chain(crate::runtime::variables())
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SessionId(u64);

pub struct Session {
    pub(super) id: SessionId,
    pub(super) caller: Caller,
    trust: Arc<Trust>,
    /// For each project, its files as last read, and what they meant.
    parsed: Mutex<Vec<(PathBuf, Files, Arc<Policy>)>>,
}

/// What a client sends with each call.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Circumstances {
    pub project: Project,
    /// Any call may start a persistent sandbox again, which needs them.
    pub secrets: Secrets,
    pub patience: Patience,
}

/// All that one call runs under.
#[derive(Clone)]
pub struct Context {
    pub(super) asker: Asker,
    pub(super) session: Arc<Session>,
    pub(super) secrets: Secrets,
    pub(super) progress: mpsc::Sender<Progress>,
}

impl Session {
    pub(super) fn new(caller: Caller, trust: Arc<Trust>) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: SessionId(NEXT.fetch_add(1, Ordering::Relaxed)),
            caller,
            trust,
            parsed: Mutex::default(),
        })
    }

    pub fn context(
        self: &Arc<Self>,
        circumstances: Circumstances,
        progress: mpsc::Sender<Progress>,
    ) -> Result<Context> {
        let Circumstances { project, secrets, patience } = circumstances;
        Ok(Context {
            asker: Asker::new(self.clone(), project, patience)?,
            session: self.clone(),
            secrets,
            progress,
        })
    }

    /// For whoever answers a request. That needs no policy of their own, so a broken one does not stop them.
    pub(super) fn answerer(self: &Arc<Self>, project: Project) -> Result<Asker> {
        let policy = self
            .policy(&project)
            .or_else(|_| policy::merge(&self.caller.config, Vec::new()).map(Arc::new))?;
        Ok(Asker::under(policy, self.clone(), project, Patience::NeverAsks))
    }
}

impl Patron for Session {
    fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Reads the files afresh, so that a new rule binds the very next call.
    fn policy(&self, project: &Project) -> Result<Arc<Policy>> {
        let (files, mut parsed) = (Files::read(&self.caller, project, &self.trust)?, lock(&self.parsed));
        if let Some((.., policy)) =
            parsed.iter().find(|(folder, known, _)| *folder == project.folder && *known == files)
        {
            return Ok(policy.clone());
        }
        let policy = Arc::new(files.policy(&self.caller, project)?);
        parsed.retain(|(folder, ..)| *folder != project.folder);
        parsed.insert(0, (project.folder.clone(), files, policy.clone()));
        parsed.truncate(REMEMBERED);
        Ok(policy)
    }
}

impl std::ops::Deref for Context {
    type Target = Asker;

    fn deref(&self) -> &Asker {
        &self.asker
    }
}

impl Context {
    /// The same, for work that outlives the call, and that no retry would take up. Its progress goes nowhere.
    pub(super) fn detached(&self) -> Self {
        Self { asker: self.with(Patience::Endless), progress: mpsc::channel(1).0, ..self.clone() }
    }

    /// The same call under another project's policy, which binds that project's sandboxes whoever calls.
    pub(super) fn within(&self, folder: &str) -> Result<Self> {
        if self.project.folder == Path::new(folder) {
            return Ok(self.clone());
        }
        let project = Arc::new(Project { folder: folder.into(), other_roots: Vec::new() });
        Ok(Self { asker: Asker { project, ..self.asker.clone() }.afresh()?, ..self.clone() })
    }

    pub(super) fn insist_on_user(&self) -> Result<()> {
        self.confinement().map_or(Ok(()), |_| Err(Error::denied("only the user can do that, and no agent")))
    }

    /// An approver's token must be of no use to an agent.
    pub(super) fn insist_on_runner(&self) -> Result<()> {
        match self.caller().door {
            Door::Console => {
                Err(Error::denied("an approver runs nothing in sandboxes. Use an agent's token for that"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn quota(&self) -> Option<Quota> {
        self.project.is_remote().then_some(self.policy.quota)
    }

    /// The one project that this caller is confined to. The user's own command line has none.
    pub(super) fn confinement(&self) -> Option<&Path> {
        self.caller().door.is_agents().then_some(&self.project.folder)
    }

    /// Picks among things of one name. Names are unique only within a project, and the caller's own
    /// project comes first.
    pub(super) fn pick<T>(
        &self,
        name: &str,
        mut found: Vec<T>,
        project_of: impl Fn(&T) -> &str,
    ) -> Result<Option<T>> {
        match found.iter().position(|item| Path::new(project_of(item)) == self.project.folder) {
            Some(own) => Ok(Some(found.swap_remove(own))),
            None if found.len() > 1 => Err(Error::conflict(format!(
                "several projects have a `{name}`. Use its id, from `fumehood ls`"
            ))),
            None => Ok(found.pop()),
        }
    }
}
