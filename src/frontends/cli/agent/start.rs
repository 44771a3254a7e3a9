//! Creates an agent's sandbox and runs the agent on the terminal, for its work and for a login alike.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};

use super::screen::{self, Connection};
use crate::agents::Launch;
use crate::api::{
    self, AGENT_VARIABLE, AgentDescription, Attach, CommandResult, Create, Env, Error, Exec, Frontend,
    MAX_SECONDS, RunAgent, SandboxId, Seconds,
};
use crate::daemon::{ApprovalWait, Client};
use crate::frontends::cli::context::Context;
use crate::frontends::cli::terminal::{self, print_note};
use crate::frontends::cli::{raw_mode, report};

pub fn has_terminal() -> bool {
    terminal::is_interactive() && io::stdout().is_terminal()
}

fn variables<const N: usize>(all: [(&str, &str); N]) -> api::Result<Env> {
    BTreeMap::from(all.map(|(name, value)| (name.to_owned(), value.to_owned())))
        .try_into()
        .map_err(Error::internal)
}

pub fn client_for(launch: &Launch, is_detached: bool) -> api::Result<Client> {
    let approval_wait = match (is_detached, terminal::is_interactive()) {
        (true, _) => ApprovalWait::Endless,
        (_, true) => ApprovalWait::AsConfigured,
        _ => ApprovalWait::OnRetry,
    };
    Ok(Client::new(Frontend::Run, approval_wait)?.running_agent(launch.access.clone(), launch.keys.clone()))
}

/// Creates the agent's sandbox, and returns the request that runs the agent there. The sandbox ends when this process does, however
/// that comes about, and its work is then kept.
pub async fn create(
    context: &Context,
    launch: Launch,
    mut request: Create,
    env: &Env,
    has_tty: bool,
) -> api::Result<(api::Created, RunAgent)> {
    let term = if has_tty { variables([raw_mode::TERM])? } else { Env::default() };
    let env = [&launch.env, env].iter().try_fold(term, |all, more| all.with(more)).map_err(Error::invalid)?;
    request.allow_hosts.iter_mut().for_each(|allowed| allowed.extend(launch.hosts.iter().cloned()));
    request.env = Some(variables([(AGENT_VARIABLE, "1")])?);
    let volumes = launch.volumes.into_iter().chain(request.volumes.take().into_iter().flatten()).collect();
    let created = context.call(Create { volumes: Some(volumes), ..request }).await?;
    launch.notes.iter().chain(&report::creation(&created)).for_each(print_note);
    let description = AgentDescription {
        agent: launch.access.name,
        is_detached: false,
        disposition: None,
        link_hosts: launch.link_hosts,
    };
    let command = Exec {
        env: Some(env),
        timeout_seconds: Some(Seconds::of::<MAX_SECONDS>()),
        tty: has_tty.then_some(true),
        ..Exec::new(created.sandbox_id.clone().into(), launch.command)
    };
    let command = Attach { request: command, window: raw_mode::window() };
    Ok((created, RunAgent { command, description, files: launch.files, branch: None }))
}

pub async fn run_on_terminal(
    context: &Context,
    id: &SandboxId,
    run: RunAgent,
) -> anyhow::Result<CommandResult> {
    let description = run.description.clone();
    print_note(format_args!("{} runs in {id}. Ctrl-] opens Fumehood's menu", description.agent));
    let result = screen::attach(context, id, &description, Connection::Owner, run).await?;
    Ok(result.ok_or_else(|| Error::internal("the terminal has left its own agent"))?)
}
