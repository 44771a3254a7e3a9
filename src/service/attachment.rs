//! A command whose input and output are streamed, whole, instead of being kept and cut.

use tokio::sync::mpsc;

use super::commands::{USUAL_WINDOW, failed, outcome, prepare};
use super::guest;
use super::processes::Charge;
use super::sandbox::Lease;
use crate::api::{CommandResult, Exec, Result};
use crate::gate::Permit;
use crate::wire::{self, Input, Plumbing, Reply, Report, Request, Window};

/// The caller's end of a streamed command. Both directions move at the pace of their reader.
pub struct Attachment {
    /// Standard input ends at an `End`, or when this closes.
    pub input: mpsc::Receiver<Input>,
    /// For a command with `tty`.
    pub window: Option<Window>,
    pub output: mpsc::Sender<Output>,
}

pub enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
}

pub async fn attach(
    (sandbox, permit): (Lease, Permit<Exec>),
    attachment: Attachment,
) -> Result<CommandResult> {
    let terminal = Plumbing::Terminal(attachment.window.unwrap_or(USUAL_WINDOW));
    let (charge, command, _) =
        prepare(&sandbox, &permit, if permit.tty == Some(true) { terminal } else { Plumbing::Open })?;
    let process = charge.process.id;
    let record = |bytes: &[u8]| sandbox.journal.record_input(process, bytes);
    run(&sandbox, charge, command, attachment, record).await
}

/// `witness` sees its input.
pub async fn run(
    sandbox: &Lease,
    charge: Charge,
    command: wire::Command,
    mut attachment: Attachment,
    mut witness: impl FnMut(&[u8]),
) -> Result<CommandResult> {
    let mut channel = sandbox.guest.open(&Request::Attach(command)).await?;
    let feed = async {
        while let Some(input) = attachment.input.recv().await {
            if let Input::Data(bytes) = &input {
                witness(bytes);
            }
            channel.tx.send(&input).await?;
        }
        channel.tx.send(&Input::End).await
    };
    let relay = async {
        loop {
            let output = match guest::until_overdue(&mut channel.rx, &charge.process).await? {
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
        Err(error) => return Err(failed(sandbox, charge, error).await),
    };
    charge.process.note_exit(sandbox, exit_code, &started);
    Ok(outcome(sandbox, &charge.process, Some(exit_code)))
}
