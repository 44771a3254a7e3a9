//! Volumes, checkpoints and services' files: trees that share chunks with snapshots, and are not listed as such.

use std::collections::HashSet;

use super::{Error, SnapshotRecord, Store};
use crate::api::{SandboxId, SnapshotId};

pub struct Hidden {
    pub record: SnapshotRecord,
    /// The volume's name, the sandbox's id or the service's name.
    pub label: String,
    /// A checkpoint's JSON.
    pub resident: Option<String>,
}

impl Store {
    pub fn parts_of(&self, id: &SnapshotId) -> Result<Vec<Hidden>, Error> {
        self.select("part_of = ?", [&**id])
    }

    /// A shared one's project is empty.
    pub fn volumes(&self) -> Result<Vec<Hidden>, Error> {
        Ok(self.sorted_out("volume")?.0)
    }

    /// One for each persistent sandbox.
    pub fn checkpoints(&self) -> Result<Vec<Hidden>, Error> {
        Ok(self.sorted_out("checkpoint")?.0)
    }

    /// Removes the volumes and checkpoints that later ones have replaced.
    pub fn remove_replaced(&self) -> Result<(), Error> {
        let mut replaced = self.sorted_out("volume")?.1.into_iter().chain(self.sorted_out("checkpoint")?.1);
        replaced.try_for_each(|old| self.remove(&old.record.info.snapshot_id))
    }

    pub fn remove_checkpoints(&self, sandbox: &SandboxId) -> Result<(), Error> {
        let all = self.select("role = 'checkpoint' AND label = ?", [&**sandbox])?;
        all.iter().try_for_each(|checkpoint| self.remove(&checkpoint.record.info.snapshot_id))
    }

    /// The latest under each label, and the rest.
    fn sorted_out(&self, role: &str) -> Result<(Vec<Hidden>, Vec<Hidden>), Error> {
        let (all, mut seen) = (self.select("role = ?", [role])?, HashSet::new());
        Ok(all
            .into_iter()
            .rev()
            .partition(|one| seen.insert((one.record.info.project.clone(), one.label.clone()))))
    }
}
