//! Finds the secrets that a command, a piece of code or a message spells out, by what stands before them.
//!
//! A secret ends where a shell's word does, and a substitution is never part of a secret. So no command is taken for a
//! secret just because it follows a secret's name.

mod encodings;
pub(super) mod keywords;
mod matches;
mod names;
mod search;
mod structure;
#[cfg(test)]
mod tests;
mod variables;

use std::sync::LazyLock;

use regex::bytes::Regex;

pub use self::encodings::{SHORTEST_ENCODED, encodings};
pub use self::matches::{REDACTED, SecretMatch, hide, merged, replace};
pub use self::names::{SHORTEST_UNNAMED, is_common_word, looks_secret};
use self::search::compile;
pub use self::search::{find, find_tokens, has_known_token};
pub use self::structure::{Structure, Syntax};
pub use self::variables::{is_secret_value, service_holds_secret};

/// Redacts the secrets in a text, for a process that knows no variable's value. The daemon has a `Redactor`, which
/// hides those values too.
pub fn redacted(text: &str) -> String {
    hide(text, find(text.as_bytes()))
}

/// Returns a parser's message without the value that serde quotes in it, and without any other secret.
pub fn without_values(message: &str) -> String {
    static VALUE: LazyLock<Regex> =
        LazyLock::new(|| compile(r"(?s)(invalid (?:type|value): [a-z ]+?) [\x22`].*[\x22`](, expected)"));
    redacted(&String::from_utf8_lossy(&VALUE.replace(message.as_bytes(), b"$1$2")))
}
