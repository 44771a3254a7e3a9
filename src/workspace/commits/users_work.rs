//! Tells the user's uncommitted work from the agent's, in git's own versions of a file.

use std::path::PathBuf;

use super::convert::Conversions;
use super::entry::Entry;
use super::objects::{Objects, id_of};
use super::pack::Kind;
use super::{Commits, Id, UserGit};
use crate::api::Result;
use crate::workspace::merge;

impl Commits {
    /// Returns the files in which the commits hold what the user's folder has beyond `users_tip`.
    pub fn with_users_work(&self, git: &UserGit, users_tip: Id) -> Result<Vec<PathBuf>> {
        let Some(last) = self.new.last() else { return Ok(Vec::new()) };
        let objects = &mut Objects::new(git, Some(&self.quarantine));
        let users_tree = objects.workspace_tree(users_tip)?;
        let mut found = Vec::new();
        for path in self.paths().into_iter().filter(|path| !git.view.leaves_out(path)) {
            let leaf = git.view.tree().leaf(path);
            let id = leaf.map(|leaf| id_of(git, Kind::Blob, &leaf.content)).transpose()?;
            let (users, committed) =
                (leaf.zip(id).map(|(leaf, id)| Entry::of(leaf, id)), objects.file(users_tree, path)?);
            if users == committed || committed.is_some_and(Entry::is_submodule) {
                continue;
            }
            leaf.zip(id).inspect(|(leaf, id)| objects.keep(*id, Kind::Blob, leaf.content.clone()));
            let agents = objects.file(last.commit.tree, path)?;
            if agents == users || merged(objects, [committed, agents, users])? == Some(agents) {
                found.push(path);
            }
        }
        // A file with a filter always differs from its blob.
        let conversions = Conversions::of(objects, Some(users_tip), users_tree, found.iter().copied())?;
        found.retain(|path| !conversions.is_filtered(path));
        found.sort();
        Ok(found.into_iter().map(PathBuf::from).collect())
    }
}

/// Merges the second and third version, of which the first is the base. The outer `None` is a conflict.
pub(super) fn merged(
    objects: &mut Objects<'_>,
    versions: [Option<Entry>; 3],
) -> Result<Option<Option<Entry>>> {
    let mut leaves = Vec::new();
    for version in versions {
        let content = version.map(|entry| objects.whole_blob(entry.id)).transpose()?;
        match version.zip(content) {
            Some((_, None)) => return Ok(None),
            found => leaves.push(found.and_then(|(entry, content)| Some(entry.with_content(content?)))),
        }
    }
    let Some(leaf) = merge(leaves[0].as_ref(), leaves[1].as_ref(), leaves[2].as_ref())? else {
        return Ok(None);
    };
    let entry = leaf.map(|leaf| Ok(Entry::of(&leaf, objects.make(Kind::Blob, leaf.content.clone())?)));
    entry.transpose().map(Some)
}
