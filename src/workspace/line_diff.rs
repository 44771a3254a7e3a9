//! Splits text into lines, and finds the lines that differ between two texts.

use std::ops::Range;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffOp, DiffTag};

/// After this time, a difference is still right, but coarse.
const COMPARE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

pub fn compare(old: &[&[u8]], new: &[&[u8]], deadline: Instant) -> Vec<DiffOp> {
    similar::capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(deadline))
}

/// Returns the ranges of `base` that change, each with what takes its place.
pub fn hunks<'a>(base: &[&[u8]], new: &[&'a [u8]]) -> Vec<(Range<usize>, Vec<&'a [u8]>)> {
    let mut hunks = Vec::new();
    let mut old_end = 0;
    let mut new_end = 0;
    let kept = compare(base, new, Instant::now() + COMPARE_TIMEOUT)
        .into_iter()
        .filter(|op| op.tag() == DiffTag::Equal);
    let kept = kept
        .map(|op| (op.old_range(), op.new_range()))
        .chain([(base.len()..base.len(), new.len()..new.len())]);
    for (old, same) in kept {
        if (old_end, new_end) != (old.start, same.start) {
            hunks.push((old_end..old.start, new[new_end..same.start].to_vec()));
        }
        (old_end, new_end) = (old.end, same.end);
    }
    hunks
}
