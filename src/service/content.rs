//! What a new sandbox is filled with: nothing, a host folder, or a snapshot.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::guest::{Guest, PATIENCE};
use crate::api::{Error, Result, WORKDIR};
use crate::store::{Basis, SnapshotRecord, Store};
use crate::wire::{self, Area, Entry, EntryKind, Piece, Request};
use crate::workspace;

pub enum Content {
    Empty,
    Folder(workspace::Source),
    Snapshot(SnapshotRecord),
}

impl Content {
    pub fn snapshot(record: SnapshotRecord, disk_mb: u64) -> Result<Self> {
        let needed = record.info.size.div_ceil(1 << 20);
        if needed > disk_mb {
            return Err(Error::limit(format!(
                "the snapshot holds {needed} MB, and disk_mb is {disk_mb}. Raise that"
            )));
        }
        Ok(Self::Snapshot(record))
    }

    /// The host folder that the workspace began as.
    pub fn origin(&self) -> Option<String> {
        match self {
            Self::Empty => None,
            Self::Folder(source) => Some(source.folder.to_string_lossy().into_owned()),
            Self::Snapshot(record) => record.workspace.clone(),
        }
    }

    /// Writes the files of a new sandbox on this image, and returns the warnings about them.
    pub async fn fill(self, guest: &Guest, basis: Option<&Basis>, store: &Arc<Store>) -> Result<Vec<String>> {
        let store = store.clone();
        let exact = matches!(&self, Self::Snapshot(record) if record.basis.as_ref() == basis);
        let copied = guest.import(exact, move |send| match self {
            Self::Empty => Ok(workspace::Copied::default()),
            Self::Folder(source) => workspace::copy(&source, send),
            Self::Snapshot(record) if exact => {
                store.restore(&record.info.snapshot_id, send).map(|()| Default::default())
            }
            Self::Snapshot(record) => {
                let warnings = restore_portable(&store, &record, send)?.into_iter().collect();
                Ok(workspace::Copied { warnings, withheld: Vec::new() })
            }
        });
        let workspace::Copied { mut warnings, withheld } = copied.await?;
        for (repository, files) in withheld {
            if !mark_absent(guest, &repository, &files).await? {
                warnings.push("git in the sandbox shows the tracked files that were left out as deleted; do not commit that".into());
            }
        }
        Ok(warnings)
    }
}

/// Restores what makes sense on another template: one system's files would break another's.
fn restore_portable(
    store: &Store,
    record: &SnapshotRecord,
    send: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<Option<String>> {
    let is_portable = |area, path: &[u8]| {
        let path = Path::new(std::ffi::OsStr::from_bytes(path));
        area != Area::System
            || ["tmp", "var/tmp"].iter().any(|top| path.starts_with(top) && path != Path::new(top))
    };
    let mut is_kept = false;
    store.restore(&record.info.snapshot_id, |piece| match piece {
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

/// Tells the sandbox's own git that these files are absent on purpose. False if it would not listen.
async fn mark_absent(guest: &Guest, repository: &Path, files: &[PathBuf]) -> Result<bool> {
    // Callers' commands are numbered from one.
    let command = wire::Command {
        pid: 0,
        line: "git update-index --skip-worktree -z --stdin".into(),
        cwd: Path::new(WORKDIR).join(repository).to_string_lossy().into_owned(),
        env: Vec::new(),
    };
    let stdin: Vec<u8> =
        files.iter().flat_map(|file| [file.as_os_str().as_bytes(), b"\0"].concat()).collect();
    let request =
        Request::Start { command, stdin: stdin.into(), wait_ms: super::processes::millis(PATIENCE) };
    Ok(guest.report(&request, PATIENCE).await?.exit_code == Some(0))
}
