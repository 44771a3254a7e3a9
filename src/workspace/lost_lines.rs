//! Tells whether a new version of a file has lost an earlier edit, judged by its lines and words.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use super::Leaf;
use super::line_diff::{hunks, lines};
use crate::api::Result;

/// A line's FNV-1a hash, without its white space and its style of quotes. It is part of a stored format.
pub type LineKey = u64;

const START: LineKey = 0;
const END: LineKey = 1;

fn key_of(line: &[u8]) -> Option<LineKey> {
    let mut solid = line.iter().filter(|byte| !byte.is_ascii_whitespace()).peekable();
    solid.peek()?;
    let step = |hash: u64, &byte| {
        (hash ^ u64::from(if byte == b'\'' { b'"' } else { byte })).wrapping_mul(0x0100_0000_01b3)
    };
    Some(solid.fold(0xcbf2_9ce4_8422_2325, step))
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric() && *byte != b'_')
        .filter(|word| !word.is_empty())
}

/// A file's lines that are not blank, counted. A binary file has one, for all of it.
#[derive(Default)]
pub struct Version {
    text: Vec<u8>,
    counts: HashMap<LineKey, usize>,
}

impl Version {
    pub fn of(leaf: Option<&Leaf>) -> Result<Self> {
        let mut version = Self::default();
        let Some(leaf) = leaf else { return Ok(version) };
        match leaf.content.lines()? {
            Some(text) => version.text = text.bytes,
            None => {
                version.counts.extend(key_of(super::change::hash(leaf)?.to_hex().as_bytes()).zip(Some(1)))
            }
        }
        for key in lines(&version.text).into_iter().filter_map(key_of) {
            *version.counts.entry(key).or_default() += 1;
        }
        Ok(version)
    }

    fn count(&self, key: LineKey) -> usize {
        self.counts.get(&key).copied().unwrap_or(0)
    }

    /// Returns the lines that this version has more often than `other` does.
    pub fn beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = LineKey> + 'a {
        self.counts.iter().filter(|(key, count)| **count > other.count(**key)).map(|(key, _)| *key)
    }

    pub fn differing<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = LineKey> + 'a {
        self.beyond(other).chain(other.beyond(self))
    }

    /// Returns the keys of its lines in order, between two that stand for the file's start and end.
    fn keys(&self) -> Vec<LineKey> {
        [START].into_iter().chain(lines(&self.text).into_iter().filter_map(key_of)).chain([END]).collect()
    }

    fn words_beyond(&self, other: &Self) -> HashSet<&[u8]> {
        let is_beyond = |line: &&[u8]| key_of(line).is_some_and(|key| self.count(key) > other.count(key));
        lines(&self.text).into_iter().filter(is_beyond).flat_map(words).collect()
    }
}

/// An edit from `before` to `after`, and a later change of the same file from `base` to `new`.
pub struct Comparison<'a> {
    pub before: &'a Version,
    pub after: &'a Version,
    pub base: &'a Version,
    pub new: &'a Version,
    /// These lines do not count.
    pub is_exempt: &'a dyn Fn(LineKey) -> bool,
    /// Whether a line has been added to another file.
    pub is_moved: &'a dyn Fn(LineKey) -> bool,
    /// Git has the edit, so replacing its lines loses it only if the old words come back.
    pub is_committed: bool,
}

impl Comparison<'_> {
    /// Returns whether half the lines that the edit added are lost, or half of those that it deleted are back. What
    /// `base` no longer has of the edit does not count.
    pub fn is_mostly_lost(&self) -> bool {
        let Self { before, after, base, new, .. } = self;
        let added = |key| after.count(key).min(base.count(key)).saturating_sub(before.count(key));
        let removed = |key| before.count(key).saturating_sub(after.count(key).max(base.count(key)));
        let keys = Vec::from_iter(before.differing(after).filter(|key| !(self.is_exempt)(*key)));
        let sum = |count: &dyn Fn(LineKey) -> usize| keys.iter().map(|key| count(*key)).sum::<usize>();
        let is_half = |part: usize, all: usize| part > 0 && 2 * part >= all;
        let all_added = sum(&added);
        let all_removed = sum(&removed);
        let back = sum(&|key| removed(key).min(new.count(key).saturating_sub(base.count(key))));
        if all_removed > all_added && is_half(back, all_removed) {
            return true;
        }
        let lost = |key, kept: usize| added(key).min(base.count(key).saturating_sub(new.count(key) + kept));
        is_half(sum(&|key| lost(key, 0)), all_added) && {
            let reworded = self.reworded();
            let lost = |key| lost(key, reworded.get(&key).copied().unwrap_or(0));
            is_half(sum(&|key| if lost(key) > 0 && (self.is_moved)(key) { 0 } else { lost(key) }), all_added)
        }
    }

    /// Returns whether the later change has taken away a line that the edit added, and put it in no other file.
    fn is_removed(&self, key: LineKey) -> bool {
        let Self { before, after, base, new, .. } = self;
        after.count(key) > before.count(key)
            && base.count(key) > new.count(key)
            && !(self.is_exempt)(key)
            && !(self.is_moved)(key)
    }

    /// Returns whether one hunk of the edit reads as it did before, between the same two lines, as after `git checkout
    /// -p`.
    pub fn has_hunk_reverted(&self) -> bool {
        let Self { before, after, base, new, .. } = self;
        let old = lines(&before.text);
        let key = |line: &&[u8]| key_of(line);
        let is_back = |key| new.count(key) > base.count(key) && !(self.is_exempt)(key);
        let sequences = LazyCell::new(|| [base, new].map(|version| version.keys()));
        hunks(&old, &lines(&after.text)).into_iter().any(|(range, added)| {
            let removed = old[range.clone()].iter().filter_map(key);
            (removed.clone().any(is_back) || added.iter().filter_map(key).any(|key| self.is_removed(key)))
                && {
                    let above = old[..range.start].iter().rev().find_map(key).unwrap_or(START);
                    let below = old[range.end..].iter().find_map(key).unwrap_or(END);
                    let former = Vec::from_iter([above].into_iter().chain(removed).chain([below]));
                    let [in_base, in_new] = sequences
                        .each_ref()
                        .map(|keys| keys.windows(former.len()).filter(|window| *window == former).count());
                    in_new > in_base
                }
        })
    }

    /// Returns whether a line that the edit added is gone, with most of its words.
    pub fn has_line_dropped(&self) -> bool {
        let fresh = LazyCell::new(|| self.new.words_beyond(self.base));
        lines(&self.base.text).into_iter().any(|line| {
            key_of(line).is_some_and(|key| self.is_removed(key))
                && 2 * words(line).filter(|word| fresh.contains(word)).count() < words(line).count()
        })
    }

    /// Returns whether a line that the edit added is not there letter for letter, or a line that it deleted is back. A
    /// line counts as back even if it was edited since, as long as it has brought back the words that went with it.
    pub fn has_line_changed(&self) -> bool {
        let versions = [self.before, self.after, self.base, self.new];
        let counts = versions.map(|version| {
            let mut counts = HashMap::<_, usize>::new();
            for line in lines(&version.text) {
                *counts.entry(line.trim_ascii_end()).or_default() += 1;
            }
            counts
        });
        let [base_words, new_words] =
            [self.base, self.new].map(|version| HashSet::<_>::from_iter(words(&version.text)));
        counts[0].keys().chain(counts[1].keys()).any(|line| {
            let Some(key) = key_of(line).filter(|key| !(self.is_exempt)(*key)) else { return false };
            let [before, after, base, new] =
                counts.each_ref().map(|counts| counts.get(line).copied().unwrap_or(0));
            let has_moved = || self.base.count(key) > self.new.count(key) && (self.is_moved)(key);
            let has_words_back = || {
                let mut gone = words(line).filter(|word| !base_words.contains(word)).peekable();
                gone.peek().is_some() && gone.all(|word| new_words.contains(word))
            };
            after > before && base > new && !has_moved() || before > after && (new > base || has_words_back())
        })
    }

    /// Counts the replaced lines for which most of the words that the edit brought are in what replaced them. A line
    /// that has come back from `before` is no rewording.
    fn reworded(&self) -> HashMap<LineKey, usize> {
        let Self { before, after, base, new, .. } = self;
        let old_words = before.words_beyond(after);
        let edits_words = after.words_beyond(before);
        let dropped = HashSet::<_>::from_iter(old_words.difference(&edits_words).copied());
        let old = lines(&base.text);
        let mut counts = HashMap::new();
        let is_fresh = |line: &&[u8]| key_of(line).is_some_and(|key| before.count(key) <= base.count(key));
        for (range, replacement) in hunks(&old, &lines(&new.text)) {
            let is_superseded = self.is_committed
                && !(dropped.is_empty() || replacement.is_empty())
                && !replacement.iter().flat_map(|line| words(line)).any(|word| dropped.contains(word));
            let mut unused = HashMap::<_, usize>::new();
            for word in replacement.into_iter().filter(is_fresh).flat_map(words) {
                *unused.entry(word).or_default() += 1;
            }
            for line in &old[range] {
                let brought = Vec::from_iter(words(line).filter(|word| !old_words.contains(word)));
                let take = |word: &&&[u8]| {
                    unused.get_mut(**word).filter(|left| **left > 0).map(|left| *left -= 1).is_some()
                };
                if let Some(key) = key_of(line)
                    .filter(|_| is_superseded || 2 * brought.iter().filter(take).count() > brought.len())
                {
                    *counts.entry(key).or_default() += 1;
                }
            }
        }
        counts
    }
}
