//! Counts the bytes of slow work, for whoever is waiting.

use std::io::{self, Read};

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::api::Progress;

/// The progress of one job. It holds only the latest value, so the work never waits for those who watch it.
#[derive(Clone)]
pub struct ProgressMeter(watch::Sender<Progress>, CancellationToken);

impl ProgressMeter {
    pub fn new(what: impl ToString) -> Self {
        Self(
            watch::Sender::new(Progress::Step { what: what.to_string(), done: 0, total: 0 }),
            CancellationToken::new(),
        )
    }

    /// Starts a new step of `total` bytes.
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

    /// Returns whether both handles belong to the same job.
    pub fn is(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }

    pub fn progress(&self) -> Progress {
        self.0.borrow().clone()
    }

    /// Returns a guard. Once the guard is dropped, every read through the meter fails, which stops work on another
    /// thread.
    pub fn stop_on_drop(&self) -> DropGuard {
        self.1.clone().drop_guard()
    }

    /// Wraps a reader, and counts the bytes that are read through it.
    pub fn reader<R: Read>(&self, source: R) -> impl Read + use<R> {
        MeteredReader(source, self.clone())
    }
}

struct MeteredReader<R>(R, ProgressMeter);

impl<R: Read> Read for MeteredReader<R> {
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
    fn cancelled_work_reads_no_further() {
        let meter = ProgressMeter::new("");
        let mut source = meter.reader(io::repeat(0));
        let guard = meter.stop_on_drop();
        assert!(source.read_exact(&mut [0]).is_ok());
        drop(guard);
        assert!(source.read_exact(&mut [0]).is_err());
    }
}
