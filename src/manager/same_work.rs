//! Tells when two snapshots have the same work, so that it is listed once.

use super::managed::ManagedSandbox;
use crate::api::{Result, SnapshotId};
use crate::snapshots::Snapshots;
use crate::store::StoredKind;
use crate::working_copy::rescue;

/// Returns the snapshot that stands for the changes which a recovery has just saved. An autosave, or a stop that the machine did not
/// outlast, may have kept the same before. A caller may know that snapshot's id, so the new one goes.
pub async fn without_duplicate(sandbox: &ManagedSandbox, saved: SnapshotId) -> SnapshotId {
    let (snapshots, id) = (&sandbox.snapshots, sandbox.id().clone());
    let superseded =
        sandbox.leftover.as_ref().map(|leftover| leftover.record().superseded).unwrap_or_default();
    let mut kept = snapshots.with_store(move |store| store.kept_of(&id)).await.unwrap_or_default();
    kept.retain(|one| one.kind == StoredKind::RescuedChanges && !superseded.contains(one.id()));
    let Some(new) = kept.iter().position(|one| *one.id() == saved).map(|at| kept.remove(at)) else {
        return saved;
    };
    for earlier in kept {
        if has_same_work(snapshots, earlier.id(), &saved).await.unwrap_or(false) {
            // If it stays, it is listed, and can be destroyed.
            snapshots.remove_unasked(new, "another snapshot has the same work").await.ok();
            return earlier.id().clone();
        }
    }
    saved
}

/// Returns whether two snapshots of one sandbox's changes have the same files, commits and refs.
pub async fn has_same_work(snapshots: &Snapshots, one: &SnapshotId, other: &SnapshotId) -> Result<bool> {
    Ok(rescue::load(snapshots, one).await?.is_same_work(&rescue::load(snapshots, other).await?))
}
