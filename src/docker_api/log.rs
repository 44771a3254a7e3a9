//! The latest output of a container, line by line.

use std::collections::VecDeque;
use std::time::SystemTime;

use crate::sandbox::Written;

const MAX_BYTES: usize = 4 << 20;
/// What a line counts for besides its bytes.
const LINE_COST: usize = 64;

#[derive(Default)]
pub struct Log {
    lines: VecDeque<(SystemTime, Written)>,
    /// How many lines have gone to make room.
    dropped: usize,
    bytes: usize,
}

impl Log {
    pub fn add(&mut self, Written { is_stderr, bytes }: &Written) {
        let now = SystemTime::now();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.bytes += line.len() + LINE_COST;
            self.lines.push_back((now, Written { is_stderr: *is_stderr, bytes: line.into() }));
            while let Some((_, oldest)) = self.lines.pop_front_if(|_| self.bytes > MAX_BYTES) {
                self.bytes -= oldest.bytes.len() + LINE_COST;
                self.dropped += 1;
            }
        }
    }

    /// Returns the number that the next line will have.
    pub fn end(&self) -> usize {
        self.dropped + self.lines.len()
    }

    pub fn from(&self, number: usize) -> impl Iterator<Item = &(SystemTime, Written)> {
        self.lines.iter().skip(number.saturating_sub(self.dropped))
    }
}
