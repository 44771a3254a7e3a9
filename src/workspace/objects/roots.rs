//! The objects that a copy's refs, stash and operation in progress name.

use std::collections::BTreeSet;

use super::id::Id;
use crate::workspace::Tree;
use crate::workspace::scratch_repository::{Outcome, ScratchRepository};

/// The files of an operation in progress that name commits.
#[rustfmt::skip]
const OPERATION_FILES: [&str; 11] = [
    "ORIG_HEAD", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "sequencer/head",
    "rebase-merge/onto", "rebase-merge/orig-head", "rebase-merge/amend", "rebase-apply/onto", "rebase-apply/orig-head",
];
const STASH_FILES: [&str; 3] = ["logs/refs/stash", "rebase-merge/autostash", "rebase-apply/autostash"];

/// How far what a ref reaches is meant to be shared.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Committed,
    /// A stash, or some tool's record of the working tree, which may hold any file.
    Uncommitted,
    /// Git's cache of files as `textconv` shows them, where transcrypt keeps decrypted text.
    Converted,
}

impl Origin {
    fn of(reference: &str) -> Self {
        let is_under = |folders: &[&str]| folders.iter().any(|folder| reference.starts_with(folder));
        if is_under(&["refs/notes/textconv/"]) {
            Self::Converted
        } else if is_under(&["refs/heads/", "refs/tags/", "refs/remotes/", "refs/notes/"]) {
            Self::Committed
        } else {
            Self::Uncommitted
        }
    }
}

#[derive(Default)]
pub struct Roots {
    /// The commits, with those of [`Origin::Committed`] first.
    pub commits: BTreeSet<(Origin, Id)>,
    pub head: Option<Id>,
    pub trees: BTreeSet<Id>,
    pub blobs: BTreeSet<Id>,
    /// Each annotated tag, with the object that it leads to.
    tags: BTreeSet<(Id, Id)>,
}

impl Roots {
    /// Finds the roots of a `.git`. A ref to an object that is missing reaches nothing.
    pub fn of(scratch: &ScratchRepository<'_>, git_folder: &Tree) -> Outcome<Self> {
        let mut names = vec![(Origin::Committed, "HEAD".to_owned())];
        for line in scratch.run_on_lines(&["for-each-ref", "--format=%(objectname) %(refname)"], [""; 0])? {
            names.extend(line.split_once(' ').map(|(id, reference)| (Origin::of(reference), id.to_owned())));
        }
        for (origin, files) in
            [(Origin::Committed, &OPERATION_FILES[..]), (Origin::Uncommitted, &STASH_FILES)]
        {
            for leaf in files.iter().filter_map(|path| git_folder.leaf(path.as_ref())) {
                let content = leaf.content.read_start().unwrap_or_default();
                // A reflog's line begins with the old id and the new one.
                let words = content
                    .split(|&byte| byte == b'\n')
                    .flat_map(|line| line.split(|&byte| byte == b' ').take(2));
                names.extend(words.filter_map(Id::parse).map(|id| (origin, id.to_string())));
            }
        }
        let questions = names.iter().map(|(_, name)| format!("{name}^{{}}"));
        let answers = scratch.run_on_lines(&["cat-file", "--buffer", "--batch-check"], questions)?;
        let mut roots = Self::default();
        for ((origin, name), answer) in names.iter().zip(&answers) {
            let mut words = answer.split(' ');
            let Some(id) = words.next().and_then(Id::parse) else { continue };
            if name == "HEAD" {
                roots.head = Some(id);
            }
            match words.next() {
                Some("commit") => roots.commits.insert((*origin, id)),
                Some("tree") => roots.trees.insert(id),
                _ => roots.blobs.insert(id),
            };
            roots.tags.extend(Id::parse(name).filter(|tag| *tag != id).map(|tag| (tag, id)));
        }
        Ok(roots)
    }

    /// Returns the tags' own objects, and all that the index names, with the trees that it has cached.
    pub fn tags_and_indexed_objects(&self, scratch: &ScratchRepository<'_>) -> Outcome<Vec<Id>> {
        let listed = scratch.run_on_lines(
            &[
                "rev-list",
                "--objects",
                "--no-object-names",
                "--missing=allow-any",
                "--indexed-objects",
                "--stdin",
            ],
            self.tags.iter().map(|(tag, target)| format!("{tag}\n^{target}")),
        )?;
        Ok(listed.iter().filter_map(Id::parse).collect())
    }
}
