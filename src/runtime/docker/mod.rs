//! Runs sandboxes in a container engine: Docker or Podman, with gVisor or, only when named, with runc.
//!
//! A container gets no network and nothing of the engine. The engine may be on another machine. It needs to share files
//! with this host only for a read-only workspace, which is the one mount that a container can have.

mod build;
mod container;
mod doctor;
mod endpoint;
mod engine;
mod images;
mod oci_runtime;
mod settings;
mod tracker;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use self::container::Container;
pub use self::doctor::probe;
pub use self::endpoint::VARIABLES;
pub use self::engine::Engine;
pub use self::oci_runtime::Kernel;
use self::oci_runtime::OciRuntime;
use self::settings::Settings;
pub use self::tracker::ContainerTracker;
use super::{MachineSpec, Runtime, Started, WorkspaceMount};
use crate::api::{Error, ImageRef, Result, RuntimeChoice};
use crate::image::{Image, ProgressMeter, Template};

/// The `docker` or `docker-runc` runtime, on one engine.
pub struct Docker {
    oci: OciRuntime,
    tracker: Arc<ContainerTracker>,
}

impl Docker {
    pub fn new(engine: Engine, kernel: Kernel, tracker: Arc<ContainerTracker>) -> Result<Self> {
        Ok(Self { oci: OciRuntime::select(engine, kernel)?, tracker })
    }
}

#[async_trait]
impl Runtime for Docker {
    fn name(&self) -> RuntimeChoice {
        match self.oci.kernel {
            Kernel::Gvisor => RuntimeChoice::Docker,
            Kernel::Shared => RuntimeChoice::DockerRunc,
        }
    }

    fn image_store(&self) -> String {
        self.oci.engine.endpoint.address.clone()
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        self.oci.engine.has_image(&images::tag(Some(&image.id))).await
    }

    async fn install(&self, image: &Arc<Image>, meter: &ProgressMeter) -> Result<()> {
        self.oci.engine.load(Some(image.clone()), meter).await
    }

    async fn export(&self, image: &ImageRef, to: &Path, meter: &ProgressMeter) -> Result<bool> {
        let name = image.to_string();
        Ok(self.oci.engine.has_image(&name).await?
            && self.oci.engine.save(&name, to, meter).await.map(|()| true)?)
    }

    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Started> {
        let Template::Image(configured) = spec.template else {
            return Err(Error::internal("a container needs an image"));
        };
        let mut settings = Settings::new(&self.oci, &self.tracker, spec.id, Some(configured), spec.limits);
        match spec.workspace_mount {
            WorkspaceMount::Empty => {}
            WorkspaceMount::ReadOnly(folder) => settings.mount_read_only_workspace(folder),
            WorkspaceMount::Sealed
            | WorkspaceMount::Prepared(..)
            | WorkspaceMount::Layered(_)
            | WorkspaceMount::Shared { .. } => {
                return Err(Error::internal("a container has no such workspace"));
            }
        }
        let (limits, warnings) = settings::enforced(&self.oci, spec.limits);
        let machine = Box::new(Container::start(&self.oci.engine, &self.tracker, settings).await?);
        Ok(Started { machine, isolation: self.name().isolation(), limits, reserves_ports: true, warnings })
    }
}
