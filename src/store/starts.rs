//! The snapshots that recordings begin from. They share chunks with all others, and no caller sees them.

use std::sync::Arc;

use super::{Error, Purpose, Store, parsed};
use crate::api::{SandboxId, SnapshotId};

impl Store {
    /// A copy that stays when the original is destroyed. No content is copied.
    pub fn copy_for(
        self: &Arc<Self>,
        recording: &SandboxId,
        original: &SnapshotId,
        copy: &SnapshotId,
    ) -> Result<(), Error> {
        let mut record = self.snapshots(None, Some(original))?.pop().ok_or(Error::Gone)?;
        (record.info.snapshot_id, record.info.name, record.machine) = (copy.clone(), None, None);
        self.begin_for(&Purpose::StartOf(recording.clone()), &record)?.copy(original)
    }

    /// Makes a beginning a later recording's too, so that it stays for as long as that does. False if it is not stored.
    pub fn pass_start_on(&self, start: &SnapshotId, recording: &SandboxId) -> Result<bool, Error> {
        let update = "UPDATE snapshots SET recording = ? WHERE id = ? AND recording NOT NULL AND complete";
        Ok(self.connection().execute(update, [&**recording, &**start])? > 0)
    }

    pub fn starts(&self) -> Result<Vec<(SandboxId, SnapshotId)>, Error> {
        let connection = self.connection();
        let mut query = connection
            .prepare_cached("SELECT recording, id FROM snapshots WHERE recording NOT NULL AND complete")?;
        Ok(query.query_map([], |row| Ok((parsed(row, 0)?, parsed(row, 1)?)))?.collect::<Result<_, _>>()?)
    }
}
