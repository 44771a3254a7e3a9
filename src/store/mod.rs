//! What outlives the daemon: snapshots and the user's answers, in one SQLite file.
//!
//! Content is cut into chunks, each stored once under its BLAKE3 hash. With chunks in the same database
//! as the snapshots that use them, one commit makes a snapshot durable, and no crash can part the two.
//! A snapshot's paths come from a guest: they are data here, and never touch the host's file system.

mod answers;
mod folder;
mod hidden;
mod restore;
mod save;
mod starts;
#[cfg(test)]
mod tests;
mod tokens;
mod variables;
mod volume;

use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use rusqlite::{Connection, OptionalExtension, Row};

pub use self::folder::{StateFolder, read_settings};
pub use self::hidden::Hidden;
pub use self::save::{Draft, Purpose};
pub use self::tokens::Tokens;
pub use self::volume::VolumeBase;
use crate::api::{self, Digest, Env, Limits, RuntimeChoice, SnapshotId, SnapshotInfo, SnapshotKind, Stack};
use crate::util::lock;
use crate::wire::Timestamp;

/// Step `n` takes the database from format `n` to `n + 1`. A released step never changes.
const MIGRATIONS: [&str; 7] = [
    include_str!("format-1.sql"),
    include_str!("format-2.sql"),
    include_str!("format-3.sql"),
    include_str!("format-4.sql"),
    include_str!("format-5.sql"),
    include_str!("format-6.sql"),
    include_str!("format-7.sql"),
];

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

/// A snapshot, and what a sandbox made from it inherits.
#[derive(Debug, Clone)]
pub struct SnapshotRecord {
    pub info: SnapshotInfo,
    pub workspace: Option<String>,
    pub env: Env,
    /// What its files lie over. `None` for the `host` template.
    pub basis: Option<Basis>,
    /// If it has memory and processes too.
    pub machine: Option<Shape>,
    pub stack: Stack,
    /// If its files lie over the dependencies of its host folder: when its sandbox got those.
    pub dependencies_at: Option<Timestamp>,
}

/// What a saved machine needs to run again.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Shape {
    pub runtime: RuntimeChoice,
    pub limits: Limits,
}

/// An image, and its template's settings. They decide whose home `~` is.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Basis {
    pub image: Digest,
    pub user: Option<String>,
    pub env: Env,
}

pub struct Store {
    connection: Mutex<Connection>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut connection = Connection::open(path)?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let steps = MIGRATIONS.get(format as usize..).ok_or(Error::TooNew(format))?;
        connection.execute_batch(
            "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608;
             PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = FAST;",
        )?;
        for (step, next) in steps.iter().zip(format + 1..) {
            let transaction = connection.transaction()?;
            transaction.execute_batch(step)?;
            transaction.pragma_update(None, "user_version", next)?;
            transaction.commit()?;
        }
        let unfinished = (connection.prepare("SELECT id FROM snapshots WHERE NOT complete OR coalesce(base_of, part_of) NOT NULL AND coalesce(base_of, part_of) NOT IN (SELECT id FROM snapshots WHERE complete)")?)
            .query_map([], |row| parsed(row, 0))?
            .collect::<Result<Vec<SnapshotId>, _>>()?;
        let store = Self { connection: Mutex::new(connection) };
        // That fails on a full disk. No caller sees them, and the next start tries again.
        let _ = unfinished.iter().try_for_each(|id| store.remove(id));
        Ok(store)
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        lock(&self.connection)
    }

    /// Complete snapshots, oldest first: all or one project's, and all or those with this id or name.
    pub fn snapshots(
        &self,
        project: Option<&str>,
        called: Option<&str>,
    ) -> Result<Vec<SnapshotRecord>, Error> {
        let listed = "base_of IS NULL AND recording IS NULL AND role IS NULL AND (?1 IS NULL OR project = ?1) AND (?2 IS NULL OR ?2 IN (id, name))";
        Ok(self.select(listed, [project, called])?.into_iter().map(|found| found.record).collect())
    }

    /// One that a recording begins from.
    pub fn start(&self, id: &SnapshotId) -> Result<Option<SnapshotRecord>, Error> {
        Ok(self.select("recording NOT NULL AND id = ?", [&**id])?.pop().map(|found| found.record))
    }

    /// The complete ones that meet a condition, oldest first.
    fn select(&self, condition: &'static str, values: impl rusqlite::Params) -> Result<Vec<Hidden>, Error> {
        let connection = self.connection();
        let mut query = connection.prepare_cached(&format!(
            "SELECT id, name, project, template, size, created_at, workspace, env, image, image_user, image_env, kept_until,
                    machine, stack, label, resident, dependencies_at
             FROM snapshots WHERE complete AND {condition} ORDER BY number"
        ))?;
        let records = query.query_map(values, |row| {
            let (machine, label) = (json(row, 12)?, row.get::<_, Option<String>>(14)?.unwrap_or_default());
            let info = SnapshotInfo {
                snapshot_id: parsed(row, 0)?,
                name: row.get::<_, Option<String>>(1)?.and_then(|name| name.parse().ok()),
                project: row.get(2)?,
                kind: if machine.is_some() { SnapshotKind::Machine } else { SnapshotKind::Files },
                template: row.get(3)?,
                size: row.get::<_, i64>(4)?.cast_unsigned(),
                created_at: row.get(5)?,
                kept_until: row.get(11)?,
            };
            let (env, image_env) = (json(row, 7)?.unwrap_or_default(), json(row, 10)?.unwrap_or_default());
            let basis = match row.get::<_, Option<String>>(8)? {
                Some(_) => Some(Basis { image: parsed(row, 8)?, user: row.get(9)?, env: image_env }),
                None => None,
            };
            let stack = json(row, 13)?.unwrap_or_default();
            let dependencies_at = json(row, 16)?;
            let record =
                SnapshotRecord { info, workspace: row.get(6)?, env, basis, machine, stack, dependencies_at };
            Ok(Hidden { record, label, resident: row.get(15)? })
        })?;
        Ok(records.collect::<Result<_, _>>()?)
    }

    /// The images that any snapshot lies over, but for those that only recordings begin from.
    pub fn images(&self) -> Result<Vec<Digest>, Error> {
        let connection = self.connection();
        let mut query = connection
            .prepare("SELECT DISTINCT image FROM snapshots WHERE image NOT NULL AND recording IS NULL")?;
        Ok(query.query_map([], |row| parsed(row, 0))?.collect::<Result<_, _>>()?)
    }

    /// In bytes.
    pub fn size(&self) -> Result<u64, Error> {
        let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        Ok(self.connection().query_row(query, [], |row| row.get::<_, i64>(0))?.cast_unsigned())
    }

    /// The tree that a snapshot's workspace is compared with.
    pub fn base_of(&self, id: &SnapshotId) -> Result<Option<SnapshotId>, Error> {
        let query = "SELECT id FROM snapshots WHERE base_of = ? AND complete";
        Ok(self.connection().query_row(query, [&**id], |row| parsed(row, 0)).optional()?)
    }

    /// Removes a snapshot with its base and its parts, and the chunks that no other uses.
    pub fn remove(&self, id: &SnapshotId) -> Result<(), Error> {
        self.remove_one(id)?;
        let parts = self.parts_of(id)?.into_iter().map(|part| part.record.info.snapshot_id);
        self.base_of(id)?.into_iter().chain(parts).try_for_each(|id| self.remove_one(&id))
    }

    fn remove_one(&self, id: &SnapshotId) -> Result<(), Error> {
        let mut connection = self.connection();
        let transaction = connection.transaction()?;
        transaction.execute(
            "DELETE FROM chunks WHERE hash IN (
                 SELECT hash FROM uses AS mine JOIN snapshots ON number = mine.snapshot
                 WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM uses WHERE hash = mine.hash AND snapshot != mine.snapshot))",
            [&**id],
        )?;
        let is_last_with_its_variables = transaction.query_row(
            "SELECT EXISTS (SELECT 1 FROM snapshots AS mine WHERE id = ?1 AND NOT EXISTS (
                 SELECT 1 FROM snapshots WHERE id != ?1 AND env = mine.env AND stack IS mine.stack))",
            [&**id],
            |row| row.get(0),
        )?;
        transaction.execute("DELETE FROM snapshots WHERE id = ?1", [&**id])?;
        transaction.commit()?;
        // The write-ahead log still has their values. If the disk is too full for this, a later checkpoint drops them.
        if is_last_with_its_variables {
            let _ = connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        }
        Ok(())
    }
}

fn parsed<T: std::str::FromStr<Err = String>>(row: &Row<'_>, column: usize) -> rusqlite::Result<T> {
    row.get::<_, String>(column)?.parse().map_err(|error| unreadable(column, error))
}

fn json<T: serde::de::DeserializeOwned>(row: &Row<'_>, column: usize) -> rusqlite::Result<Option<T>> {
    let value = row.get::<_, Option<String>>(column)?.map(|json| serde_json::from_str(&json));
    value.transpose().map_err(|error| unreadable(column, error))
}

fn unreadable(column: usize, error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Text, error.into())
}
