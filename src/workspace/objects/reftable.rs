//! Converts a reftable's refs to ordinary files. The tables hold every reflog, of which only the stash's may go in.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::git_folder::file;
use crate::workspace::git::{Repository, WORKTREE_REFTABLE};
use crate::workspace::scratch_repository::{Failure, GitEnvironment, Outcome, ScratchRepository};
use crate::workspace::{Leaf, Node, Tree};

const FOLDER: &str = "reftable";

/// Returns `copied` with its refs as files. A `.git` that has no reftable is returned as it is.
pub fn to_files(repository: &Repository, copied: &Tree, environment: GitEnvironment<'_>) -> Outcome<Tree> {
    let mut git_folder = copied.clone();
    let Some(shared) = copied.get(FOLDER.as_ref()) else { return Ok(git_folder) };
    for part in [FOLDER, WORKTREE_REFTABLE] {
        git_folder.set(part.as_ref(), None);
    }
    // A reftable that the settings do not name is only left over.
    if repository.config.get("extensions.refstorage") != Some(FOLDER) {
        return Ok(git_folder);
    }
    git_folder.set("refs".as_ref(), Some(Node::Folder(Tree::default())));
    let scratch = ScratchRepository::new(repository, environment)?;
    let config = repository.config.object_format() + "[extensions]\n\trefstorage = reftable\n";
    scratch.write("config".as_ref(), &Node::Leaf(file(config)))?;
    scratch.write(FOLDER.as_ref(), shared)?;
    scratch.borrow_objects()?;

    let mut refs = list(&scratch)?;
    let mut packed = Vec::new();
    for (name, value) in refs.iter().filter(|(name, _)| name.starts_with(b"refs/")) {
        if value.starts_with(b"ref: ") {
            git_folder.set_leaf(OsStr::from_bytes(name).as_ref(), Some(file([value, &b"\n"[..]].concat())));
        } else {
            packed.extend([value, &b" "[..], name, b"\n"].concat());
        }
    }
    git_folder.set_leaf("packed-refs".as_ref(), Some(file(packed)));
    let tables = copied.leaf("reftable/tables.list".as_ref());
    if let Some(tables) = tables.filter(|_| refs.iter().any(|(name, _)| name == b"refs/stash")) {
        let log = Leaf { modified: tables.modified, ..file(stash_log(&scratch)?) };
        git_folder.set_leaf("logs/refs/stash".as_ref(), Some(log));
    }

    if let Some(own) = copied.get(WORKTREE_REFTABLE.as_ref()) {
        scratch.write(FOLDER.as_ref(), own)?;
        refs = list(&scratch)?;
    }
    let for_abort = copied.get("rebase-apply".as_ref()).map(|_| "ORIG_HEAD");
    for wanted in ["HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD"].into_iter().chain(for_abort) {
        let line = match refs.iter().find(|(name, _)| name == wanted.as_bytes()) {
            Some((_, value)) => [value, &b"\n"[..]].concat(),
            // Git does not list a `HEAD` whose branch has no commit here.
            None if wanted == "HEAD" => {
                [b"ref: ".to_vec(), scratch.run(&["symbolic-ref", "HEAD"], "")?].concat()
            }
            None => continue,
        };
        git_folder.set_leaf(wanted.as_ref(), Some(file(line)));
    }
    Ok(git_folder)
}

/// Returns each ref's name, with the line that a file of that name would hold.
fn list(scratch: &ScratchRepository<'_>) -> Outcome<Vec<(Vec<u8>, Vec<u8>)>> {
    let format = "--format=%(refname) %(if)%(symref)%(then)ref: %(symref)%(else)%(objectname)%(end)";
    let output = scratch.run(&["for-each-ref", "--include-root-refs", format], "")?;
    let split = |line: &[u8]| {
        memchr::memchr(b' ', line).map(|space| (line[..space].into(), line[space + 1..].into()))
    };
    Ok(output.split(|&byte| byte == b'\n').filter_map(split).collect())
}

fn stash_log(scratch: &ScratchRepository<'_>) -> Outcome<String> {
    let command =
        ["log", "--walk-reflogs", "--date=raw", "--format=%H %gD %gn <%ge>%x09%gs", "refs/stash", "--"];
    let mut log = String::new();
    let mut previous = None;
    for line in scratch.run_on_lines(&command, [""; 0])?.iter().rev() {
        let parts = line.split_once(" refs/stash@{").and_then(|(id, rest)| {
            let (time, rest) = rest.split_once("} ")?;
            Some((id, time, rest.split_once('\t')?))
        });
        let (id, time, (author, message)) = parts.ok_or_else(|| Failure::unexpected("log"))?;
        let old = previous.replace(id.to_owned()).unwrap_or_else(|| "0".repeat(id.len()));
        log.extend([&old, " ", id, " ", author, " ", time, "\t", message, "\n"]);
    }
    Ok(log)
}
