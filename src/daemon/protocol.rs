//! What a client and the daemon say to each other: a greeting, then a channel for each call.
//!
//! The greeting and its answer never change, so that any client can recognise and stop any daemon. All
//! the rest is private to one build.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::api::{self, ApprovalTask, Call, Exec, PolicyTask, Question, Reference, TemplateTask, WorkTask};
use crate::service::Circumstances;
use crate::wire::Window;

/// Room for the largest arguments, however JSON escapes them.
pub const FRAME_LIMIT: usize = 128 << 20;

/// The number after `+` goes up with any change to this protocol within a version.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+8");

#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// `caller` is JSON, and is read only if the versions agree.
    Hello {
        version: String,
        caller: String,
    },
    Shutdown,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Welcome,
    /// The daemon is about to exit. Once the connection closes, another may be started.
    Leaving,
    /// The daemon is of another version, and is in use.
    Busy {
        version: String,
    },
}

/// The first frame on a channel, as JSON.
#[derive(Serialize, Deserialize)]
pub struct Errand {
    pub circumstances: Circumstances,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    Call(Call),
    /// Followed by [`crate::wire::Input`] frames.
    Attach(Exec, Option<Window>),
    /// An upload is followed by such frames too.
    Stream(api::StreamTask),
    CreateOnce(api::Create, api::IdempotencyKey),
    /// A `create` without the user's set-up, services and volumes.
    Trial(api::Create),
    Check(Question),
    Doctor,
    Template(TemplateTask),
    Approval(ApprovalTask),
    Policy(PolicyTask),
    Replay(Option<Reference>, api::Secrets),
    Work(WorkTask),
    History(Reference),
    Pause(api::Pause),
    Collect(api::Collect),
    Token(api::TokenTask),
    SyncAudit,
    Metrics,
}

/// What the daemon sends on a channel.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Stdout(ByteBuf),
    Stderr(ByteBuf),
    Parcel(api::Parcel),
    /// An [`api::Progress`] as JSON.
    Progress(String),
    /// The result as JSON. Nothing follows it.
    Done(api::Result<String>),
}
