//! One of the user's files, as it is and as it is to be.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::document::Document;
use crate::api::{Error, Result};
use crate::workspace::diff::Differ;
use crate::workspace::{Blob, Change, Leaf};

/// Claude Code keeps its history in the same file.
const MAX_SIZE: u64 = 256 << 20;
const BACKUP: &str = ".fumehood-backup";

pub struct Revision {
    pub path: PathBuf,
    before: Option<Vec<u8>>,
    after: Option<Vec<u8>>,
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    let outcome = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        Ok(found) if !found.is_file() || found.len() > MAX_SIZE => {
            Err(io::Error::other(format!("it is not a file of up to {} MiB", MAX_SIZE >> 20)))
        }
        _ => fs::read(path),
    };
    outcome.map(Some).map_err(|error| {
        Error::invalid(format!(
            "{} was left as it is: {error}. Correct that, and run this again",
            path.display()
        ))
    })
}

impl Revision {
    /// `revise` is given the content, and `None` stands for no file.
    pub fn new(path: &Path, revise: impl FnOnce(Option<&[u8]>) -> Result<Option<String>>) -> Result<Self> {
        let before = read(path)?;
        Ok(Self { path: path.into(), after: revise(before.as_deref())?.map(Into::into), before })
    }

    pub(super) fn of_document(path: &Path, edit: impl FnOnce(&mut Document) -> Result<()>) -> Result<Self> {
        let before = read(path)?;
        let mut document = Document::parse(path, before.as_deref().unwrap_or_default())?;
        edit(&mut document)?;
        Ok(Self { path: path.into(), after: document.into_text().map(Into::into).or(before.clone()), before })
    }

    /// What is done to it.
    pub fn action(&self) -> &'static str {
        match (&self.before, &self.after) {
            (before, after) if before == after => "unchanged",
            (None, _) => "created",
            (_, None) => "removed",
            _ => "updated",
        }
    }

    pub fn is_idle(&self) -> bool {
        self.before == self.after
    }

    /// The lines that change, and no others: those may hold the user's tokens.
    pub fn changed_lines(&self) -> Result<String> {
        let leaf = |bytes: &Option<Vec<u8>>| bytes.as_ref().map(|bytes| Leaf::file(Blob::of(bytes), 0o644));
        let diff = Differ::new(None).of(&Change {
            path: "file".into(),
            from: None,
            old: leaf(&self.before),
            new: leaf(&self.after),
        })?;
        let hunks = diff.lines().skip_while(|line| !line.starts_with("@@"));
        Ok(hunks
            .filter(|line| line.starts_with(['+', '-']))
            .map(|line| format!("{}\n", crate::api::abridged(line, 400)))
            .collect())
    }

    /// With its links resolved, as far as it exists. A link to the user's dotfiles stays one.
    pub fn target(&self) -> PathBuf {
        let resolved = |above: &Path| {
            Some(above.canonicalize().ok()?.join(self.path.strip_prefix(above).ok()?).components().collect())
        };
        self.path.ancestors().find_map(resolved).unwrap_or(self.path.clone())
    }

    /// Returns where the old content is.
    pub fn write(&self) -> Result<Option<PathBuf>> {
        if self.is_idle() {
            return Ok(None);
        } else if read(&self.path)? != self.before {
            return Err(Error::conflict(format!(
                "{} has just been changed by another program. Run this again",
                self.path.display()
            )));
        }
        let failed = |error: io::Error| {
            Error::unavailable(format!(
                "{} was left as it is: {error}. Check its folder's space and rights",
                self.path.display()
            ))
        };
        let (target, old) = (self.target(), fs::metadata(&self.path).ok());
        let Some(after) = &self.after else {
            fs::remove_file(&self.path).map_err(failed)?;
            // A skill is a folder.
            self.path.parent().filter(|folder| folder.ends_with(super::NAME)).map(fs::remove_dir);
            return Ok(None);
        };
        if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
            return Err(failed(io::Error::other("it is read-only")));
        }
        let backup = PathBuf::from(format!("{}{BACKUP}", self.path.display()));
        self.before.iter().try_for_each(|before| replace(&backup, before, old.as_ref())).map_err(failed)?;
        replace(&target, after, old.as_ref()).map_err(failed)?;
        Ok(self.before.as_ref().map(|_| backup))
    }
}

/// In one step. A new file may come to hold tokens, so in the home folder it is private.
fn replace(path: &Path, content: &[u8], like: Option<&fs::Metadata>) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let is_private = std::env::home_dir().is_some_and(|home| home == folder);
    let mode = Permissions::from_mode(if is_private || like.is_some() { 0o600 } else { 0o666 });
    let mut file = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
    file.write_all(content)?;
    if let Some(old) = like {
        // Only root can, and only root needs to. Windows' drives have no modes.
        let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        let _ = file.as_file().set_permissions(old.permissions());
    }
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
