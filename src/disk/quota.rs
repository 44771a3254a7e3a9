//! A disk limit where no quota can be set.
//!
//! Measuring a folder is slow, but asking for the file system's free space is not. So the folder is
//! measured only when so much has been used since the last time that the sandbox could be over its limit.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::Usage;
use crate::wire::ENTRY_COST;

const INTERVAL: Duration = Duration::from_millis(200);
/// How long killed commands may go on writing.
pub const LAST_WRITES: Duration = Duration::from_millis(50);
/// Room to work in while over the limit, so that the command that tidies up is not killed too.
const SLACK: u64 = 1 << 20;
/// How far past its limit a sandbox may be when it is caught a second time, before it is ended.
pub const RUNAWAY: u64 = 4 << 30;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Within,
    Over,
    Runaway,
}

pub struct Quota {
    /// Anything on the file system that the sandbox writes to.
    disk: OwnedFd,
    limit: u64,
    /// The limit, or a little more than is in use while that is over the limit.
    allowed: u64,
    /// No less than is in use: the last measurement, and all that anyone has used on this disk since.
    estimate: u64,
    free: (u64, u64),
    last_walk: Duration,
}

impl Quota {
    /// `used` is no less than the sandbox begins with.
    pub fn new(disk: OwnedFd, limit: u64, used: u64) -> io::Result<Self> {
        let free = free_space(&disk)?;
        Ok(Self { disk, limit, allowed: limit, estimate: used, free, last_walk: Duration::ZERO })
    }

    /// For files that were moved in, which takes no free space.
    pub fn add(&mut self, bytes: u64) {
        self.estimate += bytes;
    }

    /// The time until the next check. Walks take at most half of a CPU.
    pub fn pause(&self) -> Duration {
        INTERVAL.max(self.last_walk)
    }

    pub fn check(&mut self, measure: impl FnOnce() -> Usage) -> io::Result<Verdict> {
        let (bytes, inodes) = free_space(&self.disk)?;
        self.estimate += self.free.0.saturating_sub(bytes) + self.free.1.saturating_sub(inodes) * ENTRY_COST;
        (self.free, self.last_walk) = ((bytes, inodes), Duration::ZERO);
        if self.estimate <= self.allowed {
            return Ok(Verdict::Within);
        }
        let was_allowed = self.allowed;
        self.accept(measure);
        Ok(if self.estimate <= was_allowed {
            self.allowed = self.allowed.min(was_allowed);
            Verdict::Within
        } else if was_allowed > self.limit && self.estimate > self.limit + RUNAWAY {
            Verdict::Runaway
        } else {
            Verdict::Over
        })
    }

    /// Takes what is in use now as no offence.
    pub fn accept(&mut self, measure: impl FnOnce() -> Usage) {
        let started = Instant::now();
        let usage = measure();
        self.last_walk = started.elapsed();
        // What is nested too deep to measure may be all that the estimate has room for.
        if !usage.too_deep {
            self.estimate = usage.bytes;
        }
        self.allowed = if self.estimate > self.limit { self.estimate + SLACK } else { self.limit };
    }
}

/// Free bytes and free inodes.
fn free_space(disk: &OwnedFd) -> io::Result<(u64, u64)> {
    let status = rustix::fs::fstatvfs(disk)?;
    Ok((status.f_bfree.saturating_mul(status.f_frsize), status.f_ffree))
}
