//! Text as people save it: its encoding, its byte order mark and its line endings.
//!
//! The encoding comes from the mark or from the caller. It is never guessed.

use std::time::{Duration, Instant};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use similar::DiffTag;

use super::line_diff::compare;
use crate::util::text::BOM;

const COMPARE_TIMEOUT: Duration = Duration::from_secs(1);

/// How a file's characters are stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Charset {
    pub encoding: &'static Encoding,
    pub has_mark: bool,
}

impl Charset {
    /// Returns the charset of a file that begins with these bytes. A byte order mark wins over `named`, and the default
    /// is UTF-8.
    pub fn of(start: &[u8], named: Option<&'static Encoding>) -> Self {
        let marked = Encoding::for_bom(start).map(|(encoding, _)| encoding);
        Self { encoding: marked.or(named).unwrap_or(UTF_8), has_mark: marked.is_some() }
    }

    pub fn is_utf8(self) -> bool {
        self.encoding == UTF_8
    }

    /// Returns a whole file's text, without its mark. There is none unless encoding that text gives the same bytes.
    pub fn decode(self, bytes: &[u8]) -> Option<String> {
        let (text, has_errors) = self.encoding.decode_with_bom_removal(bytes);
        (!has_errors && (self.is_utf8() || self.encode(&text).is_ok_and(|again| again == bytes)))
            .then(|| text.into_owned())
    }

    /// Encodes text. The error is a character that the encoding lacks.
    pub fn encode(self, text: &str) -> Result<Vec<u8>, char> {
        let text = if self.has_mark { &format!("{BOM}{text}") } else { text };
        if self.encoding == UTF_16LE {
            return Ok(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
        } else if self.encoding == UTF_16BE {
            return Ok(text.encode_utf16().flat_map(u16::to_be_bytes).collect());
        }
        let is_lacking = |character: &char| self.encoding.encode(character.encode_utf8(&mut [0; 4])).2;
        match self.encoding.encode(text) {
            (bytes, _, false) => Ok(bytes.into_owned()),
            _ => Err(text.chars().find(is_lacking).unwrap_or_default()),
        }
    }
}

/// A file's content, in a form whose lines end in the byte `\n`.
#[derive(Default)]
pub struct Lines {
    pub bytes: Vec<u8>,
    /// The file's charset if that is UTF-16, in which case `bytes` holds the text as UTF-8.
    pub converted_from: Option<Charset>,
}

impl Lines {
    pub fn of(bytes: Vec<u8>) -> Self {
        let charset = Charset::of(&bytes, None);
        match (!charset.is_utf8()).then(|| charset.decode(&bytes)).flatten() {
            Some(text) => Self { bytes: text.into(), converted_from: Some(charset) },
            None => Self { bytes, converted_from: None },
        }
    }

    /// Converts the text back to the file's encoding.
    pub fn into_stored(self) -> Option<Vec<u8>> {
        match self.converted_from {
            Some(charset) => charset.encode(str::from_utf8(&self.bytes).ok()?).ok(),
            None => Some(self.bytes),
        }
    }
}

/// Returns the ending that every line has. There is none if the text has several kinds, or no line that ends.
pub fn only_ending(text: &str) -> Option<&'static str> {
    match (text.matches('\n').count(), text.matches("\r\n").count()) {
        (0, _) => text.contains('\r').then_some("\r"),
        (_, 0) => Some("\n"),
        (all, crlf) => (all == crlf).then_some("\r\n"),
    }
}

pub fn with_ending(text: &str, ending: &str) -> String {
    text.replace("\r\n", "\n").replace('\n', ending)
}

fn split_ending(line: &str) -> (&str, &str) {
    line.split_at(line.strip_suffix("\r\n").or(line.strip_suffix('\n')).unwrap_or(line).len())
}

/// Gives `new` the line endings of `old`. Where those are mixed, a line that stays keeps its own ending, and
/// any other takes the ending of the line that it replaces or follows.
pub fn with_endings_of(old: &str, new: &str) -> String {
    if let Some(ending) = only_ending(old) {
        return with_ending(new, ending);
    }
    let [old_lines, new_lines] =
        [old, new].map(|text| Vec::from_iter(text.split_inclusive('\n').map(split_ending)));
    let ended = old_lines.iter().filter(|(_, ending)| !ending.is_empty()).count();
    let Some(last_ended) = ended.checked_sub(1) else { return new.into() };
    let [old_bodies, new_bodies] =
        [&old_lines, &new_lines].map(|lines| Vec::from_iter(lines.iter().map(|(body, _)| body.as_bytes())));
    let mut text = String::new();
    let mut old_at = 0;
    let mut rest = new_lines.iter();
    for op in compare(&old_bodies, &new_bodies, Instant::now() + COMPARE_TIMEOUT) {
        let old_end = old_at + op.old_range().len();
        let last = if op.tag() == DiffTag::Insert { old_at.saturating_sub(1) } else { old_end - 1 };
        for (index, (body, ending)) in rest.by_ref().take(op.new_range().len()).enumerate() {
            text += body;
            text.extend(
                (!ending.is_empty()).then(|| old_lines[(old_at + index).min(last).min(last_ended)].1),
            );
        }
        old_at = old_end;
    }
    text
}

#[cfg(test)]
mod tests {
    use encoding_rs::{SHIFT_JIS, WINDOWS_1252};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_character_that_the_encoding_lacks_is_named() {
        assert_eq!(Charset::of(b"", Some(WINDOWS_1252)).encode("é → x"), Err('→'));
    }

    #[test]
    fn mixed_endings_stay_with_their_lines() {
        assert_eq!(with_endings_of("a\r\nb\nc\r\nd", "a\nx\nb\nC\nd\ne\n"), "a\r\nx\r\nb\nC\r\nd\r\ne\r\n");
        assert_eq!(with_endings_of("a\rb\r", "a\nc\n"), "a\rc\r");
        assert_eq!(with_endings_of("no end", "a\r\nb\n"), "a\r\nb\n");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_decodes_comes_back_as_the_same_bytes(
            mark in prop::sample::select(vec![&b""[..], b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"]),
            rest in prop::collection::vec(any::<u8>(), 0..6),
            named in prop::sample::select(vec![None, Some(WINDOWS_1252), Some(SHIFT_JIS), Some(UTF_16LE)]),
        ) {
            let bytes = [mark, &rest].concat();
            let charset = Charset::of(&bytes, named);
            prop_assert!(charset.decode(&bytes).is_none_or(|text| charset.encode(&text) == Ok(bytes.clone())));
            prop_assert_eq!(Lines::of(bytes.clone()).into_stored(), Some(bytes));
        }

        #[test]
        fn only_endings_change_and_the_same_text_is_the_same_file(old in "([ab]{0,2}\r?\n){0,8}c?", new in "([abx]{0,2}\r?\n){0,8}c?") {
            prop_assert_eq!(with_ending(&with_endings_of(&old, &new), "\n"), with_ending(&new, "\n"));
            prop_assert_eq!(with_endings_of(&old, &with_ending(&old, "\n")), old);
        }
    }
}
