//! Sandboxes in a container engine: Docker or Podman, with gVisor or, by name only, with runc.
//!
//! A container gets no network and nothing of the engine. The engine may be on another machine, so only a
//! read-only workspace, which is the one mount that a container can have, needs it to share a file with this one.

mod build;
mod container;
mod doctor;
mod endpoint;
mod engine;
mod fleet;
mod images;
mod settings;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use self::container::Container;
pub use self::doctor::probe;
pub use self::endpoint::VARIABLES;
pub use self::engine::Engine;
pub use self::fleet::Fleet;
use self::settings::Settings;
use super::{Runtime, Seat, Spec, Started};
use crate::api::{Error, ImageRef, Result, RuntimeChoice};
use crate::image::{Image, Meter, Template};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kernel {
    Gvisor,
    /// The engine's own.
    Shared,
}

pub struct Docker {
    engine: Engine,
    kernel: Kernel,
    /// The engine's name for the OCI runtime that gives that kernel.
    oci_runtime: Option<String>,
    fleet: Arc<Fleet>,
}

impl Docker {
    pub fn new(engine: Engine, kernel: Kernel, fleet: Arc<Fleet>) -> Result<Self> {
        let oci_runtime = match kernel {
            Kernel::Gvisor => {
                Some(engine.runsc().ok_or_else(|| Error::unavailable(doctor::no_runsc(&engine)))?)
            }
            Kernel::Shared => engine.runc(),
        };
        Ok(Self { engine, kernel, oci_runtime, fleet })
    }
}

#[async_trait]
impl Runtime for Docker {
    fn name(&self) -> RuntimeChoice {
        match self.kernel {
            Kernel::Gvisor => RuntimeChoice::Docker,
            Kernel::Shared => RuntimeChoice::DockerRunc,
        }
    }

    fn shelf(&self) -> String {
        self.engine.endpoint.address.clone()
    }

    async fn has(&self, image: &Image) -> Result<bool> {
        self.engine.has_image(&images::tag(Some(&image.id))).await
    }

    async fn install(&self, image: &Arc<Image>, meter: &Meter) -> Result<()> {
        self.engine.load(Some(image.clone()), meter).await
    }

    async fn export(&self, image: &ImageRef, to: &Path, meter: &Meter) -> Result<bool> {
        let name = image.to_string();
        Ok(self.engine.has_image(&name).await? && self.engine.save(&name, to, meter).await.map(|()| true)?)
    }

    async fn start(&self, spec: &Spec<'_>) -> Result<Started> {
        let Template::Image(fitted) = spec.template else {
            return Err(Error::internal("a container needs an image"));
        };
        let mut settings = Settings::new(self, spec.id, Some(fitted), spec.limits);
        match spec.seat {
            Seat::Empty => {}
            Seat::ReadOnly(folder) => settings.show_as_workspace(folder),
            Seat::Sealed | Seat::Adopted(..) | Seat::Layered(_) | Seat::Shared { .. } => {
                return Err(Error::internal("a container has no such workspace"));
            }
        }
        let (limits, warnings) = settings::enforced(self, spec.limits);
        let machine = Box::new(Container::start(&self.engine, &self.fleet, settings).await?);
        Ok(Started { machine, isolation: self.name().isolation(), limits, reserves_ports: true, warnings })
    }
}
