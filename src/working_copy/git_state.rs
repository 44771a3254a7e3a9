//! What is known of both sides' git only while a sandbox runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use crate::api::Result;
use crate::wire::Stamp;
use crate::workspace::commits::{CheckoutReader, Commits, Id, Position, Refs, Version};
use crate::workspace::{Leaf, Tree, Withheld, is_same, merge};

/// The sandbox's `HEAD` and index, as its files show them. Reading those starts no process.
#[derive(Clone, Default, PartialEq)]
pub struct Head {
    /// There is none without a repository, or before its first commit.
    pub commit: Option<Id>,
    /// The ref that is checked out, unless `HEAD` is detached.
    pub branch: Option<String>,
    pub is_in_operation: bool,
    pub index: Option<Stamp>,
}

/// What was last learnt of the sandbox's repository, so that `apply` need not ask again after `changes`.
#[derive(Default)]
pub struct Known {
    pub commits: Option<(Refs, Arc<Commits>)>,
    /// The files that the index has beyond the base.
    pub added: Vec<PathBuf>,
    /// The index and the base that those were read for.
    pub added_for: (Option<Stamp>, Option<Id>),
}

/// What is known of the user's checkout only while the sandbox runs.
#[derive(Default)]
pub struct Following {
    pub reader: Option<CheckoutReader>,
    /// Where the user is, while their folder does not show the start branch.
    pub absence: Option<String>,
    /// The tips of the user's that have been dealt with, whether or not they could be brought in.
    pub offered: BTreeMap<Option<String>, Id>,
    /// The same for the `HEAD` of each submodule.
    pub offered_inner: BTreeMap<String, Id>,
    /// The sandbox's `HEAD` when its base was last worked out.
    pub judged: Option<Head>,
    /// The sandbox has yet to be moved to the latest tip, if it has no commit of its own.
    pub is_move_due: bool,
    /// The tracked files that the latest tip has, and the sandbox must not miss.
    pub absent: Withheld,
    pub held: HeldFiles,
}

impl Following {
    pub fn of(reader: Option<CheckoutReader>) -> Self {
        Self { reader, ..Self::default() }
    }
}

/// The files that stay without the user's newer commits.
#[derive(Clone, Default)]
pub struct HeldFiles {
    /// The sandbox's base and the user's tip, between which these files differ.
    pub between: Option<(Position, Position)>,
    pub files: Vec<HeldFile>,
    /// What the agent has been told.
    pub note: Option<String>,
}

#[derive(Clone)]
pub struct HeldFile {
    pub path: PathBuf,
    /// The file without the newer commits.
    pub kept: Option<Leaf>,
    pub at_tip: Version,
}

impl HeldFiles {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Returns the user's files without their newer commits. `seen` is what was returned last. It blocks.
    pub fn take_out_of(&self, files: &Tree, seen: &Tree) -> Result<Tree> {
        let mut tree = files.clone();
        for HeldFile { path, kept, at_tip } in &self.files {
            let merged = at_tip
                .as_ref()
                .map(|at_tip| merge(at_tip.as_ref(), kept.as_ref(), files.leaf(path)))
                .transpose()?;
            let known = seen.leaf(path);
            let is_new = |merged: &Option<Leaf>| !is_same(merged.as_ref(), known);
            tree.set_leaf(path, merged.flatten().filter(is_new).unwrap_or(known.cloned()));
            for folder in path.ancestors().skip(1).filter(|folder| seen.get(folder).is_none()) {
                if tree.get(folder).and_then(|node| node.folder()).is_some_and(|inner| inner.nodes.is_empty())
                {
                    tree.set(folder, None);
                }
            }
        }
        Ok(tree)
    }
}
