//! Reads git's protocol over HTTP: which refs a push would change and which it did, or that a request only fetches.

use crate::api::RefUpdate;

/// The most that a push may say before its pack.
pub const MAX_COMMANDS: usize = 512 << 10;
/// Git sends this before a large push, to learn whether the server wants a login.
pub const PROBE: &[u8] = b"0000";

#[derive(Debug, Default, PartialEq)]
pub struct Push {
    pub refs: Vec<RefUpdate>,
    pub options: Vec<String>,
    /// The commits whose parents the client says that it lacks.
    pub shallow: Vec<String>,
    pub pack_offset: usize,
}

/// Parses a push's commands. Returns `None` unless every line is understood, because the user must be shown all
/// that the server will do.
pub fn push(mut bytes: &[u8]) -> Option<Push> {
    let mut push = Push::default();
    let mut has_options = false;
    let length = bytes.len();
    let mut lines = section(&mut bytes)?.into_iter();
    while let Some(line) = lines.next() {
        let (line, features) = line.split_once('\0').unwrap_or((line, ""));
        has_options |= features.split_whitespace().any(|feature| feature == "push-options");
        if line == "push-cert" {
            let certificate: Vec<_> = lines.by_ref().collect();
            push.refs.extend(certified(&certificate)?);
        } else if let Some(id) = line.strip_prefix("shallow ") {
            push.shallow.push(id.to_ascii_lowercase());
        } else {
            push.refs.push(update(line)?);
        }
    }
    if has_options {
        push.options = section(&mut bytes)?.into_iter().map(Into::into).collect();
    }
    push.pack_offset = length - bytes.len();
    let is_plain = !push.options.iter().any(|option| option.contains(char::is_control));
    (is_plain && !push.refs.is_empty()).then_some(push)
}

/// Parses a push certificate, whose commands stand between its header and its signature. Git takes the last
/// signature for the real one.
fn certified(lines: &[&str]) -> Option<Vec<RefUpdate>> {
    let (&"push-cert-end", lines) = lines.split_last()? else { return None };
    let start = lines.iter().position(|line| line.is_empty())?;
    let end = lines.iter().rposition(|line| line.starts_with("-----BEGIN "))?;
    let is_plain = !lines.iter().any(|line| line.contains(char::is_control) || *line == "push-cert-end");
    lines.get(start + 1..end).filter(|_| is_plain)?.iter().map(|line| update(line)).collect()
}

fn update(line: &str) -> Option<RefUpdate> {
    let id = |text: &str| {
        let is_id = [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        is_id.then(|| text.bytes().any(|digit| digit != b'0').then(|| text.to_ascii_lowercase()))
    };
    let [old, new, name] = Vec::from_iter(line.split(' ')).try_into().ok()?;
    let name = Some(name).filter(|name| !name.is_empty() && !name.contains(char::is_control))?;
    Some(RefUpdate { name: name.into(), old: id(old)?, new: id(new)?, loss: None })
}

/// Takes the lines up to a flush, and returns them without their newlines.
fn section<'a>(bytes: &mut &'a [u8]) -> Option<Vec<&'a str>> {
    let mut lines = Vec::new();
    loop {
        let Packet::Line(line) = packet(bytes)? else { return Some(lines) };
        let line = str::from_utf8(line).ok()?;
        lines.push(line.strip_suffix('\n').unwrap_or(line));
    }
}

enum Packet<'a> {
    Flush,
    Line(&'a [u8]),
}

/// Takes one pkt-line. Takes nothing if the bytes do not begin with a whole one.
fn packet<'a>(bytes: &mut &'a [u8]) -> Option<Packet<'a>> {
    let digits = bytes.get(..4).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
    let length = usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
    let packet = if length == 0 { Packet::Flush } else { Packet::Line(bytes.get(4..length)?) };
    *bytes = &bytes[length.max(4)..];
    Some(packet)
}

/// Asks for what `wants` lead to and `haves` do not, in the first protocol, which every server speaks.
pub fn fetch_request(wants: &[String], haves: &[String]) -> String {
    let framed = |line: String| format!("{:04x}{line}\n", line.len() + 5);
    let features = [" multi_ack_detailed ofs-delta no-progress"].into_iter().chain(std::iter::repeat(""));
    let wants = wants.iter().zip(features).map(|(id, features)| framed(format!("want {id}{features}")));
    let haves = haves.iter().map(|id| framed(format!("have {id}")));
    wants.chain(["0000".into()]).chain(haves).chain([framed("done".into())]).collect()
}

/// Returns the commits that the server says it has too, and its pack.
pub fn fetch_answer(mut bytes: &[u8]) -> Option<(Vec<String>, &[u8])> {
    let mut common = Vec::new();
    while !bytes.starts_with(b"PACK") {
        let Packet::Line(line) = packet(&mut bytes)? else { continue };
        match Vec::from_iter(str::from_utf8(line).ok()?.split_whitespace())[..] {
            ["ACK", id, "common"] | ["ACK", id] => common.push(id.into()),
            ["ACK", _, _] | ["NAK"] => {}
            _ => return None,
        }
    }
    Some((common, bytes))
}

/// The server's answer to a push, read as it arrives.
#[derive(Default)]
pub struct Report {
    unread: Vec<u8>,
    /// What has come on the first side band. The other bands carry messages, which may quote the sandbox.
    unread_in_band: Vec<u8>,
}

impl Report {
    /// Returns the refs whose success these further bytes report.
    pub fn updated_refs(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for line in take_lines(&mut self.unread, bytes) {
            match line.split_first() {
                Some((1, band)) => lines.extend(take_lines(&mut self.unread_in_band, band)),
                _ => lines.push(line),
            }
        }
        let name =
            |line: &Vec<u8>| Some(str::from_utf8(line.strip_prefix(b"ok ")?).ok()?.trim_ascii_end().into());
        lines.iter().filter_map(name).collect()
    }
}

/// Adds to a buffer, and takes the whole pkt-lines out of it. A buffer that holds something else stops growing.
fn take_lines(buffer: &mut Vec<u8>, more: &[u8]) -> Vec<Vec<u8>> {
    if buffer.len() <= usize::from(u16::MAX) {
        buffer.extend(more);
    }
    let mut rest = &buffer[..];
    let mut lines = Vec::new();
    while let Some(packet) = packet(&mut rest) {
        if let Packet::Line(line) = packet {
            lines.push(line.to_vec());
        }
    }
    *buffer = rest.to_vec();
    lines
}

pub fn is_fetch(bytes: &[u8]) -> bool {
    let Some((length, line)) = bytes.split_at_checked(4) else { return false };
    bytes == PROBE
        || length.iter().all(u8::is_ascii_hexdigit)
            && ["want ", "command=fetch", "command=ls-refs"]
                .iter()
                .any(|start| line.starts_with(start.as_bytes()))
}

/// Returns whether a batch request to Git LFS only downloads.
pub fn is_lfs_download(bytes: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Batch {
        operation: String,
    }
    serde_json::from_slice(bytes).is_ok_and(|Batch { operation }| operation == "download")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn framed(lines: &[&str]) -> Vec<u8> {
        let frame = |line: &&str| match line.replace('Z', &"0".repeat(40)).replace('A', &"a".repeat(40)) {
            line if line.is_empty() => "0000".into(),
            line => format!("{:04x}{line}", line.len() + 4),
        };
        lines.iter().map(frame).collect::<String>().into()
    }

    fn shown(lines: &[&str]) -> Option<String> {
        let Push { refs, options, .. } = push(&[framed(lines), b"PACK\xff".into()].concat())?;
        Some(refs.iter().map(ToString::to_string).chain(options).collect::<Vec<_>>().join("; "))
    }

    #[test]
    fn each_form_of_a_push_shows_all_its_refs() {
        let both = Some("creates `a` at aaaaaaaaaaaa; deletes `b`, which is at aaaaaaaaaaaa".into());
        assert_eq!(shown(&["shallow A", "Z A a\0 report-status", "A Z b\n", ""]), both);
        let signed = [
            "push-cert\0 atomic",
            "nonce 1\n",
            "\n",
            "Z A a\n",
            "A Z b\n",
            "-----BEGIN PGP\n",
            "\n",
            "push-cert-end\n",
            "",
        ];
        assert_eq!(shown(&signed), both);
        assert_eq!(
            shown(&["A Z b\0 push-options", "", "ci.skip", ""]).unwrap(),
            "deletes `b`, which is at aaaaaaaaaaaa; ci.skip"
        );
    }

    #[test]
    fn what_follows_the_flush_is_the_pack_however_it_looks() {
        let mut bytes = framed(&["Z A a", "Z A b", ""]);
        bytes[..4].copy_from_slice(b"005b");
        assert_eq!(Vec::from_iter(push(&bytes).unwrap().refs.into_iter().map(|one| one.name)), ["a0057"]);
    }

    #[test]
    fn what_could_hide_a_ref_is_not_understood() {
        let cases: [&[&str]; 7] = [
            &["Z A a"],
            &["Z A a\nA Z b", ""],
            &["Z A a", "other", ""],
            &["Z 1 a", ""],
            &["Z A a\0push-options", ""],
            &["push-cert\0", "x\n\nA Z b\n", "\n", "Z A a\n", "-----BEGIN PGP\n", "push-cert-end\n", ""],
            &[
                "push-cert\0",
                "\n",
                "Z A a\n",
                "-----BEGIN PGP\n",
                "push-cert-end\n",
                "A Z b",
                "push-cert-end\n",
                "",
            ],
        ];
        for lines in cases {
            assert_eq!(shown(lines), None, "{lines:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_servers_own_report_names_an_updated_ref(size in 1..40_usize, has_bands: bool) {
            let status = String::from_utf8(framed(&["unpack ok\n", "ok a\n", "ng b no\n", "ok c\n", ""])).unwrap();
            let first = format!("\x01{}", &status[..20]);
            let second = format!("\x01{}", &status[20..]);
            let answer = if has_bands { framed(&[&first, "\x020009ok b\n", &second, ""]) } else { status.into() };
            let mut report = Report::default();
            prop_assert_eq!(Vec::from_iter(answer.chunks(size).flat_map(|bytes| report.updated_refs(bytes))), ["a", "c"]);
        }

        #[test]
        fn a_push_that_is_cut_or_damaged_never_shows_fewer_refs(names in prop::collection::vec("[a-z/]{1,9}", 1..4), at: prop::sample::Index, byte in 0x3au8..) {
            let lines = Vec::from_iter(names.iter().map(|name| format!("Z A {name}")).chain([String::new()]));
            let mut bytes = framed(&Vec::from_iter(lines.iter().map(String::as_str)));
            let at = at.index(bytes.len());
            prop_assert_eq!(push(&bytes[..at]), None);
            // Another length makes another push, which the server reads as this does.
            bytes[at] = if byte.is_ascii_hexdigit() { b'g' } else { byte };
            prop_assert!(push(&bytes).is_none_or(|push| push.refs.len() == names.len()));
        }
    }
}
