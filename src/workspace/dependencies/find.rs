//! Finds the dependencies among the paths that a view leaves out.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::workspace::View;
use crate::workspace::dependency_kind::{self, Kind};
use crate::workspace::scan::SkipReason;

/// Returns the paths of a view's dependencies, from its top.
pub fn paths(view: &View) -> impl Iterator<Item = PathBuf> {
    find(view).into_iter().map(|(path, _)| path)
}

/// Finds the dependencies among all that a view ignores. The paths are from the view's top.
pub fn find(view: &View) -> Vec<(PathBuf, Kind)> {
    let top = &view.source.folder;
    let mut ignored = Vec::new();
    view.each_folder(|path, folder| {
        // A pattern such as `vendor/*` leaves the folder itself unignored, with at most a placeholder in it.
        let has_source = folder.tree.nodes.keys().any(|name| !name.as_encoded_bytes().starts_with(b".git"));
        let is_wholly_ignored = !has_source && !folder.left_out.is_empty() && path != Path::new("");
        let kind = is_wholly_ignored.then(|| dependency_kind::of_folder(&top.join(path))).flatten();
        let names = folder.left_out.iter().filter(|(_, skip)| **skip == SkipReason::Ignored);
        ignored.extend(names.map(|(name, _)| (top.join(path).join(name), kind)));
    });
    let found = ignored.into_par_iter().with_min_len(16).flat_map_iter(|(path, kind)| match kind {
        Some(kind) => vec![(path, kind)],
        None => dependency_kind::within_ignored(&path, top),
    });
    found.filter_map(|(path, kind)| Some((path.strip_prefix(top).ok()?.to_owned(), kind))).collect()
}

/// The host paths that a view keeps from sandboxes and that are no dependencies, by their names. A build may copy them.
pub type PrivatePaths = HashMap<OsString, Vec<PathBuf>>;

pub fn private_names(view: &View, found: &[(PathBuf, Kind)]) -> PrivatePaths {
    let dependencies = HashSet::<&Path>::from_iter(found.iter().map(|(path, _)| path.as_path()));
    let left_out = view.left_out(|skip| skip != SkipReason::Unreadable);
    let mut private = PrivatePaths::new();
    for path in left_out.iter().filter(|path| !dependencies.contains(path.as_path())) {
        private
            .entry(path.file_name().unwrap_or_default().into())
            .or_default()
            .push(view.source.folder.join(path));
    }
    private
}
