//! What a new sandbox is filled with: a snapshot, a host folder, one over the other, or nothing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::guest::Guest;
use super::recording::Spool;
use crate::api::{Error, Result, SnapshotId, WORKDIR};
use crate::store::{Basis, SnapshotRecord, Store};
use crate::threads::blocking;
use crate::wire::{Area, Entry, EntryKind, Piece};
use crate::workspace::{self, Copied};

#[derive(Clone, Default)]
pub struct Content {
    pub snapshot: Option<SnapshotRecord>,
    pub overlay: Option<Overlay>,
}

/// What goes over the snapshot.
#[derive(Clone)]
pub enum Overlay {
    Folder(Folder),
    /// A folder's copy, as a recording keeps it.
    Stored {
        id: SnapshotId,
        withheld: Withheld,
    },
}

/// For each repository, the tracked files that were left out.
pub type Withheld = Vec<(String, Vec<String>)>;

#[derive(Default)]
pub struct Filled {
    pub warnings: Vec<String>,
    pub withheld: Withheld,
    pub spool: Option<Spool>,
}

/// A host folder, or a part of it.
#[derive(Clone)]
pub struct Folder {
    source: Arc<workspace::Source>,
    /// The files for which the patterns give this answer.
    part: Option<(Gitignore, bool)>,
}

impl Folder {
    pub fn new(source: workspace::Source) -> Self {
        Self { source: Arc::new(source), part: None }
    }

    /// The files that the patterns match, and the rest.
    pub fn split(&self, patterns: &[String]) -> Result<(Self, Self)> {
        let mut builder = GitignoreBuilder::new("");
        patterns
            .iter()
            .try_for_each(|pattern| builder.add_line(None, pattern).map(drop))
            .map_err(Error::invalid)?;
        let patterns = builder.build().map_err(Error::invalid)?;
        let part =
            |is_matched| Self { source: self.source.clone(), part: Some((patterns.clone(), is_matched)) };
        Ok((part(true), part(false)))
    }

    fn copy(&self, send: &mut dyn FnMut(Piece) -> Result<()>) -> Result<Copied> {
        let Some((patterns, wanted)) = &self.part else { return workspace::copy(&self.source, send) };
        let mut is_kept = false;
        let copied = workspace::copy(&self.source, &mut |piece| {
            if let Piece::Entry(Entry { path, kind, .. }) = &piece {
                let found =
                    patterns.matched_path_or_any_parents(OsStr::from_bytes(path), *kind == EntryKind::Folder);
                is_kept = found.is_ignore() == *wanted;
            }
            if is_kept { send(piece) } else { Ok(()) }
        })?;
        // What there is to say is said of the rest, which has the repository.
        Ok(if *wanted { Copied::default() } else { copied })
    }
}

impl Content {
    pub fn snapshot(record: SnapshotRecord, disk_mb: u64) -> Result<Self> {
        let needed = record.info.size.div_ceil(1 << 20);
        if needed > disk_mb {
            return Err(Error::limit(format!(
                "the snapshot holds {needed} MB, and disk_mb is {disk_mb}. Raise that"
            )));
        }
        Ok(Self { snapshot: Some(record), overlay: None })
    }

    pub fn folder(&self) -> Option<&Folder> {
        if let Some(Overlay::Folder(folder)) = &self.overlay { Some(folder) } else { None }
    }

    /// The host folder that the workspace began as.
    pub fn origin(&self) -> Option<String> {
        let folder = self.folder().map(|folder| folder.source.folder.to_string_lossy().into_owned());
        folder.or_else(|| self.snapshot.as_ref()?.workspace.clone())
    }

    /// Changes with any name, mode or byte, but not with a time. With it come the warnings about the folder.
    pub async fn digest(&self) -> Result<(blake3::Hash, Vec<String>)> {
        let (mut hash, folder) = (blake3::Hasher::new(), self.folder().cloned());
        hash.update(
            format!(
                "{:?} {:?}",
                self.snapshot.as_ref().map(|record| &record.info.snapshot_id),
                self.origin()
            )
            .as_bytes(),
        );
        blocking(move || {
            let mut add = |piece| {
                let timeless = match piece {
                    Piece::Entry(entry) => Piece::Entry(Entry { modified: Default::default(), ..entry }),
                    other => other,
                };
                hash.update(&crate::wire::encode(&timeless)?);
                Ok(())
            };
            let copied = folder.map(|folder| folder.copy(&mut add)).transpose()?;
            Ok((hash.finalize(), copied.unwrap_or_default().warnings))
        })
        .await
    }

    /// Writes the files of a new sandbox on this image. The overlay is copied to any `spool` too.
    pub async fn fill(
        &self,
        guest: &Guest,
        basis: Option<&Basis>,
        store: &Arc<Store>,
        mut spool: Option<Spool>,
    ) -> Result<Filled> {
        let mut warnings = Vec::new();
        if let Some(record) = self.snapshot.clone() {
            let (exact, store) = (record.basis.as_ref() == basis, store.clone());
            let restored = guest.import(exact, move |send| match exact {
                true => store.restore(&record.info.snapshot_id, send).map(|()| None),
                false => restore_portable(&store, &record, send),
            });
            warnings.extend(restored.await?);
        }
        let (Some(overlay), store) = (self.overlay.clone(), store.clone()) else {
            return Ok(Filled { warnings, ..Filled::default() });
        };
        let import = guest.import(false, move |send| {
            let copied = overlay.copy(&store, &mut |piece| {
                spool.iter_mut().for_each(|spool| spool.add(&piece));
                send(piece)
            });
            copied.map(|copied| (copied, spool))
        });
        let (copied, spool) = import.await?;
        warnings.extend(copied.warnings);
        for (repository, files) in &copied.withheld {
            if !mark_absent(guest, repository, files).await? {
                warnings.push("git in the sandbox shows the tracked files that were left out as deleted; do not commit that".into());
            }
        }
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        let withheld = copied
            .withheld
            .iter()
            .map(|(repository, files)| (text(repository), files.iter().map(text).collect()));
        Ok(Filled { warnings, withheld: withheld.collect(), spool })
    }
}

impl Overlay {
    fn copy(self, store: &Store, send: &mut dyn FnMut(Piece) -> Result<()>) -> Result<Copied> {
        match self {
            Self::Folder(folder) => folder.copy(send),
            Self::Stored { id, withheld } => {
                let paths = |(repository, files): (String, Vec<String>)| {
                    (repository.into(), files.into_iter().map(Into::into).collect())
                };
                store.restore(&id, send).map(|()| Copied {
                    withheld: withheld.into_iter().map(paths).collect(),
                    warnings: Vec::new(),
                })
            }
        }
    }
}

/// Restores what makes sense on another template: one system's files would break another's.
fn restore_portable(
    store: &Store,
    record: &SnapshotRecord,
    send: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<Option<String>> {
    let is_portable = |area, path: &[u8]| {
        let path = Path::new(OsStr::from_bytes(path));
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
    let stdin = files.iter().flat_map(|file| [file.as_os_str().as_bytes(), b"\0"].concat()).collect();
    let cwd = Path::new(WORKDIR).join(repository);
    Ok(guest
        .run_aside("git update-index --skip-worktree -z --stdin", &cwd.to_string_lossy(), stdin)
        .await?
        .is_some())
}
