//! Checks the container engine for `fumehood doctor`.

use super::container::Container;
use super::oci_runtime::{Kernel, OciRuntime};
use super::settings::Settings;
use super::{ContainerTracker, Engine, images};
use crate::api::{Caller, Check, CheckStatus, Error, Limits, Result, SandboxId, Whole};
use crate::image::ProgressMeter;
use crate::runtime::Machine;
use crate::runtime::version::is_older;

/// The first runc without CVE-2024-21626.
const SAFE_RUNC: [u32; 3] = [1, 1, 12];

/// Returns the findings about the engine. An engine is optional, so no finding is a failure. If the config needs an
/// engine, the health check's sandbox fails.
pub async fn probe(caller: &Caller, tracker: &ContainerTracker) -> Vec<Check> {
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
    checks.push(match try_gvisor(engine, tracker).await {
        Ok(()) => {
            Check::new("gvisor", CheckStatus::Ok, "started a container, and found gVisor as its kernel")
        }
        Err(error) => Check::new("gvisor", CheckStatus::Warning, error.message),
    });
    checks
}

/// Starts and ends a gVisor container. Its image holds the guest alone, so that nothing has to be pulled.
async fn try_gvisor(engine: Engine, tracker: &ContainerTracker) -> Result<()> {
    let oci = OciRuntime::select(engine, Kernel::Gvisor)?;
    let limits = Limits {
        cpus: 1.0.try_into().map_err(Error::internal)?,
        memory_mb: Whole::of::<512>(),
        disk_mb: Whole::of::<512>(),
        pids: Whole::of::<256>(),
        ttl_seconds: Whole::of::<60>(),
    };
    let settings = Settings::new(&oci, tracker, &SandboxId::random()?, None, limits);
    oci.engine.load(None, &ProgressMeter::new("")).await?;
    let started = Container::start(&oci.engine, tracker, settings).await;
    if let Ok(container) = &started {
        container.kill();
        container.ended().await;
    }
    oci.engine.untag(&images::tag(None)).await;
    started.map(drop)
}
