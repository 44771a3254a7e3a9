//! The position of a secret in a text, and the replacement of secrets by other text.

use std::ops::Range;

/// The text that stands in the place of a secret.
pub const REDACTED: &str = "[redacted]";

/// A secret that was found in a text.
#[derive(Debug, Clone, PartialEq)]
pub struct SecretMatch {
    pub range: Range<usize>,
    /// The variable or setting that the secret is the value of, or else `secret`.
    pub name: String,
}

/// Sorts the matches, and joins those that overlap.
pub fn merged(mut found: Vec<SecretMatch>) -> Vec<SecretMatch> {
    found.sort_by_key(|secret| (secret.range.start, std::cmp::Reverse(secret.range.end)));
    found.dedup_by(|next, kept| {
        let overlaps = next.range.start < kept.range.end;
        if overlaps {
            kept.range.end = kept.range.end.max(next.range.end);
        }
        overlaps
    });
    found
}

/// Returns the text with the result of `with` in the place of each secret.
pub fn replace(
    text: &[u8],
    found: Vec<SecretMatch>,
    mut with: impl FnMut(&SecretMatch) -> String,
) -> Vec<u8> {
    let mut result = Vec::with_capacity(text.len());
    let mut done = 0;
    for secret in merged(found) {
        result.extend(&text[done..secret.range.start]);
        result.extend(with(&secret).bytes());
        done = secret.range.end;
    }
    result.extend(&text[done..]);
    result
}

/// Returns the text with [`REDACTED`] in the place of each secret.
pub fn hide(text: &str, found: Vec<SecretMatch>) -> String {
    String::from_utf8_lossy(&replace(text.as_bytes(), found, |_| REDACTED.into())).into()
}
