//! One of the user's files, as it is and as it is to be.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::advice;
use super::document::Document;
use crate::api::{Error, Result};

/// Claude Code keeps its history in the same file.
const MAX_SIZE: u64 = 256 << 20;
const BACKUP: &str = ".fumehood-backup";

pub struct Revision {
    pub path: PathBuf,
    /// What is set and removed, for the user. It quotes nothing of the file, which may hold their tokens.
    pub edits: Vec<String>,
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
        Ok(Self {
            path: path.into(),
            edits: Vec::new(),
            after: revise(before.as_deref())?.map(Into::into),
            before,
        })
    }

    pub(super) fn of_document(path: &Path, edit: impl FnOnce(&mut Document) -> Result<()>) -> Result<Self> {
        let before = read(path)?;
        let mut document = Document::parse(path, before.as_deref().unwrap_or_default())?;
        edit(&mut document)?;
        let edits = document.edits.clone();
        Ok(Self {
            path: path.into(),
            edits,
            after: document.into_text().map(Into::into).or(before.clone()),
            before,
        })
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

    pub fn described(self, edits: Vec<String>) -> Self {
        Self { edits, ..self }
    }

    /// With its links resolved, as far as it exists. A link to the user's dotfiles stays one.
    pub fn target(&self) -> PathBuf {
        let resolved = |above: &Path| {
            Some(above.canonicalize().ok()?.join(self.path.strip_prefix(above).ok()?).components().collect())
        };
        self.path.ancestors().find_map(resolved).unwrap_or(self.path.clone())
    }

    /// What is sure to stop [`Self::write`].
    pub fn check(&self) -> Result<()> {
        let path = self.path.display();
        if self.is_idle() {
            Ok(())
        } else if read(&self.path)? != self.before {
            Err(Error::conflict(format!("{path} has just been changed by another program. Run this again")))
        } else if fs::metadata(&self.path).is_ok_and(|old| old.permissions().readonly()) {
            Err(Error::denied(format!(
                "{path} was left as it is: it is read-only. Make it writable, or edit it yourself"
            )))
        } else {
            Ok(())
        }
    }

    /// Returns where the old content is: beside the file, unless another folder is given.
    pub fn write(&self, backups: Option<&Path>) -> Result<Option<PathBuf>> {
        if self.is_idle() {
            return Ok(None);
        }
        self.check()?;
        let write = || {
            let old = fs::metadata(&self.path).ok();
            let before = self.before.as_deref().filter(|before| !advice::is_ours(before));
            let backup = before.map(|before| self.back_up(before, old.as_ref(), backups)).transpose()?;
            match &self.after {
                Some(after) => replace(&self.target(), after, old.as_ref())?,
                None => {
                    fs::remove_file(&self.path)?;
                    // A skill is a folder.
                    self.path.parent().filter(|folder| folder.ends_with(super::NAME)).map(fs::remove_dir);
                }
            }
            Ok(backup)
        };
        write().map_err(|error: io::Error| {
            Error::unavailable(format!(
                "{} was left as it is: {error}. Check its folder's space and rights",
                self.path.display()
            ))
        })
    }

    /// No earlier backup is replaced.
    fn back_up(
        &self,
        content: &[u8],
        like: Option<&fs::Metadata>,
        folder: Option<&Path>,
    ) -> io::Result<PathBuf> {
        let mirrored = folder.map(|folder| folder.join(self.path.strip_prefix("/").unwrap_or(&self.path)));
        let named = |number: u32| {
            let mut name = mirrored.as_ref().unwrap_or(&self.path).clone().into_os_string();
            name.push(if number == 1 { BACKUP.into() } else { format!("{BACKUP}-{number}") });
            PathBuf::from(name)
        };
        let fits = |path: &PathBuf| {
            path.symlink_metadata().is_err()
                || read(path).is_ok_and(|found| found.as_deref() == Some(content))
        };
        let backup = (1..=u32::MAX).map(named).find(fits).ok_or(io::ErrorKind::AlreadyExists)?;
        replace(&backup, content, like).map(|()| backup)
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
