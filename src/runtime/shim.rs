//! Starts shims: the small processes that each hold one sandbox, and end it when the daemon disconnects or dies.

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

use super::guest::guest_binary;
use crate::jail::{self, Cgroups};
use crate::util;
use crate::wire::{self, SetupError};

/// The file that lists a sandbox's cgroups, for a later daemon that may itself live in another cgroup.
pub const CGROUPS_FILE: &str = "cgroups.json";

/// Starts the shims of one state folder, and cleans up after them.
pub struct Shims {
    /// Holds a folder for each sandbox.
    pub folder: PathBuf,
    /// Holds the folders of ended sandboxes while they are being removed.
    pub trash: PathBuf,
    /// The user and group that sandboxes run as, seen from the host.
    pub host_ids: (u32, u32),
    guest: File,
    /// The guest binary as a file that can be mounted. A full disk has none.
    pub guest_file: Option<PathBuf>,
    /// What `folder` and `trash` held before this daemon created anything, with the cgroups that each had then.
    stale_folders: Vec<(PathBuf, Cgroups)>,
}

/// The daemon's handle on one shim process.
pub struct Shim {
    /// The sandbox lives exactly as long as this socket is open. The kernel closes it if the daemon is killed.
    pub control_socket: UnixStream,
    /// Cancelled once the shim has exited and its folder is removed.
    pub ended: CancellationToken,
}

impl Shims {
    pub fn new(folder: PathBuf, trash: PathBuf) -> io::Result<Self> {
        let mut stale_folders = Vec::new();
        for place in [&folder, &trash] {
            fs::create_dir_all(place)?;
            for entry in fs::read_dir(place)? {
                let folder = entry?.path();
                stale_folders.push((folder.clone(), cgroups_of(&folder)));
            }
        }
        let binary = guest_binary();
        let guest_file =
            Some(folder.with_file_name("guest")).filter(|file| write_program(file, &binary).is_ok());
        Ok(Self {
            folder,
            trash,
            host_ids: host_ids(),
            guest: sealed_guest(&binary)?,
            guest_file,
            stale_folders,
        })
    }

    /// Removes the folders and cgroups that an earlier daemon left, but for the `spared` and the kept folders. This call blocks.
    pub fn sweep(&self, spared: &[PathBuf]) {
        for (folder, cgroups) in &self.stale_folders {
            if spared.contains(folder) {
                // The next machine in that folder tries again.
                jail::remove_cgroups(cgroups).ok();
                continue;
            } else if jail::is_kept(folder) {
                tracing::warn!(folder = %folder.display(), "this folder has an ended sandbox's files and no record. Rescue or delete it");
            }
            clean_up(folder, cgroups);
        }
    }

    /// Starts a shim in the given mode. From then on `folder` is removed at the shim's exit, even if the start fails,
    /// unless it is marked to be kept.
    pub fn spawn(&self, mode: &str, folder: PathBuf, stdout: Stdio, stderr: Stdio) -> io::Result<Shim> {
        let (control_socket, shim_end) = UnixStream::pair()?;
        let child = tokio::process::Command::new(format!("/proc/self/fd/{}", self.guest.as_raw_fd()))
            .arg0("fumehood-guest")
            .arg(mode)
            .env_clear()
            .stdin(OwnedFd::from(shim_end))
            .stdout(stdout)
            .stderr(stderr)
            .spawn()?;
        let ended = CancellationToken::new();
        util::spawn(reap(child, folder, ended.clone()));
        Ok(Shim { control_socket, ended })
    }
}

impl Shim {
    /// Sends the shim its plan, and returns its reply. The inner error names the set-up step that failed.
    pub async fn send_plan<T: DeserializeOwned>(
        &self,
        plan: &impl Serialize,
    ) -> Result<Result<T, SetupError>, wire::Error> {
        let mut control_socket = into_tokio(self.control_socket.try_clone()?)?;
        wire::send(&mut control_socket, plan).await?;
        wire::receive(&mut control_socket, wire::REPLY_LIMIT).await
    }

    /// Tells the shim to end its sandbox.
    pub fn stop(&self) {
        // The shutdown fails only if the shim has already gone.
        let _ = rustix::net::shutdown(&self.control_socket, Shutdown::Write);
    }
}

/// Waits for the shim to exit, and cleans up in its place if it failed.
async fn reap(mut shim: Child, folder: PathBuf, ended: CancellationToken) {
    if !shim.wait().await.is_ok_and(|status| status.success()) {
        // `clean_up` logs its own failures.
        let _ = tokio::task::spawn_blocking(move || clean_up(&folder, &cgroups_of(&folder))).await;
    }
    ended.cancel();
}

pub fn into_tokio(socket: UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

pub fn cgroups_of(folder: &Path) -> Cgroups {
    let listed = fs::read(folder.join(CGROUPS_FILE)).ok().and_then(|json| serde_json::from_slice(&json).ok());
    listed.unwrap_or_default()
}

/// Removes a sandbox's folder and cgroups, if its shim has not.
fn clean_up(folder: &Path, cgroups: &Cgroups) {
    if let Err(error) = jail::clean_up(cgroups, folder) {
        tracing::warn!(folder = %folder.display(), %error, "a sandbox's remains stay until the next start");
    }
}

fn write_program(path: &Path, content: &[u8]) -> io::Result<()> {
    // A sandbox that is still ending may be running the old file.
    fs::remove_file(path).ok();
    fs::write(path, content)?;
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))
}

/// Returns the guest binary in a sealed memfd, which every sandbox shares and none can change.
fn sealed_guest(binary: &[u8]) -> io::Result<File> {
    let create = |flags| {
        rustix::fs::memfd_create("fumehood-guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | flags)
    };
    let mut file = File::from(match create(MemfdFlags::EXEC) {
        // Before Linux 6.3 every such file is executable, and the flag is unknown.
        Err(rustix::io::Errno::INVAL) => create(MemfdFlags::empty()),
        result => result,
    }?);
    file.write_all(binary)?;
    rustix::fs::fcntl_add_seals(
        &file,
        SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE,
    )?;
    Ok(file)
}

/// Returns the host user and group for sandboxes. An ordinary user can map only itself. Root must not, and takes an id
/// that owns nothing: an id from the range that no distribution hands out, or `nobody` in a container that lacks that
/// range.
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
