//! Keepers: the small processes that hold one sandbox each, and end it when the daemon lets go or dies.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::Shutdown;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::process::Child;
use tokio_util::sync::CancellationToken;

use super::guest_binary;
use crate::jail::{self, Cgroups};
use crate::util;
use crate::wire::{self, SetupError};

/// Lists a sandbox's cgroups, for a later daemon that may live in another cgroup itself.
pub const CGROUPS_FILE: &str = "cgroups.json";

pub struct Keepers {
    /// Holds a folder for each sandbox.
    pub folder: PathBuf,
    /// Holds the folders of ended sandboxes while they are being removed.
    pub trash: PathBuf,
    /// The user and group that sandboxes are, to the host.
    pub host_ids: (u32, u32),
    guest: File,
    /// What was in those two folders before this daemon made anything.
    leftovers: Vec<PathBuf>,
}

pub struct Keeper {
    /// The sandbox lives exactly as long as this is open. The kernel closes it if the daemon is killed.
    pub lifeline: UnixStream,
    /// Set once the keeper has gone, and its folder too.
    pub ended: CancellationToken,
}

impl Keepers {
    pub fn new(folder: PathBuf, trash: PathBuf) -> io::Result<Self> {
        let mut leftovers = Vec::new();
        for place in [&folder, &trash] {
            fs::create_dir_all(place)?;
            for entry in fs::read_dir(place)? {
                leftovers.push(entry?.path());
            }
        }
        Ok(Self { folder, trash, host_ids: host_ids(), guest: sealed_guest()?, leftovers })
    }

    /// Blocks.
    pub fn sweep(&self) {
        self.leftovers.iter().for_each(|folder| clean_up(folder));
    }

    /// From here on `folder` is removed, whatever becomes of the start.
    pub fn spawn(&self, mode: &str, folder: PathBuf, stdout: Stdio, stderr: Stdio) -> io::Result<Keeper> {
        let (lifeline, far_lifeline) = UnixStream::pair()?;
        let child = tokio::process::Command::new(format!("/proc/self/fd/{}", self.guest.as_raw_fd()))
            .arg0("fumehood-guest")
            .arg(mode)
            .env_clear()
            .stdin(OwnedFd::from(far_lifeline))
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        let ended = CancellationToken::new();
        util::spawn(outlive(child, folder, ended.clone()));
        Ok(Keeper { lifeline, ended })
    }
}

impl Keeper {
    pub async fn hand_over<T: DeserializeOwned>(
        &self,
        plan: &impl Serialize,
    ) -> Result<Result<T, SetupError>, wire::Error> {
        let mut lifeline = asynchronous(self.lifeline.try_clone()?)?;
        wire::send(&mut lifeline, plan).await?;
        wire::receive(&mut lifeline, wire::REPLY_LIMIT).await
    }

    pub fn let_go(&self) {
        let _ = rustix::net::shutdown(&self.lifeline, Shutdown::Write);
    }
}

/// Waits for the keeper, and finishes its work if it could not.
async fn outlive(mut keeper: Child, folder: PathBuf, ended: CancellationToken) {
    if !keeper.wait().await.is_ok_and(|status| status.success()) {
        let _ = tokio::task::spawn_blocking(move || clean_up(&folder)).await;
    }
    ended.cancel();
}

pub fn asynchronous(socket: UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

/// Removes a sandbox's folder and cgroups, if its keeper has not.
fn clean_up(folder: &Path) {
    let listed = fs::read(folder.join(CGROUPS_FILE)).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let cgroups: Cgroups = listed.unwrap_or_default();
    if let Err(error) = jail::clean_up(&cgroups, folder) {
        tracing::warn!(folder = %folder.display(), %error, "a sandbox's remains stay until the next start");
    }
}

/// The guest, in memory that every sandbox shares and none can change.
fn sealed_guest() -> io::Result<File> {
    let create = |flags| {
        rustix::fs::memfd_create("fumehood-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | flags)
    };
    let mut file = File::from(match create(MemfdFlags::EXEC) {
        // Before Linux 6.3 every such file is executable, and the flag is unknown.
        Err(rustix::io::Errno::INVAL) => create(MemfdFlags::empty()),
        result => result,
    }?);
    file.write_all(&guest_binary())?;
    rustix::fs::fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(file)
}

/// An ordinary user can map only itself. Root must not, and takes an id that owns nothing: one from the
/// range that no distribution hands out, or `nobody` in a container that lacks that range.
fn host_ids() -> (u32, u32) {
    const UNUSED: u32 = 0x7000_f00d;
    const NOBODY: u32 = 65534;
    let user = rustix::process::geteuid();
    if !user.is_root() {
        return (user.as_raw(), rustix::process::getegid().as_raw());
    }
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let id = if map.split_whitespace().eq(["0", "0", "4294967295"]) { UNUSED } else { NOBODY };
    (id, id)
}
