//! The front ends: the command line, MCP and HTTP. Each translates between its protocol and the API, and decides
//! nothing.

pub mod cli;
pub mod http;
pub mod mcp;
mod timeline;

use std::path::{Path, PathBuf};

use crate::api::{Error, Project, Result, expand_home};
use crate::install::wsl;

/// Resolves folders into a project and its other roots. The first folder is the project, or the working folder if there
/// is none.
fn project_in(folders: &[PathBuf]) -> Result<Project> {
    let resolve = |given: &Path| {
        let given = wsl::linux_path(given);
        let folder = std::env::home_dir().map_or_else(|| given.clone(), |home| expand_home(&given, &home));
        let found = folder.canonicalize().ok().filter(|folder| folder.is_dir());
        found.ok_or_else(|| {
            Error::not_found(format!("the project {} is not a folder. Correct --project", folder.display()))
        })
    };
    let folder = resolve(folders.first().map_or(Path::new("."), |first| first))?;
    Ok(Project {
        folder,
        other_roots: folders.iter().skip(1).map(|root| resolve(root)).collect::<Result<_>>()?,
    })
}

/// Returns the folders that were really named. A client with no folder open passes an empty path, or the name of its
/// variable. A root that no longer exists is left out with a warning, so that the others still work.
fn named_folders(project: Option<PathBuf>, roots: Vec<PathBuf>) -> Vec<PathBuf> {
    let is_named =
        |folder: &PathBuf| !folder.as_os_str().is_empty() && !folder.to_string_lossy().starts_with("${");
    let exists = |root: &PathBuf| {
        let exists = project_in(std::slice::from_ref(root)).is_ok();
        if !exists {
            eprintln!("fumehood: the root {root:?} is not a folder, and is left out");
        }
        exists
    };
    project.into_iter().filter(is_named).chain(roots.into_iter().filter(is_named).filter(exists)).collect()
}
