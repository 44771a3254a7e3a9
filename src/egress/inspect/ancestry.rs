//! Works out what a push does to a branch's history, from its pack and from this sandbox's earlier pushes.
//!
//! The server moves a ref only if the ref is at the old id that the push names, so that id can be relied on.
//! A commit is the sandbox's own on a branch only if the server reported success for the push that put it there.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

/// The most branches that are examined in one push, and that are remembered of a sandbox's pushes.
pub const MAX_BRANCHES: usize = 64;
/// The most commits that are remembered as the sandbox's own on one branch. Those nearest its tip are kept.
const MAX_OWN: usize = 1000;

/// The parents of each commit.
pub type Graph = HashMap<Arc<str>, Arc<[String]>>;

/// A branch as this sandbox's push leaves it.
#[derive(Clone)]
pub struct Branch {
    pub repository: String,
    pub name: String,
    pub tip: String,
    pub own: Graph,
}

/// The branches that a sandbox has pushed, the latest first.
#[derive(Clone, Default)]
pub struct PushHistory(VecDeque<Arc<Branch>>);

/// What a push would do to one branch.
pub struct BranchUpdate {
    /// The newest commits on the branch that are not the sandbox's own, and that the new tip is not
    /// known to descend from. The move loses nothing if this is empty.
    pub at_risk: Vec<String>,
    /// The new tip and its known ancestors. Those whose parents are unknown come first.
    pub kept: Vec<String>,
    /// How many commits of `kept` have unknown parents. The pack counts on the server to have them.
    pub prerequisites: usize,
    pub after: Branch,
}

impl PushHistory {
    pub fn record(&mut self, branch: Branch) {
        self.0.retain(|known| (&known.repository, &known.name) != (&branch.repository, &branch.name));
        self.0.push_front(branch.into());
        self.0.truncate(MAX_BRANCHES);
    }

    /// Returns the commits that later packs leave out, because the repository has them from this sandbox.
    pub fn commits_in(&self, repository: &str) -> Graph {
        let branches = self.0.iter().filter(|branch| branch.repository == repository);
        branches.flat_map(|branch| branch.own.clone()).collect()
    }

    pub fn plan(
        &self,
        repository: &str,
        name: &str,
        old: Option<&str>,
        new: &str,
        graph: &Graph,
    ) -> BranchUpdate {
        // Once someone else has moved the branch, all of it is theirs.
        let earlier = self.0.iter().find(|branch| {
            branch.repository == repository && branch.name == name && Some(branch.tip.as_str()) == old
        });
        let own = |id: &str| earlier.and_then(|branch| branch.own.get(id));
        let mut foreign = old.map(|old| ancestors(old, own)).unwrap_or_default();
        foreign.retain(|id| own(id).is_none());

        let mut kept = ancestors(new, |id| graph.get(id));
        let is_kept = HashSet::<&str>::from_iter(kept.iter().copied());
        let at_risk = foreign.iter().filter(|id| !is_kept.contains(*id)).map(|&id| id.into()).collect();
        kept.sort_by_key(|id| graph.contains_key(*id));

        let foreign = HashSet::<&str>::from_iter(foreign);
        let added = ancestors(new, |id| graph.get(id).filter(|_| !foreign.contains(id)));
        let added =
            added.into_iter().filter(|id| !foreign.contains(id)).filter_map(|id| graph.get_key_value(id));
        let own = added.take(MAX_OWN).map(|(id, parents)| (id.clone(), parents.clone())).collect();
        BranchUpdate {
            at_risk,
            prerequisites: kept.partition_point(|id| !graph.contains_key(*id)),
            kept: kept.into_iter().take(MAX_OWN).map(String::from).collect(),
            after: Branch { repository: repository.into(), name: name.into(), tip: new.into(), own },
        }
    }
}

/// Returns a commit and each ancestor that `parents` leads to, the nearest first.
fn ancestors<'a>(start: &'a str, parents: impl Fn(&str) -> Option<&'a Arc<[String]>>) -> Vec<&'a str> {
    let mut found = vec![start];
    let mut seen = HashSet::from([start]);
    let mut next = 0;
    while let Some(&id) = found.get(next) {
        let of_this = parents(id).into_iter().flat_map(|parents| parents.iter().map(String::as_str));
        found.extend(of_this.filter(|parent| seen.insert(*parent)));
        next += 1;
    }
    found
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each word is a commit of one letter, followed by its parents.
    fn graph(words: &str) -> Graph {
        let commit = |word: &str| (word[..1].into(), word[1..].chars().map(String::from).collect());
        words.split_whitespace().map(commit).collect()
    }

    fn push(pushed: &mut PushHistory, old: &str, new: &str, pack: &str) -> String {
        let known = pushed.commits_in("r").into_iter().chain(graph(pack)).collect();
        let planned = pushed.plan("r", "main", Some(old), new, &known);
        pushed.record(planned.after);
        planned.at_risk.concat()
    }

    #[test]
    fn only_the_sandboxs_own_commits_may_be_replaced() {
        let pushed = &mut PushHistory::default();
        assert_eq!(push(pushed, "a", "c", "cb ba"), "");
        assert_eq!(push(pushed, "c", "d", "db"), "");
        assert_eq!(push(pushed, "d", "a", ""), "");
        assert_eq!(push(pushed, "x", "e", "ea"), "x");
    }

    #[test]
    fn a_commit_does_not_become_the_sandboxs_own_by_being_in_its_pack() {
        let pushed = &mut PushHistory::default();
        assert_eq!(push(pushed, "b", "c", "cba ba a"), "");
        assert_eq!(push(pushed, "c", "d", "da"), "b");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Commit `n` has parents among those below it. The branch begins at one commit of someone else's.
        #[test]
        fn no_series_of_unasked_pushes_loses_what_the_branch_had(
            parents in prop::collection::vec(any::<u16>(), 10),
            first in 0..10_usize,
            pushes in prop::collection::vec((0..10_usize, any::<u16>()), 1..12),
        ) {
            let commit = |n: usize| {
                (n.to_string().into(), (0..n).filter(|bit| parents[n] >> bit & 1 == 1).map(|bit| bit.to_string()).collect())
            };
            let whole: Graph = (0..10).map(commit).collect();
            let mut pushed = PushHistory::default();
            let mut tip = first.to_string();
            let first = first.to_string();
            for (new, in_pack) in pushes {
                let mut known = pushed.commits_in("r");
                known.extend((0..10).filter(|bit| in_pack >> bit & 1 == 1).map(commit));
                let planned = pushed.plan("r", "main", Some(&tip), &new.to_string(), &known);
                if planned.at_risk.is_empty() {
                    tip = new.to_string();
                    pushed.record(planned.after);
                    prop_assert!(ancestors(&tip, |id| whole.get(id)).contains(&first.as_str()));
                }
            }
        }
    }
}
