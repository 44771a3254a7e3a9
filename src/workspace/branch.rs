//! Applies a sandbox's work as one commit on a new branch. Only objects and that ref are added, and no hook or filter
//! runs.
//!
//! So a file that the user's git would encrypt is never committed here.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use super::diff::{git_mode, quote};
use super::filter::Scope;
use super::git::{self, Repository};
use super::names::folded;
use super::{Blob, Edit, Leaf, View, attributes, host_file, is_same, merge};
use crate::api::{Branch, Conflict, Error, Result};
use crate::wire::Timestamp;

const SUBMODULE: &str = "160000";

/// A commit that is yet to be made.
pub struct Draft {
    parent: String,
    /// The edits, with paths from the top of the repository.
    edits: Vec<Edit>,
    /// The files that carry some of the user's uncommitted work.
    pub with_uncommitted_work: Vec<PathBuf>,
}

/// Creates and deletes branches in the repository of a view.
pub struct Branches<'a> {
    view: &'a View,
    repository: &'a Arc<Repository>,
}

impl<'a> Branches<'a> {
    pub fn of(view: &'a View) -> Result<Self> {
        let none = || {
            Error::invalid(format!(
                "{} is in no git repository. Apply without `branch`",
                view.source.folder.display()
            ))
        };
        Ok(Self { view, repository: view.repository().ok_or_else(none)? })
    }

    fn git(&self, arguments: &[&str]) -> Command {
        let mut git = self.repository.git(&self.view.source.caller);
        // The daemon's own umask would hide the new objects from the user's other tools.
        let sharing = self.repository.config.get("core.sharedrepository").unwrap_or("0644");
        git.args(["-c", &format!("core.sharedRepository={sharing}"), "-c", "core.logAllRefUpdates=false"])
            .args(arguments);
        if let Ok(owner) = self.repository.top.metadata()
            && rustix::process::geteuid().is_root()
        {
            git.uid(owner.uid()).gid(owner.gid());
        }
        git
    }

    fn run_git(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        git::stdout(&mut self.git(arguments)).map_err(Error::unavailable)
    }

    /// Prepares a commit, or returns its conflicts. The edits are merged onto `HEAD`, so that the user's uncommitted
    /// work stays out where it can.
    pub fn draft(&self, name: &Branch, edits: &[Edit]) -> Result<std::result::Result<Draft, Vec<Conflict>>> {
        let unborn =
            |_| Error::invalid("the repository has no commit to branch from. Apply without `branch`");
        let parent = String::from_utf8_lossy(
            &self.run_git(&["rev-parse", "--verify", "HEAD^{commit}"]).map_err(unborn)?,
        )
        .trim()
        .to_owned();
        // Under a name that is in use, the user would check it out unawares.
        let known = ["heads", "tags", "remotes", "remotes/*"].map(|kind| format!("refs/{kind}/{name}"));
        if !self
            .run_git(
                &[&["for-each-ref", "--ignore-case"], &known.each_ref().map(String::as_str)[..]].concat(),
            )?
            .is_empty()
        {
            return Err(Error::conflict(format!(
                "the repository has a branch or tag `{name}`. Choose a new name"
            )));
        }
        let listing = self.run_git(&["ls-tree", "-r", "-z", "--full-tree", &parent])?;
        let mut files: BTreeMap<_, _> = listing.split(|&byte| byte == 0).filter_map(entry).collect();
        let encrypted = self.encrypted(&files, edits)?;
        let mut draft = Draft { parent, edits: Vec::new(), with_uncommitted_work: Vec::new() };
        let mut conflicts = Vec::new();
        for Edit { path: inner, old, new } in edits {
            let path = self.view.prefix().join(inner);
            let committed = files
                .get(&path)
                .filter(|(mode, _)| *mode != SUBMODULE)
                .map(|(mode, id)| self.leaf(mode, id))
                .transpose()?;
            if committed.is_some() {
                files.remove(&path);
            }
            let is_private = self.view.leaves_out(inner) && committed.is_some();
            let is_in_submodule =
                path.ancestors().any(|above| files.get(above).is_some_and(|(mode, _)| *mode == SUBMODULE));
            let mut conflict = |reason: &str| {
                conflicts.push(Conflict { path: inner.to_string_lossy().into(), reason: reason.into() })
            };
            match merge(old.as_ref(), committed.as_ref(), new.as_ref())?.filter(|_| !is_private) {
                _ if is_in_submodule => conflict("it is in a submodule, which a commit here cannot change"),
                _ if new.is_some() && encrypted.contains_key(&path) => conflict(&format!(
                    "git encrypts it with the filter `{}`, which does not run here, so it would be committed in the clear. Apply without `branch`, or leave it out of `paths`",
                    encrypted[&path]
                )),
                Some(new) => draft.edits.push(Edit { path, old: committed, new }),
                None if !is_private && is_same(self.view.tree().leaf(inner), old.as_ref()) => {
                    draft.with_uncommitted_work.push(inner.clone());
                    draft.edits.push(Edit { path, old: committed, new: new.clone() });
                }
                None => conflict("HEAD has changed it too"),
            }
        }
        conflicts.extend(clashes(files.into_keys(), &draft.edits));
        Ok(if conflicts.is_empty() { Ok(draft) } else { Err(conflicts) })
    }

    /// Returns the edited files that git would encrypt, each with its filter. The attributes may be those of the
    /// working tree, of `HEAD` or of the edits themselves. `files` are those of `HEAD`.
    fn encrypted(
        &self,
        files: &BTreeMap<PathBuf, (&str, &str)>,
        edits: &[Edit],
    ) -> Result<BTreeMap<PathBuf, String>> {
        let top = &self.repository.top;
        let prefix = self.view.prefix();
        let edited =
            BTreeMap::from_iter(edits.iter().map(|edit| (prefix.join(&edit.path), edit.new.as_ref())));
        // A folder sorts before what it holds, so the innermost file comes last.
        let folders = BTreeSet::from_iter(edited.keys().flat_map(|path| path.ancestors().skip(1)));
        let mut scopes = [(); 3].map(|()| Scope::of(self.repository));
        for folder in folders {
            let path = folder.join(attributes::FILE);
            let on_host = host_file::read_rules(&top.join(&path)).unwrap_or_default();
            let committed =
                files.get(&path).map(|(_, id)| self.run_git(&["cat-file", "blob", id])).transpose()?;
            let new =
                edited.get(&path).copied().flatten().map(|leaf| leaf.content.read_start()).transpose()?;
            let contents =
                [&on_host, committed.as_ref().unwrap_or(&on_host), new.as_ref().unwrap_or(&on_host)];
            for (scope, content) in scopes.iter_mut().zip(contents) {
                scope.attributes.add_file(&top.join(folder), content);
            }
        }
        let filter = |path: &Path| scopes.iter().find_map(|scope| scope.encrypting_filter(&top.join(path)));
        Ok(edited.keys().filter_map(|path| Some((path.clone(), filter(path)?.to_owned()))).collect())
    }

    fn leaf(&self, mode: &str, id: &str) -> Result<Leaf> {
        let content = self.run_git(&["cat-file", "blob", id])?;
        Ok(if mode == "120000" {
            Leaf::link(content)
        } else {
            Leaf::file(Blob::of(content), if mode == "100755" { 0o755 } else { 0o644 })
        })
    }

    /// Makes the commit and the branch, and returns the commit's id. `scratch` is a folder for a nameless file.
    pub fn commit(&self, name: &Branch, draft: &Draft, message: &str, scratch: &Path) -> Result<String> {
        let setting =
            |key, usual: &str| self.repository.config.get(key).unwrap_or(usual).replace(['<', '>', '\n'], "");
        let user = setting("user.name", "Fumehood");
        let address = setting("user.email", "agent@sandbox.invalid");
        let reference = format!("refs/heads/{name}");
        let now = Timestamp::now().seconds;
        let write = || {
            let mut stream = BufWriter::new(tempfile::tempfile_in(scratch)?);
            writeln!(stream, "commit {reference}\nmark :1\ncommitter {user} <{address}> {now} +0000")?;
            writeln!(stream, "data {}\n{message}\nfrom {}", message.len(), draft.parent)?;
            for Edit { path, .. } in draft.edits.iter().filter(|edit| edit.new.is_none()) {
                writeln!(stream, "D {}", quote("", path))?;
            }
            for (path, leaf) in draft.edits.iter().filter_map(|edit| Some((&edit.path, edit.new.as_ref()?))) {
                writeln!(
                    stream,
                    "M {} inline {}\ndata {}",
                    git_mode(leaf),
                    quote("", path),
                    leaf.content.size()
                )?;
                leaf.content.write_to(&mut stream).and_then(|()| writeln!(stream))?;
            }
            // The reset leaves the ref to `update-ref`, which can insist that it is new.
            writeln!(stream, "\nget-mark :1\nreset {reference}\n\ndone")?;
            let mut stream = stream.into_inner()?;
            stream.rewind().map(|()| stream)
        };
        let stream = write().map_err(|error: io::Error| super::blob::storage_error(error))?;
        let earlier = self.repository.leftover_files();
        let import = ["-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", "--done"];
        let commit = git::stdout(self.git(&import).stdin(stream)).map_err(|cause| {
            for file in self.repository.leftover_files().iter().filter(|file| !earlier.contains(file)) {
                // A file that stays only takes up space.
                std::fs::remove_file(file).ok();
            }
            Error::unavailable(format!(
                "nothing was committed, since {}. Check the space on that disk",
                cause.lines().next().unwrap_or_default()
            ))
        })?;
        let commit = String::from_utf8_lossy(&commit).trim().to_owned();
        self.run_git(&["update-ref", &reference, &commit, ""]).map(|_| commit)
    }

    /// Deletes the branch, but only if it still points at `commit` and is not checked out.
    pub fn delete(&self, name: &Branch, commit: &str) -> Result<()> {
        let reference = format!("refs/heads/{name}");
        let worktrees = self.run_git(&["worktree", "list", "--porcelain"])?;
        if String::from_utf8_lossy(&worktrees)
            .lines()
            .any(|line| line.strip_prefix("branch ") == Some(&reference))
        {
            return Err(Error::conflict(format!(
                "the branch `{name}` is checked out. Switch to another first"
            )));
        }
        let moved = |_| {
            Error::conflict(format!(
                "the branch `{name}` has moved or gone since. Delete it with git, if you want to"
            ))
        };
        self.run_git(&["update-ref", "-d", &reference, commit]).map(drop).map_err(moved)
    }
}

/// Parses a line of `git ls-tree` into the path, and its mode and object id.
fn entry(line: &[u8]) -> Option<(PathBuf, (&str, &str))> {
    let (about, path) = line.split_at(line.iter().position(|&byte| byte == b'\t')?);
    let mut words = str::from_utf8(about).ok()?.split(' ');
    Some((OsStr::from_bytes(&path[1..]).into(), (words.next()?, words.nth(1)?)))
}

/// Returns the new files that would take the place of a folder, or differ from another only by case.
fn clashes(others: impl Iterator<Item = PathBuf>, edits: &[Edit]) -> Vec<Conflict> {
    // Maps each folded path to its first spelling, and to whether that is a file.
    let mut taken = BTreeMap::<PathBuf, (PathBuf, bool)>::new();
    let mut reserve = |file: &Path| {
        let parts = Vec::from_iter(file.ancestors().filter(|part| part.parent().is_some()));
        parts.into_iter().rev().find_map(|part| {
            let (first, is_file) =
                taken.entry(part.iter().map(folded).collect()).or_insert_with(|| (part.into(), part == file));
            (first != part || *is_file != (part == file)).then(|| first.clone())
        })
    };
    let (kept, new): (Vec<_>, Vec<_>) =
        edits.iter().filter(|edit| edit.new.is_some()).partition(|edit| edit.old.is_some());
    for path in others.chain(kept.iter().map(|edit| edit.path.clone())) {
        reserve(&path);
    }
    let conflict = |Edit { path, .. }: &Edit| {
        let reason =
            format!("it clashes with {}, which differs only by case or by kind", reserve(path)?.display());
        Some(Conflict { path: path.to_string_lossy().into(), reason })
    };
    new.into_iter().filter_map(conflict).collect()
}
