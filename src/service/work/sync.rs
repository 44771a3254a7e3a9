//! Bringing the host's edits into a sandbox. Where both sides changed a file, neither version is lost.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::fetch::{Fetcher, Got, Order, What, amend};
use super::{Dispute, State, Work};
use crate::api::audit::Event;
use crate::api::{Result, WorkspaceMode};
use crate::service::sandbox::Sandbox;
use crate::service::{Context, Service};
use crate::threads::blocking;
use crate::wire::{DISPUTED_FOLDER, Expect};
use crate::workspace::{
    Blob, Change, Differences, Edit, Inspector, Leaf, Source, View, is_same, merge, remark,
};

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
    }

    /// So that a new `exclude` binds the very next edit.
    fn rebind(&self, context: &Context, state: &mut State) -> Result<()> {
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
    let view = current(sandbox, state).await?;
    if view.tree().is(&state.seen) && state.disputes.is_empty() {
        return Ok(());
    }
    let differences = state.seen.differences(view.tree());
    match work.mode {
        WorkspaceMode::Copy => bring_in(sandbox, work, state, &view, differences).await?,
        WorkspaceMode::ReadOnly => show(state, differences).await?,
        WorkspaceMode::Mount => report(sandbox, work, state, &view, differences).await?,
    }
    (state.seen, state.view) = (view.tree().clone(), view);
    Ok(())
}

pub(super) async fn current(sandbox: &Sandbox, state: &State) -> Result<View> {
    let (mirror, most) = (state.mirror.clone(), sandbox.limits.disk_mb.get() << 20);
    match mirror.unchanged() {
        Some(view) => Ok(view),
        None => blocking(move || mirror.view(most)).await,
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

fn copy_of(path: &Path) -> PathBuf {
    Path::new(DISPUTED_FOLDER).join(path)
}

async fn bring_in(
    sandbox: &Sandbox,
    work: &Work,
    state: &mut State,
    view: &View,
    differences: Differences,
) -> Result<()> {
    let Differences { edits, mut made, mut gone } = differences;
    // What the host still has, but now keeps from sandboxes, was not deleted.
    gone.retain(|(path, _)| !view.leaves_out(path));
    made.retain(|(path, _)| state.base.leaf(path).is_none());
    let fresh =
        edits.into_iter().filter(|edit| !view.leaves_out(&edit.path)).map(|edit| (edit.path, edit.new));
    let open = state.disputes.iter().map(|(path, dispute)| (path.clone(), dispute.theirs.clone()));
    let (all, base): (BTreeMap<_, _>, _) = (open.chain(fresh).collect(), state.base.clone());
    let (moot, real): (Vec<_>, Vec<_>) = blocking(move || {
        Ok(all.into_iter().partition(|(path, theirs)| is_same(base.leaf(path), theirs.as_ref())))
    })
    .await?;

    let _writing = sandbox.writing.lock().await;
    let mut rulings = rule(sandbox, work, state, real).await?;
    rulings.extend(moot.into_iter().map(|(path, theirs)| Ruling { path, theirs, verdict: Verdict::Agreed }));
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

    let (mut taken, mut merged, mut disputed, mut copies) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for Ruling { path, theirs, verdict } in rulings {
        if matches!(verdict, Verdict::Disputed) || refused.contains(&path) {
            if !state.disputes.get(&path).is_some_and(|known| is_same(known.theirs.as_ref(), theirs.as_ref()))
            {
                let deleted = || Leaf::file(Blob::of("The user deleted this file.\n"), 0o644);
                copies.push(Order::new(
                    copy_of(&path),
                    What::Leaf(Some(theirs.clone().unwrap_or_else(deleted))),
                ));
                state.disputes.insert(path.clone(), Dispute { theirs, has_copy: false });
                disputed.push(path);
            }
            continue;
        }
        copies.extend(state.disputes.remove(&path).map(|_| Order::new(copy_of(&path), What::Leaf(None))));
        // The time by which an untouched file is known stays.
        let unchanged = state
            .base
            .leaf(&path)
            .filter(|base| is_same(Some(base), theirs.as_ref()))
            .map(|base| base.modified);
        state.base.set_leaf(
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
    work.note(conflict_note(&disputed));
    let unplaced = amend(sandbox, copies).await?;
    for path in disputed {
        state
            .disputes
            .entry(path.clone())
            .and_modify(|dispute| dispute.has_copy = !unplaced.contains(&copy_of(&path)));
    }
    Ok(())
}

pub(super) fn conflict_note<P: AsRef<Path>>(paths: &[P]) -> Option<String> {
    let advice = format!(
        "The sandbox keeps your version, and theirs is under {DISPUTED_FOLDER}. Merge theirs into yours, then delete that copy; until then `apply` reports a conflict"
    );
    remark(paths, "conflict: the user changed these files too", &advice)
}

async fn rule(
    sandbox: &Sandbox,
    work: &Work,
    state: &State,
    edits: Vec<(PathBuf, Option<Leaf>)>,
) -> Result<Vec<Ruling>> {
    let mut fetcher = Fetcher::new(sandbox, work);
    let ours = fetcher.fetch(&Vec::from_iter(edits.iter().map(|(path, _)| (path.clone(), false)))).await?;
    let offered = Vec::from_iter(state.disputes.iter().filter(|(_, dispute)| dispute.has_copy));
    let copies =
        fetcher.fetch(&Vec::from_iter(offered.iter().map(|(path, _)| (copy_of(path), false)))).await?;
    // A sandbox that has deleted its copy has made its own file the successor of that version.
    let settled = offered.into_iter().zip(copies).filter(|(_, copy)| matches!(copy, Got::Nothing));
    let settled: BTreeMap<_, _> =
        settled.map(|((path, dispute), _)| (path.clone(), dispute.theirs.clone())).collect();
    let base = state.base.clone();
    let decide = move |((path, theirs), ours): ((PathBuf, Option<Leaf>), Got)| {
        let (ours, expect) = match ours {
            Got::Unreadable => return Ok(Ruling { path, theirs, verdict: Verdict::Disputed }),
            Got::Nothing => (None, Expect::Nothing),
            Got::Leaf { leaf, stamp, .. } => (Some(leaf), Expect::Leaf(stamp)),
        };
        let verdict = if is_same(ours.as_ref(), base.leaf(&path)) {
            Verdict::Taken(expect)
        } else {
            match merge(
                settled.get(&path).map_or(base.leaf(&path), Option::as_ref),
                ours.as_ref(),
                theirs.as_ref(),
            )? {
                Some(merged) if is_same(merged.as_ref(), ours.as_ref()) => Verdict::Agreed,
                Some(merged) => Verdict::Merged(expect, merged),
                None => Verdict::Disputed,
            }
        };
        Ok(Ruling { path, theirs, verdict })
    };
    blocking(move || edits.into_iter().zip(ours).map(decide).collect()).await
}

/// The sandbox cannot have written its copy, so that is brought up to date from outside.
async fn show(state: &mut State, differences: Differences) -> Result<()> {
    let Some(laid) = state.laid.clone() else { return Ok(()) };
    blocking(move || {
        let mut laid = crate::threads::lock(&laid);
        let tree = laid.tree.with(differences);
        laid.update(&tree)
    })
    .await
}

/// In a mounted folder nothing stops a new flagged file, so the user must hear of it.
async fn report(
    sandbox: &Sandbox,
    work: &Work,
    state: &mut State,
    view: &View,
    differences: Differences,
) -> Result<()> {
    let (view, known) = (view.clone(), state.guarded.clone());
    let (guarded, paths) = blocking(move || {
        let (inspector, mut paths) = (Inspector::new(&view), Vec::new());
        // The sandbox cannot write what was sealed, so an edit there is the user's.
        let is_open = |edit: &Edit| {
            edit.new.is_some() && !edit.path.ancestors().any(|above| known.sealed.contains(above))
        };
        for change in Change::all(
            differences
                .edits
                .into_iter()
                .filter(is_open)
                .filter(|edit| !is_same(edit.old.as_ref(), edit.new.as_ref()))
                .collect(),
        )? {
            let file = inspector.review(change)?.file;
            paths.extend((!file.flags.is_empty()).then(|| (PathBuf::from(&file.path), file.labels())));
        }
        let guarded = inspector.guarded();
        let unseen = Vec::from_iter(
            guarded
                .difference(&known.reported)
                .filter(|new| !paths.iter().any(|(path, _)| path.starts_with(new))),
        );
        paths.extend(unseen.into_iter().map(|path| (path.clone(), " [runs_on_host]".into())));
        Ok((
            guarded,
            Vec::from_iter(paths.into_iter().map(|(path, labels)| format!("{}{labels}", path.display()))),
        ))
    })
    .await?;
    state.guarded.reported = guarded;
    work.note(remark(
        &paths,
        "flagged files are new or changed in the user's own folder",
        "Tell the user, who should look at them",
    ));
    if !paths.is_empty() {
        sandbox.journal.note(Event::Flagged { paths: paths.into_iter().take(1000).collect() });
    }
    Ok(())
}
