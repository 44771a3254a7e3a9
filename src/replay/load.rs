//! Finds a recording, and checks it against the audit log.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use serde::Deserialize;
use serde_json::Value;

use crate::api::audit::{Event, Record};
use crate::api::{self, Digest, Error, Reference, Result, SandboxId, Secrets};
use crate::gate::AuditLog;
use crate::sandbox::recording::placeholders;
use crate::sandbox::{RecordingHeader, Recordings, Step, TimedStep};

/// What the first line says of a recording, without any secret's value.
#[derive(Deserialize)]
struct Summary {
    project: String,
    name: Option<String>,
    placeholder: Option<String>,
}

pub struct Recording {
    pub id: SandboxId,
    pub project: String,
    pub warnings: Vec<String>,
    placeholder: Option<String>,
    lines: Vec<Value>,
}

fn damaged(id: &SandboxId, error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the recording of {id} is damaged ({error}), and cannot be replayed"))
}

impl Recording {
    /// Returns the recording's header and steps, with these values in the places of its secrets.
    pub fn restore(&mut self, values: &Secrets) -> Result<(RecordingHeader, Vec<TimedStep>)> {
        let mut missing = BTreeMap::new();
        if let Some(prefix) = &self.placeholder {
            for line in &mut self.lines {
                placeholders::restore(line, prefix, values, &mut missing);
            }
        }
        if !missing.is_empty() {
            return Err(lacks(&self.id, &missing));
        }
        let mut lines = self.lines.drain(..);
        let damaged = |error| damaged(&self.id, error);
        let header = serde_json::from_value(lines.next().unwrap_or_default()).map_err(damaged)?;
        let steps: Vec<TimedStep> =
            lines.map(serde_json::from_value).collect::<serde_json::Result<_>>().map_err(damaged)?;
        if steps.last().is_some_and(|last| matches!(last.step, Step::Cut)) {
            self.warnings.push("the recording reached its size limit, or a `cp` into the sandbox, so only its first steps are here".into());
        }
        Ok((header, steps))
    }
}

fn lacks(id: &SandboxId, missing: &BTreeMap<String, Option<String>>) -> Error {
    const NAMED: usize = 50;
    let rest = (missing.len() > NAMED).then(|| format!("and {} more", missing.len() - NAMED));
    let describe = |(name, command): (&String, &Option<String>)| {
        let place = command.as_ref().map(|command| format!(" (in {})", api::quoted(command)));
        format!("{}{}", api::one_line(name), place.unwrap_or_default())
    };
    Error::invalid(format!(
        "secrets were taken out of the recording of {id}, so its replay needs the values of {}. Give each as --env NAME=VALUE, or as --env NAME to take it from your shell",
        Vec::from_iter(missing.iter().take(NAMED).map(describe).chain(rest)).join(", ")
    ))
}

/// Reads a recording, and blocks. A name, or no reference, stands for the project's latest such sandbox.
pub fn read(
    recordings: &Recordings,
    audit_log: &AuditLog,
    project: &str,
    reference: Option<Reference>,
) -> Result<Recording> {
    let summary_of = |id: &SandboxId| -> Option<Summary> {
        serde_json::from_str(&BufReader::new(File::open(recordings.path(id)).ok()?).lines().next()?.ok()?)
            .ok()
    };
    let is_meant = |id: &SandboxId, Summary { project: own, name, .. }: &Summary| match reference.as_deref() {
        Some(wanted) => **id == *wanted || own == project && name.as_deref() == Some(wanted),
        None => own == project,
    };
    let mut all = recordings.list().into_iter().filter_map(|(_, id)| Some((summary_of(&id)?, id)));
    let (Summary { project, placeholder, .. }, id) = all.find(|(summary, id)| is_meant(id, summary)).ok_or_else(|| {
        Error::not_found(format!(
            "there is no recording of {}. One is kept of each sandbox that ran a step, for audit.replay_days. See `fumehood audit show`",
            reference.map_or("this project".into(), |reference| format!("`{reference}`"))
        ))
    })?;
    let path = recordings.path(&id);
    let bytes = fs::read(&path)
        .map_err(|error| Error::unavailable(format!("cannot read {}: {error}", path.display())))?;
    let warnings = check_against_log(audit_log, &id, &Digest::of(&bytes))?;
    // Its sandbox may be writing the last line just now.
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let lines = lines.map(serde_json::from_slice).collect::<serde_json::Result<_>>();
    Ok(Recording { lines: lines.map_err(|error| damaged(&id, error))?, id, project, warnings, placeholder })
}

/// Returns the reasons to doubt a recording.
fn check_against_log(audit_log: &AuditLog, id: &SandboxId, digest: &Digest) -> Result<Vec<String>> {
    let mut noted = None;
    let found = audit_log.reader().verify(None, |line| {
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
