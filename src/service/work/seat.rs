//! Making ready, on the host, what is to be a new sandbox's /workspace.

use std::path::PathBuf;

use super::Tie;
use crate::api::{Error, Result, WorkspaceMode};
use crate::runtime::{Runtime, Seat};
use crate::service::content::Content;
use crate::threads::blocking;
use crate::workspace::{Audience, Inspector, Laid};

/// Each is a mount of its own.
const MAX_SEALED: usize = 2000;

pub enum Seating {
    Empty,
    Adopted(Laid),
    ReadOnly(Laid),
    Shared { folder: PathBuf, sealed: Vec<PathBuf>, hidden: Vec<PathBuf> },
}

impl Seating {
    pub async fn prepare(runtime: &dyn Runtime, content: &Content, tie: Option<&Tie>) -> Result<Self> {
        let mode = tie.map(|tie| tie.mode).unwrap_or_default();
        if let Some(Tie { view, .. }) = tie.filter(|_| mode == WorkspaceMode::Mount) {
            let view = view.clone();
            return blocking(move || {
                let (folder, sealed) = (view.source.folder.clone(), Vec::from_iter(Inspector::new(&view).guarded()));
                if sealed.len() > MAX_SEALED {
                    return Err(Error::limit(format!(
                        "over {MAX_SEALED} paths in this folder would have to be read-only. Mount a subfolder, or use the workspace_mode `copy`"
                    )));
                }
                let hidden = view.source.own_paths.iter().filter_map(|own| Some(own.strip_prefix(&folder).ok()?.into())).collect();
                Ok(Self::Shared { folder, sealed, hidden })
            })
            .await;
        }
        let Some(folder) = content.folder().filter(|_| content.snapshot.is_none()).cloned() else {
            return Ok(Self::Empty);
        };
        let lay = |audience| blocking(move || folder.mirror.lay(&folder.tree, audience));
        match (mode, runtime.adopts_from()) {
            (WorkspaceMode::ReadOnly, _) => lay(Audience::Readers).await.map(Self::ReadOnly),
            (_, Some((user, group))) => lay(Audience::Owner(user, group)).await.map(Self::Adopted),
            (_, None) => Ok(Self::Empty),
        }
    }

    pub fn seat(&self) -> Seat<'_> {
        match self {
            Self::Empty => Seat::Empty,
            Self::Adopted(laid) => Seat::Adopted(&laid.path, laid.tree.weight()),
            Self::ReadOnly(laid) => Seat::ReadOnly(&laid.path),
            Self::Shared { folder, sealed, hidden } => Seat::Shared { folder, sealed, hidden },
        }
    }

    /// The files that the sandbox has without their being sent.
    pub fn laid(&self) -> Option<&Laid> {
        if let Self::Adopted(laid) | Self::ReadOnly(laid) = self { Some(laid) } else { None }
    }
}
