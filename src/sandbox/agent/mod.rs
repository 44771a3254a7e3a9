//! A coding agent that runs inside a sandbox: its settings, and its terminal, which other clients can join.

mod backlog;
mod session;

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;

pub use self::session::{AgentSession, AgentSessions};
use super::attach::{self, Attachment};
use super::files::BASE64;
use super::live::Sandbox;
use super::parcels::ParcelSender;
use crate::api::{CommandResult, Error, Exec, HomeFile, Parcel, Result};
use crate::gate::Permit;
use crate::wire::{self, Area, Entry, EntryKind, ImportMode, Piece, Timestamp};

/// The time between looks at what the proxy has refused.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the agent to its end. Its output goes to the session, and to the attachment too unless the agent is detached.
pub async fn run(
    sandbox: &Arc<Sandbox>,
    permit: Permit<Exec>,
    session: &AgentSession,
    Attachment { input, window, output: owner }: Attachment,
) -> Result<CommandResult> {
    let is_detached = session.description.is_detached;
    if is_detached {
        owner.send(Parcel::Ready(None)).await?;
    }
    let (output, mut parcels) = ParcelSender::channel();
    let relay = async {
        while let Some(parcel) = parcels.recv().await {
            if let Parcel::Output { bytes, .. } = &parcel {
                session.add_output(bytes);
            }
            if !is_detached {
                owner.send(parcel).await?;
            }
        }
        Ok(())
    };
    let keep_up = async {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            session
                .add_blocked(sandbox.guest.egress().map(|egress| egress.take_refused()).unwrap_or_default());
        }
    };
    let command = attach::exec(sandbox, permit, Attachment { input, window, output });
    let (mut result, ()) = wire::with_background(async { tokio::try_join!(command, relay) }, keep_up).await?;
    result.blocked = session.finish(&result);
    Ok(result)
}

/// Writes the user's settings for the agent into the sandbox's home.
pub async fn write_files(sandbox: &Sandbox, _: &Permit<Exec>, files: Vec<HomeFile>) -> Result<()> {
    let send_all = move |send: &mut dyn FnMut(Piece) -> Result<()>| {
        for HomeFile { path, is_executable, base64 } in files {
            let content = BASE64.decode(base64).map_err(Error::internal)?;
            let mode = if is_executable { 0o700 } else { 0o600 };
            let (area, kind, modified) = (Area::Home, EntryKind::File, Timestamp::now());
            send(Piece::Entry(Entry { area, path: path.into(), kind, mode, owner: None, modified }))?;
            content.chunks(wire::CHUNK).try_for_each(|chunk| send(Piece::Data(chunk.into())))?;
        }
        Ok(())
    };
    sandbox.guest.import(ImportMode::Overwrite, send_all).await
}
