//! Asks the client's user for an approval, by elicitation, on either revision of MCP.
//!
//! Before 2026 the server sends a request of its own. From then on it returns the question, and the client makes the
//! same call again with the reply. Meanwhile the call stays open in the daemon, suspended here under a token that works
//! once. Only the client's own side of the protocol carries a reply, and no tool's argument does.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{CallToolRequestParams, InputRequest, InputRequiredResult, ServerRequest};
use rmcp::service::{PeerRequestOptions, RequestContext};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::form;
use super::pending_call::{PendingCall, fingerprint};
use crate::api::{Answer, AnswerApproval, Approval, ApprovalId, AwaitAnswer, Code, Error, Project, Result};
use crate::daemon::Client;
use crate::policy::EGRESS;
use crate::util::{self, lock};

const INPUT_KEY: &str = "approval";
/// How long a suspended call waits for its client, once its approval has been answered or has expired.
const SUSPENDED_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Elicitations {
    client: Arc<Client>,
    /// The approvals whose dialog may still be open.
    shown: Mutex<HashSet<ApprovalId>>,
    suspended: Mutex<HashMap<String, SuspendedCall>>,
}

struct SuspendedCall {
    call: PendingCall,
    approval: Approval,
    _expiry: AbortOnDropHandle<()>,
}

/// Returns whether the client can show a form.
pub fn can_ask(context: &RequestContext<RoleServer>) -> bool {
    let elicitation = context.client_capabilities().and_then(|capabilities| capabilities.elicitation);
    elicitation.is_some_and(|modes| modes.form.is_some() || modes.url.is_none())
}

fn via(context: &RequestContext<RoleServer>) -> String {
    let name = context.client_info().map(|client| client.name).unwrap_or_default();
    format!("a dialog in {}", crate::api::abridged(&name, 60))
}

impl Elicitations {
    pub fn new(client: Arc<Client>) -> Arc<Self> {
        Arc::new(Self { client, shown: Mutex::default(), suspended: Mutex::default() })
    }

    /// Returns true only the first time for each approval, so that a client that never shows the dialog is not asked
    /// for ever.
    pub fn is_new(&self, approval: &Approval) -> bool {
        lock(&self.shown).insert(approval.id.clone())
    }

    /// Opens a dialog in a client from before 2026. The dialog outlasts the call, and closes if the approval is
    /// answered elsewhere.
    pub async fn send(
        self: &Arc<Self>,
        approval: Approval,
        project: Project,
        context: &RequestContext<RoleServer>,
    ) -> Option<()> {
        let request = ServerRequest::ElicitRequest(form::question(&approval)?);
        let mut dialog =
            context.peer.send_cancellable_request(request, PeerRequestOptions::no_options()).await.ok()?;
        let this = self.clone();
        let via = via(context);
        util::spawn(async move {
            tokio::select! {
                reply = &mut dialog.rx => {
                    let answer = form::answer(&json!(reply.ok().and_then(|reply| reply.ok())));
                    if let Err(error) = this.submit_answer(&project, &approval.id, answer, &via).await {
                        eprintln!("fumehood: {}", crate::api::Lines::message(error).text());
                    }
                }
                _ = this.client.call(&project, AwaitAnswer { id: approval.id.clone(), extends_wait: false }, drop) => {
                    lock(&this.shown).remove(&approval.id);
                    // If the client has gone, so has its dialog.
                    let _ = dialog.cancel(Some("it was settled elsewhere".into())).await;
                }
            }
        });
        Some(())
    }

    /// Suspends a call, and returns the question for a client from 2026 on.
    pub fn suspend(self: &Arc<Self>, call: PendingCall, approval: Approval) -> Result<InputRequiredResult> {
        let question = form::question(&approval).ok_or_else(|| Error::internal("a question has no form"))?;
        let token = crate::api::random_secret()?;
        let this = self.clone();
        let project = call.project.clone();
        let id = approval.id.clone();
        let own_token = token.clone();
        let expiry = util::spawn(async move {
            this.client.call(&project, AwaitAnswer { id: id.clone(), extends_wait: true }, drop).await.ok();
            lock(&this.shown).remove(&id);
            tokio::time::sleep(SUSPENDED_TIMEOUT).await;
            lock(&this.suspended).remove(&own_token);
        });
        lock(&self.suspended)
            .insert(token.clone(), SuspendedCall { call, approval, _expiry: AbortOnDropHandle::new(expiry) });
        Ok(InputRequiredResult::new(
            Some([(INPUT_KEY.into(), InputRequest::Elicitation(question))].into()),
            Some(token),
        ))
    }

    /// Submits the reply that this request carries, and returns the suspended call that it continues.
    pub async fn resume(
        &self,
        request: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<Option<PendingCall>> {
        let suspended = {
            let mut suspended = lock(&self.suspended);
            if suspended.is_empty() && request.request_state.is_none() {
                return Ok(None);
            }
            let fingerprint = fingerprint(request);
            let is_same = |other: &SuspendedCall| other.call.fingerprint() == fingerprint;
            let token =
                request.request_state.as_ref().filter(|token| suspended.get(*token).is_some_and(is_same));
            let found = token.and_then(|token| suspended.remove(token));
            // A client that begins again has dropped its dialog. The old call must not take the approval.
            suspended.retain(|_, other| found.is_some() || !is_same(other) || other.approval.tool == EGRESS);
            found
        };
        let Some(SuspendedCall { call, approval, _expiry }) = suspended else {
            let late = "this reply is to no open question, and its call may have run already. Check that before you call again";
            return request.request_state.as_ref().map_or(Ok(None), |_| Err(Error::conflict(late)));
        };
        let reply = request.input_responses.as_ref().and_then(|replies| replies.get(INPUT_KEY));
        self.submit_answer(
            &call.project,
            &approval.id,
            reply.map_or(Answer::Dismiss, form::answer),
            &via(context),
        )
        .await?;
        Ok(Some(call))
    }

    async fn submit_answer(
        &self,
        project: &Project,
        id: &ApprovalId,
        answer: Answer,
        via: &str,
    ) -> Result<()> {
        let answered =
            self.client.call(project, AnswerApproval { id: id.clone(), answer, via: via.into() }, drop).await;
        lock(&self.shown).remove(id);
        match answered {
            Err(error) if error.code != Code::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
