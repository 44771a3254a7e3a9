//! The ways in. A door translates between its protocol and the API, and decides nothing.

pub mod cli;
pub mod mcp;

use std::path::{Path, PathBuf};

use crate::api::{Error, Project, Result};

/// The project in `folder`, or else in the working folder.
fn project_in(folder: Option<&Path>) -> Result<Project> {
    let folder = match (folder.unwrap_or(Path::new(".")), std::env::home_dir()) {
        (folder, Some(home)) if folder.starts_with("~") => {
            home.join(folder.iter().skip(1).collect::<PathBuf>())
        }
        (folder, _) => folder.to_owned(),
    };
    match folder.canonicalize() {
        Ok(folder) if folder.is_dir() => Ok(Project { folder, other_roots: Vec::new() }),
        _ => Err(Error::not_found(format!(
            "the project {} is not a folder. Correct --project",
            folder.display()
        ))),
    }
}
