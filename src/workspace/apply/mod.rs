//! Writes edits into a host folder: all of them or none, whatever is killed and when.
//!
//! A record of the old and the new content is made durable first. Then a separate process moves the files, so that the
//! daemon's exit does not stop it. If that process is killed too, the next daemon puts the old files back.
//!
//! An undo's record stays pending until the daemon has confirmed it. The sandbox must know first that its work is no
//! longer in the folder, or a crash would leave that work nowhere.

mod fs_ops;
mod moves;
mod plan;
mod record;
mod relink;
mod stage;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

pub use self::plan::plan;
pub use self::record::{KeptAttributes, Record, RecordHeader};
use crate::api::{Error, Result, UndoId, note_about_paths};
use crate::util::{atomic_file, program};

/// The hidden subcommand that calls `apply_pending`.
pub const COMMAND: &str = "land";
/// The prefix of a staging folder's name. That folder lies in the host folder.
const STAGING: &str = ".fumehood-undo_";
/// A record's extension gives its state. A pending record is rolled back, and an applied record has its staging folder
/// removed.
const PENDING: &str = "pending";
const APPLIED: &str = "landed";
const DONE: &str = "undo";
/// How long the process that moves the files may run. After that it is killed, and the apply is rolled back.
const APPLY_TIMEOUT: Duration = Duration::from_hours(1);

pub fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(STAGING.as_bytes())
}

/// The records of applies.
pub struct ApplyRecords(PathBuf, Mutex<()>);

impl ApplyRecords {
    /// Opens the records' folder, and recovers each apply that a crash has interrupted.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let applies = Self(folder, Mutex::default());
        applies.recover_interrupted();
        Ok(applies)
    }

    fn interrupted(&self) -> impl Iterator<Item = PathBuf> {
        self.files().filter(|file| file.extension() != Some(DONE.as_ref()))
    }

    pub fn has_interrupted(&self) -> bool {
        self.interrupted().next().is_some()
    }

    /// The caller holds [`Self::lock`].
    pub fn recover_interrupted(&self) {
        for file in self.interrupted() {
            // A process that is still at work on it holds the lock.
            let recovered = File::open(&file).and_then(|held| held.lock().and_then(|()| recover(&file)));
            if let Some(error) = recovered.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
                tracing::error!(record = %file.display(), %error, "an interrupted apply was not taken back");
            }
        }
    }

    /// Takes back each apply that could not be taken back when it failed. Left to the next daemon, that would take back
    /// the same files after a second try had written them. The caller holds [`Self::lock`], and has yet to plan.
    pub fn clear_interrupted(&self, folder: &Path) -> Result<()> {
        self.recover_interrupted();
        let mut pending = self.files().filter(|file| file.extension() == Some(PENDING.as_ref()));
        match pending.find(|file| RecordHeader::read(file).is_ok_and(|header| header.folder == folder)) {
            None => Ok(()),
            Some(file) => Err(Error::unavailable(format!(
                "nothing was written, since an earlier apply to {} failed and cannot be taken back. Tell the user: the daemon's log has the cause, and removing {} leaves the folder as it is",
                folder.display(),
                file.display()
            ))),
        }
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        Vec::from_iter(fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path()))
            .into_iter()
    }

    fn path(&self, id: &UndoId, state: &str) -> PathBuf {
        self.0.join(format!("{id}.{state}"))
    }

    /// Takes the lock that must be held from planning an apply until it has finished.
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        crate::util::lock(&self.1)
    }

    /// Applies a record in a separate process, and waits for that process. If the record is an undo's, `confirm` is
    /// called once the files have moved, and its error moves them back.
    pub fn apply(&self, record: &Record, confirm: impl FnOnce() -> io::Result<()>) -> Result<()> {
        self.apply_with(record, |file, held| {
            // The child inherits the record's lock with the descriptor. It has its own process group.
            let mut command = program::this_program()?;
            let output = program::output(command.arg(COMMAND).arg(file).stdin(held), APPLY_TIMEOUT)?;
            if output.status.success() && record.header.undoes.is_some() {
                return confirm().and_then(|()| mark_applied(file));
            }
            Err(io::Error::other(String::from_utf8_lossy(&output.stdout).trim().to_owned()))
        })
    }

    /// Writes the record, runs `work` and recovers. The result of `work` only gives the cause of a failure: the record
    /// tells whether the apply failed.
    fn apply_with(&self, record: &Record, work: impl FnOnce(&Path, File) -> io::Result<()>) -> Result<()> {
        let RecordHeader { id, folder, .. } = &record.header;
        let pending = self.path(&record.header.id, PENDING);
        let held = record.write(&pending).map_err(|error| {
            // The record is in place if only the sync of its folder has failed.
            fs::remove_file(&pending).ok();
            Error::unavailable(format!(
                "nothing was written, since its record cannot be kept in {}: {error}",
                self.0.display()
            ))
        })?;
        let cause =
            work(&pending, held).err().map(|error| error.to_string()).filter(|cause| !cause.is_empty());
        let cause = cause.unwrap_or("it was killed".into());
        match recover(&pending) {
            _ if self.path(id, DONE).exists() || self.path(id, APPLIED).exists() => Ok(()),
            Ok(()) => {
                let advice = format!(
                    "The user's earlier version of each is beside it, with `{}` added to its name. Tell the user",
                    moves::SET_ASIDE
                );
                let aside = note_about_paths(
                    &moves::set_aside(record),
                    "Another program has written these meanwhile",
                    &advice,
                );
                Err(Error::unavailable(match aside {
                    Some(aside) => {
                        format!("the apply to {} was taken back: {cause}. {aside}", folder.display())
                    }
                    None => format!(
                        "nothing was written to {}: {cause}. Mend that, and try again",
                        folder.display()
                    ),
                }))
            }
            Err(error) => Err(Error::internal(format!(
                "{} was partly written ({cause}) and could not be put back ({error}). Tell the user: it is tried again at the next call",
                folder.display()
            ))),
        }
    }

    /// Saves the record of an apply that moved no file.
    pub fn save(&self, record: &Record) -> Result<()> {
        record.write(&self.path(&record.header.id, DONE)).map(drop).map_err(super::blob::storage_error)
    }

    pub fn remove(&self, id: &UndoId) {
        if let Err(error) = fs::remove_file(self.path(id, DONE))
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%id, %error, "the record of an undone apply was not removed");
        }
    }

    /// Returns the latest record that is wanted. Expired records are removed on the way.
    pub fn find(&self, is_wanted: impl Fn(&RecordHeader) -> bool) -> Option<Record> {
        self.prune()
            .into_iter()
            .filter(|(header, _)| is_wanted(header))
            .max_by_key(|(header, _)| header.made)
            .and_then(|(_, file)| Record::read(&file).ok())
    }

    /// Removes the expired records, and returns the rest.
    pub fn prune(&self) -> Vec<(RecordHeader, PathBuf)> {
        let done = self.files().filter(|file| file.extension() == Some(DONE.as_ref()));
        let mut all = Vec::from_iter(done.filter_map(|file| Some((RecordHeader::read(&file).ok()?, file))));
        all.retain(|(header, file)| {
            let is_over = header
                .made
                .elapsed()
                .is_ok_and(|age| age > Duration::from_secs(header.keep_days * 24 * 3600));
            !(is_over && fs::remove_file(file).is_ok())
        });
        all
    }
}

/// Moves the files of a pending record, or leaves them as they were.
pub fn apply_pending(pending: &Path) -> io::Result<()> {
    let moved = Record::read(pending).and_then(|record| {
        if let Some(umask) = record.header.umask {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask.into()));
        }
        moves::forward(&record, &mut || Ok(())).map(|()| record.header)
    });
    if moved.as_ref().is_ok_and(|header| header.undoes.is_some()) {
        return Ok(());
    }
    let outcome = moved.and_then(|_| mark_applied(pending));
    recover(pending).and(outcome)
}

fn mark_applied(pending: &Path) -> io::Result<()> {
    fs::rename(pending, pending.with_extension(APPLIED))?;
    atomic_file::sync_folder(pending.parent().unwrap_or(pending))
}

/// Finishes an apply or rolls it back, according to the state of its record.
fn recover(file: &Path) -> io::Result<()> {
    let [pending, applied, done] = [PENDING, APPLIED, DONE].map(|state| file.with_extension(state));
    if pending.exists() {
        moves::roll_back(&Record::read(&pending)?)?;
        fs::remove_file(pending)
    } else if applied.exists() {
        moves::remove_staging(&RecordHeader::read(&applied)?)?;
        fs::rename(applied, done)
    } else if *file != done {
        // This is a record that was never written whole, or that is already gone.
        fs::remove_file(file).or(Ok(()))
    } else {
        Ok(())
    }
}
