//! The command line. Results go to stdout, and everything said about them to stderr.

mod approvals;
mod arguments;
mod audit;
mod flags;
mod init;
mod install;
mod policy;
mod progress;
mod raw;
mod report;
mod terminal;
mod token;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use serde::Serialize;

use self::arguments::{Cli, Command, TemplateCommand};
use self::flags::CommandFlags;
use self::progress::watcher;
use self::terminal::{Gathered, Streams, complain, remark, say};
use crate::api::{
    self, Answer, Apply, Changes, CheckStatus, Collect, CommandResult, Create, Destroy, Door, Exec, Expose,
    Extent, Lines, List, Operation, Pause, Project, Reference, Snapshot,
};
use crate::daemon::{self, Client, Patience};
use crate::frontends::{http, mcp};
use crate::wire::Input;
use crate::workspace::land;

/// As `timeout` and `docker run` have them, so that they stand apart from a command's own exit codes.
const TIMED_OUT: u8 = 124;
const COULD_NOT_RUN: u8 = 125;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let failure = if matches!(cli.command, Command::Run { .. } | Command::Exec { .. } | Command::Shell { .. })
    {
        COULD_NOT_RUN
    } else {
        1
    };
    let outcome = match &cli.command {
        Command::Daemon { state, detach } => return run_daemon(state, *detach),
        Command::Land { record } => return exit_with(land::carry_out(record).map_err(Into::into)),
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
        complain(format_args!("{error:#}"));
        failure.into()
    })
}

fn run_daemon(state: &std::path::Path, detach: bool) -> ExitCode {
    let run = || -> anyhow::Result<()> {
        if detach {
            return Ok(daemon::detach(state)?);
        }
        use tracing_subscriber::filter::{LevelFilter, Targets};
        use tracing_subscriber::prelude::*;
        // That crate logs each failure that it also returns, and each retry would add a line.
        let wanted =
            Targets::new().with_default(LevelFilter::INFO).with_target("kube_client", LevelFilter::OFF);
        // A complaint about a log on a full disk would go to that same log, and panic.
        tracing_subscriber::fmt()
            .log_internal_errors(false)
            .with_writer(|| RedactedStderr)
            .finish()
            .with(wanted)
            .init();
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
        runtime.block_on(daemon::serve(state)).map_err(|error| anyhow::anyhow!(error.message))
    };
    exit_with(run())
}

/// The daemon's log, which gets each event in one write.
struct RedactedStderr;

impl std::io::Write for RedactedStderr {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        let redacted = crate::policy::secret_text::redacted(&String::from_utf8_lossy(event));
        std::io::stderr().write_all(redacted.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// For what another Fumehood process has started, which reads the cause of a failure from stdout.
fn exit_with(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = say(Lines::trusted(error));
            ExitCode::FAILURE
        }
    }
}

async fn dispatch(cli: Cli) -> anyhow::Result<ExitCode> {
    let (door, command) = match cli.command {
        Command::Mcp(roots) => {
            return mcp::serve(&super::named_folders(cli.project, roots.root))
                .await
                .map(|()| ExitCode::SUCCESS);
        }
        Command::Serve { options, roots } => {
            let is_named = cli.project.is_some() || !roots.root.is_empty();
            let folders = super::named_folders(cli.project.or(Some(".".into())), roots.root);
            let served =
                http::serve(*options, (&folders, is_named), |listening| announce(&listening, cli.json)).await;
            return served.map(|()| ExitCode::SUCCESS);
        }
        Command::Console(options) => {
            let tell = |link: &str| match cli.json {
                true => Ok(terminal::say_json(&serde_json::json!({"url": link}).to_string())?),
                false => {
                    remark(
                        "this link logs in once. The console ends at Ctrl-C, or five minutes after its page has closed",
                    );
                    Ok(say(link)?)
                }
            };
            let project = super::project_in(cli.project.as_slice())?;
            return http::console::open(options, project, tell).await.map(|()| ExitCode::SUCCESS);
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fumehood", &mut script);
            return Ok(say(Lines::trusted(String::from_utf8_lossy(&script).trim_end()))
                .map(|()| ExitCode::SUCCESS)?);
        }
        brief @ (Command::Run { .. } | Command::Doctor | Command::Init(_) | Command::Install { .. }) => {
            (Door::Run, brief)
        }
        other => (Door::Cli, other),
    };
    let patience = if terminal::is_attended() { Patience::Usual } else { Patience::OnRetry };
    let (client, project) = (Client::new(door, patience)?, super::project_in(cli.project.as_slice())?);
    Shell { client, project, has_project: cli.project.is_some(), json: cli.json }.perform(command).await
}

fn announce(listening: &http::Listening, as_json: bool) -> anyhow::Result<()> {
    let http::Listening { url, project, token_file, token } = listening;
    if as_json || token.is_some() {
        return Ok(terminal::say_json(&serde_json::to_string(listening)?)?);
    }
    let token = token_file.as_ref().map_or("FUMEHOOD_TOKEN".into(), |file| file.display().to_string());
    let reach = project
        .as_ref()
        .map_or("can name no folder".into(), |project| format!("is for the project {}", project.display()));
    Ok(say(Lines::from_iter([
        format!("Listening on {url}/mcp, and for older clients on {url}/sse"),
        format!("The REST API is at {url}/v1, and the console at {url}/"),
        format!("The server's own token is in {token}, and {reach}"),
    ]))?)
}

struct Shell {
    client: Client,
    project: Project,
    /// The user named it.
    has_project: bool,
    json: bool,
}

impl Shell {
    async fn perform(&self, command: Command) -> anyhow::Result<ExitCode> {
        let Self { client, project, .. } = self;
        match command {
            Command::Run { sandbox, command, apply, discard } => {
                let mut request = sandbox.request(None);
                if request.from_snapshot.is_none() && request.workspace.is_none() {
                    request.workspace = ".".parse().ok();
                }
                let created = self.call(request).await?;
                report::creation(&created).iter().for_each(remark);
                // The sandbox ends when this process does, however that comes about.
                let outcome = self.exec(command.request(created.sandbox_id.clone().into())?).await;
                let waiting = client.approvals(project).await.unwrap_or_default();
                if waiting.iter().any(|approval| approval.sandbox_id.as_ref() == Some(&created.sandbox_id)) {
                    remark(
                        "a request ends with its sandbox. Run this again on a terminal, or use `create` and `exec`",
                    );
                }
                let has_succeeded = outcome.as_ref().is_ok_and(|code| *code == ExitCode::SUCCESS);
                let is_wanted = (apply && has_succeeded || discard).then_some(apply);
                self.offer(created.sandbox_id, is_wanted).await?;
                return outcome;
            }
            Command::Exec { sandbox, command } => return self.exec(command.request(sandbox)?).await,
            Command::Shell { sandbox } => return self.exec(CommandFlags::shell().request(sandbox)?).await,
            Command::Pause { sandbox } => self.pause(sandbox, true).await?,
            Command::Resume { sandbox } => self.pause(sandbox, false).await?,
            Command::Gc { older_than, volume } => {
                let collected =
                    client.collect(project, Collect { days: older_than, volumes: volume }).await?;
                self.show(&collected, report::collected(&collected), &[])?;
            }
            Command::Create { persistent, sandbox, env } => {
                let request =
                    Create { persistent: persistent.then_some(true), ..sandbox.request(Some(env.parsed()?)) };
                let created = self.call(request).await?;
                self.show(&created, &created.sandbox_id, &report::creation(&created))?;
            }
            Command::Snapshot { sandbox, name, kind } => {
                let taken = self.call(Snapshot { sandbox_id: sandbox, name, kind }).await?;
                let omitted: Vec<_> = taken.omitted.iter().map(|what| format!("left out {what}")).collect();
                self.show(&taken, &taken.snapshot_id, &omitted)?;
            }
            Command::Destroy { target, snapshot, force } => {
                let request = match snapshot || target.parse::<crate::api::SnapshotId>().is_ok() {
                    true => Destroy { snapshot_id: Some(target), ..Destroy::default() },
                    false => Destroy { sandbox_id: Some(target), snapshot_id: None, force: Some(force) },
                };
                let destroyed = self.call(request).await?;
                self.show(&destroyed, &destroyed.removed, &destroyed.notes)?;
            }
            Command::Changes { sandbox, paths, patch, list } => {
                self.changes(Changes { sandbox_id: sandbox, paths, page: None }, patch, list).await?;
            }
            Command::Apply { sandbox, paths, digest, branch } => {
                return self.apply(Apply { sandbox_id: sandbox, paths, digest, branch }).await;
            }
            Command::Undo { id } => return self.undo(id).await,
            Command::Cp { from, to } => self.copy(arguments::transfer(&from, &to)?).await?,
            Command::Expose { sandbox, port } => {
                let exposed = self.call(Expose { sandbox_id: sandbox, port }).await?;
                self.show(&exposed, &exposed.url, &exposed.notes)?;
            }
            Command::Install { targets, extras } => return self.install(&targets, extras).await,
            Command::Uninstall(targets) => return self.uninstall(&targets),
            Command::Init(options) => self.init(options).await?,
            Command::Token(command) => self.token(command).await?,
            Command::Approvals => self.approvals().await?,
            Command::Approve { id, once, sandbox, always, yes } => {
                let flags = [(once, Extent::Once), (sandbox, Extent::Sandbox), (always, Extent::Always)];
                let extent = flags.into_iter().find_map(|(is_given, extent)| is_given.then_some(extent));
                self.approve(&id, extent, yes).await?;
            }
            Command::Deny { id } => self.answer(&id, Answer::Deny).await?,
            Command::Audit(command) => return self.audit(command).await,
            Command::Replay { sandbox, env } => {
                let values = env.into_iter().collect();
                let replayed = self.attended(|watch| client.replay(project, sandbox, values, watch)).await?;
                self.show(&replayed, report::replay(&replayed), &replayed.warnings)?;
                return Ok(u8::from(!replayed.is_same).into());
            }
            Command::Policy(command) => return self.policy(command).await,
            Command::Ls => {
                let listing = self.call(List {}).await?;
                self.show(&listing, report::listing(&listing), &[])?;
            }
            Command::Template(command) => {
                let is_removal = matches!(command, TemplateCommand::Rm { .. });
                let mut templates = Vec::new();
                for task in command.tasks()? {
                    templates = self.attended(|watch| client.template(project, task, watch)).await?;
                }
                let removed = templates.first().filter(|_| is_removal).map(|template| template.name.clone());
                self.show(
                    &templates,
                    removed.map_or_else(|| report::templates(&templates), Lines::from),
                    &[],
                )?;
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
            Command::Mcp(_)
            | Command::Serve { .. }
            | Command::Console(_)
            | Command::Completions { .. }
            | Command::Daemon { .. }
            | Command::Land { .. } => {
                unreachable!("these need no client")
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn call<O: Operation>(&self, request: O) -> api::Result<O::Output> {
        self.attended(|watch| self.client.call(&self.project, request, watch)).await
    }

    async fn pause(&self, sandbox_id: Reference, is_wanted: bool) -> anyhow::Result<()> {
        let info = self.client.pause(&self.project, Pause { sandbox_id, is_wanted }).await?;
        self.show(&info, format_args!("{} is {}.", info.sandbox_id, info.state), &[])
    }

    async fn stream(&self, request: Exec) -> api::Result<CommandResult> {
        let (mut streams, mut gathered) = (Streams::new(), Gathered::default());
        let output = async |output| {
            if !self.json {
                return streams.write(output).await;
            }
            gathered.add(output);
            Ok(())
        };
        let input = async || terminal::next_input().await.map(|bytes| Input::Data(bytes.into()));
        let result = self
            .attended(|watch| self.client.attach(&self.project, (request, None), input, output, watch))
            .await?;
        Ok(gathered.into_result(result))
    }

    async fn exec(&self, request: Exec) -> anyhow::Result<ExitCode> {
        let result = match request.tty == Some(true) && terminal::is_attended() {
            true => raw::attach(&self.client, &self.project, request).await?,
            false => self.stream(request).await?,
        };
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
        text: impl Into<Lines>,
        remarks: &[String],
    ) -> anyhow::Result<()> {
        if self.json {
            return Ok(terminal::say_json(&serde_json::to_string_pretty(result)?)?);
        }
        remarks.iter().for_each(remark);
        Ok(say(text)?)
    }
}
