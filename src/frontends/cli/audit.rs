//! `fumehood audit`: shows, verifies and exports the audit log.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use super::arguments::AuditCommand;
use super::context::Context;
use super::terminal;
use crate::api::audit::{Event, Record, Verification};
use crate::api::{Digest, Error, Lines, Reference};
use crate::daemon::AuditReader;
use crate::frontends::timeline;

const DEFAULT_LAST: usize = 200;

pub async fn audit(context: &Context, command: AuditCommand) -> anyhow::Result<ExitCode> {
    let log = context.client.audit_log(&context.project).await?;
    match command {
        AuditCommand::Show { sandbox, last } => {
            let last = last.unwrap_or(if sandbox.is_some() { usize::MAX } else { DEFAULT_LAST });
            let (records, notes) = latest(&log, sandbox.as_ref(), last)?;
            context.show(&records, Lines::trusted(timeline::of(&records)), &notes)?;
        }
        AuditCommand::Verify { hash } => {
            let found = log.verify(hash.as_ref().map(Digest::hex), |_| ())?;
            context.show(&found, verification_text(&found), &[])?;
            return Ok(u8::from(!found.faults.is_empty()).into());
        }
        AuditCommand::Export { after } => export(&log, after)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the last records, of one sandbox or of all, with notes on records that are left out and on faults.
fn latest(
    log: &AuditReader,
    sandbox: Option<&Reference>,
    last: usize,
) -> anyhow::Result<(Vec<Record>, Vec<String>)> {
    let mut records = VecDeque::new();
    let mut earlier = 0;
    let mut ids_with_name = Vec::new();
    let found = log.verify(None, |line| {
        let Some(record) = line.record() else { return };
        if let Some(wanted) = sandbox {
            if matches!(&record.event, Event::Call { tool, arguments, .. } if tool == "create" && arguments.name.as_deref() == Some(wanted)) {
                ids_with_name.extend(record.sandbox_id.clone());
            }
            if !record.sandbox_id.as_ref().is_some_and(|id| **id == **wanted || ids_with_name.contains(id)) {
                return;
            }
        }
        records.push_back(record);
        if records.len() > last { records.pop_front(); earlier += 1; }
    })?;
    if let Some(wanted) = sandbox.filter(|_| records.is_empty() && earlier == 0) {
        return Err(Error::not_found(format!(
            "the log has no sandbox `{wanted}`. Run `fumehood audit show` to see all"
        ))
        .into());
    }
    let notes = [
        (earlier > 0).then(|| format!("{earlier} earlier records are not shown. Raise --last")),
        (!found.faults.is_empty()).then(|| "this log has faults. Run `fumehood audit verify`".into()),
    ];
    Ok((records.into(), notes.into_iter().flatten().collect()))
}

fn verification_text(Verification { records, hash, faults }: &Verification) -> Lines {
    match (faults.is_empty(), hash) {
        (false, _) => Lines::from("The log is NOT whole:")
            .and(Lines::from_iter(faults.iter().map(|fault| format!("  {fault}")))),
        (true, Some(hash)) => {
            format!("The log is whole: {records} records. The last has the hash {hash}").into()
        }
        (true, None) => "The log is empty.".into(),
    }
}

/// Writes the log's lines as they are stored. A damaged line is written too, since it is evidence. Only a line that is
/// still being written is left out.
fn export(log: &AuditReader, after: u64) -> anyhow::Result<()> {
    #[derive(serde::Deserialize)]
    struct Numbered {
        seq: u64,
    }
    let is_terminal = io::stdout().is_terminal();
    let mut out = io::BufWriter::new(io::stdout().lock());
    let mut is_past_start = after == 0;
    log.read(|line| {
        is_past_start =
            is_past_start || serde_json::from_slice(line.bytes).is_ok_and(|Numbered { seq }| seq > after);
        match line.bytes.strip_suffix(b"\n").filter(|_| is_past_start) {
            Some(json) if is_terminal => terminal::print_json(&String::from_utf8_lossy(json))?,
            Some(_) => out.write_all(line.bytes)?,
            None => {}
        }
        anyhow::Ok(())
    })?;
    Ok(out.flush()?)
}
