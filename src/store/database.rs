//! The SQLite connection, and the migrations that bring an older file up to date.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use rusqlite::{Connection, ErrorCode, Row};

use crate::api;
use crate::util::lock;

/// Step `n` takes the database from format `n` to `n + 1`. A released step never changes.
pub const MIGRATIONS: [&str; 8] = [
    include_str!("format-1.sql"),
    include_str!("format-2.sql"),
    include_str!("format-3.sql"),
    include_str!("format-4.sql"),
    include_str!("format-5.sql"),
    include_str!("format-6.sql"),
    include_str!("format-7.sql"),
    include_str!("format-8.sql"),
];

/// The pages that one step of [`shrink_in_steps`] gives back. The step needs about as many in the write-ahead log.
const PAGES_PER_STEP: u32 = 256;
/// The values of `PRAGMA auto_vacuum`.
const VACUUM_AT_COMMIT: u32 = 1;
const VACUUM_IN_STEPS: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the store failed: {0}. Check the space and rights in the state folder")]
    Database(#[from] rusqlite::Error),
    #[error("the store has format {0}, from a later Fumehood. Upgrade this one")]
    TooNew(u32),
    #[error("the snapshot is damaged: {0}. Use another snapshot")]
    Damaged(String),
    #[error("a snapshot named `{0}` exists. Choose another name, or destroy that one")]
    NameTaken(String),
    #[error("the snapshot was destroyed meanwhile")]
    Gone,
    #[error("the sandbox sent a malformed tree: {0}")]
    Malformed(&'static str),
}

impl From<Error> for api::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NameTaken(_) => Self::conflict(error),
            Error::Gone => Self::not_found(error),
            Error::Database(_) | Error::TooNew(_) => Self::unavailable(error),
            Error::Damaged(_) | Error::Malformed(_) => Self::internal(error),
        }
    }
}

#[derive(Clone)]
pub struct Database(Arc<Mutex<Connection>>);

impl Database {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut connection = Connection::open(path)?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let steps = MIGRATIONS.get(format as usize..).ok_or(Error::TooNew(format))?;
        let vacuum: u32 = connection.pragma_query_value(None, "auto_vacuum", |row| row.get(0))?;
        // Setting it is a write, which a disk with no room would refuse.
        if format == 0 {
            connection.pragma_update(None, "auto_vacuum", VACUUM_AT_COMMIT)?;
        }
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608;
             PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = FAST;",
        )?;
        for (step, next) in steps.iter().zip(format + 1..) {
            let transaction = connection.transaction()?;
            transaction.execute_batch(step)?;
            transaction.pragma_update(None, "user_version", next)?;
            transaction.commit()?;
        }
        if vacuum == VACUUM_IN_STEPS {
            shrink_or_warn(&connection);
        }
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Runs a transaction that deletes, even on a disk that is nearly full.
    ///
    /// A commit moves the file's last pages into the gaps, through the write-ahead log. So it needs as much room as it
    /// frees. If the disk lacks that, the transaction runs again and leaves the gaps, which are then closed in steps.
    pub(super) fn delete_with<T>(
        &self,
        delete: impl Fn(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T, Error> {
        let mut connection = self.connection();
        match delete(&mut connection) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => {}
            outcome => return Ok(outcome?),
        }
        empty_log(&connection);
        connection.pragma_update(None, "auto_vacuum", VACUUM_IN_STEPS)?;
        let outcome = delete(&mut connection);
        shrink_or_warn(&connection);
        Ok(outcome?)
    }

    pub(super) fn connection(&self) -> MutexGuard<'_, Connection> {
        lock(&self.0)
    }
}

/// Gives the room of the write-ahead log back. If the disk is too full for that, a later checkpoint does it.
pub fn empty_log(connection: &Connection) {
    let _ = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
}

fn shrink_or_warn(connection: &Connection) {
    if let Err(error) = shrink_in_steps(connection) {
        tracing::warn!(%error, "the store keeps the room of deleted snapshots until the next start");
    }
}

/// Gives the file's free pages back to the disk, and then leaves that to each commit again.
fn shrink_in_steps(connection: &Connection) -> rusqlite::Result<()> {
    loop {
        let mut freed = 0;
        // Each row stands for one page.
        connection.pragma(None, "incremental_vacuum", PAGES_PER_STEP, |_| {
            freed += 1;
            Ok(())
        })?;
        empty_log(connection);
        if freed < PAGES_PER_STEP {
            return connection.pragma_update(None, "auto_vacuum", VACUUM_AT_COMMIT);
        }
    }
}

pub fn parsed<T: std::str::FromStr<Err = String>>(row: &Row<'_>, column: usize) -> rusqlite::Result<T> {
    row.get::<_, String>(column)?.parse().map_err(|error| unreadable(column, error))
}

pub fn json<T: serde::de::DeserializeOwned>(row: &Row<'_>, column: usize) -> rusqlite::Result<Option<T>> {
    let value = row.get::<_, Option<String>>(column)?.map(|json| serde_json::from_str(&json));
    value.transpose().map_err(|error| unreadable(column, error))
}

pub fn unreadable(
    column: usize,
    error: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Text, error.into())
}
