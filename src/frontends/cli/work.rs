//! A sandbox's work on the command line: `changes`, `apply`, `undo`, `cp`, and the end of a `run`.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use super::Shell;
use super::terminal::{self, remark};
use crate::api::{
    self, Applied, Apply, ChangeList, ChangedFile, Changes, Copied, Destroy, Destroyed, Lines, List,
    Reference, SandboxId, Transfer, UndoId, WorkTask,
};

/// The files that the end of a `run` names.
const OFFERED: usize = 30;

impl Shell {
    async fn work<T: serde::de::DeserializeOwned>(&self, task: WorkTask) -> api::Result<T> {
        self.attended(|watch| self.client.work(&self.project, task, watch)).await
    }

    pub(super) async fn changes(
        &self,
        request: Changes,
        is_patch: bool,
        is_brief: bool,
    ) -> anyhow::Result<()> {
        let list: ChangeList =
            self.work(if is_patch { WorkTask::Patch(request) } else { WorkTask::Diff(request) }).await?;
        if self.json {
            return self.show(&list, "", &[]);
        }
        list.notes.iter().for_each(remark);
        let (paint, mut stdout) = (Paint::new(io::stdout().is_terminal()), io::stdout());
        let text = match (is_patch, is_brief) {
            (true, _) => {
                list.files
                    .iter()
                    .filter(|file| !file.flags.is_empty())
                    .for_each(|file| remark(Paint(false).file(file)));
                if stdout.is_terminal() { paint.diff(&list.diff) } else { list.diff }
            }
            _ if list.files.is_empty() => "No changes.\n".into(),
            (_, true) => paint.files(&list.files),
            _ => {
                format!("{}\n{}\nDigest: {}\n", paint.files(&list.files), paint.diff(&list.diff), list.digest)
            }
        };
        match stdout.write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }

    pub(super) async fn apply(&self, request: Apply) -> anyhow::Result<ExitCode> {
        let applied = self.call(request).await?;
        self.show(&applied, outcome(&applied, "Applied"), &applied.notes)?;
        Ok(u8::from(!applied.conflicts.is_empty()).into())
    }

    pub(super) async fn undo(&self, id: Option<UndoId>) -> anyhow::Result<ExitCode> {
        let undone: Applied = self.work(WorkTask::Undo(id)).await?;
        self.show(&undone, outcome(&undone, "Taken back"), &undone.notes)?;
        Ok(u8::from(!undone.conflicts.is_empty()).into())
    }

    pub(super) async fn copy(&self, transfer: Transfer) -> anyhow::Result<()> {
        let copied: Copied = self.work(WorkTask::Copy(transfer)).await?;
        let omitted = Vec::from_iter(copied.omitted.iter().map(|what| format!("left out {what}")));
        self.show(
            &copied,
            format_args!("{}: {} ({})", copied.path, count(copied.files), api::size(copied.bytes)),
            &omitted,
        )
    }

    /// Ends the sandbox first, so that what is offered can no longer change. All of this goes to stderr.
    pub(super) async fn offer(&self, sandbox: SandboxId, mut is_wanted: Option<bool>) -> anyhow::Result<()> {
        let ended = self.call(Destroy { sandbox_id: Some(sandbox.into()), ..Destroy::default() }).await;
        let Destroyed { snapshot_id, lost, notes, .. } = match ended {
            Err(_) if is_wanted != Some(true) => return Ok(()),
            ended => ended?,
        };
        // One that is kept for good holds a whole sandbox, and no changes to offer.
        let listed = if snapshot_id.is_some() { self.call(List {}).await?.snapshots } else { Vec::new() };
        let is_offered = |id: &_| listed.iter().any(|one| one.snapshot_id == *id && one.kept_until.is_some());
        let Some(snapshot) = snapshot_id.clone().filter(is_offered) else {
            notes.iter().for_each(remark);
            anyhow::ensure!(
                is_wanted != Some(true) || snapshot_id.is_none() && !lost,
                "the changes were not applied"
            );
            return Ok(());
        };
        let reference: Reference = snapshot.parse().map_err(api::Error::internal)?;
        let mut digest = None;
        if is_wanted.is_none() && terminal::is_attended() {
            let list: ChangeList = self
                .work(WorkTask::Diff(Changes { sandbox_id: reference.clone(), paths: None, page: None }))
                .await?;
            (is_wanted, digest) = (ask(&list).await?, Some(list.digest));
        }
        let kept = || notes.iter().for_each(remark);
        match is_wanted {
            None => {
                kept();
                return Ok(());
            }
            Some(true) => {
                let request = Apply { sandbox_id: reference.clone(), paths: None, digest, branch: None };
                let applied = self.call(request).await.inspect_err(|_| kept())?;
                outcome(&applied, "Applied").text().lines().for_each(remark);
                if !applied.conflicts.is_empty() {
                    kept();
                    anyhow::bail!("the changes were not applied");
                }
            }
            Some(false) => {}
        }
        notes.iter().filter(|note| !note.contains(&*snapshot)).for_each(remark);
        Ok(self.call(Destroy { snapshot_id: Some(reference), ..Destroy::default() }).await.map(drop)?)
    }
}

/// Whether to apply them, or to throw them away. `None` keeps them.
async fn ask(list: &ChangeList) -> io::Result<Option<bool>> {
    let (paint, (named, rest)) =
        (Paint::new(io::stderr().is_terminal()), list.files.split_at(list.files.len().min(OFFERED)));
    let rest = if rest.is_empty() { String::new() } else { format!("and {} more\n", rest.len()) };
    write!(
        io::stderr(),
        "\nThe command changed {}:\n{}{rest}",
        count(list.total_files as u64),
        paint.files(named)
    )?;
    loop {
        match terminal::ask("Apply them? [y]es, show the [d]iff, [k]eep them for later, [n]o, discard them:")
            .await?
            .as_str()
        {
            "y" | "yes" => return Ok(Some(true)),
            "n" | "no" => return Ok(Some(false)),
            "d" | "diff" => io::stderr().write_all(paint.diff(&list.diff).as_bytes())?,
            _ => return Ok(None),
        }
    }
}

fn count(files: u64) -> String {
    format!("{files} file{}", if files == 1 { "" } else { "s" })
}

fn outcome(Applied { applied, conflicts, undo_id, commit, .. }: &Applied, verb: &str) -> Lines {
    let conflicts = conflicts
        .iter()
        .map(|conflict| format!("CONFLICT {}: {}", one_line(&conflict.path), one_line(&conflict.reason)));
    let paths = applied.iter().map(|path| format!("  {}", one_line(path)));
    let mut lines =
        Vec::from_iter(applied.first().map(|_| format!("{verb}:")).into_iter().chain(paths).chain(conflicts));
    lines.extend(commit.iter().map(|commit| format!("as the commit {commit}")));
    lines.extend(undo_id.iter().map(|id| format!("To take it back: fumehood undo {id}")));
    lines.extend(lines.is_empty().then(|| "No file was written.".into()));
    lines.into_iter().collect()
}

fn one_line(text: &str) -> String {
    api::one_line(&visible(text))
}

/// With what a terminal would obey, or would not show, spelled out.
fn visible(text: &str) -> String {
    let spell = |c: char| {
        if c.is_ascii() || c.escape_debug().len() == 1 {
            c.to_string()
        } else {
            c.escape_unicode().to_string()
        }
    };
    api::printable(&text.chars().map(spell).collect::<String>())
}

/// Whether there is colour. It is added only after a sandbox's text has been made safe.
#[derive(Clone, Copy)]
struct Paint(bool);

impl Paint {
    fn new(is_terminal: bool) -> Self {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        Self(!is_set("NO_COLOR") && (is_terminal || is_set("CLICOLOR_FORCE")))
    }

    fn with(self, code: &str, text: String) -> String {
        if self.0 && !code.is_empty() && !text.is_empty() {
            format!("\x1b[{code}m{text}\x1b[0m")
        } else {
            text
        }
    }

    fn file(self, file: &ChangedFile) -> String {
        let from = file.from.as_ref().map(|from| format!("{} -> ", one_line(from))).unwrap_or_default();
        format!(
            "{:9}{from}{}{}",
            file.status.to_string(),
            one_line(&file.path),
            self.with("1;33", file.labels())
        )
    }

    fn files(self, files: &[ChangedFile]) -> String {
        files.iter().map(|file| self.file(file) + "\n").collect()
    }

    fn diff(self, diff: &str) -> String {
        let mut is_header = false;
        let line = |line: &str| {
            is_header = line.starts_with("diff ") || is_header && !line.starts_with("@@");
            let code = match line.chars().next() {
                _ if is_header => "1",
                Some('+') => "32",
                Some('-') => "31",
                Some('@') => "36",
                _ => "",
            };
            self.with(code, visible(line)) + "\n"
        };
        diff.split_terminator('\n').map(line).collect()
    }
}
