//! The listed dependencies of a host folder, and the choice of those that a sandbox gets.

use std::path::{Component, Path, PathBuf};

use crate::wire::Timestamp;
use crate::workspace::dependency_kind::Kind;
use crate::workspace::{Node, Tree};

/// The dependencies of a host folder at one moment.
#[derive(Clone, Default)]
pub struct Dependencies {
    /// Each dependency folder or file, by its path in the project.
    pub(super) roots: Vec<(PathBuf, Kind, Node)>,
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
        for (path, _, node) in &self.roots {
            tree.set(path, Some(node.clone()));
        }
        tree
    }

    /// Returns the links at the top of a `node_modules` that lead to another package's source, outside the project.
    pub(super) fn links_out(&self, top: &Path) -> Vec<PathBuf> {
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
    pub fn fit_in(&mut self, mut budget: u64) -> Vec<PathBuf> {
        self.roots.sort_by_key(|(_, kind, node)| (*kind == Kind::Build, node.disk_usage()));
        let too_large = self.roots.extract_if(.., |(.., node)| {
            let Some(left) = budget.checked_sub(node.disk_usage()) else { return true };
            budget = left;
            false
        });
        too_large.map(|(path, ..)| path).collect()
    }
}
