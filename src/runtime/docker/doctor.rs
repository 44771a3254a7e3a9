//! What `doctor` says of the engine, and the steps that mend it.

use std::sync::Arc;

use super::container::Container;
use super::settings::Settings;
use super::{Docker, Engine, Fleet, Kernel, images};
use crate::api::{Caller, Check, CheckStatus, Error, Limits, Result, SandboxId, Whole};
use crate::image::Meter;
use crate::runtime::{Machine, is_older};

/// The first runc without CVE-2024-21626.
const SAFE_RUNC: [u32; 3] = [1, 1, 12];

/// An engine is optional, so nothing here fails. If the config needs one, the trial sandbox does.
pub async fn probe(caller: &Caller, fleet: &Arc<Fleet>) -> Vec<Check> {
    let engine = match Engine::find(caller).await {
        Ok(engine) => engine,
        Err(error) => return vec![Check::new("docker", CheckStatus::Warning, error.message)],
    };
    let [version, api] =
        [&engine.version.version, &engine.version.api_version].map(|text| text.as_deref().unwrap_or("?"));
    let mut checks =
        vec![Check::new("docker", CheckStatus::Ok, format!("{version}, API {api}, at {}", engine.endpoint))];
    if let Some(runc) = engine.component("runc").filter(|runc| is_older(runc, &SAFE_RUNC)) {
        let detail = format!(
            "{runc} is older than 1.1.12. Unless your distribution has patched CVE-2024-21626, an image can escape from it: \
             upgrade before you build a Dockerfile or use docker-runc"
        );
        checks.push(Check::new("runc", CheckStatus::Warning, detail));
    }
    checks.push(match try_gvisor(engine, fleet).await {
        Ok(()) => {
            Check::new("gvisor", CheckStatus::Ok, "started a container, and found gVisor as its kernel")
        }
        Err(error) => Check::new("gvisor", CheckStatus::Warning, error.message),
    });
    checks
}

/// With an image of the guest alone, so that nothing need be pulled.
async fn try_gvisor(engine: Engine, fleet: &Arc<Fleet>) -> Result<()> {
    let docker = Docker::new(engine, Kernel::Gvisor, fleet.clone())?;
    let limits = Limits {
        cpus: 1.0.try_into().map_err(Error::internal)?,
        memory_mb: Whole::of::<512>(),
        disk_mb: Whole::of::<512>(),
        pids: Whole::of::<256>(),
        ttl_seconds: Whole::of::<60>(),
    };
    let settings = Settings::new(&docker, &SandboxId::random()?, None, limits);
    docker.engine.load(None, &Meter::new("")).await?;
    let started = Container::start(&docker.engine, fleet, settings).await;
    if let Ok(container) = &started {
        container.kill();
        container.ended().await;
    }
    docker.engine.untag(&images::tag(None)).await;
    started.map(drop)
}

pub fn no_runsc(engine: &Engine) -> String {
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
