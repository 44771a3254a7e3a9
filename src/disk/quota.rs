//! A disk limit where no quota can be set.
//!
//! Measuring a folder is slow, but asking for the file system's free space is not. So the folder is
//! measured when so much has been used since the last time that the sandbox could be over its limit. Free space
//! hides what was written while somebody else freed as much, so it is measured now and then in any case.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::Usage;
use crate::wire::ENTRY_COST;

const INTERVAL: Duration = Duration::from_millis(200);
/// The time from one walk to the next that nothing calls for: at least this, and so many times as long as it took.
const REST: Duration = Duration::from_secs(30);
const REST_PER_WALK: u32 = 1000;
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
    /// Anything on each file system that the sandbox writes to, with its free space at the last check.
    disks: Vec<(OwnedFd, (u64, u64))>,
    limit: u64,
    /// The limit, or a little more than is in use while that is over the limit.
    allowed: u64,
    /// The last measurement, and all that free space has fallen by on those disks since.
    estimate: u64,
    last_walk: Duration,
    next_walk: Instant,
}

impl Quota {
    /// `used` is no less than the sandbox begins with.
    pub fn new(disk: OwnedFd, limit: u64, used: u64) -> io::Result<Self> {
        let (last_walk, next_walk) = (Duration::ZERO, Instant::now() + REST);
        let mut quota =
            Self { disks: Vec::new(), limit, allowed: limit, estimate: used, last_walk, next_walk };
        quota.watch(disk).map(|()| quota)
    }

    pub fn watch(&mut self, disk: OwnedFd) -> io::Result<()> {
        free_space(&disk).map(|free| self.disks.push((disk, free)))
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
        self.count_growth()?;
        self.last_walk = Duration::ZERO;
        if self.estimate <= self.allowed && Instant::now() < self.next_walk {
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

    /// Accepts all that was written since the last check, whether or not free space shows it.
    pub fn catch_up(&mut self, measure: impl FnOnce() -> Usage) -> io::Result<()> {
        self.count_growth().map(|()| self.accept(measure))
    }

    /// Takes what is in use now as no offence.
    pub fn accept(&mut self, measure: impl FnOnce() -> Usage) {
        let started = Instant::now();
        let usage = measure();
        self.last_walk = started.elapsed();
        self.next_walk = Instant::now() + REST.max(self.last_walk * REST_PER_WALK);
        // What is nested too deep to measure may be all that the estimate has room for.
        if !usage.too_deep {
            self.estimate = usage.bytes;
        }
        self.allowed = if self.estimate > self.limit { self.estimate + SLACK } else { self.limit };
    }

    fn count_growth(&mut self) -> io::Result<()> {
        for (disk, free) in &mut self.disks {
            let (bytes, inodes) = free_space(disk)?;
            self.estimate += free.0.saturating_sub(bytes) + free.1.saturating_sub(inodes) * ENTRY_COST;
            *free = (bytes, inodes);
        }
        Ok(())
    }
}

/// Free bytes and free inodes.
fn free_space(disk: &OwnedFd) -> io::Result<(u64, u64)> {
    let status = rustix::fs::fstatvfs(disk)?;
    Ok((status.f_bfree.saturating_mul(status.f_frsize), status.f_ffree))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn megabytes(count: u64) -> Usage {
        let mut usage = Usage::default();
        usage.bytes = count << 20;
        usage
    }

    /// On a disk whose free space never changes.
    fn ten_megabytes() -> Quota {
        Quota::new(std::fs::File::open("/proc").unwrap().into(), 10 << 20, 0).unwrap()
    }

    #[test]
    fn what_free_space_hides_is_found_after_a_rest() {
        let mut quota = ten_megabytes();
        for (used, verdict) in [(9, Verdict::Within), (15, Verdict::Over), (15, Verdict::Within)] {
            assert_eq!(quota.check(|| panic!("no walk is due")).unwrap(), Verdict::Within);
            quota.next_walk = Instant::now();
            assert_eq!(quota.check(|| megabytes(used)).unwrap(), verdict);
        }
    }

    #[test]
    fn restored_files_are_no_offence_though_free_space_did_not_show_them() {
        let mut quota = ten_megabytes();
        quota.catch_up(|| megabytes(15)).unwrap();
        for (used, verdict) in [(15, Verdict::Within), (17, Verdict::Over)] {
            quota.add(20 << 20);
            assert_eq!(quota.check(|| megabytes(used)).unwrap(), verdict);
        }
    }
}
