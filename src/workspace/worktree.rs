//! Which repository a working tree belongs to, as git's own files tell. It starts no process.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::git::{self, FOLDER};

/// Where a working tree's `.git` leads.
pub struct GitFolders {
    /// It holds what the working tree has for itself.
    pub own: PathBuf,
    /// It holds what all worktrees of the repository share.
    pub shared: PathBuf,
}

impl GitFolders {
    pub fn of(top: &Path) -> Option<Self> {
        let dot_git = top.join(FOLDER);
        let is_folder = fs::symlink_metadata(&dot_git).is_ok_and(|found| found.is_dir());
        let own = if is_folder { dot_git } else { follow(&dot_git, "gitdir: ")? };
        let shared = follow(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
        Some(Self { own, shared })
    }

    /// A real linked worktree has a folder inside its repository's, and is pointed back at from there.
    pub fn is_linked_worktree_at(&self, top: &Path) -> bool {
        self.own.parent() == Some(&self.shared.join("worktrees"))
            && follow(&self.own.join("gitdir"), "") == Some(top.join(FOLDER))
    }
}

/// A folder in one of a repository's working trees.
pub struct WorktreeFolder {
    repository: PathBuf,
    /// Its path from the top of the working tree.
    prefix: PathBuf,
    pub is_in_linked_worktree: bool,
}

impl WorktreeFolder {
    /// There is none outside a repository, or in a linked worktree that its repository does not point back at.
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

    /// Whether `other` is the same folder of the same repository, in any of its working trees.
    pub fn corresponds_to(&self, other: &Path) -> bool {
        Self::of(other)
            .is_some_and(|other| other.repository == self.repository && other.prefix == self.prefix)
    }
}

/// Whether `top` is where the nearest repository around `folder` begins.
pub fn is_top_above(top: &Path, folder: &Path) -> bool {
    folder.starts_with(top) && folder.ancestors().find(|above| git::has_repository(above)) == Some(top)
}

/// The path that a one-line file of git's holds, resolved.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let content = git::read_small(file).ok()?;
    let target = content.strip_prefix(prefix.as_bytes())?.trim_ascii_end();
    file.parent()?.join(OsStr::from_bytes(target)).canonicalize().ok()
}
