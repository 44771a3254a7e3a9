//! Putting a request for approval to the client's user, on either revision.
//!
//! Before 2026 the server sends a request of its own. From then on it returns the question, and the client
//! makes the same call again with the reply. Meanwhile the call runs on, parked here under a token that
//! works once. Only the client's own side of the protocol carries a reply, and no tool's argument does.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{CallToolRequestParams, InputRequest, InputRequiredResult, ServerRequest};
use rmcp::service::{PeerRequestOptions, RequestContext};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::form;
use super::running::Running;
use crate::api::{Answer, Approval, ApprovalId, Code, Digest, Error, Project, Result};
use crate::daemon::Client;
use crate::policy::EGRESS;
use crate::util::{self, lock};

const QUESTION: &str = "approval";
/// How long a parked call waits for its client, once its request is settled.
const PARKED_FOR: Duration = Duration::from_secs(900);

pub struct Questions {
    client: Arc<Client>,
    /// Those whose dialog may still be open.
    shown: Mutex<HashSet<ApprovalId>>,
    parked: Mutex<HashMap<String, Parked>>,
}

struct Parked {
    running: Running,
    approval: Approval,
    _attending: AbortOnDropHandle<()>,
}

pub fn can_ask(context: &RequestContext<RoleServer>) -> bool {
    let elicitation = context.client_capabilities().and_then(|capabilities| capabilities.elicitation);
    elicitation.is_some_and(|modes| modes.form.is_some() || modes.url.is_none())
}

/// Equal for a call and its repetition.
pub fn identity(request: &CallToolRequestParams) -> Digest {
    let mut call = json!([request.name, request.arguments.clone().unwrap_or_default()]);
    call.sort_all_objects();
    Digest::of(call.to_string().as_bytes())
}

fn via(context: &RequestContext<RoleServer>) -> String {
    let name = context.client_info().map(|client| client.name).unwrap_or_default();
    format!("a dialog in {}", crate::api::abridged(&name, 60))
}

impl Questions {
    pub fn new(client: Arc<Client>) -> Arc<Self> {
        Arc::new(Self { client, shown: Mutex::default(), parked: Mutex::default() })
    }

    /// True only the first time, so that a client that never shows it is not asked for ever.
    pub fn is_new(&self, approval: &Approval) -> bool {
        lock(&self.shown).insert(approval.id.clone())
    }

    /// Before 2026. The dialog outlasts the call, and closes when the request is settled elsewhere.
    pub async fn send(
        self: &Arc<Self>,
        approval: Approval,
        project: Project,
        context: &RequestContext<RoleServer>,
    ) -> Option<()> {
        let request = ServerRequest::ElicitRequest(form::question(&approval)?);
        let mut dialog =
            context.peer.send_cancellable_request(request, PeerRequestOptions::no_options()).await.ok()?;
        let (this, via) = (self.clone(), via(context));
        util::spawn(async move {
            tokio::select! {
                reply = &mut dialog.rx => {
                    let answer = form::answer(&json!(reply.ok().and_then(|reply| reply.ok())));
                    if let Err(error) = this.pass_on(&project, &approval.id, answer, &via).await {
                        eprintln!("fumehood: {}", crate::api::Lines::message(error).text());
                    }
                }
                () = this.client.attend(&project, &approval.id, false) => {
                    lock(&this.shown).remove(&approval.id);
                    let _ = dialog.cancel(Some("it was settled elsewhere".into())).await;
                }
            }
        });
        Some(())
    }

    /// From 2026.
    pub fn park(self: &Arc<Self>, running: Running, approval: Approval) -> Result<InputRequiredResult> {
        let question = form::question(&approval).ok_or_else(|| Error::internal("a question has no form"))?;
        let token = crate::api::random_secret()?;
        let (this, project, id, own_token) =
            (self.clone(), running.project.clone(), approval.id.clone(), token.clone());
        let attending = util::spawn(async move {
            this.client.attend(&project, &id, true).await;
            lock(&this.shown).remove(&id);
            tokio::time::sleep(PARKED_FOR).await;
            lock(&this.parked).remove(&own_token);
        });
        lock(&self.parked).insert(
            token.clone(),
            Parked { running, approval, _attending: AbortOnDropHandle::new(attending) },
        );
        Ok(InputRequiredResult::new(
            Some([(QUESTION.into(), InputRequest::Elicitation(question))].into()),
            Some(token),
        ))
    }

    /// The parked call that this request takes up, once its reply has been passed on.
    pub async fn resume(
        &self,
        request: &CallToolRequestParams,
        context: &RequestContext<RoleServer>,
    ) -> Result<Option<Running>> {
        let parked = {
            let mut parked = lock(&self.parked);
            if parked.is_empty() && request.request_state.is_none() {
                return Ok(None);
            }
            let identity = identity(request);
            let is_same = |one: &Parked| one.running.identity() == identity;
            let token =
                request.request_state.as_ref().filter(|token| parked.get(*token).is_some_and(is_same));
            let found = token.and_then(|token| parked.remove(token));
            // A client that begins again has dropped its dialog. The old call must not take the approval.
            parked.retain(|_, one| found.is_some() || !is_same(one) || one.approval.tool == EGRESS);
            found
        };
        let Some(Parked { running, approval, _attending }) = parked else {
            let late = "this reply is to no open question, and its call may have run already. Check that before you call again";
            return request.request_state.as_ref().map_or(Ok(None), |_| Err(Error::conflict(late)));
        };
        let reply = request.input_responses.as_ref().and_then(|replies| replies.get(QUESTION));
        self.pass_on(
            &running.project,
            &approval.id,
            reply.map_or(Answer::Dismiss, form::answer),
            &via(context),
        )
        .await?;
        Ok(Some(running))
    }

    async fn pass_on(&self, project: &Project, id: &ApprovalId, answer: Answer, via: &str) -> Result<()> {
        let answered = self.client.answer(project, id, answer, via).await;
        lock(&self.shown).remove(id);
        match answered {
            Err(error) if error.code != Code::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
