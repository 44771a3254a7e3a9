//! Ways to start a machine and dial it. Everything else rides the wire, and is written once.
//!
//! A runtime never falls back to weaker walls, and never reports a limit that it does not enforce.

mod choice;
pub mod docker;
#[cfg(target_os = "linux")]
mod embedded;
#[cfg(target_os = "linux")]
mod firecracker;
#[cfg(target_os = "linux")]
mod keeper;
mod kubernetes;
mod top_layer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::choice::{Chosen, Runtimes, Wish};
use crate::api::{EnforcedLimits, Error, ImageRef, Isolation, Limits, Result, RuntimeChoice, SandboxId};
use crate::image::{Fitted, Image, Meter, Template};
use crate::wire::{Boot, Incident, Transport};

/// The static Linux binary that is PID 1 in every sandbox. It is embedded in compressed form.
fn guest_binary() -> Vec<u8> {
    const COMPRESSED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest.zst"));
    zstd::decode_all(COMPRESSED).expect("build.rs has compressed it")
}

/// The variables of a client's environment that lead to runtimes.
pub fn variables() -> impl Iterator<Item = &'static str> {
    #[cfg(target_os = "linux")]
    let of_linux = firecracker::VARIABLES;
    #[cfg(not(target_os = "linux"))]
    let of_linux = [];
    docker::VARIABLES.into_iter().chain(kubernetes::VARIABLES).chain(of_linux)
}

/// A runtime that has been found ready, for one caller.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn name(&self) -> RuntimeChoice;

    /// Two runtimes with the same answer start the same machines.
    fn likeness(&self) -> String {
        format!("{} {}", self.name(), self.shelf())
    }

    /// Where it keeps images. Two runtimes with the same answer have the same ones.
    fn shelf(&self) -> String;

    /// If it can take a [`Seat::Adopted`] folder: the host's user and group that must own all of it.
    fn adopts_from(&self) -> Option<(u32, u32)> {
        None
    }

    /// Whether it can take [`Seat::Layered`]. A start that fails for lack of overlays makes this false.
    fn has_overlays(&self) -> bool {
        false
    }

    /// Whether it mounts the workspace at [`Spec::workdir`]. If not, the guest is given a link there.
    fn mounts_workdir(&self) -> bool {
        false
    }

    /// Whether it can take a [`Seat::ReadOnly`] folder. If not, it takes [`Seat::Sealed`].
    fn shares_folders(&self) -> bool {
        true
    }

    /// Whether it can take any [`Footing`]. If not, it takes only the usual.
    fn keeps_folders(&self) -> bool {
        false
    }

    /// If it can take a [`Footing::Claimed`].
    fn claims(&self) -> Option<Arc<dyn Claims>> {
        None
    }

    /// Whether a sandbox's user can neither become another, nor be kept from a file.
    fn has_one_user(&self) -> bool {
        false
    }

    /// At the user's word, fetches what it needs besides images, or takes the `kernel` that they name.
    async fn equip(&self, kernel: Option<PathBuf>, _meter: &Meter) -> Result<Option<Box<dyn Probation>>> {
        let refusal = format!("the {} runtime boots no kernel. Add `--runtime firecracker`", self.name());
        kernel.map_or(Ok(None), |_| Err(Error::invalid(refusal)))
    }

    async fn has(&self, image: &Image) -> Result<bool>;

    /// Does the slow work that comes once for each image.
    async fn install(&self, image: &Arc<Image>, meter: &Meter) -> Result<()>;

    /// Writes an image that the user has put there themselves to a file. False if there is no such image.
    async fn export(&self, _image: &ImageRef, _to: &Path, _meter: &Meter) -> Result<bool> {
        Ok(false)
    }

    /// The template's image must be installed. Dropping the future, or the machine, leaves nothing behind.
    async fn start(&self, spec: &Spec<'_>) -> Result<Started>;
}

/// Volumes that outlive machines, each of which holds one sandbox's workspace.
#[async_trait]
pub trait Claims: Send + Sync {
    /// Where these are. It is stored.
    fn place(&self) -> String;

    /// It is an error if the claim is not here, and may still be at the `place` where it was made.
    async fn has(&self, sandbox: &SandboxId, place: &str) -> Result<bool>;

    /// If that fails, the next daemon does it.
    async fn release(&self, sandbox: &SandboxId);
}

/// Where a machine that outlives its daemon is to be found again. It is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Berth {
    cluster: String,
    pod: String,
    uid: Option<String>,
}

/// What an earlier daemon left that is still wanted.
pub struct Wanted {
    pub machines: Vec<Berth>,
    pub claims: Vec<SandboxId>,
}

/// A change to a runtime that is taken back when this is dropped.
pub trait Probation: Send {
    /// A sandbox has run with it, so it stays.
    fn pass(self: Box<Self>);
}

pub struct Spec<'a> {
    pub id: &'a SandboxId,
    pub template: &'a Template,
    pub limits: Limits,
    pub seat: Seat<'a>,
    /// The host path of the workspace, which is its second name inside.
    pub workdir: Option<&'a Path>,
    /// A folder from [`Machine::save`], with this template and these limits, to go on from.
    pub saved: Option<&'a Path>,
    pub footing: Footing<'a>,
}

/// Where a sandbox's writes go.
#[derive(Clone, Copy)]
pub enum Footing<'a> {
    /// Somewhere that ends with it.
    Usual,
    /// Into this folder, which stays, through a crash too. Another sandbox on this template may go on there.
    Lasting(&'a Path),
    /// Into this new folder, which stays for others to lie over.
    Mould(&'a Path),
    /// As usual, over the files of such a folder.
    Over(&'a Path),
    /// As usual, but the workspace's go to this sandbox's claim, which is made if there is none.
    Claimed(&'a SandboxId),
}

/// Blocks. Removes the folder of a [`Footing`], once no sandbox runs in it.
pub fn remove_footing(folder: &Path) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    return crate::jail::lock(folder).and_then(|_lock| crate::disk::remove(folder));
    #[cfg(not(target_os = "linux"))]
    std::fs::remove_dir_all(folder)
}

/// Blocks. The bytes in a folder that sandboxes may have written in.
#[cfg(target_os = "linux")]
pub fn weigh(folder: &Path) -> u64 {
    let mut usage = crate::disk::Usage::default();
    usage.add_path(folder);
    usage.bytes
}

#[cfg(not(target_os = "linux"))]
pub fn weigh(folder: &Path) -> u64 {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let of = |entry: std::fs::DirEntry| {
        entry.metadata().map(|found| if found.is_dir() { weigh(&entry.path()) } else { found.len() })
    };
    entries.flat_map(of).sum()
}

/// What /workspace is.
#[derive(Clone, Copy)]
pub enum Seat<'a> {
    /// The sandbox's own folder, which is filled over the wire.
    Empty,
    /// The same, but only the host can write it.
    Sealed,
    /// A folder in the state folder, holding this many bytes. The sandbox takes it for its own.
    Adopted(&'a Path, u64),
    /// The sandbox's own folder, over these layers that others have too. The lowest is first.
    Layered(&'a [PathBuf]),
    /// A folder that the sandbox can only read.
    ReadOnly(&'a Path),
    /// The user's own folder. Of the paths in it, `sealed` are read-only, and `hidden` are covered.
    Shared { folder: &'a Path, sealed: &'a [PathBuf], hidden: &'a [PathBuf] },
}

pub struct Started<M = Box<dyn Machine>> {
    pub machine: M,
    pub isolation: Isolation,
    pub limits: EnforcedLimits,
    /// Its guest reaches the proxy by listening on the allowed ports.
    pub reserves_ports: bool,
    /// One for each limit that is not enforced, with its remedy.
    pub warnings: Vec<String>,
}

impl Started {
    pub fn map<M>(self, wrap: impl FnOnce(Box<dyn Machine>) -> M) -> Started<M> {
        let Self { machine, isolation, limits, reserves_ports, warnings } = self;
        Started { machine: wrap(machine), isolation, limits, reserves_ports, warnings }
    }
}

#[async_trait]
pub trait Machine: Send + Sync {
    /// A new connection to the guest. A machine that ends with its first connection gives no second.
    async fn dial(&self) -> Result<Box<dyn Transport>>;

    /// If it outlives its daemon. Its connection may then drop at any time, and is to be dialled again.
    fn berth(&self) -> Option<Berth> {
        None
    }

    /// Resolves, with the cause, if it is about to be ended from outside, while it can still be spoken to.
    async fn given_notice(&self) -> String {
        std::future::pending().await
    }

    /// Limits that were hit since the last time this was asked, as seen from outside.
    fn incidents(&self) -> Vec<Incident> {
        Vec::new()
    }

    fn can_save(&self) -> bool {
        false
    }

    /// Writes its memory and disk into an empty folder. That cuts every connection, and even if it fails,
    /// the sandbox may stand still until the next dial.
    async fn save(&self, _folder: &Path) -> Result<()> {
        Err(Error::internal("this machine cannot be saved"))
    }

    /// Ends the machine from outside, with no help from the guest.
    fn kill(&self);

    /// Resolves when the machine has ended, for any reason, and nothing of it is left.
    async fn ended(&self);

    /// Why it is ending by itself, once that is known.
    fn fate(&self) -> Option<String> {
        None
    }
}

/// The fate of a sandbox that would otherwise fill the disk.
const RUNAWAY: &str = "it kept writing far past its disk_mb";

/// What the agent of a container or a virtual machine is told. Without an image it is root.
fn boot_of(fitted: Option<&Fitted>, limits: Limits, gvisor: bool) -> Boot {
    Boot {
        gvisor,
        user: fitted.map(|fitted| fitted.user.clone()).unwrap_or_default(),
        home: fitted.and_then(|fitted| fitted.env.get("HOME").cloned()),
        memory_bytes: limits.memory_mb.get() << 20,
        disk_bytes: limits.disk_mb.get() << 20,
        pids: limits.pids.get(),
    }
}

#[cfg(target_os = "linux")]
fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

fn is_older(version: &str, than: &[u32]) -> bool {
    version.split(['.', '-', '+', '~']).map_while(|part| part.parse::<u32>().ok()).lt(than.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(["1.1.5+ds1", "1.1.11", "1.0.0-rc93"].iter().all(|version| is_older(version, &[1, 1, 12])));
        assert!(!["1.1.12", "1.1.12-0ubuntu3", "1.2.0"].iter().any(|version| is_older(version, &[1, 1, 12])));
        assert!(is_older("1.9", &[1, 41]) && !is_older("1.41", &[1, 41]));
    }
}
