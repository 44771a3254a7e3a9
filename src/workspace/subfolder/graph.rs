//! Finds which commits change a folder, and how they descend from each other. The result agrees with `git log --
//! folder`.

use std::collections::BTreeSet;

/// A commit of the whole repository. Commits are numbered newest first, and `HEAD` is number 0.
pub struct Commit {
    pub parents: Vec<usize>,
    /// The id of the folder's tree, if the commit has the folder.
    pub tree: Option<String>,
}

/// A commit of the folder's own history.
#[derive(Debug, PartialEq)]
pub struct Kept {
    pub number: usize,
    pub parents: Vec<usize>,
    /// The limit has left out a parent.
    pub has_lost_parents: bool,
}

/// Returns the newest `limit` commits that change the folder. Parents come before their children, so the tip is last.
pub fn simplify(commits: &[Commit], limit: usize) -> Vec<Kept> {
    let order = parents_first(commits);
    // For each commit, the kept commit that last changed the folder.
    let mut latest_change: Vec<Option<usize>> = vec![None; commits.len()];
    let mut kept_parents = vec![Vec::new(); commits.len()];
    for &number in &order {
        let Commit { parents, tree } = &commits[number];
        if let Some(&same) = parents.iter().find(|&&parent| commits[parent].tree == *tree) {
            latest_change[number] = latest_change[same];
        } else if tree.is_some() || !parents.is_empty() {
            latest_change[number] = Some(number);
            for parent in parents.iter().filter_map(|&parent| latest_change[parent]) {
                if !kept_parents[number].contains(&parent) {
                    kept_parents[number].push(parent);
                }
            }
        }
    }

    let mut chosen = BTreeSet::new();
    let mut candidates = BTreeSet::from_iter(latest_change.first().copied().flatten());
    while let Some(newest) = candidates.pop_first().filter(|_| chosen.len() < limit) {
        chosen.insert(newest);
        candidates.extend(kept_parents[newest].iter().filter(|parent| !chosen.contains(*parent)));
    }
    let keep = |number: usize| {
        let parents =
            Vec::from_iter(kept_parents[number].iter().copied().filter(|parent| chosen.contains(parent)));
        Kept { number, has_lost_parents: parents.len() < kept_parents[number].len(), parents }
    };
    order.into_iter().filter(|number| chosen.contains(number)).map(keep).collect()
}

/// Orders the commits with parents before their children. Dates do not give this order, since a commit may be dated
/// before its parent.
fn parents_first(commits: &[Commit]) -> Vec<usize> {
    let mut order = Vec::new();
    let mut is_seen = vec![false; commits.len()];
    let mut path = Vec::from_iter(commits.first().map(|head| (0, head.parents.iter())));
    while let Some((number, parents)) = path.last_mut() {
        match parents.find(|&&parent| !is_seen[parent]) {
            Some(&parent) => {
                is_seen[parent] = true;
                path.push((parent, commits[parent].parents.iter()));
            }
            None => {
                order.push(*number);
                path.pop();
            }
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An empty tree id stands for a commit without the folder.
    fn simplified(commits: &[(&str, &[usize])], limit: usize) -> Vec<(usize, Vec<usize>)> {
        let commit = |(tree, parents): &(&str, &[usize])| Commit {
            parents: parents.to_vec(),
            tree: (!tree.is_empty()).then(|| tree.to_string()),
        };
        let kept = simplify(&Vec::from_iter(commits.iter().map(commit)), limit);
        kept.into_iter().map(|kept| (kept.number, kept.parents)).collect()
    }

    #[test]
    fn a_merge_stays_only_if_it_differs_from_every_parent() {
        let both = simplified(&[("d", &[1, 2]), ("b", &[3]), ("c", &[3]), ("a", &[4]), ("", &[])], 9);
        assert_eq!(both, [(3, vec![]), (1, vec![3]), (2, vec![3]), (0, vec![1, 2])]);
        let one = simplified(&[("c", &[1, 2]), ("a", &[3]), ("c", &[3]), ("a", &[])], 9);
        assert_eq!(one, [(3, vec![]), (2, vec![3])]);
    }

    #[test]
    fn the_limit_keeps_the_newest() {
        assert_eq!(simplified(&[("c", &[1]), ("b", &[2]), ("a", &[])], 2), [(1, vec![]), (0, vec![1])]);
    }
}
