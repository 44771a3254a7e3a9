//! Tracks whether this host can give a sandbox its workspace as an overlay. Where it cannot, each sandbox gets a plain
//! copy.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::XattrFlags;

use crate::wire::{SetupError, WORKDIR};

pub struct Overlays(AtomicBool);

impl Overlays {
    /// Checks the conditions under which the mount would succeed and the sandbox would fail later. `folder` is to hold
    /// the upper layers.
    pub fn probe(folder: &Path) -> Self {
        // An overlay marks its folders with extended attributes.
        let has_attributes = rustix::fs::setxattr(folder, "user.fumehood", b"", XattrFlags::empty()).is_ok();
        // The supervisor of renames reads their paths from the commands' memory.
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        Self((has_attributes && !["2", "3"].contains(&scope.trim())).into())
    }

    pub fn are_supported(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Stops using overlays, if the start of a layered workspace has failed for lack of them.
    pub fn record_failure(&self, failure: &SetupError) {
        let steps = ["open the layers", &format!("mount {WORKDIR}"), "supervise renames"];
        let is_transient =
            matches!(failure.errno, Some(libc::ENOSPC | libc::ENOMEM | libc::EMFILE | libc::EDQUOT));
        if steps.contains(&&*failure.step) && !is_transient {
            self.0.store(false, Ordering::Relaxed);
        }
    }
}
