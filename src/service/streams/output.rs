//! A command's output as it comes. The command outlives the stream, so a caller can come back for the rest.

use super::Outlet;
use crate::api::{CommandResult, Exec, Follow, Parcel, Result};
use crate::gate::Permit;
use crate::service::commands::{failed, outcome, plumbing, prepare};
use crate::service::guest;
use crate::service::processes::Process;
use crate::service::sandbox::{Lease, Sandbox};
use crate::wire::{Channel, Offsets, Reply, Request};

/// A `Follow` that the guest has taken on.
struct Following {
    channel: Channel,
    from: Offsets,
    cuts: u64,
}

pub async fn exec((sandbox, permit): (Lease, Permit<Exec>), outlet: &Outlet) -> Result<CommandResult> {
    let _place = sandbox.streams.enter()?;
    let (charge, command, _) = prepare(&sandbox, &permit, plumbing(&permit, permit.stdin.is_some()))?;
    let (process, stdin) = (charge.process.clone(), permit.stdin.as_deref().unwrap_or_default().as_bytes());
    let from = Offsets::default();
    let request = Request::Follow { start: Some((command, stdin.to_vec().into())), pid: process.id.0, from };
    let following = match open(&sandbox, &request, from).await {
        Ok(following) => following,
        Err(error) => return Err(failed(&sandbox, charge, error).await),
    };
    charge.release();
    relay(&sandbox, &process, following, outlet).await
}

pub async fn follow((sandbox, permit): (Lease, Permit<Follow>), outlet: &Outlet) -> Result<CommandResult> {
    let (_place, process) = (sandbox.streams.enter()?, sandbox.processes.get(permit.process_id)?);
    let [stdout, stderr] =
        [permit.stdout_offset, permit.stderr_offset].map(|offset| offset.map_or(0, |offset| offset.get()));
    relay(&sandbox, &process, resume(&sandbox, &process, Offsets { stdout, stderr }).await?, outlet).await
}

async fn resume(sandbox: &Sandbox, process: &Process, from: Offsets) -> Result<Following> {
    open(sandbox, &Request::Follow { start: None, pid: process.id.0, from }, from).await
}

async fn open(sandbox: &Sandbox, request: &Request, from: Offsets) -> Result<Following> {
    loop {
        let (mut channel, cuts) = (sandbox.guest.open(request).await?, sandbox.guest.cuts());
        match guest::next(&mut channel.rx).await {
            Ok(Reply::Done) => return Ok(Following { channel, from, cuts }),
            Ok(_) => return Err(guest::confused()),
            Err(error) if sandbox.guest.was_cut(cuts, &error) => {}
            Err(error) => return Err(error),
        }
    }
}

async fn relay(
    sandbox: &Sandbox,
    process: &Process,
    mut following: Following,
    outlet: &Outlet,
) -> Result<CommandResult> {
    outlet.send(Parcel::Started(process.id)).await?;
    loop {
        match guest::until_overdue(&mut following.channel.rx, process).await {
            Ok(Reply::Output { is_stderr, offset, bytes }) => {
                let place = if is_stderr { &mut following.from.stderr } else { &mut following.from.stdout };
                let end =
                    offset.checked_add(bytes.len() as u64).filter(|_| offset >= *place && !bytes.is_empty());
                *place = end.ok_or_else(guest::confused)?;
                outlet.send(Parcel::Output { is_stderr, offset, bytes }).await?;
            }
            Ok(Reply::Report(report)) if report.exit_code.is_some() => {
                sandbox.guest.remember(&report.incidents);
                process.note_report(sandbox, &report);
                return Ok(outcome(sandbox, process, report.exit_code));
            }
            Ok(_) => return Err(guest::confused()),
            Err(error) if sandbox.guest.was_cut(following.cuts, &error) => {
                following = resume(sandbox, process, following.from).await?
            }
            Err(error) => return Err(sandbox.explain(error).await),
        }
    }
}
