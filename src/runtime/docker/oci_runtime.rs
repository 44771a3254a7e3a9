//! Selects the engine's OCI runtime, runsc or runc, for the kernel that a sandbox is to have.

use super::engine::Engine;
use crate::api::{Error, Result};

/// The kernel that a container's processes call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kernel {
    Gvisor,
    /// The kernel that the engine itself runs on.
    Shared,
}

/// An engine, and the OCI runtime that it is to start containers with.
pub struct OciRuntime {
    pub engine: Engine,
    pub kernel: Kernel,
    /// The engine's name for the OCI runtime. `None` leaves the choice to the engine.
    pub name: Option<String>,
}

impl OciRuntime {
    /// Fails if gVisor is asked for and the engine lacks it.
    pub fn select(engine: Engine, kernel: Kernel) -> Result<Self> {
        let name = match kernel {
            Kernel::Gvisor => Some(engine.runsc().ok_or_else(|| Error::unavailable(no_runsc(&engine)))?),
            Kernel::Shared => engine.runc(),
        };
        Ok(Self { engine, kernel, name })
    }
}

/// Returns the message for an engine without runsc, with the steps that install it there.
fn no_runsc(engine: &Engine) -> String {
    const INSTALL: &str = "# Debian 12: add `-t bookworm-backports`. Other systems: https://gvisor.dev/docs/user_guide/install/\n\
                           sudo apt-get install runsc";
    let is_rootless = engine.info.security_options.iter().flatten().any(|option| option.contains("rootless"));
    let is_appliance =
        ["Docker Desktop", "OrbStack"].map(Some).contains(&engine.info.operating_system.as_deref());
    let steps = if is_appliance || engine.is_podman() {
        "It cannot be relied on to run gVisor. Use Docker Engine, or name the weaker runtime `docker-runc`"
            .into()
    } else if is_rootless {
        format!(
            "The user can add it:\n{INSTALL}\nrunsc install --config_file ~/.config/docker/daemon.json -- --ignore-cgroups\n\
             systemctl --user restart docker"
        )
    } else {
        format!(
            "The user can add it, on the engine's machine:\n{INSTALL}\nsudo runsc install\nsudo systemctl reload docker"
        )
    };
    format!("the engine at {} has no runsc, gVisor's runtime. {steps}", engine.endpoint)
}
