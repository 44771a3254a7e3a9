//! A container's program: started from a list of arguments, and streamed whole in both directions.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::attach::next_about;
use super::commands::NO_TIMEOUT;
use super::deadlines::OwnedCommand;
use super::live::Sandbox;
use super::processes::ProcessRole;
use crate::api::{Exec, Result, Signal};
use crate::gate::Permit;
use crate::guest_client;
use crate::wire::{self, Channel, Input, Reply, Report, Request};

/// Dropping this kills the program.
pub struct Program {
    owned: OwnedCommand,
    channel: Channel,
}

/// Bytes that a program has written.
#[derive(Clone)]
pub struct Written {
    pub is_stderr: bool,
    pub bytes: Vec<u8>,
}

impl Program {
    /// Returns once the program runs. `command` has its arguments, and is given its number here.
    pub async fn start(
        sandbox: &Arc<Sandbox>,
        permit: &Permit<Exec>,
        mut command: wire::Command,
    ) -> Result<Self> {
        let owned = OwnedCommand::new(sandbox, permit, ProcessRole::Command, &permit.command, NO_TIMEOUT)?;
        command.pid = owned.process.id.0;
        let start = async {
            let mut channel = sandbox.guest.open(&Request::Attach(command)).await?;
            guest_client::next(&mut channel.rx).await.map(|_| channel)
        };
        match start.await {
            Ok(channel) => Ok(Self { owned, channel }),
            Err(error) => Err(owned.fail(error).await),
        }
    }

    pub fn pid(&self) -> wire::Pid {
        self.owned.process.id.0
    }

    /// Passes the program's input and output, each at its reader's pace, and returns the exit code.
    pub async fn run(self, mut input: mpsc::Receiver<Input>, output: mpsc::Sender<Written>) -> i32 {
        let Self { owned, channel: Channel { mut tx, mut rx, .. } } = self;
        let feed = async {
            while let Some(input) = input.recv().await {
                tx.send(&input).await?;
            }
            Ok::<_, wire::Error>(())
        };
        let relay = async {
            loop {
                let (is_stderr, bytes) = match next_about(&mut rx, &owned.process).await.ok()? {
                    Reply::Stdout(bytes) => (false, bytes),
                    Reply::Stderr(bytes) => (true, bytes),
                    Reply::Report(report) => return Some(report),
                    _ => return None,
                };
                // The program goes on without a reader.
                output.send(Written { is_stderr, bytes: bytes.into_vec() }).await.ok();
            }
        };
        let Some(Report { exit_code: Some(code), incidents, started, .. }) =
            wire::with_background(relay, feed).await
        else {
            return 128 + Signal::KILL.number();
        };
        owned.sandbox.guest.add_incidents(&incidents);
        owned.sandbox.note_exit(&owned.process, code, &started);
        code
    }
}
