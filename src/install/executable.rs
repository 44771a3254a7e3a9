//! The path by which a client starts Fumehood. It must outlast an upgrade, and the cache of `npx` or `uvx`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::client::NAME;
use super::environment::on_path;
use crate::api::{Error, Result};
use crate::util::atomic_file::AtomicFile;

pub struct Executable {
    pub path: PathBuf,
    /// The running executable, if `path` is to be a copy of it.
    original: Option<PathBuf>,
}

/// Returns the virtual environment or the `node_modules` that holds a program, and that may be deleted at any time. A
/// global install by npm, in `lib/node_modules`, is not temporary.
fn temporary_install(program: &Path) -> Option<&Path> {
    let environment = program.ancestors().nth(2).filter(|folder| folder.join("pyvenv.cfg").exists());
    let packages = program.ancestors().filter(|folder| folder.ends_with("node_modules")).last();
    environment.or(packages.filter(|folder| !folder.ends_with("lib/node_modules")))
}

impl Executable {
    /// Chooses the path. A link on the `PATH` comes first, such as `pipx install` and `uv tool install` make.
    pub fn find(state: &Path) -> Result<Self> {
        let own = std::env::current_exe().and_then(|own| own.canonicalize()).map_err(Error::internal)?;
        let temporary = temporary_install(&own);
        let lasts = |link: &PathBuf| {
            let folder = link.parent().and_then(|folder| folder.canonicalize().ok()).unwrap_or_default();
            link.canonicalize().is_ok_and(|found| found == own)
                && temporary.is_none_or(|install| !folder.starts_with(install))
        };
        Ok(match (on_path(NAME).find(lasts), temporary) {
            (Some(path), _) => Self { path, original: None },
            (None, Some(_)) => Self { path: state.join("bin").join(NAME), original: Some(own) },
            (None, None) => Self { path: own, original: None },
        })
    }

    pub fn is_copy(&self) -> bool {
        self.original.is_some()
    }

    /// Makes the copy, if one is needed. A running server keeps the file that it has.
    pub fn install(&self) -> Result<()> {
        let Some(original) = &self.original else { return Ok(()) };
        let copy = || {
            let mut copy = AtomicFile::create(&self.path)?;
            let mut original = File::open(original)?;
            io::copy(&mut original, &mut copy)?;
            copy.file().set_permissions(original.metadata()?.permissions())?;
            copy.commit().map(drop)
        };
        copy().map_err(|error| {
            Error::unavailable(format!(
                "cannot copy Fumehood to {}: {error}. Check the space and rights there",
                self.path.display()
            ))
        })
    }
}
