//! Git's trees: finding a path, comparing two, and making a changed one.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Id;
use super::entry::{Entry, Folder, SUBMODULE, entries, first_entry};
use super::objects::Objects;
use super::pack::Kind;
use crate::api::{Conflict, Error, Result};
use crate::workspace::names::folded;
use crate::workspace::{Blob, MAX_DEPTH};

/// The most changed files and folders in all of the comparisons of one [`Comparison`]. A few trees that name each other
/// many times can stand for endless files.
const MAX_CHANGES: usize = 1_000_000;
const MAX_PATH: usize = 4096;
const MAX_PATH_BYTES: usize = 256 << 20;

/// A file, link or submodule that differs between two trees.
#[derive(Clone)]
pub struct Changed {
    pub path: PathBuf,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

/// Git sorts a folder as if its name ended in a slash.
fn compare_names(one: (&[u8], Entry), other: (&[u8], Entry)) -> Ordering {
    fn key((name, entry): (&[u8], Entry)) -> impl Iterator<Item = &u8> {
        name.iter().chain(entry.is_folder().then_some(&b'/'))
    }
    key(one).cmp(key(other))
}

/// Compares pairs of trees, within one limit for all of them.
#[derive(Default)]
pub struct Comparison {
    changes: usize,
    path_bytes: usize,
}

impl Comparison {
    pub fn of(
        &mut self,
        objects: &mut Objects<'_>,
        old: Option<Id>,
        new: Option<Id>,
    ) -> Result<Vec<Changed>> {
        let mut found = Vec::new();
        let mut pending = vec![(PathBuf::new(), old, new)];
        while let Some((folder, old, new)) = pending.pop() {
            let [old, new] =
                [old, new].map(|id| id.map_or_else(|| Ok(Arc::default()), |id| objects.tree(id)));
            for (name, old, new) in differing(&old?, &new?, objects.id_length) {
                let path = folder.join(OsStr::from_bytes(name));
                self.count(&path)?;
                if old.or(new).is_some_and(Entry::is_folder) {
                    pending.push((path, old.map(|entry| entry.id), new.map(|entry| entry.id)));
                } else {
                    found.push(Changed { path, old, new });
                }
            }
        }
        Ok(found)
    }

    fn count(&mut self, path: &Path) -> Result<()> {
        self.changes += 1;
        self.path_bytes += path.as_os_str().len();
        if self.changes > MAX_CHANGES || self.path_bytes > MAX_PATH_BYTES {
            return Err(Error::limit(format!("together they change over {MAX_CHANGES} files and folders")));
        } else if path.as_os_str().len() > MAX_PATH || path.iter().count() > MAX_DEPTH {
            return Err(Error::limit(format!(
                "they have a path of over {MAX_PATH} bytes or {MAX_DEPTH} folders"
            )));
        }
        Ok(())
    }
}

fn differing<'a>(
    mut old: &'a [u8],
    mut new: &'a [u8],
    id_length: usize,
) -> Vec<(&'a [u8], Option<Entry>, Option<Entry>)> {
    let mut found = Vec::new();
    loop {
        // Most entries are the same, and need not be parsed.
        while let Some(entry) = memchr::memchr(0, old).and_then(|end| old.get(..=end + id_length))
            && let Some(rest) = new.strip_prefix(entry)
        {
            (old, new) = (&old[entry.len()..], rest);
        }
        let (before, after) = match (first_entry(old, id_length), first_entry(new, id_length)) {
            (Some(one), Some(other)) => match compare_names((one.0, one.1), (other.0, other.1)) {
                Ordering::Less => (Some(one), None),
                Ordering::Equal => (Some(one), Some(other)),
                Ordering::Greater => (None, Some(other)),
            },
            pair => pair,
        };
        let Some((name, ..)) = before.or(after) else { return found };
        found.push((name, before.map(|(_, entry, _)| entry), after.map(|(_, entry, _)| entry)));
        old = before.map_or(old, |(.., rest)| rest);
        new = after.map_or(new, |(.., rest)| rest);
    }
}

impl Objects<'_> {
    fn folder(&mut self, id: Id) -> Result<Arc<Folder>> {
        if let Some(folder) = self.folders.get(&id) {
            return Ok(folder.clone());
        }
        let tree = self.tree(id)?;
        let folder = Arc::<Folder>::new(
            entries(&tree, self.id_length).map(|(name, entry)| (name.into(), entry)).collect(),
        );
        self.folders.insert(id, folder.clone());
        Ok(folder)
    }

    /// Returns the entry at a path, or the submodule that the path is in. It indexes each tree, for many more calls.
    pub fn entry(&mut self, tree: Id, path: &Path) -> Result<Option<Entry>> {
        self.descend(tree, path, |objects, id, name| Ok(objects.folder(id)?.get(name).copied()))
    }

    /// Does as [`Self::entry`], in trees that are looked at only once or twice.
    pub fn search(&mut self, tree: Id, path: &Path) -> Result<Option<Entry>> {
        self.descend(tree, path, |objects, id, name| {
            let tree = objects.tree(id)?;
            memchr::memmem::find(&tree, name).map_or(Ok(None), |_| {
                Ok(entries(&tree, objects.id_length)
                    .find(|(found, _)| *found == name)
                    .map(|(_, entry)| entry))
            })
        })
    }

    fn descend(
        &mut self,
        tree: Id,
        path: &Path,
        child: impl Fn(&mut Self, Id, &[u8]) -> Result<Option<Entry>>,
    ) -> Result<Option<Entry>> {
        let mut found = Some(Entry::folder(tree));
        for name in path {
            found = match found {
                Some(folder) if folder.is_folder() => child(self, folder.id, name.as_bytes())?,
                other => return Ok(other.filter(|entry| entry.is_submodule())),
            };
        }
        Ok(found)
    }

    /// Does as [`Self::entry`], and takes a folder for no file.
    pub fn file(&mut self, tree: Id, path: &Path) -> Result<Option<Entry>> {
        Ok(self.entry(tree, path)?.filter(|entry| !entry.is_folder()))
    }

    /// Returns the tree that the workspace's folder has in a commit of the user's.
    pub fn workspace_tree(&mut self, commit: Id) -> Result<Id> {
        let tree = self.commit(commit)?.tree;
        match self.search(tree, self.git.view.prefix())?.filter(|entry| entry.is_folder()) {
            Some(folder) => Ok(folder.id),
            None => self.make(Kind::Tree, Blob::of([])),
        }
    }

    /// Returns a tree with these entries set or removed, and the new names that clash with others in it.
    pub fn edit(&mut self, tree: Id, changes: &[(&Path, Option<Entry>)]) -> Result<(Id, Vec<Conflict>)> {
        let mut clashes = Vec::new();
        let edited = self.edit_folder(Path::new(""), Some(tree), changes, &mut clashes)?;
        Ok((edited.map_or_else(|| self.make(Kind::Tree, Blob::of([])), Ok)?, clashes))
    }

    /// Returns `None` for a folder that is left empty.
    fn edit_folder(
        &mut self,
        place: &Path,
        tree: Option<Id>,
        changes: &[(&Path, Option<Entry>)],
        clashes: &mut Vec<Conflict>,
    ) -> Result<Option<Id>> {
        let old = tree.map(|id| self.folder(id)).transpose()?.unwrap_or_default();
        let mut folder = Folder::clone(&old);
        let mut inner = BTreeMap::<_, Vec<_>>::new();
        let mut added = Vec::new();
        for &(path, entry) in changes {
            let mut names = path.iter();
            let name = names.next().unwrap_or_default().as_bytes();
            if !names.as_path().as_os_str().is_empty() {
                inner.entry(name).or_default().push((names.as_path(), entry));
            } else if let Some(entry) = entry {
                added.push((name, entry));
            } else {
                folder.remove(name);
            }
        }
        let clash = |name: &[u8], other: &[u8]| {
            let [path, other] = [name, other].map(|name| place.join(OsStr::from_bytes(name)));
            let reason =
                format!("it clashes with {}, which differs only by case or by kind", other.display());
            Conflict { path: path.to_string_lossy().into(), reason }
        };
        for (name, changes) in inner {
            let within = folder.get(name).filter(|entry| entry.is_folder()).map(|entry| entry.id);
            match self.edit_folder(&place.join(OsStr::from_bytes(name)), within, &changes, clashes)? {
                Some(id) => added.insert(0, (name, Entry::folder(id))),
                None if within.is_some() => drop(folder.remove(name)),
                None => {}
            }
        }
        for &(name, entry) in &added {
            let replaced = folder.insert(name.into(), entry);
            clashes.extend(
                replaced.filter(|old| old.is_folder() != entry.is_folder()).map(|_| clash(name, name)),
            );
        }
        clashes.extend(alike_names(&old, &folder).into_iter().map(|(name, other)| clash(name, other)));

        let mut sorted = Vec::from_iter(folder.iter().map(|(name, entry)| (&**name, *entry)));
        sorted.sort_by(|one, other| compare_names(*one, *other));
        let mut bytes = Vec::new();
        for (name, Entry { mode, id }) in sorted {
            let mode = if Entry::is_submodule(Entry { mode, id }) { SUBMODULE } else { mode };
            bytes.extend([format!("{mode:o} ").as_bytes(), name, b"\0", id.as_bytes()].concat());
        }
        (!bytes.is_empty()).then(|| self.make(Kind::Tree, Blob::of(bytes))).transpose()
    }
}

/// Returns each new name that differs from another only by case or by Unicode form, with that other name.
fn alike_names<'a>(old: &Folder, new: &'a Folder) -> Vec<(&'a [u8], &'a [u8])> {
    let (kept, added): (Vec<_>, Vec<_>) =
        new.keys().map(|name| &**name).partition(|name| old.contains_key(*name));
    if added.is_empty() {
        return Vec::new();
    }
    let fold = |name: &[u8]| folded(OsStr::from_bytes(name));
    let mut taken = HashMap::<_, _>::from_iter(kept.into_iter().map(|name| (fold(name), name)));
    added.into_iter().filter_map(|name| Some((name, taken.insert(fold(name), name)?))).collect()
}
