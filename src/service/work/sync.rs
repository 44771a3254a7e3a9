//! Bringing the host's edits into a sandbox. Where both sides changed a file, neither version is lost.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::dispute::copy_of;
use super::fetch::{Fetcher, Got, Order, What, amend};
use super::{Dispute, State, Work, mounted};
use crate::api::audit::Event;
use crate::api::{Result, WorkspaceMode};
use crate::service::sandbox::Sandbox;
use crate::service::{Context, Service, lasting};
use crate::util::{blocking, lock};
use crate::wire::Expect;
use crate::workspace::{Differences, Leaf, Source, Tree, View, is_same, merge, remark};

const NAMED_IN_AUDIT: usize = 20;

impl Service {
    /// A failure does not stop the call that follows. It is told in a note, and tried again.
    pub(super) async fn sync(&self, context: &Context, sandbox: &Sandbox) {
        let Some(work) = &sandbox.work else { return };
        let mut state = work.state.lock().await;
        let synced = async {
            self.rebind(&context.within(&sandbox.info.project)?, &mut state)?;
            sync(sandbox, work, &mut state).await
        };
        let cause = synced.await.err().map(|error| error.message);
        work.note(cause.map(|cause| format!("the user's latest edits were not brought in: {cause}")));
        drop(state);
        lasting::note_exchange(sandbox).await;
    }

    /// So that a new `exclude` binds the very next edit.
    pub(super) fn rebind(&self, context: &Context, state: &mut State) -> Result<()> {
        if !Arc::ptr_eq(&state.policy, &context.policy) {
            let (policy, own_paths) = (context.policy.workspace.clone(), self.own_paths(context)?);
            state.mirror =
                self.mirrors.of(Source { policy, own_paths, ..Source::clone(&state.mirror.source) });
            state.policy = context.policy.clone();
        }
        Ok(())
    }
}

pub(super) async fn sync(sandbox: &Sandbox, work: &Work, state: &mut State) -> Result<()> {
    state.seals.enforce(sandbox);
    let view = current(sandbox, work, state).await?;
    if view.tree().is(&state.seen) && state.disputes.is_empty() {
        return Ok(());
    }
    to_view(sandbox, work, state, view).await.map(drop)
}

/// Brings the sandbox up to this view of the host folder. Returns whether any file or folder differed.
pub(super) async fn to_view(sandbox: &Sandbox, work: &Work, state: &mut State, view: View) -> Result<bool> {
    let differences = state.seen.differences(view.tree());
    let has_edits =
        !(differences.edits.is_empty() && differences.made.is_empty() && differences.gone.is_empty());
    match work.mode {
        WorkspaceMode::ReadOnly if state.laid.is_some() => show(state, differences).await?,
        WorkspaceMode::Copy | WorkspaceMode::ReadOnly => {
            bring_in(sandbox, work, state, &view, differences).await?
        }
        WorkspaceMode::Mount => mounted::report(sandbox, work, state, &view, differences).await?,
    }
    (state.seen, state.view) = (view.tree().clone(), view);
    Ok(has_edits)
}

pub(super) async fn current(sandbox: &Sandbox, work: &Work, state: &State) -> Result<View> {
    let (mirror, most) = (state.mirror.clone(), sandbox.limits.disk_mb.get() << 20);
    match mirror.unchanged() {
        Some(view) => Ok(view),
        // There a new repository may be the sandbox's, whose settings the host's git must not read.
        None if work.mode == WorkspaceMode::Mount => blocking(move || mirror.view(most)).await,
        None => blocking(move || mirror.fresh_view(most)).await,
    }
}

/// What becomes of one path that the host has changed.
struct Ruling {
    path: PathBuf,
    theirs: Option<Leaf>,
    verdict: Verdict,
}

enum Verdict {
    /// The sandbox's file stays, and is from now on compared with the host's.
    Agreed,
    Taken(Expect),
    Merged(Expect, Option<Leaf>),
    Disputed,
}

async fn bring_in(
    sandbox: &Sandbox,
    work: &Work,
    state: &mut State,
    view: &View,
    differences: Differences,
) -> Result<()> {
    let (Differences { edits, mut made, mut gone }, mut fetcher) = (differences, Fetcher::new(sandbox, work));
    let (former, _writing) = (state.settle(&mut fetcher).await?, sandbox.writing.lock().await);
    // What the host still has, but now keeps from sandboxes, was not deleted.
    gone.retain(|(path, _)| !view.leaves_out(path));
    made.retain(|(path, _)| state.base.leaf(path).is_none());
    let fresh =
        edits.into_iter().filter(|edit| !view.leaves_out(&edit.path)).map(|edit| (edit.path, edit.new));
    let open = state.disputes.iter().map(|(path, dispute)| (path.clone(), dispute.theirs.clone()));
    let rulings = rule(&mut fetcher, state.base.clone(), former, open.chain(fresh).collect()).await?;

    let put = |Ruling { path, theirs, verdict }: &Ruling| match (verdict, theirs) {
        (Verdict::Taken(expect), leaf) | (Verdict::Merged(expect, leaf), _) => {
            Some(Order { path: path.clone(), expect: *expect, what: What::Leaf(leaf.clone()) })
        }
        _ => None,
    };
    let folders = gone
        .iter()
        .map(|(path, _)| Order::new(path, What::NoFolder))
        .chain(made.iter().map(|(path, _)| Order::new(path, What::Folder)));
    let refused = amend(sandbox, rulings.iter().filter_map(put).chain(folders).collect()).await?;

    let (mut taken, mut merged, mut spent_copies) = (Vec::new(), Vec::new(), Vec::new());
    for Ruling { path, theirs, verdict } in rulings {
        if matches!(verdict, Verdict::Disputed) || refused.contains(&path) {
            state.disputes.entry(path).or_insert(Dispute { theirs: None, offered: None }).theirs = theirs;
            continue;
        }
        spent_copies
            .extend(state.disputes.remove(&path).map(|_| Order::new(copy_of(&path), What::Leaf(None))));
        // The time by which an untouched file is known stays.
        let unchanged = state
            .base
            .leaf(&path)
            .filter(|base| is_same(Some(base), theirs.as_ref()))
            .map(|base| base.modified);
        state.set_users_version(
            &path,
            theirs.map(|leaf| Leaf { modified: unchanged.unwrap_or(leaf.modified), ..leaf }),
        );
        merged.extend(matches!(verdict, Verdict::Merged(..)).then(|| path.clone()));
        taken.extend((!matches!(verdict, Verdict::Agreed)).then_some(path));
    }
    if !taken.is_empty() {
        let paths = taken.iter().take(NAMED_IN_AUDIT).map(|path| path.to_string_lossy().into()).collect();
        sandbox.journal.note(Event::Synced { files: taken.len(), paths });
    }
    work.note(remark(
        &merged,
        "the user changed these files too, and their edits were merged with yours",
        "Read them again before you write them",
    ));
    amend(sandbox, spent_copies).await?;
    state.offer(sandbox).await.map(|note| work.note(note))
}

type Versions = BTreeMap<PathBuf, Option<Leaf>>;

/// A file that is back at its `former` base has given its own edit up.
async fn rule(
    fetcher: &mut Fetcher<'_>,
    base: Tree,
    former: Versions,
    edits: Versions,
) -> Result<Vec<Ruling>> {
    let (base, former, (moot, real)) = blocking(move || {
        let is_moot = |(path, theirs): &(PathBuf, Option<Leaf>)| {
            !former.contains_key(path) && is_same(base.leaf(path), theirs.as_ref())
        };
        let parted: (Vec<_>, Vec<_>) = edits.into_iter().partition(is_moot);
        Ok((base, former, parted))
    })
    .await?;
    let ours = fetcher.fetch(&Vec::from_iter(real.iter().map(|(path, _)| path.clone()))).await?;
    let decide = move |((path, theirs), ours): ((PathBuf, Option<Leaf>), Got)| {
        let (ours, expect) = match ours {
            Got::Unreadable => return Ok(Ruling { path, theirs, verdict: Verdict::Disputed }),
            Got::Nothing => (None, Expect::Nothing),
            Got::Leaf { leaf, stamp, .. } => (Some(leaf), Expect::Leaf(stamp)),
        };
        let is_unedited = former
            .get(&path)
            .map(Option::as_ref)
            .into_iter()
            .chain([base.leaf(&path)])
            .any(|base| is_same(ours.as_ref(), base));
        let verdict = match is_unedited {
            true => Verdict::Taken(expect),
            false => match merge(base.leaf(&path), ours.as_ref(), theirs.as_ref())? {
                Some(merged) if is_same(merged.as_ref(), ours.as_ref()) => Verdict::Agreed,
                Some(merged) => Verdict::Merged(expect, merged),
                None => Verdict::Disputed,
            },
        };
        Ok(Ruling { path, theirs, verdict })
    };
    let agreed = moot.into_iter().map(|(path, theirs)| Ok(Ruling { path, theirs, verdict: Verdict::Agreed }));
    blocking(move || real.into_iter().zip(ours).map(decide).chain(agreed).collect()).await
}

/// The sandbox cannot have written its copy, so that is brought up to date from outside.
async fn show(state: &mut State, differences: Differences) -> Result<()> {
    let Some(laid) = state.laid.clone() else { return Ok(()) };
    blocking(move || {
        let mut laid = lock(&laid);
        let tree = laid.tree.with(differences);
        laid.update(&tree)
    })
    .await
}
