//! A sandbox's services: processes in it, and for those with an image, sidecars.
//!
//! A sidecar is a sandbox like any other, on the same runtime and with the same limits. It has no network but
//! its [`SandboxGroup`], and lives as long as the sandbox that it serves.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::time::Instant;

use super::health::HealthCheck;
use super::managed::ManagedSandbox;
use super::options::{MachineOrigin, Purpose, StartRequest};
use super::reattach::Reattached;
use super::resolve::Resolver;
use super::start::Launcher;
use crate::api::{
    self, CommandLine, Error, Exec, Name, Result, SandboxId, ServiceInfo, ServiceSpec, SnapshotId, Stack,
    WORKDIR,
};
use crate::gate::{CallContext, Gate};
use crate::image::{Recipe, Startup};
use crate::sandbox::{ProcessRole, Sandbox, commands};
use crate::snapshots::volumes;
use crate::store::SnapshotRecord;
use crate::templates::ResolvedSpec;
use crate::util::BackgroundTasks;
use crate::wire::{self, StdioMode};
use crate::working_copy::InitialFiles;

/// Where there is only one user, a server can neither leave root nor, as databases insist, do without leaving it.
pub const STAND_IN_FOR_ROOT: &str = "1000";

/// Has a plan for each service that has an image.
pub type SidecarPlans = BTreeMap<Name, SidecarPlan>;

pub struct SidecarPlan {
    spec: ResolvedSpec,
    startup: Startup,
    /// The sidecar's files, if it has run before.
    saved_files: Option<SnapshotRecord>,
}

impl SidecarPlan {
    /// Has the sidecar start without its earlier files.
    pub fn start_afresh(&mut self) {
        self.saved_files = None;
    }
}

/// Makes the services' images ready. The images must have passed the gate. `earlier` is the snapshot to go on from.
pub async fn plan_sidecars(
    resolver: &Resolver,
    context: &CallContext,
    head: &ResolvedSpec,
    stack: &Stack,
    earlier: Option<SnapshotId>,
    deadline: Option<Instant>,
) -> Result<SidecarPlans> {
    let stored = match earlier.filter(|_| stack.images().next().is_some()) {
        Some(id) => resolver.launcher.snapshots.with_store(move |store| store.sidecars_of(&id)).await?,
        None => Vec::new(),
    };
    let mut plans = SidecarPlans::new();
    for (name, service, image) in stack.images() {
        let mut recipe = Recipe { user: service.user.clone(), ..Recipe::of_image(image.clone()) };
        let is_own = |record: &&SnapshotRecord| {
            record.kind.label() == Some(name) && record.info.template == recipe.name
        };
        let saved_files = stored.iter().find(is_own).cloned();
        let basis = saved_files.as_ref().and_then(|record| record.basis.as_ref());
        let preferred = basis.map(|basis| &basis.image);
        let image = resolver
            .prepare_image(context, head.admitted, &recipe, preferred, &head.runtime, deadline)
            .await?;
        let user = recipe.user.as_deref().unwrap_or(&image.user).split(':').next();
        if let Some(basis) = basis {
            recipe.user = basis.user.clone();
        } else if head.runtime.has_one_user() && matches!(user, Some("" | "0" | "root")) {
            recipe.user = Some(STAND_IN_FOR_ROOT.into());
        }
        let startup = image.startup.clone();
        let spec = ResolvedSpec::on_image(head.admitted, head.runtime.clone(), image, &recipe, head.limits);
        plans.insert(name.clone(), SidecarPlan { spec, startup, saved_files });
    }
    Ok(plans)
}

/// Starts each service once those before it are healthy, and returns when all are.
pub async fn start_all(
    launcher: &Launcher,
    context: &CallContext,
    sandbox: &Arc<ManagedSandbox>,
    plans: &SidecarPlans,
    mut reattached: BTreeMap<Name, Reattached>,
) -> Result<Vec<ServiceInfo>> {
    let healthy = &watch::Sender::new(Vec::new());
    let booting = &BackgroundTasks::default();
    let each = sandbox.spec.stack.services.iter().map(|(name, spec)| {
        let boot = booting.token();
        let reattached = reattached.remove(name);
        let start = async move {
            let plan = plans.get(name);
            let home = match plan {
                Some(plan) => start_sidecar(launcher, context, sandbox, name, plan, reattached).await?,
                None => sandbox.clone(),
            };
            drop(boot);
            healthy
                .subscribe()
                .wait_for(|healthy| spec.after.iter().all(|other| healthy.contains(&other)))
                .await
                .map_err(Error::internal)?;
            context.report_step(format!("starting the service `{name}`"));
            let info =
                start_service(&launcher.gate, context, &home, name, spec, plan.map(|plan| &plan.startup))
                    .await?;
            healthy.send_modify(|healthy| healthy.push(name));
            Ok(info)
        };
        async move {
            let started = start.await;
            // A service that fails must cost no other its sandbox, which has its files.
            booting.wait().await;
            started
        }
    });
    let each = Vec::from_iter(each);
    booting.close();
    try_join_all(each).await
}

async fn start_sidecar(
    launcher: &Launcher,
    context: &CallContext,
    head: &Arc<ManagedSandbox>,
    name: &Name,
    SidecarPlan { spec, saved_files, .. }: &SidecarPlan,
    reattached: Option<Reattached>,
) -> Result<Arc<ManagedSandbox>> {
    let service = &head.spec.stack.services[name];
    let folder = head.persistence.as_ref().and_then(|persistence| persistence.folder_of_sidecar(name));
    let has_files = reattached.is_some() || folder.is_some_and(|folder| folder.exists());
    let request = StartRequest {
        id: reattached.as_ref().map_or_else(SandboxId::random, |reattached| Ok(reattached.id.clone()))?,
        spec,
        files: &InitialFiles {
            snapshot: saved_files.clone().filter(|_| !has_files),
            ..InitialFiles::default()
        },
        env: context.policy.env.with(&service.env).map_err(Error::invalid)?,
        origin: reattached
            .map_or(MachineOrigin::New, |reattached| MachineOrigin::Reattach(Box::new(reattached))),
        purpose: Purpose::Sidecar { head: head.clone(), service: name.clone() },
    };
    let (sidecar, _) = launcher.start(context, request).await?;
    for [from, to] in service.files.iter().filter(|_| saved_files.is_none()) {
        if !volumes::copy_across(&head.guest, from, &sidecar.guest, to, crate::wire::ImportMode::Overwrite)
            .await?
        {
            head.add_note(format!("the service `{name}` got nothing at {to}: the sandbox has no {from}"));
        }
    }
    Ok(sidecar)
}

/// Starts a service's process, and waits until it is healthy. `startup` is that of the service's image, if it has one.
async fn start_service(
    gate: &Gate,
    context: &CallContext,
    home: &Arc<Sandbox>,
    name: &Name,
    spec: &ServiceSpec,
    startup: Option<&Startup>,
) -> Result<ServiceInfo> {
    let line = line_of(spec, startup)
        .map_err(|cause| Error::invalid(format!("the command of the service `{name}`: {cause}")))?;
    let usual =
        startup.map_or(WORKDIR, |startup| if startup.folder.is_empty() { "/" } else { &startup.folder });
    let cwd = spec.cwd.as_deref().unwrap_or(usual);
    let role = ProcessRole::Service(name.clone());
    let admit = |line| gate.admit(context, Some(home.id()), Exec::new(home.id().clone().into(), line));
    if let Some(check) = spec.health.clone() {
        drop(admit(check).await?);
    }
    // A machine's snapshot has its services running, and its jobs done.
    let process = match home.processes.latest(&role).filter(|process| process.is_running() || spec.once) {
        Some(process) => process,
        None => {
            let permit = admit(line.clone()).await?;
            let env = spec.env.iter().collect();
            let command = wire::Command {
                pid: 0,
                line: line.to_string(),
                cwd: cwd.into(),
                env,
                stdio: StdioMode::Closed,
                modifier: wire::Modifier::default(),
            };
            let started = commands::start_long_lived(home, &permit, role, &line, command).await;
            started.map_err(|error| Error {
                message: format!("the service `{name}`: {}", error.message),
                ..error
            })?
        }
    };
    let is_server = startup.is_some_and(|startup| !startup.ports.is_empty() && spec.command.is_none())
        || !spec.publish.is_empty();
    let needs_any_port = is_server && spec.health.is_none();
    HealthCheck { name, spec, sandbox: home, process: &process, cwd, needs_any_port }
        .wait_until_healthy()
        .await?;

    let listening = home.guest.listening().await?;
    home.processes.newly_listening(listening.clone());
    let addresses = match startup {
        Some(_) => Vec::from_iter(listening.iter().map(|port| format!("{name}:{port}"))),
        None => Vec::new(),
    };
    let local = spec
        .port
        .filter(|_| startup.is_none())
        .into_iter()
        .chain(spec.publish.iter().map(|&[outer, _]| outer));
    Ok(ServiceInfo {
        name: name.clone(),
        addresses: addresses.into_iter().chain(local.map(|port| format!("localhost:{port}"))).collect(),
        sandbox_id: startup.map(|_| home.id().clone()),
        process_id: process.id,
    })
}

fn line_of(spec: &ServiceSpec, startup: Option<&Startup>) -> std::result::Result<CommandLine, String> {
    let of_image = |Startup { entry_point, arguments, .. }: &Startup| {
        let words = entry_point.iter().chain(spec.arguments.as_ref().unwrap_or(arguments));
        Vec::from_iter(words.map(|word| api::shell_word(word))).join(" ")
    };
    spec.command.clone().map_or_else(|| startup.map(of_image).unwrap_or_default().try_into(), Ok)
}
