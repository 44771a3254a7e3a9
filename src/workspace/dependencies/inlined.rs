//! Finds the build output that holds a value from an environment file that stays out.
//!
//! A file is read once for each change. Intermediate objects and libraries are most of a build, and are read only
//! if another file of the same build has such a value, as its programs or the compiler's records then do.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use aho_corasick::AhoCorasick;
use rayon::prelude::*;

use crate::policy::{secret_text, secrets};
use crate::wire::Stamp;
use crate::workspace::dependency_kind::Kind;
use crate::workspace::filter::UserFilter;
use crate::workspace::scan::SkipReason;
use crate::workspace::{Blob, Leaf, Node, View, host_file};

/// The most values that are looked for.
const MAX_VALUES: usize = 256;
/// A build's programs and libraries lie at most this deep in it, as `target/debug/app` does.
const OUTPUT_DEPTH: usize = 2;
/// Bundlers and generators write these in `node_modules`.
const CACHES_AMONG_PACKAGES: [&str; 3] = [".cache", ".prisma", ".vite"];
/// Such a file cannot be searched, and is made from the build's other files. It stays out if one of those does.
const COMPRESSED: [&str; 12] =
    ["gz", "tgz", "br", "zst", "xz", "bz2", "zip", "jar", "war", "apk", "whl", "nupkg"];

#[derive(Default)]
pub struct InlinedSecrets {
    values: BTreeSet<String>,
    /// Whether each file held one of the values when it had this stamp.
    searched: HashMap<PathBuf, (Stamp, bool)>,
}

impl InlinedSecrets {
    /// Takes the files that hold a secret value out of the builds among `roots`, and returns their paths.
    pub fn remove_from(
        &mut self,
        roots: &mut Vec<(PathBuf, Kind, Node)>,
        view: &View,
        filter: &UserFilter,
    ) -> Vec<PathBuf> {
        let builds = Vec::from_iter(roots.iter().flat_map(|(root, kind, node)| builds(root, *kind, node)));
        let values = if builds.is_empty() { BTreeSet::new() } else { values(view) };
        let earlier = std::mem::take(&mut self.searched);
        let earlier = if values == self.values { earlier } else { HashMap::new() };
        self.values = values;
        if self.values.is_empty() {
            return Vec::new();
        }
        let finder = AhoCorasick::new(self.values.iter().flat_map(|value| forms(value)))
            .expect("the values are few and short");
        let search = |files: Vec<(PathBuf, &Leaf)>| -> Vec<_> {
            let results = files.into_par_iter().map(|(path, leaf)| {
                let known = earlier.get(&path).filter(|(stamp, _)| Some(*stamp) == leaf.stamp);
                let has_value = known.map_or_else(|| holds_any(&leaf.content, &finder), |(_, found)| *found);
                (path, leaf.stamp, has_value)
            });
            results.collect()
        };
        let mut removed = BTreeSet::new();
        for (top, node) in builds {
            let is_intermediate = |(path, leaf): &(PathBuf, &Leaf)| {
                path.iter().count() > top.iter().count() + OUTPUT_DEPTH
                    && matches!(&leaf.content, Blob::Host(file) if file.may_be_linked)
                    && !top.iter().any(|name| name == "node_modules")
            };
            let (intermediate, others) = files(&top, node).into_iter().partition(is_intermediate);
            let mut results = search(others);
            let is_tainted = results.iter().any(|(.., has_value)| *has_value);
            if is_tainted {
                results.extend(search(intermediate));
            }
            for (path, stamp, has_value) in results {
                if (has_value || is_tainted && is_compressed(&path))
                    && !filter.names(&view.source.folder.join(&path), false)
                {
                    removed.insert(path.clone());
                }
                self.searched.extend(stamp.map(|stamp| (path, (stamp, has_value))));
            }
        }
        roots.retain(|(root, ..)| !removed.contains(root));
        for (root, _, node) in roots {
            if let Node::Folder(tree) = node {
                for inner in removed.iter().filter_map(|path| path.strip_prefix(&*root).ok()) {
                    tree.set(inner, None);
                }
            }
        }
        removed.into_iter().collect()
    }
}

/// Returns a value in each encoding, and in UTF-16, as .NET and Windows programs keep their strings.
fn forms(value: &str) -> impl Iterator<Item = Vec<u8>> + use<> {
    let wide = Vec::from_iter(value.encode_utf16().flat_map(u16::to_le_bytes));
    secret_text::encodings(value).into_iter().map(String::into_bytes).chain([wide])
}

fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|found| COMPRESSED.iter().any(|known| found == *known))
}

/// Returns the parts of a dependency that a build has written.
fn builds<'a>(root: &Path, kind: Kind, node: &'a Node) -> Vec<(PathBuf, &'a Node)> {
    if kind == Kind::Build {
        return vec![(root.into(), node)];
    }
    let cache = |name: &&str| Some((root.join(name), node.folder()?.get(name.as_ref())?));
    CACHES_AMONG_PACKAGES.iter().filter_map(cache).collect()
}

/// Returns the secret values of the files that are left out, without those that a sample beside them has too.
fn values(view: &View) -> BTreeSet<String> {
    let mut values = BTreeSet::new();
    let mut samples = BTreeSet::new();
    view.each_folder(|path, folder| {
        for (name, skip) in &folder.left_out {
            if *skip == SkipReason::Secret || secrets::has_secret_name(name.as_ref(), false) {
                let content =
                    host_file::read_small(&view.source.folder.join(path).join(name)).unwrap_or_default();
                values.extend(secrets::secret_values(&content));
            }
        }
        let files = folder.tree.nodes.iter().filter(|(name, _)| name.as_encoded_bytes().starts_with(b".env"));
        for leaf in files.filter_map(|(_, node)| node.leaf()) {
            samples.extend(secrets::secret_values(&leaf.content.read_start().unwrap_or_default()));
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

fn holds_any(content: &Blob, finder: &AhoCorasick) -> bool {
    let mut window = Vec::new();
    content.chunks().map_while(Result::ok).any(|chunk| {
        // A value may lie across two chunks.
        window.drain(..window.len().saturating_sub(finder.max_pattern_len()));
        window.extend(chunk);
        finder.is_match(&window)
    })
}
