//! Runs the steps. A command starts where it did and is waited for where it ended, so those that
//! overlapped overlap again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tokio::time::Instant;

use crate::api::{self, Blocked, Code, Error, Exec, ProcessId, ReplayedStep, Result, StepOutcome};
use crate::gate::{ApprovalWait, CallContext, Gate};
use crate::policy::secret_text::Syntax;
use crate::sandbox::{NEVER_STARTED, Process, Sandbox, Step, TimedStep, commands, edit, interpreters, write};

/// A command that is still running, such as a server, is given up to this much of the lead that it had.
const MAX_LEAD: Duration = Duration::from_secs(30);
const MAX_OUTPUT_TAIL: usize = 600;

/// The commands that run, by the original's process ids.
type Running = HashMap<ProcessId, Begun>;

struct Begun {
    /// The command's place among the results.
    index: usize,
    /// When the original began, and when this did.
    times: (u64, Instant),
    process: Result<Arc<Process>>,
}

pub async fn run(
    gate: &Gate,
    context: &CallContext,
    sandbox: &Arc<Sandbox>,
    steps: Vec<TimedStep>,
) -> Result<Vec<ReplayedStep>> {
    let mut inputs = inputs(&steps);
    let mut running = Running::new();
    let mut results = Vec::new();
    let request_context = &context.with_approval_wait(ApprovalWait::NeverAsks);
    let shown = |text: &str, syntax| {
        let mut text = text.to_owned();
        gate.audit_log.redactor.redact(&request_context.project_name(), &mut text, syntax);
        text
    };
    for TimedStep { at_ms, step } in steps {
        if matches!(
            step,
            Step::Exec { .. }
                | Step::Write { .. }
                | Step::Edit { .. }
                | Step::Amend { .. }
                | Step::Signal { .. }
                | Step::Typed { .. }
                | Step::Code { .. }
        ) {
            keep_pace(&running, at_ms).await;
        }
        match step {
            Step::Exec { process, request } => {
                let what = String::from(&*request.command);
                let input = inputs.remove(&process);
                context
                    .report_step(api::abridged(&shown(&what, Some(Syntax::Shell)), 200).replace('\n', " "));
                let request = Exec { sandbox_id: sandbox.id().clone().into(), ..request };
                let start = async {
                    commands::start(
                        sandbox,
                        gate.admit(request_context, Some(sandbox.id()), request).await?,
                        input,
                    )
                    .await
                };
                running.insert(
                    process,
                    Begun { index: results.len(), times: (at_ms, Instant::now()), process: start.await },
                );
                results.push(unjudged(what, StepOutcome::Unfinished));
            }
            Step::Exit { process, exit_code, met_approval } => {
                if let Some(Begun { index, process, .. }) = running.remove(&process) {
                    finish(sandbox, process, exit_code, met_approval, &mut results[index]).await;
                    if results.len() > 1 {
                        note_unknown_sender(&mut results[index]);
                    }
                }
            }
            Step::Signal { process, signal } => {
                if let Some(Begun { process: Ok(process), .. }) = running.get(&process) {
                    // If the signal is not delivered, the command's own exit code tells.
                    commands::signal(sandbox, process.id, signal).await.ok();
                }
            }
            Step::Typed { process, text } => {
                if let Some(Begun { process: Ok(process), .. }) = running.get(&process) {
                    // If the input is not delivered, the command's own exit code tells.
                    commands::feed(sandbox, process.id, text.as_deref()).await.ok();
                }
            }
            Step::Code { request, has_failed } => {
                let what = format!("run_code {}", request.code);
                let run = async {
                    let permit = gate.admit(request_context, Some(sandbox.id()), request).await?;
                    let ran = interpreters::run(sandbox, permit).await?;
                    if let Some(refused) = ran.blocked.into_iter().find(is_held_back) {
                        return Err(Error::pending(refused.reason));
                    }
                    match ran.error {
                        Some(error) if !has_failed => {
                            Err(Error::invalid(api::abridged(&error, MAX_OUTPUT_TAIL)))
                        }
                        None if has_failed => Err(Error::invalid("it failed in the original, and not here")),
                        _ => Ok(()),
                    }
                };
                results.push(judged(what, run.await));
            }
            Step::Write { request } => {
                let what = format!("write_file {}", request.path);
                let write = async {
                    write::write(sandbox, gate.admit(request_context, Some(sandbox.id()), request).await?)
                        .await
                };
                results.push(judged(what, write.await));
            }
            Step::Edit { request } => {
                let what = format!("edit_file {}", request.path);
                let edit = async {
                    edit::edit(sandbox, gate.admit(request_context, Some(sandbox.id()), request).await?).await
                };
                results.push(judged(what, edit.await));
            }
            Step::Amend { files } => sandbox.files.replay(files).await?,
            Step::Input { .. } | Step::Files { .. } | Step::Cut => {}
        }
        if let Some(cause) = sandbox.lifecycle.stop_cause() {
            return Err(Error::unavailable(format!(
                "the replay's sandbox ended at step {}: {cause}",
                results.len()
            )));
        }
    }
    for ReplayedStep { what, notes, .. } in &mut results {
        *what = shown(what, Some(if what.starts_with("run_code ") { Syntax::Code } else { Syntax::Shell }));
        notes.iter_mut().for_each(|note| *note = shown(note, None));
    }
    Ok(results)
}

fn inputs(steps: &[TimedStep]) -> HashMap<ProcessId, Vec<u8>> {
    let mut inputs = HashMap::<_, Vec<u8>>::new();
    for TimedStep { step, .. } in steps {
        if let Step::Input { process, base64 } = step {
            inputs.entry(*process).or_default().extend(BASE64_STANDARD.decode(base64).unwrap_or_default());
        }
    }
    inputs
}

async fn keep_pace(running: &Running, at_ms: u64) {
    for Begun { times: (then, now), process, .. } in running.values() {
        if let Ok(process) = process {
            let lead = Duration::from_millis(at_ms.saturating_sub(*then)).min(MAX_LEAD);
            // A command that is still running then has had its lead.
            tokio::time::timeout_at(*now + lead, process.ended()).await.ok();
        }
    }
}

/// Returns whether a request was refused only because this is a replay.
pub fn is_held_back(blocked: &Blocked) -> bool {
    blocked.reason.starts_with(&format!("{}:", Code::ApprovalPending))
}

/// The proxy knows when a request came, and not which process sent it.
fn note_unknown_sender(result: &mut ReplayedStep) {
    let prefix = format!("{}:", Code::ApprovalPending);
    if result.notes.iter().any(|note| note.starts_with(&prefix)) {
        result.notes.push(
            "the request came before this step ended, from this step or from a job that another step left running".into(),
        );
    }
}

fn unjudged(what: String, outcome: StepOutcome) -> ReplayedStep {
    ReplayedStep { what, recorded: None, replayed: None, outcome, notes: Vec::new() }
}

fn judged<T>(what: String, outcome: Result<T>) -> ReplayedStep {
    let mut result = unjudged(what, StepOutcome::Same);
    if let Err(error) = outcome {
        fail(&mut result, &error);
    }
    result
}

fn fail(result: &mut ReplayedStep, error: &Error) {
    result.outcome =
        if error.code == Code::ApprovalPending { StepOutcome::HeldBack } else { StepOutcome::Differs };
    result.notes.push(error.message.clone());
}

async fn finish(
    sandbox: &Sandbox,
    process: Result<Arc<Process>>,
    recorded: i32,
    met_approval: bool,
    result: &mut ReplayedStep,
) {
    result.recorded = Some(recorded);
    result.outcome = StepOutcome::Same;
    let ended = match async { commands::finish(sandbox, &*process?).await }.await {
        Ok(ended) => ended,
        Err(error) if recorded == NEVER_STARTED && error.code == Code::NotFound => {
            return result.replayed = Some(recorded);
        }
        Err(error) => return fail(result, &error),
    };
    result.replayed = ended.exit_code;
    // A program may exit as it did before, though its request was refused.
    let was_refused = ended.blocked.iter().any(is_held_back);
    if was_refused || result.replayed != result.recorded {
        let is_held_back = met_approval || was_refused;
        result.outcome = if is_held_back { StepOutcome::HeldBack } else { StepOutcome::Differs };
        let tails = [ended.stdout, ended.stderr].map(|text| {
            String::from_utf8_lossy(&text.as_bytes()[text.len().saturating_sub(MAX_OUTPUT_TAIL)..])
                .trim()
                .to_owned()
        });
        let notes = ended.blocked.into_iter().map(|blocked| blocked.reason).chain(ended.notes);
        result.notes =
            notes.chain(tails.into_iter().filter(|tail| !tail.is_empty() && !is_held_back)).collect();
    }
}
