//! The snapshots that recordings begin from. They share chunks with all others, and no caller sees them.

use rusqlite::params;

use super::{Error, Store, parsed};
use crate::api::{SandboxId, SnapshotId};

impl Store {
    /// A copy that stays when the original is destroyed. No content is copied.
    pub fn copy_for(
        &self,
        recording: &SandboxId,
        original: &SnapshotId,
        copy: &SnapshotId,
    ) -> Result<(), Error> {
        let mut connection = self.connection();
        let transaction = connection.transaction()?;
        let added = transaction.execute(
            "INSERT INTO snapshots (id, recording, project, template, workspace, env, created_at, size, complete, image, image_user, image_env)
             SELECT ?, ?, project, template, workspace, env, created_at, size, 1, image, image_user, image_env
             FROM snapshots WHERE id = ? AND complete",
            [&**copy, recording, original],
        )?;
        if added == 0 {
            return Err(Error::Gone);
        }
        let (number, of_original) =
            (transaction.last_insert_rowid(), "snapshot = (SELECT number FROM snapshots WHERE id = ?)");
        for copying in [
            "INSERT INTO entries SELECT ?, position, area, path, kind, mode, seconds, nanos, body, uid, gid FROM entries",
            "INSERT INTO uses SELECT ?, hash FROM uses",
        ] {
            transaction.execute(&format!("{copying} WHERE {of_original}"), params![number, &**original])?;
        }
        Ok(transaction.commit()?)
    }

    pub fn starts(&self) -> Result<Vec<(SandboxId, SnapshotId)>, Error> {
        let connection = self.connection();
        let mut query = connection
            .prepare_cached("SELECT recording, id FROM snapshots WHERE recording NOT NULL AND complete")?;
        Ok(query.query_map([], |row| Ok((parsed(row, 0)?, parsed(row, 1)?)))?.collect::<Result<_, _>>()?)
    }
}
