//! Starts one sandbox: its machine, its files and its network, in that order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;

use super::autosave::Autosave;
use super::group::{GroupNetwork, Member};
use super::leftover::{self, LayerHold, LeftFiles, Leftover, LeftoverRecord, LeftoverState};
use super::managed::{Activity, ManagedSandbox};
use super::options::{BootOptions, MachineOrigin, Purpose, StartRequest, UserOptions};
use super::package_managers::PackageManagers;
use super::persistence::Persistence;
use super::reattach::Reattached;
use super::records::SandboxRecords;
use super::registry::{SandboxRegistry, Slot};
use super::{lower_layer, supervisor};
use crate::api::audit::Event;
use crate::api::{
    self, Created, Env, Isolation, Name, Result, RuntimeChoice, SandboxId, SandboxInfo, WORKDIR,
};
use crate::egress::presets::{PresetResolver, ResolvedPresets};
use crate::egress::{CertificateAuthority, DockerConnections, Egress, EgressOptions};
use crate::gate::{CallContext, Gate};
use crate::guest_client::GuestClient;
use crate::image::{Image, Template};
use crate::policy::network::{NetworkAccess, Phase};
use crate::runtime::{MachineSpec, Started, WorkspaceMount, WritableLayer};
use crate::sandbox::{
    Journal, ProcessListener, Recordings, Sandbox, SandboxSpec, SandboxState, SavedProcesses, StopReason,
    Workdir, deadlines, network,
};
use crate::snapshots::Snapshots;
use crate::templates::ResolvedSpec;
use crate::util::{blocking, timestamp};
use crate::wire::Channel;
use crate::working_copy::{HostFolders, InitialFiles, PreparedMount, WorkingCopy};
use crate::workspace::remotes::Remotes;

/// A machine that runs, and has no network yet.
struct Booted {
    started: Started<GuestClient>,
    mount: PreparedMount,
    /// The commands that the machine has already.
    processes: Option<SavedProcesses>,
    /// The machine has its files already, because it lies over a snapshot's shared lower layer or goes on in an earlier folder.
    is_filled: bool,
}

pub struct Launcher {
    pub gate: Arc<Gate>,
    pub registry: Arc<SandboxRegistry>,
    pub records: Arc<SandboxRecords>,
    pub snapshots: Arc<Snapshots>,
    pub recordings: Arc<Recordings>,
    pub folders: HostFolders,
    pub presets: PresetResolver,
    /// Takes each connection that a sandbox makes to its Docker Engine API.
    pub docker_connections: mpsc::UnboundedSender<(SandboxId, Channel)>,
}

impl Launcher {
    /// Starts a sandbox and hands it to its supervisor. A caller's own sandbox is left `Starting`, for its services to come up.
    pub fn start<'a>(
        &'a self,
        context: &'a CallContext,
        request: StartRequest<'a>,
    ) -> BoxFuture<'a, Result<(Arc<ManagedSandbox>, Created)>> {
        Box::pin(async move {
            let StartRequest { id, spec, files, env, origin, purpose } = request;
            let is_users = matches!(purpose, Purpose::User(_));
            let is_recovery = matches!(purpose, Purpose::Recovery(_));
            let options = BootOptions::of(context, purpose, files);
            let keeper = options
                .user
                .binding
                .as_ref()
                .and_then(|binding| binding.project_file_keeper(&context.project.folder));
            let request = context.with_approval_wait(options.approval_wait);
            let request = match request.with_project_file(keeper.map(Arc::new)) {
                // A stopped sandbox is started to be destroyed even if the config is broken.
                Err(_) if request.project_file.is_none() => request,
                request => request?,
            };
            let context = &CallContext { request, ..context.clone() };
            let continued =
                if let MachineOrigin::Continue(leftover) = &origin { Some(leftover.clone()) } else { None };
            let mut start =
                Start { launcher: self, context, id, spec, files, options, continued, warnings: Vec::new() };

            let slot = if is_recovery {
                self.registry.reserve(context, None, spec.runtime.name(), None)?
            } else {
                start.reserve(&origin).await?
            };
            let (booted, authority) = start.boot(origin).await?;
            if is_recovery {
                let workdir = start.write_files(&booted).await?;
                let (sandbox, created) = start.assemble(booted, env, workdir);
                sandbox.lifecycle.request_stop(StopReason::Recovered);
                return supervisor::spawn(&self.registry, sandbox.clone(), slot).map(|()| (sandbox, created));
            }
            let egress = start.prepare_proxy(&booted, authority).await?;
            let workdir = start.write_files(&booted).await?;
            let (reserved_ports, about_network) = match &start.options.container {
                Some(container) if !container.has_network => Default::default(),
                _ => network::connect(&booted.started.machine, egress, booted.started.reserves_ports).await?,
            };
            start.warnings.extend(about_network);
            let (sandbox, created) = start.assemble(booted, env, workdir);
            if !is_users {
                sandbox.lifecycle.advance(SandboxState::Running);
            }
            self.records.detached.complete(sandbox.id());
            supervisor::spawn(&self.registry, sandbox.clone(), slot)?;
            Ok((sandbox, Created { reserved_ports, ..created }))
        })
    }

    /// Reserves room for a new sandbox. A sandbox that has stopped counts against a quota too.
    pub async fn reserve(
        &self,
        context: &CallContext,
        name: Option<&Name>,
        runtime: RuntimeChoice,
    ) -> Result<Slot> {
        let stopped = if context.quota().is_some() {
            self.records.not_running(context).await?.len() + self.records.leftovers.stopped(context).len()
        } else {
            0
        };
        self.registry.reserve(context, name, runtime, Some(stopped))
    }

    /// Returns the registries that the host's package managers name for these presets.
    pub async fn find_registries(&self, context: &CallContext, reach: &NetworkAccess) -> ResolvedPresets {
        PackageManagers::new(&self.presets, context, None).find_in(context.policy.presets(reach), None).await
    }
}

/// One start, while it is under way.
struct Start<'a> {
    launcher: &'a Launcher,
    context: &'a CallContext,
    id: SandboxId,
    spec: &'a ResolvedSpec,
    files: &'a InitialFiles,
    options: BootOptions,
    /// The ended sandbox in whose folder this one goes on.
    continued: Option<Arc<Leftover>>,
    warnings: Vec<String>,
}

impl Start<'_> {
    async fn reserve(&self, origin: &MachineOrigin) -> Result<Slot> {
        let name = self.options.user.name.as_ref();
        let runtime = self.spec.runtime.name();
        match origin {
            MachineOrigin::New | MachineOrigin::Pool(_) => {
                self.launcher.reserve(self.context, name, runtime).await
            }
            MachineOrigin::Restart | MachineOrigin::Continue(_) => {
                self.launcher.registry.reserve(self.context, name, runtime, Some(0))
            }
            MachineOrigin::Reattach(_) => self.launcher.registry.reserve(self.context, name, runtime, None),
        }
    }

    /// Gets a running machine, and the certificate authority for its proxy.
    async fn boot(&mut self, origin: MachineOrigin) -> Result<(Booted, CertificateAuthority)> {
        let mount = self.prepare_mount().await?;
        // A machine that has had the sandbox's id may still be being removed.
        let machine_id = if matches!(origin, MachineOrigin::New) && !self.options.user.is_resumed {
            self.id.clone()
        } else {
            SandboxId::random()?
        };
        let warm = match origin {
            MachineOrigin::Reattach(reattached) => {
                let Reattached { started, processes, .. } = *reattached;
                return Ok((
                    Booted { started, mount, processes: Some(processes), is_filled: false },
                    CertificateAuthority::new(&self.id)?,
                ));
            }
            MachineOrigin::Pool(warm) => warm.and_then(|warm| warm.fit(self.spec, mount.workspace_mount())),
            MachineOrigin::New | MachineOrigin::Restart | MachineOrigin::Continue(_) => None,
        };
        if let Some((started, authority)) = warm {
            return Ok((Booted { started, mount, processes: None, is_filled: false }, authority));
        }
        let id = self.id.clone();
        let (authority, booted) = tokio::try_join!(
            blocking(move || CertificateAuthority::new(&id)),
            self.start_machine(machine_id, mount)
        )?;
        Ok((booted, authority))
    }

    async fn prepare_mount(&mut self) -> Result<PreparedMount> {
        let BootOptions { user, folder, .. } = &self.options;
        PreparedMount::prepare(
            self.spec,
            self.files,
            user.binding.as_ref(),
            folder.as_deref(),
            &mut self.warnings,
        )
        .await
    }

    /// Starts the machine, on a plain copy of the workspace if its overlay cannot be mounted.
    async fn start_machine(&mut self, machine_id: SandboxId, mut mount: PreparedMount) -> Result<Booted> {
        let memory = &self.launcher.snapshots.memory;
        let processes = self.files.resumed().map(|snapshot| memory.processes_of(snapshot)).transpose()?;
        let (started, is_filled) = match self.start_on(machine_id, &mount).await {
            Err(_) if mount.layers().is_some() && !self.spec.runtime.has_overlays() => {
                mount = self.prepare_mount().await?;
                self.start_on(SandboxId::random()?, &mount).await?
            }
            started => started?,
        };
        Ok(Booted {
            started: started.map(|machine| GuestClient::new(machine, self.spec.limits)),
            mount,
            processes,
            is_filled,
        })
    }

    fn left_files(&self) -> Option<LeftFiles> {
        self.continued.as_ref()?.record().files
    }

    /// Returns the machine, and whether it has its files already.
    async fn start_on(&self, mut machine_id: SandboxId, mount: &PreparedMount) -> Result<(Started, bool)> {
        let Self { launcher, spec, files, options, .. } = self;
        let saved = files.resumed().map(|snapshot| launcher.snapshots.memory.folder_of(snapshot));
        let jail = options.sidecar_of.as_ref().and_then(|(head, _)| head.guest.machine().jail());
        let beside = jail.zip(options.container.as_ref().map(|container| &container.setup));
        let start =
            async |id: &SandboxId, workspace_mount: WorkspaceMount<'_>, writable_layer: WritableLayer<'_>| {
                spec.runtime
                    .start(&MachineSpec {
                        workspace_mount,
                        saved: saved.as_deref(),
                        writable_layer,
                        beside,
                        ..spec.machine_spec(id)
                    })
                    .await
            };
        if let Some(left) = self.left_files() {
            let machine = MachineSpec {
                workspace_mount: left.workspace_mount(),
                writable_layer: left.writable_layer(),
                continued: Some(&left.folder),
                ..spec.machine_spec(&machine_id)
            };
            return Ok((spec.runtime.start(&machine).await?, true));
        }
        if options.folder.is_none()
            && let Some(layer) =
                lower_layer::for_fork(&launcher.folders.state, &launcher.snapshots.store, spec, files, mount)
                    .await?
        {
            match start(&machine_id, layer.workspace_mount(), WritableLayer::OverSharedLower(&layer.folder))
                .await
            {
                Ok(started) => return Ok((started, true)),
                // Not every file system can be under an overlay. If the fault is another, it comes again.
                Err(_) => machine_id = SandboxId::random()?,
            }
        }
        let writable_layer = match &options.folder {
            Some(folder) => WritableLayer::Persistent(folder),
            None if options.user.persistence.as_ref().and_then(Persistence::claims).is_some() => {
                WritableLayer::VolumeClaim(&self.id)
            }
            None => WritableLayer::Temporary,
        };
        Ok((start(&machine_id, mount.workspace_mount(), writable_layer).await?, false))
    }

    /// This comes before the files, because only a guest that is as its template made it may name that template's registries.
    async fn prepare_proxy(&self, booted: &Booted, authority: CertificateAuthority) -> Result<Arc<Egress>> {
        let Self { launcher, context, spec, options, .. } = self;
        let sidecars = Arc::new(GroupNetwork { group: options.group.clone(), member: self.member() });
        if let Some(((head, _), _)) = options.sidecar_of.as_ref().zip(options.container.as_ref()) {
            let of_head = head
                .guest
                .egress()
                .ok_or_else(|| api::Error::internal("a container's sandbox has no proxy"))?;
            return Ok(of_head.for_container(sidecars));
        }
        let guest = &booted.started.machine;
        let is_unmodified = booted.processes.is_none() && options.user.earlier.is_none() && !booted.is_filled;
        let reach = spec.reach(options.phase);
        let finder = PackageManagers::new(&launcher.presets, context, Some(spec));
        let presets = finder.find_with(context.policy.presets(&reach), is_unmodified.then_some(guest)).await;
        // Only a caller's own sandbox has a binding, so no set-up, replay or sidecar gets the user's SSH key.
        let remotes = options.user.binding.as_ref().map(|binding| Remotes::of(&binding.view));
        let proxy = EgressOptions {
            id: self.id.clone(),
            context: context.request.clone(),
            spool_folder: launcher.folders.state.0.clone(),
            secrets: context.secrets.clone(),
            remotes: remotes.unwrap_or_default(),
            gate: launcher.gate.clone(),
            reach,
            authority,
            presets,
            finder: Box::new(finder),
            has_users_home: spec.is_host_template(),
            sidecars,
        };
        Egress::new(proxy, guest.network_tasks().clone())
    }

    /// A template that names a `DOCKER_HOST` has an engine of its own, and a set-up has none.
    fn member(&self) -> Member {
        match (&self.options.sidecar_of, &self.spec.template) {
            (Some((_, Some(_))), _) => Member::Service,
            (Some(_), _) => Member::Container(self.id.clone()),
            (None, Template::Image(image)) if image.env.contains_key("DOCKER_HOST") => Member::Head(None),
            (None, _) => {
                let (id, connections) = (self.id.clone(), self.launcher.docker_connections.clone());
                // Nothing takes a connection while the daemon shuts down.
                let serve: DockerConnections =
                    Box::new(move |channel| drop(connections.send((id.clone(), channel))));
                Member::Head((self.options.phase == Phase::Agent).then_some(serve))
            }
        }
    }

    /// Sends the files that the machine lacks, and gives the workspace its host path.
    async fn write_files(&mut self, booted: &Booted) -> Result<Workdir> {
        let guest = &booted.started.machine;
        let store = &self.launcher.snapshots.store;
        self.warnings.extend(booted.started.warnings.iter().cloned());
        if !booted.is_filled {
            self.warnings.extend(self.files.restore_snapshot(store, guest, self.spec.basis.as_ref()).await?);
            if !booted.mount.has_folder_of(self.files) {
                self.files.send_top(store, guest).await?;
            }
            self.warnings.extend(self.files.mark_withheld(guest).await?);
        }
        self.files.name_dependencies(guest).await?;
        if let Some(left) = self.left_files().filter(|left| !left.dependencies.is_empty()) {
            guest.name_dependencies(left.dependencies).await?;
        }
        match &self.spec.workdir {
            Some(path) if self.spec.runtime.mounts_workdir() => {
                Ok(Workdir::Mounted(path.to_string_lossy().into()))
            }
            Some(path) => Workdir::link(guest, path).await,
            None => Ok(Workdir::Plain),
        }
    }

    fn describe(&self, isolation: Isolation) -> SandboxInfo {
        let UserOptions { name, binding, persistence, earlier, .. } = &self.options.user;
        SandboxInfo {
            sandbox_id: self.id.clone(),
            name: name.clone(),
            project: self.context.project_name(),
            template: self.spec.template_name.clone(),
            runtime: self.spec.runtime.name(),
            isolation,
            workspace: (self.files.origin())
                .or_else(|| Some(binding.as_ref()?.view.source.folder.to_string_lossy().into()))
                .or_else(|| self.continued.as_ref()?.record().info.workspace)
                .or_else(|| earlier.as_ref()?.workspace.clone()),
            created_at: earlier
                .as_ref()
                .map_or_else(|| timestamp(SystemTime::now()), |earlier| earlier.created_at.clone()),
            expires_in_seconds: self.spec.limits.ttl_seconds.get(),
            state: api::State::Running,
            persistent: persistence.is_some(),
            service_of: self.options.sidecar_of.as_ref().map(|(head, _)| head.id().clone()),
            usage: None,
        }
    }

    fn warn_about_paths(&mut self, info: &SandboxInfo, workdir: &Workdir) {
        if let Template::Host(view) = &self.spec.template {
            self.warnings.extend(view.warnings.iter().cloned());
        }
        if let Some(folder) = info.workspace.as_ref().filter(|folder| *folder != workdir.path()) {
            self.warnings.push(format!(
                "the project is only at {WORKDIR}, because the sandbox has another use for {folder}"
            ));
        }
    }

    fn image(&self) -> Option<Arc<Image>> {
        if let Template::Image(configured) = &self.spec.template {
            Some(configured.image.clone())
        } else {
            None
        }
    }

    /// Begins the recording, and puts the start in the audit log.
    fn open_journal(&mut self, info: &SandboxInfo, spec: &SandboxSpec) -> Journal {
        let gate = self.launcher.gate.clone();
        for env in spec.stack.services.values().map(|service| &service.env).chain([&spec.env]) {
            gate.audit_log.redactor.learn_env(&info.project, env);
        }
        let begin = || self.launcher.recordings.begin(&self.context.policy, info, spec, self.files);
        let recorder = self.options.is_recorded.then(begin).transpose().unwrap_or_else(|error| {
            self.warnings.push(format!("this sandbox cannot be replayed: {}", error.message));
            None
        });
        let journal = Journal { id: self.id.clone(), creator: self.context.request.clone(), gate, recorder };
        journal.note(Event::Started {
            runtime: info.runtime,
            isolation: info.isolation,
            template: info.template.clone(),
            image: self.image().map(|image| image.id.clone()),
        });
        journal
    }

    /// Returns where the machine's files are, if they can outlast it.
    fn describe_files(&self, Booted { started, mount, is_filled, .. }: &Booted) -> Option<LeftFiles> {
        let shared =
            self.files.shared.as_ref().filter(|_| *is_filled).and_then(|shared| shared.lower_layer.get());
        let layers = shared.map_or(mount.layers(), |shared| shared.dependencies.as_ref());
        let dependencies = self.files.dependencies.as_ref();
        Some(LeftFiles {
            folder: started.machine.machine().folder()?.into(),
            layers: layers.map(|layers| layers.paths().into()).unwrap_or_default(),
            shared_lower: shared.map(|shared| shared.folder.clone()),
            base_layers: Vec::new(),
            dependencies: dependencies.map(|found| found.paths.clone()).unwrap_or_default(),
            dependencies_at: dependencies.filter(|_| mount.layers().is_some()).map(|found| found.at),
            boot: leftover::boot_id(),
        })
    }

    fn new_leftover(
        &self,
        info: &SandboxInfo,
        spec: &SandboxSpec,
        booted: &Booted,
        holds: Vec<LayerHold>,
    ) -> Arc<Leftover> {
        let record = LeftoverRecord {
            info: info.clone(),
            spec: spec.without_secrets(),
            project_identity: self.context.project_identity(),
            agent: self.context.agent.clone(),
            is_bound: self.options.user.binding.is_some(),
            has_other_files: false,
            is_retired: false,
            superseded: Vec::new(),
            state: LeftoverState::Running,
            files: self.describe_files(booted),
        };
        let leftover = self.launcher.records.leftovers.add(record, holds);
        if let Some(binding) = &self.options.user.binding {
            leftover.begin_with(
                binding,
                booted.mount.layers().filter(|_| booted.mount.has_folder_of(self.files)),
            );
        }
        leftover
    }

    /// Returns what the sandbox's files lie over. Each part stays on disk for as long as it is held.
    fn lower_layers(&self, mount: &PreparedMount) -> Vec<LayerHold> {
        let workspace = mount.layers().map(|layers| Arc::new(layers.clone()) as LayerHold);
        let others = [
            self.image().map(|image| image as LayerHold),
            self.files.shared.clone().map(|shared| shared as LayerHold),
        ];
        others.into_iter().flatten().chain(workspace).collect()
    }

    /// Makes a sandbox of the machine. Nothing here can fail or be cancelled.
    fn assemble(mut self, booted: Booted, env: Env, workdir: Workdir) -> (Arc<ManagedSandbox>, Created) {
        let info = self.describe(booted.started.isolation);
        let spec = SandboxSpec::new(self.spec, env, std::mem::take(&mut self.options.user.stack));
        self.warn_about_paths(&info, &workdir);
        let journal = self.open_journal(&info, &spec);
        let lower_layers = self.lower_layers(&booted.mount);
        let leftover = self.continued.clone().or_else(|| {
            self.options.has_leftover.then(|| self.new_leftover(&info, &spec, &booted, lower_layers.clone()))
        });
        let left_files = self.left_files();
        let Booted { started: Started { machine: guest, isolation, limits, .. }, mount, processes, .. } =
            booted;
        let Self { launcher, context, id, files, options, warnings, .. } = self;
        let BootOptions { user, sidecar_of, group, owner, is_reattachable, .. } = options;
        let (head, service) = sidecar_of.unzip();
        let service = service.flatten();
        let reattach = (is_reattachable && guest.machine().address().is_some())
            .then(|| Arc::new(launcher.records.detached.file_for(&id, service.clone())));

        let mut sandbox = Sandbox::new(info, spec, Arc::new(guest), journal);
        sandbox.workdir = workdir;
        (sandbox.agent, sandbox.project_identity) = match leftover.as_ref().map(|leftover| leftover.record())
        {
            Some(record) => (record.agent, record.project_identity),
            None => (context.agent.clone(), context.project_identity()),
        };
        sandbox.dependencies_at =
            (files.dependencies.as_ref().filter(|_| mount.layers().is_some()).map(|found| found.at))
                .or_else(|| left_files.as_ref()?.dependencies_at);
        sandbox.working_copy = user.binding.map(|binding| {
            WorkingCopy::new(context, launcher.folders.clone(), sandbox.files.clone(), binding, mount)
        });
        sandbox.process_listener = reattach
            .clone()
            .map(|file| Box::new(move |sandbox: &Sandbox| file.update(sandbox)) as ProcessListener);
        let sandbox = Arc::new(sandbox);
        match (service, &head) {
            (Some(service), _) => group.add_sidecar(service, &sandbox),
            (None, Some(head)) => group.add_container(head, &sandbox),
            (None, None) => {}
        }
        if let Some(processes) = processes {
            deadlines::resume_commands(&sandbox, processes);
        }
        sandbox.processes_changed();

        let created = Created {
            sandbox_id: id,
            runtime: sandbox.info.runtime,
            isolation,
            workdir: sandbox.workdir.path().into(),
            limits,
            services: Vec::new(),
            urls: BTreeMap::new(),
            reserved_ports: Vec::new(),
            warnings,
        };
        let has_copy =
            sandbox.working_copy.as_ref().is_some_and(|copy| copy.mode == api::WorkspaceMode::Copy);
        // The next daemon learns from this record that the sandbox has died with this one.
        if let Some(leftover) =
            leftover.as_ref().filter(|_| has_copy && reattach.is_none() && left_files.is_none())
            && let Err(error) = leftover.update(|_| {})
        {
            tracing::warn!(sandbox = %sandbox.id(), %error, "the end of this sandbox may not be on record");
        }
        let managed = ManagedSandbox {
            leftovers: launcher.records.leftovers.clone(),
            started_by: context.without_progress(),
            autosave: (user.persistence.is_none() && has_copy)
                .then(|| Autosave::new(sandbox.clone(), launcher.snapshots.store.clone(), leftover.clone())),
            leftover,
            sandbox,
            owner,
            group,
            head: head.as_ref().map(Arc::downgrade),
            volumes: user.volumes,
            persistence: user.persistence,
            reattach,
            snapshots: launcher.snapshots.clone(),
            activity: Activity::default(),
            _lower_layers: lower_layers,
        };
        (Arc::new(managed), created)
    }
}
