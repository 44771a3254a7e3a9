//! Finds which repository a working tree belongs to, from git's own files. This starts no process.

use std::path::{Path, PathBuf};

use super::git::{self, GitFolders};

/// A folder in one of a repository's working trees.
pub struct WorktreeFolder {
    repository: PathBuf,
    /// The folder's path from the top of the working tree.
    prefix: PathBuf,
    pub is_in_linked_worktree: bool,
}

impl WorktreeFolder {
    /// Returns `None` outside a repository, or in a linked worktree that its repository does not point back at.
    pub fn of(folder: &Path) -> Option<Self> {
        let top = folder.ancestors().find(|above| git::has_repository(above))?;
        let folders = GitFolders::of(top)?;
        let is_in_linked_worktree = folders.is_linked_worktree_at(top);
        let prefix = folder.strip_prefix(top).ok()?.into();
        (is_in_linked_worktree || folders.own == folders.shared).then_some(Self {
            repository: folders.shared,
            prefix,
            is_in_linked_worktree,
        })
    }

    /// Returns whether `other` is the same folder of the same repository, in any of its working trees.
    pub fn corresponds_to(&self, other: &Path) -> bool {
        Self::of(other)
            .is_some_and(|other| other.repository == self.repository && other.prefix == self.prefix)
    }
}

/// Returns whether `top` is where the nearest repository around `folder` begins.
pub fn is_top_above(top: &Path, folder: &Path) -> bool {
    folder.starts_with(top) && folder.ancestors().find(|above| git::has_repository(above)) == Some(top)
}
