//! The files that differ between two of the user's commits, as a checkout has them.

use std::path::{Path, PathBuf};

use super::convert::Conversions;
use super::entry::Entry;
use super::objects::{Objects, id_of};
use super::pack::Kind;
use super::trees::{Changed, Comparison};
use super::{Id, Pointer, UserGit};
use crate::api::Result;
use crate::workspace::{Leaf, Tree};

pub struct CommittedChanges {
    commits: [Id; 2],
    changes: Vec<Changed>,
}

/// A file in a commit, or the lack of one. The outer `None` is a version that cannot be had.
pub type Version = Option<Option<Leaf>>;

impl CommittedChanges {
    /// Compares two commits. Submodules and the files that stay out of sandboxes are passed over.
    pub fn between(git: &UserGit, old: Id, new: Id) -> Result<Self> {
        let mut objects = Objects::new(git, None);
        let trees = [objects.workspace_tree(old)?, objects.workspace_tree(new)?];
        let mut changes = Comparison::default().of(&mut objects, Some(trees[0]), Some(trees[1]))?;
        changes.retain(|Changed { path, old, new }| {
            !git.view.leaves_out(path) && !old.iter().chain(new).any(|entry| entry.is_submodule())
        });
        // A file must go before a folder takes its place.
        changes.sort_by_key(|changed| changed.new.is_some());
        Ok(Self { commits: [old, new], changes })
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.changes.iter().map(|changed| &changed.path)
    }

    pub fn old_versions(
        &self,
        git: &UserGit,
        likely: &[&Tree],
        may_read: &dyn Fn(Id) -> bool,
    ) -> Result<Vec<Version>> {
        self.versions(git, self.commits[0], |changed| changed.old, likely, may_read)
    }

    pub fn new_versions(
        &self,
        git: &UserGit,
        likely: &[&Tree],
        may_read: &dyn Fn(Id) -> bool,
    ) -> Result<Vec<Version>> {
        self.versions(git, self.commits[1], |changed| changed.new, likely, may_read)
    }

    /// Returns a version for each path. One of the `likely` trees has most of them. The rest are read from the blobs that
    /// `may_read` allows, but for the files of Git LFS, which may need a download.
    fn versions(
        &self,
        git: &UserGit,
        commit: Id,
        side: fn(&Changed) -> Option<Entry>,
        likely: &[&Tree],
        may_read: &dyn Fn(Id) -> bool,
    ) -> Result<Vec<Version>> {
        let mut objects = Objects::new(git, None);
        let mut versions = Vec::new();
        let (mut unread, mut numbers) = (Vec::<(&Path, Entry)>::new(), Vec::new());
        for changed in &self.changes {
            let Some(entry) = side(changed) else {
                versions.push(Some(None));
                continue;
            };
            let candidates = Vec::from_iter(likely.iter().filter_map(|tree| tree.leaf(&changed.path)));
            let has_id = |leaf: &&&Leaf| {
                id_of(git, Kind::Blob, &leaf.content).is_ok_and(|id| Entry::of(leaf, id) == entry)
            };
            let mut found = candidates.iter().find(has_id).map(|leaf| (*leaf).clone());
            if found.is_none()
                && let Some(blob) = objects.blob(entry.id)?
            {
                if let Some(pointer) = Pointer::of(&blob) {
                    let is_meant = |leaf: &&&Leaf| pointer.stands_for(&leaf.content).unwrap_or(false);
                    found =
                        candidates.iter().find(is_meant).map(|leaf| entry.with_content(leaf.content.clone()));
                } else if may_read(entry.id) && entry.is_file() {
                    unread.push((&changed.path, entry));
                    numbers.push(versions.len());
                } else if may_read(entry.id) {
                    found = Some(entry.with_content(blob));
                }
            }
            versions.push(found.map(Some));
        }
        let tree = objects.workspace_tree(commit)?;
        let conversions =
            Conversions::of(&mut objects, Some(commit), tree, unread.iter().map(|(path, _)| *path))?;
        for ((number, (_, entry)), content) in
            numbers.into_iter().zip(&unread).zip(conversions.check_out(&unread)?)
        {
            versions[number] = Some(Some(entry.with_content(content)));
        }
        Ok(versions)
    }
}
