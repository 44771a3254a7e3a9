//! Runs set-up commands in a sandbox of their own.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::managed::StopOnDrop;
use super::options::{MachineOrigin, Purpose, StartRequest};
use super::start::Launcher;
use crate::api::{
    self, Code, CommandLine, CommandResult, Env, Error, Exec, Parcel, Progress, Result, SandboxId, Seconds,
    Signal, Volumes,
};
use crate::gate::{CallContext, Gate};
use crate::image::ProgressMeter;
use crate::policy::network::Phase;
use crate::sandbox::{Attachment, ParcelSender, Sandbox, StopReason, attach};
use crate::snapshots::{AttachedVolumes, ExistingFolder};
use crate::templates::ResolvedSpec;
use crate::working_copy::InitialFiles;

const COMMAND_TIMEOUT: Seconds = Seconds::of::<3600>();
/// The bytes of output that a failure shows.
const MAX_OUTPUT_TAIL: usize = 3000;

/// Commands that run together, and all that they run under.
pub struct SetupStage {
    pub commands: Vec<CommandLine>,
    pub phase: Phase,
    pub env: Env,
    pub volumes: Volumes,
    /// The code of a failure, and what to do about it.
    pub remedy: (Code, String),
}

/// Runs the commands, and returns their sandbox with none of their processes left. `lines` gets their output.
pub async fn run(
    launcher: &Launcher,
    context: &CallContext,
    spec: &ResolvedSpec,
    stage: &SetupStage,
    files: &InitialFiles,
    meter: &ProgressMeter,
    lines: mpsc::WeakSender<Progress>,
) -> Result<StopOnDrop> {
    let request = StartRequest {
        id: SandboxId::random()?,
        spec,
        files,
        env: stage.env.clone(),
        origin: MachineOrigin::New,
        purpose: Purpose::Setup(stage.phase),
    };
    let temporary = StopOnDrop::new(launcher.start(context, request).await?.0, StopReason::SetupDone);
    // The sandbox that comes of the set-up tries again, and tells of any failure.
    let volumes = AttachedVolumes::new(&launcher.snapshots.store, context, stage.volumes.clone())?;
    volumes.restore(&temporary.sandbox.guest, ExistingFolder::AddMissingFiles).await;
    let mut started = Vec::new();
    for command in &stage.commands {
        let shown = api::abridged(command, 200);
        meter.begin(format!("running `{shown}`"), 0);
        let (result, output_tail) =
            run_command(&launcher.gate, context, &temporary.sandbox, command, &lines).await?;
        if result.exit_code != Some(0) {
            return Err(failure(stage, &shown, &result, &output_tail));
        }
        started.push(result.process_id.0);
    }
    for pid in started {
        temporary.sandbox.guest.signal(pid, Signal::KILL).await?;
    }
    Ok(temporary)
}

/// Returns the command's result, and the end of its output.
async fn run_command(
    gate: &Gate,
    context: &CallContext,
    sandbox: &Arc<Sandbox>,
    command: &CommandLine,
    lines: &mpsc::WeakSender<Progress>,
) -> Result<(CommandResult, String)> {
    let request = Exec {
        timeout_seconds: Some(COMMAND_TIMEOUT),
        ..Exec::new(sandbox.id().clone().into(), command.clone())
    };
    let permit = gate.admit(context, Some(sandbox.id()), request).await?;
    let (_, input) = mpsc::channel(1);
    let (output, mut printed) = ParcelSender::channel();
    let gather = async {
        let mut output_tail = Vec::new();
        while let Some(Parcel::Output { bytes, .. }) = printed.recv().await {
            if let Some(lines) = lines.upgrade() {
                for line in String::from_utf8_lossy(&bytes).lines() {
                    // The set-up goes on when its caller has gone.
                    lines.send(Progress::Line(api::abridged(line, 1000).into())).await.ok();
                }
            }
            output_tail.extend(bytes);
            output_tail.drain(..output_tail.len().saturating_sub(MAX_OUTPUT_TAIL));
        }
        String::from_utf8_lossy(&output_tail).into_owned()
    };
    let (result, output_tail) =
        tokio::join!(attach::exec(sandbox, permit, Attachment { input, window: None, output }), gather);
    Ok((result?, output_tail))
}

fn failure(
    SetupStage { remedy: (code, remedy), .. }: &SetupStage,
    command: &str,
    result: &CommandResult,
    output_tail: &str,
) -> Error {
    let end = match result.exit_code.filter(|_| !result.timed_out) {
        Some(code) => format!("exited with {code}"),
        None => format!("ran for its {COMMAND_TIMEOUT} seconds"),
    };
    let reasons = result.blocked.iter().map(|blocked| &blocked.reason).chain(&result.notes);
    let reasons: String = reasons.map(|reason| format!("\n{reason}")).collect();
    let message = format!(
        "the set-up command `{command}` {end}, so no sandbox was made. {remedy}.{reasons}\nIts output ended:\n{}",
        api::printable(output_tail.trim())
    );
    Error { code: *code, message }
}
