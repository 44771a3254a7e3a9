//! Takes a sandbox's commits out for review, and puts kept commits into a new sandbox.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::copy::WorkingCopy;
use super::fetch::FetchedFile;
use super::git_state::Head;
use super::guest_files::{FileUpdate, Update};
use super::guest_git::GuestGit;
use super::state::SyncState;
use crate::api::{Error, Result};
use crate::util::blocking;
use crate::workspace::commits::{Bundle, Commits, Followed, Id, KeptCommits, Refs, UserGit};
use crate::workspace::{Edit, Leaf, Tree};

/// Adds the cause to an error that comes from checking a sandbox's commits.
pub fn unreadable(error: Error) -> Error {
    let message = format!(
        "the sandbox's commits cannot be taken: {}. Correct them there, or give `paths` to take only files",
        error.message
    );
    Error { message, ..error }
}

/// Returns the sandbox's commits up to this one.
pub async fn up_to(copy: &WorkingCopy, state: &mut SyncState, git: UserGit, tip: Id) -> Result<Arc<Commits>> {
    fetch(copy, state, git, tip).await.map_err(unreadable)
}

async fn fetch(copy: &WorkingCopy, state: &mut SyncState, git: UserGit, tip: Id) -> Result<Arc<Commits>> {
    let followed = state.user_edits.followed.clone().unwrap_or_default();
    let guest = GuestGit(copy);
    let refs = blocking({
        let git = git.clone();
        move || Refs::read(&git)
    });
    let refs = refs.await?;
    let known = refs.known_lines(&git, &followed.known());
    let published = guest.published(&known).await?;
    if let Some((earlier, commits)) = &state.git.commits
        && (earlier, commits.bundle.tip, &commits.bundle.published) == (&refs, tip, &published)
    {
        return Ok(commits.clone());
    }
    let wanted =
        String::from_iter([tip].into_iter().chain(refs.rewritten_heads()).map(|id| format!("{id}\n")));
    let packs = vec![guest.pack(wanted + &known).await?];
    let bundle = Bundle { tip, published, packs, lfs: Tree::default() };

    // The check asks for one more pack at most.
    let (ask, asked) = tokio::sync::oneshot::channel();
    let (answer, answered) = tokio::sync::oneshot::channel();
    let check = blocking(move || {
        let more =
            |revisions| ask.send(revisions).ok().and_then(|()| answered.blocking_recv().ok()).transpose();
        Commits::read(&git, &refs, &followed.known(), bundle, more).map(|commits| (refs, commits))
    });
    let serve = async { answer.send(guest.pack(asked.await.ok()?).await).ok() };
    let (refs, mut commits) = tokio::join!(check, serve).0?;

    let pointers = Vec::from_iter(commits.missing_lfs_files().into_iter().cloned());
    let paths = Vec::from_iter(pointers.iter().map(|pointer| Path::new(".git/lfs").join(pointer.path())));
    let files = copy.fetcher().fetch(&paths).await?;
    let commits = blocking(move || {
        for (pointer, file) in pointers.iter().zip(files) {
            if let FetchedFile::Leaf { leaf, .. } = file
                && pointer.stands_for(&leaf.content)?
            {
                commits.bundle.lfs.set_leaf(&pointer.path(), Some(Leaf::file(leaf.content, 0o644)));
            }
        }
        Ok(Arc::new(commits))
    });
    Ok(state.git.commits.insert((refs, commits.await?)).1.clone())
}

/// Checks the commits that a snapshot has kept, against the user's repository as it is now.
pub async fn of_bundle(git: UserGit, followed: Followed, bundle: Bundle) -> Result<Arc<Commits>> {
    let read = move || Commits::read(&git, &Refs::read(&git)?, &followed.known(), bundle, |_| Ok(None));
    blocking(read).await.map(Arc::new).map_err(unreadable)
}

/// Returns the files that the sandbox's git has begun to track. They are work even where they are ignored.
pub async fn added_files(copy: &WorkingCopy, state: &mut SyncState, head: &Head) -> Vec<PathBuf> {
    let key =
        (head.index, state.user_edits.followed.as_ref().and_then(|followed| Some(followed.base?.inside)));
    if head.index.is_none() {
        return Vec::new();
    } else if state.git.added_for != key {
        // A sandbox without git has added nothing.
        state.git.added = GuestGit(copy).added_since(key.1).await.unwrap_or_default();
        state.git.added_for = key;
    }
    state.git.added.clone()
}

/// Returns the files that differ from the sandbox's `HEAD` though they are no change, such as one that was committed and
/// then deleted. Each has the same content on both sides.
pub async fn unchanged_but_uncommitted(
    copy: &WorkingCopy,
    state: &SyncState,
    edits: &[Edit],
) -> Result<Vec<Edit>> {
    let edited = std::collections::HashSet::<_>::from_iter(edits.iter().map(|edit| &edit.path));
    let mut paths = GuestGit(copy).uncommitted().await.map_err(unreadable)?;
    paths.retain(|path| !edited.contains(path) && !state.view.withholds(path));
    let edit = |path: PathBuf| {
        let leaf = state.base.leaf(&path).cloned();
        leaf.as_ref().is_none_or(|leaf| !leaf.is_ignored).then(|| Edit { path, old: leaf.clone(), new: leaf })
    };
    Ok(paths.into_iter().filter_map(edit).collect())
}

/// Gives a new sandbox the commits of one that has ended, and returns any note. They are checked out if the user's folder is
/// still at the commit that they were made on.
pub async fn restore(
    copy: &WorkingCopy,
    state: &mut SyncState,
    earlier: Option<&Followed>,
    kept: &KeptCommits,
) -> Result<Option<String>> {
    let bundle = &kept.bundle;
    let put = |path: PathBuf, leaf| FileUpdate::new(Path::new(".git").join(path), Update::Leaf(Some(leaf)));
    let packs = bundle.packs.iter().enumerate();
    let mut updates =
        Vec::from_iter(packs.map(|(number, pack)| {
            put(format!("kept-{number}.pack").into(), Leaf::file(pack.clone(), 0o644))
        }));
    bundle.lfs.walk(&mut |path, node| {
        updates.extend(node.leaf().map(|leaf| put(Path::new("lfs").join(path), leaf.clone())));
        true
    });
    copy.files.update(updates).await?;
    let tip = bundle.tip;
    let branch = format!("kept/{}", tip.abbreviated());
    let base = |followed: Option<&Followed>| followed.and_then(|followed| followed.base);
    let unmoved = base(earlier).filter(|earlier| Some(*earlier) == base(state.user_edits.followed.as_ref()));
    let guest = GuestGit(copy);
    if !guest.add_kept_packs(tip).await? {
        return Ok(Some(
            "the kept commits rest on a commit that no branch of the user's has now, so only their files are here, as uncommitted changes. `apply` of the snapshot with a `branch` brings the commits".into(),
        ));
    }
    match unmoved {
        Some(base) => {
            guest.move_head(base.inside, tip).await?;
            // The same branches can be applied to again.
            for (followed, earlier) in state.user_edits.followed.iter_mut().zip(earlier) {
                (followed.branches, followed.applied) = (earlier.branches.clone(), earlier.applied.clone());
            }
            Ok(None)
        }
        None => {
            guest.change(&format!("g branch --force {branch} {tip}")).await?;
            Ok(Some(format!(
                "the user's branch has moved on, so the kept commits are on the branch {branch}, and their files are uncommitted changes here"
            )))
        }
    }
}
