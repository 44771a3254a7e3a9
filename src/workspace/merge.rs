//! Merges two edits of one file. Where they touch the same lines, or neighbouring ones, nothing is guessed.

use super::line_diff::{hunks, lines};
use super::text::Lines;
use super::{Blob, Leaf, is_same};
use crate::api::Result;

/// Returns what is to be at a path, where `None` is no file. The outer `None` is a conflict.
///
/// If `ours` has the mode that `base` had, that of `theirs` is taken whole.
pub fn merge(
    base: Option<&Leaf>,
    ours: Option<&Leaf>,
    theirs: Option<&Leaf>,
) -> Result<Option<Option<Leaf>>> {
    let files = base
        .zip(ours)
        .zip(theirs)
        .filter(|((base, ours), theirs)| !(base.is_link || ours.is_link || theirs.is_link));
    let Some(((base, ours), theirs)) = files else {
        let taken = [(ours, theirs, ours), (base, theirs, ours), (base, ours, theirs)]
            .into_iter()
            .find(|(one, other, _)| is_same(*one, *other));
        return Ok(taken.map(|(.., taken)| taken.cloned()));
    };
    let mode = match theirs.is_executable() {
        _ if ours.mode == base.mode => theirs.mode,
        wanted if wanted != base.is_executable() => with_executable(ours.mode, wanted),
        _ => ours.mode,
    };
    let content = if ours.content.equals(&base.content) {
        Some(theirs.content.clone())
    } else if theirs.content.equals(&base.content) || theirs.content.equals(&ours.content) {
        Some(ours.content.clone())
    } else if let (Some(base), Some(ours), Some(theirs)) =
        (base.content.lines()?, ours.content.lines()?, theirs.content.lines()?)
        && [&ours, &theirs].iter().all(|side| side.converted_from == base.converted_from)
    {
        let merged = merge_text(&base.bytes, &ours.bytes, &theirs.bytes);
        merged.and_then(|bytes| Lines { bytes, ..base }.into_stored()).map(Blob::of)
    } else {
        None
    };
    Ok(content.map(|content| Some(Leaf::file(content, mode))))
}

/// Sets or clears a mode's executable bits. Whoever may read an executable file may run it.
pub fn with_executable(mode: u32, is_executable: bool) -> u32 {
    match (mode & 0o100 != 0, is_executable) {
        (false, true) => mode | 0o100 | (mode & 0o444) >> 2,
        (true, false) => mode & !0o111,
        _ => mode,
    }
}

pub fn merge_text(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let base = lines(base);
    let mut all = [hunks(&base, &lines(ours)), hunks(&base, &lines(theirs))].concat();
    all.sort_by_key(|(range, _)| (range.start, range.end));
    all.dedup();
    if all.windows(2).any(|pair| pair[0].0.end >= pair[1].0.start) {
        return None;
    }
    let mut merged = Vec::new();
    let mut done = 0;
    for (range, replacement) in all {
        merged.extend([&base[done..range.start], &replacement].concat());
        done = range.end;
    }
    Some([&merged, &base[done..]].concat().concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn edits_that_meet_are_a_conflict() {
        let merged = |ours: &str, theirs: &str| {
            merge_text(b"a\nb\nc\nd", ours.as_bytes(), theirs.as_bytes())
                .map(|text| String::from_utf8(text).unwrap())
        };
        assert_eq!(merged("A\nb\nc\nd", "a\nb\nc\nD\r\n").unwrap(), "A\nb\nc\nD\r\n");
        assert_eq!(merged("A\nb\nc\nd", "A\nb\nc\nD").unwrap(), "A\nb\nc\nD");
        for (ours, theirs) in [
            ("1\nb\nc\nd", "2\nb\nc\nd"),
            ("A\nb\nc\nd", "a\nB\nc\nd"),
            ("a\n1\nb\nc\nd", "a\n2\nb\nc\nd"),
            ("a\nd", "a\nB\nc\nd"),
        ] {
            assert_eq!(merged(ours, theirs), None, "{ours:?} {theirs:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn edits_of_two_halves_are_both_kept(top in ["([ab]\n){0,6}", "([abc]\n){0,6}"], bottom in ["([xy]\n){0,6}", "([xyz]\n){0,6}z?"]) {
            let text = |upper: usize, lower: usize| format!("{}1\n2\n3\n4\n5\n6\n7\n{}", top[upper], bottom[lower]).into_bytes();
            prop_assert_eq!(merge_text(&text(0, 0), &text(1, 0), &text(0, 1)), Some(text(1, 1)));
        }

        #[test]
        fn an_edit_against_none_is_itself(base in "[ab\n]{0,24}", ours in "[ab\n]{0,24}") {
            prop_assert_eq!(merge_text(base.as_bytes(), ours.as_bytes(), base.as_bytes()), Some(ours.into_bytes()));
        }
    }
}
