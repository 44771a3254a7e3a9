//! Marks the bytes of a command that say what runs: the names of its programs, and what separates its words.
//!
//! An agent chooses its variables' values. If a value could hide these bytes, the agent could hide any command.

use std::ops::Range;

use super::names::is_among;

const MAX_DEPTH: usize = 32;
const SHELLS: &str = "sh bash dash zsh ksh ash su";
/// The program's name comes after each of these words.
const PREFIXES: &str = "sudo doas env exec command builtin nohup setsid time timeout nice stdbuf xargs busybox \
    if then elif else while until do ! {";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Syntax {
    Shell,
    /// The text is in another language. Only what separates words outside its strings counts.
    Code,
    /// The text is a process's arguments with spaces between, and a space may be part of an argument. Only the first
    /// word counts.
    Process,
}

/// A text, with a mark on each byte that says what runs.
pub struct Structure<'a> {
    text: &'a [u8],
    is_marked: Vec<bool>,
    has_programs: bool,
}

impl<'a> Structure<'a> {
    pub fn of(text: &'a [u8], syntax: Syntax) -> Self {
        let mut this =
            Self { text, is_marked: vec![false; text.len()], has_programs: syntax == Syntax::Shell };
        match syntax {
            Syntax::Process => this.mark(0..memchr::memchr(b' ', text).unwrap_or(text.len())),
            _ => _ = this.commands(0..text.len(), None, 0),
        }
        this
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.is_marked[range.clone()].contains(&true)
    }

    fn mark(&mut self, range: Range<usize>) {
        self.is_marked[range].fill(true);
    }

    /// Marks the commands in a range. Returns where they end, which is after `closer` if that byte comes.
    fn commands(
        &mut self,
        Range { start: mut at, end }: Range<usize>,
        closer: Option<u8>,
        depth: usize,
    ) -> usize {
        if depth > MAX_DEPTH {
            self.mark(at..end);
            return end;
        }
        let text = &self.text[..end];
        let mut heredocs = Vec::new();
        let mut open = 0usize;
        let mut program = None;
        let mut previous = "";
        let mut takes_scripts = false;
        while let Some(&byte) = text.get(at) {
            if byte == b'#' {
                at = line_end(text, at);
            } else if is_separator(byte) || Some(byte) == closer || text[at..].starts_with(b"\\\n") {
                let length = 1 + usize::from(byte == b'\\');
                self.mark(at..at + length);
                match (byte, text[..at].last()) {
                    _ if Some(byte) == closer && open == 0 => return at + 1,
                    (b'&', Some(b'>' | b'<')) => {}
                    (b'(', Some(b'=')) => program = Some(""),
                    (b';' | b'&' | b'|' | b'\n' | b'(', _) => (program, takes_scripts) = (None, false),
                    _ => {}
                }
                open = (open + usize::from(byte == b'(')).saturating_sub(usize::from(byte == b')'));
                at += length;
                if byte == b'\n' {
                    at = heredocs.drain(..).fold(at, |at, word| self.heredoc(at..end, word, depth));
                }
            } else {
                let range = at..self.word(at..end, closer, depth);
                let word = str::from_utf8(&text[range.clone()]).unwrap_or_default();
                let before = text[..at].trim_ascii_end();
                let name = word.rsplit('/').next().unwrap_or(word);
                let is_shell = takes_scripts;
                let is_input = before.ends_with(b"<<<");
                let is_script =
                    is_shell && (is_input || previous.starts_with('-') && previous.ends_with('c'));
                if before.ends_with(b"<<") && !is_input {
                    if !is_shell && self.has_programs {
                        heredocs.push(word);
                    }
                } else if is_script || program == Some("eval") {
                    let quote = usize::from(word.len() > 1 && word.starts_with(['\'', '"']));
                    self.commands(at + quote..range.end - quote, None, depth + 1);
                } else if program.is_none() && !before.ends_with(b">") && !precedes_program(word, previous) {
                    self.mark(if self.has_programs { range.clone() } else { at..at });
                    program = (!is_among(name, PREFIXES)).then_some(name);
                } else if is_among(word, "-exec -execdir") {
                    program = None;
                }
                takes_scripts |= is_among(name, SHELLS);
                at = range.end;
                previous = word;
            }
        }
        end
    }

    /// Returns where the word ends, and marks the commands that are substituted in it.
    fn word(
        &mut self,
        Range { start: mut at, end }: Range<usize>,
        closer: Option<u8>,
        depth: usize,
    ) -> usize {
        let mut quote = None;
        while at < end {
            at = match (self.text[at], quote) {
                (byte, Some(open)) if byte == open => {
                    quote = None;
                    at + 1
                }
                (_, Some(b'\'')) => at + 1,
                (byte, None) if is_separator(byte) || Some(byte) == closer => break,
                (byte @ (b'\'' | b'"'), None) => {
                    quote = Some(byte);
                    at + 1
                }
                _ => self.expansion(at..end, depth),
            };
        }
        at
    }

    /// Steps over an escape, a substitution, or else one byte.
    fn expansion(&mut self, Range { start, end }: Range<usize>, depth: usize) -> usize {
        match self.text[start..end] {
            [b'\\', _, ..] => start + 2,
            [b'$', b'(', ..] if self.has_programs => self.commands(start + 2..end, Some(b')'), depth + 1),
            [b'`', ..] if self.has_programs => self.commands(start + 1..end, Some(b'`'), depth + 1),
            _ => start + 1,
        }
    }

    /// Steps over a here-document, which is data but for its substitutions.
    fn heredoc(&mut self, Range { start: mut at, end }: Range<usize>, word: &str, depth: usize) -> usize {
        let last = word.trim_start_matches('-').replace(['\'', '"', '\\'], "");
        while at < end {
            let line = at..line_end(&self.text[..end], at);
            while at < line.end && !word.contains(['\'', '"', '\\']) {
                at = self.expansion(at..line.end, depth);
            }
            at = end.min(line.end + 1);
            if self.text[line].trim_ascii() == last.as_bytes() {
                break;
            }
        }
        at
    }
}

fn is_separator(byte: u8) -> bool {
    b" \t\n;&|()<>".contains(&byte)
}

fn line_end(text: &[u8], at: usize) -> usize {
    memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |length| at + length)
}

/// Returns whether the word is an assignment, or an option or a duration of a prefix such as `sudo` or `timeout`.
fn precedes_program(word: &str, previous: &str) -> bool {
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    word.trim_start_matches(['\'', '"']).split_once('=').is_some_and(|(name, _)| is_name(name))
        || word.starts_with('-')
        || word.trim_end_matches(['s', 'm', 'h']).parse::<f32>().is_ok()
        || ["-u", "-g"].contains(&previous)
}
