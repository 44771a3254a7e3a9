//! What `install` and `init` share: which folders may be projects, and writing a user's file with a backup.

use std::path::{Path, PathBuf};

use crate::api::{Caller, Error, Frontend, Result};
use crate::install::FileEdit;
use crate::policy::HostPaths;
use crate::store::StateFolder;
use crate::{daemon, frontends};

pub fn places() -> Result<HostPaths> {
    let (state, Caller { home, config, .. }) = daemon::state_and_caller(Frontend::Cli)?;
    Ok(HostPaths { home: home.canonicalize().unwrap_or(home), state, config })
}

/// Writes an edit, and returns the path of its backup. The backup of a project's file may hold tokens, so it goes in
/// the state folder, where git does not look.
pub fn write(edit: &FileEdit, project: &Path, places: &HostPaths) -> Result<Option<PathBuf>> {
    if !edit.path.starts_with(project) || places.refusal_reason(project).is_some() {
        return edit.write(None);
    }
    daemon::secure_folder(&places.state).map_err(Error::internal)?;
    edit.write(Some(&StateFolder(places.state.clone()).backups()))
}

/// Resolves a folder, and fails unless it may be a project.
pub fn check_project_folder(given: &Path, places: &HostPaths) -> Result<PathBuf> {
    let folder = frontends::project_in(&[given.into()])
        .map_err(|_| Error::not_found(format!("{} is not a folder. Check its path", given.display())))?
        .folder;
    match places.refusal_reason(&folder) {
        Some(objection) => Err(Error::denied(format!(
            "{} cannot be a project: {objection}. Name a project's own folder",
            folder.display()
        ))),
        None => Ok(folder),
    }
}
