//! Finds which objects a repository's roots reach, and every path at which each blob has ever been.
//!
//! Each commit is compared with its parents once. A later copy reads only the commits that are new.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::id::{Id, lines};
use super::roots::{Origin, Roots};
use crate::util::lock;
use crate::workspace::scratch_repository::{Failure, Outcome, ScratchRepository};

/// The most commits in a repository. The daemon holds about a kilobyte for each.
const MAX_COMMITS: usize = 2_000_000;
/// The fewest and the most commits that one process compares.
const BATCH: (usize, usize) = (200, 5000);

/// A blob at a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub id: Id,
    /// The path's number among the [`Paths`].
    pub path: usize,
}

/// Every file's path that has been seen, each with a number that never changes.
#[derive(Default, Serialize, Deserialize)]
pub struct Paths {
    list: Vec<Box<[u8]>>,
    numbers: HashMap<Box<[u8]>, usize>,
}

impl Paths {
    fn number(&mut self, path: &[u8]) -> usize {
        self.numbers.get(path).copied().unwrap_or_else(|| {
            let path = Box::<[u8]>::from(path);
            self.numbers.insert(path.clone(), self.list.len());
            self.list.push(path);
            self.list.len() - 1
        })
    }

    pub fn find(&self, path: &[u8]) -> Option<usize> {
        self.numbers.get(path).copied()
    }

    pub fn get(&self, number: usize) -> &Path {
        OsStr::from_bytes(&self.list[number]).as_ref()
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }
}

/// Trees, and blobs at their paths.
#[derive(Default, Serialize, Deserialize)]
struct Listing {
    trees: Vec<Id>,
    blobs: Vec<Entry>,
}

impl Listing {
    fn add(&mut self, mode: &[u8], id: Id, path: &[u8], paths: &mut Paths) {
        match mode {
            // A deletion, or a submodule's commit.
            b"000000" | b"160000" => {}
            b"040000" => self.trees.push(id),
            _ => self.blobs.push(Entry { id, path: paths.number(path) }),
        }
    }

    fn parse(output: &[u8], paths: &mut Paths) -> Self {
        let mut listing = Self::default();
        for (mode, id, path) in records(output) {
            listing.add(mode, id, path, paths);
        }
        listing
    }
}

/// Reads modes, ids and paths from the output of `git ls-tree -z` or `git ls-files -z --stage`.
pub fn records(output: &[u8]) -> impl Iterator<Item = (&[u8], Id, &[u8])> {
    output.split(|&byte| byte == 0).filter_map(|record| {
        let tab = memchr::memchr(b'\t', record)?;
        let mut words = record[..tab].split(|&byte| byte == b' ');
        Some((words.next()?, words.find_map(Id::parse)?, &record[tab + 1..]))
    })
}

#[derive(Serialize, Deserialize)]
struct Commit {
    parents: Vec<Id>,
    /// What the commit has that none of its parents has at the same path.
    added: Listing,
    /// The paths that the commit creates, if it has one parent and also deletes a file.
    rename_targets: Vec<usize>,
}

#[derive(Default)]
pub struct Reached {
    pub objects: HashSet<Id>,
    pub committed: HashSet<Entry>,
    /// None of these is in `committed`.
    pub uncommitted: HashSet<Entry>,
    pub converted: HashSet<Entry>,
    /// The index's entries, which are in `committed` or `uncommitted` too.
    pub indexed: HashSet<Entry>,
    pub conflicted: Vec<Entry>,
    /// The paths that a commit of the current branch has had.
    pub on_branch: HashSet<usize>,
}

impl Reached {
    /// Adds a listing. What is committed must be added first.
    fn add(&mut self, origin: Origin, Listing { trees, blobs }: &Listing) {
        self.objects.extend(trees.iter().chain(blobs.iter().map(|entry| &entry.id)));
        match origin {
            Origin::Committed => self.committed.extend(blobs),
            Origin::Uncommitted => {
                self.uncommitted.extend(blobs.iter().filter(|entry| !self.committed.contains(entry)))
            }
            Origin::Converted => self.converted.extend(blobs),
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.committed.iter().chain(&self.uncommitted)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Graph {
    pub paths: Paths,
    /// With each commit, the map has all of that commit's ancestors.
    commits: HashMap<Id, Commit>,
    tips: Vec<Id>,
    /// The `shallow` file that the commits were read under.
    shallow: Vec<u8>,
}

impl Graph {
    pub fn commit_count(&self) -> usize {
        self.commits.len()
    }

    /// Returns the commits that may have renamed a file to one of these paths.
    pub fn commits_that_may_rename_to(&self, targets: &HashSet<usize>, reached: &Reached) -> Vec<Id> {
        let creates = |commit: &Commit| commit.rename_targets.iter().any(|path| targets.contains(path));
        let commits =
            self.commits.iter().filter(|(id, commit)| creates(commit) && reached.objects.contains(id));
        commits.map(|(id, _)| *id).collect()
    }

    pub fn reach(
        &mut self,
        scratch: &ScratchRepository<'_>,
        roots: &Roots,
        shallow: Vec<u8>,
    ) -> Outcome<Reached> {
        if self.shallow != shallow {
            (self.commits, self.tips, self.shallow) = (HashMap::default(), Vec::new(), shallow);
        }
        self.read_new_commits(scratch, roots.commits.iter().map(|(_, id)| *id).collect())?;
        let mut reached = Reached::default();
        let head = roots.head.map(|id| (Origin::Committed, id)).filter(|head| roots.commits.contains(head));
        for (origin, tip) in head.iter().chain(&roots.commits) {
            let mut pending = vec![*tip];
            while let Some(id) = pending.pop() {
                if reached.objects.insert(id) {
                    let commit = self.commits.get(&id).ok_or_else(|| Failure::unexpected("rev-list"))?;
                    reached.add(*origin, &commit.added);
                    pending.extend(&commit.parents);
                }
            }
            if Some(*tip) == roots.head && reached.on_branch.is_empty() {
                reached.on_branch = reached.committed.iter().map(|entry| entry.path).collect();
            }
        }
        self.add_trees_and_index(scratch, roots, reached)
    }

    /// Does as [`Self::reach`] for a clone whose commits cannot all be compared. Git then gives one path for each blob
    /// that is there.
    pub fn reach_without_all_trees(
        &mut self,
        scratch: &ScratchRepository<'_>,
        roots: &Roots,
    ) -> Outcome<Reached> {
        let mut reached = Reached::default();
        for origin in [Origin::Committed, Origin::Uncommitted, Origin::Converted] {
            let tips = roots.commits.iter().filter(|(found, _)| *found == origin).map(|(_, id)| id);
            let named =
                scratch.run(&["rev-list", "--objects", "--missing=allow-any", "--stdin"], lines(tips))?;
            let typed = scratch
                .run(&["cat-file", "--buffer", "--batch-check=%(objectname) %(objecttype) %(rest)"], named)?;
            let mut listing = Listing::default();
            for line in typed.split(|&byte| byte == b'\n') {
                let mut words = line.splitn(3, |&byte| byte == b' ');
                match (words.next().and_then(Id::parse), words.next(), words.next()) {
                    (Some(id), Some(b"blob"), Some(path)) => {
                        listing.add(b"100644", id, path, &mut self.paths)
                    }
                    (Some(id), ..) => listing.trees.push(id),
                    _ => {}
                }
            }
            reached.add(origin, &listing);
        }
        reached.on_branch = reached.committed.iter().map(|entry| entry.path).collect();
        self.add_trees_and_index(scratch, roots, reached)
    }

    fn add_trees_and_index(
        &mut self,
        scratch: &ScratchRepository<'_>,
        roots: &Roots,
        mut reached: Reached,
    ) -> Outcome<Reached> {
        reached.objects.extend(roots.trees.iter().chain(&roots.blobs));
        for tree in &roots.trees {
            let listed = scratch.run(&["ls-tree", "-r", "-t", "-z", &tree.to_string()], "")?;
            reached.add(Origin::Uncommitted, &Listing::parse(&listed, &mut self.paths));
        }
        let listed = scratch.run(&["ls-files", "-z", "--stage", "--resolve-undo"], "")?;
        let is_conflicted =
            |record: &&[u8]| memchr::memchr(b'\t', record).is_some_and(|tab| !record[..tab].ends_with(b" 0"));
        let conflicted = listed.split(|&byte| byte == 0).filter(is_conflicted);
        reached.conflicted =
            conflicted.flat_map(|record| Listing::parse(record, &mut self.paths).blobs).collect();
        let index = Listing::parse(&listed, &mut self.paths);
        reached.add(Origin::Uncommitted, &index);
        reached.indexed = index.blobs.into_iter().collect();
        Ok(reached)
    }

    fn read_new_commits(&mut self, scratch: &ScratchRepository<'_>, tips: Vec<Id>) -> Outcome<()> {
        let new =
            Vec::from_iter(tips.iter().filter(|tip| !self.commits.contains_key(tip)).map(Id::to_string));
        if new.is_empty() {
            return Ok(());
        }
        let limit = format!("--max-count={}", MAX_COMMITS + 1);
        let listed = scratch.run_on_lines(
            &["rev-list", "--ignore-missing", &limit, "--format=%T %P", "--stdin"],
            new.into_iter().chain(self.tips.iter().map(|tip| format!("^{tip}"))),
        )?;
        if self.commits.len() + listed.len() / 2 > MAX_COMMITS {
            return Err(Failure::Git(format!(
                "it has over {MAX_COMMITS} commits, and only a shallow clone of it can be copied"
            )));
        }
        let size = (listed.len() / 2 / rayon::current_num_threads() + 1).clamp(BATCH.0, BATCH.1);
        let paths = Mutex::new(&mut self.paths);
        let batches: Outcome<Vec<_>> =
            listed.par_chunks(size * 2).map(|listed| compare(scratch, listed, &paths)).collect();
        self.commits.extend(batches?.into_iter().flatten());
        self.tips = tips;
        Ok(())
    }
}

/// Compares commits with their parents. `listed` has two lines for each commit: `commit` and its id, then its tree and
/// its parents.
fn compare(
    scratch: &ScratchRepository<'_>,
    listed: &[String],
    paths: &Mutex<&mut Paths>,
) -> Outcome<Vec<(Id, Commit)>> {
    let commit = |pair: &[String]| {
        let mut ids = pair.iter().flat_map(|line| line.split(' ')).filter_map(Id::parse);
        let id = ids.next()?;
        let tree = ids.next()?;
        let added = Listing { trees: vec![tree], blobs: Vec::new() };
        Some((id, Commit { parents: ids.collect(), added, rename_targets: Vec::new() }))
    };
    let commits: Option<Vec<_>> = listed.chunks(2).map(commit).collect();
    let mut commits = commits.ok_or_else(|| Failure::unexpected("rev-list"))?;
    let command = [
        "diff-tree",
        "--stdin",
        "--always",
        "--root",
        "-r",
        "-t",
        "-c",
        "--raw",
        "--no-renames",
        "--no-abbrev",
        "-z",
    ];
    let output = scratch.run(&command, lines(commits.iter().map(|(id, _)| id)))?;
    read_changes(&output, &mut commits, &mut lock(paths)).ok_or_else(|| Failure::unexpected("diff-tree"))?;
    Ok(commits)
}

/// Parses the output of `git diff-tree`. A change has a colon for each parent, the parents' modes and its own, their
/// ids and its own, and then its path.
fn read_changes(output: &[u8], commits: &mut [(Id, Commit)], paths: &mut Paths) -> Option<()> {
    let mut fields = output.split(|&byte| byte == 0).peekable();
    for (id, commit) in commits {
        (Id::parse(fields.next()?)? == *id).then_some(())?;
        let mut deletes = false;
        while let Some(change) = fields.next_if(|field| field.starts_with(b":")) {
            let parents = change.iter().take_while(|&&byte| byte == b':').count();
            let mut words = change.split(|&byte| byte == b' ');
            let mode = words.nth(parents)?;
            let id = Id::parse(words.nth(parents)?)?;
            let known = commit.added.blobs.len();
            commit.added.add(mode, id, fields.next()?, paths);
            match words.next()? {
                b"A" => commit.rename_targets.extend(commit.added.blobs.get(known).map(|entry| entry.path)),
                status => deletes |= status == b"D",
            }
        }
        if !deletes {
            commit.rename_targets = Vec::new();
        }
    }
    Some(())
}
