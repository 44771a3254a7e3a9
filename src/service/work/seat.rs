//! Making ready, on the host, what is to be a new sandbox's /workspace.

use super::{Seals, Tie};
use crate::api::{Result, WorkspaceMode};
use crate::runtime::{Runtime, Seat};
use crate::service::content::Content;
use crate::threads::blocking;
use crate::workspace::{Audience, Laid};

pub enum Seating {
    Empty,
    Sealed,
    Adopted(Laid),
    ReadOnly(Laid),
    Shared(Seals),
}

impl Seating {
    pub async fn prepare(runtime: &dyn Runtime, content: &Content, tie: Option<&Tie>) -> Result<Self> {
        let mode = tie.map(|tie| tie.mode).unwrap_or_default();
        if let Some(Tie { view, .. }) = tie.filter(|_| mode == WorkspaceMode::Mount) {
            let view = view.clone();
            return blocking(move || Seals::of(&view).map(Self::Shared)).await;
        }
        let Some(folder) = content.folder().filter(|_| content.snapshot.is_none()).cloned() else {
            return Ok(Self::Empty);
        };
        let lay = |audience| blocking(move || folder.mirror.lay(&folder.tree, audience));
        match (mode, runtime.adopts_from()) {
            (WorkspaceMode::ReadOnly, _) if !runtime.shares_folders() => Ok(Self::Sealed),
            (WorkspaceMode::ReadOnly, _) => lay(Audience::Readers).await.map(Self::ReadOnly),
            (_, Some((user, group))) => lay(Audience::Owner(user, group)).await.map(Self::Adopted),
            (_, None) => Ok(Self::Empty),
        }
    }

    pub fn seat(&self) -> Seat<'_> {
        match self {
            Self::Empty => Seat::Empty,
            Self::Sealed => Seat::Sealed,
            Self::Adopted(laid) => Seat::Adopted(&laid.path, laid.tree.weight()),
            Self::ReadOnly(laid) => Seat::ReadOnly(&laid.path),
            Self::Shared(Seals { folder, sealed, hidden, .. }) => Seat::Shared { folder, sealed, hidden },
        }
    }

    /// The files that the sandbox has without their being sent.
    pub fn laid(&self) -> Option<&Laid> {
        if let Self::Adopted(laid) | Self::ReadOnly(laid) = self { Some(laid) } else { None }
    }
}
