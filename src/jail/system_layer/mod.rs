//! The system layer of a `host` sandbox: overlays on /usr, /etc and /var, into which apt installs.
//!
//! An overlay slows every program's start, and this one takes a walk of /usr to make. So the shim waits until the
//! sandbox asks. A child then mounts the layer, while the shim goes on enforcing the limits.

mod mount;
mod seed;
mod sources;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use rustix::process::{Pid, WaitId, WaitIdOptions};

use super::plan::Plan;
use super::supervisor::Init;
use super::system_request::{FOLDER, REQUEST, TOPS};
use crate::sys;

pub enum Service {
    Unavailable,
    Waiting(File),
    /// Dropping this kills the child.
    Mounting(Init),
    Answered,
}

impl Service {
    /// Begins to wait. A layer that an earlier sandbox has written is mounted at once.
    pub fn start(plan: &Plan, guest: Pid) -> Self {
        let Some(layer) = &plan.root.system else { return Self::Unavailable };
        if layer.shared.iter().chain([&layer.upper]).any(|folder| folder.join(TOPS[0]).exists()) {
            if let Self::Mounting(child) = Self::mount(plan, guest) {
                let ended = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                let _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(child.pid), ended));
            }
            return Self::Answered;
        }
        let request = format!("/proc/{guest}/root{FOLDER}/{REQUEST}");
        File::options().read(true).write(true).open(request).map_or(Self::Unavailable, Self::Waiting)
    }

    fn mount(plan: &Plan, guest: Pid) -> Self {
        match sys::fork_into(0, None) {
            Ok(Some(child)) => Init::watch(child).map_or(Self::Unavailable, Self::Mounting),
            Ok(None) => std::process::exit(mount::and_answer(plan, guest).is_err().into()),
            Err(_) => Self::Unavailable,
        }
    }

    /// Returns the descriptor that becomes readable when it is time to [`advance`](Self::advance).
    pub fn event(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Waiting(request) => Some(request.as_fd()),
            Self::Mounting(child) => Some(child.handle.as_fd()),
            Self::Unavailable | Self::Answered => None,
        }
    }

    pub fn advance(&mut self, plan: &Plan, guest: Pid) {
        *self = if matches!(self, Self::Waiting(_)) { Self::mount(plan, guest) } else { Self::Answered };
    }

    /// Lists where the sandbox may have the layer's overlays by now.
    pub fn writable(&self) -> impl Iterator<Item = PathBuf> {
        TOPS.iter().filter(|_| matches!(self, Self::Answered)).map(|top| format!("/{top}").into())
    }
}
