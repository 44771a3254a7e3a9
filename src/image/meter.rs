//! Counting the bytes of slow work, for whoever is waiting.

use std::io::{self, Read};

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::api::Progress;

/// Holds only the latest reading, so the work never waits for those who watch it.
#[derive(Clone)]
pub struct Meter(watch::Sender<Progress>, CancellationToken);

impl Meter {
    pub fn new(what: impl ToString) -> Self {
        Self(
            watch::Sender::new(Progress::Step { what: what.to_string(), done: 0, total: 0 }),
            CancellationToken::new(),
        )
    }

    pub fn begin(&self, what: impl ToString, total: u64) {
        self.0.send_replace(Progress::Step { what: what.to_string(), done: 0, total });
    }

    pub fn add(&self, bytes: usize) {
        self.0.send_modify(|progress| {
            if let Progress::Step { done, .. } = progress {
                *done += bytes as u64;
            }
        });
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }

    pub fn reading(&self) -> Progress {
        self.0.borrow().clone()
    }

    /// Once this is dropped, every read through the meter fails. That stops work on a thread of its own.
    pub fn stop_on_drop(&self) -> DropGuard {
        self.1.clone().drop_guard()
    }

    /// Counts what is read through it.
    pub fn over<R: Read>(&self, source: R) -> impl Read + use<R> {
        Metered(source, self.clone())
    }
}

struct Metered<R>(R, Meter);

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.1.is_cancelled() {
            return Err(io::Error::other("the work was called off"));
        }
        self.0.read(buffer).inspect(|&read| self.1.add(read))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_was_called_off_reads_no_further() {
        let meter = Meter::new("");
        let (mut source, guard) = (meter.over(io::repeat(0)), meter.stop_on_drop());
        assert!(source.read_exact(&mut [0]).is_ok());
        drop(guard);
        assert!(source.read_exact(&mut [0]).is_err());
    }
}
