//! Handlers that run a coding agent inside a sandbox, list such agents, and join one's terminal.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::handler::{Handler, Invocation, in_workspace, sync_workspace};
use crate::api::{Attach, Error, JoinAgent, ListAgents, Reference, ReportAgentFailure, Result, RunAgent};
use crate::gate::CallContext;
use crate::manager::ManagedSandbox;
use crate::sandbox::agent::{self, AgentSession};
use crate::sandbox::{Attachment, Sandbox};
use crate::wire::{self, Input};
use crate::working_copy;

/// The user's edits are looked for no more often than this.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// The time between saves of the conversations, which is at least this many times as long as a save takes.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_PER_SAVE: u32 = 50;

impl Handler for RunAgent {
    fn followed_sandbox(&self) -> Option<&Reference> {
        Some(&self.command.request.sandbox_id)
    }

    async fn handle(
        self,
        Invocation { components, context, mut input, output }: Invocation<'_>,
    ) -> Result<Self::Output> {
        let Self { command: Attach { request, window }, description, files, branch } = self;
        let has_terminal = request.tty == Some(true);
        let run = async |sandbox: Arc<Sandbox>, permit| {
            if let Some((branch, copy)) = branch.as_ref().zip(sandbox.working_copy.as_ref()) {
                Box::pin(working_copy::check_branch(copy, context, branch.clone())).await?;
            }
            agent::write_files(&sandbox, &permit, files).await?;
            let (session, typed) = components.agents.begin(
                &sandbox,
                description,
                has_terminal,
                context.session,
                &components.background,
            );
            let (synced, to_agent) = mpsc::channel(1);
            let of_owner = async {
                while let Some(input) = input.recv().await {
                    session.input.send(input).await.ok();
                }
            };
            let managed = components.launcher.registry.get(sandbox.id());
            let feed = async {
                tokio::join!(
                    of_owner,
                    sync_at_each_line(context, managed.clone(), typed, synced),
                    Box::pin(save_conversations(managed.as_deref(), &session))
                )
            };
            let attachment = Attachment { input: to_agent, window, output };
            wire::with_background(Box::pin(agent::run(&sandbox, permit, &session, attachment)), feed).await
        };
        in_workspace(components, context, request.sandbox_id.clone(), request, run).await
    }
}

/// Passes the input on, and brings the user's edits in before each message that the user sends.
async fn sync_at_each_line(
    context: &CallContext,
    sandbox: Option<Arc<ManagedSandbox>>,
    mut typed: mpsc::Receiver<Input>,
    synced: mpsc::Sender<Input>,
) {
    let mut latest = Instant::now();
    while let Some(input) = typed.recv().await {
        if let (Input::Data(bytes), Some(sandbox)) = (&input, &sandbox)
            && memchr::memchr2(b'\r', b'\n', bytes).is_some()
            && latest.elapsed() >= SYNC_INTERVAL
        {
            Box::pin(sync_workspace(context, sandbox)).await;
            latest = Instant::now();
        }
        // The agent may have closed its input.
        synced.send(input).await.ok();
    }
}

/// Saves the volumes while the agent works, so that a crash does not take its conversation along.
async fn save_conversations(sandbox: Option<&ManagedSandbox>, session: &AgentSession) {
    let Some((sandbox, volumes)) = sandbox.zip(sandbox.and_then(|sandbox| sandbox.volumes.as_ref())) else {
        return;
    };
    let (mut took, mut saved_at) = (Duration::ZERO, Instant::now());
    loop {
        tokio::time::sleep(SAVE_INTERVAL.max(took * INTERVAL_PER_SAVE)).await;
        if session.may_have_worked_since(saved_at) {
            saved_at = Instant::now();
            // The save at the sandbox's end tells of a failure that lasts.
            volumes.save(&sandbox.guest, &sandbox.info, sandbox.spec.basis.as_ref()).await;
            took = saved_at.elapsed();
        }
    }
}

impl Handler for JoinAgent {
    fn followed_sandbox(&self) -> Option<&Reference> {
        Some(&self.sandbox_id)
    }

    async fn handle(
        self,
        Invocation { components, context, input, output }: Invocation<'_>,
    ) -> Result<Self::Output> {
        let mut all = components.agents.all().into_iter();
        let Some(session) = all.find(|session| *session.sandbox.sandbox_id == *self.sandbox_id) else {
            let cause =
                Error::not_found(format!("no agent runs in `{}`. See `fumehood ls`", self.sandbox_id));
            return Err(components.gate.refuse(context, &self, cause));
        };
        let context = context.in_project(&session.sandbox.project)?;
        let permit = components.gate.admit(&context, Some(&session.sandbox.sandbox_id), self).await?;
        let ended = session.join(permit, input, &output).await?;
        components.agents.remove(&session);
        Ok(ended)
    }
}

impl Handler for ListAgents {
    async fn handle(self, Invocation { components, .. }: Invocation<'_>) -> Result<Self::Output> {
        let waiting = components.gate.queue.open_requests();
        Ok(components.agents.all().iter().map(|session| session.describe(&waiting)).collect())
    }
}

impl Handler for ReportAgentFailure {
    async fn handle(self, Invocation { components, .. }: Invocation<'_>) -> Result<Self::Output> {
        if let Some(session) =
            components.agents.all().iter().find(|session| session.sandbox.sandbox_id == self.sandbox_id)
        {
            session.failure.get_or_init(|| self.failure);
        }
        Ok(())
    }
}
