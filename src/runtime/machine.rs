//! The [`Machine`] trait, which is the daemon's handle on one running jail, container, virtual machine or pod.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::spec::Jail;
use crate::api::{Error, Result, SandboxId};
use crate::wire::{Incident, Transport};

/// The exit cause of a sandbox that was killed because it would otherwise fill the disk.
pub const DISK_LIMIT_EXCEEDED: &str = "it kept writing far past its disk_mb";

/// A running machine. Dropping the handle ends the machine.
#[async_trait]
pub trait Machine: Send + Sync {
    /// Opens a new connection to the guest. A machine that ends with its first connection gives no second one.
    async fn dial(&self) -> Result<Box<dyn Transport>>;

    /// Returns where to find the machine again, if it outlives its daemon. The connection to such a machine may drop
    /// at any time, and is then to be dialled again.
    fn address(&self) -> Option<MachineAddress> {
        None
    }

    /// Resolves with the cause when the machine is about to be ended from outside, while its guest still answers.
    async fn termination_notice(&self) -> String {
        std::future::pending().await
    }

    /// Returns the limits that were hit since the last call, as seen from outside the machine.
    fn incidents(&self) -> Vec<Incident> {
        Vec::new()
    }

    /// Returns whether [`Self::save`] is supported.
    fn can_save(&self) -> bool {
        false
    }

    /// Writes the machine's memory and disk into an empty folder. Saving cuts every connection, and even if it fails,
    /// the sandbox may stay frozen until the next dial.
    async fn save(&self, _folder: &Path) -> Result<()> {
        Err(Error::internal("this machine cannot be saved"))
    }

    /// Returns the host folder with all that the machine writes, if [`keep_folder`](super::keep_folder) can make that outlast it.
    fn folder(&self) -> Option<&Path> {
        None
    }

    /// Returns what another machine needs to share this one's files and limits, if any can.
    fn jail(&self) -> Option<&Jail> {
        None
    }

    /// Ends the machine from outside, with no help from the guest.
    fn kill(&self);

    /// Resolves when the machine has ended, for any reason, and nothing of it is left.
    async fn ended(&self);

    /// Returns why the machine is ending by itself, once that is known.
    fn exit_cause(&self) -> Option<String> {
        None
    }
}

/// Where a machine that outlives its daemon can be found again. Reattach records store it as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MachineAddress {
    pub(super) cluster: String,
    pub(super) pod: String,
    pub(super) uid: Option<String>,
}

/// What an earlier daemon left that a sweep must keep.
pub struct Survivors {
    pub machines: Vec<MachineAddress>,
    /// The sandboxes whose volume claims stay.
    pub claims: Vec<SandboxId>,
    /// The kept folders, and the layers that those lie over.
    pub folders: Vec<PathBuf>,
}
