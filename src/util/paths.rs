//! Paths on the host.

use std::path::{Path, PathBuf};

/// Returns `path` with its links resolved, as far as it exists. Policy then gives the same answer about a
/// forbidden folder whether it exists or not.
pub fn resolve_links(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.components().next_back()) {
        (Some(parent), Some(last)) => resolve_links(parent).join(last),
        _ => path.to_owned(),
    })
}
