//! A folder's part of its repository's index, as an index of its own.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use crate::api::Caller;
use crate::workspace::git::{self, Repository};
use crate::workspace::scratch_repository::{Outcome, ScratchRepository};

/// One line of `git ls-files -v --stage`.
struct Entry<'a> {
    /// `S` stands for skip-worktree, and lower case for assume-unchanged.
    tag: u8,
    /// The rest of the line, which is what `git update-index --index-info` reads.
    info: &'a [u8],
    path: &'a [u8],
}

impl<'a> Entry<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let info = line.get(2..)?;
        let path = &info[info.iter().position(|&byte| byte == b'\t')? + 1..];
        Some(Self { tag: line[0], info, path })
    }

    fn is_conflicted(&self) -> bool {
        self.tag.eq_ignore_ascii_case(&b'M')
    }
}

/// Writes the index of `scratch`, which must not borrow objects yet.
pub fn write(
    repository: &Repository,
    folder: &Path,
    caller: &Caller,
    scratch: &ScratchRepository<'_>,
) -> Outcome<()> {
    let run_git =
        |arguments: &[&str]| git::stdout(repository.git(caller).current_dir(folder).args(arguments));
    let listing = run_git(&["ls-files", "-z", "-v", "--stage"])?;
    let entries = listing.split(|&byte| byte == 0).filter_map(Entry::parse);

    // No listing marks what `git add --intent-to-add` has added, but this comparison leaves those files out.
    let empty_tree = scratch.run_on_lines(&["hash-object", "-t", "tree", "--stdin"], [""; 0])?.concat();
    let added = run_git(&[
        "diff-index",
        "--cached",
        "--ita-invisible-in-index",
        "--relative",
        "--name-only",
        "--ignore-submodules=none",
        "-z",
        &empty_tree,
    ])?;
    let added: HashSet<_> = added.split(|&byte| byte == 0).collect();
    let (staged, intended): (Vec<_>, Vec<_>) =
        entries.partition(|entry| entry.is_conflicted() || added.contains(entry.path));

    scratch.run(&["read-tree", "--empty"], "")?;
    scratch
        .run(&["update-index", "-z", "--index-info"], terminated(staged.iter().map(|entry| entry.info)))?;
    let skipped = staged.iter().filter(|entry| entry.tag.eq_ignore_ascii_case(&b'S'));
    set_flag(scratch, "--skip-worktree", skipped)?;
    let assumed = staged.iter().filter(|entry| entry.tag.is_ascii_lowercase() && !entry.is_conflicted());
    set_flag(scratch, "--assume-unchanged", assumed)?;
    intend_to_add(scratch, &intended)
}

fn set_flag<'a>(
    scratch: &ScratchRepository<'_>,
    flag: &str,
    entries: impl Iterator<Item = &'a Entry<'a>>,
) -> Outcome<()> {
    let paths = terminated(entries.map(|entry| entry.path));
    if !paths.is_empty() {
        scratch.run(&["update-index", flag, "-z", "--stdin"], paths)?;
    }
    Ok(())
}

/// Marks the entries as intent-to-add. Git records that only for a file that exists, so each gets an empty file.
fn intend_to_add(scratch: &ScratchRepository<'_>, entries: &[Entry<'_>]) -> Outcome<()> {
    let mut paths = Vec::new();
    for entry in entries {
        let path = Path::new(OsStr::from_bytes(entry.path));
        if path.components().all(|part| matches!(part, Component::Normal(name) if name != git::FOLDER)) {
            fs::create_dir_all(scratch.work_tree().join(path.parent().unwrap_or(path)))?;
            fs::write(scratch.work_tree().join(path), "")?;
            paths.push(entry.path);
        }
    }
    if !paths.is_empty() {
        let add = ["add", "--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul"];
        scratch.run(&add, terminated(paths.into_iter()))?;
    }
    Ok(())
}

fn terminated<'a>(items: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    items.flat_map(|item| item.iter().copied().chain([0])).collect()
}
