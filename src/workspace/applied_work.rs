//! The agent's work that has been applied, so that it is known again when it enters or leaves the user's files.
//!
//! A user tries a branch out with `git merge --squash` or `git checkout BRANCH -- .`, and backs out with `git reset`. Neither
//! step is an edit of theirs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::merge::merge;
use super::{Blob, Edit, Leaf, Node, Tree, is_same};
use crate::api::Result;

/// The most applied versions that are kept for each file.
const MAX_VERSIONS: usize = 4;

/// A file's content, or no file.
type Content = Option<Leaf>;

/// Every method that returns a `Result` blocks.
#[derive(Clone, Default)]
pub struct AppliedWork(HashMap<PathBuf, File>);

#[derive(Clone)]
struct File {
    /// The user's version without any of the work.
    before: Content,
    /// The versions that were applied, the latest last.
    versions: Vec<Content>,
    /// The work is on a branch or in a commit of the agent's. Other work is the user's to discard once it is applied.
    is_in_git: bool,
    /// The user's commit that the sandbox is on has the work.
    is_merged: bool,
}

/// Work that the user has in their folder, and has not committed.
#[derive(Default)]
pub struct UnmergedWork {
    /// The edits that brought work which is on a branch or in a commit of the agent's.
    pub in_git: Vec<Edit>,
    /// The files with other work.
    pub in_folder_only: Vec<PathBuf>,
}

impl File {
    /// Returns whether making the edit from `old` to `new` would leave a file as it is.
    fn is_made(old: &Content, new: &Content, file: Option<&Leaf>) -> Result<bool> {
        Ok(merge(old.as_ref(), file, new.as_ref())?.is_some_and(|merged| is_same(merged.as_ref(), file)))
    }

    /// Returns the latest applied version whose work a file has.
    fn held_by(&self, file: Option<&Leaf>) -> Result<Option<&Content>> {
        for version in self.versions.iter().rev().filter(|_| !is_same(self.before.as_ref(), file)) {
            if Self::is_made(&self.before, version, file)? {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }
}

impl AppliedWork {
    pub fn record(&mut self, Edit { path, old, new }: &Edit, is_in_git: bool) {
        let goes_on = |file: &File| {
            let mut known = file.versions.iter().chain([&file.before]);
            !file.is_merged
                && (file.is_in_git || !is_in_git)
                && known.any(|version| is_same(version.as_ref(), old.as_ref()))
        };
        let first = || File { before: old.clone(), versions: Vec::new(), is_in_git, is_merged: false };
        let mut file = self.0.remove(path).filter(goes_on).unwrap_or_else(first);
        file.versions.extend((!is_same(file.before.as_ref(), new.as_ref())).then(|| new.clone()));
        file.versions.drain(..file.versions.len().saturating_sub(MAX_VERSIONS));
        self.0.insert(path.clone(), file);
    }

    pub fn has_unmerged(&self) -> bool {
        self.0.values().any(|file| file.is_in_git && !file.is_merged)
    }

    pub fn has(&self, path: &Path) -> bool {
        self.0.contains_key(path)
    }

    /// Returns whether all that an edit of the user's does is to bring the work. The sandbox has that, or has gone further.
    pub fn is_brought(&self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) -> bool {
        self.0.get(path).is_some_and(|file| {
            file.is_in_git
                && is_same(file.before.as_ref(), old)
                && file.versions.iter().any(|version| is_same(version.as_ref(), new))
        })
    }

    /// If an edit of the user's takes all of the work out of a file, returns the edited file with the work still in it.
    pub fn put_back(&self, path: &Path, old: Option<&Leaf>, new: Option<&Leaf>) -> Result<Option<Content>> {
        let Some(file) = self.0.get(path).filter(|file| file.is_in_git && !file.is_merged) else {
            return Ok(None);
        };
        // The user may have changed some of the work's own lines meanwhile.
        let changed = match file.versions.last() {
            Some(latest) if !File::is_made(latest, &file.before, old)? => Some(latest),
            _ => None,
        };
        match file.held_by(old)?.or(changed) {
            Some(version) if File::is_made(version, &file.before, new)? => {
                merge(file.before.as_ref(), new, version.as_ref())
            }
            _ => Ok(None),
        }
    }

    /// Notes a file's version in the user's commit that the sandbox moves to. Where a later commit takes merged work out,
    /// the user means it.
    pub fn note_commit(&mut self, path: &Path, version: Option<&Leaf>, is_later: bool) -> Result<()> {
        if let Some(file) = self.0.get_mut(path) {
            file.is_merged = is_later && file.is_merged || file.held_by(version)?.is_some();
        }
        Ok(())
    }

    pub fn unmerged_in(&self, files: &Tree) -> Result<UnmergedWork> {
        let mut found = UnmergedWork::default();
        for (path, file) in self.0.iter().filter(|(_, file)| !file.is_merged) {
            let new = files.leaf(path);
            let Some(version) = file.held_by(new)? else { continue };
            match merge(version.as_ref(), new, file.before.as_ref())?.filter(|_| file.is_in_git) {
                Some(old) => found.in_git.push(Edit { path: path.clone(), old, new: new.cloned() }),
                None => found.in_folder_only.push(path.clone()),
            }
        }
        found.in_folder_only.sort();
        Ok(found)
    }

    /// Returns all of this as files. It is a stored format. Each file has a numbered folder with `path`, numbered
    /// `versions` of which the first is without the work, and the empty files `in_git` and `merged` where those hold. A
    /// folder in place of a version stands for no file.
    pub fn to_tree(&self) -> Tree {
        let leaf = |bytes: &[u8]| Leaf::file(Blob::of(bytes), 0o644);
        let mut tree = Tree::default();
        for (number, (path, file)) in self.0.iter().enumerate() {
            let folder = PathBuf::from(number.to_string());
            tree.set_leaf(&folder.join("path"), Some(leaf(path.as_os_str().as_bytes())));
            tree.set_leaf(&folder.join("in_git"), file.is_in_git.then(|| leaf(b"")));
            tree.set_leaf(&folder.join("merged"), file.is_merged.then(|| leaf(b"")));
            for (number, version) in [&file.before].into_iter().chain(&file.versions).enumerate() {
                let node = version.clone().map_or_else(|| Node::Folder(Tree::default()), Node::Leaf);
                tree.set(&folder.join(format!("versions/{number}")), Some(node));
            }
        }
        tree
    }

    pub fn from_tree(tree: &Tree) -> Self {
        let file = |folder: &Tree| {
            let path = folder.leaf("path".as_ref())?.content.read_start().ok()?;
            let versions = folder.get("versions".as_ref())?.folder()?.nodes.values();
            let mut versions = versions.map(|node| node.leaf().cloned());
            let file = File {
                before: versions.next()?,
                versions: versions.collect(),
                is_in_git: folder.get("in_git".as_ref()).is_some(),
                is_merged: folder.get("merged".as_ref()).is_some(),
            };
            Some((OsStr::from_bytes(&path).into(), file))
        };
        Self(tree.nodes.values().filter_map(Node::folder).filter_map(file).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(words: &str) -> Content {
        Some(Leaf::file(Blob::of(words.replace(' ', "\n") + "\n"), 0o644))
    }

    #[test]
    fn only_an_edit_that_takes_all_of_the_work_out_is_put_back() {
        let (path, applied) = (Path::new("f"), "A 2 3 4 B 6 7");
        let mut work = AppliedWork::default();
        work.record(&Edit { path: path.into(), old: file("1 2 3 4 5 6 7"), new: file(applied) }, true);
        let mut work = AppliedWork::from_tree(&work.to_tree());
        let put_back =
            |work: &AppliedWork, new| work.put_back(path, file(applied).as_ref(), file(new).as_ref());
        let kept = put_back(&work, "1 2 3 4 5 6 U").unwrap().unwrap();
        assert!(is_same(kept.as_ref(), file("A 2 3 4 B 6 U").as_ref()));
        let back = |old| work.put_back(path, file(old).as_ref(), file("1 2 3 4 5 6 7").as_ref()).unwrap();
        assert!(is_same(back("U 2 3 4 B 6 7").unwrap().as_ref(), file(applied).as_ref()));
        assert!(back("1 2 3 4 5 6 U").is_none());
        for edit in ["1 2 3 4 B 6 7", "U 2 3 4 B 6 7", "A 2 3 4 B 6 U"] {
            assert!(put_back(&work, edit).unwrap().is_none(), "{edit}");
        }
        for (committed, is_later, is_put_back) in
            [(applied, true, false), ("1 2 3 4 5 6 7", true, false), ("1 2 3 4 5 6 7", false, true)]
        {
            work.note_commit(path, file(committed).as_ref(), is_later).unwrap();
            assert_eq!(put_back(&work, "1 2 3 4 5 6 7").unwrap().is_some(), is_put_back);
        }
    }
}
