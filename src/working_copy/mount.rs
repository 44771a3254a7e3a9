//! Makes ready, on the host, what is to be a new sandbox's /workspace.

use std::path::Path;
use std::sync::Arc;

use super::guards::MountGuards;
use super::initial_files::{HostDependencies, InitialFiles};
use super::state::WorkspaceBinding;
use crate::api::{Result, WorkspaceMode};
use crate::runtime::WorkspaceMount;
use crate::templates::ResolvedSpec;
use crate::util::blocking;
use crate::workspace::{FileAccess, LayerContents, Layers, Materialized, Mirror, Tree, note_about_paths};

/// Owns what a [`WorkspaceMount`] refers to.
pub enum PreparedMount {
    Empty,
    Sealed,
    Prepared(Materialized),
    Layered(Layers),
    ReadOnly(Materialized),
    Shared(MountGuards),
}

/// What a sandbox's workspace holds before anything is sent to it.
struct Prefilled {
    mirror: Arc<Mirror>,
    files: Option<Tree>,
    dependencies: Option<HostDependencies>,
}

impl PreparedMount {
    /// `own_folder` is the folder in which a persistent sandbox keeps all its files, so that it shares no layer.
    pub async fn prepare(
        ResolvedSpec { runtime, limits, .. }: &ResolvedSpec,
        files: &InitialFiles,
        binding: Option<&WorkspaceBinding>,
        own_folder: Option<&Path>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mode = binding.map(|binding| binding.mode).unwrap_or_default();
        if let Some(WorkspaceBinding { view, .. }) = binding.filter(|_| mode == WorkspaceMode::Mount) {
            let view = view.clone();
            return blocking(move || MountGuards::of(&view).map(Self::Shared)).await;
        }
        let Some(mut prefilled) = Prefilled::of(files) else { return Ok(Self::Empty) };
        match (mode, runtime.prepared_workspace_owner()) {
            (WorkspaceMode::ReadOnly, _) if !runtime.shares_folders() => Ok(Self::Sealed),
            (WorkspaceMode::ReadOnly, _) => {
                blocking(move || prefilled.materialize(FileAccess::Readers)).await.map(Self::ReadOnly)
            }
            _ if runtime.has_overlays() && own_folder.is_none() => {
                blocking(move || prefilled.layers()).await.map(Self::Layered)
            }
            (_, Some((user, group))) => {
                let snapshot_size = files.snapshot.as_ref().map_or(0, |record| record.info.size);
                warnings.extend(prefilled.fit_in((limits.disk_mb.get() << 20).saturating_sub(snapshot_size)));
                blocking(move || prefilled.materialize(FileAccess::Owner(user, group)))
                    .await
                    .map(Self::Prepared)
            }
            (_, None) => Ok(Self::Empty),
        }
    }

    pub fn workspace_mount(&self) -> WorkspaceMount<'_> {
        match self {
            Self::Empty => WorkspaceMount::Empty,
            Self::Sealed => WorkspaceMount::Sealed,
            Self::Prepared(materialized) => {
                WorkspaceMount::Prepared(&materialized.path, materialized.tree.disk_usage())
            }
            Self::Layered(layers) => WorkspaceMount::Layered(layers.paths()),
            Self::ReadOnly(materialized) => WorkspaceMount::ReadOnly(&materialized.path),
            Self::Shared(MountGuards { folder, sealed, hidden, .. }) => {
                WorkspaceMount::Shared { folder, sealed, hidden }
            }
        }
    }

    pub fn layers(&self) -> Option<&Layers> {
        if let Self::Layered(layers) = self { Some(layers) } else { None }
    }

    /// Returns whether the sandbox has the host folder of these files without its being sent.
    pub fn has_folder_of(&self, files: &InitialFiles) -> bool {
        files.snapshot.is_none()
            && files.folder().is_some()
            && matches!(self, Self::Prepared(_) | Self::Layered(_) | Self::ReadOnly(_))
    }
}

impl Prefilled {
    /// A folder that goes over a snapshot is sent after that.
    fn of(files: &InitialFiles) -> Option<Self> {
        let folder = files.folder().filter(|_| files.snapshot.is_none());
        let dependencies = files.dependencies.clone();
        let mirror =
            folder.map(|folder| &folder.mirror).or(dependencies.as_ref().map(|found| &found.mirror))?.clone();
        Some(Self { mirror, files: folder.map(|folder| folder.tree.clone()), dependencies })
    }

    fn tree(&self) -> Tree {
        let files = self.files.clone().unwrap_or_default();
        self.dependencies.as_ref().map_or(files.clone(), |dependencies| dependencies.usable.added_to(&files))
    }

    fn materialize(&self, audience: FileAccess) -> Result<Materialized> {
        self.mirror.materialize(&self.tree(), audience)
    }

    fn layers(&self) -> Result<Layers> {
        let holding = match (&self.files, &self.dependencies) {
            (Some(_), Some(_)) => LayerContents::FilesAndDependencies,
            (Some(_), None) => LayerContents::Files,
            (None, _) => LayerContents::Dependencies,
        };
        self.mirror.layers(&self.tree(), holding)
    }

    /// A plain copy counts against the disk limit. Returns a warning if that leaves dependencies out.
    fn fit_in(&mut self, disk_bytes: u64) -> Option<String> {
        let free = disk_bytes.saturating_sub(self.files.as_ref().map_or(0, Tree::disk_usage));
        let left_out = self.dependencies.as_mut()?.usable.fit_in(free / 4 * 3);
        note_about_paths(
            &left_out,
            "left out, because they would take over three quarters of disk_mb",
            "Raise that",
        )
    }
}
