//! The host folder that a workspace is copied from, and the settings that decide what is copied.

use std::path::{Path, PathBuf};

use crate::api::Caller;
use crate::policy::WorkspacePolicy;

#[derive(Clone)]
pub struct Source {
    /// The folder to copy, with its links resolved.
    pub folder: PathBuf,
    /// The folders that the user allows. If none of them holds `folder`, the user has approved `folder` itself.
    pub roots: Vec<PathBuf>,
    pub policy: WorkspacePolicy,
    /// Fumehood's own state, config, templates and images, and the credentials' files. None is ever part of a workspace.
    pub own_paths: Vec<PathBuf>,
    pub caller: Caller,
}

impl Source {
    /// Returns the nearest root: what lies between it and `folder` was the caller's choice, not the user's.
    pub(super) fn root(&self) -> &Path {
        self.folder
            .ancestors()
            .find(|above| self.roots.iter().any(|root| root == above))
            .unwrap_or(&self.folder)
    }

    pub fn is_in_allowed_root(&self) -> bool {
        self.roots.iter().any(|root| self.folder.starts_with(root))
    }

    /// Returns whether both sources give the same copy.
    pub(super) fn gives_same_copy(&self, other: &Self) -> bool {
        let homes = |source: &Self| (source.caller.home.clone(), source.caller.settings_folder());
        (&self.folder, &self.roots, &self.policy, &self.own_paths, homes(self))
            == (&other.folder, &other.roots, &other.policy, &other.own_paths, homes(other))
    }
}
