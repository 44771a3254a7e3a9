//! A copy's index, changed so that git can commit and stash without the blobs that are withheld.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::graph::{Entry, Paths, Reached, records};
use super::rules::Withholding;
use crate::workspace::Tree;
use crate::workspace::scratch_repository::{Outcome, ScratchRepository};

/// Unstages each withheld change, since a commit of it could never be pushed. Marks the other withheld entries
/// skip-worktree, which stops git from looking for their blobs. Returns the files that the index then lacks.
pub fn rewrite(
    scratch: &ScratchRepository<'_>,
    paths: &Paths,
    reached: &Reached,
    withholding: &mut Withholding,
    git_folder: &mut Tree,
) -> Outcome<HashSet<PathBuf>> {
    let is_withheld = |entry: &&Entry| withholding.withheld.contains(&entry.id);
    if withholding.missing.is_empty() && !reached.indexed.iter().any(|entry| is_withheld(&entry)) {
        return Ok(HashSet::default());
    }
    let staged = reached.indexed.iter().filter(|entry| reached.uncommitted.contains(entry));
    let changed = staged.chain(&reached.conflicted).filter(is_withheld);
    let mut unstaged: HashSet<PathBuf> = changed.map(|entry| paths.get(entry.path).into()).collect();
    if !unstaged.is_empty() {
        scratch.run(
            &["reset", "--quiet", "--pathspec-from-file=-", "--pathspec-file-nul"],
            terminated(&unstaged),
        )?;
    }
    let mut skipped = HashSet::default();
    for (_, id, path) in records(&scratch.run(&["ls-files", "-z", "--stage"], "")?) {
        let path = Path::new(OsStr::from_bytes(path));
        unstaged.remove(path);
        skipped.extend(withholding.withheld.contains(&id).then(|| path.to_owned()));
    }
    let command =
        ["update-index", "--no-split-index", "--clear-resolve-undo", "--skip-worktree", "-z", "--stdin"];
    scratch.run(&command, terminated(&skipped))?;
    // Libgit2 takes a missing file for deleted unless it has this mark too.
    let missing = withholding.missing.iter().filter(|path| !unstaged.contains(*path));
    let unchanged = HashSet::from_iter(skipped.iter().chain(missing).cloned());
    scratch.run(&["update-index", "--assume-unchanged", "-z", "--stdin"], terminated(&unchanged))?;
    git_folder.set_leaf("index".as_ref(), Some(scratch.index()?));
    // A checkout takes the mark off any file that the sparse patterns let in.
    skipped.retain(|path| !path.ancestors().any(|above| withholding.absent.contains(above)));
    withholding.absent.extend(skipped);
    Ok(unstaged)
}

fn terminated(paths: &HashSet<PathBuf>) -> Vec<u8> {
    paths.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
}
