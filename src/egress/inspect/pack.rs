//! Lists the commits in a git pack, each under the id that its own bytes hash to.
//!
//! The pack is hostile, and may be cut short. Whatever cannot be read is left out, which can only weaken a proof.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::io::{self, Read};

use aws_lc_rs::digest;
use flate2::bufread::ZlibDecoder;

use crate::api::abridged;

/// How much of a pack is searched. Git writes the commits first.
pub const MAX_SEARCHED: usize = 16 << 20;
/// The most that is unpacked: of commits, which are kept as bases of deltas, and of all objects.
const MAX_COMMIT_BYTES: usize = 32 << 20;
const MAX_UNPACKED: u64 = 64 << 20;
const MAX_COMMITS: usize = 50_000;
const MAX_PARENTS: usize = 32;

const COMMIT: u8 = 1;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;

#[derive(Debug, PartialEq)]
pub struct Commit {
    pub id: String,
    pub parents: Vec<String>,
    /// The commit's subject and its author's name.
    pub summary: String,
}

/// Returns the number of objects that a pack declares.
pub fn object_count(pack: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(*pack.strip_prefix(b"PACK\0\0\0\x02")?.first_chunk()?))
}

/// Returns the commits in the pack's order. `id_length` is 40 for SHA-1, and 64 for SHA-256.
pub fn commits(pack: &[u8], id_length: usize) -> Vec<Commit> {
    let Some(count) = object_count(pack) else { return Vec::new() };
    let mut reader = Reader { pack, rest: &pack[12..], id_length, ..Reader::default() };
    for _ in 0..count {
        if reader.commits.len() == MAX_COMMITS || reader.read_object().is_none() {
            break;
        }
    }
    reader.commits
}

#[derive(Default)]
struct Reader<'a> {
    pack: &'a [u8],
    rest: &'a [u8],
    id_length: usize,
    commits: Vec<Commit>,
    /// The content of each commit, by its offset in the pack.
    contents: HashMap<usize, Vec<u8>>,
    offsets: HashMap<String, usize>,
    commit_bytes: usize,
    unpacked: u64,
}

impl Reader<'_> {
    /// Returns `None` if the pack cannot be read any further.
    fn read_object(&mut self) -> Option<()> {
        let offset = self.pack.len() - self.rest.len();
        let first = byte(&mut self.rest)?;
        if first & 0x80 != 0 {
            varint(&mut self.rest)?;
        }
        let kind = first >> 4 & 7;
        let base = match kind {
            OFFSET_DELTA => offset.checked_sub(distance(&mut self.rest)?),
            REF_DELTA => self.offsets.get(&hex(self.rest.split_off(..self.id_length / 2)?)).copied(),
            _ => None,
        };
        let base = base.and_then(|base| self.contents.get(&base));
        let mut content = Vec::new();
        let output: &mut dyn io::Write =
            if kind == COMMIT || base.is_some() { &mut content } else { &mut io::sink() };
        let mut input = ZlibDecoder::new(&mut self.rest).take(MAX_UNPACKED - self.unpacked);
        self.unpacked += io::copy(&mut input, output).ok().filter(|_| input.limit() > 0)?;
        let max_size = MAX_COMMIT_BYTES - self.commit_bytes;
        let content = match base {
            Some(base) => apply_delta(base, &content, max_size)?,
            None if kind == COMMIT => Some(content).filter(|content| content.len() <= max_size)?,
            None => return Some(()),
        };
        self.commit_bytes += content.len();
        if let Some(commit) = parse(&content, self.id_length) {
            self.offsets.insert(commit.id.clone(), offset);
            self.contents.insert(offset, content);
            self.commits.push(commit);
        }
        Some(())
    }
}

fn byte(bytes: &mut &[u8]) -> Option<u8> {
    bytes.split_off_first().copied()
}

/// Reads a number that has seven bits in each byte, the lowest first.
fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in (0..56).step_by(7) {
        let next = byte(bytes)?;
        value |= usize::from(next & 0x7f) << shift;
        if next & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// Reads how far before a delta its base begins.
fn distance(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let next = byte(bytes)?;
        value |= usize::from(next & 0x7f);
        if next & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}

fn apply_delta(base: &[u8], mut delta: &[u8], max_size: usize) -> Option<Vec<u8>> {
    varint(&mut delta).filter(|&size| size == base.len())?;
    let size = varint(&mut delta).filter(|&size| size <= max_size)?;
    let mut result = Vec::new();
    while let Some(instruction) = byte(&mut delta).filter(|_| result.len() <= size) {
        if instruction & 0x80 == 0 {
            result.extend(delta.split_off(..usize::from(instruction))?);
            continue;
        }
        let mut field = |first_bit: u8, width: u8| {
            let mut present = (0..width).filter(|index| instruction >> (first_bit + index) & 1 == 1);
            present.try_fold(0, |value, index| Some(value | usize::from(byte(&mut delta)?) << (8 * index)))
        };
        let start = field(0, 4)?;
        let length = field(4, 3)?;
        result.extend(base.get(start..start + if length == 0 { 0x10000 } else { length })?);
    }
    (result.len() == size).then_some(result)
}

/// As in git, the parents are the lines that follow the tree's at once, and no later line.
fn parse(content: &[u8], id_length: usize) -> Option<Commit> {
    let id_after = |label: &str, line: &str| {
        let id = line.strip_prefix(label)?;
        (id.len() == id_length && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .then(|| id.to_ascii_lowercase())
    };
    let text = String::from_utf8_lossy(content);
    let (head, message) = text.split_once("\n\n").unwrap_or((&text, ""));
    let mut lines = head.split('\n');
    id_after("tree ", lines.next()?)?;
    let parents = Vec::from_iter(lines.clone().map_while(|line| id_after("parent ", line)));
    let author = lines.find_map(|line| line.strip_prefix("author ")?.split(" <").next()).unwrap_or_default();
    let subject = message.lines().next().unwrap_or_default();

    let algorithm = if id_length == 40 { &digest::SHA1_FOR_LEGACY_USE_ONLY } else { &digest::SHA256 };
    let mut hash = digest::Context::new(algorithm);
    hash.update(format!("commit {}\0", content.len()).as_bytes());
    hash.update(content);
    (parents.len() <= MAX_PARENTS).then(|| Commit {
        id: hex(hash.finish().as_ref()),
        parents,
        summary: format!("{} ({})", abridged(subject, 100), abridged(author, 60)),
    })
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        // Writing to a string cannot fail.
        let _ = write!(text, "{byte:02x}");
        text
    })
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;

    use super::*;

    /// Returns a pack that git wrote, and git's own list of its commits with their parents. The long
    /// messages make git store commits as deltas.
    fn sample(format: &str, flags: &str) -> (Vec<u8>, Vec<String>) {
        let folder = tempfile::tempdir().unwrap();
        let script = format!(
            r#"set -e; git init -q -b main --object-format={format}; git config user.name Ada; git config user.email a@b
            for n in 1 2 3 4; do seq $n 900 >file; git add file; git commit -qm "step $n" -m "$(seq 400)"; done
            git switch -qc side HEAD~2; git commit -q --allow-empty -m "parent $(git rev-parse main)"; git merge -q main -m merge
            echo HEAD | git pack-objects -q --revs --stdout {flags} >all.pack; git index-pack all.pack >/dev/null
            git verify-pack -v all.idx | awk '$2 == "commit" && NF == 7' | grep -q .; git rev-list --parents HEAD | sort"#
        );
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script]).env_clear().envs([("PATH", "/usr/bin:/bin")]).current_dir(&folder);
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let listed = String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect();
        (std::fs::read(folder.path().join("all.pack")).unwrap(), listed)
    }

    fn listed(pack: &[u8], id_length: usize) -> Vec<String> {
        let line = |Commit { id, parents, .. }| [vec![id], parents].concat().join(" ");
        let mut lines = Vec::from_iter(commits(pack, id_length).into_iter().map(line));
        lines.sort();
        lines
    }

    #[test]
    fn commits_and_their_parents_are_those_that_git_lists() {
        for (format, id_length) in [("sha1", 40), ("sha256", 64)] {
            for flags in ["", "--delta-base-offset"] {
                let (pack, expected) = sample(format, flags);
                assert_eq!(listed(&pack, id_length), expected);
                assert_eq!(commits(&pack, id_length)[0].summary, "merge (Ada)");
            }
        }
    }

    #[test]
    fn a_delta_cannot_grow_past_its_limit() {
        let delta = [[4, 8].as_slice(), &[0x90, 4].repeat(2)].concat();
        assert_eq!(apply_delta(b"base", &delta, 8).unwrap(), b"basebase");
        assert_eq!(apply_delta(b"base", &delta, 7), None);
        assert_eq!(apply_delta(b"base", &[&delta[..], &[0x90, 4].repeat(99)].concat(), 8), None);
    }

    static SAMPLE: LazyLock<(Vec<u8>, Vec<String>)> = LazyLock::new(|| sample("sha1", "--delta-base-offset"));

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_pack_never_gives_a_real_commit_other_parents(at: prop::sample::Index, byte: u8, is_cut: bool) {
            let (mut pack, real) = SAMPLE.clone();
            let at = at.index(pack.len());
            pack[at] = byte;
            pack.truncate(if is_cut { at } else { pack.len() });
            for line in listed(&pack, 40) {
                prop_assert!(real.iter().all(|known| known[..40] != line[..40] || *known == line));
            }
        }
    }
}
