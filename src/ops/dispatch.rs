//! The one way in for every call: it checks the caller's role, runs the handler, and tells the caller of approvals meanwhile.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::components::Components;
use super::handler::{Handler, Invocation};
use super::session::{CallOptions, Session};
use crate::api::{Approval, Call, Error, Progress, Reference, Result, SandboxId, with_operations};
use crate::gate::{CallContext, Gate, RequestContext};
use crate::policy::EGRESS;
use crate::sandbox::ParcelSender;
use crate::util::blocking;
use crate::wire::{self, Input};

/// A call's connection to its client.
pub struct CallStreams {
    pub progress: mpsc::Sender<Progress>,
    pub input: mpsc::Receiver<Input>,
    pub output: ParcelSender,
}

/// Carries out a call, and returns its result as JSON.
pub async fn dispatch(
    components: &Components,
    session: &Arc<Session>,
    options: CallOptions,
    call: Call,
    streams: CallStreams,
) -> Result<String> {
    let CallStreams { progress, input, output } = streams;
    let context = &session.context(call.row(), options, progress)?;
    components.gate.authorize(context, call.row())?;
    // A sync would take a folder that is half written for the user's edits.
    if components.applier.is_half_written() {
        let applier = components.applier.clone();
        let take_back = move || {
            applier.take_back_failed_writes();
            Ok(())
        };
        blocking(take_back).await?;
    }
    let invocation = Invocation { components, context, input, output };
    macro_rules! call_handler {
        ($($name:literal: $input:ident -> $output:ty, $roles:tt, $impact:ident, $listing:ident $(($title:literal))?;)*) => {
            match call {
                $(Call::$input(request) => begin(request, invocation),)*
            }
        };
    }
    let (followed, work) = with_operations!(call_handler);
    let followed = followed.and_then(|reference| components.launcher.registry.find(context, &reference).ok());
    wire::with_background(
        work,
        relay_approvals(&components.gate, context, followed.map(|sandbox| sandbox.id().clone())),
    )
    .await
}

/// Returns the sandbox that the caller follows, and the work.
fn begin<'a, H: Handler + 'a>(
    request: H,
    call: Invocation<'a>,
) -> (Option<Reference>, BoxFuture<'a, Result<String>>) {
    let followed = request.followed_sandbox().cloned();
    (
        followed,
        Box::pin(async move { serde_json::to_string(&request.handle(call).await?).map_err(Error::internal) }),
    )
}

/// Tells the caller of each approval that its call waits for, or that the commands of the followed sandbox wait for.
async fn relay_approvals(gate: &Gate, context: &CallContext, followed: Option<SandboxId>) {
    let is_meant = |request_context: &RequestContext, approval: &Approval| {
        request_context.id == context.id || approval.tool == EGRESS && approval.sandbox_id == followed
    };
    let mut changes = gate.queue.changes();
    let mut told = Vec::new();
    changes.mark_changed();
    while changes.changed().await.is_ok() {
        for approval in gate.queue.awaited_requests(is_meant) {
            if !told.contains(&approval.id) {
                told.push(approval.id.clone());
                // The call is about to be dropped if its client has gone.
                context.progress.send(Progress::AwaitingApproval(Box::new(approval))).await.ok();
            }
        }
    }
}
