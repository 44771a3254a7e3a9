//! Replaces text in a sandbox's file: `edit_file`.

use std::sync::Arc;

use memchr::memmem;
use regex::Regex;

use super::live::Sandbox;
use super::recording::Step;
use super::text_file::TextFile;
use super::{files, write};
use crate::api::{self, EditFile, Encoding, Error, FileEdited, Result};
use crate::gate::Permit;
use crate::workspace::text::{only_ending, with_ending};

/// Of several matches, this many have their lines named.
const NAMED: usize = 10;

pub async fn edit(sandbox: &Arc<Sandbox>, permit: Permit<EditFile>) -> Result<FileEdited> {
    let request = permit.into_inner();
    if request.encoding == Some(Encoding::Base64) {
        return Err(Error::invalid("`encoding`: edit_file takes text. To write bytes, use write_file"));
    }
    let path = &request.path;
    let mut tool_use = sandbox.use_tool_on(path).await;
    let _writing = sandbox.files.write_lock.lock().await;
    let before = files::fetch_whole(sandbox, request.user.as_deref(), path).await?;
    let file = TextFile::open(path, &before, request.encoding)?;
    let (old, new) =
        with_its_endings(&file.text, file.accept(&request.old_text)?, file.accept(&request.new_text)?);
    let content = file.text.as_bytes();
    let places = places(content, &old, request.replace_all == Some(true))
        .map_err(|cause| Error::invalid(format!("{path}: {cause}")))?;
    places.iter().try_for_each(|&place| file.check_match_at(place))?;
    if places.len() * new.len().saturating_sub(old.len()) > api::MAX_CONTENT {
        return Err(files::too_large(path));
    }
    let after = file.encode(&replace(&file.text, &places, old.len(), &new))?;
    write::replace(sandbox, request.user.as_deref(), path, after.clone()).await?;
    if let Some(tool_use) = &mut tool_use {
        tool_use.edited(&before, &after);
    }
    sandbox.journal.record(|| Step::Edit { request });
    Ok(FileEdited { replacements: places.len(), notes: Vec::new() })
}

/// Models write LF, and mean the file's own line ending. In a file with several kinds, that is the ending of the
/// line on which the match begins. An edit of nothing but endings is taken as it is.
fn with_its_endings(content: &str, old: &str, new: &str) -> (String, String) {
    if old != new
        && with_ending(old, "\n").trim_end_matches('\r') == with_ending(new, "\n").trim_end_matches('\r')
    {
        return (old.into(), new.into());
    } else if let Some(ending) = only_ending(content) {
        return (with_ending(old, ending), with_ending(new, ending));
    }
    let loose =
        || Regex::new(&regex::escape(&with_ending(old, "\n")).replace('\n', "\r?\n")).ok()?.find(content);
    let old =
        if content.contains(old) { old } else { loose().map_or(old, |found| found.as_str()) }.to_owned();
    let line = content.find(&old).and_then(|place| content[place..].split_inclusive('\n').next());
    let ending = line.and_then(only_ending).filter(|_| !new.contains('\r'));
    (old, ending.map_or(new.into(), |ending| with_ending(new, ending)))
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
    let times = places.len().max(2);
    let noun = if lines.len() == 1 { "line" } else { "lines" };
    Err(format!(
        "`old_text` occurs {times} times, at {noun} {}. Give more of the text around it, or set replace_all",
        lines.join(", ")
    ))
}

/// Says where the file comes closest to `old`.
fn hint(content: &[u8], old: &str) -> String {
    let text = String::from_utf8_lossy(content);
    let squeezed = |line: &str| line.split_whitespace().collect::<String>();
    let lines = Vec::from_iter(text.lines());
    let have = Vec::from_iter(text.lines().map(squeezed));
    let want = Vec::from_iter(old.trim().lines().take(200).map(squeezed));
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

fn replace(content: &str, places: &[usize], length: usize, new: &str) -> String {
    let mut edited = String::new();
    let mut done = 0;
    for &place in places {
        edited.extend([&content[done..place], new]);
        done = place + length;
    }
    edited + &content[done..]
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
            prop_assert_eq!(replace(&content, &places, old.len(), &new), content.replace(&old, &new));
        }
    }
}
