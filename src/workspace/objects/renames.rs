//! The earlier names of withheld files, whose versions are withheld as well.

use std::collections::BTreeSet;

use foldhash::HashSet;

use super::graph::{Entry, Graph, Reached};
use super::id::{Id, lines};
use crate::workspace::scratch_repository::{Failure, Outcome, ScratchRepository};

/// A file that is gone is taken for an earlier name of a withheld file if it had a withheld blob of another file's,
/// or if git finds that a commit renamed it to one. Adds its versions to `out`, and their blobs to `withheld`.
pub fn follow(
    scratch: &ScratchRepository<'_>,
    graph: &Graph,
    reached: &Reached,
    is_gone: impl Fn(usize) -> bool,
    public: &HashSet<Id>,
    out: &mut HashSet<Entry>,
    withheld: &mut BTreeSet<Id>,
) -> Outcome<()> {
    let mut compared = HashSet::default();
    let mut renames = Vec::new();
    while !withheld.is_empty() {
        let ids = HashSet::<Id>::from_iter(withheld.iter().copied());
        let same = reached.entries().filter(|entry| ids.contains(&entry.id) && !out.contains(entry));
        let mut earlier = HashSet::from_iter(same.map(|entry| entry.path));

        let targets = out.iter().filter(|entry| ids.contains(&entry.id)).map(|entry| entry.path).collect();
        let mut commits = graph.commits_that_may_rename_to(&targets, reached);
        commits.retain(|commit| compared.insert(*commit));
        renames.extend(find(scratch, graph, &commits)?);
        let to_withheld = |(_, new): &mut (usize, Entry)| out.contains(new) && ids.contains(&new.id);
        earlier.extend(renames.extract_if(.., to_withheld).map(|(old, _)| old));

        earlier.retain(|path| is_gone(*path));
        if earlier.is_empty() {
            break;
        }
        for entry in reached.entries().filter(|entry| earlier.contains(&entry.path)) {
            out.insert(*entry);
            withheld.extend((!public.contains(&entry.id)).then_some(entry.id));
        }
    }
    Ok(())
}

/// Returns the old path and the new entry of each file that these commits rename, with or without edits.
fn find(scratch: &ScratchRepository<'_>, graph: &Graph, commits: &[Id]) -> Outcome<Vec<(usize, Entry)>> {
    if commits.is_empty() {
        return Ok(Vec::new());
    }
    let command =
        ["diff-tree", "--stdin", "--no-commit-id", "-r", "-M", "--diff-filter=R", "--no-abbrev", "-z"];
    let output = match scratch.run(&command, lines(commits)) {
        // A partial clone may lack the blobs to compare.
        Err(Failure::Git(_)) if scratch.is_of_partial_clone() => Vec::new(),
        output => output?,
    };
    let fields = Vec::from_iter(output.split(|&byte| byte == 0));
    let rename = |[change, old, new]: &[&[u8]; 3]| {
        let id = Id::parse(change.split(|&byte| byte == b' ').nth(3)?)?;
        Some((graph.paths.find(old)?, Entry { id, path: graph.paths.find(new)? }))
    };
    Ok(fields.as_chunks().0.iter().filter_map(rename).collect())
}
