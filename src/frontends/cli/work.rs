//! A sandbox's work on the command line: `changes`, `apply`, `undo`, `cp`, and the end of a `run`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::context::Context;
use super::diff_view::{Painter, one_line};
use super::terminal::{self, print_note};
use crate::api::{
    self, Applied, Apply, ChangeList, Changes, Copied, Destroy, Destroyed, Diff, GuestPath, Lines, List,
    Name, Patch, Reference, SandboxId, Transfer, UndoApply, UndoId,
};

/// The most files that are listed at the end of a `run`.
const MAX_LISTED: usize = 30;

/// What `changes` prints.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    /// The files' names, the diff and the digest.
    Full,
    Names,
    /// Only a patch for `git apply`.
    Patch,
}

/// What becomes of a sandbox's changes at the end of a `run`.
#[derive(Clone, Copy, PartialEq)]
pub enum Disposition {
    Apply,
    Discard,
    /// The user is asked on a terminal. Without an answer, the changes are kept in a snapshot.
    Ask,
}

/// Returns paths as the user has typed them in their current folder. Outside the sandbox's folder, they start at its top.
pub async fn chosen_paths(
    context: &Context,
    sandbox: &Reference,
    typed: Option<Vec<String>>,
) -> anyhow::Result<Option<Vec<GuestPath>>> {
    let Some(typed) = typed else { return Ok(None) };
    let listed = context.call(List {}).await?;
    let is_meant =
        |id: &str, name: Option<&Name>| id == &**sandbox || name.is_some_and(|name| **name == **sandbox);
    let sandboxes = listed.sandboxes.iter().filter(|one| is_meant(&one.sandbox_id, one.name.as_ref()));
    let snapshots = listed.snapshots.iter().filter(|one| is_meant(&one.snapshot_id, None));
    let mut folders =
        sandboxes.filter_map(|one| one.workspace.as_ref()).chain(snapshots.map(|one| &one.project));
    let current = std::env::current_dir()?;
    let start = if folders.any(|folder| current.starts_with(folder)) { current } else { PathBuf::new() };
    let parse = |path: &String| start.join(path).to_string_lossy().parse().map_err(api::Error::invalid);
    Ok(Some(typed.iter().map(parse).collect::<Result<_, _>>()?))
}

pub async fn changes(context: &Context, request: Changes, view: View) -> anyhow::Result<()> {
    let list: ChangeList = if view == View::Patch {
        context.call(Patch(request)).await
    } else {
        context.call(Diff(request)).await
    }?;
    if context.json {
        return context.show(&list, "", &[]);
    }
    list.notes.iter().for_each(print_note);
    let mut stdout = io::stdout();
    let painter = Painter::for_stream(&stdout);
    let text = match view {
        View::Patch => {
            for file in list.files.iter().filter(|file| !file.flags.is_empty()) {
                print_note(Painter::PLAIN.file(file));
            }
            if stdout.is_terminal() { painter.diff(&list.diff) } else { list.diff }
        }
        _ if list.files.is_empty() && list.commits.is_empty() => "No changes.\n".into(),
        View::Names => painter.files(&list.files),
        View::Full => {
            let names = painter.commits(&list.commits) + &painter.files(&list.files);
            format!("{names}\n{}\nDigest: {}\n", painter.diff(&list.diff), list.digest)
        }
    };
    match stdout.write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub async fn apply(context: &Context, request: Apply) -> anyhow::Result<ExitCode> {
    let applied = context.call(request).await?;
    context.show(&applied, outcome(&applied, "Applied"), &applied.notes)?;
    Ok(u8::from(!applied.conflicts.is_empty()).into())
}

pub async fn undo(context: &Context, id: Option<UndoId>) -> anyhow::Result<ExitCode> {
    let undone: Applied = context.call(UndoApply(id)).await?;
    context.show(&undone, outcome(&undone, "Taken back"), &undone.notes)?;
    Ok(u8::from(!undone.conflicts.is_empty()).into())
}

pub async fn copy(context: &Context, transfer: Transfer) -> anyhow::Result<()> {
    let copied: Copied = context.call(transfer).await?;
    let omitted = Vec::from_iter(copied.omitted.iter().map(|what| format!("left out {what}")));
    context.show(
        &copied,
        format_args!("{}: {} ({})", copied.path, count(copied.files), api::size(copied.bytes)),
        &omitted,
    )
}

/// Ends a `run`'s sandbox, and then applies, discards or keeps its changes. The sandbox ends first, so that the changes
/// that the user sees are final. All output goes to stderr.
pub async fn finish_run(
    context: &Context,
    sandbox: SandboxId,
    mut disposition: Disposition,
) -> anyhow::Result<()> {
    let ended = context.call(Destroy { sandbox_id: Some(sandbox.into()), ..Destroy::default() }).await;
    let Destroyed { snapshot_id, lost, notes, .. } = match ended {
        Err(_) if disposition != Disposition::Apply => return Ok(()),
        ended => ended?,
    };
    // A snapshot that never expires holds a whole sandbox, and has no changes to offer.
    let listed = if snapshot_id.is_some() { context.call(List {}).await?.snapshots } else { Vec::new() };
    let is_offered =
        |id: &_| listed.iter().any(|snapshot| snapshot.snapshot_id == *id && snapshot.kept_until.is_some());
    let Some(snapshot) = snapshot_id.clone().filter(is_offered) else {
        notes.iter().for_each(print_note);
        anyhow::ensure!(
            disposition != Disposition::Apply || snapshot_id.is_none() && !lost,
            "the changes were not applied"
        );
        return Ok(());
    };
    let reference: Reference = snapshot.parse().map_err(api::Error::internal)?;
    let mut digest = None;
    if disposition == Disposition::Ask && terminal::is_interactive() {
        let list: ChangeList =
            context.call(Diff(Changes { sandbox_id: reference.clone(), paths: None, page: None })).await?;
        disposition = ask(&list).await?;
        digest = Some(list.digest);
    }
    let print_notes = || notes.iter().for_each(print_note);
    match disposition {
        Disposition::Ask => {
            print_notes();
            return Ok(());
        }
        Disposition::Apply => {
            let request = Apply { sandbox_id: reference.clone(), paths: None, digest, branch: None };
            let applied = context.call(request).await.inspect_err(|_| print_notes())?;
            outcome(&applied, "Applied").text().lines().for_each(print_note);
            if !applied.conflicts.is_empty() {
                print_notes();
                anyhow::bail!("the changes were not applied");
            }
            let kept: ChangeList =
                context.call(Changes { sandbox_id: reference.clone(), paths: None, page: None }).await?;
            if !kept.commits.is_empty() {
                notes.iter().filter(|note| !note.contains(&*snapshot)).for_each(print_note);
                print_note(format!(
                    "the command's commits are kept. To get them: fumehood apply {snapshot} --branch NAME"
                ));
                return Ok(());
            }
        }
        Disposition::Discard => {}
    }
    notes.iter().filter(|note| !note.contains(&*snapshot)).for_each(print_note);
    Ok(context.call(Destroy { snapshot_id: Some(reference), ..Destroy::default() }).await.map(drop)?)
}

/// Asks the user what to do with the changes. Returns [`Disposition::Ask`] if the user keeps them for later.
async fn ask(list: &ChangeList) -> io::Result<Disposition> {
    let painter = Painter::for_stream(&io::stderr());
    let (named, rest) = list.files.split_at(list.files.len().min(MAX_LISTED));
    let rest = if rest.is_empty() { String::new() } else { format!("and {} more\n", rest.len()) };
    write!(
        io::stderr(),
        "\nThe command changed {}:\n{}{}{rest}",
        count(list.total_files as u64),
        painter.commits(&list.commits[list.commits.len().saturating_sub(MAX_LISTED)..]),
        painter.files(named)
    )?;
    loop {
        match terminal::ask("Apply them? [y]es, show the [d]iff, [k]eep them for later, [n]o, discard them:")
            .await?
            .as_str()
        {
            "y" | "yes" => return Ok(Disposition::Apply),
            "n" | "no" => return Ok(Disposition::Discard),
            "d" | "diff" => io::stderr().write_all(painter.diff(&list.diff).as_bytes())?,
            _ => return Ok(Disposition::Ask),
        }
    }
}

fn count(files: u64) -> String {
    format!("{files} file{}", if files == 1 { "" } else { "s" })
}

fn outcome(Applied { applied, total_files, conflicts, undo_id, commit, .. }: &Applied, verb: &str) -> Lines {
    let conflicts = conflicts
        .iter()
        .map(|conflict| format!("CONFLICT {}: {}", one_line(&conflict.path), one_line(&conflict.reason)));
    let rest = total_files.saturating_sub(applied.len());
    let paths = applied
        .iter()
        .map(|path| format!("  {}", one_line(path)))
        .chain((rest > 0).then(|| format!("  and {rest} more")));
    let mut lines =
        Vec::from_iter(applied.first().map(|_| format!("{verb}:")).into_iter().chain(paths).chain(conflicts));
    lines.extend(commit.iter().map(|commit| format!("The branch is at the commit {commit}")));
    lines.extend(undo_id.iter().map(|id| format!("To take it back: fumehood undo {id}")));
    lines.extend(lines.is_empty().then(|| "No file was written.".into()));
    lines.into_iter().collect()
}
