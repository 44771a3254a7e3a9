//! Finding the secrets that a command, a piece of code or a message spells out, by what stands before them.
//!
//! A secret ends where a shell's word does, and a substitution is never part of one. So no command is taken for a
//! secret just because it follows a secret's name.

mod encodings;
mod names;
mod search;
mod structure;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

pub use self::encodings::{SHORTEST_ENCODED, encodings};
pub use self::names::{is_common_word, is_secret_value, looks_secret};
pub use self::search::{find, find_tokens, has_token};
pub use self::structure::{Structure, Syntax};
use crate::api::{Env, ServiceSpec};

/// What stands in the place of a secret.
pub const REDACTED: &str = "[redacted]";
/// A shorter value is a secret only if its name or its place says so.
pub const SHORTEST_UNNAMED: usize = 6;

#[derive(Debug, Clone, PartialEq)]
pub struct Found {
    pub range: Range<usize>,
    /// The variable or setting that it is the value of, or else `secret`.
    pub name: String,
}

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
}

/// Whether a service's variables or commands hold a secret, or the secret value of a variable in `env`.
pub fn service_holds_secret(spec: &ServiceSpec, env: &Env) -> bool {
    let lines = [&spec.command, &spec.health].into_iter().flatten().map(|line| line.to_string());
    let words = spec.arguments.iter().flatten().cloned().chain(spec.env.iter().map(|(_, value)| value));
    let text = Vec::from_iter(lines.chain(words)).join(" ");
    spec.env.iter().any(|(name, value)| is_secret_value(&name, &value))
        || env.iter().any(|(name, value)| is_secret_value(&name, &value) && text.contains(&value))
        || !find(text.as_bytes()).is_empty()
}

/// Puts them in order, and joins those that overlap.
pub fn merged(mut found: Vec<Found>) -> Vec<Found> {
    found.sort_by_key(|one| (one.range.start, std::cmp::Reverse(one.range.end)));
    found.dedup_by(|next, kept| {
        let overlaps = next.range.start < kept.range.end;
        if overlaps {
            kept.range.end = kept.range.end.max(next.range.end);
        }
        overlaps
    });
    found
}

/// The text with something else in the place of each secret.
pub fn replace(text: &[u8], found: Vec<Found>, mut with: impl FnMut(&Found) -> String) -> Vec<u8> {
    let (mut result, mut done) = (Vec::with_capacity(text.len()), 0);
    for one in merged(found) {
        result.extend(&text[done..one.range.start]);
        result.extend(with(&one).bytes());
        done = one.range.end;
    }
    result.extend(&text[done..]);
    result
}

pub fn hide(text: &str, found: Vec<Found>) -> String {
    String::from_utf8_lossy(&replace(text.as_bytes(), found, |_| REDACTED.into())).into()
}

/// For a process that knows no variable's value. The daemon has a `Redactor`, which hides those too.
pub fn redacted(text: &str) -> String {
    hide(text, find(text.as_bytes()))
}

/// A parser's message, without the value that serde quotes in one and without any other secret.
pub fn without_values(message: &str) -> String {
    static VALUE: LazyLock<Regex> =
        LazyLock::new(|| compile(r"(?s)(invalid (?:type|value): [a-z ]+?) [\x22`].*[\x22`](, expected)"));
    redacted(&String::from_utf8_lossy(&VALUE.replace(message.as_bytes(), b"$1$2")))
}
