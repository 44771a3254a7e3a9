//! `edit_file`.

use memchr::memmem;

use super::files;
use super::recording::Step;
use super::sandbox::Lease;
use crate::api::{self, EditFile, Error, FileEdited, Result};
use crate::gate::Permit;
use crate::wire::{Range, Request};

/// Of several matches, this many have their lines named.
const NAMED: usize = 10;

pub async fn edit((sandbox, permit): (Lease, Permit<EditFile>)) -> Result<FileEdited> {
    let (request, _writing) = (permit.into_inner(), sandbox.writing.lock().await);
    let too_large = || {
        Error::limit(format!(
            "{} is, or would be, over {} MiB. Edit it with exec",
            request.path,
            api::MAX_CONTENT >> 20
        ))
    };
    let content =
        match files::fetch(&sandbox, &request.path, Range::Bytes { skip: 0 }, api::MAX_CONTENT as u64).await?
        {
            files::Read::Folder { .. } => {
                return Err(Error::invalid(format!("{} is a folder. Name a file", request.path)));
            }
            files::Read::File { more: true, .. } => return Err(too_large()),
            files::Read::File { bytes, .. } => bytes,
        };
    let (old, new) = with_its_endings(&content, &request.old_text, &request.new_text);
    let places = places(&content, &old, request.replace_all == Some(true))
        .map_err(|cause| Error::invalid(format!("{}: {cause}", request.path)))?;
    if content.len() - places.len() * old.len() + places.len() * new.len() > api::MAX_CONTENT {
        return Err(too_large());
    }
    let content = replace(&content, &places, old.len(), new.as_bytes()).into();
    sandbox.guest.ask(&Request::Write { path: request.path.to_string(), content, append: false }).await?;
    sandbox.journal.record(|| Step::Edit { request });
    Ok(FileEdited { replacements: places.len(), notes: Vec::new() })
}

/// Models write LF. Where the file has CRLF, that is what they mean.
fn with_its_endings(content: &[u8], old: &str, new: &str) -> (String, String) {
    let crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let (lines, crlf_lines) =
        (memchr::memchr_iter(b'\n', content).count(), memmem::find_iter(content, "\r\n").count());
    let is_meant = crlf_lines == lines || memmem::find(content, old.as_bytes()).is_none();
    if crlf_lines > 0 && is_meant && !old.contains('\r') {
        (crlf(old), crlf(new))
    } else {
        (old.into(), new.into())
    }
}

fn places(content: &[u8], old: &str, is_all: bool) -> std::result::Result<Vec<usize>, String> {
    if old.is_empty() {
        return Err("`old_text` is empty. To make a file or add to its end, use write_file".into());
    }
    let places = Vec::from_iter(memmem::find_iter(content, old));
    let Some(&first) = places.first() else {
        return Err(format!("`old_text` is not in the file. {}", hint(content, old)));
    };
    // A second match may overlap the first.
    if is_all || memmem::find(&content[first + 1..], old.as_bytes()).is_none() {
        return Ok(places);
    }
    let line = |&place: &usize| (memchr::memchr_iter(b'\n', &content[..place]).count() + 1).to_string();
    let mut lines = Vec::from_iter(places.iter().take(NAMED).map(line));
    lines.dedup();
    let (times, noun) = (places.len().max(2), if lines.len() == 1 { "line" } else { "lines" });
    Err(format!(
        "`old_text` occurs {times} times, at {noun} {}. Give more of the text around it, or set replace_all",
        lines.join(", ")
    ))
}

/// Where it comes closest.
fn hint(content: &[u8], old: &str) -> String {
    let (text, squeezed) =
        (String::from_utf8_lossy(content), |line: &str| line.split_whitespace().collect::<String>());
    let (lines, wanted) = (Vec::from_iter(text.lines()), Vec::from_iter(old.trim().lines().take(200)));
    let (have, want) = (
        Vec::from_iter(lines.iter().map(|line| squeezed(line))),
        Vec::from_iter(wanted.iter().map(|line| squeezed(line))),
    );
    let run = |start: usize| {
        have[start..]
            .iter()
            .zip(&want)
            .take_while(|(have, want)| have.contains(*want) && have.is_empty() == want.is_empty())
            .count()
    };
    let shown = |number: usize| api::quoted(&api::abridged(lines.get(number).unwrap_or(&""), 300));
    match (0..lines.len()).rev().map(|start| (start, run(start))).max_by_key(|(_, run)| *run) {
        Some((start, run)) if run > 0 && run == want.len() => {
            format!("It is at line {} with other whitespace: {}. Copy it exactly", start + 1, shown(start))
        }
        Some((start, run)) if run > 0 => format!(
            "It begins at line {}, but line {} is {}. Read the file again",
            start + 1,
            start + run + 1,
            shown(start + run)
        ),
        _ => "Read the file again, and copy the text exactly".into(),
    }
}

fn replace(content: &[u8], places: &[usize], length: usize, new: &[u8]) -> Vec<u8> {
    let (mut edited, mut done) = (Vec::new(), 0);
    for &place in places {
        edited.extend([&content[done..place], new].concat());
        done = place + length;
    }
    edited.extend(&content[done..]);
    edited
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_miss_says_where_it_came_close() {
        let miss = |old| places(b"fn a() {\n\tone();\n\ttwo();\n}\naaa", old, false).unwrap_err();
        assert!(miss("    one();\n    two();").contains(r"at line 2 with other whitespace: `\tone();`"));
        assert!(miss("one();\n\tthree();").contains(r"line 3 is `\ttwo();`"));
        assert!(miss("();").contains("2 times, at lines 2, 3"));
        assert!(miss("aa").contains("2 times"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_replaces_as_the_standard_library_does(content in "[ab$\n]{0,30}", old in "[ab\n]{1,3}", new in "[a$&1]{0,4}") {
            let places = places(content.as_bytes(), &old, true).unwrap_or_default();
            prop_assert_eq!(replace(content.as_bytes(), &places, old.len(), new.as_bytes()), content.replace(&old, &new).into_bytes());
        }
    }
}
