//! Writing edits into a host folder: all of them or none, whatever is killed and when.
//!
//! A record of the old and the new content is made durable first. Then a process of its own moves the files,
//! so that the daemon's end does not stop it. If that is killed too, the next to come puts the old ones back.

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
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

pub use self::plan::plan;
pub use self::record::{Heading, KeptAttributes, Record};
use crate::api::{Error, Result, UndoId, remark};

/// The hidden subcommand that calls [`carry_out`].
pub const COMMAND: &str = "land";
/// Begins the name of the folder, in the host's, where files wait.
const STAGING: &str = ".fumehood-undo_";
/// A record's extension. One that is pending is taken back, and one that has landed is tidied up.
const PENDING: &str = "pending";
const LANDED: &str = "landed";
const DONE: &str = "undo";

pub fn is_staging(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(STAGING.as_bytes())
}

/// The records of applies.
pub struct Applies(PathBuf, Mutex<()>);

impl Applies {
    /// Finishes what a crash has left.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        let applies = Self(folder, Mutex::default());
        for file in applies.files().filter(|file| file.extension() != Some(DONE.as_ref())) {
            // A process that is still at work on it holds the lock.
            let settled = File::open(&file).and_then(|held| held.lock().and_then(|()| settle(&file)));
            if let Some(error) = settled.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
                tracing::error!(record = %file.display(), %error, "an interrupted apply was not taken back");
            }
        }
        Ok(applies)
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        Vec::from_iter(fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path()))
            .into_iter()
    }

    fn path(&self, id: &UndoId, state: &str) -> PathBuf {
        self.0.join(format!("{id}.{state}"))
    }

    /// To be held from a plan until it has landed.
    pub fn turn(&self) -> MutexGuard<'_, ()> {
        crate::util::lock(&self.1)
    }

    pub fn land(&self, record: &Record) -> Result<()> {
        self.land_with(record, |file, held| {
            // With the descriptor it has the lock.
            let output = crate::util::program::this_program()?
                .arg(COMMAND)
                .arg(file)
                .stdin(held)
                .process_group(0)
                .output()?;
            Err(io::Error::other(String::from_utf8_lossy(&output.stdout).trim().to_owned()))
        })
    }

    /// What `work` returns is only the cause of any failure: the record tells whether there was one.
    fn land_with(&self, record: &Record, work: impl FnOnce(&Path, File) -> io::Result<()>) -> Result<()> {
        let (Heading { id, folder, .. }, pending) = (&record.heading, self.path(&record.heading.id, PENDING));
        let held = record.write(&pending).map_err(|error| {
            Error::unavailable(format!(
                "nothing was written, since its record cannot be kept in {}: {error}",
                self.0.display()
            ))
        })?;
        let cause =
            work(&pending, held).err().map(|error| error.to_string()).filter(|cause| !cause.is_empty());
        let cause = cause.unwrap_or("it was killed".into());
        match settle(&pending) {
            _ if self.path(id, DONE).exists() || self.path(id, LANDED).exists() => Ok(()),
            Ok(()) => {
                let advice = format!(
                    "The user's earlier version of each is beside it, with `{}` added to its name. Tell the user",
                    moves::SET_ASIDE
                );
                let aside =
                    remark(&moves::set_aside(record), "Another program has written these meanwhile", &advice);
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
                "{} was partly written ({cause}) and could not be put back ({error}). Tell the user: it is tried again after `fumehood shutdown`",
                folder.display()
            ))),
        }
    }

    /// For an apply that moved no file.
    pub fn keep(&self, record: &Record) -> Result<()> {
        record.write(&self.path(&record.heading.id, DONE)).map(drop).map_err(super::blob::unstored)
    }

    pub fn forget(&self, id: &UndoId) {
        let _ = fs::remove_file(self.path(id, DONE));
    }

    /// The latest that is wanted. Those whose time is over are removed on the way.
    pub fn find(&self, is_wanted: impl Fn(&Heading) -> bool) -> Option<Record> {
        self.prune()
            .into_iter()
            .filter(|(heading, _)| is_wanted(heading))
            .max_by_key(|(heading, _)| heading.made)
            .and_then(|(_, file)| Record::read(&file).ok())
    }

    /// Returns the rest.
    pub fn prune(&self) -> Vec<(Heading, PathBuf)> {
        let done = self.files().filter(|file| file.extension() == Some(DONE.as_ref()));
        let mut all = Vec::from_iter(done.filter_map(|file| Some((Heading::read(&file).ok()?, file))));
        all.retain(|(heading, file)| {
            let is_over = heading
                .made
                .elapsed()
                .is_ok_and(|age| age > Duration::from_secs(heading.keep_days * 24 * 3600));
            !(is_over && fs::remove_file(file).is_ok())
        });
        all
    }
}

/// Moves the files of a pending record, or leaves them as they were.
pub fn carry_out(pending: &Path) -> io::Result<()> {
    let moved = Record::read(pending).and_then(|record| {
        if let Some(umask) = record.heading.umask {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask.into()));
        }
        moves::forward(&record, &mut || Ok(()))
    });
    let outcome = moved
        .and_then(|()| fs::rename(pending, pending.with_extension(LANDED)))
        .and_then(|()| record::sync_name(pending));
    settle(pending).and(outcome)
}

/// Brings an apply to one end or the other, by how far its record has come.
fn settle(file: &Path) -> io::Result<()> {
    let [pending, landed, done] = [PENDING, LANDED, DONE].map(|state| file.with_extension(state));
    if pending.exists() {
        moves::back(&Record::read(&pending)?)?;
        fs::remove_file(pending)
    } else if landed.exists() {
        moves::tidy(&Heading::read(&landed)?)?;
        fs::rename(landed, done)
    } else if *file != done {
        // One that was never written whole.
        fs::remove_file(file).or(Ok(()))
    } else {
        Ok(())
    }
}
