//! A sandbox's work in git that its `HEAD` and its files do not show: other branches, tags, stashes, linked worktrees and submodules.

use std::path::Path;

use super::copy::WorkingCopy;
use super::guest_files::{FileUpdate, Update};
use super::guest_git::GuestGit;
use crate::api::Result;
use crate::workspace::commits::{Id, OtherRefs};
use crate::workspace::{Blob, Leaf};

/// Returns a script that prints the id and the name of each branch, tag and stash with commits that are neither checked out,
/// pushed nor among the `known`. A copy begins with no reflog but the stash's, and what is newer than its config was written there.
fn list_refs(known: &[Id]) -> String {
    let known = Vec::from_iter(known.iter().map(Id::to_string)).join(" ");
    format!(
        r#"test -e .git/logs/HEAD -o -e .git/logs/refs/heads && g for-each-ref --format='%(objectname) %(refname)' refs/heads refs/tags refs/stash | while read -r id ref; do
            case $ref in
                refs/heads/*) test -e ".git/logs/$ref";;
                refs/tags/*) test ".git/$ref" -nt .git/config;;
                *) test .git/logs/refs/stash -nt .git/config;;
            esac && test "$(g rev-list --ignore-missing -1 "$id" --not HEAD --remotes --glob=refs/host {known})" || continue
            if test "$ref" = refs/stash; then g rev-list --walk-reflogs "$ref" | sed '1!G;h;$!d' | sed 's,$, refs/stash,'; else echo "$id $ref"; fi
        done
        "#
    )
}

pub async fn exists(copy: &WorkingCopy, known: &[Id]) -> bool {
    let rest = r#"head=$(g rev-parse --quiet --verify HEAD)
        unset GIT_DIR GIT_WORK_TREE
        for link in .git/worktrees/*/gitdir; do
            test -e "$link" && (cd "$(dirname "$(cat "$link")")" && g status --porcelain | head -n 1 && g rev-list -1 HEAD --not $head --remotes)
        done
        test ! -e .gitmodules || g submodule --quiet foreach --recursive '! grep -qs "	commit" .git/logs/HEAD || git rev-list -1 HEAD --not --remotes'; :"#;
    GuestGit(copy).text(&(list_refs(known) + rest), "").await.is_ok_and(|found| !found.trim().is_empty())
}

/// Lists the other branches, tags and stashes. A sandbox without git has none.
pub async fn list(copy: &WorkingCopy, known: &[Id]) -> String {
    GuestGit(copy).text(&(list_refs(known) + ":"), "").await.unwrap_or_default()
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
