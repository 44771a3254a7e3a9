//! Tells whether a change takes back work of the user's that the agent did not knowingly change.
//!
//! That work is each edit that came into the sandbox, and whatever the user has not committed. It can be lost to
//! `git checkout`, `git clean` or a write from an older text. The agent may change such lines on purpose, and what it
//! makes of them is then protected in their place.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::applied_work::AppliedWork;
use super::commits::{Followed, KeptCommits, OtherRefs};
use super::committed::{self, Committed};
use super::lost_lines::{Comparison, LineKey, Version};
use super::mentions::Mentions;
use super::{Blob, Change, Leaf, Node, Tree, View, git, is_same};
use crate::api::Result;

/// The most edits that are kept for each file. Past that, the oldest two are merged.
const MAX_EDITS: usize = 8;
/// The edits of a larger file all become one.
const MAX_SIZE: u64 = 1 << 20;

/// A file's content, or no file.
type Content = Option<Leaf>;

#[derive(Clone, Default)]
pub struct UserEdits {
    files: HashMap<PathBuf, FileHistory>,
    /// The commit that was checked out when the sandbox began.
    pub start: Option<String>,
    pub mentions: Mentions,
    /// There is none outside a repository.
    pub followed: Option<Followed>,
    pub applied: AppliedWork,
    /// Only a snapshot of unapplied work has these.
    pub kept_commits: Option<KeptCommits>,
    pub other_refs: Option<OtherRefs>,
    /// The sandbox's git was in a rebase or the like when that snapshot was taken.
    pub is_in_operation: bool,
}

#[derive(Clone, Default)]
struct FileHistory {
    /// The user's version when the sandbox began, once that has been replaced.
    first: Option<Content>,
    /// The user's edits since then, each with the version before and after it.
    edits: Vec<[Content; 2]>,
    /// The lines that the agent has added or removed on purpose.
    deliberate: HashSet<LineKey>,
    /// The file after the latest of those changes.
    result: Option<Leaf>,
}

fn is_large(leaf: &Leaf) -> bool {
    leaf.content.size() > MAX_SIZE
}

fn differing(old: Option<&Leaf>, new: Option<&Leaf>) -> Vec<LineKey> {
    let [old, new] = [old, new].map(|leaf| Version::of(leaf).unwrap_or_default());
    old.differing(&new).collect()
}

impl UserEdits {
    /// The folder of a stored base that holds the user's edits.
    pub const FOLDER: &str = git::FOLDER;

    /// Records that the user's version is being replaced, and returns the file's history.
    fn replace(&mut self, path: &Path, old: Option<&Leaf>) -> &mut FileHistory {
        let file = self.files.entry(path.into()).or_default();
        file.first.get_or_insert_with(|| old.cloned());
        file
    }

    pub fn record_edit(&mut self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) {
        let edits = &mut self.replace(path, old).edits;
        edits.push([old.cloned(), new.cloned()]);
        while edits.len() > if new.is_some_and(is_large) { 1 } else { MAX_EDITS } {
            let [oldest, _] = edits.remove(0);
            edits[0][0] = oldest;
        }
        self.forget_deliberate(path, old, new);
    }

    /// Forgets the agent's deliberate changes after a change that the user has made or undone, whose lines are theirs
    /// again.
    pub fn forget_deliberate(&mut self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) {
        if let Some(file) = self.files.get_mut(path).filter(|file| !file.deliberate.is_empty()) {
            for key in &differing(old, new) {
                file.deliberate.remove(key);
            }
            file.result = None;
        }
    }

    /// Records a change by a file tool.
    pub fn record_deliberate(&mut self, path: &Path, old: &[u8], new: &[u8]) {
        let [old, new] = [old, new].map(|bytes| Leaf::file(Blob::of(bytes), 0o644));
        self.files.entry(path.into()).or_default().add_deliberate(Some(&old), Some(&new));
    }

    pub fn record_applied(&mut self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) {
        self.replace(path, old).add_deliberate(old, new);
    }

    /// Records a conflict that the agent has resolved, so that it knows the user's version.
    pub fn record_resolved(&mut self, path: &Path, old: Option<&Leaf>, theirs: Option<&Leaf>) {
        self.replace(path, old).deliberate.extend(differing(old, theirs));
    }

    /// Returns, for each change, whether it takes back work of the user's.
    pub fn reverted_by(&self, changes: &[Change], view: &View, is_user_away: bool) -> Result<Vec<bool>> {
        // Each path that a change touches: the number of that change, and the content before and after.
        let mut undecided = Vec::new();
        let untouched = FileHistory::default();
        for (number, Change { path, from, old, new }) in changes.iter().enumerate() {
            let sides = match from {
                Some(from) => vec![(from, old.as_ref(), new.as_ref()), (path, None, new.as_ref())],
                None => vec![(path, old.as_ref(), new.as_ref())],
            };
            for (path, old, new) in sides {
                let file = self.files.get(path).unwrap_or(&untouched);
                if !file.is_all_deliberate(old, new) {
                    undecided.push((number, path.as_path(), file, old, new));
                }
            }
        }
        let firsts = Vec::from_iter(undecided.iter().map(|&(_, path, file, old, _)| (path, file.first(old))));
        // What the user has committed since the sandbox's base is no part of its files.
        let base = self.followed.as_ref().and_then(|followed| Some(followed.base?.host.to_string()));
        let base = base.filter(|base| is_user_away || committed::head(view).as_ref() != Some(base));
        let committed = Committed::find(view, self.start.as_deref(), base.as_deref(), &firsts);
        let added = LazyCell::new(|| {
            let added = |Change { old, new, .. }: &Change| {
                let [old, new] = [old, new].map(|leaf| Version::of(leaf.as_ref()).unwrap_or_default());
                Vec::from_iter(new.beyond(&old))
            };
            HashSet::<_>::from_iter(changes.iter().flat_map(added))
        });
        let mut reverted = vec![false; changes.len()];
        for (number, path, file, old, new) in undecided {
            let git = InGit {
                others: committed.versions(path)?,
                has_latest: !file.edits.is_empty() && committed.is_in_head(path, old),
            };
            let mentions = &self.mentions;
            let is_outside_git = committed.is_outside_git(path);
            let intent = match mentions.covers(path) {
                _ if mentions.has_restored_from_git && !is_outside_git => Intent::AfterRestore,
                true if is_outside_git => Intent::WholeFile,
                false if !mentions.has_run_fixer => Intent::None,
                _ => Intent::SomeLines,
            };
            reverted[number] |= file.is_reverted(&git, intent, [old, new], &|key| added.contains(&key))?;
        }
        Ok(reverted)
    }

    /// Returns what is known of these files alone.
    pub fn subset(&self, paths: &HashSet<&Path>) -> Self {
        let known = paths.iter().filter_map(|&path| Some((path.into(), self.files.get(path)?.clone())));
        Self {
            files: known.collect(),
            start: self.start.clone(),
            mentions: self.mentions.clone(),
            followed: self.followed.clone(),
            applied: self.applied.clone(),
            kept_commits: None,
            other_refs: None,
            is_in_operation: false,
        }
    }

    pub fn extend(&mut self, other: Self) {
        let base = |edits: &Self| edits.followed.as_ref().and_then(|followed| followed.base);
        if base(self) == base(&other) {
            self.applied = other.applied;
        }
        self.files.extend(other.files);
        self.mentions.extend(other.mentions);
        self.start = other.start.or(self.start.take());
    }

    /// Puts all of this in a base that is about to be stored, under `.git`, which no base has. It is a stored format.
    /// `start` holds the commit's id, `mentions` the names, `followed` a [`Followed`], `applied` an [`AppliedWork`], and
    /// `commits` a [`KeptCommits`]. `other-refs` and `other-pack` are an [`OtherRefs`], and `in-operation` is empty.
    /// Each file has a numbered folder with `path`, `first`, `deliberate`, `result`,
    /// and in `edits` two numbered versions for each edit. A folder in place of a version stands for no file.
    pub fn store_in(&self, mut base: Tree) -> Tree {
        let top = Path::new(git::FOLDER);
        let leaf = |bytes: &[u8]| Leaf::file(Blob::of(bytes), 0o644);
        let node =
            |content: &Content| content.clone().map_or_else(|| Node::Folder(Tree::default()), Node::Leaf);
        let mentions = self.mentions.encode_for(&base);
        base.set_leaf(&top.join("mentions"), Some(leaf(&mentions)));
        base.set_leaf(&top.join("start"), self.start.as_ref().map(|id| leaf(id.as_bytes())));
        let followed = self.followed.as_ref().and_then(|followed| serde_json::to_vec(followed).ok());
        base.set_leaf(&top.join("followed"), followed.map(|json| leaf(&json)));
        base.set(&top.join("applied"), Some(Node::Folder(self.applied.to_tree())));
        base.set(&top.join("commits"), self.kept_commits.as_ref().map(|kept| Node::Folder(kept.to_tree())));
        base.set_leaf(&top.join("in-operation"), self.is_in_operation.then(|| leaf(b"")));
        for OtherRefs { listing, pack } in self.other_refs.iter().cloned() {
            base.set_leaf(&top.join("other-refs"), Some(Leaf::file(listing, 0o644)));
            base.set_leaf(&top.join("other-pack"), Some(Leaf::file(pack, 0o644)));
        }
        for (number, (path, file)) in self.files.iter().enumerate() {
            let folder = top.join(number.to_string());
            let keys = Vec::from_iter(file.deliberate.iter().flat_map(|key| key.to_le_bytes()));
            base.set_leaf(&folder.join("path"), Some(leaf(path.as_os_str().as_bytes())));
            base.set(&folder.join("first"), file.first.as_ref().map(node));
            base.set_leaf(&folder.join("deliberate"), Some(leaf(&keys)));
            base.set_leaf(&folder.join("result"), file.result.clone());
            for (number, version) in file.edits.as_flattened().iter().enumerate() {
                base.set(&folder.join(format!("edits/{number:03}")), Some(node(version)));
            }
        }
        base
    }

    /// Takes out of a base what [`Self::store_in`] has put there.
    pub fn take_from(base: &mut Tree) -> Self {
        let top = base.get(git::FOLDER.as_ref()).and_then(Node::folder).cloned().unwrap_or_default();
        base.set(git::FOLDER.as_ref(), None);
        let read = |folder: &Tree, name: &str| folder.leaf(name.as_ref())?.content.read_start().ok();
        let content = |node: &Node| node.leaf().cloned();
        let file = |folder: &Tree| {
            let versions = folder.get("edits".as_ref()).and_then(Node::folder);
            let versions =
                Vec::from_iter(versions.iter().flat_map(|edits| edits.nodes.values()).map(content));
            let history = FileHistory {
                first: folder.get("first".as_ref()).map(content),
                edits: versions.as_chunks().0.to_vec(),
                deliberate: read(folder, "deliberate")?
                    .as_chunks()
                    .0
                    .iter()
                    .copied()
                    .map(u64::from_le_bytes)
                    .collect(),
                result: folder.leaf("result".as_ref()).cloned(),
            };
            Some((OsStr::from_bytes(&read(folder, "path")?).into(), history))
        };
        let files = top.nodes.values().filter_map(Node::folder).filter_map(file).collect();
        let mentions = Mentions::decode(&read(&top, "mentions").unwrap_or_default());
        let [listing, pack] =
            ["other-refs", "other-pack"].map(|name| Some(top.leaf(name.as_ref())?.content.clone()));
        Self {
            files,
            is_in_operation: top.get("in-operation".as_ref()).is_some(),
            other_refs: listing.zip(pack).map(|(listing, pack)| OtherRefs { listing, pack }),
            start: read(&top, "start").and_then(|id| id.try_into().ok()),
            mentions,
            followed: read(&top, "followed").and_then(|json| serde_json::from_slice(&json).ok()),
            applied: top
                .get("applied".as_ref())
                .and_then(Node::folder)
                .map(AppliedWork::from_tree)
                .unwrap_or_default(),
            kept_commits: top.get("commits".as_ref()).and_then(Node::folder).and_then(KeptCommits::from_tree),
        }
    }
}

/// What the user's git has of one file.
struct InGit {
    /// The versions that differ from the user's first.
    others: Vec<Content>,
    has_latest: bool,
}

/// How far the agent meant to change a file as it was when the sandbox began.
#[derive(Clone, Copy, PartialEq)]
enum Intent {
    /// Git has been told to put committed versions back, which may have hit any file.
    AfterRestore,
    /// No call has named the file.
    None,
    /// A call has set out to change some of its lines.
    SomeLines,
    /// A call has named it, and git has no other version that could take its place unnoticed.
    WholeFile,
}

impl FileHistory {
    fn first<'a>(&'a self, base: Option<&'a Leaf>) -> Option<&'a Leaf> {
        self.first.as_ref().map_or(base, Option::as_ref)
    }

    fn add_deliberate(&mut self, old: Option<&Leaf>, new: Option<&Leaf>) {
        self.deliberate.extend(differing(old, new));
        self.result = new.filter(|leaf| !is_large(leaf)).cloned();
    }

    /// Returns whether nothing but the file tools has changed the file, so that git need not be asked.
    fn is_all_deliberate(&self, base: Option<&Leaf>, new: Option<&Leaf>) -> bool {
        self.result.as_ref().zip(new).is_some_and(|(result, new)| result.content.equals(&new.content)) && {
            let keys = differing(base, new);
            !keys.is_empty() && keys.iter().all(|key| self.deliberate.contains(key))
        }
    }

    fn is_reverted(
        &self,
        git: &InGit,
        intent: Intent,
        [base, new]: [Option<&Leaf>; 2],
        is_moved: &dyn Fn(LineKey) -> bool,
    ) -> Result<bool> {
        // Each edit, and whether the agent may have meant to drop some of its lines.
        let uncommitted = git.others.iter().filter(|_| intent != Intent::WholeFile);
        let uncommitted =
            uncommitted.map(|version| ([version.as_ref(), self.first(base)], intent == Intent::SomeLines));
        let saved = self.edits.iter().map(|edit| (edit.each_ref().map(Option::as_ref), git.has_latest));
        let mut edits = Vec::from_iter(uncommitted.chain(saved));
        edits.retain(|([before, after], _)| !is_same(*before, *after));
        if edits.is_empty() {
            return Ok(false);
        }
        let base_lines = Version::of(base)?;
        let new_lines = Version::of(new)?;
        let result = Version::of(self.result.as_ref())?;
        for ([old, edited], may_drop_lines) in edits {
            let before = &Version::of(old)?;
            let after = &Version::of(edited)?;
            let unknowing = Comparison {
                before,
                after,
                base: &base_lines,
                new: &new_lines,
                is_exempt: &|key| self.deliberate.contains(&key),
                is_moved,
                is_committed: git.has_latest,
            };
            let is_gone_since = |after| {
                Comparison { after, base: after, is_exempt: &|_| false, ..unknowing }.is_mostly_lost()
            };
            // The first condition is for an edit that made an empty file, or changed only white space, the order of
            // lines or the mode.
            if before.differing(after).next().is_none() && is_same(old, new) && is_same(edited, base)
                || unknowing.is_mostly_lost()
                || unknowing.has_hunk_reverted()
                || !may_drop_lines && unknowing.has_line_dropped()
                || !may_drop_lines && intent == Intent::AfterRestore && unknowing.has_line_changed()
                || self.result.is_some() && is_gone_since(after) && is_gone_since(&result)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A lone `-` is no file.
    fn leaf(text: &str) -> Option<Leaf> {
        (text != "-").then(|| Leaf::file(Blob::of(text), 0o644))
    }

    fn is_reverted(edits: &UserEdits, versions: [&str; 3]) -> bool {
        is_reverted_with(Intent::SomeLines, edits, versions)
    }

    fn is_reverted_with(intent: Intent, edits: &UserEdits, [committed, base, new]: [&str; 3]) -> bool {
        let git = InGit { others: vec![leaf(committed)], has_latest: committed == base };
        let file = edits.files.get(Path::new("f")).cloned().unwrap_or_default();
        file.is_reverted(&git, intent, [leaf(base).as_ref(), leaf(new).as_ref()], &|_| false).unwrap()
    }

    fn edited(old: &str, new: &str) -> UserEdits {
        let mut edits = UserEdits::default();
        edits.record_edit("f".as_ref(), leaf(old).as_ref(), leaf(new).as_ref());
        edits
    }

    #[test]
    fn lost_work_is_seen_whatever_was_done_next() {
        let call = |name, wait| format!("link = {name}(db, wait={wait}, retries=1)\n");
        for versions in [
            ["a\n", "a\nuser line\n", "a\n"],
            ["a\n", "a\nuser line\n", "a\nagent line\n"],
            ["a\n", "a\nuser\n", "-"],
            ["let x = one(a, b);\nc\n", "let x = two(a, b);\nc\n", "let x = one(a, b);\nagent\n"],
            [&call("connect", 30), &call("connect", 600), &call("open", 30)],
            [&call("connect", 30), &call("connect", 600), &call("connect", 10)],
            ["a\nb\n", "a\n", "agent\na\nb\n"],
            ["a\nb\nc\n", "user\n", "a\nb\nc\nuser\n"],
            ["a\nb\n", "b\na\n", "a\nb\n"],
            ["a\n", "-", "a\n"],
            ["-", "notes\n", "-"],
            ["-", "", "-"],
            ["-", "notes\n", "another file\n"],
            ["\0a", "\0b", "\0a"],
        ] {
            assert!(is_reverted(&UserEdits::default(), versions), "{versions:?}");
        }
    }

    #[test]
    fn work_on_top_of_the_users_is_ordinary() {
        for versions in [
            ["a\n", "a\nuser\n", "agent\nuser\n"],
            ["a\n", "a\nf(x,'y')\n", "a\nf(\n    x,\n    \"y\",\n)\n"],
            ["a\n", "a\nlet x = old(y);\n", "a\nlet x = renamed(y);\n"],
            ["f(wait=30)\n", "f(wait=600)\n", "g(wait=600)\n"],
            ["a\r\nb\r\n", "a\nb\n", "c\n"],
            ["-", "1\n2\n3\n", "1\n3\n4\n"],
            ["-", "", "filled\n"],
            ["a\nb\n", "a\n", "-"],
        ] {
            assert!(!is_reverted(&UserEdits::default(), versions), "{versions:?}");
        }
    }

    #[test]
    fn one_hunk_of_several_that_is_turned_back_is_seen() {
        let committed = "a\nb\nc\nd\ne\n";
        let edited = "one\ntwo\nthree\na\nb\nmine\nc\ne\n";
        for new in ["one\ntwo\nthree\na\nb\nc\ne\n", "one\ntwo\nthree\na\nb\nmine\nc\nd\ne\n"] {
            assert!(is_reverted(&UserEdits::default(), [committed, edited, new]), "{new}");
        }
        assert!(!is_reverted(&UserEdits::default(), [committed, edited, &format!("d\n{edited}")]));
    }

    #[test]
    fn after_a_restore_from_git_no_further_edit_hides_a_loss() {
        let committed = "a = f(1)\nb = f(2)\nc = f(3)\n";
        for [edited, new] in [
            ["a = f(1)\nx = f(1)\nb = f(2)\nc = f(3)\ny\nz\n", "a = g(1)\nb = g(2)\nc = g(3)\ny\nz\n"],
            ["a = f(1)\nc = f(3)\n", "a = g(1)\nb = g(2)\nc = g(3)\n"],
            ["a = f(1)\n  b = f(2)\nc = f(3)\n", "a = f(1)\nb = f(2)\nc = f(3)\nmore\n"],
        ] {
            let is_lost = |new: &str| {
                is_reverted_with(Intent::AfterRestore, &UserEdits::default(), [committed, edited, new])
            };
            let kept = format!("first\n{}", edited.replace("c = f(3)", "c = g(3)"));
            assert!(is_lost(new) && !is_lost(&kept), "{edited}");
        }
    }

    #[test]
    fn any_line_counts_unless_the_agent_named_a_file_that_had_it_from_the_start() {
        let none = UserEdits::default();
        let versions = ["-", "one\ntwo\nthree\n", "one\nthree\n"];
        assert!(is_reverted_with(Intent::None, &none, versions));
        assert!(!is_reverted_with(Intent::SomeLines, &none, versions));
        assert!(!is_reverted_with(Intent::WholeFile, &none, ["-", "one\n", "-"]));
        assert!(is_reverted_with(Intent::WholeFile, &edited("", versions[1]), versions));
        let rest = "1\n2\n3\n4\n5\n6\n7\n";
        let [old, new] = ["import b\nimport a\nf(\n x,\n)\nold(y)\n", "import a, b\nf(x)\nnew(y)\n"]
            .map(|code| format!("{code}{rest}"));
        assert!(!is_reverted_with(Intent::None, &none, ["-", &old, &new]));
    }

    #[test]
    fn a_committed_edit_may_be_replaced_but_not_turned_back() {
        let edits = edited("version = 1\n", "version = 2\n");
        assert!(!is_reverted(&edits, ["version = 2\n", "version = 2\n", "version = 3\n"]));
        assert!(is_reverted(&edits, ["version = 2\n", "version = 2\n", "release = 1\n"]));
    }

    #[test]
    fn a_line_that_was_deleted_on_purpose_may_go_until_the_user_writes_it_again() {
        let mut edits = UserEdits::default();
        let versions = ["a\n", "a\nuser\n", "a\n"];
        edits.record_deliberate("f".as_ref(), b"a\nuser\n", b"a\n");
        assert!(!is_reverted(&edits, versions));
        edits.record_edit("f".as_ref(), leaf("a\n").as_ref(), leaf("a\nuser\n").as_ref());
        assert!(is_reverted(&edits, versions));
    }

    #[test]
    fn what_the_agent_makes_of_the_users_lines_is_protected_in_their_place() {
        let mut edits = UserEdits::default();
        edits.record_deliberate("f".as_ref(), b"one\n", b"two\n");
        assert!(!is_reverted(&edits, ["-", "one\n", "two\nmore\n"]));
        assert!(is_reverted(&edits, ["-", "one\n", "-"]));
        edits.record_applied("f".as_ref(), leaf("one\n").as_ref(), leaf("two\n").as_ref());
        assert!(is_reverted(&edits, ["-", "two\n", "-"]));
        assert!(!is_reverted(&edits, ["one\n", "two\n", "one\n"]), "the user had committed theirs");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_older_text_is_flagged_and_the_latest_is_not(places in prop::collection::vec(0..20usize, 1..12), stale: prop::sample::Index) {
            let mut edits = UserEdits::default();
            let mut versions = vec![vec!["first\n".to_owned()]];
            for (number, place) in places.into_iter().enumerate() {
                let mut next = versions[number].clone();
                next.insert(place % (next.len() + 1), format!("user{number}\n"));
                edits.record_edit("f".as_ref(), leaf(&versions[number].concat()).as_ref(), leaf(&next.concat()).as_ref());
                versions.push(next);
            }
            let mut stored = edits.store_in(Tree::default());
            let edits = UserEdits::take_from(&mut stored);
            prop_assert!(stored.nodes.is_empty());
            let latest = versions.pop().unwrap().concat();
            prop_assert!(is_reverted(&edits, ["first\n", &latest, &(stale.get(&versions).concat() + "agent\n")]));
            prop_assert!(!is_reverted(&edits, ["first\n", &latest, &(latest.clone() + "agent\n")]));
        }
    }
}
