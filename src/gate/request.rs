//! One request in the queue, and the states that it passes through.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Asker;
use crate::api::{self, Approval, Digest, Error, Extent, SandboxId};

/// After a caller has been told of a denial, the same request is refused for this long without a question.
const DENIAL_STANDS: Duration = Duration::from_secs(60);

/// A stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    pub approval: Approval,
    pub fingerprint: Digest,
    /// The fingerprint that the same act has once its remembered effects are in the config.
    #[serde(default)]
    pub fingerprint_of_rest: Option<Digest>,
    /// The asker's config file, where `always` is written.
    pub config: PathBuf,
    pub state: State,
    /// When it lapses. What is granted for a sandbox's life never does.
    pub until: SystemTime,
    pub lifetime: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Declined,
    Denied,
    Granted(Extent),
    Spent,
    Lapsed,
}

pub struct Entry {
    pub request: Request,
    /// The latest to ask. `None` after a restart.
    pub asker: Option<Asker>,
    /// Each is held by whoever waits, or keeps the waiters waiting.
    pub waiters: Arc<()>,
    pub holders: Arc<()>,
    pub dismissals: u32,
}

impl Entry {
    pub fn new(request: Request) -> Self {
        Self { request, asker: None, waiters: Arc::default(), holders: Arc::default(), dismissals: 0 }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.request.state, State::Pending | State::Declined)
    }

    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    pub fn is_for_life(&self) -> bool {
        self.request.state == State::Granted(Extent::Sandbox)
    }

    pub fn is_in(&self, sandbox: &SandboxId) -> bool {
        self.request.approval.sandbox_id.as_ref() == Some(sandbox)
    }

    pub fn tell_refusal(&mut self) -> Error {
        if self.request.state == State::Denied {
            self.request.until = self.request.until.min(SystemTime::now() + DENIAL_STANDS);
        }
        let Approval { command, .. } = &self.request.approval;
        let what = api::abridged(&self.request.approval.headline(), 400).into_owned();
        Error::denied(match self.request.state {
            State::Declined => format!(
                "the request to {what} was declined. Do not work around it. If the user saw no question, they can run `{command}`"
            ),
            State::Lapsed => {
                format!("nobody answered the request to {what}. Tell the user, and do not work around it")
            }
            _ => format!("the user denied the request to {what}. Do not work around it"),
        })
    }
}
