//! `fumehood run`, `exec` and `shell`: runs a command with this process's input and output.

use std::process::ExitCode;

use super::context::Context;
use super::finish::{self, Author, Disposition};
use super::flags::{CommandFlags, SandboxFlags};
use super::terminal::{self, CapturedOutput, Streams, print_note};
use super::{raw_mode, report};
use crate::api::{self, Attach, CommandResult, Exec, ListApprovals, Operation};
use crate::daemon::Output;
use crate::wire::Input;

// These exit codes are those of `timeout` and `docker run`, which stand apart from a command's own.
const TIMED_OUT: u8 = 124;
pub const COULD_NOT_RUN: u8 = 125;

/// Returns this program's exit code for that of a program which it has run.
pub fn passed_on(code: Option<i32>) -> u8 {
    code.and_then(|code| code.try_into().ok()).unwrap_or(COULD_NOT_RUN)
}

/// Runs a command in a new sandbox, and then ends the sandbox. The changes of a failed command are never applied
/// unasked.
pub async fn run(
    context: &Context,
    sandbox: SandboxFlags,
    command: CommandFlags,
    disposition: Disposition,
) -> anyhow::Result<ExitCode> {
    let Context { client, project, .. } = context;
    let mut request = sandbox.request(None);
    if request.from_snapshot.is_none() && request.workspace.is_none() {
        request.workspace = ".".parse().ok();
    }
    let created = context.call(request).await?;
    report::creation(&created).iter().for_each(print_note);
    // The sandbox ends when this process does, however that comes about.
    let outcome = exec(context, command.request(created.sandbox_id.clone().into())?).await;
    let waiting = client.call(project, ListApprovals, drop).await.unwrap_or_default();
    if waiting.iter().any(|approval| approval.sandbox_id.as_ref() == Some(&created.sandbox_id)) {
        print_note(
            "a request ends with its sandbox. Run this again on a terminal, or use `create` and `exec`",
        );
    }
    let has_succeeded = outcome.as_ref().is_ok_and(|code| *code == ExitCode::SUCCESS);
    finish::end_sandbox(context, created.sandbox_id, Author::Command, disposition.after(has_succeeded))
        .await?;
    outcome
}

/// Runs a command in a sandbox, and returns its exit code.
pub async fn exec(context: &Context, request: Exec) -> anyhow::Result<ExitCode> {
    let result = if request.tty == Some(true) && terminal::is_interactive() {
        raw_mode::attach(&context.client, &context.project, request).await?
    } else {
        let input = async || terminal::next_input().await;
        let (result, captured) =
            stream(context, Attach { request, window: None }, input, async |output| Ok(output)).await?;
        captured.into_result(result)
    };
    conclude(context, &result)
}

/// Prints the notes on a command that has ended, and returns its exit code.
pub fn conclude(context: &Context, result: &CommandResult) -> anyhow::Result<ExitCode> {
    if context.json {
        context.show(result, "", &[])?;
    } else {
        result.blocked.iter().map(|blocked| &blocked.reason).chain(&result.notes).for_each(print_note);
        if result.timed_out {
            print_note("the command was killed at its timeout");
        }
    }
    let own_code = passed_on(result.exit_code);
    Ok(if result.timed_out { TIMED_OUT } else { own_code }.into())
}

/// Runs a command without lending it the terminal. Under `--json` its output is captured, and otherwise it goes through `filter`.
pub async fn stream<O: Operation>(
    context: &Context,
    request: O,
    mut input: impl AsyncFnMut() -> Option<Vec<u8>>,
    mut filter: impl AsyncFnMut(Output) -> api::Result<Output>,
) -> api::Result<(O::Output, CapturedOutput)> {
    let mut streams = Streams::new();
    let mut captured = CapturedOutput::default();
    let output = async |output| {
        if !context.json {
            return streams.write(filter(output).await?).await;
        }
        captured.add(output);
        Ok(())
    };
    let input = async || input().await.map(|bytes| Input::Data(bytes.into()));
    let result = context
        .with_prompts(|watch| context.client.attach(&context.project, request, input, output, watch))
        .await?;
    Ok((result, captured))
}
