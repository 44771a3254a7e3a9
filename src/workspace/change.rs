//! A sandbox's edits as a person reviews them: in order, with renames paired, and named by one digest.

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sha2::{Digest as _, Sha256};

use super::line_diff::lines;
use super::merge::with_executable;
use super::{Edit, Leaf};
use crate::api::{Digest, Result, Status};

/// Renames with edits are looked for among this many deleted files and as many added files, each of at most
/// `MAX_COMPARED_SIZE`.
const MAX_COMPARED: usize = 200;
const MAX_COMPARED_SIZE: u64 = 256 << 10;

#[derive(Debug, Clone)]
pub struct Change {
    pub path: PathBuf,
    /// Where `old` was, if it was renamed.
    pub from: Option<PathBuf>,
    pub old: Option<Leaf>,
    pub new: Option<Leaf>,
}

impl Change {
    /// Sorts the edits and pairs the renames. Of a sandbox's modes only the executable bit is taken, and for a new file
    /// also whether others may read it.
    pub fn all(edits: Vec<Edit>) -> Result<Vec<Self>> {
        let mut changes = Vec::from_iter(edits.into_iter().map(|Edit { path, old, new }| Self {
            path,
            from: None,
            old,
            new,
        }));
        changes.sort_by(|one, other| one.path.cmp(&other.path));
        let renames = renames(&changes)?;
        for &(gone, added) in &renames {
            (changes[added].from, changes[added].old) =
                (Some(changes[gone].path.clone()), changes[gone].old.take());
        }
        changes.retain(|change| change.old.is_some() || change.new.is_some());
        for Self { old, new, .. } in &mut changes {
            if let Some(new) = new.as_mut().filter(|new| !new.is_link) {
                let usual =
                    old.as_ref().filter(|old| !old.is_link).map_or(new.mode & 0o644 | 0o600, |old| old.mode);
                new.mode = with_executable(usual, new.is_executable());
            }
        }
        Ok(changes)
    }

    pub fn status(&self) -> Status {
        match (&self.from, &self.old, &self.new) {
            (Some(_), ..) => Status::Renamed,
            (_, None, _) => Status::Added,
            (.., None) => Status::Deleted,
            _ => Status::Modified,
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.from.iter().chain([&self.path])
    }

    pub fn edits(&self) -> Vec<Edit> {
        let Self { path, from, old, new } = self.clone();
        match from {
            Some(from) => vec![Edit { path: from, old, new: None }, Edit { path, old: None, new }],
            None => vec![Edit { path, old, new }],
        }
    }
}

pub(super) fn hash(leaf: &Leaf) -> Result<blake3::Hash> {
    let mut hash = blake3::Hasher::new();
    hash.update(&[leaf.is_link.into()]);
    for chunk in leaf.content.chunks() {
        hash.update(&chunk?);
    }
    Ok(hash.finalize())
}

/// Returns a digest that depends on every path, byte and mode, before and after the changes.
pub fn digest<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Result<Digest> {
    let mut digest = Sha256::new();
    for Edit { path, old, new } in changes.into_iter().flat_map(Change::edits) {
        digest.update([path.as_os_str().as_bytes(), b"\0"].concat());
        for leaf in [old, new] {
            digest.update(leaf.as_ref().map_or(u32::MAX, |leaf| leaf.mode).to_le_bytes());
            if let Some(leaf) = &leaf {
                digest.update(hash(leaf)?.as_bytes());
            }
        }
    }
    Ok(Digest::from_sha256(digest.finalize().into()))
}

/// Pairs the indexes of deleted and added files that are the same, or that share half their lines.
fn renames(changes: &[Change]) -> Result<Vec<(usize, usize)>> {
    fn alone<'a>(leaf: &'a Option<Leaf>, other: &Option<Leaf>) -> Option<&'a Leaf> {
        leaf.as_ref().filter(|leaf| other.is_none() && !leaf.is_link && leaf.content.size() > 0)
    }
    let gone = Vec::from_iter(
        changes
            .iter()
            .enumerate()
            .filter_map(|(index, change)| Some((index, alone(&change.old, &change.new)?))),
    );
    let added = Vec::from_iter(
        changes
            .iter()
            .enumerate()
            .filter_map(|(index, change)| Some((index, alone(&change.new, &change.old)?))),
    );
    if gone.is_empty() || added.is_empty() {
        return Ok(Vec::new());
    }
    let mut by_hash = HashMap::<_, Vec<usize>>::new();
    let mut pairs = Vec::new();
    for (index, leaf) in gone.iter().rev() {
        by_hash.entry(hash(leaf)?).or_default().push(*index);
    }
    for (index, leaf) in &added {
        pairs.extend(by_hash.get_mut(&hash(leaf)?).and_then(Vec::pop).map(|gone| (gone, *index)));
    }

    let paired: HashSet<_> = pairs.iter().flat_map(|&(gone, added)| [gone, added]).collect();
    let line_sets = |leaves: &[(usize, &Leaf)]| -> Result<Vec<(usize, HashSet<Vec<u8>>)>> {
        let rest = leaves
            .iter()
            .filter(|(index, leaf)| !paired.contains(index) && leaf.content.size() <= MAX_COMPARED_SIZE);
        let set = |leaf: &Leaf| -> Result<_> {
            Ok(lines(&leaf.content.lines()?.unwrap_or_default().bytes).into_iter().map(Vec::from).collect())
        };
        rest.take(MAX_COMPARED).map(|(index, leaf)| Ok((*index, set(leaf)?))).collect()
    };
    let mut gone = line_sets(&gone)?;
    for (index, new) in line_sets(&added)? {
        let likeness =
            |old: &HashSet<_>| 100 * old.intersection(&new).count() / old.len().max(new.len()).max(1);
        let best = gone.iter().enumerate().map(|(candidate, (_, old))| (likeness(old), candidate)).max();
        pairs.extend(
            best.filter(|(percent, _)| *percent >= 50)
                .map(|(_, candidate)| (gone.remove(candidate).0, index)),
        );
    }
    Ok(pairs)
}
