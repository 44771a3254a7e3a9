//! What changes in a sandbox's folder.

use std::sync::Arc;

use super::live::Sandbox;
use super::parcels::ParcelSender;
use crate::api::{ChangeKind, FileChange, Parcel, Result, WORKDIR, Watch};
use crate::gate::Permit;
use crate::guest_client;
use crate::wire::{Change, Reply, Request};

/// Sends each change in a folder, until the folder or the sandbox goes.
pub async fn watch(sandbox: &Arc<Sandbox>, permit: Permit<Watch>, parcels: &ParcelSender) -> Result<()> {
    let _stream = sandbox.begin_stream()?;
    let skip = permit.skip.iter().flat_map(|names| names.split(',')).map(|name| name.trim().into()).collect();
    let request = Request::Observe { path: permit.path.as_deref().unwrap_or(WORKDIR).into(), skip };
    let mut opening = Parcel::Ready(None);
    loop {
        let mut channel = sandbox.guest.open(&request).await?;
        let disconnects = sandbox.guest.connection().disconnects();
        guest_client::next(&mut channel.rx).await?;
        parcels.send(opening).await?;
        loop {
            match guest_client::receive(&mut channel.rx).await {
                Ok(Reply::Changed(changes)) if !changes.is_empty() => {
                    for (kind, path) in changes {
                        parcels.send(change(kind, path)).await?;
                    }
                }
                Ok(Reply::Done) => return Ok(()),
                Ok(_) => return Err(guest_client::protocol_error()),
                Err(error) if sandbox.guest.connection().was_disconnected(disconnects, &error) => break,
                Err(error) => return Err(sandbox.explain(error).await),
            }
        }
        opening = change(Change::Missed, String::new());
    }
}

fn change(kind: Change, path: String) -> Parcel {
    let kind = match kind {
        Change::Created => ChangeKind::Created,
        Change::Modified => ChangeKind::Modified,
        Change::Removed => ChangeKind::Removed,
        Change::Missed => ChangeKind::Missed,
    };
    Parcel::Change(FileChange { kind, path })
}
