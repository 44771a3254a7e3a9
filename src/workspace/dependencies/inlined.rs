//! Finding the build output that holds a value from an environment file that stays out.
//!
//! A file is read once for each change. Large compiled files are most of a build, and are read only if a smaller
//! file of the same build has such a value, as the compiler's own records then do.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use memchr::memmem::Finder;
use rayon::prelude::*;

use super::Kind;
use crate::policy::secrets;
use crate::wire::Stamp;
use crate::workspace::filter::UserFilter;
use crate::workspace::scan::Skip;
use crate::workspace::{Blob, Leaf, Node, View, git};

/// The most values that are looked for.
const MAX_VALUES: usize = 256;

#[derive(Default)]
pub struct InlinedSecrets {
    values: BTreeSet<String>,
    /// Whether each file held one of the values when it had this stamp.
    searched: HashMap<PathBuf, (Stamp, bool)>,
}

impl InlinedSecrets {
    /// Takes such files out of the builds among `roots`, and returns their paths.
    pub fn remove_from(
        &mut self,
        roots: &mut Vec<(PathBuf, Kind, Node)>,
        view: &View,
        filter: &UserFilter,
    ) -> Vec<PathBuf> {
        let values = if roots.iter().any(|(_, kind, _)| *kind == Kind::Build) {
            values(view)
        } else {
            BTreeSet::new()
        };
        let earlier = std::mem::take(&mut self.searched);
        let earlier = if values == self.values { earlier } else { HashMap::new() };
        self.values = values;
        if self.values.is_empty() {
            return Vec::new();
        }
        let finders = Vec::from_iter(self.values.iter().map(Finder::new));
        let search = |files: Vec<(PathBuf, &Leaf)>| -> Vec<_> {
            let results = files.into_par_iter().map(|(path, leaf)| {
                let known = earlier.get(&path).filter(|(stamp, _)| Some(*stamp) == leaf.stamp);
                let has_value = known.map_or_else(|| holds_any(&leaf.content, &finders), |(_, found)| *found);
                (path, leaf.stamp, has_value)
            });
            results.collect()
        };
        let mut removed = Vec::new();
        for (root, _, node) in roots.iter_mut().filter(|(_, kind, _)| *kind == Kind::Build) {
            let is_large = |leaf: &Leaf| {
                node.leaf().is_none() && matches!(&leaf.content, Blob::Host(file) if file.may_be_linked)
            };
            let (large, small) = files(root, node).into_iter().partition(|(_, leaf)| is_large(leaf));
            let mut results = search(small);
            if results.iter().any(|(.., has_value)| *has_value) {
                results.extend(search(large));
            }
            for (path, stamp, has_value) in results {
                if has_value && !filter.names(&view.source.folder.join(&path), false) {
                    if let (Node::Folder(tree), Ok(inner)) = (&mut *node, path.strip_prefix(&*root)) {
                        tree.set(inner, None);
                    }
                    removed.push(path.clone());
                }
                self.searched.extend(stamp.map(|stamp| (path, (stamp, has_value))));
            }
        }
        roots.retain(|(root, ..)| !removed.contains(root));
        removed
    }
}

/// The secret values of the files that are left out, without those that a sample beside them has too.
fn values(view: &View) -> BTreeSet<String> {
    let (mut values, mut samples) = (BTreeSet::new(), BTreeSet::new());
    view.each_folder(|path, folder| {
        for (name, skip) in &folder.left_out {
            if *skip == Skip::Secret || secrets::has_secret_name(name.as_ref(), false) {
                let content = git::read_small(&view.source.folder.join(path).join(name)).unwrap_or_default();
                values.extend(secrets::secret_values(&content));
            }
        }
        let files = folder.tree.nodes.iter().filter(|(name, _)| name.as_encoded_bytes().starts_with(b".env"));
        for leaf in files.filter_map(|(_, node)| node.leaf()) {
            samples.extend(secrets::secret_values(&leaf.content.start().unwrap_or_default()));
        }
    });
    values.difference(&samples).take(MAX_VALUES).cloned().collect()
}

fn files<'a>(root: &Path, node: &'a Node) -> Vec<(PathBuf, &'a Leaf)> {
    let mut files = Vec::from_iter(node.leaf().map(|leaf| (root.to_owned(), leaf)));
    if let Node::Folder(tree) = node {
        tree.walk(&mut |path, inner| {
            files.extend(inner.leaf().filter(|leaf| !leaf.is_link).map(|leaf| (root.join(path), leaf)));
            true
        });
    }
    files
}

fn holds_any(content: &Blob, finders: &[Finder<'_>]) -> bool {
    let longest = finders.iter().map(|finder| finder.needle().len()).max().unwrap_or(0);
    let mut window = Vec::new();
    content.chunks().map_while(Result::ok).any(|chunk| {
        // A value may lie across two chunks.
        window.drain(..window.len().saturating_sub(longest));
        window.extend(chunk);
        finders.iter().any(|finder| finder.find(&window).is_some())
    })
}
