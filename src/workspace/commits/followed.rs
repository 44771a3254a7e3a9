//! How a sandbox's history relates to the user's branch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CheckoutReader, Id, Position, StartBranch};
use crate::workspace::{WorkspaceCopy, git};

/// The most commits that each list keeps.
const MAX_KEPT: usize = 64;

/// This is a stored format, in JSON.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Followed {
    pub start: StartBranch,
    /// The user's newest commit that the sandbox's files hold. A repository with no commit has none.
    pub base: Option<Position>,
    /// The tips of the user's branch that the sandbox has been given, the latest last.
    pub tips: Vec<Position>,
    /// The branches that the sandbox's work has been applied to, each with the tip that the sandbox knows of.
    pub branches: Vec<(String, Id)>,
    /// The tips that those applies brought, and those that they made.
    pub applied: Vec<Id>,
    /// The latest `HEAD` that the sandbox has been given of each repository below the top, such as a submodule.
    pub inner_heads: BTreeMap<String, Id>,
}

impl Followed {
    /// Returns `None` for a copy that has no repository at its top.
    pub fn of(copy: &WorkspaceCopy) -> Option<Self> {
        let start =
            copy.tree.get(git::FOLDER.as_ref()).and(CheckoutReader::of(&copy.view))?.read(&[]).current;
        let (tips, inner_heads) = (copy.head.into_iter().collect(), copy.inner_heads.clone());
        Some(Self { start, base: copy.head, tips, inner_heads, ..Self::default() })
    }

    /// Returns the commits of the user's that the sandbox is known to have.
    pub fn known(&self) -> Vec<Position> {
        self.tips.iter().copied().chain(self.base).collect()
    }

    pub fn add_tip(&mut self, tip: Position) {
        self.tips.retain(|known| *known != tip);
        push(&mut self.tips, tip);
    }

    pub fn set_branch(&mut self, name: &str, tip: Id) {
        self.branches.retain(|(known, _)| known != name);
        push(&mut self.branches, (name.into(), tip));
    }

    pub fn add_applied(&mut self, commit: Id) {
        if !self.applied.contains(&commit) && !self.known().iter().any(|known| known.inside == commit) {
            push(&mut self.applied, commit);
        }
    }
}

fn push<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(MAX_KEPT));
}
