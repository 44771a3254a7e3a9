//! The [`Runtime`] trait, which each way of starting machines implements, and the types that it returns.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::machine::Machine;
use super::spec::MachineSpec;
use crate::api::{EnforcedLimits, Error, ImageRef, Isolation, Result, RuntimeChoice, SandboxId};
use crate::image::{Image, ProgressMeter};

/// A runtime that has been found ready, for one caller.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn name(&self) -> RuntimeChoice;

    /// Identifies the runtime and its settings. Two runtimes with the same fingerprint start the same machines.
    fn fingerprint(&self) -> String {
        format!("{} {}", self.name(), self.image_store())
    }

    /// Names where the runtime keeps images. Two runtimes with the same store have the same images.
    fn image_store(&self) -> String;

    /// Returns the host user and group that must own every file of a `WorkspaceMount::Prepared` folder, or `None` if
    /// the runtime takes no such folder.
    fn prepared_workspace_owner(&self) -> Option<(u32, u32)> {
        None
    }

    /// Returns whether the runtime takes `WorkspaceMount::Layered`. A start that fails for lack of overlays makes
    /// this false.
    fn has_overlays(&self) -> bool {
        false
    }

    /// Returns whether the runtime mounts the workspace at `MachineSpec::workdir`. If not, the guest makes a link there.
    fn mounts_workdir(&self) -> bool {
        false
    }

    /// Returns whether the runtime takes `WorkspaceMount::ReadOnly`. If not, it takes `WorkspaceMount::Sealed`.
    fn shares_folders(&self) -> bool {
        true
    }

    /// Returns whether the runtime takes the kinds of `WritableLayer` that name a host folder.
    fn supports_layer_folders(&self) -> bool {
        false
    }

    /// Returns the runtime's volume claims, if it takes `WritableLayer::VolumeClaim`.
    fn claims(&self) -> Option<Arc<dyn VolumeClaims>> {
        None
    }

    /// Returns whether a sandbox's user can neither become another user nor be kept from a file.
    fn has_one_user(&self) -> bool {
        false
    }

    /// Returns whether an installed image is known to have a user of this name.
    fn has_account(&self, _image: &Image, _name: &str) -> bool {
        false
    }

    /// Installs the `kernel` that the user names, or fetches one if the runtime needs it. Only a user's command leads here.
    async fn install_kernel(
        &self,
        kernel: Option<PathBuf>,
        _meter: &ProgressMeter,
    ) -> Result<Option<Box<dyn PendingChange>>> {
        let refusal = format!("the {} runtime boots no kernel. Add `--runtime firecracker`", self.name());
        kernel.map_or(Ok(None), |_| Err(Error::invalid(refusal)))
    }

    /// Returns whether the image is installed.
    async fn has(&self, image: &Image) -> Result<bool>;

    /// Does the slow work that each image needs once, such as unpacking or pushing it.
    async fn install(&self, image: &Arc<Image>, meter: &ProgressMeter) -> Result<()>;

    /// Writes to a file an image that the user has put into the runtime. Returns false if there is no such image.
    async fn export(&self, _image: &ImageRef, _to: &Path, _meter: &ProgressMeter) -> Result<bool> {
        Ok(false)
    }

    /// Starts a machine. The template's image must be installed. Dropping the future, or the machine, leaves nothing
    /// behind.
    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Started>;
}

/// Volumes that outlive machines. Each holds one sandbox's workspace.
#[async_trait]
pub trait VolumeClaims: Send + Sync {
    /// Identifies where these claims are. Checkpoints store the value.
    fn location(&self) -> String;

    /// Returns whether the sandbox's claim is here. Fails if the claim is not here, and may still be at the `location`
    /// where it was created.
    async fn has(&self, sandbox: &SandboxId, location: &str) -> Result<bool>;

    /// Deletes the sandbox's claim. If the deletion fails, the next daemon repeats it.
    async fn release(&self, sandbox: &SandboxId);
}

/// A change to a runtime, such as a new kernel, that is rolled back when this value is dropped.
pub trait PendingChange: Send {
    /// Keeps the change, because a sandbox has run with it.
    fn commit(self: Box<Self>);
}

/// A machine that has started, with the isolation and the limits that it really has.
pub struct Started<M = Box<dyn Machine>> {
    pub machine: M,
    pub isolation: Isolation,
    pub limits: EnforcedLimits,
    /// Whether the guest reaches the proxy by listening on the allowed ports.
    pub reserves_ports: bool,
    /// A warning, with its remedy, for each limit that is not enforced.
    pub warnings: Vec<String>,
}

impl Started {
    /// Wraps the machine, and keeps the other fields.
    pub fn map<M>(self, wrap: impl FnOnce(Box<dyn Machine>) -> M) -> Started<M> {
        let Self { machine, isolation, limits, reserves_ports, warnings } = self;
        Started { machine: wrap(machine), isolation, limits, reserves_ports, warnings }
    }
}
