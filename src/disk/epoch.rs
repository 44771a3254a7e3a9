//! Change times, by which the files that a sandbox wrote are told from those that it began with.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::time::ClockId;

/// Tells what a sandbox wrote from what its image brought, by the change time, which no program can set.
#[derive(Debug, Clone, Copy)]
pub struct Epoch {
    /// A time after the image was unpacked and before the sandbox began, in seconds and nanoseconds.
    pub start: (i64, i64),
    /// Whether the root is an overlay. An overlay copies up each folder above a change, so nothing in an old folder is
    /// new.
    pub is_overlay: bool,
}

impl Epoch {
    pub fn is_new(self, changed: (i64, i64)) -> bool {
        changed >= self.start
    }

    pub fn may_hold_new(self, folder_changed: (i64, i64)) -> bool {
        self.is_new(folder_changed) || !self.is_overlay
    }
}

/// Returns when a file last changed in any way.
pub fn change_time(metadata: &fs::Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

/// Returns the time by the clock that stamps files, so that no later change can have an earlier time.
pub fn coarse_now() -> (i64, i64) {
    let time = rustix::time::clock_gettime(ClockId::RealtimeCoarse);
    (time.tv_sec, time.tv_nsec)
}
