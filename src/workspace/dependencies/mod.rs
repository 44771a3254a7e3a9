//! The dependency folders and build output that git ignores, and that a `host` sandbox needs.
//!
//! They are listed and not read, since they may be ten times the size of the source. They are no part of a
//! sandbox's base, so they never come back as changes.

mod inlined;
mod kinds;
mod listing;
mod uv;

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use rayon::prelude::*;

use self::kinds::Kind;
pub use self::kinds::{is_environment, of_folder};
pub use self::listing::Listings;
pub use self::uv::UvInstall;
use super::scan::Skip;
use super::{Node, Tree, View};
use crate::wire::Timestamp;

/// The dependencies of a host folder at one moment.
#[derive(Clone, Default)]
pub struct Dependencies {
    /// Each dependency folder or file, by its path in the project.
    roots: Vec<(PathBuf, Kind, Node)>,
    pub warnings: Vec<String>,
}

impl Dependencies {
    pub fn is_empty(&self) -> bool {
        self.roots.is_empty()
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().map(|(path, ..)| path.as_path())
    }

    /// Returns `files` with the dependencies among them.
    pub fn added_to(&self, files: &Tree) -> Tree {
        let mut tree = files.clone();
        self.roots.iter().for_each(|(path, _, node)| tree.set(path, Some(node.clone())));
        tree
    }

    /// The links at the top of a `node_modules` that lead to another package's source, outside the project.
    fn links_out(&self, top: &Path) -> Vec<PathBuf> {
        let mut links = Vec::new();
        for (root, _, node) in self.roots.iter().filter(|(path, ..)| path.ends_with("node_modules")) {
            let Some(tree) = node.folder() else { continue };
            let above = top.join(root);
            tree.walk(&mut |path, inner| {
                let target = inner.leaf().filter(|leaf| leaf.is_link).and_then(|link| link.target().ok());
                if let Some(target) =
                    target.filter(|target| !target.iter().any(|name| name == "node_modules"))
                {
                    let mut end = above.join(path.parent().unwrap_or(path));
                    for part in target.components() {
                        match part {
                            Component::ParentDir => drop(end.pop()),
                            _ => end.push(part),
                        }
                    }
                    links.extend((!end.starts_with(top)).then(|| root.join(path)));
                }
                path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"@"))
            });
        }
        links
    }

    /// Leaves out what was built after this time. Beside older source, a build tool would take that for fresh.
    pub fn built_by(mut self, time: Timestamp) -> Self {
        let is_later = |node: &Node| node.leaf().is_some_and(|leaf| leaf.modified > time);
        for (.., node) in self.roots.iter_mut().filter(|(_, kind, _)| *kind == Kind::Build) {
            let Node::Folder(tree) = node else { continue };
            tree.clone().walk(&mut |path, inner| {
                if is_later(inner) {
                    tree.set(path, None);
                }
                true
            });
        }
        self.roots.retain(|(_, kind, node)| *kind == Kind::Packages || !is_later(node));
        self
    }

    /// Keeps as many as fit in this many bytes, packages first. Returns the paths of the rest.
    pub fn fit_in(&mut self, mut room: u64) -> Vec<PathBuf> {
        self.roots.sort_by_key(|(_, kind, node)| (*kind == Kind::Build, node.weight()));
        let too_large = self.roots.extract_if(.., |(.., node)| {
            room.checked_sub(node.weight()).inspect(|left| room = *left).is_none()
        });
        too_large.map(|(path, ..)| path).collect()
    }
}

/// The paths of a view's dependencies, from its top.
pub(super) fn paths(view: &View) -> impl Iterator<Item = PathBuf> {
    find(view).into_iter().map(|(path, _)| path)
}

/// Finds the dependencies among all that a view ignores. The paths are from the view's top.
fn find(view: &View) -> Vec<(PathBuf, Kind)> {
    let top = &view.source.folder;
    let mut ignored = Vec::new();
    view.each_folder(|path, folder| {
        // A pattern such as `vendor/*` leaves the folder itself unignored, with at most a placeholder in it.
        let has_source = folder.tree.nodes.keys().any(|name| !name.as_encoded_bytes().starts_with(b".git"));
        let is_wholly_ignored = !has_source && !folder.left_out.is_empty() && path != Path::new("");
        let kind = is_wholly_ignored.then(|| of_folder(&top.join(path))).flatten();
        let names = folder.left_out.iter().filter(|(_, skip)| **skip == Skip::Ignored);
        ignored.extend(names.map(|(name, _)| (top.join(path).join(name), kind)));
    });
    let found = ignored.into_par_iter().with_min_len(16).flat_map_iter(|(path, kind)| match kind {
        Some(kind) => vec![(path, kind)],
        None => kinds::within_ignored(&path, top),
    });
    found.filter_map(|(path, kind)| Some((path.strip_prefix(top).ok()?.to_owned(), kind))).collect()
}

/// The host paths that a view keeps from sandboxes and that are no dependencies, by their names. A build may copy them.
type Private = HashMap<OsString, Vec<PathBuf>>;

fn private_names(view: &View, found: &[(PathBuf, Kind)]) -> Private {
    let dependencies = HashSet::<&Path>::from_iter(found.iter().map(|(path, _)| path.as_path()));
    let left_out = view.left_out(|skip| skip != Skip::Unreadable);
    let mut private = Private::new();
    for path in left_out.iter().filter(|path| !dependencies.contains(path.as_path())) {
        private
            .entry(path.file_name().unwrap_or_default().into())
            .or_default()
            .push(view.source.folder.join(path));
    }
    private
}
