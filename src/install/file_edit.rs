//! An edit to one of the user's files: its old and new content, and how it is written and backed up.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::client::NAME;
use super::document::Document;
use super::instructions;
use super::read::read;
use crate::api::{Error, Result};
use crate::util::atomic_file;

const BACKUP: &str = ".fumehood-backup";

pub struct FileEdit {
    pub path: PathBuf,
    /// Lines that tell the user what is set and removed. They quote nothing of the file, which may hold tokens.
    pub summary: Vec<String>,
    before: Option<Vec<u8>>,
    after: Option<Vec<u8>>,
}

impl FileEdit {
    /// Plans an edit. `transform` maps the old content to the new, where `None` stands for no file.
    pub fn new(path: &Path, transform: impl FnOnce(Option<&[u8]>) -> Result<Option<String>>) -> Result<Self> {
        let before = read(path)?;
        Ok(Self {
            path: path.into(),
            summary: Vec::new(),
            after: transform(before.as_deref())?.map(Into::into),
            before,
        })
    }

    pub(super) fn of_document(path: &Path, edit: impl FnOnce(&mut Document) -> Result<()>) -> Result<Self> {
        let before = read(path)?;
        let mut document = Document::parse(path, before.as_deref().unwrap_or_default())?;
        edit(&mut document)?;
        let summary = document.edits.clone();
        Ok(Self {
            path: path.into(),
            summary,
            after: document.into_text().map(Into::into).or(before.clone()),
            before,
        })
    }

    /// Returns the word that tells the user what happens to the file.
    pub fn action(&self) -> &'static str {
        match (&self.before, &self.after) {
            (before, after) if before == after => "unchanged",
            (None, _) => "created",
            (_, None) => "removed",
            _ => "updated",
        }
    }

    pub fn is_noop(&self) -> bool {
        self.before == self.after
    }

    pub fn with_summary(self, summary: Vec<String>) -> Self {
        Self { summary, ..self }
    }

    /// Returns the path with its links resolved, as far as it exists. Writing there preserves a link to the user's
    /// dotfiles.
    pub fn target(&self) -> PathBuf {
        let resolved = |above: &Path| {
            Some(above.canonicalize().ok()?.join(self.path.strip_prefix(above).ok()?).components().collect())
        };
        self.path.ancestors().find_map(resolved).unwrap_or(self.path.clone())
    }

    /// Fails if [`Self::write`] is sure to fail.
    pub fn check(&self) -> Result<()> {
        let path = self.path.display();
        if self.is_noop() {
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

    /// Writes the edit, and returns the path of the backup. The backup is beside the file, unless `backups` names a
    /// folder.
    pub fn write(&self, backups: Option<&Path>) -> Result<Option<PathBuf>> {
        if self.is_noop() {
            return Ok(None);
        }
        self.check()?;
        let write = || {
            let old = fs::metadata(&self.path).ok();
            let before = self.before.as_deref().filter(|before| !instructions::is_generated(before));
            let backup = before.map(|before| self.back_up(before, old.as_ref(), backups)).transpose()?;
            match &self.after {
                Some(after) => replace(&self.target(), after, old.as_ref())?,
                None => {
                    fs::remove_file(&self.path)?;
                    if let Some(folder) = self.path.parent().filter(|folder| folder.ends_with(NAME)) {
                        // A skill is a folder. The folder stays if the user has put other files in it.
                        let _ = fs::remove_dir(folder);
                    }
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

    /// Writes a backup, and returns its path. An earlier backup with other content is never replaced.
    fn back_up(
        &self,
        content: &[u8],
        old_metadata: Option<&fs::Metadata>,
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
        replace(&backup, content, old_metadata).map(|()| backup)
    }
}

/// Replaces a file atomically, and keeps the old file's owner and mode. A new file may come to hold tokens, so in the
/// home folder it is private. Elsewhere its mode follows the umask, which `AtomicFile` cannot do.
fn replace(path: &Path, content: &[u8], old_metadata: Option<&fs::Metadata>) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    let is_private = std::env::home_dir().is_some_and(|home| home == folder);
    let mode = Permissions::from_mode(if is_private || old_metadata.is_some() { 0o600 } else { 0o666 });
    let mut file = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
    file.write_all(content)?;
    if let Some(old) = old_metadata {
        // Both may fail harmlessly: only root can change the owner, and only root needs to, and Windows' drives have
        // no modes.
        let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        let _ = file.as_file().set_permissions(old.permissions());
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    atomic_file::sync_folder(folder)
}
