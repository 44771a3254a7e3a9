//! Starting one sandbox: its machine, its files and its network, in that order.

use std::path::PathBuf;
use std::sync::Arc;

use super::content::Content;
use super::guest::Guest;
use super::journal::Journal;
use super::lasting::Lasting;
use super::makeup::Makeup;
use super::placeholders::Placeholders;
use super::pool::Warm;
use super::recording::{Beginning, Recorder};
use super::sandbox::{Origin, Sandbox};
use super::session::SessionId;
use super::stack::{Household, Outlook};
use super::tether::{self, Adopted};
use super::volumes::Attached;
use super::work::{Seating, Tie, Work};
use super::workdir::Workdir;
use super::{Context, Service, network, snapshots, timestamp};
use crate::api::audit::Event;
use crate::api::{
    Allowance, Created, Env, Limits, Name, Result, SandboxId, SandboxInfo, SnapshotId, Stack, State, WORKDIR,
};
use crate::egress::Authority;
use crate::gate::Patience;
use crate::image::Template;
use crate::policy::network::{Phase, Reach};
use crate::runtime::{Footing, Runtime, Seat, Spec, Started};
use crate::store::{Basis, SnapshotRecord};
use crate::util::blocking;

/// What a sandbox shares with those that run its set-up.
#[derive(Clone)]
pub struct Blueprint {
    pub runtime: Arc<dyn Runtime>,
    pub template: Template,
    pub template_name: String,
    /// The user named the template's image, and not just a pattern that a caller's choice fits.
    pub is_users_choice: bool,
    pub basis: Option<Basis>,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
    /// Those of them that the user has just approved.
    pub granted: Vec<Allowance>,
    /// The host path of its workspace, if a sandbox can have a folder there.
    pub workdir: Option<PathBuf>,
}

/// What is one sandbox's own.
pub struct Particulars {
    pub id: SandboxId,
    pub name: Option<Name>,
    pub owner: Option<SessionId>,
    pub phase: Phase,
    pub env: Env,
    /// That of whatever it sends out.
    pub patience: Patience,
    pub is_recorded: bool,
    pub tie: Option<Tie>,
    pub stack: Stack,
    pub volumes: Option<Attached>,
    pub lasting: Option<Lasting>,
    /// Where its files outlive it.
    pub folder: Option<PathBuf>,
    /// What it was in an earlier life.
    pub earlier: Option<SandboxInfo>,
    /// The sandbox that it runs a service for, and that service.
    pub serves: Option<(Arc<Sandbox>, Name)>,
    /// A machine that is running already, under its id.
    pub warm: Option<Warm>,
    /// Its own machine, which an earlier daemon left.
    pub adopted: Option<Adopted>,
    /// A later daemon is to take it over, if its machine is still there.
    pub is_tethered: bool,
    /// Another machine has had its id, and may still be being swept up.
    pub is_id_spent: bool,
}

impl Particulars {
    pub fn new(id: SandboxId, env: Env, patience: Patience) -> Self {
        Self {
            id,
            env,
            patience,
            name: None,
            owner: None,
            phase: Phase::Agent,
            is_recorded: false,
            tie: None,
            stack: Stack::default(),
            volumes: None,
            lasting: None,
            folder: None,
            earlier: None,
            serves: None,
            warm: None,
            adopted: None,
            is_tethered: false,
            is_id_spent: false,
        }
    }
}

impl Blueprint {
    pub fn reach(&self, phase: Phase) -> Reach {
        // What the user's own set-up may reach is not for a caller to ask about.
        let granted = if phase == Phase::Agent { self.granted.clone() } else { Vec::new() };
        Reach { phase, only: self.allow_hosts.clone(), granted, ..Reach::default() }
    }

    /// A guest that is as the template makes it, and no sandbox. It ends when it is dropped.
    pub async fn pristine_guest(&self) -> Result<Guest> {
        Ok(Guest::new(self.runtime.start(&self.spec(&SandboxId::random()?)).await?.machine))
    }

    /// For an empty one.
    pub fn spec<'a>(&'a self, id: &'a SandboxId) -> Spec<'a> {
        Spec {
            id,
            template: &self.template,
            limits: self.limits,
            seat: Seat::Empty,
            workdir: self.workdir.as_deref(),
            saved: None,
            footing: Footing::Usual,
        }
    }

    fn makeup(&self, env: Env, stack: Stack) -> Makeup {
        let Self { template_name, basis, runtime, limits, allow_hosts, .. } = self;
        let (template, basis, allow_hosts) = (template_name.clone(), basis.clone(), allow_hosts.clone());
        Makeup { template, basis, runtime: runtime.name(), limits: *limits, allow_hosts, env, stack }
    }
}

impl Service {
    pub(super) async fn boot(
        &self,
        context: &Context,
        blueprint: &Blueprint,
        mut own: Particulars,
        content: &Content,
    ) -> Result<(Arc<Sandbox>, Created)> {
        let Blueprint { runtime, template, template_name, limits, basis, .. } = blueprint;
        let (asker, project) = (context.with(own.patience), context.project_name());
        let slot = match own.earlier.is_some() || own.adopted.is_some() {
            true => self.registry.reserve(
                context,
                own.name.as_ref(),
                runtime.name(),
                own.adopted.is_none().then_some(0),
            )?,
            false => self.reserve(context, own.name.as_ref(), runtime.name()).await?,
        };
        let mut warnings = Vec::new();
        let is_persistent = own.folder.is_some();
        let mut seating =
            Seating::prepare(blueprint, content, own.tie.as_ref(), is_persistent, &mut warnings).await?;
        let mut processes =
            content.resumed().map(|snapshot| self.machines.processes_of(snapshot)).transpose()?;
        let warm = own.warm.take().and_then(|warm| warm.fit(blueprint, seating.seat()));
        let (authority, (started, is_moulded)) = match (own.adopted.take(), warm) {
            (Some(adopted), _) => {
                processes = Some(adopted.processes);
                (Authority::new(&own.id)?, (adopted.started, false))
            }
            (_, Some((started, authority))) => (authority, (started, false)),
            _ => {
                let id = own.id.clone();
                tokio::try_join!(
                    blocking(move || Authority::new(&id)),
                    self.start_machine(blueprint, &mut own, content, &mut seating, &mut warnings)
                )?
            }
        };

        let Particulars {
            id,
            name,
            owner,
            phase,
            env,
            is_recorded,
            tie,
            stack,
            volumes,
            lasting,
            earlier,
            serves,
            is_tethered,
            ..
        } = own;
        let household = serves
            .as_ref()
            .map_or_else(|| Household::of(stack.clone()), |(head, _)| head.origin.household.clone());
        let outlook = Outlook { household: household.clone(), is_head: serves.is_none() };
        let (guest, as_its_own) = (started.machine, Context { asker: asker.clone(), ..context.clone() });
        let is_pristine = processes.is_none() && earlier.is_none() && !is_moulded;
        let egress = self
            .egress_for(&as_its_own, blueprint, (&id, phase, outlook, authority), &guest, is_pristine)
            .await?;
        let of_content = match is_moulded {
            true => Vec::new(),
            false => {
                content.fill(&guest, basis.as_ref(), &self.store, seating.has_folder_of(content)).await?
            }
        };
        content.name_dependencies(&guest).await?;
        let workdir = match &blueprint.workdir {
            Some(path) if runtime.mounts_workdir() => Workdir::Mounted(path.to_string_lossy().into()),
            Some(path) => Workdir::link(&guest, path).await?,
            None => Workdir::Plain,
        };
        let (reserved_ports, of_network) = network::hook_up(&guest, egress, started.reserves_ports).await?;

        let info = SandboxInfo {
            sandbox_id: id.clone(),
            name,
            project,
            template: template_name.clone(),
            runtime: runtime.name(),
            isolation: started.isolation,
            workspace: (content.origin())
                .or_else(|| Some(tie.as_ref()?.view.source.folder.to_string_lossy().into()))
                .or_else(|| earlier.as_ref()?.workspace.clone()),
            created_at: earlier.map_or_else(timestamp, |earlier| earlier.created_at),
            expires_in_seconds: limits.ttl_seconds.get(),
            state: State::Running,
            persistent: lasting.is_some(),
            service_of: serves.as_ref().map(|(head, _)| head.id().clone()),
            usage: None,
        };
        let makeup = blueprint.makeup(env, stack);
        for env in makeup.stack.services.values().map(|service| &service.env).chain([&makeup.env]) {
            self.gate.ledger.redactor.learn_env(&info.project, env);
        }
        warnings.extend([started.warnings, of_content, of_network].concat());
        if let Template::Host(view) = template {
            warnings.extend(view.warnings.iter().cloned());
        }
        if let Some(folder) = info.workspace.as_ref().filter(|folder| *folder != workdir.path()) {
            warnings.push(format!(
                "the project is only at {WORKDIR}, because the sandbox has another use for {folder}"
            ));
        }
        let is_recorded = is_recorded && context.policy.replay_days > 0;
        let recorder =
            is_recorded.then(|| self.begin_recording(context, &info, &makeup, content)).transpose();
        let recorder = recorder.unwrap_or_else(|error| {
            warnings.push(format!("this sandbox cannot be replayed: {}", error.message));
            None
        });
        let journal = Journal { id: id.clone(), asker, gate: self.gate.clone(), recorder };
        let image = if let Template::Image(fitted) = template { Some(fitted.image.clone()) } else { None };
        journal.note(Event::Started {
            runtime: runtime.name(),
            isolation: started.isolation,
            template: template_name.clone(),
            image: image.as_ref().map(|image| image.id.clone()),
        });
        let service = serves.map(|(_, service)| service);
        let tether =
            (is_tethered && guest.machine().berth().is_some()).then(|| self.tethers.tie(service.clone()));
        let origin = Origin {
            tether,
            owner,
            makeup,
            household,
            volumes,
            lasting,
            workdir: workdir.clone(),
            dependencies_at: content
                .dependencies
                .as_ref()
                .filter(|_| seating.layers().is_some())
                .map(|found| found.at),
            _layers: seating.layers().cloned(),
            _image: image,
            _shared: content.shared.clone(),
        };
        let work = tie.map(|tie| Work::new(self, context, tie, seating));
        let sandbox = Arc::new(Sandbox::new(info, origin, guest, journal, work));
        sandbox.origin.household.admit(&sandbox, service);
        processes.into_iter().for_each(|processes| processes.hand_to(&sandbox));
        tether::note_processes(&sandbox);
        self.complete_adoption(&id);
        self.registry.insert(sandbox.clone(), slot)?;
        let created = Created {
            sandbox_id: id,
            runtime: runtime.name(),
            isolation: started.isolation,
            workdir: workdir.path().into(),
            limits: started.limits,
            services: Vec::new(),
            urls: Default::default(),
            reserved_ports,
            warnings,
        };
        Ok((sandbox, created))
    }

    /// Starts the machine, on a plain copy of the workspace if its overlay cannot be mounted.
    async fn start_machine(
        &self,
        blueprint: &Blueprint,
        own: &mut Particulars,
        content: &Content,
        seating: &mut Seating,
        warnings: &mut Vec<String>,
    ) -> Result<(Started<Guest>, bool)> {
        match self.start_on(blueprint, own, content, seating).await {
            Err(_) if seating.layers().is_some() && !blueprint.runtime.has_overlays() => {
                *seating = Seating::prepare(blueprint, content, own.tie.as_ref(), false, warnings).await?;
                own.is_id_spent = true;
                self.start_on(blueprint, own, content, seating).await
            }
            started => started,
        }
    }

    /// Returns the machine, and whether it has its content already because it lies over a snapshot's unpacked files.
    async fn start_on(
        &self,
        blueprint: &Blueprint,
        own: &Particulars,
        content: &Content,
        seating: &Seating,
    ) -> Result<(Started<Guest>, bool)> {
        let seat = seating.seat();
        let saved = content.resumed().map(|snapshot| self.machines.folder_of(snapshot));
        let spec = |id, footing| Spec { seat, saved: saved.as_deref(), footing, ..blueprint.spec(id) };
        let other_id = SandboxId::random()?;
        let mut id = if own.is_id_spent { &other_id } else { &own.id };
        if own.folder.is_none()
            && let Some(mould) = self.mould_for(blueprint, content, seating).await?
        {
            match blueprint
                .runtime
                .start(&Spec { seat: mould.seat(), ..spec(id, Footing::Over(&mould.folder)) })
                .await
            {
                Ok(started) => return Ok((started.map(Guest::new), true)),
                // Not every file system can be under an overlay. If the fault is another, it comes again.
                Err(_) => id = &other_id,
            }
        }
        let footing = match &own.folder {
            Some(folder) => Footing::Lasting(folder),
            None if own.lasting.as_ref().is_some_and(Lasting::has_claim) => Footing::Claimed(&own.id),
            None => Footing::Usual,
        };
        Ok((blueprint.runtime.start(&spec(id, footing)).await?.map(Guest::new), false))
    }

    fn begin_recording(
        &self,
        context: &Context,
        info: &SandboxInfo,
        makeup: &Makeup,
        content: &Content,
    ) -> Result<Recorder> {
        let original = content.snapshot.as_ref().map(|record| record.info.snapshot_id.clone());
        let dependencies_at = content.dependencies.as_ref().map(|found| found.at);
        let record = SnapshotRecord { dependencies_at, ..snapshots::record_of(info, None)? };
        let folder = content.folder().map(|folder| self.recordings.start_for(record, &folder.tree));
        let placeholders =
            Placeholders::new(self.gate.ledger.clone(), info.project.clone(), &context.policy)?;
        let beginning = Beginning {
            placeholder: Some(placeholders.prefix.clone()),
            project: info.project.clone(),
            name: info.name.clone(),
            makeup: makeup.clone(),
            snapshot: original.as_ref().map(|_| SnapshotId::random()).transpose()?,
            folder: folder.as_ref().map(|(record, _)| record.info.snapshot_id.clone()),
            withheld: content.withheld.clone(),
        };
        self.recordings.begin(&info.sandbox_id, &beginning, placeholders, original, folder)
    }
}
