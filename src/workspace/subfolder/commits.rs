//! The commits that change a folder, written anew with that folder as their root.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::graph::{self, Commit, Kept};
use crate::workspace::git::Repository;
use crate::workspace::scratch_repository::{Failure, Outcome, ScratchRepository, next_object};
use crate::workspace::{Blob, Leaf, Node, Tree, host_file};

/// The most commits that a folder's history has.
const MAX_COMMITS: usize = 1000;
/// The most commits of the whole repository that are searched for them.
const MAX_SEARCHED: usize = 20_000;

/// A commit whose parents are unknown may be about anything, so its author and message stay outside.
const CUT_AUTHOR: &str = "Fumehood <history@sandbox.invalid>";
const CUT_MESSAGE: &str = "Add the folder as it was where this history begins\n";

#[derive(Clone, Default)]
pub struct Commits {
    /// The newest commit. There is none if no commit has ever had the folder.
    pub tip: Option<String>,
    /// The tip's tree, unless that is empty.
    pub tree: Option<String>,
    /// The commits at which the history is cut off.
    pub shallow: Vec<String>,
    pub pack: Tree,
    /// Why the history is cut off.
    pub warning: Option<String>,
}

/// The searched part of the repository's history.
struct Search {
    ids: Vec<String>,
    commits: Vec<Commit>,
    /// The numbers of the commits whose parents are unknown.
    cuts: HashSet<usize>,
}

impl Commits {
    /// Rewrites the folder's history. `prefix` is the folder's path from the top, and `head` is the id of the
    /// repository's `HEAD`.
    pub fn of(
        repository: &Repository,
        prefix: &Path,
        head: &str,
        scratch: &ScratchRepository<'_>,
    ) -> Outcome<Self> {
        let shallow = host_file::read_list(&repository.shared, "shallow").unwrap_or_default();
        scratch.write("shallow".as_ref(), &Node::Leaf(Leaf::file(Blob::of(&shallow), 0o644)))?;
        // Where trees may be missing, a commit that lacks the folder cannot be told from one that has it.
        let limit = if repository.config.may_lack_trees() { 0 } else { MAX_SEARCHED };
        let search = Search::new(scratch, prefix, head, &String::from_utf8_lossy(&shallow), limit)?;
        let partial = "git has only the folder's latest commit, because the repository is a partial clone that lacks older files. The user can fetch them by running `git log -p .` in the folder";
        let (commits, cause) = match search.rewrite(scratch, MAX_COMMITS) {
            Err(Failure::Git(_)) if repository.config.is_partial_clone() => {
                (search.rewrite(scratch, 1)?, partial.to_owned())
            }
            commits if limit == 0 => (
                commits?,
                "git has only the folder's latest state, because the repository is a partial clone that lacks older trees. Read older commits on the host".to_owned(),
            ),
            commits if !shallow.is_empty() && search.ids.len() < MAX_SEARCHED => (
                commits?,
                format!("the folder's history is shallow: it ends where the host's shallow clone does, or at {MAX_COMMITS} commits. The user can run `git fetch --unshallow`"),
            ),
            commits => (
                commits?,
                format!("the folder's history is shallow: it has at most {MAX_COMMITS} commits, from the repository's latest {MAX_SEARCHED}. The whole repository has the rest"),
            ),
        };
        Ok(Self { warning: (!commits.shallow.is_empty()).then_some(cause), ..commits })
    }
}

impl Search {
    fn new(
        scratch: &ScratchRepository<'_>,
        prefix: &Path,
        head: &str,
        shallow: &str,
        limit: usize,
    ) -> Outcome<Self> {
        if prefix.as_os_str().as_bytes().iter().any(u8::is_ascii_control) {
            return Err(Failure::Git("the folder's path holds a control character. Rename it".into()));
        }
        let lines = scratch
            .run_on_lines(&["rev-list", "--parents", &format!("--max-count={limit}"), "--stdin"], [head])?;
        let listed = Vec::from_iter(lines.iter().map(|line| Vec::from_iter(line.split(' '))));
        let mut ids = Vec::new();
        let mut numbers = HashMap::new();
        let searched = listed.iter().map(|words| words[0]);
        for id in [head].into_iter().chain(searched).chain(listed.iter().flatten().copied()) {
            numbers.entry(id).or_insert_with(|| {
                ids.push(id.to_owned());
                ids.len() - 1
            });
        }
        let host_cuts = shallow.lines().filter_map(|id| numbers.get(id).copied());
        let cuts = (listed.len()..ids.len()).chain(host_cuts).collect();

        let question = |id: &String| [id.as_bytes(), b":", prefix.as_os_str().as_bytes(), b"\n"].concat();
        let answers = scratch.run(
            &["cat-file", "--buffer", "--batch-check=%(objecttype) %(objectname)"],
            Vec::from_iter(ids.iter().flat_map(question)),
        )?;
        let commit = |(number, answer): (usize, &str)| Commit {
            parents: listed
                .get(number)
                .into_iter()
                .flat_map(|words| &words[1..])
                .map(|id| numbers[id])
                .collect(),
            tree: answer.strip_prefix("tree ").map(String::from),
        };
        let commits = Vec::from_iter(String::from_utf8_lossy(&answers).lines().enumerate().map(commit));
        if commits.len() != ids.len() {
            return Err(Failure::unexpected("cat-file"));
        }
        Ok(Self { ids, commits, cuts })
    }

    fn rewrite(&self, scratch: &ScratchRepository<'_>, limit: usize) -> Outcome<Commits> {
        let kept = graph::simplify(&self.commits, limit);
        let Some(tip) = kept.last() else { return Ok(Commits::default()) };
        let questions: String = kept.iter().map(|commit| format!("{}\n", self.ids[commit.number])).collect();
        let originals = scratch.run(&["cat-file", "--buffer", "--batch=%(objectsize)"], questions)?;
        let mut rest = &originals[..];
        let mut stream = Vec::new();
        for commit in &kept {
            let original = next_object(&mut rest).ok_or_else(|| Failure::unexpected("cat-file"))?;
            self.write_commit(&mut stream, commit, original)?;
        }
        let import = [
            "-c",
            "fastimport.unpackLimit=0",
            "fast-import",
            "--quiet",
            "--force",
            "--date-format=raw-permissive",
        ];
        let new_ids = scratch.run(&import, stream)?;
        let new_ids = Vec::from_iter(String::from_utf8_lossy(&new_ids).lines().map(String::from));
        if new_ids.len() != kept.len() {
            return Err(Failure::unexpected("fast-import"));
        }
        let is_cut = |commit: &Kept| {
            self.cuts.contains(&commit.number) || commit.has_lost_parents && commit.parents.is_empty()
        };
        Ok(Commits {
            pack: scratch.pack(&[], &new_ids[kept.len() - 1..])?,
            tip: new_ids.last().cloned(),
            tree: self.commits[tip.number].tree.clone(),
            shallow: kept
                .iter()
                .zip(new_ids)
                .filter(|(commit, _)| is_cut(commit))
                .map(|(_, id)| id)
                .collect(),
            warning: None,
        })
    }

    /// Adds a commit to a stream for `git fast-import`. Signatures stay behind, since they would not hold.
    fn write_commit(&self, stream: &mut Vec<u8>, commit: &Kept, original: &[u8]) -> Outcome<()> {
        let end = original.windows(2).position(|pair| pair == b"\n\n").unwrap_or(original.len());
        let header = |name: &str| {
            original[..end].split(|&byte| byte == b'\n').find(|line| line.starts_with(name.as_bytes()))
        };
        let mark = commit.number + 1;
        writeln!(stream, "reset refs/heads/rewritten\ncommit refs/heads/rewritten\nmark :{mark}")?;
        let message = if self.cuts.contains(&commit.number) {
            let committer = String::from_utf8_lossy(header("committer ").unwrap_or_default());
            let date = committer.rsplit_once("> ").map_or("0 +0000", |(_, date)| date);
            writeln!(stream, "committer {CUT_AUTHOR} {date}")?;
            CUT_MESSAGE.as_bytes()
        } else {
            for line in ["author ", "committer ", "encoding "].into_iter().filter_map(header) {
                stream.extend([line, b"\n"].concat());
            }
            original.get(end + 2..).unwrap_or_default()
        };
        writeln!(stream, "data {}", message.len())?;
        stream.extend([message, b"\n"].concat());
        for (position, parent) in commit.parents.iter().enumerate() {
            writeln!(stream, "{} :{}", if position == 0 { "from" } else { "merge" }, parent + 1)?;
        }
        match &self.commits[commit.number].tree {
            Some(tree) => writeln!(stream, "M 040000 {tree} \"\"")?,
            None => writeln!(stream, "deleteall")?,
        }
        Ok(writeln!(stream, "\nget-mark :{mark}")?)
    }
}
