//! The objects of a repository that borrows from another, as after `git clone --reference` or `--shared`.
//!
//! The copy gets packs of what its own refs, stash and index reach, and never the rest of the other
//! repository. Those refs are read from the copy, which holds no links, so none can be the other repository's.

use std::collections::BTreeSet;
use std::path::Path;

use super::git::Repository;
use super::scratch_repository::{Outcome, ScratchRepository, Tools, objects_of};
use super::{Blob, Leaf, Node, Tree};

/// Each move of a ref adds a pack. At this many, all is packed afresh.
const MAX_PACKS: usize = 32;

/// The files of an operation in progress that name objects.
#[rustfmt::skip]
const OPERATION_FILES: [&str; 13] = [
    "ORIG_HEAD", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "sequencer/head",
    "rebase-merge/onto", "rebase-merge/orig-head", "rebase-merge/autostash", "rebase-merge/amend",
    "rebase-apply/onto", "rebase-apply/orig-head", "rebase-apply/autostash",
];
/// The parts of a `.git` that have no bearing on what is reachable.
const UNRELATED: [&str; 4] = ["config", "info", "lfs", "rr-cache"];

#[derive(Clone, Default)]
pub struct ReachableObjects {
    /// The refs and the index that they were packed for.
    roots: Tree,
    /// All that these objects reach is in `packs`.
    tips: BTreeSet<String>,
    packs: Vec<Tree>,
    /// The copy's `objects` folder, which also holds what is staged.
    pub objects: Tree,
}

impl ReachableObjects {
    /// `copy` is the copy's `.git`, without objects. No process starts if its refs and index are those of `old`.
    pub fn of(repository: &Repository, copy: &Tree, old: Option<&Self>, tools: Tools<'_>) -> Outcome<Self> {
        let mut roots = copy.clone();
        UNRELATED.iter().for_each(|part| roots.set(part.as_ref(), None));
        if let Some(old) = old.filter(|old| has_same_files(&old.roots, &roots)) {
            return Ok(old.clone());
        }
        let scratch = ScratchRepository::new(repository, tools)?;
        scratch.write("".as_ref(), &Node::Folder(roots.clone()))?;
        scratch.write("config".as_ref(), &Node::Leaf(file(repository.config.storage_formats())))?;
        scratch.borrow_objects()?;

        // A deeper history, or a partial clone's later fetch, adds objects beneath the tips that are packed.
        let is_partial = repository.config.is_partial_clone();
        let is_extensible = |old: &&Self| {
            let shallow = Path::new("shallow");
            !is_partial
                && old.packs.len() < MAX_PACKS
                && super::is_same(old.roots.leaf(shallow), roots.leaf(shallow))
        };
        let Self { mut tips, mut packs, .. } = old.filter(is_extensible).cloned().unwrap_or_default();
        let tolerance = if is_partial { "--missing=allow-any" } else { "--missing=error" };
        let current = tips_of(&scratch, &roots)?;
        let mut revisions = Vec::from_iter(current.difference(&tips).cloned());
        if !revisions.is_empty() {
            revisions.extend(existing(&scratch, &tips)?.iter().map(|tip| format!("^{tip}")));
            packs.push(scratch.pack(&[tolerance], &revisions)?);
            tips.extend(current);
        }
        let committed =
            Vec::from_iter(existing(&scratch, ["HEAD^{tree}"])?.iter().map(|tree| format!("^{tree}")));
        let staged = scratch.pack(&[tolerance, "--indexed-objects"], &committed)?;
        let mut objects = objects_of(packs.iter().chain([&staged]));
        if is_partial {
            mark_as_promisor_packs(&mut objects, packs.iter().chain([&staged]));
        }
        Ok(Self { roots, tips, packs, objects })
    }
}

fn file(content: impl AsRef<[u8]>) -> Leaf {
    Leaf::file(Blob::of(content), 0o644)
}

/// The objects that the refs, the stash and any operation in progress name.
fn tips_of(scratch: &ScratchRepository<'_>, roots: &Tree) -> Outcome<BTreeSet<String>> {
    let mut names = scratch.run_on_lines(&["rev-list", "--no-walk", "--all", "--reflog"], [""; 0])?;
    names.extend(scratch.run_on_lines(&["for-each-ref", "--format=%(objectname)"], [""; 0])?);
    for leaf in OPERATION_FILES.iter().filter_map(|path| roots.leaf(path.as_ref())) {
        let content = leaf.content.start().unwrap_or_default();
        // A shorter id could be a guess at an object of the other repository.
        let is_whole_id = |line: &&str| {
            line.len() == scratch.id_length() && line.bytes().all(|byte| byte.is_ascii_hexdigit())
        };
        names.extend(String::from_utf8_lossy(&content).lines().filter(is_whole_id).map(String::from));
    }
    existing(scratch, names)
}

/// The ids of those objects that are there.
fn existing(
    scratch: &ScratchRepository<'_>,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Outcome<BTreeSet<String>> {
    let answers = scratch.run_on_lines(&["cat-file", "--buffer", "--batch-check=%(objectname)"], names)?;
    Ok(answers.into_iter().filter(|answer| !answer.contains(' ')).collect())
}

/// Git accepts that an object is missing only if a pack with such a mark names it.
fn mark_as_promisor_packs<'a>(objects: &mut Tree, packs: impl Iterator<Item = &'a Tree>) {
    for name in packs.flat_map(|pack| pack.nodes.keys()) {
        objects.set_leaf(&Path::new("pack").join(name).with_extension("promisor"), Some(file("")));
    }
}

fn has_same_files(one: &Tree, other: &Tree) -> bool {
    one.nodes.keys().eq(other.nodes.keys())
        && one.nodes.values().zip(other.nodes.values()).all(|pair| match pair {
            (Node::Leaf(one), Node::Leaf(other)) => one.content.equals(&other.content),
            (Node::Folder(one), Node::Folder(other)) => has_same_files(one, other),
            _ => false,
        })
}
