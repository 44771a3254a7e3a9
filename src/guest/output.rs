//! One output of one process, in bounded storage: its start in a file, its latest bytes in memory.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::{Rc, Weak};

use crate::wire::{EXCERPT_HEAD, EXCERPT_TAIL, Excerpt, SPOOL_LIMIT};

/// Output up to this size is never cut, so it needs no file.
const RECENT_BYTES: usize = EXCERPT_HEAD + EXCERPT_TAIL;
/// The most that stays in memory for a follower who has yet to read it.
const MAX_HELD_BYTES: usize = 2 << 20;

/// The room that all of a sandbox's spool files share. They count against its disk limit, and must never
/// be what fills it.
pub struct Budget {
    limit: u64,
    used: Cell<u64>,
}

impl Budget {
    pub fn new(disk_bytes: u64) -> Rc<Self> {
        Rc::new(Self { limit: (disk_bytes / 4).min(4 * SPOOL_LIMIT), used: Cell::new(0) })
    }

    /// Returns whether old files should make way for the next command's.
    pub fn is_tight(&self) -> bool {
        self.used.get() > self.limit / 2
    }
}

pub struct Output {
    budget: Rc<Budget>,
    path: PathBuf,
    spool: Option<File>,
    spooled: u64,
    recent: VecDeque<u8>,
    total: u64,
    /// How far each follower has read, oldest first.
    followers: Vec<Weak<Cell<u64>>>,
}

impl Output {
    pub fn new(path: PathBuf, budget: Rc<Budget>) -> Self {
        Self {
            budget,
            path,
            spool: None,
            spooled: 0,
            recent: VecDeque::new(),
            total: 0,
            followers: Vec::new(),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        // A full disk ends the spool where it stands, and excerpts say how far it got.
        let _ = self.spool(bytes);
        self.total += bytes.len() as u64;
        let room = self.lag().clamp(RECENT_BYTES, MAX_HELD_BYTES);
        let kept = &bytes[bytes.len().saturating_sub(room)..];
        self.recent.drain(..(self.recent.len() + kept.len()).saturating_sub(room));
        self.recent.extend(kept);
    }

    /// Adds a follower at an offset. Returns its position, which the follower advances as it reads.
    pub fn follow(&mut self, from: u64) -> Rc<Cell<u64>> {
        let position = Rc::new(Cell::new(from));
        self.followers.push(Rc::downgrade(&position));
        position
    }

    /// Removes a follower, and frees what was held for it.
    pub fn unfollow(&mut self, position: &Rc<Cell<u64>>) {
        self.followers.retain(|other| other.as_ptr() != Rc::as_ptr(position));
        self.push(&[]);
        self.recent.shrink_to(RECENT_BYTES);
    }

    /// Returns how many bytes the latest follower has yet to read.
    pub fn lag(&self) -> usize {
        self.followers
            .last()
            .and_then(Weak::upgrade)
            .map_or(0, |position| to_usize(self.total.saturating_sub(position.get())))
    }

    /// Returns the first bytes that are still kept at or after an offset, and their own offset.
    pub fn read(&self, from: u64, most: usize) -> (u64, Vec<u8>) {
        let in_memory = self.total - self.recent.len() as u64;
        if let Some(file) = self.spool.as_ref().filter(|_| from < in_memory.min(self.spooled)) {
            let mut bytes = vec![0; most.min(to_usize(self.spooled - from))];
            if file.read_exact_at(&mut bytes, from).is_ok() {
                return (from, bytes);
            }
        }
        let from = from.clamp(in_memory, self.total);
        let start = to_usize(from - in_memory);
        (from, self.recent.range(start..self.recent.len().min(start + most)).copied().collect())
    }

    fn spool(&mut self, bytes: &[u8]) -> io::Result<()> {
        let before = self.total;
        let after = self.total + bytes.len() as u64;
        if before <= RECENT_BYTES as u64 && after > RECENT_BYTES as u64 {
            fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
            let _ = fs::remove_file(&self.path);
            let mut file = File::options().read(true).write(true).create_new(true).open(&self.path)?;
            file.write_all(self.recent.make_contiguous())?;
            self.spool = Some(file);
            self.spooled = before;
            self.budget.used.update(|used| used + before);
        }
        if let Some(file) = self.spool.as_mut().filter(|_| self.spooled == before) {
            let room = (SPOOL_LIMIT - before).min(self.budget.limit.saturating_sub(self.budget.used.get()));
            let fitting = &bytes[..bytes.len().min(to_usize(room))];
            file.write_all(fitting)?;
            self.spooled += fitting.len() as u64;
            self.budget.used.update(|used| used + fitting.len() as u64);
        }
        Ok(())
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn ends_within_line(&self) -> bool {
        self.recent.back().is_some_and(|last| !b"\r\n".contains(last))
    }

    pub fn discard_spool(&mut self) {
        if self.spool.take().is_some() {
            let _ = fs::remove_file(&self.path);
            self.budget.used.update(|used| used - std::mem::take(&mut self.spooled));
        }
    }

    pub fn excerpt(&self, from: u64) -> Excerpt {
        let unread = self.total.saturating_sub(from);
        let last = |count: usize| self.recent.range(self.recent.len() - count..).copied().collect::<Vec<_>>();
        if unread <= RECENT_BYTES as u64 {
            return Excerpt {
                head: last(to_usize(unread)).into(),
                spooled: self.spooled,
                ..Excerpt::default()
            };
        }
        let mut head = vec![0; EXCERPT_HEAD];
        let read = self.spool.as_ref().and_then(|file| file.read_at(&mut head, from).ok());
        head.truncate(read.unwrap_or(0));
        let skipped = unread - (head.len() + EXCERPT_TAIL) as u64;
        Excerpt { head: head.into(), skipped, tail: last(EXCERPT_TAIL).into(), spooled: self.spooled }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.discard_spool();
    }
}

fn to_usize(size: u64) -> usize {
    usize::try_from(size).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn endless_output_takes_bounded_storage() {
        let scratch = tempfile::tempdir().unwrap();
        let mut output = Output::new(scratch.path().join("out"), Budget::new(u64::MAX));
        (0..400).for_each(|_| output.push(&[b'y'; 65_000]));
        assert_eq!(fs::metadata(scratch.path().join("out")).unwrap().len(), SPOOL_LIMIT);
        let late = output.excerpt(SPOOL_LIMIT + 5);
        assert_eq!((late.head.len(), late.tail.len()), (0, EXCERPT_TAIL));
        assert_eq!(late.skipped, 400 * 65_000 - SPOOL_LIMIT - 5 - EXCERPT_TAIL as u64);
    }

    #[test]
    fn a_follower_is_waited_for_again_once_a_later_one_has_gone() {
        let mut output = Output::new(PathBuf::new(), Budget::new(0));
        let _first = output.follow(0);
        let second = output.follow(2);
        output.push(b"abc");
        assert_eq!(output.lag(), 1);
        output.unfollow(&second);
        assert_eq!(output.lag(), 3);
    }

    proptest! {
            #![proptest_config(crate::seeded())]

            #[test]
            fn a_follower_needs_no_spool_to_miss_nothing(sizes in prop::collection::vec((0usize..70_000, any::<bool>()), 0..8)) {
                let scratch = tempfile::tempdir().unwrap();
                let mut output = Output::new(scratch.path().join("out"), Budget::new(0));
                let all: Vec<u8> = (0..251).cycle().take(sizes.iter().map(|(size, _)| size).sum()).collect();
                let position = output.follow(0);
    let mut rest = &all[..];
    let mut got = Vec::new();
                for (size, reads) in sizes.into_iter().chain([(0, true)]) {
                    output.push(rest.split_off(..size).unwrap());
                    while reads && output.lag() > 0 {
                        got.extend(output.read(position.get(), 50_000).1);
                        position.set(got.len() as u64);
                    }
                }
                prop_assert!(got == all);
            }

            #[test]
            fn an_excerpt_accounts_for_every_byte(sizes in prop::collection::vec(0usize..30_000, 0..6), from in 0usize..60_000) {
                let scratch = tempfile::tempdir().unwrap();
                let mut output = Output::new(scratch.path().join("out"), Budget::new(u64::MAX));
                let all: Vec<u8> = (0..251).cycle().take(sizes.iter().sum()).collect();
                let mut rest = &all[..];
                for size in sizes {
                    output.push(rest.split_off(..size).unwrap());
                }
                let unread = all.get(from..).unwrap_or_default();
                let excerpt = output.excerpt(from as u64);
                prop_assert!(unread.starts_with(&excerpt.head) && unread.ends_with(&excerpt.tail));
                prop_assert_eq!(excerpt.head.len() + to_usize(excerpt.skipped) + excerpt.tail.len(), unread.len());
                prop_assert_eq!(excerpt.skipped > 0, unread.len() > RECENT_BYTES);
            }
        }
}
