//! Saves the unapplied changes of a sandbox that ends, and restores them in a new sandbox.
//!
//! The snapshot holds the changed files, and its base holds the same files as they were. So it is quick to take, and it comes
//! back as changes to the host folder as that is by then.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::Duration;

use super::copy::WorkingCopy;
use super::detect::{self, LeftOut};
use super::guest_files::{FileUpdate, GuestFiles, Update};
use super::sync;
use crate::api::audit::Event;
use crate::api::{Error, Result, SnapshotId, WORKDIR, WorkspaceMode};
use crate::guest_client;
use crate::snapshots::{Snapshots, capture, retention};
use crate::store::{SnapshotRecord, SnapshotStore};
use crate::util::blocking;
use crate::workspace::{self, Change, Differences, Edit, Tree, UserEdits, note_about_paths};

pub const RESCUE_TIMEOUT: Duration = Duration::from_secs(120);
/// Succeeds if a branch or the stash has new commits that are neither checked out nor pushed. A copy begins with no
/// reflog but the stash's, so one that is newer than its config was written in the sandbox.
const HAS_UNSHOWN_COMMITS: &str = r#"test -e .git/logs/HEAD && git for-each-ref --format='%(refname)' refs/heads refs/stash | while read -r ref; do
    test -e ".git/logs/$ref" && { test "$ref" != refs/stash || test .git/logs/refs/stash -nt .git/config; } && git rev-list -1 "$ref" --not HEAD --remotes
done | grep -q ."#;

/// What a rescue has to tell.
#[derive(Default)]
pub struct Rescue {
    pub notes: Vec<String>,
    /// Why the changed files may not be all of the work, so that the whole sandbox must be saved.
    pub shortfall: Option<String>,
}

/// The edits of a rescued snapshot, with what was known of the user's own edits to those files.
pub struct RescuedEdits {
    pub differences: Differences,
    pub user_edits: UserEdits,
}

/// Saves the changes of a sandbox that is about to be killed, under this record. `saved` gets the id if there were any.
pub async fn save(
    copy: &WorkingCopy,
    store: &SnapshotStore,
    record: SnapshotRecord,
    saved: &OnceLock<SnapshotId>,
) -> Rescue {
    if !copy.is_used() {
        return Rescue::default();
    }
    if copy.mode == WorkspaceMode::Mount
        && let Err(error) = sync::sync(copy, &mut *copy.state.lock().await).await
    {
        tracing::warn!(%error, "a mounted folder was not checked for flagged files at the end");
    }
    if copy.mode != WorkspaceMode::Copy {
        return Rescue { notes: copy.take_notes(), ..Rescue::default() };
    }
    let (mut rescue, left_out) =
        match guest_client::with_timeout(RESCUE_TIMEOUT, save_changes(copy, store, record, saved)).await {
            Ok(outcome) => outcome,
            Err(error) => {
                let shortfall = Some(format!("its changes could not be listed ({})", error.message));
                return Rescue { shortfall, ..Rescue::default() };
            }
        };
    rescue.notes.extend(left_out.caches);
    let commits =
        copy.files.guest.run_internal(HAS_UNSHOWN_COMMITS, WORKDIR, Vec::new()).await.ok().flatten();
    rescue.shortfall = (left_out.unreadable.map(|_| "some of its files could not be read".into()))
        .or(commits.map(|_| "it had commits or a stash that its files did not show".into()));
    rescue
}

async fn save_changes(
    copy: &WorkingCopy,
    store: &SnapshotStore,
    mut record: SnapshotRecord,
    saved: &OnceLock<SnapshotId>,
) -> Result<(Rescue, LeftOut)> {
    let mut state = copy.state.lock().await;
    if !state.conflicts.is_empty() {
        // The agent may have resolved a conflict. If this fails, the file is saved as still in conflict.
        sync::sync(copy, &mut state).await.ok();
    }
    let (Differences { edits, .. }, left_out) = detect::changes(copy, &mut state).await?;
    let expiry = retention::expiry_of_rescued_changes(&state.policy);
    record.expires_at = Some(expiry.clone());
    let id = record.id().clone();
    let files = edits.len();
    let on_branch = state.on_branch.clone();
    let user_edits = state.user_edits.subset(&edits.iter().map(|edit| edit.path.as_path()).collect());
    let store = store.clone();
    let is_saved = blocking(move || {
        if edits.is_empty()
            || on_branch.is_some() && on_branch == Some(workspace::digest(&Change::all(edits.clone())?)?)
        {
            return Ok(false);
        }
        let mut old = Tree::default();
        let mut new = Tree::default();
        for edit in &edits {
            old.set_leaf(&edit.path, edit.old.clone());
            new.set_leaf(&edit.path, edit.new.clone());
        }
        capture::save_base(&store, &record, &old, &user_edits)?;
        store.save(&record, |send| new.send(send)).map(|()| true)
    });
    if !is_saved.await? {
        return Ok((Rescue::default(), left_out));
    }
    saved.get_or_init(|| id.clone());
    copy.files.observer.note(Event::Kept { snapshot: id.clone(), files });
    let note = format!(
        "its unapplied changes are kept as {id} until {expiry}, which `changes`, `apply` and `from_snapshot` take"
    );
    Ok((Rescue { notes: vec![note], shortfall: None }, left_out))
}

pub async fn load(snapshots: &Snapshots, id: &SnapshotId) -> Result<RescuedEdits> {
    let mut old = snapshots
        .load_base(id)
        .await?
        .ok_or_else(|| Error::not_found("the snapshot was destroyed meanwhile"))?;
    let user_edits = UserEdits::take_from(&mut old);
    Ok(RescuedEdits { differences: old.differences(&snapshots.load_tree(id.clone()).await?), user_edits })
}

/// Makes rescued edits in a new sandbox, and returns any warning. The user's own edits since then come in as any others do.
pub async fn restore(
    files: &GuestFiles,
    copy: Option<&WorkingCopy>,
    rescued: RescuedEdits,
) -> Result<Option<String>> {
    let RescuedEdits { differences: Differences { edits, gone, .. }, user_edits } = rescued;
    let folders = gone.into_iter().map(|(path, _)| FileUpdate::new(path, Update::NoFolder));
    let updates =
        edits.iter().map(|edit| FileUpdate::new(&edit.path, Update::Leaf(edit.new.clone()))).chain(folders);
    let refused = files.update(updates.collect()).await?;
    if let Some(copy) = copy {
        let mut state = copy.state.lock().await;
        state.user_edits.extend(user_edits);
        for Edit { path, old, .. } in edits.into_iter().filter(|edit| !refused.contains(&edit.path)) {
            state.set_common_version(&path, old);
        }
    }
    let refused = Vec::from_iter(BTreeSet::from_iter(refused));
    Ok(note_about_paths(
        &refused,
        "not restored, since the user's folder now has something else in their way",
        "The snapshot still holds them",
    ))
}
