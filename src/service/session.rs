//! One client's connection, and the policy and project that each of its calls runs under.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use crate::api::{Caller, Door, Error, Progress, Project, Result, Secret, Secrets};
use crate::gate::Asker;
use crate::policy::Policy;
use crate::policy::network::SecretSource;
use crate::threads::lock;

const RUNTIME_VARIABLE: &str = "FUMEHOOD_RUNTIME";

/// The only variables of a client's environment that the daemon is told, besides [`Session::secrets`].
pub fn wanted_variables() -> impl Iterator<Item = &'static str> {
    ["PATH", "XDG_CONFIG_HOME", RUNTIME_VARIABLE]
        .into_iter()
        .chain(crate::image::variables())
        .chain(crate::egress::variables())
        .chain(crate::runtime::docker::VARIABLES)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SessionId(u64);

pub struct Session {
    pub(super) id: SessionId,
    pub(super) caller: Caller,
    /// The config file as last read, and what it meant.
    parsed: Mutex<Option<(Vec<u8>, Arc<Policy>)>>,
}

/// All that one call runs under.
pub struct Context {
    pub(super) session: Arc<Session>,
    pub(super) project: Project,
    pub(super) policy: Arc<Policy>,
    pub(super) secrets: Secrets,
    pub(super) progress: mpsc::Sender<Progress>,
}

impl Session {
    pub fn new(caller: Caller) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: SessionId(NEXT.fetch_add(1, Ordering::Relaxed)),
            caller,
            parsed: Mutex::new(None),
        })
    }

    pub fn context(
        self: &Arc<Self>,
        project: Project,
        secrets: Secrets,
        progress: mpsc::Sender<Progress>,
    ) -> Result<Context> {
        Ok(Context { session: self.clone(), project, policy: self.policy()?, secrets, progress })
    }

    /// Reads the config afresh, so that a new rule binds the very next call.
    pub(super) fn policy(&self) -> Result<Arc<Policy>> {
        let text = self.read_config()?;
        let mut parsed = lock(&self.parsed);
        match &*parsed {
            Some((known, policy)) if *known == text => Ok(policy.clone()),
            _ => {
                let policy = Arc::new(self.parse(&text)?);
                Ok(parsed.insert((text, policy)).1.clone())
            }
        }
    }

    /// For the client's own process: the values of the variables that its config's credentials name.
    pub fn secrets(&self) -> Secrets {
        let value = |source: &SecretSource| match source {
            SecretSource::Env(name) => Some((name.clone(), Secret::new(std::env::var(name).ok()?))),
            _ => None,
        };
        let of = |policy: Arc<Policy>| {
            policy.credentials.iter().filter_map(|credential| value(&credential.source)).collect()
        };
        self.policy().map(of).unwrap_or_default()
    }

    fn read_config(&self) -> Result<Vec<u8>> {
        let path = &self.caller.config;
        // A link that leads nowhere is a config gone missing, not the lack of one.
        let is_broken_link = || path.ancestors().any(|part| part.is_symlink() && !part.exists());
        match crate::store::read_settings(path) {
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && !self.caller.config_required
                    && !is_broken_link() =>
            {
                Ok(Vec::new())
            }
            text => text.map_err(|error| {
                Error::invalid(format!(
                    "cannot read the config file {}: {error}. The user must correct that",
                    path.display()
                ))
            }),
        }
    }

    fn parse(&self, text: &[u8]) -> Result<Policy> {
        let mut policy = Policy::parse(&self.caller.config, text)?;
        if let Some(name) = self.caller.variable(RUNTIME_VARIABLE) {
            policy.runtime =
                name.parse().map_err(|error| Error::invalid(format!("{RUNTIME_VARIABLE}: {error}")))?;
        }
        Ok(policy)
    }
}

impl Context {
    /// The same, for work that outlives the call. Its progress goes nowhere.
    pub(super) fn detached(&self) -> Self {
        let Self { session, project, policy, secrets, .. } = self;
        let (session, project, policy, secrets) =
            (session.clone(), project.clone(), policy.clone(), secrets.clone());
        Self { session, project, policy, secrets, progress: mpsc::channel(1).0 }
    }

    pub(super) fn caller(&self) -> &Caller {
        &self.session.caller
    }

    pub(super) fn asker(&self) -> Asker<'_> {
        Asker { door: self.caller().door, project: &self.project, policy: &self.policy }
    }

    /// The one project that this caller is confined to. The user's own command line has none.
    pub(super) fn confinement(&self) -> Option<&Path> {
        (self.caller().door == Door::Mcp).then_some(&self.project.folder)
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
