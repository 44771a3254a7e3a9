//! Puts a sandbox's work on a branch: its commits, and then one commit of what it has not committed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::commit::new_commit;
use super::convert::{Content, Conversions};
use super::entry::Entry;
use super::objects::{Objects, id_of};
use super::pack::Kind;
use super::rewrite::{self, Trees};
use super::user_git::{ids_in, revisions};
use super::users_work::merged;
use super::{Commits, Followed, Id, Position, Refs, UserGit, tip_of};
use crate::api::{Branch, Conflict, Digest, Error, Loss, Result};
use crate::workspace::{Blob, Edit, Leaf, is_same};

/// How many of the commits that a branch would lose are named.
const NAMED_COMMITS: usize = 5;

/// What is to go on a branch.
pub struct Work<'a> {
    /// There are none if the sandbox's `HEAD` is still the user's commit, or if only some paths are chosen.
    pub commits: Option<Arc<Commits>>,
    pub followed: Option<&'a Followed>,
    pub edits: Vec<Edit>,
    /// The edited files that lack an edit of the user's, because that could not be merged.
    pub unmerged: Vec<Conflict>,
    /// Only some paths are chosen, so they are added to whatever the branch has.
    pub is_partial: bool,
}

/// A change of a branch that is yet to be made. Nothing has been written or run for it.
pub struct Draft {
    pub name: Branch,
    pub former: Option<Id>,
    commits: Option<Arc<Commits>>,
    /// The user's commit that the sandbox's files began as.
    base: Option<Id>,
    /// The sandbox is known to have begun there.
    is_base_known: bool,
    /// The commit that the work is on, if no commit has to be imported first.
    head: Option<Position>,
    /// The branch has only earlier uncommitted work beyond that commit, so the new commit comes after that.
    goes_on_former: bool,
    is_partial: bool,
    files: Vec<File>,
    /// What the branch would lose, besides earlier uncommitted work of the same sandbox.
    pub loss: Option<Loss>,
    /// The edited paths whose content the branch, the base or another commit of the user's has already.
    pub known_paths: HashSet<PathBuf>,
    /// The files in submodules whose new commit is on the branch. A commit here cannot hold them.
    pub in_submodules: Vec<PathBuf>,
    /// The branch has all of the work already, or there is none.
    pub is_empty: bool,
}

/// A file that differs from the sandbox's `HEAD`. The entries are for the bytes as they are, with no conversion.
struct File {
    edit: Edit,
    old: Option<Entry>,
    new: Option<Entry>,
}

pub struct Written {
    pub tip: Id,
    /// The files that carry some of the user's uncommitted work.
    pub with_users_work: Vec<PathBuf>,
    pub has_other_ids: bool,
    /// No chosen file was left out.
    pub is_whole: bool,
}

type Outcome<T> = Result<std::result::Result<T, Vec<Conflict>>>;

impl Draft {
    pub fn new(
        git: &UserGit,
        name: &Branch,
        Work { commits, followed, edits, unmerged, is_partial }: Work<'_>,
    ) -> Outcome<Self> {
        let known_base = followed.and_then(|followed| followed.base);
        let current = || {
            tip_of(&git.repository, &git.view.source.caller, "HEAD")
                .map(|id| Position { host: id, inside: id })
        };
        let unborn = || Error::invalid("the repository has no commit to branch from. Apply without `branch`");
        let base = known_base.or_else(current);
        let refs = Refs::named(git, name)?;
        let former = refs.movable_tip(name)?;
        let head = match &commits {
            Some(commits) => commits
                .on_host
                .get(&commits.bundle.tip)
                .map(|&host| Position { host, inside: commits.bundle.tip }),
            None => Some(base.ok_or_else(unborn)?),
        };
        let mut draft = Self {
            name: name.clone(),
            former,
            commits: commits.clone(),
            base: base.map(|base| base.host),
            is_base_known: known_base.is_some(),
            head,
            goes_on_former: is_partial && former.is_some(),
            is_partial,
            files: Vec::new(),
            loss: None,
            known_paths: HashSet::new(),
            in_submodules: Vec::new(),
            is_empty: false,
        };
        let mut objects = Objects::new(git, commits.as_ref().map(|commits| &commits.quarantine));
        let parent = match (former.filter(|_| is_partial), head, &commits) {
            (Some(former), ..) => objects.workspace_tree(former)?,
            (None, Some(head), _) => objects.workspace_tree(head.host)?,
            (None, None, commits) => {
                commits.iter().find_map(|commits| commits.new.last()).ok_or_else(unborn)?.commit.tree
            }
        };
        let mut conflicts = commits.iter().flat_map(|commits| commits.conflicts.clone()).collect();
        let tree = draft.add_files(&mut objects, parent, edits, &unmerged, &mut conflicts)?;
        if !conflicts.is_empty() {
            return Ok(Err(conflicts));
        }
        draft.is_empty =
            former.is_none() && tree == parent && head.is_some_and(|head| Some(head.host) == draft.base);
        if let Some(former) = former {
            let own = followed.map_or(&[][..], |followed| &followed.applied);
            draft.compare_with_branch(&mut objects, &refs, own, former, tree)?;
        }
        Ok(Ok(draft))
    }

    fn base_tree(&self, objects: &mut Objects<'_>) -> Result<Id> {
        match self.base {
            Some(base) => objects.workspace_tree(base),
            None => objects.make(Kind::Tree, Blob::of([])),
        }
    }

    /// Keeps the edits that `parent` lacks, and returns that tree with their bytes as they are.
    fn add_files(
        &mut self,
        objects: &mut Objects<'_>,
        parent: Id,
        edits: Vec<Edit>,
        unmerged: &[Conflict],
        conflicts: &mut Vec<Conflict>,
    ) -> Result<Id> {
        let git = objects.git;
        let entry = |leaf: &Option<Leaf>| {
            leaf.as_ref()
                .map(|leaf| Result::Ok(Entry::of(leaf, id_of(git, Kind::Blob, &leaf.content)?)))
                .transpose()
        };
        let files = edits
            .into_par_iter()
            .with_min_len(64)
            .map(|edit| Ok(File { old: entry(&edit.old)?, new: entry(&edit.new)?, edit }));
        let base = self.base_tree(objects)?;
        let former = self.former.map(|former| objects.workspace_tree(former)).transpose()?;
        let commits = self.commits.clone();
        let in_commits = commits.as_ref().map(|commits| commits.paths());
        let unmerged = HashMap::<_, _>::from_iter(unmerged.iter().map(|one| (Path::new(&one.path), one)));
        for file in files.collect::<Result<Vec<_>>>()? {
            let path = &file.edit.path;
            let [committed, at_base] = [objects.file(parent, path)?, objects.file(base, path)?];
            // A commit on the version that the user had before their edit loses nothing of it.
            if committed != file.new || at_base != file.old {
                conflicts.extend(unmerged.get(&**path).copied().cloned());
            }
            if at_base == file.new
                || committed == file.new && in_commits.as_ref().is_some_and(|paths| !paths.contains(&**path))
                || former.map(|tree| objects.file(tree, path)).transpose()? == Some(file.new)
            {
                self.known_paths.insert(path.clone());
            }
            let mut conflict = |reason: &str| {
                conflicts.push(Conflict { path: path.to_string_lossy().into(), reason: reason.into() })
            };
            match committed {
                _ if committed == file.new => {}
                Some(entry) if entry.is_submodule() && committed != at_base => {
                    self.in_submodules.push(path.clone())
                }
                Some(entry) if entry.is_submodule() => {
                    conflict("it is in a submodule, which a commit here cannot change")
                }
                Some(_) if git.view.withholds(path) => conflict("the copy left the user's file there out"),
                _ => {
                    file.new
                        .zip(file.edit.new.as_ref())
                        .inspect(|(new, leaf)| objects.keep(new.id, Kind::Blob, leaf.content.clone()));
                    self.files.push(file);
                }
            }
        }
        let entries = Vec::from_iter(self.files.iter().map(|file| (&*file.edit.path, file.new)));
        let (tree, clashes) = objects.edit(parent, &entries)?;
        conflicts.extend(clashes);
        let conversions = Conversions::of(objects, self.base, tree, entries.iter().map(|(path, _)| *path))?;
        conflicts.extend(entries.iter().filter(|(_, new)| new.is_some()).filter_map(|(path, _)| {
            Some(Conflict {
                path: path.to_string_lossy().into(),
                reason: conversions.why_in_the_clear(path)?,
            })
        }));
        Ok(tree)
    }

    /// Finds what becomes of the commits that the branch has now. `own` has the tips of this sandbox's earlier applies.
    fn compare_with_branch(
        &mut self,
        objects: &mut Objects<'_>,
        refs: &Refs,
        own: &[Id],
        former: Id,
        tree: Id,
    ) -> Result<()> {
        let git = objects.git;
        if self.goes_on_former {
            self.is_empty = tree == objects.workspace_tree(former)?;
            return Ok(());
        }
        let kept = self.commits.iter().flat_map(|commits| commits.on_host.values().copied());
        let lines = revisions([former], kept.chain(self.head.map(|head| head.host)));
        let mut lost = Vec::from_iter(ids_in(&git.run(git.reader().args(["rev-list", "--stdin"]), lines)?));
        let apply_of = |id: Id| refs.applies.iter().find(|applied| applied.tip == id);
        let is_own_uncommitted =
            |id: &Id| own.contains(id) && apply_of(*id).is_some_and(|applied| applied.head.host != *id);
        lost.retain(|id| !is_own_uncommitted(id));
        let head = self.head.map(|head| head.host);
        self.goes_on_former = lost.is_empty()
            && (Some(former) == head || apply_of(former).map(|applied| applied.head.host) == head)
            && head.is_some();
        // The user may have added commits to a branch that has all of the work.
        let latest = refs
            .applies
            .first()
            .filter(|applied| Some(applied.head.host) == head && git.is_ancestor(applied.tip, former));
        self.is_empty = latest.map(|applied| objects.workspace_tree(applied.tip)).transpose()? == Some(tree);
        if !lost.is_empty() {
            let newest = lost.iter().take(NAMED_COMMITS).map(|id| Ok(objects.commit(*id)?.summary()));
            self.loss = Some(Loss::Commits { count: lost.len(), newest: newest.collect::<Result<_>>()? });
        }
        Ok(())
    }

    /// Runs the user's filters and signer, adds the objects, and moves the branch last of all.
    pub fn write(&self, git: &UserGit, digest: &Digest) -> Outcome<Written> {
        let mut objects = Objects::new(git, self.commits.as_ref().map(|commits| &commits.quarantine));
        let head = match (self.head, &self.commits) {
            (None, Some(commits)) => {
                Position { host: rewrite::import(&mut objects, commits)?, inside: commits.bundle.tip }
            }
            (head, _) => head.ok_or_else(|| Error::internal("a branch needs a commit"))?,
        };
        let parent = self.former.filter(|_| self.goes_on_former).unwrap_or(head.host);
        let trees = Trees::of(&mut objects, parent)?;
        let start = if self.is_partial { trees.workspace } else { objects.workspace_tree(head.host)? };
        let (tree, with_users_work) = match self.uncommitted_tree(&mut objects, start)? {
            Ok(found) => found,
            Err(conflicts) => return Ok(Err(conflicts)),
        };
        let mut tip = parent;
        if tree != trees.workspace {
            let top = trees.with(&mut objects, tree)?.top;
            objects.import(vec![top], &[parent])?;
            let subject = if self.commits.is_some() {
                "Add a sandbox's uncommitted work"
            } else {
                "Apply a sandbox's changes"
            };
            tip = new_commit(git, top, parent, &format!("{subject}\n\nFumehood-Digest: {digest}\n"))?;
        }
        git.move_branch(&self.name, self.former, tip, head)?;
        Ok(Ok(Written {
            tip,
            with_users_work,
            has_other_ids: self.head.is_none() && head.host != head.inside,
            is_whole: self.in_submodules.is_empty(),
        }))
    }

    /// Returns `parent` with the files as the user's git would add them. The user's own uncommitted work stays out where
    /// it can be told apart, and the files where it cannot are returned too.
    fn uncommitted_tree(&self, objects: &mut Objects<'_>, parent: Id) -> Outcome<(Id, Vec<PathBuf>)> {
        let git = objects.git;
        let base = self.base_tree(objects)?;
        let mut rules = Vec::new();
        for file in
            self.files.iter().filter(|file| file.edit.path.ends_with(crate::workspace::attributes::FILE))
        {
            file.new
                .zip(file.edit.new.as_ref())
                .inspect(|(new, leaf)| objects.keep(new.id, Kind::Blob, leaf.content.clone()));
            rules.push((&*file.edit.path, file.new));
        }
        let paths = || self.files.iter().map(|file| &*file.edit.path);
        let with_rules = objects.edit(parent, &rules)?.0;
        let conversions = Conversions::of(objects, self.base, with_rules, paths())?;
        let news = as_added(
            objects,
            &conversions,
            parent,
            self.files.iter().map(|file| (&file.edit.path, &file.edit.new, file.new)),
        )?;
        let earlier = Conversions::of(objects, self.base, base, paths())?;
        let olds = as_added(
            objects,
            &earlier,
            base,
            self.files.iter().map(|file| (&file.edit.path, &file.edit.old, file.old)),
        )?;

        let (mut entries, mut with_users_work, mut conflicts) = (Vec::new(), Vec::new(), Vec::new());
        for ((File { edit, .. }, old), new) in self.files.iter().zip(olds).zip(news) {
            let path = &*edit.path;
            let committed = objects.file(parent, path)?;
            let entry = if new == committed || old == committed || old == objects.file(base, path)? {
                new
            } else if old == new {
                committed
            } else if let Some(merged) =
                merged(objects, [old, committed, new])?.filter(|_| !conversions.is_filtered(path))
            {
                merged
            } else if self.is_base_known || is_same(git.view.tree().leaf(path), edit.old.as_ref()) {
                with_users_work.push(path.into());
                new
            } else {
                conflicts.push(Conflict {
                    path: path.to_string_lossy().into(),
                    reason: "HEAD has changed it too".into(),
                });
                continue;
            };
            entries.push((path, entry));
        }
        let (tree, clashes) = objects.edit(parent, &entries)?;
        conflicts.extend(clashes);
        Ok(if conflicts.is_empty() { Ok((tree, with_users_work)) } else { Err(conflicts) })
    }
}

/// Returns the entries that `git add` gives these files, on top of `tree`. Each comes with the entry of its plain bytes.
fn as_added<'a>(
    objects: &mut Objects<'_>,
    conversions: &Conversions<'_>,
    tree: Id,
    files: impl Iterator<Item = (&'a PathBuf, &'a Option<Leaf>, Option<Entry>)>,
) -> Result<Vec<Option<Entry>>> {
    let keeps_modes = objects.git.repository.config.is_false("core.filemode");
    let mut entries = Vec::new();
    let (mut converted, mut numbers) = (Vec::<(&Path, _, _)>::new(), Vec::new());
    for (path, leaf, mut entry) in files {
        if let Some((leaf, entry)) = leaf.as_ref().zip(entry.as_mut()) {
            let known = objects.file(tree, path)?;
            if keeps_modes && entry.is_file() {
                entry.mode = known.filter(|known| known.is_file()).map_or(0o100644, |known| known.mode);
            }
            if known.is_some_and(|known| known.id == entry.id) {
            } else if entry.is_file() && conversions.may_change(path, &leaf.content) {
                converted.push((path, Content::File(leaf.content.clone()), known));
                numbers.push(entries.len());
            } else {
                objects.keep(entry.id, Kind::Blob, leaf.content.clone());
            }
        }
        entries.push(entry);
    }
    for (number, id) in numbers.into_iter().zip(conversions.clean(objects, &converted)?) {
        entries[number] = entries[number].map(|entry| Entry { id, ..entry });
    }
    Ok(entries)
}
