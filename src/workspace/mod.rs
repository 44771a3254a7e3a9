//! A host folder as a tree for a sandbox, and the checked way back for what the sandbox changes.
//!
//! The host folder is opened by directory handle, and no link in it is followed. Only `land`, `branch` and
//! `transfer` write there. The host's git never reads a guest's files as settings, and runs no hook or filter.

mod attributes;
mod blob;
pub mod branch;
mod change;
pub mod committed;
mod dependencies;
pub mod diff;
mod file_attributes;
mod filter;
mod flags;
mod git;
mod git_config;
mod history;
mod host;
mod ignore_file;
mod intake;
pub mod land;
mod lay;
mod layers;
mod lost_lines;
mod manifests;
mod mentions;
mod merge;
mod mirror;
mod names;
mod objects;
mod scan;
mod scratch_repository;
mod scripts;
mod subfolder;
pub mod text;
pub mod transfer;
mod tree;
mod user_edits;
mod view;
mod watch;
pub mod worktree;

use std::path::{Path, PathBuf};

pub use self::blob::{Blob, Packer};
pub use self::change::{Change, digest};
pub use self::dependencies::{Dependencies, UvInstall};
pub use self::flags::{Inspector, Reviewed};
pub use self::history::Withheld;
pub use self::intake::MAX_DEPTH;
pub use self::lay::{Audience, Laid};
pub use self::layers::Layers;
pub use self::merge::{merge, merge_text};
pub use self::mirror::{Layered, Mirror, Mirrors};
pub use self::names::is_plain_name;
pub use self::tree::{Differences, Edit, Leaf, Node, Tree, is_same};
pub use self::user_edits::UserEdits;
pub use self::view::{Copy, Sieve, View};
use crate::api::Caller;
pub use crate::api::remark;
use crate::policy::WorkspacePolicy;

#[derive(Clone)]
pub struct Source {
    /// With its links resolved.
    pub folder: PathBuf,
    /// The folders that the user allows. If none holds `folder`, they have approved that itself.
    pub roots: Vec<PathBuf>,
    pub policy: WorkspacePolicy,
    /// Fumehood's own state, config, templates and images, and the credentials' files. None is ever part of a workspace.
    pub own_paths: Vec<PathBuf>,
    pub caller: Caller,
}

impl Source {
    /// The nearest root: what lies between it and `folder` was the caller's choice, not the user's.
    fn root(&self) -> &Path {
        self.folder
            .ancestors()
            .find(|above| self.roots.iter().any(|root| root == above))
            .unwrap_or(&self.folder)
    }

    pub fn is_rooted(&self) -> bool {
        self.roots.iter().any(|root| self.folder.starts_with(root))
    }

    /// Whether both give the same copy.
    fn is_like(&self, other: &Self) -> bool {
        let homes = |source: &Self| (source.caller.home.clone(), source.caller.settings_folder());
        (&self.folder, &self.roots, &self.policy, &self.own_paths, homes(self))
            == (&other.folder, &other.roots, &other.policy, &other.own_paths, homes(other))
    }
}
