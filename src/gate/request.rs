//! A request in the approval queue, and the states that it passes through.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::RequestContext;
use crate::api::{self, Approval, Digest, Error, Extent, SandboxId};

/// After a caller has been told of a denial, the same request is refused for this long without a question.
const DENIAL_TTL: Duration = Duration::from_secs(60);

/// A request for approval as the store keeps it. This is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredRequest {
    pub approval: Approval,
    pub fingerprint: Digest,
    /// The fingerprint that the same operation has once its remembered effects are in the config.
    #[serde(default)]
    pub fingerprint_of_rest: Option<Digest>,
    /// The caller's config file, to which an `always` approval is written.
    pub config: PathBuf,
    pub state: RequestState,
    /// When the request or its answer expires. An approval for a sandbox's lifetime never does.
    pub until: SystemTime,
    pub lifetime: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestState {
    Pending,
    /// The client refused, perhaps without asking the user, so the request can still be answered.
    Declined,
    Denied,
    Granted(Extent),
    /// An approval for one time has been used.
    #[serde(rename = "spent")]
    Used,
    #[serde(rename = "lapsed")]
    Expired,
}

/// A stored request, with the state that exists only in memory.
pub struct QueueEntry {
    pub request: StoredRequest,
    /// The context of the latest call that asked. It is `None` after a restart of the daemon.
    pub context: Option<RequestContext>,
    /// Each call that waits for the answer holds a clone of this counter.
    pub waiters: Arc<()>,
    /// Each open dialog holds a clone of this counter. While there is one, the waiting calls do not time out.
    pub holders: Arc<()>,
    pub dismissals: u32,
}

impl QueueEntry {
    pub fn new(request: StoredRequest) -> Self {
        Self { request, context: None, waiters: Arc::default(), holders: Arc::default(), dismissals: 0 }
    }

    /// Returns whether the request can still be answered.
    pub fn is_open(&self) -> bool {
        matches!(self.request.state, RequestState::Pending | RequestState::Declined)
    }

    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    pub fn is_granted_for_sandbox(&self) -> bool {
        self.request.state == RequestState::Granted(Extent::Sandbox)
    }

    pub fn is_in(&self, sandbox: &SandboxId) -> bool {
        self.request.approval.sandbox_id.as_ref() == Some(sandbox)
    }

    /// Returns the error that tells a caller of the refusal. A denial then stays in force for at most [`DENIAL_TTL`].
    pub fn report_refusal(&mut self) -> Error {
        if self.request.state == RequestState::Denied {
            self.request.until = self.request.until.min(SystemTime::now() + DENIAL_TTL);
        }
        let Approval { command, .. } = &self.request.approval;
        let what = api::abridged(&self.request.approval.headline(), 400).into_owned();
        Error::denied(match self.request.state {
            RequestState::Declined => format!(
                "the request to {what} was declined. Do not work around it. If the user saw no question, they can run `{command}`"
            ),
            RequestState::Expired => {
                format!("nobody answered the request to {what}. Tell the user, and do not work around it")
            }
            _ => format!("the user denied the request to {what}. Do not work around it"),
        })
    }
}
