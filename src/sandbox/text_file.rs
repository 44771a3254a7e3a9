//! A sandbox's text file as `read_file`, `write_file` and `edit_file` see it. A call that would change the file's
//! encoding is refused here.

use encoding_rs::{UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::api::{self, Encoding, Error, GuestPath, Result};
use crate::util::text::BOM;
use crate::workspace::text::Charset;

pub struct TextFile<'a> {
    path: &'a GuestPath,
    pub charset: Charset,
    pub text: String,
    /// The file is not UTF-8 and nothing names its encoding. Each byte is read as one character, and only ASCII may be written.
    is_ascii_only: bool,
}

pub fn unknown_encoding(path: &GuestPath) -> Error {
    Error::invalid(format!(
        "{path} is not UTF-8 text. Give its `encoding`, such as `latin1`, `shift_jis` or `utf-16le`, or `base64` for its bytes"
    ))
}

impl<'a> TextFile<'a> {
    pub fn read(path: &'a GuestPath, bytes: &[u8], encoding: Option<Encoding>) -> Result<Self> {
        let charset = Charset::of(bytes, encoding.and_then(Encoding::of_text));
        // A UTF-32 mark begins as a UTF-16 mark does.
        match charset.decode(bytes).filter(|text| charset.is_utf8() || !text.starts_with('\0')) {
            Some(text) => Ok(Self { path, charset, text, is_ascii_only: false }),
            None if charset.is_utf8() => Err(unknown_encoding(path)),
            None => Err(Error::invalid(format!(
                "{path} is not valid {}. Convert it with iconv in exec, or use the encoding `base64`",
                charset.encoding.name()
            ))),
        }
    }

    /// Does as [`Self::read`], for a file that is about to be written. A new file has no bytes.
    pub fn open(path: &'a GuestPath, bytes: &[u8], encoding: Option<Encoding>) -> Result<Self> {
        let charset = Charset::of(bytes, encoding.and_then(Encoding::of_text));
        let is_utf8 = str::from_utf8(bytes).is_ok();
        let is_wide = !charset.encoding.is_ascii_compatible();
        let has_zero = bytes.contains(&0);
        let is_text_in = |encoding| {
            Charset { encoding, has_mark: false }.decode(bytes).is_some_and(|text| !text.contains('\0'))
        };
        if charset.is_utf8()
            && !charset.has_mark
            && has_zero
            && [UTF_16LE, UTF_16BE].into_iter().any(is_text_in)
        {
            // It may be UTF-16 with no mark, and not even ASCII can be written into that as it is.
            return Err(unknown_encoding(path));
        } else if charset.is_utf8() && !is_utf8 {
            let charset = Charset { encoding: WINDOWS_1252, has_mark: false };
            let text = WINDOWS_1252.decode_without_bom_handling(bytes).0.into_owned();
            return Ok(Self { path, charset, text, is_ascii_only: true });
        } else if !charset.is_utf8()
            && is_utf8
            && !has_zero
            && (!bytes.is_ascii() || is_wide && !bytes.is_empty())
        {
            return Err(Error::invalid(format!(
                "{path} is UTF-8, and not {}. Leave `encoding` out, or convert the file with iconv in exec",
                charset.encoding.name()
            )));
        }
        Self::read(path, bytes, encoding)
    }

    /// Returns a caller's text for this file, without a second byte order mark.
    pub fn accept<'t>(&self, text: &'t str) -> Result<&'t str> {
        if self.is_ascii_only && !text.is_ascii() {
            return Err(unknown_encoding(self.path));
        }
        Ok(text.strip_prefix(BOM).filter(|_| self.charset.has_mark).unwrap_or(text))
    }

    /// In an unknown encoding such as Shift JIS, the byte after one that is not ASCII may be the rest of a character.
    pub fn check_match_at(&self, place: usize) -> Result<()> {
        let may_split = self.is_ascii_only
            && self.text[..place].ends_with(|last: char| !last.is_ascii())
            && self.text.as_bytes()[place] >= b'0';
        if may_split { Err(unknown_encoding(self.path)) } else { Ok(()) }
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u8>> {
        self.charset.encode(text).map_err(|character| {
            Error::invalid(format!(
                "{} is in {}, which has no {}. Write that character as an escape, or convert the file with iconv in exec",
                self.path,
                self.charset.encoding.name(),
                api::quoted(&character.to_string())
            ))
        })
    }
}
