//! A call that is under way in the daemon. Dropping it cancels the call.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use rmcp::RoleServer;
use rmcp::model::{CallToolRequestParams, ProgressNotificationParam};
use rmcp::service::RequestContext;
use tokio::sync::{mpsc, watch};

use super::asking;
use crate::api::{Approval, Call, Digest, Error, Progress, Project, Result};
use crate::daemon::{Client, Patience};

const HEARTBEAT: Duration = Duration::from_secs(2);

pub struct Running {
    pub project: Project,
    request: CallToolRequestParams,
    began: Instant,
    outcome: BoxFuture<'static, Result<String>>,
    questions: mpsc::UnboundedReceiver<Box<Approval>>,
    latest: watch::Receiver<Option<Progress>>,
}

pub enum Turn {
    /// The result as JSON.
    Done(Result<String>),
    Question(Box<Approval>),
}

impl Running {
    pub fn new(
        client: Arc<Client>,
        project: Project,
        request: CallToolRequestParams,
        call: Call,
        patience: Patience,
    ) -> Self {
        let ((progress, latest), (asked, questions), place) =
            (watch::channel(None), mpsc::unbounded_channel(), project.clone());
        let watch = move |step: Progress| {
            if let Progress::Asking(approval) = &step {
                let _ = asked.send(approval.clone());
            }
            progress.send_replace(Some(step));
        };
        let outcome = Box::pin(async move { client.call_json(&place, call, patience, watch).await });
        Self { project, request, began: Instant::now(), outcome, questions, latest }
    }

    pub fn identity(&self) -> Digest {
        asking::identity(&self.request)
    }

    pub async fn next(&mut self, context: &RequestContext<RoleServer>) -> Turn {
        tokio::select! {
            biased;
            outcome = &mut self.outcome => Turn::Done(outcome),
            Some(approval) = self.questions.recv() => Turn::Question(approval),
            () = context.ct.cancelled() => Turn::Done(Err(Error::unavailable("the call was cancelled"))),
            never = heartbeat(&self.request.name, self.began, &self.latest, context) => match never {},
        }
    }
}

/// Tells a client that asked for progress that the call is alive.
async fn heartbeat(
    tool: &str,
    began: Instant,
    latest: &watch::Receiver<Option<Progress>>,
    context: &RequestContext<RoleServer>,
) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let waited = began.elapsed();
        let progress = ProgressNotificationParam::new(token.clone(), waited.as_secs_f64());
        let usual = || format!("{tool} has run for {} s", waited.as_secs());
        let message = latest.borrow().as_ref().map_or_else(usual, Progress::to_string);
        let _ = context.peer.notify_progress(progress.with_message(message)).await;
    }
}
