//! The states of a sandbox, the reasons for which it stops, and what can become of its work.

use std::fmt;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::api::{self, Seconds, SnapshotId};
use crate::guest_client::GuestClient;

#[derive(Debug, Clone, PartialEq)]
pub enum SandboxState {
    /// The sandbox's machine runs, and its `create` or its restart has yet to finish.
    Starting,
    Running,
    /// Some or all of its processes, and of its sidecars' processes, are frozen.
    Paused,
    /// The sandbox takes no more calls.
    Stopping(Stop),
    /// The sandbox is persistent, and has files but no machine. It has an ending if this daemon stopped it.
    Stopped(Option<Ending>),
    /// The sandbox runs on a machine that an earlier daemon left, and no call has named it since.
    Detached,
    Ended(Ending),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Stop {
    pub reason: StopReason,
    /// What callers and the audit log are told. It is the machine's own cause, if the machine was ending already.
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq)]
pub enum StopReason {
    /// A caller destroyed it. With `is_forced`, a persistent sandbox goes even if its work cannot be saved.
    Destroyed {
        is_forced: bool,
    },
    Idle(Seconds),
    ClientGone,
    DaemonShutdown,
    /// The sandbox ran a service for a sandbox that has ended.
    HeadEnded,
    /// The sandbox's runtime has given notice that it is about to end the machine.
    Evicted(String),
    CreateFailed,
    NameTaken,
    SetupDone,
    ReplayDone,
    /// The sandbox had ended with its work unsaved, and was started again only to save that.
    Recovered,
    /// The sandbox's machine ended by itself.
    Exited,
    /// The sandbox's guest would not kill a command.
    Unresponsive,
    /// This path of its mounted folder is no longer guarded.
    GuardBroken(String),
}

/// What a stop is to do about the sandbox's work.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WorkDisposal {
    Save,
    /// No caller has had the sandbox, or what it made has been saved already.
    Discard,
    /// The guest is gone or cannot be trusted to answer, so the machine is killed at once.
    Abandon,
}

/// How a sandbox ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub stop: Stop,
    pub work: WorkOutcome,
    /// What a caller is to be told about the work and the volumes.
    pub notes: Vec<String>,
}

/// What became of a sandbox's unapplied work. It has no default, so that every way to end must say.
#[derive(Debug, Clone, PartialEq)]
pub enum WorkOutcome {
    /// There was none.
    Unchanged,
    Saved(SnapshotId),
    /// The work is in the persistent sandbox's own files.
    Persisted,
    Discarded,
    /// Not all of it could be saved now, so the sandbox's folder stays for a later try. `saved` has a part.
    Left {
        cause: String,
        saved: Option<SnapshotId>,
    },
    /// Some or all of it is gone. `saved` has the rest.
    Lost {
        cause: String,
        saved: Option<SnapshotId>,
    },
}

impl StopReason {
    pub fn disposal(&self) -> WorkDisposal {
        match self {
            Self::Destroyed { .. }
            | Self::Idle(_)
            | Self::ClientGone
            | Self::DaemonShutdown
            | Self::HeadEnded
            | Self::Recovered
            | Self::Evicted(_) => WorkDisposal::Save,
            Self::CreateFailed | Self::NameTaken | Self::SetupDone | Self::ReplayDone => {
                WorkDisposal::Discard
            }
            Self::Exited | Self::Unresponsive | Self::GuardBroken(_) => WorkDisposal::Abandon,
        }
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Destroyed { .. } => write!(out, "it was destroyed"),
            Self::Idle(ttl) => write!(out, "it was idle for its ttl_seconds of {ttl}"),
            Self::ClientGone => write!(out, "its client went away"),
            Self::DaemonShutdown => write!(out, "the daemon was shut down"),
            Self::HeadEnded => write!(out, "the sandbox that it served has ended"),
            Self::Evicted(cause) => write!(out, "{cause}"),
            Self::CreateFailed => write!(out, "its `create` did not finish"),
            Self::NameTaken => write!(out, "its name was taken meanwhile"),
            Self::SetupDone => write!(out, "its work was done"),
            Self::ReplayDone => write!(out, "its replay was over"),
            Self::Recovered => write!(out, "it had stopped with its work unsaved"),
            Self::Exited => write!(out, "it ended by itself"),
            Self::Unresponsive => write!(out, "a command in it could not be stopped"),
            Self::GuardBroken(path) => write!(
                out,
                "{} was replaced, and so was no longer guarded in the mount. The user should look at it",
                api::quoted(path)
            ),
        }
    }
}

impl SandboxState {
    /// A stopped or detached sandbox starts again as a new [`Lifecycle`].
    fn may_become(&self, next: &Self) -> bool {
        matches!(
            (self, next),
            (Self::Starting | Self::Paused, Self::Running)
                | (Self::Running, Self::Paused)
                | (Self::Starting | Self::Running | Self::Paused, Self::Stopping(_))
                | (Self::Stopping(_), Self::Stopped(_) | Self::Ended(_))
        )
    }

    fn stop(&self) -> Option<&Stop> {
        if let Self::Stopping(stop) = self { Some(stop) } else { self.ending().map(|ending| &ending.stop) }
    }

    pub fn ending(&self) -> Option<&Ending> {
        match self {
            Self::Stopped(ending) => ending.as_ref(),
            Self::Ended(ending) => Some(ending),
            _ => None,
        }
    }

    /// Returns the state as `list` shows it.
    pub fn listed(&self) -> api::State {
        match self {
            Self::Starting | Self::Running | Self::Stopping(_) | Self::Detached => api::State::Running,
            Self::Paused => api::State::Paused,
            Self::Stopped(_) | Self::Ended(_) => api::State::Stopped,
        }
    }
}

/// The state of one sandbox, from the start of its machine on.
pub struct Lifecycle {
    state: watch::Sender<SandboxState>,
    guest: Arc<GuestClient>,
    /// This is set when the machine is to be killed without waiting for its work to be saved.
    urgent: CancellationToken,
}

impl Lifecycle {
    pub fn new(guest: Arc<GuestClient>) -> Self {
        Self { state: watch::Sender::new(SandboxState::Starting), guest, urgent: CancellationToken::new() }
    }

    pub fn state(&self) -> SandboxState {
        self.state.borrow().clone()
    }

    /// Moves to the next state, and returns whether that move was allowed.
    pub fn advance(&self, next: SandboxState) -> bool {
        self.state.send_if_modified(|state| {
            let is_allowed = state.may_become(&next);
            if is_allowed {
                *state = next;
            }
            is_allowed
        })
    }

    /// Has the sandbox's supervisor stop it. The first reason stands. Returns whether this was the first.
    pub fn request_stop(&self, reason: StopReason) -> bool {
        let is_urgent = reason.disposal() != WorkDisposal::Save;
        let cause = self.guest.machine().exit_cause().unwrap_or_else(|| reason.to_string());
        let is_first = self.advance(SandboxState::Stopping(Stop { reason, cause }));
        if is_urgent {
            self.urgent.cancel();
        }
        is_first
    }

    pub fn is_paused(&self) -> bool {
        *self.state.borrow() == SandboxState::Paused
    }

    /// Returns whether the sandbox still takes calls.
    pub fn is_live(&self) -> bool {
        self.state.borrow().stop().is_none()
    }

    /// Returns why the sandbox is stopping or has ended, if it is or has.
    pub fn stop(&self) -> Option<Stop> {
        self.state.borrow().stop().cloned()
    }

    pub fn stop_cause(&self) -> Option<String> {
        self.stop().map(|stop| stop.cause)
    }

    /// Waits until the sandbox is no longer starting.
    pub async fn started(&self) {
        self.wait_for(|state| (*state != SandboxState::Starting).then_some(())).await;
    }

    pub async fn stop_requested(&self) -> Stop {
        self.wait_for(|state| state.stop().cloned()).await
    }

    /// Waits until some reason to stop leaves no time to save the work.
    pub async fn kill_requested(&self) {
        self.urgent.cancelled().await;
    }

    /// Waits until nothing of the sandbox runs.
    pub async fn ended(&self) -> Ending {
        self.wait_for(|state| state.ending().cloned()).await
    }

    async fn wait_for<T>(&self, find: impl Fn(&SandboxState) -> Option<T>) -> T {
        let mut states = self.state.subscribe();
        loop {
            if let Some(found) = find(&states.borrow_and_update()) {
                return found;
            }
            states.changed().await.expect("this owns the sender");
        }
    }
}
