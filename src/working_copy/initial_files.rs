//! What a new sandbox is filled with: a snapshot, a host folder, one over the other, or nothing.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde_bytes::ByteBuf;

use crate::api::{Error, Result, SnapshotId, WORKDIR};
use crate::guest_client::GuestClient;
use crate::snapshots::{RestoreScope, SharedByForks, restore};
use crate::store::{Basis, SnapshotRecord, SnapshotStore};
use crate::util::blocking;
use crate::wire::{Entry, ImportMode, Piece, Timestamp};
use crate::workspace::{Dependencies, Mirror, Tree, UvInstall, View, Withheld};

#[derive(Clone, Default)]
pub struct InitialFiles {
    pub snapshot: Option<SnapshotRecord>,
    /// How much of the snapshot is restored.
    pub scope: RestoreScope,
    /// What the sandbox has in common with other sandboxes from that snapshot.
    pub shared: Option<Arc<SharedByForks>>,
    pub top: Option<TopFiles>,
    pub dependencies: Option<HostDependencies>,
    pub withheld: Withheld,
}

/// What a `host` sandbox has of its project's dependencies, beneath all its other files.
#[derive(Clone)]
pub struct HostDependencies {
    pub mirror: Arc<Mirror>,
    /// The paths of all that the host folder has.
    pub paths: Vec<ByteBuf>,
    /// The packages, and the build output that had been built by `at`.
    pub usable: Dependencies,
    /// When the sandbox, or the first one that its snapshot descends from, got its source.
    pub at: Timestamp,
    pub uv_installs: Vec<UvInstall>,
}

impl HostDependencies {
    /// Lists a folder's dependencies, and blocks. With no `earlier` time, the sandbox's source is the view's own.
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
    async fn keep_uv_installs_fresh(&self, guest: &GuestClient) {
        for install in &self.uv_installs {
            let inputs = install.inputs.iter().map(|path| path.as_os_str().as_bytes().to_vec().into());
            let Ok(times) = guest.change_times(inputs.collect()).await else {
                continue;
            };
            let path = format!("{WORKDIR}/{}", install.cache_file.display());
            let content = install.cache_info_for(&times).to_string().into_bytes();
            guest.write(&path, content).await.ok();
        }
    }
}

/// Returns whether gitignore patterns match a path or any folder above it.
pub fn matches(patterns: &Gitignore, path: &Path, is_folder: bool) -> bool {
    let mut above = path.ancestors().skip(1).filter(|above| *above != Path::new(""));
    patterns.matched(path, is_folder).is_ignore()
        || above.any(|above| patterns.matched(above, true).is_ignore())
}

/// What goes over the snapshot.
#[derive(Clone)]
pub enum TopFiles {
    Folder(HostFiles),
    /// A folder's copy, as a recording keeps it.
    Stored(SnapshotId),
}

/// A host folder, or a part of it.
#[derive(Clone)]
pub struct HostFiles {
    pub mirror: Arc<Mirror>,
    pub tree: Tree,
}

impl HostFiles {
    /// Returns the files that the patterns match, and the rest.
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

impl InitialFiles {
    pub fn of_snapshot(record: SnapshotRecord, disk_mb: u64) -> Result<Self> {
        let needed = record.info.size.div_ceil(1 << 20);
        if needed > disk_mb {
            return Err(Error::limit(format!(
                "the snapshot holds {needed} MB, and disk_mb is {disk_mb}. Raise that"
            )));
        }
        Ok(Self { snapshot: Some(record), ..Self::default() })
    }

    /// Returns the snapshot whose machine the sandbox goes on from.
    pub fn resumed(&self) -> Option<&SnapshotId> {
        self.snapshot
            .as_ref()
            .filter(|_| self.scope == RestoreScope::Machine)
            .map(|record| &record.info.snapshot_id)
    }

    pub fn folder(&self) -> Option<&HostFiles> {
        if let Some(TopFiles::Folder(folder)) = &self.top { Some(folder) } else { None }
    }

    /// Returns the content with only those files of its host folder that the patterns match, and the other files.
    pub fn split(&self, patterns: &[String]) -> Result<(Self, Option<HostFiles>)> {
        let Some(folder) = self.folder() else { return Ok((self.clone(), None)) };
        let (matched, rest) = folder.split(patterns)?;
        Ok((Self { top: Some(TopFiles::Folder(matched)), withheld: Vec::new(), ..self.clone() }, Some(rest)))
    }

    /// Returns the host folder that the workspace began as.
    pub fn origin(&self) -> Option<String> {
        let folder = self.folder().map(|folder| folder.mirror.source.folder.to_string_lossy().into_owned());
        folder.or_else(|| self.snapshot.as_ref()?.workspace.clone())
    }

    /// Returns a hash that changes with any name, mode or byte, but not with a time.
    pub async fn digest(&self) -> Result<blake3::Hash> {
        let mut hash = blake3::Hasher::new();
        let folder = self.folder().cloned();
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
    pub async fn name_dependencies(&self, guest: &GuestClient) -> Result<()> {
        if let Some(found) = self.dependencies.as_ref().filter(|found| !found.paths.is_empty()) {
            guest.name_dependencies(found.paths.clone()).await?;
            if self.snapshot.is_none() {
                found.keep_uv_installs_fresh(guest).await;
            }
        }
        Ok(())
    }

    /// Writes the snapshot's files into a new sandbox that runs on `basis`, and returns any warning.
    pub async fn restore_snapshot(
        &self,
        store: &SnapshotStore,
        guest: &GuestClient,
        basis: Option<&Basis>,
    ) -> Result<Option<String>> {
        match &self.snapshot {
            Some(record) => restore::restore(store, guest, record, self.scope, basis).await,
            None => Ok(None),
        }
    }

    /// Writes the files that go over the snapshot.
    pub async fn send_top(&self, store: &SnapshotStore, guest: &GuestClient) -> Result<()> {
        let Some(top) = self.top.clone() else { return Ok(()) };
        let store = store.clone();
        let import = guest.import(ImportMode::Overwrite, move |send| match top {
            TopFiles::Folder(folder) => folder.tree.send(send),
            TopFiles::Stored(id) => store.restore(&id, send),
        });
        import.await
    }

    /// Tells the sandbox's git about the tracked files that were left out, and returns any warnings.
    pub async fn mark_withheld(&self, guest: &GuestClient) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for (repository, files) in &self.withheld {
            if !mark_absent(guest, repository, files).await? {
                warnings.push("git in the sandbox shows the tracked files that were left out as deleted; do not commit that".into());
            }
        }
        Ok(warnings)
    }
}

/// Tells the sandbox's own git that these files are absent on purpose. Returns false if git fails.
pub(super) async fn mark_absent(guest: &GuestClient, repository: &str, files: &[String]) -> Result<bool> {
    let stdin = files.iter().flat_map(|file| [file.as_bytes(), b"\0"].concat()).collect();
    let cwd = Path::new(WORKDIR).join(repository);
    Ok(guest
        .run_internal("git update-index --skip-worktree -z --stdin", &cwd.to_string_lossy(), stdin)
        .await?
        .is_some())
}
