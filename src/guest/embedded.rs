//! The guest of the embedded runtime, whose shim has built the isolation already.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::PathBuf;

use rustix::io::FdFlags;

use super::counters::Counters;
use super::layout::Layout;
use super::process::inherited_env_with;
use super::renames;
use super::server::Guest;
use super::shared::SharedFiles;
use crate::jail::GuestSetup;
use crate::{sys, wire};

pub fn main() -> io::Result<()> {
    let from_keeper = std::fs::File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let setup: GuestSetup = wire::decode(&from_keeper, wire::REQUEST_LIMIT).map_err(io::Error::other)?;
    drop(from_keeper);
    rustix::stdio::dup2_stderr(std::fs::File::options().write(true).open("/dev/null")?)?;
    let tun = setup.has_tun.then(|| io::stdout().as_fd().try_clone_to_owned()).transpose()?;
    // Closing the mount would make the start wait for the kernel.
    let _mount = inherit(setup.written.0)?;
    let written = setup.written.1.into_iter().map(inherit).collect::<io::Result<_>>()?;
    if let Some(listener) = setup.rename_listener {
        renames::supervise(inherit(listener)?, setup.workdir)?;
    }
    // A persistent folder may still hold an earlier sandbox's outputs. Usually there are none to remove.
    let _ = std::fs::remove_dir_all(wire::SPOOL_FOLDER);
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    let mut layout = Layout::new(setup.writable, setup.has_image.then_some(setup.start), &home)?;
    layout.written = written;
    layout.may_get_system_layer = !setup.has_image;
    layout.shared = SharedFiles {
        since: setup.start,
        caches: setup.caches,
        has_layered_workspace: setup.has_layered_workspace,
        ..SharedFiles::default()
    };
    Guest::new(layout, inherited_env_with([]), Counters::default(), tun)
        .run(async |guest| guest.serve_control_socket(io::stdin().as_fd().try_clone_to_owned()?).await)
}

/// Takes a descriptor from the shim, and keeps it from commands.
fn inherit(number: RawFd) -> io::Result<OwnedFd> {
    let descriptor = sys::notify::inherited(number);
    rustix::io::fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}
