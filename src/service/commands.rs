//! `exec` and `process`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::sync::mpsc;

use super::guest;
use super::processes::{Charge, Process, millis};
use super::recording::Step;
use super::sandbox::{Lease, Sandbox};
use super::transcript::Transcript;
use crate::api::{
    self, Code, CommandResult, Error, Exec, ProcessAction, ProcessId, ProcessResult, Result, Signal, WORKDIR,
};
use crate::gate::Permit;
use crate::wire::{self, Input, Offsets, Reply, Report, Request};

/// Stands for the exit code of a command that the guest refused to start.
pub const NEVER_STARTED: i32 = 127;
const DEFAULT_TIMEOUT: u64 = 600;
/// Some clients give up on a call after a minute.
const DEFAULT_WAIT: u64 = 45;
const WAIT_AFTER_SIGNAL: u64 = 2;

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
    let (charge, command, timeout) = prepare(sandbox, &permit)?;
    let stdin = input.or_else(|| Some(permit.stdin.as_ref()?.as_bytes().to_vec())).unwrap_or_default();
    let wait = wait.min(timeout);
    let start = Request::Start { command, stdin: stdin.into(), wait_ms: millis(wait) };
    let report = match sandbox.guest.report(start).await {
        Ok(report) => report,
        Err(error) => return Err(failed(sandbox, charge, error).await),
    };
    let process = charge.process.clone();
    let timed_out = report.exit_code.is_none() && wait == timeout;
    if timed_out {
        charge.time_out().await;
    }
    process.note_report(sandbox, &report);
    charge.release();
    Ok((process, (!timed_out).then_some(report)))
}

pub async fn signal(sandbox: &Sandbox, process: ProcessId, signal: Signal) -> Result<()> {
    sandbox.journal.record(|| Step::Signal { process, signal });
    sandbox.guest.ask(&Request::Signal { pid: process.0, signal: signal.number() }).await.map(drop)
}

fn prepare(sandbox: &Lease, request: &Permit<Exec>) -> Result<(Charge, wire::Command, Duration)> {
    let timeout =
        Duration::from_secs(request.timeout_seconds.map_or(DEFAULT_TIMEOUT, |timeout| timeout.get()));
    let charge = Charge::new(sandbox, request, timeout)?;
    sandbox.journal.record(|| Step::Exec { process: charge.process.id, request: Exec::clone(request) });
    let command = wire::Command {
        pid: charge.process.id.0,
        line: request.command.to_string(),
        cwd: request.cwd.as_deref().unwrap_or(WORKDIR).into(),
        env: sandbox.origin.env.iter().chain(request.env.iter().flat_map(api::Env::iter)).collect(),
    };
    Ok((charge, command, timeout))
}

/// Any error but a lost or stalled connection is the guest's own word that nothing started.
async fn failed(sandbox: &Sandbox, charge: Charge, error: Error) -> Error {
    if error.code != Code::Unavailable {
        charge.never_started();
    }
    drop(charge);
    sandbox.explain(error).await
}

pub async fn follow((sandbox, permit): (Lease, Permit<api::Process>)) -> Result<ProcessResult> {
    let request = permit.into_inner();
    if request.action == ProcessAction::List {
        return Ok(ProcessResult { command: None, processes: Some(sandbox.processes.list()) });
    }
    let id = request
        .process_id
        .ok_or_else(|| Error::invalid("this action needs `process_id`, which exec returned"))?;
    let process = sandbox.processes.get(id)?;
    let mut usual_wait = 0;
    if request.action == ProcessAction::Signal {
        signal(&sandbox, id, request.signal.unwrap_or(Signal::TERM)).await?;
        usual_wait = WAIT_AFTER_SIGNAL;
    }
    let wait = request.wait_seconds.map_or(usual_wait, |wait| wait.get());
    if wait > 0 {
        let _ = tokio::time::timeout(Duration::from_secs(wait), process.ended()).await;
    }
    Ok(ProcessResult { command: Some(read(&sandbox, &process, None).await?), processes: None })
}

/// The output that no caller has had yet. `first` is a report from the start, if one is at hand.
async fn read(sandbox: &Sandbox, process: &Process, first: Option<Report>) -> Result<CommandResult> {
    let mut read_to = process.read_to.lock().await;
    let report = match first.filter(|_| *read_to == Offsets::default()) {
        Some(report) => report,
        None => {
            sandbox.guest.report(Request::Watch { pid: process.id.0, from: *read_to, wait_ms: 0 }).await?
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
        stdout: stdout.text,
        stderr: stderr.text,
        truncated,
        ..outcome(sandbox, process, report.exit_code)
    })
}

/// The exit code is the report's own: with a later one, the caller would stop reading before the end.
fn outcome(sandbox: &Sandbox, process: &Process, exit_code: Option<i32>) -> CommandResult {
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
        blocked: sandbox.guest.egress().map(|egress| egress.take_blocked()).unwrap_or_default(),
        notes,
    }
}

/// The caller's end of a streamed command. Both directions move at the pace of their reader.
pub struct Attachment {
    /// Standard input ends when this closes.
    pub input: mpsc::Receiver<Vec<u8>>,
    pub output: mpsc::Sender<Output>,
}

pub enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
}

pub async fn attach(
    (sandbox, permit): (Lease, Permit<Exec>),
    mut attachment: Attachment,
) -> Result<CommandResult> {
    let (charge, command, _) = prepare(&sandbox, &permit)?;
    let mut channel = sandbox.guest.open(&Request::Attach(command)).await?;
    let feed = async {
        while let Some(bytes) = attachment.input.recv().await {
            sandbox.journal.record(|| Step::Input {
                process: charge.process.id,
                base64: BASE64_STANDARD.encode(&bytes),
            });
            channel.tx.send(&Input::Data(bytes.into())).await?;
        }
        channel.tx.send(&Input::End).await
    };
    let relay = async {
        loop {
            let output = match guest::receive(&mut channel.rx).await? {
                Reply::Stdout(bytes) => Output::Stdout(bytes.into_vec()),
                Reply::Stderr(bytes) => Output::Stderr(bytes.into_vec()),
                Reply::Report(Report { exit_code: Some(code), incidents, started, .. }) => {
                    sandbox.guest.remember(&incidents);
                    return Ok((code, started));
                }
                _ => return Err(guest::confused()),
            };
            attachment.output.send(output).await.map_err(|_| wire::Error::Closed)?;
        }
    };
    let deadline = async {
        tokio::time::sleep_until(charge.process.deadline).await;
        charge.time_out().await;
    };
    let relayed = wire::beside(relay, async { tokio::join!(feed, deadline) }).await;
    let (exit_code, started) = match relayed {
        Ok(end) => end,
        Err(error) => return Err(failed(&sandbox, charge, error).await),
    };
    charge.process.note_exit(&sandbox, exit_code, &started);
    Ok(outcome(&sandbox, &charge.process, Some(exit_code)))
}
