//! Finds which filter git's attributes give a file. No filter is ever run.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gix_glob::Pattern;
use gix_glob::pattern::Case;

use super::ignore_file::matcher;
use crate::util::text::strip_bom;

pub const FILE: &str = ".gitattributes";

/// A filter's name, or `None` where a line takes the filter away.
type Setting = Option<Arc<str>>;

/// The lines of one attributes file that set or unset the filter.
struct Rules {
    folder: PathBuf,
    lines: Vec<(Pattern, Setting)>,
}

#[derive(Clone, Default)]
pub struct Attributes {
    /// The rules of each attributes file, outermost first.
    files: Vec<Arc<Rules>>,
    /// The repository's `info/attributes`, which overrules the rest.
    overrides: Option<Arc<Rules>>,
    macros: Arc<HashMap<Vec<u8>, Setting>>,
    may_recode: bool,
}

impl Attributes {
    /// Takes the user's own attributes file, and the repository's `info/attributes`.
    pub fn new(top: &Path, global: &[u8], overrides: &[u8]) -> Self {
        let mut attributes = Self::default();
        attributes.add_file(top, global);
        attributes.overrides = attributes.parse(top, overrides);
        attributes
    }

    pub fn add_file(&mut self, folder: &Path, content: &[u8]) {
        let rules = self.parse(folder, content);
        self.files.extend(rules);
    }

    fn parse(&mut self, folder: &Path, content: &[u8]) -> Option<Arc<Rules>> {
        let content = strip_bom(content);
        let all = Vec::from_iter(content.split(|&byte| byte == b'\n').filter_map(split_line));
        for (pattern, words) in &all {
            let is_recoding = |word: &[u8]| word == b"ident" || word.starts_with(b"working-tree-encoding=");
            self.may_recode |= words.split(u8::is_ascii_whitespace).any(is_recoding);
            if let Some((name, setting)) = pattern.strip_prefix(b"[attr]").zip(self.setting(words)) {
                Arc::make_mut(&mut self.macros).insert(name.into(), setting);
            }
        }
        let rules = all.iter().filter(|(pattern, _)| !pattern.starts_with(b"[attr]"));
        let lines = Vec::from_iter(rules.filter_map(|(pattern, words)| {
            Pattern::from_bytes(pattern).filter(|pattern| !pattern.is_negative()).zip(self.setting(words))
        }));
        (!lines.is_empty()).then(|| Rules { folder: folder.into(), lines }.into())
    }

    fn setting(&self, words: &[u8]) -> Option<Setting> {
        words.rsplit(u8::is_ascii_whitespace).find_map(|word| match word {
            b"filter" | b"-filter" | b"!filter" => Some(None),
            _ => match word.strip_prefix(b"filter=") {
                Some(name) => Some(Some(String::from_utf8_lossy(name).into())),
                None => self.macros.get(word).cloned(),
            },
        })
    }

    /// Returns whether some line has git change a file's bytes in a way that is neither a filter nor a line ending.
    pub fn may_recode(&self) -> bool {
        self.may_recode
    }

    /// Returns each filter that some line gives to files.
    pub fn filters(&self) -> impl Iterator<Item = &str> {
        let lines = self.overrides.iter().chain(&self.files).flat_map(|rules| &rules.lines);
        lines.filter_map(|(_, setting)| setting.as_deref())
    }

    pub fn filter(&self, file: &Path, case: Case) -> Option<&str> {
        let setting = self.overrides.iter().chain(self.files.iter().rev()).find_map(|rules| {
            let matches = matcher(file.strip_prefix(&rules.folder).ok()?, false, case);
            rules.lines.iter().rfind(|(pattern, _)| matches(pattern))
        });
        setting?.1.as_deref()
    }
}

/// Splits a line into its pattern, without any quotes, and its attributes.
fn split_line(line: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let line = line.trim_ascii();
    let Some(mut rest) = line.strip_prefix(b"\"") else {
        let (pattern, words) = line.split_at(line.iter().position(u8::is_ascii_whitespace)?);
        return (!pattern.starts_with(b"#")).then(|| (pattern.into(), words));
    };
    let mut pattern = Vec::new();
    loop {
        let (byte, after) = match rest {
            [b'"', words @ ..] => return Some((pattern, words)),
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', after @ ..] => {
                ((high & 7) << 6 | (middle & 7) << 3 | low & 7, after)
            }
            [b'\\', b't', after @ ..] => (b'\t', after),
            [b'\\', byte, after @ ..] | [byte, after @ ..] => (*byte, after),
            [] => return None,
        };
        pattern.push(byte);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_and_innermost_line_names_the_filter() {
        let mut attributes = Attributes::new("/r".as_ref(), b"*.pem filter=global", b"forced filter=info");
        let top = "\u{feff}*.key locked\r\n[attr]locked filter=crypt -diff\nd/** filter=a\nd/open !filter\n\"caf\\303\\251 x\" filter=q\n# c filter=no\nforced -filter";
        attributes.add_file("/r".as_ref(), top.as_bytes());
        attributes.add_file("/r/d".as_ref(), b"inner filter=b\nother text");
        for (file, filter) in [
            ("x/a.key", Some("crypt")),
            ("a.pem", Some("global")),
            ("d/other", Some("a")),
            ("d/inner", Some("b")),
            ("d/open", None),
            ("café x", Some("q")),
            ("forced", Some("info")),
            ("c", None),
        ] {
            assert_eq!(attributes.filter(&Path::new("/r").join(file), Case::Sensitive), filter, "{file}");
        }
    }
}
