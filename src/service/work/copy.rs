//! `fumehood cp`. As with `cp -r`, a copy to a folder that exists goes inside it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::mpsc;

use crate::api::{Copied, Error, Result, Transfer};
use crate::gate::Permit;
use crate::service::recording::Step;
use crate::service::sandbox::{Lease, Sandbox};
use crate::service::{Context, Service, guest, lasting};
use crate::util::blocking;
use crate::wire::{Area, Manner, Piece, Reply, Request};
use crate::workspace::transfer::{self, Extraction};

impl Service {
    pub(super) async fn copy(self: &Arc<Self>, context: &Context, transfer: Transfer) -> Result<Copied> {
        let copy = async |(sandbox, transfer): (Lease, Permit<Transfer>)| {
            self.sync(context, &sandbox).await;
            if !transfer.is_inward {
                return copy_out(&sandbox, &transfer, context.caller().umask).await;
            }
            let copied = copy_in(&sandbox, &transfer, self.state.0.clone()).await;
            lasting::note_change(&sandbox.head()).await;
            copied
        };
        self.in_sandbox(context, &transfer.sandbox_id.clone(), transfer, copy).await
    }
}

fn destination(from: &Path, to: &Path, goes_inside: bool) -> PathBuf {
    from.file_name().filter(|_| goes_inside).map_or_else(|| to.into(), |name| to.join(name))
}

async fn copy_in(
    sandbox: &Sandbox,
    Transfer { inside, outside, is_contents, is_into_folder, .. }: &Transfer,
    own: PathBuf,
) -> Result<Copied> {
    let is_folder = sandbox.guest.is_folder(inside).await? == Some(true);
    let (to, from) = (
        destination(outside, Path::new(&**inside), (is_folder || *is_into_folder) && !is_contents),
        outside.clone(),
    );
    let (area, rest) =
        to.strip_prefix("~").map_or((Area::System, to.clone()), |rest| (Area::Home, rest.into()));
    if let Some(work) = &sandbox.work {
        let entries = std::fs::read_dir(outside).into_iter().flatten().flatten().map(|entry| entry.path());
        let mentions = &mut work.state.lock().await.user_edits.mentions;
        entries.chain([to.clone()]).for_each(|path| mentions.add_path(&path));
    }
    let (room, _writing) = (sandbox.limits.disk_mb.get() << 20, sandbox.writing.lock().await);
    sandbox.work.iter().for_each(|work| work.is_used.store(true, Ordering::Relaxed));
    sandbox.journal.record(|| Step::Cut);
    let copied = sandbox
        .guest
        .import(Manner::Over, move |send| transfer::send(&from, (area, &rest), &own, room, send))
        .await?;
    Ok(Copied { path: to.to_string_lossy().into(), ..copied })
}

async fn copy_out(
    sandbox: &Sandbox,
    Transfer { inside, outside, is_contents, is_into_folder, .. }: &Transfer,
    umask: u16,
) -> Result<Copied> {
    let to = destination(
        Path::new(&**inside),
        &super::resolved(outside),
        (outside.is_dir() || *is_into_folder) && !is_contents,
    );
    let (mut extraction, (pieces, mut received)) =
        (Extraction::new(&to, sandbox.limits.disk_mb.get() << 20, umask)?, mpsc::channel(16));
    let write = blocking(move || {
        std::iter::from_fn(|| received.blocking_recv()).try_for_each(|piece| extraction.add(piece))?;
        Ok(extraction.finish())
    });
    let read = async move {
        let mut channel = sandbox.guest.open(&Request::Export(inside.to_string())).await?;
        channel.rx = channel.rx.buffered();
        loop {
            let Reply::Piece(piece) = guest::next(&mut channel.rx).await? else {
                return Err(guest::confused());
            };
            let is_last = piece == Piece::End;
            // A writer that has stopped says why.
            if pieces.send(piece).await.is_err() || is_last {
                return Ok::<_, Error>(());
            }
        }
    };
    Ok(tokio::try_join!(read, write)?.1)
}
