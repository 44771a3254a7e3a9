//! The ways in. A door translates between its protocol and the API, and decides nothing.

pub mod cli;
pub mod mcp;

use std::path::Path;

use crate::api::{Error, Project, Result, expand_home};

/// The project in `folder`, or else in the working folder.
fn project_in(folder: Option<&Path>) -> Result<Project> {
    let given = folder.unwrap_or(Path::new("."));
    let folder = std::env::home_dir().map_or_else(|| given.to_owned(), |home| expand_home(given, &home));
    match folder.canonicalize() {
        Ok(folder) if folder.is_dir() => Ok(Project { folder, other_roots: Vec::new() }),
        _ => Err(Error::not_found(format!(
            "the project {} is not a folder. Correct --project",
            folder.display()
        ))),
    }
}
