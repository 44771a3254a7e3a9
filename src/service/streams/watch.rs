//! What changes in a sandbox's folder.

use super::Outlet;
use crate::api::{ChangeKind, FileChange, Parcel, Result, WORKDIR, Watch};
use crate::gate::Permit;
use crate::service::guest;
use crate::service::sandbox::Lease;
use crate::wire::{Change, Reply, Request};

/// Until the folder or the sandbox goes.
pub async fn watch((sandbox, permit): (Lease, Permit<Watch>), outlet: &Outlet) -> Result<()> {
    let _place = sandbox.streams.enter()?;
    let skip = permit.skip.iter().flat_map(|names| names.split(',')).map(|name| name.trim().into()).collect();
    let request = Request::Observe { path: permit.path.as_deref().unwrap_or(WORKDIR).into(), skip };
    let mut opening = Parcel::Ready(None);
    loop {
        let (mut channel, cuts) = (sandbox.guest.open(&request).await?, sandbox.guest.cuts());
        guest::next(&mut channel.rx).await?;
        outlet.send(opening).await?;
        loop {
            match guest::receive(&mut channel.rx).await {
                Ok(Reply::Changed(changes)) if !changes.is_empty() => {
                    for (kind, path) in changes {
                        outlet.send(change(kind, path)).await?;
                    }
                }
                Ok(Reply::Done) => return Ok(()),
                Ok(_) => return Err(guest::confused()),
                Err(error) if sandbox.guest.was_cut(cuts, &error) => break,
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
