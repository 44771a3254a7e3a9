//! Stores a sandbox's base as its differences from [layers](super::layers) that are on disk already, which is quick at any size.
//!
//! The file is a stored format. It is the pieces of one tree, in the wire's frames. The folder `files` has the files that differ
//! from the layers, with the [`UserEdits`]. The file `hidden` names what the layers have and the base lacks, each path followed by a zero.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::blob::{HostFile, storage_error};
use super::{Blob, BlobWriter, Differences, Layers, Leaf, Node, Tree, UserEdits};
use crate::api::Result;
use crate::wire::{self, Piece, Timestamp};

const FILES: &str = "files";
const HIDDEN: &str = "hidden";

/// What some layers have of a sandbox's first base.
#[derive(Clone)]
pub struct BaseLayers {
    /// The layers' folders, lowest first.
    pub folders: Vec<PathBuf>,
    /// What the layers show, without the hidden paths.
    pub tree: Tree,
    hidden: Vec<PathBuf>,
}

impl BaseLayers {
    pub fn new(layers: &Layers, base: &Tree) -> Self {
        let mut tree = layers.tree();
        let mut hidden = Vec::new();
        find_hidden(&tree, base, &mut PathBuf::new(), &mut hidden);
        hidden.iter().for_each(|path| tree.set(path, None));
        Self { folders: layers.paths().into(), tree, hidden }
    }

    /// Replaces the file in one step, and blocks. The file is not synced, and neither are the layers.
    pub fn write(&self, file: &Path, base: &Tree, user_edits: &UserEdits) -> Result<()> {
        let Differences { edits, made, gone } = self.tree.differences(base);
        let mut hidden = Vec::from_iter(gone.into_iter().map(|(path, _)| path));
        let mut files = Tree::default().with(Differences { made, ..Differences::default() });
        for edit in edits {
            hidden.extend(edit.old.map(|_| edit.path.clone()));
            files.set_leaf(&edit.path, edit.new.filter(|leaf| !leaf.is_ignored));
        }
        let own = Path::new(UserEdits::FOLDER);
        files.set(own, user_edits.store_in(base.clone()).get(own).cloned());
        let names = self.hidden.iter().chain(&hidden).flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]);
        let mut top = Tree::default();
        top.set(FILES.as_ref(), Some(Node::Folder(files)));
        top.set_leaf(HIDDEN.as_ref(), Some(Leaf::file(Blob::of(Vec::from_iter(names).concat()), 0o644)));

        let draft = file.with_extension("draft");
        let mut writer = BufWriter::new(File::create(&draft).map_err(storage_error)?);
        let mut send = |piece| writer.write_all(&wire::encode(&piece)?).map_err(storage_error);
        let written = top.send(&mut send).and_then(|()| send(Piece::End));
        let placed = written
            .and_then(|()| writer.flush().and_then(|()| fs::rename(&draft, file)).map_err(storage_error));
        placed.inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Returns the layers, and the base with the [`UserEdits`] in it. A file that `current` has unchanged is not read. This blocks.
    pub fn read(
        file: &Path,
        folders: Vec<PathBuf>,
        current: &Tree,
        writers: [BlobWriter; 2],
    ) -> Result<(Self, Tree)> {
        let [for_file, for_layers] = writers;
        let mut reader = BufReader::new(File::open(file).map_err(storage_error)?);
        let top = Tree::receive(for_file, |send| {
            loop {
                match wire::decode(&mut reader, wire::REQUEST_LIMIT)? {
                    Piece::End => return Ok(()),
                    piece => send(piece)?,
                }
            }
        })?;
        let mut names = Vec::new();
        top.leaf(HIDDEN.as_ref())
            .map_or(Ok(()), |leaf| leaf.content.write_to(&mut names))
            .map_err(storage_error)?;
        let hidden = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        let hidden = HashSet::from_iter(hidden.map(|name| PathBuf::from(OsStr::from_bytes(name))));

        let mut layers = LayerReader { hidden: &hidden, current, writer: for_layers, tree: Tree::default() };
        for folder in &folders {
            layers.add(folder, Path::new("")).map_err(storage_error)?;
        }
        let tree = layers.tree;
        let mut base = tree.clone();
        top.get(FILES.as_ref()).and_then(Node::folder).cloned().unwrap_or_default().walk(
            &mut |path, node| {
                let is_merged = node.folder().is_some() && base.get(path).and_then(Node::folder).is_some();
                if !is_merged {
                    base.set(path, Some(node.clone()));
                }
                is_merged
            },
        );
        Ok((Self { folders, tree, hidden: hidden.into_iter().collect() }, base))
    }
}

/// Lists the topmost paths that `shown` has, and that the base lacks or ignores.
fn find_hidden(shown: &Tree, base: &Tree, path: &mut PathBuf, hidden: &mut Vec<PathBuf>) {
    for (name, node) in &shown.nodes {
        match (node, base.nodes.get(name)) {
            (Node::Leaf(_), Some(Node::Leaf(leaf))) if !leaf.is_ignored => {}
            (Node::Folder(shown), Some(Node::Folder(base))) => {
                path.push(name);
                find_hidden(shown, base, path, hidden);
                path.pop();
            }
            _ => hidden.push(path.join(name)),
        }
    }
}

/// Reads layers, lowest first. Only the daemon has written in them.
struct LayerReader<'a> {
    hidden: &'a HashSet<PathBuf>,
    current: &'a Tree,
    writer: BlobWriter,
    tree: Tree,
}

impl LayerReader<'_> {
    fn add(&mut self, folder: &Path, inner: &Path) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = inner.join(entry.file_name());
            if self.hidden.contains(&path) {
                continue;
            }
            let metadata = entry.metadata()?;
            let modified = Timestamp { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() };
            if metadata.is_dir() {
                if self.tree.get(&path).and_then(Node::folder).is_none() {
                    self.tree.set(&path, Some(Node::Folder(Tree::new([].into(), metadata.mode(), modified))));
                }
                self.add(&entry.path(), &path)?;
            } else if metadata.is_symlink() {
                let leaf = Leaf::link(fs::read_link(entry.path())?.as_os_str().as_bytes());
                self.tree.set_leaf(&path, Some(Leaf { modified, ..leaf }));
            } else if metadata.is_file() {
                let name = entry.file_name().into();
                let file = HostFile {
                    folder: folder.into(),
                    name,
                    size: metadata.len(),
                    owner: (0, 0),
                    may_be_linked: false,
                };
                let leaf = Leaf { modified, ..Leaf::file(Blob::Host(Arc::new(file)), metadata.mode()) };
                let content = self.content_of(&path, &leaf).map_err(io::Error::other)?;
                self.tree.set_leaf(&path, Some(Leaf { content, ..leaf }));
            } else {
                // A device marks what the layers beneath have as deleted.
                self.tree.set(&path, None);
            }
        }
        Ok(())
    }

    /// Returns content that outlasts the layer.
    fn content_of(&mut self, path: &Path, leaf: &Leaf) -> Result<Blob> {
        let is_unchanged = |known: &&Leaf| !known.is_link && known.pristine_stamp() == leaf.pristine_stamp();
        if let Some(known) = self.current.leaf(path).filter(is_unchanged) {
            return Ok(known.content.clone());
        }
        let mut content = Blob::of([]);
        leaf.content.chunks().try_for_each(|chunk| self.writer.extend(&mut content, &chunk?))?;
        Ok(content)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::workspace::{FileAccess, is_same};

    /// Each step sets a file, a link or nothing at a path, so files and folders replace each other.
    fn steps() -> impl Strategy<Value = Vec<(String, u8)>> {
        prop::collection::vec(("[abc](/[abc]){0,2}", 0..6u8), 0..10)
    }

    fn after(tree: &Tree, steps: &[(String, u8)]) -> Tree {
        let mut tree = tree.clone();
        for (path, kind) in steps {
            let file = Leaf::file(Blob::of(format!("{path} {kind}")), 0o644);
            let leaf = match kind {
                0 => None,
                1 => Some(Leaf::link("a")),
                2 => Some(Leaf { mode: 0o755, ..file }),
                3 => Some(Leaf { is_ignored: true, ..file }),
                _ => Some(file),
            };
            tree.set(path.as_ref(), leaf.map(Node::Leaf));
        }
        tree
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 128, ..crate::seeded() })]

        #[test]
        fn a_base_comes_back_whatever_its_layers_show([lower, upper, own, later, on_host] in [steps(), steps(), steps(), steps(), steps()]) {
            let storage = tempfile::tempdir().unwrap();
            let access = FileAccess::Overlay(rustix::process::geteuid().as_raw(), 0);
            let mut layers = Layers::default();
            layers.update(&after(&Tree::default(), &lower), storage.path(), access).unwrap();
            let in_use = layers.clone();
            layers.update(&after(&in_use.tree(), &upper), storage.path(), access).unwrap();
            let mut base = after(&layers.tree(), &own);
            let mut stored = BaseLayers::new(&layers, &base);
            let file = storage.path().join("base");
            for steps in [&later, &own] {
                base = after(&base, steps);
                stored.write(&file, &base, &UserEdits::default()).unwrap();
                let writers = [(); 2].map(|()| BlobWriter::new(storage.path()));
                let (again, mut read) = BaseLayers::read(&file, layers.paths().into(), &after(&base, &on_host), writers).unwrap();
                UserEdits::take_from(&mut read);
                let expected = base.filter(|_, node| node.leaf().is_none_or(|leaf| !leaf.is_ignored));
                let found = expected.differences(&read);
                prop_assert!(found.made.is_empty() && found.gone.is_empty(), "{found:?}");
                prop_assert!(found.edits.iter().all(|edit| is_same(edit.old.as_ref(), edit.new.as_ref())), "{found:?}");
                stored = again;
            }
        }
    }
}
