//! The versions of files that the user's git holds: in `HEAD`, in the index, and in the commit that a sandbox began on.

use std::collections::HashMap;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::commits::{Pointer, tip_of};
use super::git::{self, Repository};
use super::{Blob, Leaf, View};
use crate::api::Result;

/// A larger blob is not read, and counts as other content.
const MAX_BLOB: u64 = 16 << 20;
const MAX_READ: u64 = 256 << 20;

/// Returns the commit that is checked out in a folder.
pub fn head(view: &View) -> Option<String> {
    tip_of(view.repository()?, &view.source.caller, "HEAD").map(|id| id.to_string())
}

/// Git's versions of some files. If git cannot be asked, it is taken to have no such file, so that the user's file
/// counts as uncommitted.
#[derive(Default)]
pub struct Committed<'a>(HashMap<&'a Path, File<'a>>);

#[derive(Default)]
struct File<'a> {
    own: Option<&'a Leaf>,
    id_in_head: Option<String>,
    is_outside_git: bool,
    /// Git's versions that differ from `own`.
    others: Vec<Option<Blob>>,
}

fn id_of(leaf: Option<&Leaf>) -> Option<String> {
    super::diff::object_id(&Some(leaf?.clone())).ok()
}

impl<'a> Committed<'a> {
    /// Looks up these paths of the folder, each of which comes with the user's own version. If there is a
    /// `head`, that commit stands for `HEAD` and the index.
    pub fn find(
        view: &View,
        start: Option<&str>,
        head: Option<&str>,
        files: &[(&'a Path, Option<&'a Leaf>)],
    ) -> Self {
        let mut found = Self::default();
        if files.is_empty() {
            return found;
        }
        let outer = view.repository().filter(|_| !view.inherited.is_ignored_by_git);
        let mut repositories =
            Vec::from_iter(view.repositories().into_iter().map(|(_, inner)| inner).chain(outer));
        repositories.sort_by_key(|repository| std::cmp::Reverse(repository.top.as_os_str().len()));
        let mut rest = files.to_vec();
        for repository in repositories {
            let is_inside =
                |(path, _): &mut (&Path, _)| view.source.folder.join(path).starts_with(&repository.top);
            let own = Vec::from_iter(rest.extract_if(.., is_inside));
            let is_outer = outer.is_some_and(|outer| outer.top == repository.top);
            let revisions = Vec::from_iter(
                head.filter(|_| is_outer)
                    .map_or(["HEAD", ":0"], |head| [head; 2])
                    .into_iter()
                    .chain(start.filter(|_| is_outer)),
            );
            if !own.is_empty() {
                found.add(&Git { repository, view }, &revisions, &own);
            }
        }
        let outside =
            |(path, own)| (path, File { own, id_in_head: None, is_outside_git: true, others: vec![None] });
        found.0.extend(rest.into_iter().map(outside));
        found
    }

    fn add(&mut self, git: &Git<'_>, revisions: &[&str], files: &[(&'a Path, Option<&'a Leaf>)]) {
        let names =
            files.iter().flat_map(|(path, _)| revisions.iter().map(|revision| git.name(revision, path)));
        let objects = git.objects(names);
        let mut wanted = Vec::new();
        let mut budget = MAX_READ;
        for (number, &(path, own)) in files.iter().enumerate() {
            let own_id = id_of(own);
            let indexes = number * revisions.len()..(number + 1) * revisions.len();
            let mut others = Vec::from_iter(indexes.map(|index| objects.get(index).cloned().flatten()));
            let id_in_head = others[0].clone().map(|(id, _)| id);
            others.sort();
            others.dedup();
            others.retain(|object| object.as_ref().map(|(id, _)| id) != own_id.as_ref());
            let versions =
                &mut self.0.entry(path).or_insert(File { own, id_in_head, ..File::default() }).others;
            for object in others {
                match object {
                    Some((id, size)) if size <= MAX_BLOB.min(budget) => {
                        budget -= size;
                        wanted.push((path, id, size));
                    }
                    Some((id, _)) => versions.push(Some(Blob::of(id))),
                    None => versions.push(None),
                }
            }
        }
        if wanted.is_empty() {
            return;
        }
        let output = git.cat_file("--batch=", wanted.iter().map(|(_, id, _)| id.clone().into_bytes()));
        let mut rest = &output[..];
        for (path, _, size) in wanted {
            // An empty line comes before each blob, and a newline after it.
            let record = usize::try_from(size + 2).ok().and_then(|length| rest.split_off(..length));
            let blob = record.map(|record| Blob::of(&record[1..record.len() - 1]));
            self.0.entry(path).or_default().others.push(blob);
        }
    }

    pub fn is_in_head(&self, path: &Path, version: Option<&Leaf>) -> bool {
        self.0.get(path).is_some_and(|file| file.id_in_head == id_of(version))
    }

    pub fn is_outside_git(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|file| file.is_outside_git)
    }

    /// Returns git's versions that differ from the user's own. `None` stands for no file.
    pub fn versions(&self, path: &Path) -> Result<Vec<Option<Leaf>>> {
        let Some(File { own, others: blobs, .. }) = self.0.get(path) else { return Ok(Vec::new()) };
        let mut versions = Vec::new();
        for blob in blobs {
            if !blob.as_ref().zip(*own).map_or(Ok(false), |(blob, own)| is_pointer_to(blob, own))? {
                let like_own = |content| Leaf {
                    content,
                    ..own.cloned().unwrap_or_else(|| Leaf::file(Blob::of([]), 0o644))
                };
                versions.push(blob.clone().map(like_own));
            }
        }
        Ok(versions)
    }
}

/// Returns whether a blob is Git LFS's pointer to this file.
fn is_pointer_to(blob: &Blob, file: &Leaf) -> Result<bool> {
    Pointer::of(blob).map_or(Ok(false), |pointer| pointer.stands_for(&file.content))
}

struct Git<'a> {
    repository: &'a Repository,
    view: &'a View,
}

impl Git<'_> {
    /// Returns git's name for a path at a revision. A path that one line of input cannot carry gets a name that no
    /// object has.
    fn name(&self, revision: &str, path: &Path) -> Vec<u8> {
        let host_path = self.view.source.folder.join(path);
        let inner = host_path.strip_prefix(&self.repository.top).unwrap_or(path).as_os_str().as_bytes();
        let is_plain = !inner.iter().any(|byte| matches!(byte, b'\n' | b'\r'));
        [revision.as_bytes(), b":", if is_plain { inner } else { git::FOLDER.as_bytes() }].concat()
    }

    /// Returns the id and size of each name's blob.
    fn objects(&self, names: impl Iterator<Item = Vec<u8>>) -> Vec<Option<(String, u64)>> {
        let output = self.cat_file("--batch-check=%(objecttype) %(objectname) %(objectsize)", names);
        let object = |line: &str| {
            let (id, size) = line.strip_prefix("blob ")?.split_once(' ')?;
            Some((id.to_owned(), size.parse().ok()?))
        };
        String::from_utf8_lossy(&output).lines().map(object).collect()
    }

    fn cat_file(&self, mode: &str, names: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
        let run_git = || {
            let mut input = tempfile::tempfile().ok()?;
            input.write_all(&Vec::from_iter(names.flat_map(|name| name.into_iter().chain(*b"\n")))).ok()?;
            input.rewind().ok()?;
            let mut git = self.repository.git(&self.view.source.caller);
            git::stdout(git.args(["cat-file", "--buffer", mode]).stdin(input)).ok()
        };
        run_git().unwrap_or_default()
    }
}
