//! The unapplied work of a sandbox that ends, kept as a snapshot.
//!
//! That holds the changed files, and its base the same files as they were. So it is quick to take, and it comes
//! back as changes to the host folder as that is by then.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use super::fetch::{Order, What, amend};
use super::look::{Passed, look};
use super::{Work, sync};
use crate::api::audit::Event;
use crate::api::{Error, Result, SnapshotId, SnapshotInfo, SnapshotTaken, WORKDIR, WorkspaceMode};
use crate::service::lasting::Lasting;
use crate::service::sandbox::Sandbox;
use crate::service::{Service, capture, guest, snapshots};
use crate::store::{Purpose, SnapshotRecord, Store};
use crate::util::blocking;
use crate::workspace::{self, Change, Differences, Edit, Tree, UserEdits, remark};

const PATIENCE: Duration = Duration::from_secs(120);
/// Succeeds if a branch or the stash has new commits that are neither checked out nor pushed. A copy begins with no
/// reflog but the stash's, so one that is newer than its config was written in the sandbox.
const WORK_ASIDE: &str = r#"test -e .git/logs/HEAD && git for-each-ref --format='%(refname)' refs/heads refs/stash | while read -r ref; do
    test -e ".git/logs/$ref" && { test "$ref" != refs/stash || test .git/logs/refs/stash -nt .git/config; } && git rev-list -1 "$ref" --not HEAD --remotes
done | grep -q ."#;

#[derive(Clone, Default)]
pub struct Legacy {
    pub snapshot: Option<SnapshotId>,
    pub notes: Vec<String>,
    /// Some of its work is in no snapshot.
    pub is_lost: bool,
}

/// The last look at a sandbox that is about to be killed.
pub async fn wind_up(sandbox: &Sandbox) -> Legacy {
    if let Some(lasting) = &sandbox.origin.lasting
        && sandbox.work.is_none()
        && sandbox.info.workspace.is_some()
    {
        return keep_whole(&lasting.store, sandbox, "its folder is out of reach").await;
    }
    let Some(work) = sandbox.work.as_ref().filter(|work| work.is_used.load(Ordering::Relaxed)) else {
        return Legacy::default();
    };
    if work.mode == WorkspaceMode::Mount {
        let _ = sync::sync(sandbox, work, &mut *work.state.lock().await).await;
    }
    if work.mode != WorkspaceMode::Copy {
        return Legacy { notes: work.take_notes(), ..Legacy::default() };
    }
    let (mut snapshot, mut notes) = (None, Vec::new());
    let lacking = match guest::within(PATIENCE, keep(sandbox, work)).await {
        Ok((kept, Passed { caches, unreadable, .. })) => {
            if let Some((SnapshotInfo { snapshot_id, kept_until, .. }, files)) = kept {
                sandbox.journal.note(Event::Kept { snapshot: snapshot_id.clone(), files });
                let until = kept_until.unwrap_or_default();
                notes.push(format!("its unapplied changes are kept as {snapshot_id} until {until}, which `changes`, `apply` and `from_snapshot` take"));
                snapshot = Some(snapshot_id);
            }
            notes.extend(caches);
            let aside = sandbox.guest.run_aside(WORK_ASIDE, WORKDIR, Vec::new()).await.ok().flatten();
            unreadable
                .map(|_| "some of its files could not be read".into())
                .or(aside.map(|_| "it had commits or a stash that its files did not show".into()))
        }
        Err(error) => Some(format!("its changes could not be listed ({})", error.message)),
    };
    let whole = match lacking {
        Some(cause) => keep_whole(&work.store, sandbox, &cause).await,
        None => Legacy::default(),
    };
    Legacy { snapshot: snapshot.or(whole.snapshot), notes: [notes, whole.notes].concat(), ..whole }
}

async fn keep_whole(store: &Arc<Store>, sandbox: &Sandbox, cause: &str) -> Legacy {
    let (snapshot, outcome) = match guest::within(PATIENCE, snapshots::save(store, sandbox, None)).await {
        Ok(SnapshotTaken { snapshot_id: id, .. }) => {
            (Some(id.clone()), format!("so the whole sandbox is kept as {id}, until that is destroyed"))
        }
        Err(error) if sandbox.origin.lasting.as_ref().is_some_and(Lasting::reprieve) => {
            (None, format!("and no snapshot could be taken: {}", error.message))
        }
        Err(error) => {
            sandbox.journal.note(Event::Lost { cause: error.message.clone() });
            (None, format!("and that work is lost: {}", error.message))
        }
    };
    Legacy { is_lost: snapshot.is_none(), snapshot, notes: vec![format!("{cause}, {outcome}")] }
}

/// With the number of files in the snapshot, if one was needed.
async fn keep(sandbox: &Sandbox, work: &Work) -> Result<(Option<(SnapshotInfo, usize)>, Passed)> {
    let mut state = work.state.lock().await;
    if !state.disputes.is_empty() {
        let _ = sync::sync(sandbox, work, &mut state).await;
    }
    let ((Differences { edits, .. }, passed), delivered) =
        (look(sandbox, work, &mut state).await?, state.delivered.clone());
    let until = SystemTime::now() + Duration::from_secs(state.policy.keep_days * 24 * 3600);
    let (mut record, store) = (snapshots::record_with_origin(sandbox, None)?, work.store.clone());
    record.info.kept_until = Some(humantime::format_rfc3339_seconds(until).to_string());
    let user_edits = state.user_edits.about(&edits.iter().map(|edit| edit.path.as_path()).collect());
    blocking(move || {
        if edits.is_empty()
            || delivered.is_some() && delivered == Some(workspace::digest(&Change::all(edits.clone())?)?)
        {
            return Ok((None, passed));
        }
        let (mut old, mut new) = (Tree::default(), Tree::default());
        for edit in &edits {
            old.set_leaf(&edit.path, edit.old.clone());
            new.set_leaf(&edit.path, edit.new.clone());
        }
        capture::save_base(&store, &record, &old, &user_edits)?;
        store.save(&Purpose::Listed, &record, |send| new.send(send))?;
        Ok((Some((record.info, edits.len())), passed))
    })
    .await
}

pub async fn kept_edits(service: &Service, record: &SnapshotRecord) -> Result<(Differences, UserEdits)> {
    let id = &record.info.snapshot_id;
    let mut old =
        service.base_of(id).await?.ok_or_else(|| Error::not_found("the snapshot was destroyed meanwhile"))?;
    let user_edits = UserEdits::take_from(&mut old);
    Ok((old.differences(&service.tree_of(id.clone()).await?), user_edits))
}

/// Makes a kept snapshot's edits in a new sandbox. The host's own since then come in as any others do.
pub async fn restore(
    sandbox: &Sandbox,
    (Differences { edits, gone, .. }, user_edits): (Differences, UserEdits),
) -> Result<Option<String>> {
    let folders = gone.into_iter().map(|(path, _)| Order::new(path, What::NoFolder));
    let orders = edits.iter().map(|edit| Order::new(&edit.path, What::Leaf(edit.new.clone()))).chain(folders);
    let refused = amend(sandbox, orders.collect()).await?;
    if let Some(work) = &sandbox.work {
        let mut state = work.state.lock().await;
        state.user_edits.extend(user_edits);
        for Edit { path, old, .. } in edits.into_iter().filter(|edit| !refused.contains(&edit.path)) {
            state.seen.set_leaf(&path, old.clone());
            state.base.set_leaf(&path, old);
        }
    }
    let refused = Vec::from_iter(BTreeSet::from_iter(refused));
    Ok(remark(
        &refused,
        "not restored, since the user's folder now has something else in their way",
        "The snapshot still holds them",
    ))
}
