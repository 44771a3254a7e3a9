//! A folder as it was at one moment. Clones share all that they do not change, so two are quick to compare.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Blob, BlobWriter};
use crate::api::Result;
use crate::wire::{Area, ENTRY_COST, Entry, EntryKind, Piece, Stamp, Timestamp};

/// A file, or a link whose content is its target.
#[derive(Debug, Clone)]
pub struct Leaf {
    pub content: Blob,
    pub is_link: bool,
    pub mode: u32,
    pub modified: Timestamp,
    /// Git ignores the file, and `workspace.include` brought it in. It is never a change.
    pub is_ignored: bool,
    /// The host file's stamp, unless the file was so new that it could change again unseen.
    pub stamp: Option<Stamp>,
}

impl Leaf {
    pub fn file(content: Blob, mode: u32) -> Self {
        Self {
            content,
            is_link: false,
            mode: mode & 0o777,
            modified: Timestamp::now(),
            is_ignored: false,
            stamp: None,
        }
    }

    pub fn link(target: impl AsRef<[u8]>) -> Self {
        Self { is_link: true, ..Self::file(Blob::of(target), 0o777) }
    }

    pub fn is_executable(&self) -> bool {
        !self.is_link && self.mode & 0o100 != 0
    }

    pub fn target(&self) -> Result<PathBuf> {
        Ok(OsString::from_vec(self.content.read_start()?).into())
    }

    /// Returns the stamp that a guest reports for its copy, until something touches that copy.
    pub fn pristine_stamp(&self) -> Stamp {
        Stamp::pristine(self.content.size(), self.mode & 0o100 != 0, self.modified)
    }
}

/// Returns whether two files are the same for git, to which only the executable bit of a mode counts.
pub fn is_same(one: Option<&Leaf>, other: Option<&Leaf>) -> bool {
    let kind = |leaf: Option<&Leaf>| leaf.map(|leaf| (leaf.is_link, leaf.is_executable()));
    kind(one) == kind(other) && one.zip(other).is_none_or(|(one, other)| one.content.equals(&other.content))
}

#[derive(Debug, Clone)]
pub enum Node {
    Leaf(Leaf),
    Folder(Tree),
}

impl Node {
    pub fn leaf(&self) -> Option<&Leaf> {
        if let Self::Leaf(leaf) = self { Some(leaf) } else { None }
    }

    pub fn folder(&self) -> Option<&Tree> {
        if let Self::Folder(tree) = self { Some(tree) } else { None }
    }

    pub fn disk_usage(&self) -> u64 {
        ENTRY_COST
            + self.leaf().map_or(0, |leaf| leaf.content.size())
            + self.folder().map_or(0, Tree::disk_usage)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Tree(Arc<Folder>);

#[derive(Debug, Clone)]
pub struct Folder {
    pub nodes: BTreeMap<OsString, Node>,
    pub mode: u32,
    pub modified: Timestamp,
    disk_usage: u64,
}

impl Default for Folder {
    fn default() -> Self {
        Self { nodes: BTreeMap::new(), mode: 0o755, modified: Timestamp::now(), disk_usage: 0 }
    }
}

impl std::ops::Deref for Tree {
    type Target = Folder;

    fn deref(&self) -> &Folder {
        &self.0
    }
}

#[derive(Debug, Clone)]
pub struct Edit {
    pub path: PathBuf,
    pub old: Option<Leaf>,
    pub new: Option<Leaf>,
}

/// The differences between two trees. In each list, a folder comes before what it holds.
#[derive(Debug, Clone, Default)]
pub struct Differences {
    pub edits: Vec<Edit>,
    /// The folders that are made and those that are gone, with their modes.
    pub made: Vec<(PathBuf, u32)>,
    pub gone: Vec<(PathBuf, u32)>,
}

impl Tree {
    pub fn new(nodes: BTreeMap<OsString, Node>, mode: u32, modified: Timestamp) -> Self {
        Self(Arc::new(Folder {
            disk_usage: nodes.values().map(Node::disk_usage).sum(),
            nodes,
            mode: mode & 0o777 | 0o700,
            modified,
        }))
    }

    /// Returns the bytes that the tree counts for against a disk limit.
    pub fn disk_usage(&self) -> u64 {
        self.0.disk_usage
    }

    /// Returns whether the two trees are clones of each other.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn get(&self, path: &Path) -> Option<&Node> {
        let folder = path.parent()?.iter().try_fold(self, |tree, name| tree.nodes.get(name)?.folder())?;
        folder.nodes.get(path.file_name()?)
    }

    pub fn leaf(&self, path: &Path) -> Option<&Leaf> {
        self.get(path)?.leaf()
    }

    /// Sets or removes the node at a path. This makes the folders on the way, in place of any leaf.
    pub fn set(&mut self, path: &Path, node: Option<Node>) {
        let mut names = path.iter();
        let Some(name) = names.next().filter(|_| node.is_some() || self.get(path).is_some()) else { return };
        let folder = Arc::make_mut(&mut self.0);
        let rest = names.as_path();
        let old = folder.nodes.remove(name);
        folder.disk_usage -= old.as_ref().map_or(0, Node::disk_usage);
        let new = if rest.as_os_str().is_empty() {
            node
        } else {
            let mut inner = if let Some(Node::Folder(inner)) = old { inner } else { Self::default() };
            inner.set(rest, node);
            Some(Node::Folder(inner))
        };
        folder.disk_usage += new.as_ref().map_or(0, Node::disk_usage);
        folder.nodes.extend(new.map(|new| (name.into(), new)));
    }

    /// Sets the leaf at a path. `None` removes a leaf, and leaves a folder alone.
    pub fn set_leaf(&mut self, path: &Path, leaf: Option<Leaf>) {
        if leaf.is_some() || self.leaf(path).is_some() {
            self.set(path, leaf.map(Node::Leaf));
        }
    }

    /// Visits each node. A folder comes before what it holds, which is skipped if `visit` returns false.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&Path, &'a Node) -> bool) {
        self.walk_from(&mut PathBuf::new(), visit);
    }

    fn walk_from<'a>(&'a self, path: &mut PathBuf, visit: &mut impl FnMut(&Path, &'a Node) -> bool) {
        for (name, node) in &self.nodes {
            path.push(name);
            if let (true, Node::Folder(inner)) = (visit(path, node), node) {
                inner.walk_from(path, visit);
            }
            path.pop();
        }
    }

    /// Returns the nodes that are wanted, and the folders on the way to them.
    pub fn filter(&self, is_wanted: impl Fn(&Path, &Node) -> bool) -> Self {
        let mut kept = Self::default();
        self.walk(&mut |path, node| {
            if is_wanted(path, node) {
                let empty = node.folder().map(|inner| Self::new(BTreeMap::new(), inner.mode, inner.modified));
                kept.set(path, Some(empty.map_or_else(|| node.clone(), Node::Folder)));
            }
            true
        });
        kept
    }

    /// Returns the differences from this tree to `new`. No content is read, so a file that was written again with the
    /// same bytes is among them.
    pub fn differences(&self, new: &Self) -> Differences {
        let mut found = Differences::default();
        found.add(Path::new(""), Some(self), Some(new));
        found
    }

    pub fn with(&self, Differences { edits, made, gone }: Differences) -> Self {
        let mut tree = self.clone();
        for (path, _) in &gone {
            tree.set(path, None);
        }
        for (path, mode) in made {
            tree.set(&path, Some(Node::Folder(Self::new(BTreeMap::new(), mode, Timestamp::now()))));
        }
        for edit in edits {
            tree.set_leaf(&edit.path, edit.new);
        }
        tree
    }

    /// Gives each piece to `send`, but for the final [`Piece::End`].
    pub fn send(&self, send: &mut dyn FnMut(Piece) -> Result<()>) -> Result<()> {
        let mut send_node = |path: &Path, node: &Node| {
            let (kind, mode, modified) = match node {
                Node::Folder(inner) => (EntryKind::Folder, inner.mode, inner.modified),
                Node::Leaf(leaf) if leaf.is_link => {
                    (EntryKind::Symlink(leaf.content.read_start()?), leaf.mode, leaf.modified)
                }
                Node::Leaf(leaf) => (EntryKind::File, leaf.mode, leaf.modified),
            };
            let path = path.as_os_str().as_bytes().into();
            send(Piece::Entry(Entry { area: Area::Workspace, path, kind, mode, owner: None, modified }))?;
            let file = node.leaf().filter(|leaf| !leaf.is_link);
            file.into_iter()
                .flat_map(|file| file.content.chunks())
                .try_for_each(|chunk| send(Piece::Data(chunk?)))
        };
        let mut outcome = Ok(());
        self.walk(&mut |path, node| {
            outcome = outcome.clone().and_then(|()| send_node(path, node));
            outcome.is_ok()
        });
        outcome
    }

    /// Rebuilds the tree that [`Self::send`] sent.
    pub fn receive(
        mut writer: BlobWriter,
        produce: impl FnOnce(&mut dyn FnMut(Piece) -> Result<()>) -> Result<()>,
    ) -> Result<Self> {
        let mut tree = Self::default();
        let mut leaves = Vec::<(PathBuf, Leaf)>::new();
        produce(&mut |piece| {
            match (piece, leaves.last_mut()) {
                (Piece::Data(bytes), Some((_, leaf))) => writer.extend(&mut leaf.content, &bytes)?,
                (Piece::Entry(Entry { path, kind, mode, modified, .. }), _) => {
                    let path = PathBuf::from(OsString::from_vec(path));
                    match kind {
                        EntryKind::File => {
                            leaves.push((path, Leaf { modified, ..Leaf::file(Blob::of([]), mode) }))
                        }
                        EntryKind::Symlink(target) => {
                            leaves.push((path, Leaf { modified, ..Leaf::link(target) }))
                        }
                        _ => tree.set(&path, Some(Node::Folder(Self::new(BTreeMap::new(), mode, modified)))),
                    }
                }
                _ => {}
            }
            Ok(())
        })?;
        for (path, leaf) in leaves {
            tree.set_leaf(&path, Some(leaf));
        }
        Ok(tree)
    }
}

impl Differences {
    pub fn is_empty(&self) -> bool {
        self.edits.is_empty() && self.made.is_empty() && self.gone.is_empty()
    }

    /// Adds the differences between two folders at `path`. `None` stands for no folder.
    pub fn add(&mut self, path: &Path, old: Option<&Tree>, new: Option<&Tree>) {
        match (old, new) {
            (Some(old), Some(new)) if old.ptr_eq(new) => return,
            (Some(old), None) => self.gone.push((path.into(), old.mode)),
            (None, Some(new)) => self.made.push((path.into(), new.mode)),
            _ => {}
        }
        fn child<'a>(tree: Option<&'a Tree>, name: &OsStr) -> Option<&'a Node> {
            tree?.nodes.get(name)
        }
        let added =
            new.into_iter().flat_map(|new| new.nodes.keys()).filter(|name| child(old, name).is_none());
        for name in old.into_iter().flat_map(|old| old.nodes.keys()).chain(added) {
            let nodes = [child(old, name), child(new, name)];
            let [old, new] = nodes.map(|node| node?.leaf());
            let is_kept = |(old, new): (&Leaf, &Leaf)| {
                old.content.ptr_eq(&new.content) && (old.mode, old.modified) == (new.mode, new.modified)
            };
            if old.or(new).is_some() && !old.zip(new).is_some_and(is_kept) {
                self.edits.push(Edit { path: path.join(name), old: old.cloned(), new: new.cloned() });
            }
            if let [old @ Some(_), new] | [old, new @ Some(_)] = nodes.map(|node| node?.folder()) {
                self.add(&path.join(name), old, new);
            }
        }
    }
}
