//! Writes a snapshot's files into a new sandbox.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::api::Result;
use crate::guest_client::GuestClient;
use crate::store::{Basis, SnapshotRecord, SnapshotStore};
use crate::wire::{Area, Entry, EntryKind, ImportMode, Piece};

/// How much of a snapshot a sandbox is to get.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum RestoreScope {
    #[default]
    AllFiles,
    /// The sandbox has its workspace already, and that is newer than the snapshot's.
    OutsideWorkspace,
    /// The sandbox goes on from the snapshot's machine, which has the files, the memory and the processes.
    Machine,
}

/// Restores a snapshot into a sandbox that runs on `basis`. Returns a warning if that leaves files out.
pub async fn restore(
    store: &SnapshotStore,
    guest: &GuestClient,
    record: &SnapshotRecord,
    scope: RestoreScope,
    basis: Option<&Basis>,
) -> Result<Option<String>> {
    if scope == RestoreScope::Machine {
        return Ok(None);
    }
    let mode = if record.basis.as_ref() == basis { ImportMode::Exact } else { ImportMode::Overwrite };
    let store = store.clone();
    let record = record.clone();
    let restored = guest.import(mode, move |send| match mode {
        _ if scope == RestoreScope::OutsideWorkspace => {
            restore_around_workspace(&store, &record, send).map(|()| None)
        }
        ImportMode::Exact => store.restore(record.id(), send).map(|()| None),
        _ => restore_portable(&store, &record, send),
    });
    restored.await
}

fn restore_around_workspace(
    store: &SnapshotStore,
    record: &SnapshotRecord,
    send: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<()> {
    let mut is_kept = false;
    store.restore(record.id(), |piece| {
        if let Piece::Entry(entry) = &piece {
            is_kept = entry.area != Area::Workspace;
        }
        if is_kept { send(piece) } else { Ok(()) }
    })
}

/// Restores what makes sense on another template: one system's files would break another's.
fn restore_portable(
    store: &SnapshotStore,
    record: &SnapshotRecord,
    send: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<Option<String>> {
    let is_portable = |area, path: &[u8]| {
        let path = Path::new(OsStr::from_bytes(path));
        area != Area::System
            || ["tmp", "var/tmp"].iter().any(|top| path.starts_with(top) && path != Path::new(top))
    };
    let mut is_kept = false;
    store.restore(record.id(), |piece| match piece {
        Piece::Entry(entry) => {
            is_kept = is_portable(entry.area, &entry.path)
                && !matches!(&entry.kind, EntryKind::HardLink(original) if !is_portable(entry.area, original));
            if is_kept { send(Piece::Entry(Entry { owner: None, ..entry })) } else { Ok(()) }
        }
        piece if is_kept => send(piece),
        _ => Ok(()),
    })?;
    Ok(record.basis.as_ref().map(|_| {
        format!(
            "the snapshot was taken on another image or user, of the template `{}`. Only /workspace, ~ and the temporary folders are restored: install its packages again",
            record.info.template
        )
    }))
}
