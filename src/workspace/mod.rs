//! A host folder as a tree for a sandbox: the user's work and its git history, without their secrets.
//!
//! The host folder is only ever read, by directory handle, and no link in it is followed. The host's git
//! is asked two questions about the user's own repository, and never sees anything that a guest wrote.

mod filter;
mod git;
mod git_config;
mod secrets;
mod sink;
mod walk;

use std::path::{Path, PathBuf};

use crate::api::{Caller, Result};
use crate::policy::WorkspacePolicy;
use crate::wire::Piece;

pub struct Source {
    /// With its links resolved.
    pub folder: PathBuf,
    /// The folders that the user allows. If none holds `folder`, they have approved that itself.
    pub roots: Vec<PathBuf>,
    pub policy: WorkspacePolicy,
    /// Fumehood's own state, config, templates and images, and the credentials' files. None is ever part of a workspace.
    pub own_paths: Vec<PathBuf>,
    pub caller: Caller,
    pub max_bytes: u64,
}

impl Source {
    /// The nearest root: what lies between it and `folder` was the caller's choice, not the user's.
    fn root(&self) -> &Path {
        self.folder
            .ancestors()
            .find(|above| self.roots.iter().any(|root| root == above))
            .unwrap_or(&self.folder)
    }
}

#[derive(Debug, Default)]
pub struct Copied {
    pub warnings: Vec<String>,
    /// For each repository, the tracked files that were left out, relative to it. The sandbox's git must
    /// be told of them, or it would show them as deleted.
    pub withheld: Vec<(PathBuf, Vec<PathBuf>)>,
}

/// Gives each piece of the copy to `send`, but for the final [`Piece::End`].
pub fn copy(source: &Source, send: &mut dyn FnMut(Piece) -> Result<()>) -> Result<Copied> {
    walk::copy(source, sink::Sink::new(send, source.max_bytes))
}

/// A warning about some paths, which names the first few. `None` if there are none.
fn warning<P: AsRef<Path>>(paths: &[P], before: &str, after: &str) -> Option<String> {
    const NAMED: usize = 10;
    let named: Vec<_> = paths.iter().take(NAMED).map(|path| path.as_ref().to_string_lossy()).collect();
    let rest = if paths.len() > NAMED { format!(" and {} more", paths.len() - NAMED) } else { String::new() };
    (!paths.is_empty()).then(|| format!("{before}: {}{rest}. {after}", named.join(", ")))
}
