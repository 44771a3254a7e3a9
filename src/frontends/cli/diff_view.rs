//! Lays out a sandbox's changed files and diffs for a terminal, with control characters escaped.

use std::io::IsTerminal;

use crate::api::{self, ChangedFile, CommitSummary};

pub fn one_line(text: &str) -> String {
    api::one_line(&escape_invisible(text))
}

/// Escapes each character that a terminal would obey, or would not show.
fn escape_invisible(text: &str) -> String {
    let escape = |c: char| {
        if c.is_ascii() || c.escape_debug().len() == 1 {
            c.to_string()
        } else {
            c.escape_unicode().to_string()
        }
    };
    api::printable(&text.chars().map(escape).collect::<String>())
}

/// Adds colour, but only after a sandbox's text has been escaped.
#[derive(Clone, Copy)]
pub struct Painter {
    has_colour: bool,
}

impl Painter {
    pub const PLAIN: Self = Self { has_colour: false };

    pub fn for_stream(stream: &impl IsTerminal) -> Self {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        Self { has_colour: !is_set("NO_COLOR") && (stream.is_terminal() || is_set("CLICOLOR_FORCE")) }
    }

    fn coloured(self, code: &str, text: String) -> String {
        if self.has_colour && !code.is_empty() && !text.is_empty() {
            format!("\x1b[{code}m{text}\x1b[0m")
        } else {
            text
        }
    }

    pub fn file(self, file: &ChangedFile) -> String {
        let from = file.from.as_ref().map(|from| format!("{} -> ", one_line(from))).unwrap_or_default();
        format!(
            "{:9}{from}{}{}",
            file.status.to_string(),
            one_line(&file.path),
            self.coloured("1;33", file.labels())
        )
    }

    pub fn files(self, files: &[ChangedFile]) -> String {
        files.iter().map(|file| self.file(file) + "\n").collect()
    }

    pub fn commits(self, commits: &[CommitSummary]) -> String {
        let line = |commit: &CommitSummary| {
            let flagged =
                Vec::from_iter(commit.flagged.iter().map(|path| format!(" {}", one_line(path)))).join(",");
            let id = self.coloured("33", one_line(&format!("{:.12}", commit.id)));
            let labels = self.coloured("1;33", commit.labels());
            format!(
                "commit   {id} {} ({}){labels}{flagged}\n",
                one_line(&commit.subject),
                one_line(&commit.author)
            )
        };
        commits.iter().map(line).collect()
    }

    pub fn diff(self, diff: &str) -> String {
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
            self.coloured(code, escape_invisible(line)) + "\n"
        };
        diff.split_terminator('\n').map(line).collect()
    }
}
