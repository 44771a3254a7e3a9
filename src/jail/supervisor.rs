//! What the shim of a sandbox and the shim of a virtual machine's monitor have in common.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};
use serde::de::DeserializeOwned;

use crate::sys;
use crate::wire::{self, SetupError, Step};

/// Reads the plan from the daemon's socket on stdin, and returns the socket and the plan.
pub fn take_plan<T: DeserializeOwned>() -> io::Result<(File, T)> {
    sys::close_inherited_on_exec()?;
    let daemon = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    match wire::decode(&daemon, wire::REQUEST_LIMIT) {
        // The start was called off. On a failure the daemon removes what it had prepared.
        Err(wire::Error::Closed) => std::process::exit(1),
        plan => Ok((daemon, plan.map_err(io::Error::other)?)),
    }
}

/// The sandbox's PID 1. Dropping it ends every process in the sandbox, and waits until they are gone.
pub struct Init {
    pub pid: Pid,
    pub handle: OwnedFd,
}

impl Init {
    pub fn watch(pid: Pid) -> Result<Self, SetupError> {
        Ok(Self { pid, handle: rustix::process::pidfd_open(pid, PidfdFlags::empty()).step("watch PID 1")? })
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        // The process may have ended already.
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}
