//! Moves a sandbox's base when an apply or an undo has changed the user's folder.

use std::collections::HashSet;

use tokio::sync::MutexGuard;

use super::changes::Selection;
use super::copy::WorkingCopy;
use super::state::SyncState;
use super::{conflicts, sync};
use crate::api::Applied;
use crate::workspace::{Edit, is_same};

/// Notes what an apply did. What was applied is no longer a change, and the user's version of each conflict is to come in again.
pub async fn after_apply(copy: &WorkingCopy, selection: &Selection, applied: &Applied) {
    let conflicts: HashSet<_> = applied.conflicts.iter().map(|conflict| conflict.path.as_str()).collect();
    let is_in_folder = conflicts.is_empty() && applied.commit.is_none();
    let mut state = copy.state.lock().await;
    for edit in selection.files.iter().flat_map(|one| one.change.edits()) {
        if !is_same(state.base.leaf(&edit.path), edit.old.as_ref()) {
            continue;
        }
        if is_in_folder {
            state.note_applied(&edit);
        } else if conflicts.contains(&*edit.path.to_string_lossy()) {
            state.set_common_version(&edit.path, edit.old);
        }
    }
    if applied.commit.is_some() {
        state.on_branch = Some(selection.digest.clone());
    }
}

/// Returns the notes for an apply that met conflicts, once the user's versions have come in.
pub async fn conflict_notes(copy: &WorkingCopy) -> Vec<String> {
    copy.add_note(conflicts::note_on_open(&*copy.state.lock().await));
    copy.take_notes()
}

/// Holds a workspace still during an undo. Until its base has gone back, it must not take the undo for an edit of the user's.
pub struct UndoGuard<'a>(MutexGuard<'a, SyncState>);

impl<'a> UndoGuard<'a> {
    /// Brings the user's later edits in first, or the sandbox's work would seem to take them out.
    pub async fn begin(copy: &'a WorkingCopy) -> Self {
        let mut state = copy.state.lock().await;
        // The undo goes ahead either way, and the next call tells of a failure that lasts.
        sync::sync(copy, &mut state).await.ok();
        Self(state)
    }

    pub fn finish(self, edits: &[Edit]) {
        let Self(mut state) = self;
        state.on_branch = None;
        for edit in edits {
            if is_same(state.base.leaf(&edit.path), edit.old.as_ref()) {
                state.note_undone(edit);
            }
        }
    }
}
