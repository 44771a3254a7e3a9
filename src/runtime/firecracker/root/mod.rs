//! Writes an image's layers as one read-only disk, with no root and no other program.
//!
//! No path of the image ever touches the host's file system. The same layers always give the same bytes, which a saved
//! machine depends on: it remembers where on this disk its open files are.

mod squashfs;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use self::squashfs::{Body, Node, Writer};
use crate::api::{Digest, Error, Result};
use crate::image::layer::{self, Entry, Kind};
use crate::image::{Image, ProgressMeter};
use crate::util::atomic_file::sync_folder;

/// The root image's file name. A change to what is written needs a new name, and the old writer must stay for the
/// snapshots that use this name.
const NAME: &str = "root-1.squashfs";

/// Returns the path of an image's root disk in the library.
pub fn place(image: &Image) -> PathBuf {
    image.library.for_machines(&image.id).join(NAME)
}

/// Writes the image's root disk. This call blocks.
pub fn build(image: &Image, meter: &ProgressMeter) -> Result<()> {
    let library = &image.library;
    let scratch = image.library.scratch()?;
    meter.begin("making the root image", image.size());
    let build = || {
        let file = File::create_new(scratch.path.join(NAME))?;
        let mut stack = Stack::new(BufWriter::with_capacity(1 << 20, &file))?;
        for layer in &image.layers {
            if stack.add_layer(meter.reader(File::open(library.layer(layer))?))? != *layer {
                return Err(io::Error::other(format!("the layer {layer} has changed on disk")));
            }
        }
        stack.finish()?;
        file.set_permissions(fs::Permissions::from_mode(0o444))?;
        file.sync_all()?;
        fs::create_dir_all(library.for_machines(&image.id))?;
        fs::rename(scratch.path.join(NAME), place(image))?;
        sync_folder(&library.for_machines(&image.id))
    };
    build().map_err(|error| {
        Error::unavailable(format!(
            "cannot make a root image in {}: {error}. Check the space there, or `fumehood template rm` the image",
            library.folder().display()
        ))
    })
}

/// The layers so far, as an overlay would show them.
struct Stack<W> {
    writer: Writer<W>,
    nodes: Vec<Node>,
    /// Each path's node, and the last layer that named it.
    paths: BTreeMap<PathBuf, (usize, usize)>,
    layer: usize,
}

impl<W: io::Write + io::Seek> Stack<W> {
    fn new(out: W) -> io::Result<Self> {
        let paths = BTreeMap::from([(PathBuf::new(), (0, 0))]);
        Ok(Self { writer: Writer::new(out)?, nodes: vec![Node::FOLDER], paths, layer: 0 })
    }

    fn add_layer(&mut self, archive: impl Read) -> io::Result<Digest> {
        self.layer += 1;
        layer::walk(archive, |entry| {
            let path = entry.path;
            self.add(entry).map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))
        })
    }

    fn add(&mut self, Entry { path, kind, mode, owner, modified, content, .. }: Entry<'_>) -> io::Result<()> {
        let modified = modified.try_into().unwrap_or(u32::MAX);
        let node = |body| Node { body, mode: mode & 0o7777, owner, modified };
        self.make_folders(path.parent().unwrap_or(path));
        match kind {
            Kind::Special => {}
            Kind::Whiteout => self.remove(path, self.layer),
            Kind::Opaque => {
                self.make_folders(path);
                self.remove(path, self.layer);
            }
            Kind::Folder => {
                self.make_folders(path);
                self.nodes[self.paths[path].0] = node(Body::Folder);
            }
            Kind::File => {
                let body = self.writer.add_content(content)?;
                self.put_new(path, node(body));
            }
            Kind::Symlink(target) => self.put_new(path, node(Body::Symlink(target))),
            Kind::HardLink(original) => {
                let found =
                    self.paths.get(&original).filter(|(node, _)| self.nodes[*node].body != Body::Folder);
                self.put(
                    path,
                    found.ok_or_else(|| layer::invalid_archive("it is a hard link to no file"))?.0,
                );
            }
        }
        Ok(())
    }

    /// Makes a path and its parents folders, and replaces whatever else is in their way.
    fn make_folders(&mut self, path: &Path) {
        let is_due = |above: &&Path| {
            self.paths
                .get(*above)
                .is_none_or(|&(node, layer)| layer < self.layer || self.nodes[node].body != Body::Folder)
        };
        for folder in Vec::from_iter(path.ancestors().take_while(is_due)).into_iter().rev() {
            match self.paths.get_mut(folder).filter(|(node, _)| self.nodes[*node].body == Body::Folder) {
                Some((_, layer)) => *layer = self.layer,
                None => self.put_new(folder, Node::FOLDER),
            }
        }
    }

    fn put_new(&mut self, path: &Path, node: Node) {
        self.nodes.push(node);
        self.put(path, self.nodes.len() - 1);
    }

    fn put(&mut self, path: &Path, node: usize) {
        self.remove(path, usize::MAX);
        self.paths.insert(path.into(), (node, self.layer));
    }

    /// Removes what the layers under `below` have at a path, and beneath that path.
    fn remove(&mut self, path: &Path, below: usize) {
        let beneath = self.paths.range(path.to_owned()..).take_while(|(other, _)| other.starts_with(path));
        let removed =
            Vec::from_iter(beneath.filter(|(_, (_, layer))| *layer < below).map(|(path, _)| path.clone()));
        for path in removed {
            self.paths.remove(&path);
        }
    }

    fn finish(self) -> io::Result<()> {
        let paths = Vec::from_iter(self.paths.iter().map(|(path, (node, _))| (path.as_path(), *node)));
        self.writer.finish(&self.nodes, &paths)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tar::EntryType::{self, Directory, Link, Regular, Symlink};

    use super::*;

    fn stacked(layers: &[Vec<(&str, EntryType, &str)>]) -> io::Result<Stack<io::Cursor<Vec<u8>>>> {
        let mut stack = Stack::new(io::Cursor::default())?;
        layers.iter().try_for_each(|layer| stack.add_layer(&layer::raw_archive(layer)[..]).map(drop))?;
        Ok(stack)
    }

    #[test]
    fn layers_stack_as_in_an_overlay() {
        let files = |paths: &[&'static str]| Vec::from_iter(paths.iter().map(|path| (*path, Regular, "x")));
        let lower = [
            files(&["gone/a", "emptied/old", "emptied/sub/old", "kept/a", "was-folder/a"]),
            vec![("lib", Symlink, "kept")],
        ];
        let upper = [
            files(&[".wh.gone", "emptied/sub/new", "emptied/.wh..wh..opq", "was-folder", "lib/b"]),
            vec![("same", Link, "kept/a")],
        ];
        let stack = stacked(&[lower.concat(), upper.concat()]).unwrap();
        let paths = Vec::from_iter(stack.paths.keys().map(|path| path.to_str().unwrap()));
        assert_eq!(
            paths.join(" "),
            " emptied emptied/sub emptied/sub/new kept kept/a lib lib/b same was-folder"
        );
        assert_eq!(stack.paths[Path::new("same")].0, stack.paths[Path::new("kept/a")].0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_layers_give_a_tree_or_a_refusal(
            layers in prop::collection::vec(
                prop::collection::vec(("(a|b|\\.wh\\.a)(/(a|b|\\.wh\\.b|\\.wh\\.\\.wh\\.\\.opq)){0,2}", 0..4usize, "a|b/a"), 0..5),
                1..4,
            ),
        ) {
            let kinds = [Regular, Directory, Symlink, Link];
            let layers = layers.iter().map(|layer| layer.iter().map(|(path, kind, to)| (&path[..], kinds[*kind], &to[..])).collect());
            if let Ok(stack) = stacked(&Vec::from_iter(layers)) {
                for parent in stack.paths.keys().filter_map(|path| path.parent()) {
                    prop_assert_eq!(&stack.nodes[stack.paths[parent].0].body, &Body::Folder);
                }
                prop_assert!(stack.finish().is_ok());
            }
        }
    }
}
