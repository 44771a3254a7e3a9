//! What an embedded sandbox's PID 1 passes to itself across the exec that makes it the guest.

use std::os::fd::RawFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The argument that makes the guest binary an embedded sandbox's guest. Its stdin is its control socket, and its
/// stderr brings a [`GuestSetup`].
pub const GUEST_MODE: &str = "agent";

/// What the guest needs to know of the isolation that was built before its exec.
#[derive(Serialize, Deserialize)]
pub struct GuestSetup {
    /// Whether the guest's stdout is a tun device.
    pub has_tun: bool,
    /// The descriptor on which held renames arrive.
    pub rename_listener: Option<RawFd>,
    /// The second path at which the workspace is mounted.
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
