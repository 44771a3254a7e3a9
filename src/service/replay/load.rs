//! Finding a recording, and holding it against the audit log.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use crate::api::audit::{Event, Record};
use crate::api::{Digest, Error, Reference, Result, SandboxId};
use crate::service::Service;
use crate::service::recording::{Beginning, Step, Timed};

pub struct Recording {
    pub id: SandboxId,
    pub beginning: Beginning,
    pub steps: Vec<Timed>,
    pub warnings: Vec<String>,
}

impl Service {
    /// Blocks. A name, or no reference, stands for the project's latest such sandbox.
    pub(super) fn load(&self, project: &str, reference: Option<Reference>) -> Result<Recording> {
        let beginning_of = |id: &SandboxId| -> Option<Beginning> {
            serde_json::from_str(
                &BufReader::new(File::open(self.recordings.path(id)).ok()?).lines().next()?.ok()?,
            )
            .ok()
        };
        let is_meant =
            |id: &SandboxId, Beginning { project: own, name, .. }: &Beginning| match reference.as_deref() {
                Some(wanted) => **id == *wanted || own == project && name.as_deref() == Some(wanted),
                None => own == project,
            };
        let mut all = self.recordings.list().into_iter().filter_map(|(_, id)| Some((beginning_of(&id)?, id)));
        let (beginning, id) = all.find(|(beginning, id)| is_meant(id, beginning)).ok_or_else(|| {
            Error::not_found(format!(
                "there is no recording of {}. One is kept of each sandbox that ran a step, for audit.replay_days. See `fumehood audit show`",
                reference.map_or("this project".into(), |reference| format!("`{reference}`"))
            ))
        })?;
        let path = self.recordings.path(&id);
        let bytes = fs::read(&path)
            .map_err(|error| Error::unavailable(format!("cannot read {}: {error}", path.display())))?;
        let mut warnings = self.vouch_for(&id, &Digest::of(&bytes))?;
        // Its sandbox may be writing the last line just now.
        let lines = bytes.split_inclusive(|&byte| byte == b'\n').skip(1).filter(|line| line.ends_with(b"\n"));
        let steps: Vec<Timed> =
            lines.map(serde_json::from_slice).collect::<serde_json::Result<_>>().map_err(|error| {
                Error::invalid(format!("{} is damaged ({error}), and cannot be replayed", path.display()))
            })?;
        if steps.last().is_some_and(|last| matches!(last.step, Step::Cut)) {
            warnings.push("the recording reached its size limit, or a `cp` into the sandbox, so only its first steps are here".into());
        }
        Ok(Recording { id, beginning, steps, warnings })
    }

    /// Returns the reasons to doubt it.
    fn vouch_for(&self, id: &SandboxId, digest: &Digest) -> Result<Vec<String>> {
        let mut noted = None;
        let found = self.gate.ledger.log().verify(None, |line| {
            let record = memchr::memmem::find(line.bytes, id.as_bytes()).and_then(|_| line.record());
            if let Some(Record { event: Event::Ended { recording, .. }, sandbox_id, .. }) = record
                && sandbox_id.as_ref() == Some(id)
            {
                noted = recording;
            }
        })?;
        if noted.as_ref().is_some_and(|noted| noted != digest) {
            return Err(Error::conflict(format!(
                "the recording of {id} is not the one that the audit log names: it was changed, or not written whole. It proves nothing"
            )));
        }
        let doubts = [
            (
                noted.is_none(),
                "the audit log has no end for this sandbox, so it does not vouch for the recording",
            ),
            (!found.faults.is_empty(), "the audit log has faults. Run `fumehood audit verify`"),
        ];
        Ok(doubts.into_iter().filter(|(holds, _)| *holds).map(|(_, doubt)| doubt.into()).collect())
    }
}
