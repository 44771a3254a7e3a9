//! Making ready, on the host, what is to be a new sandbox's /workspace.

use std::sync::Arc;

use super::{Seals, Tie};
use crate::api::{Result, WorkspaceMode, remark};
use crate::runtime::Seat;
use crate::service::boot::Blueprint;
use crate::service::content::{Content, HostDependencies};
use crate::util::blocking;
use crate::workspace::{Audience, Laid, Layered, Layers, Mirror, Tree};

pub enum Seating {
    Empty,
    Sealed,
    Adopted(Laid),
    Layered(Layers),
    ReadOnly(Laid),
    Shared(Seals),
}

/// What a sandbox's workspace holds before anything is sent to it.
struct Prefilled {
    mirror: Arc<Mirror>,
    files: Option<Tree>,
    dependencies: Option<HostDependencies>,
}

impl Seating {
    /// The files of a sandbox that `is_persistent` are all in its own folder.
    pub async fn prepare(
        Blueprint { runtime, limits, .. }: &Blueprint,
        content: &Content,
        tie: Option<&Tie>,
        is_persistent: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mode = tie.map(|tie| tie.mode).unwrap_or_default();
        if let Some(Tie { view, .. }) = tie.filter(|_| mode == WorkspaceMode::Mount) {
            let view = view.clone();
            return blocking(move || Seals::of(&view).map(Self::Shared)).await;
        }
        let Some(mut prefilled) = Prefilled::of(content) else { return Ok(Self::Empty) };
        match (mode, runtime.adopts_from()) {
            (WorkspaceMode::ReadOnly, _) if !runtime.shares_folders() => Ok(Self::Sealed),
            (WorkspaceMode::ReadOnly, _) => {
                blocking(move || prefilled.lay(Audience::Readers)).await.map(Self::ReadOnly)
            }
            _ if runtime.has_overlays() && !is_persistent => {
                blocking(move || prefilled.layers()).await.map(Self::Layered)
            }
            (_, Some((user, group))) => {
                let snapshot_size = content.snapshot.as_ref().map_or(0, |record| record.info.size);
                warnings.extend(prefilled.fit_in((limits.disk_mb.get() << 20).saturating_sub(snapshot_size)));
                blocking(move || prefilled.lay(Audience::Owner(user, group))).await.map(Self::Adopted)
            }
            (_, None) => Ok(Self::Empty),
        }
    }

    pub fn seat(&self) -> Seat<'_> {
        match self {
            Self::Empty => Seat::Empty,
            Self::Sealed => Seat::Sealed,
            Self::Adopted(laid) => Seat::Adopted(&laid.path, laid.tree.weight()),
            Self::Layered(layers) => Seat::Layered(layers.paths()),
            Self::ReadOnly(laid) => Seat::ReadOnly(&laid.path),
            Self::Shared(Seals { folder, sealed, hidden, .. }) => Seat::Shared { folder, sealed, hidden },
        }
    }

    pub fn layers(&self) -> Option<&Layers> {
        if let Self::Layered(layers) = self { Some(layers) } else { None }
    }

    /// Whether the sandbox has this content's host folder without its being sent.
    pub fn has_folder_of(&self, content: &Content) -> bool {
        content.snapshot.is_none()
            && content.folder().is_some()
            && matches!(self, Self::Adopted(_) | Self::Layered(_) | Self::ReadOnly(_))
    }
}

impl Prefilled {
    /// A folder that goes over a snapshot is sent after that.
    fn of(content: &Content) -> Option<Self> {
        let folder = content.folder().filter(|_| content.snapshot.is_none());
        let dependencies = content.dependencies.clone();
        let mirror =
            folder.map(|folder| &folder.mirror).or(dependencies.as_ref().map(|found| &found.mirror))?.clone();
        Some(Self { mirror, files: folder.map(|folder| folder.tree.clone()), dependencies })
    }

    fn tree(&self) -> Tree {
        let files = self.files.clone().unwrap_or_default();
        self.dependencies.as_ref().map_or(files.clone(), |dependencies| dependencies.usable.added_to(&files))
    }

    fn lay(&self, audience: Audience) -> Result<Laid> {
        self.mirror.lay(&self.tree(), audience)
    }

    fn layers(&self) -> Result<Layers> {
        let holding = match (&self.files, &self.dependencies) {
            (Some(_), Some(_)) => Layered::FilesAndDependencies,
            (Some(_), None) => Layered::Files,
            (None, _) => Layered::Dependencies,
        };
        self.mirror.layers(&self.tree(), holding)
    }

    /// A plain copy counts against the disk limit. Returns a warning if that leaves dependencies out.
    fn fit_in(&mut self, disk_bytes: u64) -> Option<String> {
        let free = disk_bytes.saturating_sub(self.files.as_ref().map_or(0, Tree::weight));
        let left_out = self.dependencies.as_mut()?.usable.fit_in(free / 4 * 3);
        remark(&left_out, "left out, because they would take over three quarters of disk_mb", "Raise that")
    }
}
