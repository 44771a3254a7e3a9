//! Uploads and downloads. The sandbox's own `tar` packs and unpacks a folder, so the host reads no archive.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::attach::{self, Attachment};
use super::deadlines::OwnedCommand;
use super::live::Sandbox;
use super::parcels::{ParcelSender, cancelled};
use super::processes::ProcessRole;
use super::recording::Step;
use crate::api::{self, CommandResult, Download, Downloaded, Error, Parcel, Result, Upload, Uploaded};
use crate::gate::Permit;
use crate::guest_client::{self, REPLY_TIMEOUT};
use crate::wire::{self, Input, Reply, Request, StdioMode};

const GZIP: u8 = 0x1f;
const TAR_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const MAX_STDERR: usize = 600;

pub async fn upload(
    sandbox: &Arc<Sandbox>,
    permit: Permit<Upload>,
    input: mpsc::Receiver<Input>,
    parcels: &ParcelSender,
) -> Result<Uploaded> {
    let _stream = sandbox.begin_stream()?;
    let limit = sandbox.spec.limits.disk_mb;
    parcels.send(Parcel::Ready(None)).await?;
    if permit.size.is_some_and(|size| size > limit.get() << 20) {
        return Err(Error::limit(format!("it is larger than the sandbox's disk_mb of {limit}. Send less")));
    }
    sandbox.journal.record(|| Step::Cut);
    let size = if permit.is_archive {
        unpack(sandbox, &permit, input).await?
    } else {
        write(sandbox, &permit, input).await?
    };
    Ok(Uploaded { path: permit.into_inner().path, size, notes: Vec::new() })
}

async fn write(sandbox: &Sandbox, upload: &Upload, mut input: mpsc::Receiver<Input>) -> Result<u64> {
    let mut channel = sandbox.guest.open(&Request::Receive { path: upload.path.to_string() }).await?;
    loop {
        let next = input.recv().await.ok_or_else(cancelled)?;
        let sent =
            guest_client::with_timeout(REPLY_TIMEOUT, async { Ok(channel.tx.send(&next).await?) }).await;
        if sent.is_err() || matches!(next, Input::End) {
            // A guest that stopped reading has said why.
            return match guest_client::next(&mut channel.rx).await? {
                Reply::Written { size } => sent.map(|()| size),
                _ => Err(guest_client::protocol_error()),
            };
        }
    }
}

async fn unpack(
    sandbox: &Arc<Sandbox>,
    permit: &Permit<Upload>,
    mut input: mpsc::Receiver<Input>,
) -> Result<u64> {
    let first = input.recv().await.ok_or_else(cancelled)?;
    let gzip = match &first {
        Input::Data(bytes) if bytes.first() == Some(&GZIP) => "z",
        Input::Data(_) => "",
        _ => return Err(Error::invalid("the body is empty. Send a tar archive, plain or in gzip")),
    };
    let folder = match permit.path.strip_prefix('~') {
        Some(rest) => format!("~/{}", api::shell_word(&format!(".{rest}"))),
        None => api::shell_word(&permit.path),
    };
    let (fed, taken) = mpsc::channel(1);
    let mut size = 0;
    let feed = async {
        let mut next = Some(first);
        while let Some(piece) = next {
            size += if let Input::Data(bytes) = &piece { bytes.len() as u64 } else { 0 };
            // If tar has stopped reading, its exit code says why.
            fed.send(piece).await.ok();
            next = input.recv().await;
        }
    };
    // `cat` reads on after the archive's end, so that the whole body is taken.
    let line = format!("mkdir -p {folder} && cd {folder} && tar -xo{gzip}f - && cat >/dev/null");
    let (result, stderr) = wire::with_background(tar(sandbox, permit, &line, "/", taken, None), feed).await?;
    if result.exit_code == Some(0) { Ok(size) } else { Err(failure(result, &stderr)) }
}

pub async fn download(
    sandbox: &Arc<Sandbox>,
    permit: Permit<Download>,
    parcels: &ParcelSender,
) -> Result<Downloaded> {
    let _stream = sandbox.begin_stream()?;
    if !permit.is_archive {
        return read(sandbox, &permit, parcels).await.map(|()| Downloaded::default());
    }
    match tar(sandbox, &permit, "tar -cf - .", &permit.path, mpsc::channel(1).1, Some(parcels)).await? {
        (CommandResult { exit_code: Some(0), .. }, _) => Ok(Downloaded::default()),
        (CommandResult { exit_code: Some(1), .. }, stderr) if stderr.contains("changed as we read it") => {
            Ok(Downloaded::default())
        }
        (result, stderr) => Err(failure(result, &stderr)),
    }
}

async fn read(sandbox: &Sandbox, download: &Download, parcels: &ParcelSender) -> Result<()> {
    let request = Request::Send { path: download.path.to_string(), skip: download.offset };
    let mut channel = sandbox.guest.open(&request).await?;
    let Reply::File { size, .. } = guest_client::next(&mut channel.rx).await? else {
        return Err(guest_client::protocol_error());
    };
    let mut left = size.saturating_sub(download.offset);
    parcels.send(Parcel::Ready(Some(left))).await?;
    while left > 0 {
        match guest_client::next(&mut channel.rx).await? {
            Reply::Data(bytes) if (1..=left).contains(&(bytes.len() as u64)) => {
                left -= bytes.len() as u64;
                parcels.send(Parcel::Bytes(bytes)).await?;
            }
            Reply::Done => return Err(Error::conflict("the file shrank while it was read. Try again")),
            _ => return Err(guest_client::protocol_error()),
        }
    }
    Ok(())
}

/// Runs tar in the sandbox, and returns its result with the start of its standard error.
async fn tar<A>(
    sandbox: &Arc<Sandbox>,
    permit: &Permit<A>,
    line: &str,
    cwd: &str,
    input: mpsc::Receiver<Input>,
    parcels: Option<&ParcelSender>,
) -> Result<(CommandResult, String)> {
    let owned = OwnedCommand::new(sandbox, permit, ProcessRole::Command, line, TAR_TIMEOUT)?;
    let pid = owned.process.id.0;
    let stdio = if parcels.is_some() { StdioMode::Closed } else { StdioMode::Open };
    let command = wire::Command {
        pid,
        line: line.into(),
        cwd: cwd.into(),
        env: Vec::new(),
        stdio,
        modifier: wire::Modifier::default(),
    };
    let (output, mut printed) = ParcelSender::channel();
    let relay = async {
        let mut stderr = Vec::new();
        let mut has_begun = false;
        while let Some(output) = printed.recv().await {
            let Parcel::Output { is_stderr, bytes, .. } = output else { continue };
            match parcels.filter(|_| !is_stderr) {
                Some(parcels) => {
                    if !std::mem::replace(&mut has_begun, true) {
                        parcels.send(Parcel::Ready(None)).await?;
                    }
                    parcels.send(Parcel::Bytes(bytes)).await?;
                }
                None => stderr.extend(bytes.into_iter().take(MAX_STDERR - stderr.len())),
            }
        }
        Ok(api::printable(String::from_utf8_lossy(&stderr).trim()))
    };
    tokio::try_join!(
        attach::run(sandbox, owned, command, Attachment { input, window: None, output }, |_| ()),
        relay
    )
}

fn failure(result: CommandResult, stderr: &str) -> Error {
    match result.exit_code {
        Some(127) => {
            Error::unavailable("this sandbox has no `tar`. Move single files, or use a template that has it")
        }
        _ if !result.notes.is_empty() => Error::limit(result.notes.join("; ")),
        _ => Error::invalid(format!("tar did not finish, so only some files were moved. It says: {stderr}")),
    }
}
