//! An apply to a branch, as it is put to the gate and reported to the caller.

use std::sync::Arc;

use super::changes::Selection;
use crate::api::{Branch, BranchMove, Conflict, Error, Result, note_about_paths};
use crate::workspace::Reviewed;
use crate::workspace::commits::{Draft, UserGit, Work, Written};

/// The most commits that a request for approval lists.
const LISTED_COMMITS: usize = 20;

pub struct BranchPlan {
    pub selection: Arc<Selection>,
    pub git: UserGit,
    pub draft: Draft,
    is_partial: bool,
}

impl BranchPlan {
    /// Plans the apply, or returns its conflicts. `is_partial` says that only some paths are chosen. It blocks.
    pub fn new(
        selection: Arc<Selection>,
        name: &Branch,
        is_partial: bool,
    ) -> Result<std::result::Result<Self, Vec<Conflict>>> {
        let Selection { view, files, history, .. } = &*selection;
        let git = history.git.clone().ok_or_else(|| {
            Error::invalid(format!(
                "{} is in no git repository. Apply without `branch`",
                view.source.folder.display()
            ))
        })?;
        if let Some(failure) = history.failure.clone().filter(|_| !is_partial) {
            return Err(failure);
        }
        let is_chosen = |conflict: &&Conflict| files.iter().any(|one| one.file.path == conflict.path);
        let conflicts = Vec::from_iter(history.conflicts.iter().filter(is_chosen).cloned());
        if !conflicts.is_empty() {
            return Ok(Err(conflicts));
        }
        let mut edits = Vec::from_iter(files.iter().flat_map(|one| one.change.edits()));
        edits.extend(history.uncommitted.iter().filter(|_| !is_partial).cloned());
        let commits = history.commits.clone().filter(|_| !is_partial);
        let draft =
            Draft::new(&git, name, Work { commits, followed: history.followed.as_ref(), edits, is_partial })?;
        Ok(draft.map(|draft| Self { selection, git, draft, is_partial }))
    }

    /// Returns each change that is new to the branch: those of the files as they are now, and then those of each commit.
    pub fn files(&self) -> impl Iterator<Item = &Reviewed> {
        let is_new = |one: &&Reviewed| !one.change.paths().all(|path| self.draft.known_paths.contains(path));
        let committed = self.selection.commits.iter().rev().flat_map(|commit| &commit.files);
        self.selection.files.iter().filter(is_new).chain(committed)
    }

    pub fn describe(&self) -> BranchMove {
        let commits = &self.selection.commits;
        BranchMove {
            from: self.draft.former.map(|id| id.to_string()),
            total_commits: commits.len(),
            commits: commits.iter().rev().take(LISTED_COMMITS).map(|commit| commit.summary.clone()).collect(),
            loss: self.draft.loss.clone(),
        }
    }

    pub fn notes(&self, written: &Written) -> Vec<String> {
        let history = &self.selection.history;
        let missing = history
            .commits
            .as_ref()
            .filter(|_| !self.is_partial)
            .map_or(0, |commits| commits.missing_lfs_files().len());
        let other_ids = "the commits have other ids on the branch, since the user's git signed, filtered or moved them. Go on from your own";
        let notes = [
            history.note_on_commits().filter(|_| self.is_partial),
            written.has_other_ids.then(|| other_ids.into()),
            note_about_paths(&written.with_users_work, "these are committed whole", "They hold work that the user had not committed"),
            note_about_paths(
                &self.draft.in_submodules,
                "the branch has only the commit ids of the submodules that hold these files",
                "Push those commits, or apply the files without `branch`",
            ),
            (missing > 0).then(|| format!("the sandbox lacks {missing} of the Git LFS files that its commits point to. `git lfs fetch` gets those that are published")),
        ];
        notes.into_iter().flatten().collect()
    }
}
