//! Waits for a guest's replies, and turns its failures into errors for the caller.

use std::time::Duration;

use crate::api::{self, Error, Result};
use crate::wire::{self, Failure, FailureKind, Receiver, Reply};

/// How long a guest may take over anything, beyond what it was told to wait. A sandbox at its CPU limit slows its guest too.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// Bounds work that depends on a guest.
pub async fn with_timeout<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let stalled =
        |_| Error::unavailable("the sandbox does not answer. Try again, or destroy it and create another");
    tokio::time::timeout(limit, work).await.map_err(stalled)?
}

/// Returns the next reply, which is due at once.
pub async fn next(rx: &mut Receiver) -> Result<Reply> {
    with_timeout(REPLY_TIMEOUT, receive(rx)).await
}

/// Returns the next reply, however long it takes.
pub async fn receive(rx: &mut Receiver) -> Result<Reply> {
    match rx.receive().await? {
        Reply::Failed(failure) => Err(failure.into()),
        reply => Ok(reply),
    }
}

pub fn protocol_error() -> Error {
    Error::unavailable("the sandbox's agent broke the protocol. Destroy the sandbox and create another")
}

impl From<wire::Error> for Error {
    fn from(error: wire::Error) -> Self {
        match error {
            wire::Error::Closed | wire::Error::Io(_) => Self::unavailable(
                "the connection to the sandbox was lost during this call. Check that the sandbox is still listed",
            ),
            wire::Error::Oversized { .. } | wire::Error::Malformed(_) => protocol_error(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let cause = api::one_line(&api::abridged(&failure.message, 600));
        match failure.kind {
            FailureKind::NotFound => {
                Self::not_found(format!("{cause}. Check the path; a relative one starts at /workspace"))
            }
            FailureKind::NotPermitted => Self::denied(format!(
                "{cause}. Check its mode; ~, /tmp and a workspace in `copy` mode are writable"
            )),
            FailureKind::Invalid => Self::invalid(cause),
            FailureKind::Exhausted => {
                Self::limit(format!("{cause}. The sandbox is at a limit: delete files or end processes"))
            }
            FailureKind::Other => Self::internal(cause),
        }
    }
}
