//! A sandbox's work in git that its `HEAD` and its files do not show: other branches, tags, stashes, linked worktrees and submodules.

use std::path::{Path, PathBuf};

use super::copy::WorkingCopy;
use super::guest_files::{FileUpdate, Update};
use super::guest_git::GuestGit;
use crate::api::Result;
use crate::util::blocking;
use crate::workspace::commits::{Id, OtherRefs, UserGit};
use crate::workspace::{Blob, Leaf};

/// Prints an id and a name for each tag and stash, for each other branch that has moved, and for the `HEAD` of each linked
/// worktree. A copy begins with no reflog but the stash's.
const LIST_REFS: &str = r#"set -- .git/refs/tags/*
    test -e .git/logs/HEAD -o -e .git/logs/refs/heads -o -e .git/worktrees -o -e "$1" || exit 0
    read -r _ current <.git/HEAD
    g for-each-ref --format='%(objectname) %(refname)' refs/heads refs/tags refs/stash | while read -r id ref; do
        case $ref in
            "$current") ;;
            refs/heads/*) test ! -e ".git/logs/$ref" || echo "$id $ref";;
            refs/stash) g rev-list --walk-reflogs "$ref" | sed '1!G;h;$!d' | sed 's,$, refs/stash,';;
            *) echo "$id $ref";;
        esac
    done
    for folder in .git/worktrees/*; do
        test -e "$folder/HEAD" && read -r id <"$folder/HEAD" && test "${id#ref:}" = "$id" && echo "$id refs/heads/kept/worktree-${folder##*/}"
    done; :"#;

/// Prints something if a linked worktree has edits, or if a submodule or a repository that stdin names has new commits that were not pushed.
const FIND_ELSEWHERE: &str = r#"unset GIT_DIR GIT_WORK_TREE
    while IFS= read -r folder; do
        ! grep -qs "	commit" "./$folder/logs/HEAD" || g --git-dir="./$folder" rev-list -1 HEAD --branches --not --remotes
    done
    for link in .git/worktrees/*/gitdir; do
        test -e "$link" && (cd "$(dirname "$(cat "$link")")" && g status --porcelain | head -n 1)
    done
    test ! -e .gitmodules || g submodule --quiet foreach --recursive '! grep -qs "	commit" .git/logs/HEAD || git rev-list -1 HEAD --not --remotes'; :"#;

/// The refs that are the agent's work.
#[derive(Default)]
pub struct AgentsRefs {
    /// It has an id and a name on each line.
    pub listing: String,
    /// Some of them have commits that are not checked out.
    pub have_other_commits: bool,
}

/// Returns whether there is work that only the whole sandbox can keep. `repositories` are the `.git` folders of which no commit is kept.
pub async fn exists_elsewhere(copy: &WorkingCopy, repositories: &[PathBuf]) -> bool {
    let folders = String::from_iter(repositories.iter().map(|folder| format!("{}\n", folder.display())));
    GuestGit(copy).text(FIND_ELSEWHERE, folders).await.is_ok_and(|found| !found.trim().is_empty())
}

/// Lists the refs with commits that are neither checked out, pushed, the user's own nor among the `known`, and the tags that the
/// agent has made. A sandbox without git has none.
pub async fn list(copy: &WorkingCopy, git: Option<UserGit>, known: &[Id]) -> AgentsRefs {
    let guest = GuestGit(copy);
    let all = guest.text(LIST_REFS, "").await.unwrap_or_default();
    if all.is_empty() {
        return AgentsRefs::default();
    }
    let without_users = blocking(move || {
        // Only a branch shows by its reflog that it is the agent's.
        let id = |line: &str| {
            line.split_once(' ')
                .filter(|(_, name)| !name.starts_with("refs/heads/"))
                .and_then(|(id, _)| Id::parse(id))
        };
        let users = git.map(|git| git.existing(all.lines().filter_map(id))).unwrap_or_default();
        Ok(String::from_iter(
            all.split_inclusive('\n').filter(|line| id(line).is_none_or(|id| !users.contains(&id))),
        ))
    });
    let own = without_users.await.unwrap_or_default();
    if own.is_empty() {
        return AgentsRefs::default();
    }
    let known = Vec::from_iter(known.iter().map(Id::to_string)).join(" ");
    let script = format!(
        r#"while read -r id ref; do
            if test -n "$(g rev-list --ignore-missing -1 "$id" --not HEAD --remotes --glob=refs/host {known})"; then
                echo "+$id $ref"
            elif test "${{ref#refs/tags/}}" != "$ref"; then
                test -z "$(g rev-list -1 "$id" --not --remotes)" &&
                    ! g cat-file tag "$id" 2>/dev/null | grep '^tagger ' | grep -qF "<$(g config user.email)>" || echo "$id $ref"
            fi
        done"#
    );
    match guest.text(&script, own.clone()).await {
        Ok(marked) => AgentsRefs {
            have_other_commits: marked.lines().any(|line| line.starts_with('+')),
            listing: marked.split_inclusive('\n').map(|line| line.trim_start_matches('+')).collect(),
        },
        Err(_) => AgentsRefs { listing: own, have_other_commits: true },
    }
}

/// Packs what the listed refs have beyond the user's commits.
pub async fn pack(copy: &WorkingCopy, listing: &str, users: impl Iterator<Item = Id>) -> Result<OtherRefs> {
    let wanted = listing.lines().filter_map(|line| Id::parse(line.split(' ').next()?));
    let revisions = wanted.map(|id| format!("{id}\n")).chain(users.map(|id| format!("^{id}\n"))).collect();
    Ok(OtherRefs { listing: Blob::of(listing), pack: GuestGit(copy).pack(revisions).await? })
}

/// Gives a new sandbox those refs. One whose name is taken becomes a branch under `kept/`.
pub async fn restore(copy: &WorkingCopy, OtherRefs { listing, pack }: OtherRefs) -> Result<()> {
    let put = |(name, content)| {
        FileUpdate::new(Path::new(".git").join(name), Update::Leaf(Some(Leaf::file(content, 0o644))))
    };
    copy.files.update([("other-refs", listing), ("other-pack", pack)].map(put).into()).await?;
    let script = r#"g index-pack --stdin <.git/other-pack >/dev/null || exit
        while read -r id ref; do
            g rev-list --quiet "$id" --not --all || { failed=1; continue; }
            if test "$ref" = refs/stash; then
                g rev-list --walk-reflogs refs/stash 2>/dev/null | grep -qx "$id" || g stash store -m "$(g log -1 --format=%s "$id")" "$id"
            else
                g update-ref "$ref" "$id" '' 2>/dev/null || g update-ref "refs/heads/kept/${ref#refs/*/}" "$id^{commit}"
            fi || failed=1
        done <.git/other-refs
        rm .git/other-refs .git/other-pack; test -z "$failed""#;
    GuestGit(copy).change(script).await
}
