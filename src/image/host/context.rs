//! What the `host` template needs to know about one caller and their project.

use std::path::{Path, PathBuf};

use crate::api::Caller;
use crate::policy::HostPaths;

/// The host, as one caller has it.
pub struct HostContext<'a> {
    pub caller: &'a Caller,
    pub places: &'a HostPaths,
    /// Whether the caller is this machine's user, and not a user of a shared server.
    pub is_local: bool,
    /// The caller's project, which is hidden even where it lies under `/usr`.
    pub project: &'a Path,
    /// The host folder that the sandbox has at its own path.
    pub workdir: Option<&'a Path>,
    /// Further folders that the user wants shown.
    pub extra: &'a [PathBuf],
    pub secret_files: &'a [PathBuf],
}
