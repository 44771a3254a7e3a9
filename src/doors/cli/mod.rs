//! The command line. Results go to stdout, and everything said about them to stderr.

mod arguments;
mod progress;
mod report;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;

use self::arguments::{Cli, Command, PolicyCommand, TemplateCommand};
use self::progress::watcher;
use self::terminal::{Gathered, Streams, remark, say};
use crate::api::{CheckStatus, Destroy, Door, Exec, Expose, List, Project, Question, Snapshot};
use crate::daemon::{self, Client};

/// As `timeout` and `docker run` have them, so that they stand apart from a command's own exit codes.
const TIMED_OUT: u8 = 124;
const COULD_NOT_RUN: u8 = 125;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let failure =
        if matches!(cli.command, Command::Run { .. } | Command::Exec { .. }) { COULD_NOT_RUN } else { 1 };
    let outcome = match &cli.command {
        Command::Daemon { state, detach } => return run_daemon(state, *detach),
        _ => tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(
            |runtime| {
                let outcome = runtime.block_on(dispatch(cli));
                // A read of stdin may never return.
                runtime.shutdown_background();
                outcome
            },
        ),
    };
    outcome.unwrap_or_else(|error| {
        remark(format_args!("{error:#}"));
        failure.into()
    })
}

fn run_daemon(state: &std::path::Path, detach: bool) -> ExitCode {
    let run = || -> anyhow::Result<()> {
        if detach {
            return Ok(daemon::detach(state)?);
        }
        tracing_subscriber::fmt().with_writer(std::io::stderr).init();
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
        runtime.block_on(daemon::serve(state)).map_err(|error| anyhow::anyhow!(error.message))
    };
    // The client that started the daemon reads the cause of a failure from stdout.
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = say(error);
            ExitCode::FAILURE
        }
    }
}

async fn dispatch(cli: Cli) -> anyhow::Result<ExitCode> {
    let door = match cli.command {
        Command::Mcp => return super::mcp::serve(cli.project.as_deref()).await.map(|()| ExitCode::SUCCESS),
        Command::Run { .. } | Command::Doctor => Door::Run,
        _ => Door::Cli,
    };
    Shell { client: Client::new(door)?, project: super::project_in(cli.project.as_deref())?, json: cli.json }
        .perform(cli.command)
        .await
}

struct Shell {
    client: Client,
    project: Project,
    json: bool,
}

impl Shell {
    async fn perform(&self, command: Command) -> anyhow::Result<ExitCode> {
        let Self { client, project, .. } = self;
        match command {
            Command::Run { sandbox, command } => {
                let mut request = sandbox.request(None);
                if request.from_snapshot.is_none() && request.workspace.is_none() {
                    request.workspace = ".".parse().ok();
                }
                let created = client.call(project, request, watcher()).await?;
                created.warnings.iter().for_each(remark);
                // The sandbox ends when this process does, however that comes about.
                return self.exec(command.request(created.sandbox_id.into())?).await;
            }
            Command::Exec { sandbox, command } => return self.exec(command.request(sandbox)?).await,
            Command::Create { sandbox, env } => {
                let created = client.call(project, sandbox.request(Some(env.parsed()?)), watcher()).await?;
                self.show(&created, &created.sandbox_id, &created.warnings)?;
            }
            Command::Snapshot { sandbox, name } => {
                let taken = client
                    .call(project, Snapshot { sandbox_id: sandbox, name, kind: None }, watcher())
                    .await?;
                let omitted: Vec<_> = taken.omitted.iter().map(|what| format!("left out {what}")).collect();
                self.show(&taken, &taken.snapshot_id, &omitted)?;
            }
            Command::Destroy { target, snapshot } => {
                let request = match snapshot || target.parse::<crate::api::SnapshotId>().is_ok() {
                    true => Destroy { snapshot_id: Some(target), sandbox_id: None },
                    false => Destroy { sandbox_id: Some(target), snapshot_id: None },
                };
                let destroyed = client.call(project, request, watcher()).await?;
                self.show(&destroyed, &destroyed.removed, &[])?;
            }
            Command::Expose { sandbox, port } => {
                let exposed = client.call(project, Expose { sandbox_id: sandbox, port }, watcher()).await?;
                self.show(&exposed, &exposed.url, &[])?;
            }
            Command::Policy(PolicyCommand::Check { url, method, setup }) => {
                let ruling =
                    client.check(project, Question { target: url, method, during_setup: setup }).await?;
                self.show(&ruling, report::ruling(&ruling), &[])?;
                return Ok(u8::from(!ruling.allowed).into());
            }
            Command::Ls => {
                let listing = client.call(project, List {}, watcher()).await?;
                self.show(&listing, report::listing(&listing), &[])?;
            }
            Command::Template(command) => {
                let is_removal = matches!(command, TemplateCommand::Rm { .. });
                let templates = client.template(project, command.task()?, watcher()).await?;
                let removed = templates.first().filter(|_| is_removal).map(|template| template.name.clone());
                self.show(&templates, removed.unwrap_or_else(|| report::templates(&templates)), &[])?;
            }
            Command::Doctor => {
                let checks = client.doctor(project, watcher()).await?;
                self.show(&checks, report::checks(&checks), &[])?;
                return Ok(u8::from(checks.iter().any(|check| check.status == CheckStatus::Failed)).into());
            }
            Command::Shutdown => {
                let stopped = client.shut_down().await?;
                let text = if stopped { "The daemon has stopped." } else { "No daemon was running." };
                self.show(&serde_json::json!({"stopped": stopped}), text, &[])?;
            }
            Command::Mcp | Command::Daemon { .. } => unreachable!("these need no client"),
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn exec(&self, request: Exec) -> anyhow::Result<ExitCode> {
        let (mut streams, mut gathered) = (Streams::new(), Gathered::default());
        let output = |output| {
            if !self.json {
                return streams.write(output);
            }
            gathered.add(output);
            Ok(())
        };
        let result = self.client.attach(&self.project, request, terminal::next_input, output).await?;
        let result = gathered.into_result(result);
        if self.json {
            self.show(&result, "", &[])?;
        } else {
            result.blocked.iter().map(|blocked| &blocked.reason).chain(&result.notes).for_each(remark);
            if result.timed_out {
                remark("the command was killed at its timeout");
            }
        }
        let own_code = result.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(COULD_NOT_RUN);
        Ok(if result.timed_out { TIMED_OUT } else { own_code }.into())
    }

    fn show(
        &self,
        result: &impl Serialize,
        text: impl std::fmt::Display,
        remarks: &[String],
    ) -> anyhow::Result<()> {
        if self.json {
            return Ok(terminal::say_json(&serde_json::to_string_pretty(result)?)?);
        }
        remarks.iter().for_each(remark);
        Ok(say(text)?)
    }
}
