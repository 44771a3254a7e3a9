//! All that a sandbox has sent of its commits. None of it has been checked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::Id;
use super::user_git::ids_in;
use crate::workspace::{Blob, Edit, Leaf, Node, Tree};

#[derive(Clone)]
pub struct Bundle {
    /// The sandbox's `HEAD`.
    pub tip: Id,
    /// The commits that the sandbox has fetched or pushed, which must keep their ids.
    pub published: Vec<Id>,
    pub packs: Vec<Blob>,
    /// The files of Git LFS that the commits point to, as a store has them.
    pub lfs: Tree,
}

/// The commits of a sandbox that has ended.
#[derive(Clone)]
pub struct KeptCommits {
    pub bundle: Bundle,
    /// The files that differ from `HEAD` though they are no change, such as one that was committed and then deleted.
    /// Each has the same content on both sides.
    pub uncommitted: Vec<Edit>,
}

/// The branches, tags and stashes that a sandbox did not have checked out. Only another sandbox's git reads them.
#[derive(Clone)]
pub struct OtherRefs {
    /// Each line has an id and a ref's name. The oldest stash comes first.
    pub listing: Blob,
    pub pack: Blob,
}

impl KeptCommits {
    /// Returns all of this as files. It is a stored format. `commits` has a line for the tip, and then one for each
    /// published commit. `packs` has numbered files. `uncommitted` has numbered folders, each with `path` and any `file`.
    pub fn to_tree(&self) -> Tree {
        let file = |content: Blob| Some(Leaf::file(content, 0o644));
        let Bundle { tip, published, packs, lfs } = &self.bundle;
        let mut tree = Tree::default();
        let ids = String::from_iter([tip].into_iter().chain(published).map(|id| format!("{id}\n")));
        tree.set_leaf("commits".as_ref(), file(Blob::of(ids)));
        tree.set("lfs".as_ref(), Some(Node::Folder(lfs.clone())));
        for (number, pack) in packs.iter().enumerate() {
            tree.set_leaf(format!("packs/{number}").as_ref(), file(pack.clone()));
        }
        for (number, Edit { path, new, .. }) in self.uncommitted.iter().enumerate() {
            let folder = Path::new("uncommitted").join(number.to_string());
            tree.set_leaf(&folder.join("path"), file(Blob::of(path.as_os_str().as_bytes())));
            tree.set_leaf(&folder.join("file"), new.clone());
        }
        tree
    }

    pub fn from_tree(tree: &Tree) -> Option<Self> {
        let read = |tree: &Tree, name: &str| tree.leaf(name.as_ref())?.content.read_start().ok();
        let folder = |name: &str| tree.get(name.as_ref()).and_then(Node::folder).cloned().unwrap_or_default();
        let edit = |folder: &Tree| {
            let file = folder.leaf("file".as_ref()).cloned();
            Some(Edit {
                path: OsStr::from_bytes(&read(folder, "path")?).into(),
                old: file.clone(),
                new: file,
            })
        };
        let commits = read(tree, "commits")?;
        let mut ids = ids_in(&commits);
        let bundle = Bundle {
            tip: ids.next()?,
            published: ids.collect(),
            packs: folder("packs")
                .nodes
                .values()
                .filter_map(|node| Some(node.leaf()?.content.clone()))
                .collect(),
            lfs: folder("lfs"),
        };
        let uncommitted =
            folder("uncommitted").nodes.values().filter_map(Node::folder).filter_map(edit).collect();
        Some(Self { bundle, uncommitted })
    }
}
