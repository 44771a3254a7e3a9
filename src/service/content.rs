//! What a new sandbox is filled with: a snapshot, a host folder, one over the other, or nothing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde_bytes::ByteBuf;

use super::forks::Shared;
use super::guest::Guest;
use crate::api::{Error, Result, SnapshotId, WORKDIR};
use crate::store::{Basis, SnapshotRecord, Store};
use crate::util::blocking;
use crate::wire::{Area, Entry, EntryKind, Manner, Piece, Reply, Request, Timestamp};
use crate::workspace::{Dependencies, Mirror, Tree, UvInstall, View, Withheld};

#[derive(Clone, Default)]
pub struct Content {
    pub snapshot: Option<SnapshotRecord>,
    /// The sandbox goes on from the snapshot's machine, which has its files.
    pub is_resumed: bool,
    /// Its workspace is there already, and is newer than the snapshot's.
    pub has_workspace: bool,
    /// What it has in common with other sandboxes from that snapshot.
    pub shared: Option<Arc<Shared>>,
    pub overlay: Option<Overlay>,
    pub dependencies: Option<HostDependencies>,
    pub withheld: Withheld,
}

/// What a `host` sandbox has of its project's dependencies, beneath all its other files.
#[derive(Clone)]
pub struct HostDependencies {
    pub mirror: Arc<Mirror>,
    /// The paths of all that the host folder has.
    pub paths: Vec<ByteBuf>,
    /// Those of them that had been built by `at`, and the packages.
    pub usable: Dependencies,
    /// When the sandbox, or the first one that its snapshot descends from, got its source.
    pub at: Timestamp,
    pub uv_installs: Vec<UvInstall>,
}

impl HostDependencies {
    /// Blocks. With no `earlier` time, the sandbox's source is the view's own.
    pub fn of(mirror: Arc<Mirror>, view: &View, earlier: Option<Timestamp>) -> Self {
        let found = mirror.dependencies(view);
        let paths = found.paths().map(|path| path.as_os_str().as_bytes().to_vec().into()).collect();
        match earlier {
            Some(at) => Self { mirror, paths, usable: found.built_by(at), at, uv_installs: Vec::new() },
            None => {
                let uv_installs = UvInstall::find(&view.source.folder, &found);
                Self { mirror, paths, usable: found, at: Timestamp::now(), uv_installs }
            }
        }
    }

    /// Where this fails, as for a manifest that was left out, uv builds the project again.
    async fn keep_uv_installs_fresh(&self, guest: &Guest) {
        for install in &self.uv_installs {
            let inputs = install.inputs.iter().map(|path| path.as_os_str().as_bytes().to_vec().into());
            let Ok(Reply::Times(times)) = guest.ask(&Request::Times(inputs.collect())).await else {
                continue;
            };
            let path = format!("{WORKDIR}/{}", install.note.display());
            let content = install.note_for(&times).to_string().into_bytes().into();
            let _ = guest.ask(&Request::Write { path, content, append: false }).await;
        }
    }
}

/// Whether gitignore patterns match a path or any folder above it.
pub fn matches(patterns: &Gitignore, path: &Path, is_folder: bool) -> bool {
    let mut above = path.ancestors().skip(1).filter(|above| *above != Path::new(""));
    patterns.matched(path, is_folder).is_ignore()
        || above.any(|above| patterns.matched(above, true).is_ignore())
}

/// What goes over the snapshot.
#[derive(Clone)]
pub enum Overlay {
    Folder(Folder),
    /// A folder's copy, as a recording keeps it.
    Stored(SnapshotId),
}

/// A host folder, or a part of it.
#[derive(Clone)]
pub struct Folder {
    pub mirror: Arc<Mirror>,
    pub tree: Tree,
}

impl Folder {
    /// The files that the patterns match, and the rest.
    fn split(&self, patterns: &[String]) -> Result<(Self, Self)> {
        let mut builder = GitignoreBuilder::new("");
        patterns
            .iter()
            .try_for_each(|pattern| builder.add_line(None, pattern).map(drop))
            .map_err(Error::invalid)?;
        let patterns = builder.build().map_err(Error::invalid)?;
        let part = |is_matched| Self {
            mirror: self.mirror.clone(),
            tree: self
                .tree
                .filter(|path, node| matches(&patterns, path, node.folder().is_some()) == is_matched),
        };
        Ok((part(true), part(false)))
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
        Ok(Self { snapshot: Some(record), ..Self::default() })
    }

    /// The snapshot whose machine it goes on from.
    pub fn resumed(&self) -> Option<&SnapshotId> {
        self.snapshot.as_ref().filter(|_| self.is_resumed).map(|record| &record.info.snapshot_id)
    }

    pub fn folder(&self) -> Option<&Folder> {
        if let Some(Overlay::Folder(folder)) = &self.overlay { Some(folder) } else { None }
    }

    /// Returns the content with only those files of its host folder that the patterns match, and the other files.
    pub fn split(&self, patterns: &[String]) -> Result<(Self, Option<Folder>)> {
        let Some(folder) = self.folder() else { return Ok((self.clone(), None)) };
        let (matched, rest) = folder.split(patterns)?;
        Ok((
            Self { overlay: Some(Overlay::Folder(matched)), withheld: Vec::new(), ..self.clone() },
            Some(rest),
        ))
    }

    /// The host folder that the workspace began as.
    pub fn origin(&self) -> Option<String> {
        let folder = self.folder().map(|folder| folder.mirror.source.folder.to_string_lossy().into_owned());
        folder.or_else(|| self.snapshot.as_ref()?.workspace.clone())
    }

    /// Changes with any name, mode or byte, but not with a time.
    pub async fn digest(&self) -> Result<blake3::Hash> {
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
            folder.map(|folder| folder.tree.send(&mut add)).transpose()?;
            Ok(hash.finalize())
        })
        .await
    }

    /// Tells the guest which of its files are dependencies.
    pub async fn name_dependencies(&self, guest: &Guest) -> Result<()> {
        if let Some(found) = self.dependencies.as_ref().filter(|found| !found.paths.is_empty()) {
            guest.ask(&Request::Dependencies(found.paths.clone())).await?;
            if self.snapshot.is_none() {
                found.keep_uv_installs_fresh(guest).await;
            }
        }
        Ok(())
    }

    /// Writes the files of a new sandbox on this image, and returns any warnings. If it `is_laid`, it has the overlay already.
    pub async fn fill(
        &self,
        guest: &Guest,
        basis: Option<&Basis>,
        store: &Arc<Store>,
        is_laid: bool,
    ) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        if let Some(record) = self.snapshot.clone().filter(|_| !self.is_resumed) {
            let manner = if record.basis.as_ref() == basis { Manner::Exact } else { Manner::Over };
            let (store, has_workspace) = (store.clone(), self.has_workspace);
            let restored = guest.import(manner, move |send| match manner {
                _ if has_workspace => restore_around_workspace(&store, &record, send).map(|()| None),
                Manner::Exact => store.restore(&record.info.snapshot_id, send).map(|()| None),
                _ => restore_portable(&store, &record, send),
            });
            warnings.extend(restored.await?);
        }
        if let (Some(overlay), store) = (self.overlay.clone().filter(|_| !is_laid), store.clone()) {
            let import = guest.import(Manner::Over, move |send| match overlay {
                Overlay::Folder(folder) => folder.tree.send(send),
                Overlay::Stored(id) => store.restore(&id, send),
            });
            import.await?;
        }
        for (repository, files) in &self.withheld {
            if !mark_absent(guest, repository, files).await? {
                warnings.push("git in the sandbox shows the tracked files that were left out as deleted; do not commit that".into());
            }
        }
        Ok(warnings)
    }
}

fn restore_around_workspace(
    store: &Store,
    record: &SnapshotRecord,
    send: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<()> {
    let mut is_kept = false;
    store.restore(&record.info.snapshot_id, |piece| {
        if let Piece::Entry(entry) = &piece {
            is_kept = entry.area != Area::Workspace;
        }
        if is_kept { send(piece) } else { Ok(()) }
    })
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
async fn mark_absent(guest: &Guest, repository: &str, files: &[String]) -> Result<bool> {
    let stdin = files.iter().flat_map(|file| [file.as_bytes(), b"\0"].concat()).collect();
    let cwd = Path::new(WORKDIR).join(repository);
    Ok(guest
        .run_aside("git update-index --skip-worktree -z --stdin", &cwd.to_string_lossy(), stdin)
        .await?
        .is_some())
}
