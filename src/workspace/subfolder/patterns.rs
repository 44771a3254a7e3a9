//! Ignore and attribute files from above a folder, rewritten to mean the same at that folder.
//!
//! Comments are dropped, and so is each pattern that can only match elsewhere: both may name other files.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix_glob::wildmatch::Mode;

use crate::util::text::BOM;

/// Rewrites the file's patterns for the new root. `below` is the path from the file's own folder down to the new root.
pub fn rebase_ignores(content: &[u8], below: &Path) -> String {
    let mut text = String::new();
    for line in lines(&String::from_utf8_lossy(content)) {
        let (negation, pattern) = line.strip_prefix('!').map_or(("", line), |rest| ("!", rest));
        let pattern = if pattern.ends_with("\\ ") { pattern } else { pattern.trim_end_matches(' ') };
        text.extend(rebase(pattern, below).iter().map(|pattern| format!("{negation}{pattern}\n")));
    }
    text
}

/// Rewrites the file's patterns for the new root. `below` is the path from the file's own folder down to the new root.
pub fn rebase_attributes(content: &[u8], below: &Path) -> String {
    let mut text = String::new();
    for line in lines(&String::from_utf8_lossy(content)).map(str::trim_start) {
        let (quote, parts) = match line.strip_prefix('"') {
            Some(rest) => ("\"", rest.split_once("\" ").or_else(|| rest.split_once("\"\t"))),
            None => ("", line.split_once([' ', '\t'])),
        };
        let Some((pattern, attributes)) = parts.filter(|_| !line.starts_with('#')) else { continue };
        text.extend(
            rebase(pattern, below).iter().map(|pattern| format!("{quote}{pattern}{quote} {attributes}\n")),
        );
    }
    text
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches(BOM).lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
}

/// Returns the patterns that together match in the new root what `pattern` matched there.
fn rebase(pattern: &str, below: &Path) -> Vec<String> {
    let (body, ending) = pattern.strip_suffix('/').map_or((pattern, ""), |body| (body, "/"));
    if !body.contains('/') {
        return vec![pattern.to_owned()];
    }
    let mut segments = Vec::from_iter(body.strip_prefix('/').unwrap_or(body).split('/'));
    segments.dedup_by(|one, other| *one == "**" && *other == "**");
    // Each position is a number of segments that the names so far can have used up.
    let mut positions = BTreeSet::from([0]);
    for name in below {
        let mut next = BTreeSet::new();
        for mut position in positions {
            if segments.get(position) == Some(&"**") {
                next.insert(position);
                position += 1;
            }
            if segments.get(position).is_some_and(|segment| matches(segment, name)) {
                next.insert(position + 1);
            }
        }
        positions = next;
    }
    let unfinished = positions.into_iter().filter(|&position| position < segments.len());
    unfinished.map(|position| format!("/{}{ending}", segments[position..].join("/"))).collect()
}

fn matches(segment: &str, name: &OsStr) -> bool {
    gix_glob::wildmatch(segment.into(), name.as_bytes().into(), Mode::empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ignore_pattern_keeps_its_meaning_or_is_dropped() {
        let cases = [
            ("*.log", "*.log\n"),
            ("!build/  ", "!build/\n"),
            ("/apps/api/out/", "/out/\n"),
            ("!apps/*/a/b", "!/a/b\n"),
            ("apps/**", "/**\n"),
            ("**/api/x", "/**/api/x\n/x\n"),
            ("apps/web/out", ""),
            ("/apps/api", ""),
            ("/out", ""),
            ("# apps", ""),
        ];
        for (line, expected) in cases {
            assert_eq!(rebase_ignores(line.as_bytes(), "apps/api".as_ref()), expected, "{line}");
        }
    }

    #[test]
    fn attributes_keep_their_macros_and_quotes() {
        let content = b"[attr]raw -text\n\"app/a b\" raw\nweb/** raw\n  # a note\napp/*.c\teol=lf\n";
        assert_eq!(
            rebase_attributes(content, "app".as_ref()),
            "[attr]raw -text\n\"/a b\" raw\n/*.c eol=lf\n"
        );
    }
}
