//! Results laid out for a person.

use std::time::Duration;

use crate::api::{
    self, Check, CheckStatus, Difference, Listing, Name, Replayed, ReplayedStep, Ruling, StepOutcome,
    TemplateInfo, size,
};

pub fn listing(listing: &Listing) -> String {
    let name = |name: &Option<Name>| name.as_deref().unwrap_or("-").to_owned();
    let sandboxes = listing.sandboxes.iter().map(|sandbox| {
        let left = humantime::format_duration(Duration::from_secs(sandbox.expires_in_seconds)).to_string();
        [
            sandbox.sandbox_id.to_string(),
            name(&sandbox.name),
            sandbox.runtime.to_string(),
            sandbox.template.clone(),
            left,
            sandbox.project.clone(),
        ]
    });
    let snapshots = listing.snapshots.iter().map(|snapshot| {
        [
            snapshot.snapshot_id.to_string(),
            name(&snapshot.name),
            size(snapshot.size),
            snapshot.created_at.clone(),
            snapshot.kept_until.clone().unwrap_or("-".into()),
            snapshot.project.clone(),
        ]
    });
    let tables = [
        table(["SANDBOX", "NAME", "RUNTIME", "TEMPLATE", "EXPIRES IN", "PROJECT"], sandboxes)
            .unwrap_or("No sandboxes.".into()),
        table(["SNAPSHOT", "NAME", "SIZE", "TAKEN", "UNAPPLIED, KEPT UNTIL", "PROJECT"], snapshots)
            .unwrap_or("No snapshots.".into()),
    ];
    tables.join("\n\n")
}

pub fn templates(templates: &[TemplateInfo]) -> String {
    let rows = templates.iter().map(|template| {
        [
            template.name.clone(),
            template.digest.as_ref().map_or("-".into(), |digest| format!("{:.12}", digest.hex())),
            template.size.map_or("-".into(), size),
            template.description.clone(),
        ]
    });
    table(["TEMPLATE", "PINNED TO", "SIZE", "DESCRIPTION"], rows).unwrap_or_default()
}

/// Later lines of a remedy start at the margin, so that they can be pasted into a shell.
pub fn checks(checks: &[Check]) -> String {
    let line = |check: &Check| {
        let status = match check.status {
            CheckStatus::Ok => "ok",
            CheckStatus::Warning => "warning",
            CheckStatus::Failed => "FAILED",
        };
        format!("{status:<8} {:<9} {}", check.name, check.detail)
    };
    checks.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// `None` if there are no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{:<width$}  ", cell.replace('\n', "\\n")))
            .collect();
        cells.trim_end().to_owned()
    };
    (rows.len() > 1).then(|| rows.iter().map(line).collect::<Vec<_>>().join("\n"))
}

pub fn ruling(Ruling { action, reason, notes, .. }: &Ruling) -> String {
    let notes: String = notes.iter().map(|note| format!("\n  {note}")).collect();
    format!("{action}: {reason}{notes}")
}

pub fn replay(Replayed { sandbox_id, is_same, steps, files, .. }: &Replayed) -> String {
    const NAMED: usize = 50;
    let code = |code: Option<i32>| code.map_or("none".into(), |code| code.to_string());
    let step =
        |(ReplayedStep { what, recorded, replayed, outcome, notes }, number): (&ReplayedStep, usize)| {
            let verdict = match outcome {
                StepOutcome::Same => recorded.map_or("same".into(), |code| format!("same, exit {code}")),
                StepOutcome::Differs => format!("DIFFERS, {} then {}", code(*recorded), code(*replayed)),
                StepOutcome::HeldBack => "held back".into(),
                StepOutcome::Unfinished => "never finished".into(),
            };
            let notes: String =
                notes.iter().flat_map(|note| note.lines()).map(|line| format!("\n       | {line}")).collect();
            format!("{number:4}  {verdict:20}  {}{notes}", api::quoted(&api::abridged(what, 160)))
        };
    let mut lines: Vec<_> = steps.iter().zip(1..).map(step).collect();
    let differing = files.as_deref().unwrap_or_default();
    lines.extend(differing.iter().take(NAMED).map(|file| {
        let how = match file.difference {
            Difference::Content => "differs",
            Difference::OnlyRecorded => "is only in the original",
            Difference::OnlyReplayed => "is only in the replay",
        };
        format!("file  {} {how}", api::quoted(&file.path))
    }));
    let count = |wanted| steps.iter().filter(|step| step.outcome == wanted).count();
    let of_files = if files.is_some() {
        format!("{} files differ", differing.len())
    } else {
        "files were not compared".into()
    };
    lines.push(format!(
        "\nThe replay of {sandbox_id} {}: {} steps are the same, {} differ, {} need approval and were held back, {} never finished; {of_files}.",
        match count(StepOutcome::Same) + count(StepOutcome::Differs) {
            0 => "CHECKS NOTHING",
            _ if *is_same => "agrees",
            _ => "DIFFERS",
        },
        count(StepOutcome::Same),
        count(StepOutcome::Differs),
        count(StepOutcome::HeldBack),
        count(StepOutcome::Unfinished),
    ));
    lines.join("\n")
}
