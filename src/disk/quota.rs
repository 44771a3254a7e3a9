//! A disk limit where no quota can be set.
//!
//! Measuring a folder is slow, but asking for the file system's free space is not. So the folder is
//! measured when so much has been used since the last time that the sandbox could be over its limit. Free space
//! hides what was written while somebody else freed as much, so it is measured now and then in any case.
//!
//! On a disk that is nearly full, a sandbox's limit is what it has already. Otherwise a command that keeps writing would
//! take all the room that the user frees, and all that the daemon has held in reserve.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::StatVfs;

use super::Usage;
use crate::wire::ENTRY_COST;

pub const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A walk that no fall in free space calls for comes at least this long after the last walk, and at least
/// [`IDLE_WALK_FACTOR`] times as long as that walk took.
const IDLE_WALK_INTERVAL: Duration = Duration::from_secs(30);
const IDLE_WALK_FACTOR: u32 = 1000;
/// On a disk with no room at all, the time between walks is at least this many times as long as a walk takes.
const FULL_WALK_FACTOR: u32 = 10;
/// A disk with fewer than this many of its [`unit_of_room`] free is nearly full.
pub const NEARLY_FULL_UNITS: u64 = 20;
/// How long killed commands may go on writing.
pub const KILL_GRACE_PERIOD: Duration = Duration::from_millis(50);
/// The room to work in while over the limit, so that the command that tidies up is not killed too.
const SLACK_BYTES: u64 = 1 << 20;
/// How far past its limit a sandbox may be when it is caught a second time, before it is ended.
pub const RUNAWAY_BYTES: u64 = 4 << 30;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Within,
    Over,
    Runaway,
}

/// The room on a file system.
#[derive(Clone, Copy)]
struct Space {
    free_bytes: u64,
    free_inodes: u64,
    /// The free bytes without those that only root may take.
    available_bytes: u64,
    unit: u64,
}

pub struct Quota {
    /// A descriptor on each file system that the sandbox writes to, with its room at the last check.
    disks: Vec<(OwnedFd, Space)>,
    limit: u64,
    /// The limit, or a little more than is in use while that is over the limit or a disk is nearly full.
    allowed: u64,
    /// The last measurement, and all that free space has fallen by on those disks since.
    estimate: u64,
    last_walk: Duration,
    next_walk: Instant,
    next_walk_if_full: Instant,
    /// How far the sandbox may still grow, if a disk was nearly full at the last check.
    slack_while_nearly_full: Option<u64>,
}

impl Quota {
    /// Starts to track the file system of `disk`. `used` must be no less than what the sandbox begins with.
    pub fn new(disk: OwnedFd, limit: u64, used: u64) -> io::Result<Self> {
        let last_walk = Duration::ZERO;
        let next_walk = Instant::now() + IDLE_WALK_INTERVAL;
        let mut quota = Self {
            disks: Vec::new(),
            limit,
            allowed: limit,
            estimate: used,
            last_walk,
            next_walk,
            next_walk_if_full: Instant::now(),
            slack_while_nearly_full: None,
        };
        quota.watch(disk).map(|()| quota)
    }

    /// Tracks the free space of a further file system.
    pub fn watch(&mut self, disk: OwnedFd) -> io::Result<()> {
        free_space(&disk).map(|free| self.disks.push((disk, free)))
    }

    /// Counts files that were moved in, which takes no free space.
    pub fn add(&mut self, bytes: u64) {
        self.estimate += bytes;
    }

    /// Returns the time until the next check. Walks take at most half of a CPU.
    pub fn check_interval(&self) -> Duration {
        CHECK_INTERVAL.max(self.last_walk)
    }

    /// Compares the use with the limit, and calls `measure` only if a walk is due.
    pub fn check(&mut self, measure: impl FnOnce() -> Usage) -> io::Result<Verdict> {
        self.count_growth()?;
        Ok(self.judge(measure))
    }

    fn judge(&mut self, measure: impl FnOnce() -> Usage) -> Verdict {
        self.follow_fullness();
        self.last_walk = Duration::ZERO;
        if self.estimate <= self.allowed && Instant::now() < self.next_walk {
            return Verdict::Within;
        }
        let was_allowed = self.allowed;
        self.accept(measure);
        if self.estimate <= was_allowed {
            self.allowed = self.allowed.min(was_allowed);
            Verdict::Within
        } else if was_allowed > self.limit && self.estimate > self.limit + RUNAWAY_BYTES {
            Verdict::Runaway
        } else {
            Verdict::Over
        }
    }

    /// Notes whether a disk is nearly full, and brings the next walk forward if that calls for one.
    fn follow_fullness(&mut self) {
        let with_fewer_than = |units| {
            let mut spaces = self.disks.iter().map(|(_, space)| *space);
            spaces.find(|space| space.available_bytes < units * space.unit)
        };
        let slack = with_fewer_than(NEARLY_FULL_UNITS).map(|space| space.unit);
        // Free space does not show room that was freed and taken again between two checks.
        if with_fewer_than(1).is_some() {
            self.next_walk = self.next_walk.min(self.next_walk_if_full);
        }
        match (std::mem::replace(&mut self.slack_while_nearly_full, slack), slack) {
            (None, Some(_)) => self.next_walk = Instant::now(),
            (Some(_), None) => self.allowed = self.allowed.max(self.limit),
            _ => {}
        }
    }

    /// Accepts all that was written since the last check, whether or not free space shows it.
    pub fn rebaseline(&mut self, measure: impl FnOnce() -> Usage) -> io::Result<()> {
        self.count_growth().map(|()| self.accept(measure))
    }

    /// Measures what is in use now, and allows that much even if it is over the limit.
    pub fn accept(&mut self, measure: impl FnOnce() -> Usage) {
        let started = Instant::now();
        let usage = measure();
        self.last_walk = started.elapsed();
        self.next_walk = Instant::now() + IDLE_WALK_INTERVAL.max(self.last_walk * IDLE_WALK_FACTOR);
        self.next_walk_if_full = Instant::now() + self.last_walk * FULL_WALK_FACTOR;
        // What is nested too deep to measure may be all that the estimate has room for.
        if !usage.too_deep {
            self.estimate = usage.bytes;
        }
        self.allowed = match self.slack_while_nearly_full {
            _ if self.estimate > self.limit => self.estimate + SLACK_BYTES,
            Some(slack) => self.limit.min(self.estimate + slack),
            None => self.limit,
        };
    }

    fn count_growth(&mut self) -> io::Result<()> {
        for (disk, before) in &mut self.disks {
            let now = free_space(disk)?;
            self.estimate += before.free_bytes.saturating_sub(now.free_bytes)
                + before.free_inodes.saturating_sub(now.free_inodes) * ENTRY_COST;
            *before = now;
        }
        Ok(())
    }
}

/// Returns the bytes in which the last room on a disk is counted: 1 MiB, or less on a disk of under 256 MiB.
pub fn unit_of_room(status: &StatVfs) -> u64 {
    (status.f_blocks.saturating_mul(status.f_frsize) / 256).min(1 << 20)
}

fn free_space(disk: &OwnedFd) -> io::Result<Space> {
    let status = rustix::fs::fstatvfs(disk)?;
    Ok(Space {
        free_bytes: status.f_bfree.saturating_mul(status.f_frsize),
        free_inodes: status.f_ffree,
        available_bytes: status.f_bavail.saturating_mul(status.f_frsize),
        unit: unit_of_room(&status),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn megabytes(count: u64) -> Usage {
        let mut usage = Usage::default();
        usage.bytes = count << 20;
        usage
    }

    /// Returns a quota on a disk whose free space never changes.
    fn ten_megabytes() -> Quota {
        Quota::new(std::fs::File::open("/proc").unwrap().into(), 10 << 20, 0).unwrap()
    }

    #[test]
    fn what_free_space_hides_is_found_by_the_idle_walk() {
        let mut quota = ten_megabytes();
        for (used, verdict) in [(9, Verdict::Within), (15, Verdict::Over), (15, Verdict::Within)] {
            assert_eq!(quota.check(|| panic!("no walk is due")).unwrap(), Verdict::Within);
            quota.next_walk = Instant::now();
            assert_eq!(quota.check(|| megabytes(used)).unwrap(), verdict);
        }
    }

    #[test]
    fn a_sandbox_may_not_grow_while_the_disk_is_nearly_full() {
        let mut quota = ten_megabytes();
        let steps = [
            (0, 3, Verdict::Within),
            (0, 4, Verdict::Within),
            (0, 5, Verdict::Over),
            (99, 9, Verdict::Within),
        ];
        for (available, used, verdict) in steps {
            let space = &mut quota.disks[0].1;
            (space.available_bytes, space.unit) = (available << 20, 1 << 20);
            quota.add(5 << 20);
            assert_eq!(quota.judge(|| megabytes(used)), verdict);
        }
    }

    #[test]
    fn restored_files_are_accepted_though_free_space_did_not_show_them() {
        let mut quota = ten_megabytes();
        quota.rebaseline(|| megabytes(15)).unwrap();
        for (used, verdict) in [(15, Verdict::Within), (17, Verdict::Over)] {
            quota.add(20 << 20);
            assert_eq!(quota.check(|| megabytes(used)).unwrap(), verdict);
        }
    }
}
