//! `exec` and `process`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::guest;
use super::processes::{Charge, Process, Role};
use super::recording::Step;
use super::sandbox::{Lease, Sandbox};
use super::transcript::Transcript;
use crate::api::{self, Code, CommandResult, Error, Exec, ProcessAction, ProcessId, Result, Signal, WORKDIR};
use crate::gate::Permit;
use crate::terminal;
use crate::wire::{self, Input, Offsets, Plumbing, Report, Request, Wait, Window};

/// Stands for the exit code of a command that the guest refused to start.
pub const NEVER_STARTED: i32 = 127;
const DEFAULT_TIMEOUT: u64 = 600;
/// Some clients give up on a call after a minute.
const DEFAULT_WAIT: u64 = 45;
const WAIT_AFTER_SIGNAL: u64 = 2;
const WAIT_AFTER_INPUT: u64 = 5;
/// The time that a service or an interpreter has.
const LIFELONG: Duration = Duration::from_secs(20 * 365 * 24 * 3600);
/// Wide, since a model gains nothing from a wrapped line.
pub const USUAL_WINDOW: Window = Window { rows: 50, columns: 200 };

pub async fn exec((sandbox, permit): (Lease, Permit<Exec>)) -> Result<CommandResult> {
    let usual_wait = if permit.background == Some(true) { 0 } else { DEFAULT_WAIT };
    let wait = Duration::from_secs(permit.wait_seconds.map_or(usual_wait, |wait| wait.get()));
    let (process, report) = launch(&sandbox, permit, None, wait).await?;
    read(&sandbox, &process, report).await
}

/// Starts a command and does not wait. Any `input` stands in for its `stdin`.
pub async fn start((sandbox, permit): (Lease, Permit<Exec>), input: Option<Vec<u8>>) -> Result<Arc<Process>> {
    if input.as_ref().is_some_and(|input| input.len() > api::MAX_CONTENT) {
        return Err(Error::limit(format!(
            "its input was over {} MiB, which is too much to replay",
            api::MAX_CONTENT >> 20
        )));
    }
    Ok(launch(&sandbox, permit, input, Duration::ZERO).await?.0)
}

/// Waits until a command ends, which it does by its deadline.
pub async fn finish(sandbox: &Sandbox, process: &Process) -> Result<CommandResult> {
    process.ended().await;
    read(sandbox, process, None).await
}

/// With the guest's report at the end of the wait, unless the command had to be killed then.
async fn launch(
    sandbox: &Lease,
    permit: Permit<Exec>,
    input: Option<Vec<u8>>,
    wait: Duration,
) -> Result<(Arc<Process>, Option<Report>)> {
    let stdin = input.or_else(|| Some(permit.stdin.as_ref()?.as_bytes().to_vec()));
    let (charge, command, timeout) = prepare(sandbox, &permit, plumbing(&permit, stdin.is_some()))?;
    let wait = Wait { ends_at_prompt: permit.tty == Some(true), ..Wait::for_exit(wait.min(timeout)) };
    let start = Request::Start { command, stdin: stdin.unwrap_or_default().into(), wait };
    let report = match sandbox.guest.report(start).await {
        Ok(report) => report,
        Err(error) => return Err(failed(sandbox, charge, error).await),
    };
    let process = charge.process.clone();
    let timed_out = report.exit_code.is_none() && process.deadline <= tokio::time::Instant::now();
    if timed_out {
        charge.time_out().await;
    }
    process.note_report(sandbox, &report);
    charge.release();
    Ok((process, (!timed_out).then_some(report)))
}

pub fn plumbing(request: &Exec, has_input: bool) -> Plumbing {
    match (request.tty, request.background) {
        (Some(true), _) => Plumbing::Terminal(USUAL_WINDOW),
        (_, Some(true)) if !has_input => Plumbing::Open,
        _ => Plumbing::Closed,
    }
}

/// Starts a service or an interpreter, which no deadline ends. `command` is given its number here.
pub async fn station<A>(
    sandbox: &Arc<Sandbox>,
    permit: &Permit<A>,
    (role, shown): (Role, &str),
    mut command: wire::Command,
) -> Result<Arc<Process>> {
    let charge = Charge::new(sandbox, permit, role, shown, LIFELONG)?;
    let process = charge.process.clone();
    command.pid = process.id.0;
    command.env.splice(..0, sandbox.origin.makeup.env.iter());
    sandbox.origin.workdir.enter(&mut command);
    match sandbox
        .guest
        .report(Request::Start { command, stdin: Default::default(), wait: Wait::default() })
        .await
    {
        Ok(report) => process.note_report(sandbox, &report),
        Err(error) => return Err(failed(sandbox, charge, error).await),
    }
    charge.release();
    Ok(process)
}

/// With no text, the input ends.
pub async fn feed(sandbox: &Sandbox, process: ProcessId, text: Option<&str>) -> Result<()> {
    let input = text.map_or(Input::End, |text| Input::Data(text.as_bytes().to_vec().into()));
    // First, since the command may end, and be recorded as ended, before the guest answers.
    sandbox.journal.record(|| Step::Typed { process, text: text.map(Into::into) });
    sandbox.guest.ask(&Request::Feed { pid: process.0, input }).await.map(drop)
}

pub async fn signal(sandbox: &Sandbox, process: ProcessId, signal: Signal) -> Result<()> {
    sandbox.journal.record(|| Step::Signal { process, signal });
    sandbox.guest.ask(&Request::Signal { pid: process.0, signal: signal.number() }).await.map(drop)
}

pub fn prepare(
    sandbox: &Lease,
    request: &Permit<Exec>,
    plumbing: Plumbing,
) -> Result<(Charge, wire::Command, Duration)> {
    let timeout =
        Duration::from_secs(request.timeout_seconds.map_or(DEFAULT_TIMEOUT, |timeout| timeout.get()));
    let role = if matches!(plumbing, Plumbing::Terminal(_)) { Role::Terminal } else { Role::Command };
    let charge = Charge::new(sandbox, request, role, &request.command, timeout)?;
    sandbox.journal.record(|| Step::Exec { process: charge.process.id, request: Exec::clone(request) });
    let mut command = wire::Command {
        pid: charge.process.id.0,
        line: request.command.to_string(),
        cwd: request.cwd.as_deref().unwrap_or(WORKDIR).into(),
        env: sandbox.origin.makeup.env.iter().chain(request.env.iter().flat_map(api::Env::iter)).collect(),
        plumbing,
    };
    sandbox.origin.workdir.enter(&mut command);
    Ok((charge, command, timeout))
}

/// Any error but a lost or stalled connection is the guest's own word that nothing started.
pub async fn failed(sandbox: &Sandbox, charge: Charge, error: Error) -> Error {
    if error.code != Code::Unavailable {
        charge.never_started();
    }
    drop(charge);
    sandbox.explain(error).await
}

/// Any action but `list`.
pub async fn follow((sandbox, permit): (Lease, Permit<api::Process>)) -> Result<CommandResult> {
    let request = permit.into_inner();
    let id = request
        .process_id
        .ok_or_else(|| Error::invalid("this action needs `process_id`, which exec returned"))?;
    if request.input.is_some() && request.action != ProcessAction::Write {
        return Err(Error::invalid("`input` goes with the action `write`"));
    }
    let process = sandbox.processes.get(id)?;
    let usual_wait = match request.action {
        ProcessAction::Signal => {
            signal(&sandbox, id, request.signal.unwrap_or(Signal::TERM)).await.map(|()| WAIT_AFTER_SIGNAL)?
        }
        ProcessAction::Write => {
            feed(&sandbox, id, request.input.as_deref()).await.map(|()| WAIT_AFTER_INPUT)?
        }
        ProcessAction::Read | ProcessAction::List => 0,
    };
    let wait = Duration::from_secs(request.wait_seconds.map_or(usual_wait, |wait| wait.get()));
    if !wait.is_zero() && (process.role == Role::Terminal || request.input.is_some()) {
        let (from, wait) =
            (*process.read_to.lock().await, Wait { ends_at_prompt: true, ..Wait::for_exit(wait) });
        sandbox.guest.report(Request::Watch { pid: id.0, from, wait }).await?;
    } else if !wait.is_zero() {
        let _ = tokio::time::timeout(wait, process.ended()).await;
    }
    read(&sandbox, &process, None).await
}

/// The output that no caller has had yet. `first` is a report from the start, if one is at hand.
pub async fn read(sandbox: &Sandbox, process: &Process, first: Option<Report>) -> Result<CommandResult> {
    let mut read_to = process.read_to.lock().await;
    let report = match first.filter(|_| *read_to == Offsets::default()) {
        Some(report) => report,
        None => {
            sandbox
                .guest
                .report(Request::Watch { pid: process.id.0, from: *read_to, wait: Wait::default() })
                .await?
        }
    };
    process.note_report(sandbox, &report);
    let running = report.exit_code.is_none();
    let transcript =
        |excerpt, from, name| Transcript::of(excerpt, from, running, &wire::spool_path(process.id.0, name));
    let stdout = transcript(&report.stdout, read_to.stdout, "stdout").ok_or_else(guest::confused)?;
    let stderr = transcript(&report.stderr, read_to.stderr, "stderr").ok_or_else(guest::confused)?;
    *read_to = Offsets { stdout: stdout.read_to, stderr: stderr.read_to };
    let truncated = stdout.truncated || stderr.truncated;
    Ok(CommandResult {
        stdout: if process.role == Role::Terminal { terminal::plain(&stdout.text) } else { stdout.text },
        listening: sandbox.processes.newly_listening(report.listening),
        stderr: stderr.text,
        truncated,
        ..outcome(sandbox, process, report.exit_code)
    })
}

/// The exit code is the report's own: with a later one, the caller would stop reading before the end.
pub fn outcome(sandbox: &Sandbox, process: &Process, exit_code: Option<i32>) -> CommandResult {
    const FILE_TOO_LARGE: i32 = 128 + 25;
    let (info, mut notes) = (process.describe(), sandbox.notes());
    if exit_code == Some(FILE_TOO_LARGE) {
        notes.push(format!("a file reached the sandbox's disk limit of {} MB", sandbox.limits.disk_mb));
    }
    process.reported.store(exit_code.is_some(), Ordering::Relaxed);
    CommandResult {
        exit_code,
        stdout: String::new(),
        stderr: String::new(),
        timed_out: info.timed_out,
        truncated: false,
        running: exit_code.is_none(),
        process_id: process.id,
        duration_ms: info.duration_ms,
        blocked: sandbox.guest.egress().map(|egress| egress.take_blocked_for(exit_code)).unwrap_or_default(),
        listening: Vec::new(),
        notes,
    }
}
