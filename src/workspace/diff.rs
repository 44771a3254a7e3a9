//! Formats changes as git's diffs and patches.

use std::fmt::Write as _;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use similar::DiffTag;

use super::blob::storage_error;
use super::line_diff::{compare, lines};
use super::text::Lines;
use super::{Change, Leaf};
use crate::api::Result;

const CONTEXT: usize = 3;
/// The time for comparing all the files of one diff. After it, the differences are still right, but coarse.
const COMPARE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Differ<'a> {
    /// The workspace's path in its repository, if the output is a patch. Binary files are then written whole.
    patch_at: Option<&'a Path>,
    deadline: Instant,
}

impl<'a> Differ<'a> {
    pub fn new(patch_at: Option<&'a Path>) -> Self {
        Self { patch_at, deadline: Instant::now() + COMPARE_TIMEOUT }
    }

    pub fn of(&self, change: &Change) -> Result<String> {
        let Change { path, from, old, new } = change;
        if old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.is_link != new.is_link) {
            return Ok(self.of(&Change { new: None, ..change.clone() })?
                + &self.of(&Change { old: None, ..change.clone() })?);
        }
        let [before, after] =
            [from.as_ref().unwrap_or(path), path].map(|path| self.patch_at.unwrap_or("".as_ref()).join(path));
        let mut text = format!("diff --git {} {}\n", quote("a/", &before), quote("b/", &after));
        let _ = match (old.as_ref().map(git_mode), new.as_ref().map(git_mode)) {
            (None, Some(mode)) => writeln!(text, "new file mode {mode}"),
            (Some(mode), None) => writeln!(text, "deleted file mode {mode}"),
            (Some(old), Some(new)) if old != new => writeln!(text, "old mode {old}\nnew mode {new}"),
            _ => Ok(()),
        };
        if from.is_some() {
            let _ = writeln!(text, "rename from {}\nrename to {}", quote("", &before), quote("", &after));
        }
        if old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.content.equals(&new.content)) {
            return Ok(text);
        }

        let name =
            |leaf: &Option<Leaf>, side, path| leaf.as_ref().map_or("/dev/null".into(), |_| quote(side, path));
        let before = name(old, "a/", &before);
        let after = name(new, "b/", &after);
        let content = |leaf: &Option<Leaf>| -> Result<_> {
            let text = leaf.as_ref().map_or(Ok(Some(Lines::default())), |leaf| leaf.content.lines())?;
            // A patch must give the same bytes.
            let is_exact =
                |text: &Lines| text.converted_from.is_none() && str::from_utf8(&text.bytes).is_ok();
            Ok(text.filter(|text| self.patch_at.is_none() || is_exact(text)))
        };
        // A diff of the characters would not show a change of encoding.
        let texts = content(old)?.zip(content(new)?).filter(|(before, after)| {
            old.is_none() || new.is_none() || before.converted_from == after.converted_from
        });
        // Git tells where a name with a space ends by a tab.
        let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
        let _ = match texts.map(|(old, new)| (old.bytes, new.bytes)) {
            Some((old, new)) if old == new => Ok(()),
            Some((old, new)) => write!(
                text,
                "--- {before}{}\n+++ {after}{}\n{}",
                end(&before),
                end(&after),
                self.hunks(&old, &new)
            ),
            None if self.patch_at.is_none() => writeln!(text, "Binary files {before} and {after} differ"),
            None => write!(
                text,
                "index {}..{}\nGIT binary patch\n{}{}",
                object_id(old)?,
                object_id(new)?,
                literal(new)?,
                literal(old)?
            ),
        };
        Ok(text)
    }

    fn hunks(&self, old: &[u8], new: &[u8]) -> String {
        let old = lines(old);
        let new = lines(new);
        let mut text = String::new();
        // Where each operation begins is counted here, so that only their lengths are relied on.
        let mut rows = Vec::new();
        let mut at = (0, 0);
        for op in compare(&old, &new, self.deadline) {
            let is_kept = op.tag() == DiffTag::Equal;
            for _ in op.old_range() {
                rows.push((if is_kept { ' ' } else { '-' }, old[at.0], at));
                at = (at.0 + 1, at.1 + usize::from(is_kept));
            }
            for _ in op.new_range().filter(|_| !is_kept) {
                rows.push(('+', new[at.1], at));
                at.1 += 1;
            }
        }
        let changed = Vec::from_iter((0..rows.len()).filter(|&row| rows[row].0 != ' '));
        for group in changed.chunk_by(|one, next| next - one <= 2 * CONTEXT + 1) {
            let shown =
                &rows[group[0].saturating_sub(CONTEXT)..rows.len().min(group[group.len() - 1] + CONTEXT + 1)];
            let range = |start: usize, other| match shown.iter().filter(|row| row.0 != other).count() {
                0 => format!("{start},0"),
                1 => format!("{}", start + 1),
                count => format!("{},{count}", start + 1),
            };
            let _ = writeln!(text, "@@ -{} +{} @@", range(shown[0].2.0, '+'), range(shown[0].2.1, '-'));
            for (sign, line, _) in shown {
                let end = if line.ends_with(b"\n") { "" } else { "\n\\ No newline at end of file\n" };
                // Bytes of another encoding are escaped, so that a change among them shows.
                let shown = line
                    .utf8_chunks()
                    .map(|part| format!("{}{}", part.valid(), part.invalid().escape_ascii()));
                let _ = write!(text, "{sign}{}{end}", String::from_iter(shown));
            }
        }
        text
    }
}

pub(super) fn git_mode(leaf: &Leaf) -> &'static str {
    match (leaf.is_link, leaf.is_executable()) {
        (true, _) => "120000",
        (_, true) => "100755",
        _ => "100644",
    }
}

/// Quotes a path as git does, so that no name can pass for a line of the diff.
pub(super) fn quote(side: &str, path: &Path) -> String {
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = path.as_os_str().as_bytes().iter().map(escape).collect();
    if escaped.contains('\\') { format!("\"{side}{escaped}\"") } else { format!("{side}{escaped}") }
}

pub(super) fn object_id(leaf: &Option<Leaf>) -> Result<String> {
    let Some(Leaf { content, .. }) = leaf else { return Ok("0".repeat(40)) };
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", content.size()).as_bytes());
    content.chunks().try_for_each(|chunk| chunk.map(|chunk| hash.update(&chunk)))?;
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Encodes a file for a binary patch: deflated, and in base 85. A letter gives the length of each line.
fn literal(leaf: &Option<Leaf>) -> Result<String> {
    const DIGITS: &[u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let mut deflated = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    leaf.iter().try_for_each(|leaf| leaf.content.write_to(&mut deflated)).map_err(storage_error)?;
    let mut text = format!("literal {}\n", leaf.as_ref().map_or(0, |leaf| leaf.content.size()));
    for line in deflated.finish().map_err(storage_error)?.chunks(52) {
        text.push(DIGITS[9 + line.len()].into());
        for group in line.chunks(4) {
            let number =
                u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or(0)));
            text.extend(
                (0..5).rev().map(|place| char::from(DIGITS[(number / 85u32.pow(place) % 85) as usize])),
            );
        }
        text.push('\n');
    }
    Ok(text + "\n")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz::damaged;
    use crate::workspace::Blob;

    /// Applies a diff as `patch` would, with no search for a hunk's place.
    fn patched(old: &str, diff: &str) -> String {
        let mut old = old.split_inclusive('\n');
        let mut new = String::new();
        let mut at = 0;
        let mut rows = diff.split_inclusive('\n').skip_while(|row| !row.starts_with("@@")).peekable();
        while let Some(row) = rows.next() {
            let is_last = rows.next_if(|next| next.starts_with('\\')).is_some();
            let (sign, line) = row[..row.len() - usize::from(is_last)].split_at(1);
            if let Some(range) = row.strip_prefix("@@ -").and_then(|rest| rest.split(' ').next()) {
                let start: usize = range.split(',').next().unwrap().parse().unwrap();
                let start = start - usize::from(!range.ends_with(",0"));
                new.extend(old.by_ref().take(start - std::mem::replace(&mut at, start)));
                continue;
            } else if sign != "+" {
                assert_eq!(old.next(), Some(line));
                at += 1;
            }
            new.extend((sign != "-").then_some(line));
        }
        new + &String::from_iter(old)
    }

    fn text() -> impl Strategy<Value = String> {
        let sample = "a\nb\n@@ -1 +1 @@\ndiff --git a/x b/x\n\\ No newline\n--- a\n+++ b\n\n".repeat(3);
        damaged(vec![sample.into(), Vec::new()])
            .prop_map(|bytes| String::from_utf8_lossy(&bytes).replace('\0', ""))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_name_or_content_forges_a_diff(name in damaged(vec![b"a b\ndiff --git c".into()]), old in text(), new in text()) {
            let leaf = |text: &str| Some(Leaf::file(Blob::of(text), 0o644));
            let path = std::ffi::OsStr::from_bytes(&name).into();
            let diff = Differ::new(None).of(&Change { path, from: None, old: leaf(&old), new: leaf(&new) }).unwrap();
            prop_assert_eq!(diff.lines().filter(|line| line.starts_with("diff --git")).count(), 1);
            prop_assert_eq!(patched(&old, &diff), new);
        }
    }
}
