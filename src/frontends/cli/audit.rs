//! `fumehood audit`.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use super::arguments::AuditCommand;
use super::{Shell, terminal};
use crate::api::audit::{Event, Record, Verification};
use crate::api::{Digest, Error, Lines, Reference};
use crate::daemon::Log;
use crate::frontends::timeline;

const USUAL_LAST: usize = 200;

impl Shell {
    pub(super) async fn audit(&self, command: AuditCommand) -> anyhow::Result<ExitCode> {
        let log = self.client.audit_log(&self.project).await?;
        match command {
            AuditCommand::Show { sandbox, last } => {
                let last = last.unwrap_or(if sandbox.is_some() { usize::MAX } else { USUAL_LAST });
                let (records, remarks) = latest(&log, sandbox.as_ref(), last)?;
                self.show(&records, Lines::trusted(timeline::of(&records)), &remarks)?;
            }
            AuditCommand::Verify { hash } => {
                let found = log.verify(hash.as_ref().map(Digest::hex), |_| ())?;
                self.show(&found, verdict(&found), &[])?;
                return Ok(u8::from(!found.faults.is_empty()).into());
            }
            AuditCommand::Export { after } => export(&log, after)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// With a remark for whatever is not shown.
fn latest(log: &Log, sandbox: Option<&Reference>, last: usize) -> anyhow::Result<(Vec<Record>, Vec<String>)> {
    let (mut records, mut earlier, mut namesakes) = (VecDeque::new(), 0, Vec::new());
    let found = log.verify(None, |line| {
        let Some(record) = line.record() else { return };
        if let Some(wanted) = sandbox {
            if matches!(&record.event, Event::Call { tool, arguments, .. } if tool == "create" && arguments.name.as_deref() == Some(wanted)) {
                namesakes.extend(record.sandbox_id.clone());
            }
            if !record.sandbox_id.as_ref().is_some_and(|id| **id == **wanted || namesakes.contains(id)) {
                return;
            }
        }
        records.push_back(record);
        earlier += usize::from(records.len() > last && records.pop_front().is_some());
    })?;
    if let Some(wanted) = sandbox.filter(|_| records.is_empty() && earlier == 0) {
        return Err(Error::not_found(format!(
            "the log has no sandbox `{wanted}`. Run `fumehood audit show` to see all"
        ))
        .into());
    }
    let remarks = [
        (earlier > 0).then(|| format!("{earlier} earlier records are not shown. Raise --last")),
        (!found.faults.is_empty()).then(|| "this log has faults. Run `fumehood audit verify`".into()),
    ];
    Ok((records.into(), remarks.into_iter().flatten().collect()))
}

fn verdict(Verification { records, hash, faults }: &Verification) -> Lines {
    match (faults.is_empty(), hash) {
        (false, _) => Lines::from("The log is NOT whole:")
            .and(Lines::from_iter(faults.iter().map(|fault| format!("  {fault}")))),
        (true, Some(hash)) => {
            format!("The log is whole: {records} records. The last has the hash {hash}").into()
        }
        (true, None) => "The log is empty.".into(),
    }
}

/// A damaged line is written too, since it is evidence. Only one that is still being written is left out.
fn export(log: &Log, after: u64) -> anyhow::Result<()> {
    #[derive(serde::Deserialize)]
    struct Numbered {
        seq: u64,
    }
    let (is_terminal, mut out, mut is_due) =
        (io::stdout().is_terminal(), io::BufWriter::new(io::stdout().lock()), after == 0);
    log.read(|line| {
        is_due = is_due || serde_json::from_slice(line.bytes).is_ok_and(|Numbered { seq }| seq > after);
        match line.bytes.strip_suffix(b"\n").filter(|_| is_due) {
            Some(json) if is_terminal => terminal::say_json(&String::from_utf8_lossy(json))?,
            Some(_) => out.write_all(line.bytes)?,
            None => {}
        }
        anyhow::Ok(())
    })?;
    Ok(out.flush()?)
}
