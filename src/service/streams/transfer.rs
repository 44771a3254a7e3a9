//! Uploads and downloads. The sandbox's own `tar` packs and unpacks a folder, so the host reads no archive.

use std::time::Duration;

use tokio::sync::mpsc;

use super::{Outlet, cancelled};
use crate::api::{self, CommandResult, Download, Error, Parcel, Result, Upload, Uploaded};
use crate::gate::Permit;
use crate::service::attachment::{self, Attachment, Output};
use crate::service::guest::{self, PATIENCE};
use crate::service::processes::{Charge, Role};
use crate::service::recording::Step;
use crate::service::sandbox::{Lease, Sandbox};
use crate::wire::{self, Input, Plumbing, Reply, Request};

const GZIP: u8 = 0x1f;
const TAR_TIME: Duration = Duration::from_secs(6 * 3600);
const MAX_COMPLAINT: usize = 600;

#[derive(Default, serde::Serialize)]
pub struct Downloaded {
    pub notes: Vec<String>,
}

pub async fn upload(
    (sandbox, permit): (Lease, Permit<Upload>),
    input: mpsc::Receiver<Input>,
    outlet: &Outlet,
) -> Result<Uploaded> {
    let (_place, limit) = (sandbox.streams.enter()?, sandbox.limits.disk_mb);
    outlet.send(Parcel::Ready(None)).await?;
    if permit.size.is_some_and(|size| size > limit.get() << 20) {
        return Err(Error::limit(format!("it is larger than the sandbox's disk_mb of {limit}. Send less")));
    }
    sandbox.journal.record(|| Step::Cut);
    let size = match permit.is_archive {
        true => unpack(&sandbox, &permit, input).await?,
        false => write(&sandbox, &permit, input).await?,
    };
    Ok(Uploaded { path: permit.into_inner().path, size, notes: Vec::new() })
}

async fn write(sandbox: &Sandbox, upload: &Upload, mut input: mpsc::Receiver<Input>) -> Result<u64> {
    let mut channel = sandbox.guest.open(&Request::Receive { path: upload.path.to_string() }).await?;
    loop {
        let next = input.recv().await.ok_or_else(cancelled)?;
        let sent = guest::within(PATIENCE, async { Ok(channel.tx.send(&next).await?) }).await;
        if sent.is_err() || matches!(next, Input::End) {
            // A guest that stopped reading has said why.
            return match guest::next(&mut channel.rx).await? {
                Reply::Written { size } => sent.map(|()| size),
                _ => Err(guest::confused()),
            };
        }
    }
}

async fn unpack(sandbox: &Lease, permit: &Permit<Upload>, mut input: mpsc::Receiver<Input>) -> Result<u64> {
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
    let ((fed, taken), mut size) = (mpsc::channel(1), 0);
    let feed = async {
        let mut next = Some(first);
        while let Some(piece) = next {
            size += if let Input::Data(bytes) = &piece { bytes.len() as u64 } else { 0 };
            let _ = fed.send(piece).await;
            next = input.recv().await;
        }
    };
    // It reads on after the archive's end, so that the whole body is taken.
    let line = format!("mkdir -p {folder} && cd {folder} && tar -xo{gzip}f - && cat >/dev/null");
    let (result, complaint) = wire::beside(tar(sandbox, permit, (&line, "/"), taken, None), feed).await?;
    if result.exit_code == Some(0) { Ok(size) } else { Err(failure(result, &complaint)) }
}

pub async fn download((sandbox, permit): (Lease, Permit<Download>), outlet: &Outlet) -> Result<Downloaded> {
    let _place = sandbox.streams.enter()?;
    if !permit.is_archive {
        return read(&sandbox, &permit, outlet).await.map(|()| Downloaded::default());
    }
    match tar(&sandbox, &permit, ("tar -cf - .", &permit.path), mpsc::channel(1).1, Some(outlet)).await? {
        (CommandResult { exit_code: Some(0), .. }, _) => Ok(Downloaded::default()),
        (CommandResult { exit_code: Some(1), .. }, complaint)
            if complaint.contains("changed as we read it") =>
        {
            Ok(Downloaded::default())
        }
        (result, complaint) => Err(failure(result, &complaint)),
    }
}

async fn read(sandbox: &Sandbox, download: &Download, outlet: &Outlet) -> Result<()> {
    let request = Request::Send { path: download.path.to_string(), skip: download.offset };
    let mut channel = sandbox.guest.open(&request).await?;
    let Reply::File { size, .. } = guest::next(&mut channel.rx).await? else { return Err(guest::confused()) };
    let mut left = size.saturating_sub(download.offset);
    outlet.send(Parcel::Ready(Some(left))).await?;
    while left > 0 {
        match guest::next(&mut channel.rx).await? {
            Reply::Data(bytes) if (1..=left).contains(&(bytes.len() as u64)) => {
                left -= bytes.len() as u64;
                outlet.send(Parcel::Bytes(bytes)).await?;
            }
            Reply::Done => return Err(Error::conflict("the file shrank while it was read. Try again")),
            _ => return Err(guest::confused()),
        }
    }
    Ok(())
}

/// With the start of its stderr.
async fn tar<A>(
    sandbox: &Lease,
    permit: &Permit<A>,
    (line, cwd): (&str, &str),
    input: mpsc::Receiver<Input>,
    outlet: Option<&Outlet>,
) -> Result<(CommandResult, String)> {
    let charge = Charge::new(sandbox, permit, Role::Command, line, TAR_TIME)?;
    let (pid, plumbing) =
        (charge.process.id.0, if outlet.is_some() { Plumbing::Closed } else { Plumbing::Open });
    let command = wire::Command { pid, line: line.into(), cwd: cwd.into(), env: Vec::new(), plumbing };
    let (output, mut printed) = mpsc::channel(1);
    let relay = async {
        let (mut complaint, mut has_begun) = (Vec::new(), false);
        while let Some(output) = printed.recv().await {
            match (output, outlet) {
                (Output::Stdout(bytes), Some(outlet)) => {
                    if !std::mem::replace(&mut has_begun, true) {
                        outlet.send(Parcel::Ready(None)).await?;
                    }
                    outlet.send(Parcel::Bytes(bytes.into())).await?;
                }
                (Output::Stdout(bytes) | Output::Stderr(bytes), _) => {
                    complaint.extend(bytes.into_iter().take(MAX_COMPLAINT - complaint.len()));
                }
            }
        }
        Ok(api::printable(String::from_utf8_lossy(&complaint).trim()))
    };
    tokio::try_join!(
        attachment::run(sandbox, charge, command, Attachment { input, window: None, output }, |_| ()),
        relay
    )
}

fn failure(result: CommandResult, complaint: &str) -> Error {
    match result.exit_code {
        Some(127) => {
            Error::unavailable("this sandbox has no `tar`. Move single files, or use a template that has it")
        }
        _ if !result.notes.is_empty() => Error::limit(result.notes.join("; ")),
        _ => {
            Error::invalid(format!("tar did not finish, so only some files were moved. It says: {complaint}"))
        }
    }
}
