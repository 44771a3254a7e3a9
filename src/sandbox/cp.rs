//! `fumehood cp`. As with `cp -r`, a copy to a folder that exists goes inside it.

use std::path::{Path, PathBuf};

use tokio::sync::mpsc;

use super::live::Sandbox;
use super::recording::Step;
use crate::api::{Copied, Error, Result, Transfer};
use crate::gate::Permit;
use crate::guest_client;
use crate::util::{blocking, resolve_links};
use crate::wire::{Area, ImportMode, Piece, Reply, Request};
use crate::workspace::transfer::{self, Extraction};

fn destination(from: &Path, to: &Path, goes_inside: bool) -> PathBuf {
    from.file_name().filter(|_| goes_inside).map_or_else(|| to.into(), |name| to.join(name))
}

/// Copies from the host, but nothing of the state folder.
pub async fn copy_in(sandbox: &Sandbox, permit: &Permit<Transfer>, state_folder: PathBuf) -> Result<Copied> {
    let Transfer { inside, outside, is_contents, is_into_folder, .. } = &**permit;
    let is_folder = sandbox.guest.is_folder(inside).await? == Some(true);
    let to = destination(outside, Path::new(&**inside), (is_folder || *is_into_folder) && !is_contents);
    let from = outside.clone();
    let (area, rest) =
        to.strip_prefix("~").map_or((Area::System, to.clone()), |rest| (Area::Home, rest.into()));
    if let Some(copy) = &sandbox.working_copy {
        let entries = std::fs::read_dir(outside).into_iter().flatten().flatten().map(|entry| entry.path());
        let named = Vec::from_iter(entries.chain([to.clone()]));
        copy.note_write("", &Vec::from_iter(named.iter().map(PathBuf::as_path))).await;
    }
    let room = sandbox.guest.disk_bytes();
    let _writing = sandbox.files.write_lock.lock().await;
    sandbox.journal.record(|| Step::Cut);
    let copied = sandbox
        .guest
        .import(ImportMode::Overwrite, move |send| {
            transfer::send(&from, (area, &rest), &state_folder, room, send)
        })
        .await?;
    Ok(Copied { path: to.to_string_lossy().into(), ..copied })
}

pub async fn copy_out(sandbox: &Sandbox, permit: &Permit<Transfer>, umask: u16) -> Result<Copied> {
    let Transfer { inside, outside, is_contents, is_into_folder, .. } = &**permit;
    let to = destination(
        Path::new(&**inside),
        &resolve_links(outside),
        (outside.is_dir() || *is_into_folder) && !is_contents,
    );
    let mut extraction = Extraction::new(&to, sandbox.guest.disk_bytes(), umask)?;
    let (pieces, mut received) = mpsc::channel(16);
    let write = blocking(move || {
        std::iter::from_fn(|| received.blocking_recv()).try_for_each(|piece| extraction.add(piece))?;
        Ok(extraction.finish())
    });
    let read = async move {
        let mut channel = sandbox.guest.open_buffered(&Request::Export(inside.to_string())).await?;
        loop {
            let Reply::Piece(piece) = guest_client::next(&mut channel.rx).await? else {
                return Err(guest_client::protocol_error());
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
