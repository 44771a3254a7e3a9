//! Telling whether a change takes back work of the user's that the agent did not knowingly change.
//!
//! That work is each edit that came into the sandbox, and whatever the user has not committed. A change takes an edit
//! back if half of the edit's lines are lost, as after `git checkout`, `git clean`, or a write from an older text.
//! A line is not lost if it was only reworded or reformatted, or if the agent changed it on purpose.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::committed::Committed;
use super::merge::{hunks, lines};
use super::text::Lines;
use super::{Blob, Change, Leaf, Node, Tree, View, git, is_same};
use crate::api::Result;

/// Of each file. The first version stays, and the others are the latest.
const MAX_VERSIONS: usize = 8;
/// Of a larger file, only the first and the latest earlier version are kept.
const MAX_VERSION_SIZE: u64 = 1 << 20;

/// Names in the stored form.
const EARLIER: &str = "earlier";
const DELIBERATE: &str = "deliberate";
const START: &str = "start";

/// A line's hash, without its white space.
type LineKey = [u8; 8];

#[derive(Clone, Default)]
pub struct UserEdits {
    /// For each file that the user has changed since the sandbox began, its earlier versions, oldest first. `None` is no file.
    earlier: HashMap<PathBuf, Vec<Option<Leaf>>>,
    /// The lines that the agent has added or removed on purpose, and the whole files that this gave.
    deliberate: HashMap<PathBuf, HashSet<LineKey>>,
    /// The commit that was checked out when the sandbox began.
    pub start: Option<String>,
}

impl UserEdits {
    pub fn note_edit(&mut self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) {
        let versions = self.earlier.entry(path.into()).or_default();
        versions.push(old.cloned());
        let is_large = old.is_some_and(|leaf| leaf.content.size() > MAX_VERSION_SIZE);
        let most = if is_large { 2 } else { MAX_VERSIONS };
        versions.drain(1..(versions.len() + 1).saturating_sub(most).max(1));
        self.forget_deliberate(path, old, new);
    }

    /// For a change that the user has made or undone, whose lines are theirs again.
    pub fn forget_deliberate(&mut self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) {
        if let Some(deliberate) = self.deliberate.get_mut(path) {
            let [old, new] = [old, new].map(|leaf| Version::of(leaf).unwrap_or_default());
            old.differing(&new)
                .chain(&old.whole)
                .chain(&new.whole)
                .for_each(|key| _ = deliberate.remove(key));
        }
    }

    pub fn note_deliberate(&mut self, path: &Path, old: &[u8], new: &[u8]) {
        let [old, new] = [old, new].map(|bytes| Leaf::file(Blob::of(bytes), 0o644));
        self.note_deliberate_change(path, Some(&old), Some(&new));
    }

    /// For a change that was applied, and for a version of the user's that the agent has merged itself.
    pub fn note_deliberate_change(&mut self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) {
        if let (Ok(old), Ok(new)) = (Version::of(old), Version::of(new)) {
            self.deliberate.entry(path.into()).or_default().extend(old.differing(&new).chain(&new.whole));
        }
    }

    /// For each change, whether it takes back work of the user's.
    pub fn reverted_by(&self, changes: &[Change], view: &View) -> Result<Vec<bool>> {
        // Each path that a change touches: the number of that change, and the content before and after.
        let mut doubtful = Vec::new();
        for (number, Change { path, from, old, new }) in changes.iter().enumerate() {
            let sides = match from {
                Some(from) => vec![(from, old.as_ref(), new.as_ref()), (path, None, new.as_ref())],
                None => vec![(path, old.as_ref(), new.as_ref())],
            };
            for (path, old, new) in sides {
                if !self.is_all_deliberate(path, old, new)? {
                    doubtful.push((number, path.as_path(), old, new));
                }
            }
        }
        let bases = Vec::from_iter(doubtful.iter().map(|&(_, path, old, _)| (path, old)));
        let (committed, mut reverted) =
            (Committed::find(view, self.start.as_deref(), &bases), vec![false; changes.len()]);
        for (number, path, old, new) in doubtful {
            reverted[number] |= self.is_reverted(path, &committed.versions(path)?, old, new)?;
        }
        Ok(reverted)
    }

    fn is_all_deliberate(&self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) -> Result<bool> {
        let Some(deliberate) = self.deliberate.get(path) else { return Ok(false) };
        let (old, new) = (Version::of(old)?, Version::of(new)?);
        let mut differing = old.differing(&new).peekable();
        Ok(differing.peek().is_some() && differing.all(|key| deliberate.contains(key)))
    }

    /// `committed` has the versions in git that differ from `base`.
    fn is_reverted(
        &self,
        path: &Path,
        committed: &[Option<Leaf>],
        base: Option<&Leaf>,
        new: Option<&Leaf>,
    ) -> Result<bool> {
        let earlier = self.earlier.get(path).into_iter().flatten().map(Option::as_ref);
        let history = Vec::from_iter(earlier.chain([base]));
        let uncommitted = committed.iter().map(|version| (version.as_ref(), history[0]));
        let mut edits = Vec::from_iter(uncommitted.chain(history.windows(2).map(|pair| (pair[0], pair[1]))));
        edits.retain(|(before, after)| !is_same(*before, *after));
        if edits.is_empty() {
            return Ok(false);
        }
        let outcome = Outcome::of(base, new, self.deliberate.get(path))?;
        for (before, after) in edits {
            let (before_lines, after_lines) = (Version::of(before)?, Version::of(after)?);
            let is_lost = match before_lines.differing(&after_lines).next() {
                Some(_) => outcome.loses(&before_lines, &after_lines),
                // The edit made an empty file, or changed only white space, the order of lines or the mode.
                None => {
                    is_same(before, new) && !after_lines.whole.is_some_and(|key| outcome.is_deliberate(&key))
                }
            };
            if is_lost {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What is known of these files alone.
    pub fn about(&self, paths: &HashSet<&Path>) -> Self {
        let mut part = self.clone();
        part.earlier.retain(|path, _| paths.contains(path.as_path()));
        part.deliberate.retain(|path, _| paths.contains(path.as_path()));
        part
    }

    pub fn extend(&mut self, other: Self) {
        self.earlier.extend(other.earlier);
        self.deliberate.extend(other.deliberate);
        self.start = other.start.or(self.start.take());
    }

    /// Puts all of this in a base that is about to be stored, under `.git`, which no base has. It is a stored format:
    /// `start` holds the commit's id, and each file has a numbered folder with `path`, `deliberate` and
    /// `earlier/NUMBER`, where a folder stands for no file.
    pub fn store_in(&self, mut base: Tree) -> Tree {
        let (top, file) = (Path::new(git::FOLDER), |bytes: &[u8]| Leaf::file(Blob::of(bytes), 0o644));
        base.set_leaf(&top.join(START), self.start.as_ref().map(|id| file(id.as_bytes())));
        let paths = HashSet::<_>::from_iter(self.earlier.keys().chain(self.deliberate.keys()));
        for (number, path) in paths.into_iter().enumerate() {
            let folder = top.join(number.to_string());
            base.set_leaf(&folder.join("path"), Some(file(path.as_os_str().as_encoded_bytes())));
            let keys = Vec::from_iter(self.deliberate.get(path).into_iter().flatten().flatten().copied());
            base.set_leaf(&folder.join(DELIBERATE), Some(file(&keys)));
            for (number, version) in self.earlier.get(path).into_iter().flatten().enumerate() {
                let node = version.clone().map_or_else(|| Node::Folder(Tree::default()), Node::Leaf);
                base.set(&folder.join(EARLIER).join(number.to_string()), Some(node));
            }
        }
        base
    }

    /// The inverse of [`Self::store_in`].
    pub fn take_from(base: &mut Tree) -> Self {
        let Some(top) = base.get(git::FOLDER.as_ref()).and_then(Node::folder).cloned() else {
            return Self::default();
        };
        base.set(git::FOLDER.as_ref(), None);
        let read = |folder: &Tree, name: &str| folder.leaf(name.as_ref())?.content.start().ok();
        let mut edits =
            Self { start: read(&top, START).and_then(|id| id.try_into().ok()), ..Self::default() };
        for folder in top.nodes.values().filter_map(Node::folder) {
            let Some(path) = read(folder, "path") else { continue };
            let path = PathBuf::from(<OsString as std::os::unix::ffi::OsStringExt>::from_vec(path));
            let keys = read(folder, DELIBERATE).unwrap_or_default();
            edits.deliberate.insert(path.clone(), keys.as_chunks().0.iter().copied().collect());
            if let Some(versions) = folder.get(EARLIER.as_ref()).and_then(Node::folder) {
                edits
                    .earlier
                    .insert(path, versions.nodes.values().map(|node| node.leaf().cloned()).collect());
            }
        }
        edits
    }
}

const _: () = assert!(MAX_VERSIONS <= 10, "stored versions are sorted by name");

/// A file's lines, counted. A binary file has one, for all of it.
#[derive(Default)]
struct Version {
    text: Vec<u8>,
    counts: HashMap<LineKey, usize>,
    /// The hash of all of it, unless there is no file.
    whole: Option<LineKey>,
}

fn key_of_hash(hash: blake3::Hash) -> LineKey {
    std::array::from_fn(|index| hash.as_bytes()[index])
}

/// A blank line has none.
fn key_of(line: &[u8]) -> Option<LineKey> {
    let solid = Vec::from_iter(line.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
    (!solid.is_empty()).then(|| key_of_hash(blake3::hash(&solid)))
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric() && *byte != b'_')
        .filter(|word| !word.is_empty())
}

impl Version {
    fn of(leaf: Option<&Leaf>) -> Result<Self> {
        let Some(leaf) = leaf else { return Ok(Self::default()) };
        let (whole, mut counts) = (key_of_hash(super::change::hash(leaf)?), HashMap::new());
        let Some(Lines { bytes: text, .. }) = leaf.content.lines()? else {
            return Ok(Self { text: Vec::new(), counts: [(whole, 1)].into(), whole: Some(whole) });
        };
        lines(&text).into_iter().filter_map(key_of).for_each(|key| *counts.entry(key).or_default() += 1);
        Ok(Self { text, counts, whole: Some(whole) })
    }

    fn count(&self, key: &LineKey) -> usize {
        self.counts.get(key).copied().unwrap_or(0)
    }

    fn differing<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a LineKey> {
        let added = other.counts.keys().filter(|key| !self.counts.contains_key(*key));
        self.counts.keys().filter(|key| self.count(key) != other.count(key)).chain(added)
    }
}

/// What a change does to the lines of the user's latest version.
struct Outcome<'a> {
    base: Version,
    new: Version,
    deliberate: Option<&'a HashSet<LineKey>>,
}

impl<'a> Outcome<'a> {
    fn of(base: Option<&Leaf>, new: Option<&Leaf>, deliberate: Option<&'a HashSet<LineKey>>) -> Result<Self> {
        Ok(Self { base: Version::of(base)?, new: Version::of(new)?, deliberate })
    }

    fn is_deliberate(&self, key: &LineKey) -> bool {
        self.deliberate.is_some_and(|deliberate| deliberate.contains(key))
    }

    /// Whether half of an edit is lost: of the lines that it added, or else of the lines that it removed.
    fn loses(&self, before: &Version, after: &Version) -> bool {
        let (base, new) = (&self.base, &self.new);
        let keys = Vec::from_iter(before.differing(after));
        let is_open = |key: &&&LineKey| !self.is_deliberate(key);
        // What the user has since taken back themselves does not count.
        let added = |key| after.count(key).min(base.count(key)).saturating_sub(before.count(key));
        let removed = |key| before.count(key).saturating_sub(after.count(key).max(base.count(key)));
        let (mut all, mut lost) = (0, 0);
        if keys.iter().any(|key| added(key) > 0) {
            let reworded = self.reworded(before);
            for key in keys.iter().filter(is_open) {
                let remaining = new.count(key) + reworded.get(*key).copied().unwrap_or(0);
                all += added(key);
                lost += added(key).min(base.count(key).saturating_sub(remaining));
            }
        } else {
            for key in keys.iter().filter(is_open) {
                all += removed(key);
                lost += removed(key).min(new.count(key).saturating_sub(base.count(key)));
            }
        }
        lost > 0 && 2 * lost >= all
    }

    /// Counts the lines that were replaced, where most of their words are in what replaced them. A line that has
    /// come back from `before` is no rewording.
    fn reworded(&self, before: &Version) -> HashMap<LineKey, usize> {
        let (old, mut counts) = (lines(&self.base.text), HashMap::new());
        let is_fresh =
            |line: &&[u8]| key_of(line).is_some_and(|key| before.count(&key) <= self.base.count(&key));
        for (range, replacement) in hunks(&old, &lines(&self.new.text)) {
            let mut unused = HashMap::<_, usize>::new();
            replacement
                .into_iter()
                .filter(is_fresh)
                .flat_map(words)
                .for_each(|word| *unused.entry(word).or_default() += 1);
            for line in &old[range] {
                let take = |word: &&[u8]| {
                    unused.get_mut(*word).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
                };
                if let Some(key) =
                    key_of(line).filter(|_| 2 * words(line).filter(take).count() > words(line).count())
                {
                    *counts.entry(key).or_default() += 1;
                }
            }
        }
        counts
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

    fn is_reverted(edits: &UserEdits, [committed, base, new]: [&str; 3]) -> bool {
        edits.is_reverted("f".as_ref(), &[leaf(committed)], leaf(base).as_ref(), leaf(new).as_ref()).unwrap()
    }

    #[test]
    fn lost_work_is_seen_whatever_was_done_next() {
        for versions in [
            ["a\n", "a\nuser\n", "a\n"],
            ["a\n", "a\nuser\n", "a\nagent\n"],
            ["a\n", "a\nuser\n", "-"],
            ["let x = one(a, b);\nc\n", "let x = two(a, b);\nc\n", "let x = one(a, b);\nagent\n"],
            ["a\nb\n", "a\n", "agent\na\nb\n"],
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
            ["a\r\nb\r\n", "a\nb\n", "c\n"],
            ["-", "1\n2\n3\n", "1\n3\n4\n"],
            ["-", "", "filled\n"],
            ["a\nb\n", "a\n", "-"],
        ] {
            assert!(!is_reverted(&UserEdits::default(), versions), "{versions:?}");
        }
    }

    #[test]
    fn a_line_that_was_changed_on_purpose_is_the_agents_until_the_user_writes_it_again() {
        let (mut edits, versions) = (UserEdits::default(), ["a\n", "a\nuser\n", "a\n"]);
        edits.note_deliberate("f".as_ref(), b"a\nuser\n", b"a\n");
        assert!(!is_reverted(&edits, versions));
        edits.note_edit("f".as_ref(), leaf("a\n").as_ref(), leaf("a\nuser\n").as_ref());
        assert!(is_reverted(&edits, versions));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_older_text_is_flagged_and_the_latest_is_not(places in prop::collection::vec(0..20usize, 1..12), stale: prop::sample::Index) {
            let (mut edits, mut versions) = (UserEdits::default(), vec![vec!["first\n".to_owned()]]);
            for (number, place) in places.into_iter().enumerate() {
                let mut next = versions[number].clone();
                next.insert(place % (next.len() + 1), format!("user{number}\n"));
                edits.note_edit("f".as_ref(), leaf(&versions[number].concat()).as_ref(), leaf(&next.concat()).as_ref());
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
