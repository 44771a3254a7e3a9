//! A sandbox's services: processes in it, and for those with an image, sidecars.
//!
//! A sidecar is a sandbox like any other, on the same runtime and with the same limits. It has no network but
//! its [`Household`], and lives as long as the sandbox that it serves.

mod health;
mod household;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::time::Instant;

use self::health::Patient;
pub use self::household::{Household, Outlook};
use super::boot::{Blueprint, Particulars};
use super::content::Content;
use super::processes::Role;
use super::sandbox::Sandbox;
use super::tether::Adopted;
use super::{Context, Service, commands, volumes};
use crate::api::{
    self, CommandLine, Error, Exec, Name, Progress, Result, SandboxId, ServiceInfo, ServiceSpec, SnapshotId,
    Stack, WORKDIR,
};
use crate::image::{Fitted, Recipe, Startup, Template};
use crate::store::{Basis, SnapshotRecord};
use crate::util::{BackgroundTasks, blocking};
use crate::wire::{self, Plumbing};

/// Where there is only one user, a server can neither leave root nor, as databases insist, do without leaving it.
const STAND_IN_FOR_ROOT: &str = "1000";

/// For each service that has an image.
pub type Plans = BTreeMap<Name, Plan>;

pub struct Plan {
    blueprint: Blueprint,
    startup: Startup,
    /// Its files, if it has had a life before.
    part: Option<SnapshotRecord>,
}

impl Plan {
    /// As for its first start.
    pub fn start_afresh(&mut self) {
        self.part = None;
    }
}

fn declared_ports(spec: &ServiceSpec) -> Vec<u16> {
    spec.port.into_iter().chain(spec.publish.iter().map(|&[_, own]| own)).map(Into::into).collect()
}

impl Service {
    /// Makes the services' images ready. They must have passed the gate. `earlier` is the snapshot to go on from.
    pub(super) async fn draw_sidecars(
        self: &Arc<Self>,
        context: &Context,
        Blueprint { runtime, limits, .. }: &Blueprint,
        stack: &Stack,
        earlier: Option<SnapshotId>,
        deadline: Option<Instant>,
    ) -> Result<Plans> {
        let (store, mut plans) = (self.store.clone(), Plans::new());
        let parts = match earlier.filter(|_| stack.images().next().is_some()) {
            Some(id) => blocking(move || Ok(store.parts_of(&id)?)).await?,
            None => Vec::new(),
        };
        for (name, spec, image) in stack.images() {
            let mut recipe = Recipe { user: spec.user.clone(), ..Recipe::of_image(image.clone()) };
            let part =
                parts.iter().find(|part| part.label == **name && part.record.info.template == recipe.name);
            let part = part.map(|part| part.record.clone());
            let basis = part.as_ref().and_then(|part| part.basis.as_ref());
            let image =
                self.provide(context, &recipe, basis.map(|basis| &basis.image), runtime, deadline).await?;
            let user = recipe.user.as_deref().unwrap_or(&image.user).split(':').next();
            if let Some(basis) = basis {
                recipe.user = basis.user.clone();
            } else if runtime.has_one_user() && matches!(user, Some("" | "0" | "root")) {
                recipe.user = Some(STAND_IN_FOR_ROOT.into());
            }
            let startup = image.startup.clone();
            let blueprint = Blueprint {
                basis: Some(Basis {
                    image: image.id.clone(),
                    user: recipe.user.clone(),
                    env: recipe.env.clone(),
                }),
                template: Template::Image(Fitted::new(image, &recipe)),
                template_name: recipe.name,
                runtime: runtime.clone(),
                is_users_choice: false,
                limits: *limits,
                allow_hosts: Some(Vec::new()),
                granted: Vec::new(),
                workdir: None,
            };
            plans.insert(name.clone(), Plan { blueprint, startup, part });
        }
        Ok(plans)
    }

    /// Starts each once those before it are healthy, and returns when all are.
    pub(super) async fn start_services(
        &self,
        context: &Context,
        sandbox: &Arc<Sandbox>,
        plans: &Plans,
        mut adopted: BTreeMap<Name, Adopted>,
    ) -> Result<Vec<ServiceInfo>> {
        let (healthy, booting) = (&watch::Sender::new(Vec::new()), &BackgroundTasks::default());
        let each = sandbox.origin.makeup.stack.services.iter().map(|(name, spec)| {
            let (boot, adopted) = (booting.token(), adopted.remove(name));
            let start = async move {
                let plan = plans.get(name);
                let home = match plan {
                    Some(plan) => self.start_sidecar(context, sandbox, (name, spec), plan, adopted).await?,
                    None => sandbox.clone(),
                };
                drop(boot);
                let _ = healthy
                    .subscribe()
                    .wait_for(|healthy| spec.after.iter().all(|other| healthy.contains(&other)))
                    .await;
                let what = format!("starting the service `{name}`");
                let _ = context.progress.try_send(Progress::Step { what, done: 0, total: 0 });
                let info =
                    self.start_service(context, &home, (name, spec), plan.map(|plan| &plan.startup)).await?;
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
        &self,
        context: &Context,
        head: &Arc<Sandbox>,
        (name, spec): (&Name, &ServiceSpec),
        Plan { blueprint, part, .. }: &Plan,
        adopted: Option<Adopted>,
    ) -> Result<Arc<Sandbox>> {
        let folder = head.origin.lasting.as_ref().and_then(|lasting| lasting.folder_of(Some(name)));
        let is_kept = adopted.is_some() || folder.as_ref().is_some_and(|folder| folder.exists());
        let id = adopted.as_ref().map_or_else(SandboxId::random, |adopted| Ok(adopted.id.clone()))?;
        let content = Content { snapshot: part.clone().filter(|_| !is_kept), ..Content::default() };
        let env = context.policy.env.with(&spec.env).map_err(Error::invalid)?;
        let own = Particulars {
            serves: Some((head.clone(), name.clone())),
            folder,
            adopted,
            is_tethered: head.origin.tether.is_some(),
            ..Particulars::new(id, env, head.journal.asker.patience)
        };
        let (sidecar, _) = self.boot(context, blueprint, own, &content).await?;
        for [from, to] in spec.files.iter().filter(|_| part.is_none()) {
            if !volumes::copy_across(head, from, &sidecar, to).await? {
                head.remark(format!("the service `{name}` got nothing at {to}: the sandbox has no {from}"));
            }
        }
        Ok(sidecar)
    }

    /// `startup` is its image's, if it has one.
    async fn start_service(
        &self,
        context: &Context,
        home: &Arc<Sandbox>,
        (name, spec): (&Name, &ServiceSpec),
        startup: Option<&Startup>,
    ) -> Result<ServiceInfo> {
        let line = line_of(spec, startup)
            .map_err(|cause| Error::invalid(format!("the command of the service `{name}`: {cause}")))?;
        let usual =
            startup.map_or(WORKDIR, |startup| if startup.folder.is_empty() { "/" } else { &startup.folder });
        let (cwd, role) = (spec.cwd.as_deref().unwrap_or(usual), Role::Service(name.clone()));
        let admit =
            |line| self.gate.admit(context, Some(home.id()), Exec::new(home.id().clone().into(), line));
        if let Some(check) = spec.health.clone() {
            drop(admit(check).await?);
        }
        // A machine's snapshot has its services running, and its jobs done.
        let process = match home.processes.latest(&role).filter(|process| process.is_running() || spec.once) {
            Some(process) => process,
            None => {
                let (permit, env) = (admit(line.clone()).await?, spec.env.iter().collect());
                let command = wire::Command {
                    pid: 0,
                    line: line.to_string(),
                    cwd: cwd.into(),
                    env,
                    plumbing: Plumbing::Closed,
                };
                let started = commands::station(home, &permit, (role, &line), command).await;
                started.map_err(|error| Error {
                    message: format!("the service `{name}`: {}", error.message),
                    ..error
                })?
            }
        };
        let is_server = startup.is_some_and(|startup| !startup.ports.is_empty() && spec.command.is_none())
            || !spec.publish.is_empty();
        let needs_any_port = is_server && spec.health.is_none();
        Patient { name, spec, sandbox: home, process: &process, cwd, needs_any_port }.recover().await?;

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
}

fn line_of(spec: &ServiceSpec, startup: Option<&Startup>) -> std::result::Result<CommandLine, String> {
    let of_image = |Startup { entry_point, arguments, .. }: &Startup| {
        let words = entry_point.iter().chain(spec.arguments.as_ref().unwrap_or(arguments));
        Vec::from_iter(words.map(|word| api::shell_word(word))).join(" ")
    };
    spec.command.clone().map_or_else(|| startup.map(of_image).unwrap_or_default().try_into(), Ok)
}
