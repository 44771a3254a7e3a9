//! The [`Runtimes`] trait, through which the manager reaches every runtime, and the order in which runtimes are tried.

use std::sync::Arc;

use async_trait::async_trait;

use super::interface::Runtime;
use super::machine::{Machine, MachineAddress, Survivors};
use crate::api::{Check, Isolation, Result, RuntimeChoice};
use crate::gate::RequestContext;
use crate::image::Recipe;

/// Off Linux an engine runs in a virtual machine, so the kernel that a container shares is not the user's.
pub(super) const IS_LINUX: bool = cfg!(target_os = "linux");

/// Every runtime that a daemon can use. Tests pass in a fake.
#[async_trait]
pub trait Runtimes: Send + Sync {
    /// Removes, in the background, all that an earlier daemon left except the survivors.
    fn sweep(&self, survivors: Survivors);

    /// Returns false once a machine that an earlier daemon left is known to have ended.
    fn may_have(&self, address: &MachineAddress) -> bool;

    /// Lets go of a machine that an earlier daemon left. That ends the machine, unless it has been reattached.
    fn release(&self, address: &MachineAddress);

    /// Returns a handle on a machine that an earlier daemon left, or `None` if the machine has ended. Until
    /// [`Self::release`] is called, dropping the handle does not end the machine.
    async fn reattach(&self, address: &MachineAddress) -> Result<Option<Box<dyn Machine>>>;

    /// Returns the findings that `doctor` cannot learn by starting a sandbox.
    async fn probe(&self, context: &RequestContext) -> Vec<Check>;

    /// Returns the strongest runtime that meets the request and is ready. If none is, the error is the last candidate's.
    async fn choose(
        &self,
        context: &RequestContext,
        request: RuntimeRequest,
        is_host_template: bool,
    ) -> Result<Chosen>;
}

/// What a new sandbox requires of its runtime.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RuntimeRequest {
    pub runtime: RuntimeChoice,
    /// The weakest isolation that policy accepts.
    pub floor: Isolation,
    /// Whether the user's own folder is to be the workspace. Only the embedded runtime can guard such a mount.
    pub mounts: bool,
    /// Whether the template is privileged. Only a virtual machine can hold a real root.
    pub is_privileged: bool,
}

/// The runtime that a sandbox gets, with a warning if a stronger runtime was passed over.
#[derive(Clone)]
pub struct Chosen {
    pub runtime: Arc<dyn Runtime>,
    pub warning: Option<String>,
}

impl RuntimeRequest {
    /// Adds what a template requires.
    pub fn for_template(self, recipe: &Recipe) -> Self {
        Self { is_privileged: recipe.is_privileged, ..self }
    }

    /// Returns whether the request allows the `host` template, which only the embedded runtime has.
    pub fn admits_host(self) -> bool {
        !self.candidates(true, IS_LINUX).is_empty()
    }

    /// Returns the runtimes to try, strongest first.
    pub(super) fn candidates(self, is_host_template: bool, is_linux: bool) -> Vec<RuntimeChoice> {
        use RuntimeChoice::{Auto, Docker, DockerRunc, Embedded, Firecracker, Kubernetes};
        let mut candidates = match self.runtime {
            Auto if is_linux => vec![Firecracker, Docker, Embedded],
            Auto => vec![Docker, DockerRunc],
            named => vec![named],
        };
        // A cluster's isolation depends on its RuntimeClass, and is checked together with that class.
        candidates.retain(|&runtime| runtime.isolation() >= self.floor || runtime == Kubernetes);
        candidates.retain(|&runtime| !(is_host_template || self.mounts) || runtime == Embedded && is_linux);
        candidates.retain(|&runtime| !self.is_privileged || runtime == Firecracker);
        candidates
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Isolation::{SharedKernel, UserKernel, Vm};
    use crate::api::RuntimeChoice::{Auto, Docker, DockerRunc, Embedded, Firecracker};

    #[test]
    fn nothing_weaker_than_was_asked_for_is_ever_tried() {
        let cases: [(_, _, _, _, &[_]); 11] = [
            (Auto, SharedKernel, false, true, &[Firecracker, Docker, Embedded]),
            (Auto, SharedKernel, true, true, &[Embedded]),
            (Auto, SharedKernel, false, false, &[Docker, DockerRunc]),
            (Auto, SharedKernel, true, false, &[]),
            (Auto, UserKernel, false, false, &[Docker]),
            (Auto, UserKernel, true, true, &[]),
            (Auto, Vm, false, true, &[Firecracker]),
            (Auto, Vm, false, false, &[]),
            (Firecracker, Vm, true, true, &[]),
            (Docker, SharedKernel, false, false, &[Docker]),
            (DockerRunc, SharedKernel, false, true, &[DockerRunc]),
        ];
        for (runtime, floor, is_host_template, is_linux, expected) in cases {
            assert_eq!(
                RuntimeRequest { runtime, floor, mounts: false, is_privileged: false }
                    .candidates(is_host_template, is_linux),
                expected
            );
        }
    }
}
