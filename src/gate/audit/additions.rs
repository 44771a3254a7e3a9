//! Reduces an applied diff to what the audit log keeps: its headers, and the lines that the agent added.
//!
//! The other lines are the user's. Any word of them may be a secret that has no known form, also where an added
//! line carries it over.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::policy::secret_text::{self, SecretMatch, looks_secret};

/// A word that occurs in more removed lines than this does not help to tell which of them an added line comes from.
const MAX_LINES_PER_WORD: usize = 16;

static WORD: LazyLock<Regex> = LazyLock::new(|| compile(r"(?-u)[\w\x80-\xff]+"));
static STRING: LazyLock<Regex> = LazyLock::new(|| compile(r#"(?-u)"[^"\n]*"|'[^'\n]*'"#));

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the built-in pattern is valid")
}

fn words(line: &str) -> HashSet<&str> {
    WORD.find_iter(line.as_bytes()).map(|word| &line[word.range()]).collect()
}

/// Returns the ranges inside the line's quoted strings, except for the shortest strings.
fn strings(line: &str) -> impl Iterator<Item = std::ops::Range<usize>> {
    STRING
        .find_iter(line.as_bytes())
        .map(|string| string.start() + 1..string.end() - 1)
        .filter(|inside| inside.len() >= 4)
}

/// An index of the diff's removed lines and context lines, which the user wrote.
#[derive(Default)]
struct UsersText<'a> {
    /// Each word of a removed line, with the first removed lines that have it.
    removed: HashMap<&'a str, Vec<usize>>,
    /// How many words each removed line has.
    lengths: Vec<usize>,
    /// The quoted strings and secret-looking words of the removed lines and context lines.
    unusual: HashSet<&'a str>,
}

impl<'a> UsersText<'a> {
    fn add(&mut self, line: &'a str) {
        let words = words(line);
        self.unusual.extend(words.iter().filter(|word| looks_secret(word)));
        self.unusual.extend(strings(line).map(|inside| &line[inside]));
        if line.starts_with('-') {
            for word in &words {
                let lines = self.removed.entry(word).or_default();
                if lines.len() < MAX_LINES_PER_WORD {
                    lines.push(self.lengths.len());
                }
            }
            self.lengths.push(words.len());
        }
    }

    /// Returns whether an added line is an edit of the user's text: half of its words were removed, or it has half of
    /// the words of one removed line.
    fn is_edited(&self, line: &str) -> bool {
        let words = words(line);
        let mut shared = HashMap::<usize, usize>::new();
        let carried = Vec::from_iter(words.iter().filter_map(|word| self.removed.get(word)));
        for &removed in carried.iter().copied().flatten() {
            *shared.entry(removed).or_default() += 1;
        }
        2 * carried.len() >= words.len()
            || shared.iter().any(|(&removed, count)| 2 * count >= self.lengths[removed])
    }

    /// Redacts the user's text in an added line. An edited line keeps only its new words. Adjacent redacted words are
    /// merged, with the punctuation between them.
    fn hide_in(&self, line: &str) -> String {
        let is_edited = self.is_edited(line);
        let mut ranges = Vec::new();
        let mut run_start = None;
        for range in WORD.find_iter(line.as_bytes()).map(|word| word.range()) {
            let word = &line[range.clone()];
            let is_users = self.unusual.contains(word) || is_edited && self.removed.contains_key(word);
            run_start = is_users.then(|| run_start.unwrap_or(range.start));
            ranges.extend(run_start.map(|start| start..range.end));
        }
        ranges.extend(strings(line).filter(|inside| self.unusual.contains(&line[inside.clone()])));
        secret_text::hide(
            line,
            ranges.into_iter().map(|range| SecretMatch { range, name: String::new() }).collect(),
        )
    }
}

pub fn only_additions(diff: &str) -> String {
    let mut is_in_hunk = false;
    let mut users = UsersText::default();
    let mut kept = Vec::new();
    for line in diff.split_inclusive('\n') {
        is_in_hunk = line.starts_with("@@") || is_in_hunk && !line.starts_with("diff ");
        if !is_in_hunk || line.starts_with(['@', '+']) {
            kept.push((line, is_in_hunk && line.starts_with('+')));
        } else {
            users.add(line);
        }
    }
    kept.into_iter()
        .map(|(line, is_added)| if is_added { users.hide_in(line) } else { line.into() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n";

    #[test]
    fn a_diff_keeps_nothing_of_the_users_own_text() {
        let next = "diff --git a/b b/b\n";
        let diff =
            format!("{HEAD} context\n--- log_in('mine')\n+sign_in(\"mine\", 'added')\n\\ No newline\n{next}");
        assert_eq!(only_additions(&diff), format!("{HEAD}+sign_in(\"[redacted]\", 'added')\n{next}"));
    }

    #[test]
    fn an_edited_line_keeps_only_its_new_words_and_a_new_line_stays_whole() {
        for (old, new, kept) in [
            ("-<pw>hunter</pw>", "  <pw>hunter</pw>", "  <[redacted]>"),
            ("-login: bob/p@ss!wörd", "login: ada/p@ss!wörd", "[redacted]: ada/[redacted]"),
            ("-db hunter 1", "db hunter 2 # and a long new remark", "[redacted] 2 # and a long new remark"),
            (" url = db KEEP02x", "a copy of KEEP02x is here", "a copy of [redacted] is here"),
            ("-let total = first + second;", "let name = read(path);", "let name = read(path);"),
            (" let a = b;", "let a = c;", "let a = c;"),
        ] {
            assert_eq!(only_additions(&format!("{HEAD}{old}\n+{new}\n")), format!("{HEAD}+{kept}\n"));
        }
    }
}
