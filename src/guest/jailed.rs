//! The agent of the embedded runtime, whose keeper has built the walls already.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::PathBuf;

use rustix::io::FdFlags;
use serde::{Deserialize, Serialize};

use super::shared::SharedFiles;
use super::{Agent, Counters, Layout, door, renames};
use crate::{sys, wire};

/// The argument that makes the guest binary such an agent. Its stdin is its [`door`], and its stderr brings a [`Setup`].
pub const MODE: &str = "agent";

/// What the agent needs to know of the walls that were built before its exec.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// Whether its stdout is a tun device.
    pub has_tun: bool,
    /// The descriptor on which held renames arrive.
    pub rename_listener: Option<RawFd>,
    /// The workspace's other name.
    pub workdir: Option<PathBuf>,
    /// When the sandbox's files began to differ from those beneath its overlays.
    pub start: (i64, i64),
    pub has_image: bool,
    pub has_layered_workspace: bool,
    pub writable: Vec<PathBuf>,
    /// The descriptors of a read-only mount, and of the folders in it that hold all that the sandbox writes.
    pub written: (RawFd, Vec<RawFd>),
    pub caches: Vec<PathBuf>,
}

pub fn main() -> io::Result<()> {
    let from_keeper = std::fs::File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let setup: Setup = wire::decode(&from_keeper, wire::REQUEST_LIMIT).map_err(io::Error::other)?;
    drop(from_keeper);
    rustix::stdio::dup2_stderr(std::fs::File::options().write(true).open("/dev/null")?)?;
    let tun = setup.has_tun.then(|| io::stdout().as_fd().try_clone_to_owned()).transpose()?;
    // Closing the mount would make the start wait for the kernel.
    let _mount = inherit(setup.written.0)?;
    let written = setup.written.1.into_iter().map(inherit).collect::<io::Result<_>>()?;
    if let Some(listener) = setup.rename_listener {
        renames::supervise(inherit(listener)?, setup.workdir)?;
    }
    // A folder that has been a sandbox's before has that one's outputs.
    let _ = std::fs::remove_dir_all(wire::SPOOL_FOLDER);
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    let mut layout = Layout::new(setup.writable, setup.has_image.then_some(setup.start), &home)?;
    layout.written = written;
    layout.shared = SharedFiles {
        since: setup.start,
        caches: setup.caches,
        has_layered_workspace: setup.has_layered_workspace,
        ..SharedFiles::default()
    };
    Agent::new(layout, super::inherited_with([]), Counters::default(), tun)
        .run(async |agent| door::attend(&agent, io::stdin().as_fd().try_clone_to_owned()?).await)
}

/// Takes a descriptor from the keeper, and keeps it from commands.
fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    let descriptor = sys::notify::inherited(number);
    rustix::io::fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}
