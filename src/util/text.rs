//! Turns bytes, as editors and PowerShell save them, into text. A byte order mark decides the encoding.

use std::borrow::Cow;

use encoding_rs::UTF_8;

/// The byte order mark.
pub const BOM: &str = "\u{feff}";

/// Decodes UTF-8, or UTF-16 that has a byte order mark, and drops the mark. Returns `None` if the bytes are malformed.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    (!is_malformed).then_some(text)
}

/// Drops a UTF-8 byte order mark, for a format that is read as bytes.
pub fn strip_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BOM.as_bytes()).unwrap_or(bytes)
}

/// Splits text into its byte order mark, which may be empty, and the rest.
pub fn split_bom(text: &str) -> (&str, &str) {
    text.strip_prefix(BOM).map_or(("", text), |rest| (BOM, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_marked_encoding_gives_the_same_text() {
        let saved: [&[u8]; 4] =
            [b"a\xc3\xa9", b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"];
        assert!(saved.into_iter().all(|bytes| decode(bytes).as_deref() == Some("aé")));
        assert_eq!(decode(b"a\xe9"), None);
    }
}
