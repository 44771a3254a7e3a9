//! Brings a sandbox's commits into the user's repository, as the user's git would have made them.
//!
//! A commit keeps its id unless it needs a filter or a signature, lies in a subfolder, or comes after such a commit.

use std::path::Path;

use foldhash::{HashMap, HashSet};

use super::commit::user_signs;
use super::convert::{Content, Conversions};
use super::entry::Entry;
use super::objects::Objects;
use super::pack::Kind;
use super::received::NewCommit;
use super::trees::Changed;
use super::{Commits, Id};
use crate::api::{Error, Result};
use crate::workspace::Blob;

/// The trees that a commit has on the host.
#[derive(Clone, Copy)]
pub struct Trees {
    pub top: Id,
    pub workspace: Id,
}

impl Trees {
    pub fn of(objects: &mut Objects<'_>, commit: Id) -> Result<Self> {
        Ok(Self { top: objects.commit(commit)?.tree, workspace: objects.workspace_tree(commit)? })
    }

    /// Returns these trees with another tree for the workspace's folder.
    pub fn with(self, objects: &mut Objects<'_>, workspace: Id) -> Result<Self> {
        let prefix = objects.git.view.prefix();
        if objects.git.is_whole() || workspace == self.workspace {
            return Ok(Self { top: if objects.git.is_whole() { workspace } else { self.top }, workspace });
        }
        let folder = (!objects.tree(workspace)?.is_empty()).then_some(Entry::folder(workspace));
        Ok(Self { top: objects.edit(self.top, &[(prefix, folder)])?.0, workspace })
    }
}

/// Imports the commits, and returns the id that the sandbox's `HEAD` has on the host.
pub fn import(objects: &mut Objects<'_>, commits: &Commits) -> Result<Id> {
    let git = objects.git;
    let published = HashSet::from_iter(commits.bundle.published.iter().copied());
    let mut ids = commits.on_host.clone();
    let mut trees = HashMap::default();
    for (inside, host) in &commits.on_host {
        trees.insert(*inside, Trees::of(objects, *host)?);
    }
    let mut roots = Vec::new();
    let mut unsigned = Vec::new();
    for new in &commits.new {
        let commit = &new.commit;
        let own = trees_on_host(objects, commits, new, &trees)?;
        trees.insert(commit.id, own);
        let parents: Option<Vec<_>> = commit.parents.iter().map(|parent| ids.get(parent).copied()).collect();
        let is_same = own.top == commit.tree && parents.as_ref() == Some(&commit.parents);
        let id = match parents {
            _ if is_same && (published.contains(&commit.id) || !user_signs(git)) => commit.id,
            Some(parents) if !user_signs(git) => {
                objects.make(Kind::Commit, Blob::of(commit.moved_to(own.top, &parents)))?
            }
            _ => {
                roots.push(own.top);
                unsigned.push((commit, own.top));
                continue;
            }
        };
        ids.insert(commit.id, id);
        roots.push(id);
    }
    for pointer in &commits.pointers {
        commits.bundle.lfs.leaf(&pointer.path()).map(|file| pointer.store(git, &file.content)).transpose()?;
    }
    objects.import(roots, &Vec::from_iter(commits.on_host.values().copied()))?;
    for (commit, tree) in unsigned {
        let parents = Vec::from_iter(commit.parents.iter().map(|parent| ids[parent]));
        ids.insert(commit.id, commit.signed(git, tree, &parents)?);
    }
    Ok(ids[&commits.bundle.tip])
}

/// `trees` has those of each parent.
fn trees_on_host(
    objects: &mut Objects<'_>,
    commits: &Commits,
    new: &NewCommit,
    trees: &HashMap<Id, Trees>,
) -> Result<Trees> {
    let NewCommit { commit, changes, own, filtered, .. } = new;
    let parents = Vec::from_iter(commit.parents.iter().map(|parent| trees[parent]));
    let empty = objects.make(Kind::Tree, Blob::of([]))?;
    let first = parents.first().map_or(empty, |parent| parent.workspace);
    let workspace = if filtered.is_empty()
        && new.parent_trees.iter().eq(parents.iter().map(|parent| &parent.workspace))
    {
        commit.tree
    } else {
        let mut entries = Vec::from_iter(changes.iter().map(|changed| (&*changed.path, changed.new)));
        // What a merge takes from another parent has been filtered there.
        for (number, (path, entry)) in entries.iter_mut().enumerate() {
            for (inside, host) in new.parent_trees.iter().zip(&parents).skip(1) {
                if own.binary_search(&number).is_err() && objects.file(*inside, path)? == *entry {
                    *entry = objects.file(host.workspace, path)?;
                    break;
                }
            }
        }
        clean(objects, commits.outer, new, first, &mut entries)?;
        objects.edit(first, &entries)?.0
    };
    // The rest of the repository is as the user's newest commit among the parents has it.
    let outside = match objects.git.is_whole() {
        true => Trees { top: workspace, workspace },
        false => newest_outside(objects, commits, new, &parents)?,
    };
    outside.with(objects, workspace)
}

fn newest_outside(
    objects: &mut Objects<'_>,
    commits: &Commits,
    new: &NewCommit,
    parents: &[Trees],
) -> Result<Trees> {
    let is_users = |parent: &Id| commits.on_host.contains_key(parent);
    match (new.commit.parents.iter().rposition(is_users), parents.first(), commits.outer) {
        (Some(number), ..) => Ok(parents[number]),
        (None, Some(first), _) => Ok(*first),
        (None, None, Some(outer)) => Trees::of(objects, outer),
        (None, None, None) => {
            Err(Error::invalid("the repository has no commit to branch from. Apply without `branch`"))
        }
    }
}

/// Passes the commit's filtered files through the user's filters. `parent` is the first parent's tree on the host.
fn clean(
    objects: &mut Objects<'_>,
    outer: Option<Id>,
    NewCommit { commit, changes, filtered, .. }: &NewCommit,
    parent: Id,
    entries: &mut [(&Path, Option<Entry>)],
) -> Result<()> {
    let paths = changes.iter().map(|changed| &*changed.path);
    let conversions = Conversions::of(objects, outer, commit.tree, paths)?;
    let old = changes.iter().filter_map(|changed| Some((changed.old?.id, &*changed.path)));
    let old = HashMap::from_iter(old.filter(|(_, path)| conversions.is_filtered(path)));
    let (mut files, mut numbers) = (Vec::new(), Vec::new());
    for &number in filtered {
        let Changed { path, new: Some(new), .. } = &changes[number] else { continue };
        // A blob that only moves, or changes its mode, has been through its filter already.
        let source = old.get(&new.id).filter(|source| conversions.filter(source) == conversions.filter(path));
        match source.map(|source| objects.file(parent, source)).transpose()?.flatten() {
            Some(Entry { id, .. }) => entries[number].1 = Some(Entry { id, ..*new }),
            None => {
                files.push((&**path, Content::Blob(new.id), objects.file(parent, path)?));
                numbers.push((number, *new));
            }
        }
    }
    for ((number, new), id) in numbers.into_iter().zip(conversions.clean(objects, &files)?) {
        entries[number].1 = Some(Entry { id, ..new });
    }
    Ok(())
}
