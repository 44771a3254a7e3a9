//! A call that is under way in the daemon. Dropping it cancels the call.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use rmcp::RoleServer;
use rmcp::model::{CallToolRequestParams, ProgressNotificationParam};
use rmcp::service::RequestContext;
use serde_json::json;
use tokio::sync::{mpsc, watch};

use crate::api::{Approval, Call, Digest, Error, Progress, Project, Result};
use crate::daemon::{ApprovalWait, Client};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

pub struct PendingCall {
    pub project: Project,
    request: CallToolRequestParams,
    started_at: Instant,
    outcome: BoxFuture<'static, Result<String>>,
    questions: mpsc::UnboundedReceiver<Box<Approval>>,
    latest: watch::Receiver<Option<Progress>>,
}

pub enum CallEvent {
    /// The call has ended, with its result as JSON.
    Done(Result<String>),
    Question(Box<Approval>),
}

impl PendingCall {
    pub fn new(
        client: Arc<Client>,
        project: Project,
        request: CallToolRequestParams,
        call: Call,
        approval_wait: ApprovalWait,
    ) -> Self {
        let (progress, latest) = watch::channel(None);
        let (asked, questions) = mpsc::unbounded_channel();
        let call_project = project.clone();
        let watch = move |step: Progress| {
            if let Progress::AwaitingApproval(approval) = &step {
                // The receiver lasts as long as the call.
                let _ = asked.send(approval.clone());
            }
            progress.send_replace(Some(step));
        };
        let outcome =
            Box::pin(async move { client.call_json(&call_project, call, approval_wait, watch).await });
        Self { project, request, started_at: Instant::now(), outcome, questions, latest }
    }

    pub fn fingerprint(&self) -> Digest {
        fingerprint(&self.request)
    }

    /// Waits until the call ends or needs an approval, and sends heartbeats meanwhile.
    pub async fn next(&mut self, context: &RequestContext<RoleServer>) -> CallEvent {
        tokio::select! {
            biased;
            outcome = &mut self.outcome => CallEvent::Done(outcome),
            Some(approval) = self.questions.recv() => CallEvent::Question(approval),
            () = context.ct.cancelled() => CallEvent::Done(Err(Error::unavailable("the call was cancelled"))),
            never = heartbeat(&self.request.name, self.started_at, &self.latest, context) => match never {},
        }
    }
}

/// Returns a digest that is equal for a call and its repetition.
pub fn fingerprint(request: &CallToolRequestParams) -> Digest {
    let mut call = json!([request.name, request.arguments.clone().unwrap_or_default()]);
    call.sort_all_objects();
    Digest::of(call.to_string().as_bytes())
}

/// Tells a client that asked for progress that the call is alive.
async fn heartbeat(
    tool: &str,
    started_at: Instant,
    latest: &watch::Receiver<Option<Progress>>,
    context: &RequestContext<RoleServer>,
) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    loop {
        tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        let waited = started_at.elapsed();
        let progress = ProgressNotificationParam::new(token.clone(), waited.as_secs_f64());
        let default_message = || format!("{tool} has run for {} s", waited.as_secs());
        let message = latest.borrow().as_ref().map_or_else(default_message, Progress::to_string);
        // A lost heartbeat does not affect the call.
        let _ = context.peer.notify_progress(progress.with_message(message)).await;
    }
}
