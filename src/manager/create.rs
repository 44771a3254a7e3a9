//! `create`: from a request to a sandbox that is ready for its first command.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use futures_util::future::BoxFuture;

use super::finder::SandboxFinder;
use super::inputs::{self, CreateInputs, CreateMode};
use super::leftover::Leftover;
use super::managed::{ManagedSandbox, StopOnDrop};
use super::options::{MachineOrigin, Purpose, StartRequest, UserOptions};
use super::persistence::{Backing, Persistence};
use super::pool::{Pool, Reservation};
use super::recover::{FoundSandbox, RestartFor};
use super::resolve::{Preferences, Resolver};
use super::resume::{self, Resumption};
use super::services::{self, SidecarPlans};
use super::setup::SetupCache;
use super::setup_run::SetupStage;
use super::start::Launcher;
use super::storage::StorageQuota;
use super::{checkpoint, expose, files};
use crate::api::{
    Code, Create, Created, Env, Error, Expose, Reference, Result, SandboxId, Volumes, WorkspaceMode,
};
use crate::gate::{CallContext, CreatePlan, Permit};
use crate::image::Template;
use crate::policy::network::Phase;
use crate::sandbox::{SandboxState, StopReason};
use crate::snapshots::{AttachedVolumes, ExistingFolder, RestoreScope};
use crate::store::StoredKind;
use crate::templates::{ResolvedSpec, resolve};
use crate::working_copy::{InitialFiles, RescuedEdits, WorkspaceBinding, rescue};

pub struct Creator {
    pub resolver: Arc<Resolver>,
    pub finder: SandboxFinder,
    pub setups: Arc<SetupCache>,
    pub storage: StorageQuota,
    pub pool: Pool,
}

impl Creator {
    pub async fn create(
        &self,
        context: &CallContext,
        mut request: Create,
        mode: CreateMode,
    ) -> Result<Created> {
        let resumption = Resumption::for_create(&self.finder, context, &mut request).await?;
        let mut created = self.create_or_resume(context, request, mode, resumption).await?;
        if mode == CreateMode::Full {
            created.warnings.extend(resume::announce_kept_work(&self.resolver.launcher, context).await);
        }
        Ok(created)
    }

    /// Returns the sandbox that a call names, running.
    pub fn find_or_resume<'a>(
        &'a self,
        context: &'a CallContext,
        reference: &'a Reference,
    ) -> BoxFuture<'a, Result<Arc<ManagedSandbox>>> {
        Box::pin(async move {
            let leftover = match self.finder.look_for(context, reference).await? {
                FoundSandbox::Live(sandbox) => return Ok(sandbox),
                FoundSandbox::Stored(record) => {
                    return self.finder.restart(context, &record.info, RestartFor::Use).await;
                }
                FoundSandbox::Ended(leftover, _) => leftover,
            };
            let mut notes = Vec::new();
            if let Some(resumption) = Resumption::begin(&self.resolver.launcher, leftover).await? {
                let context = context.in_project(&resumption.record.info.project)?;
                let resume = self.create_or_resume(
                    &context,
                    resumption.request(&context),
                    CreateMode::Full,
                    Some(resumption),
                );
                let failed = |error: Error| Error {
                    message: format!("the sandbox had ended, and cannot be resumed: {}", error.message),
                    ..error
                };
                notes = resume.await.map_err(failed)?.warnings;
            }
            let sandbox = self.finder.find(context, reference).await?;
            notes.into_iter().for_each(|note| sandbox.add_note(note));
            Ok(sandbox)
        })
    }

    /// Looks up what the request names, takes it through the gate, and builds the sandbox.
    fn create_or_resume<'a>(
        &'a self,
        context: &'a CallContext,
        mut request: Create,
        mode: CreateMode,
        resumption: Option<Resumption>,
    ) -> BoxFuture<'a, Result<Created>> {
        Box::pin(async move {
            let Launcher { gate, snapshots, folders, .. } = &*self.resolver.launcher;
            let resumed = resumption.as_ref().map(Resumption::snapshot).transpose()?;
            let inputs = inputs::look_up(snapshots, folders, context, &mut request, mode, resumed).await;
            if mode == CreateMode::Full && !context.policy.volumes.is_empty() {
                let own = request.volumes.replace(context.policy.volumes.clone());
                request.volumes.get_or_insert_default().extend(own.into_iter().flatten());
            }
            let deadline = context.prepare_deadline();
            let found = inputs.as_ref().ok();
            let template = found.map(|inputs| (&inputs.recipe, &inputs.stack));
            let plan = self
                .resolver
                .plan(context, request, template, found.and_then(|inputs| inputs.snapshot.as_ref()))
                .await?;
            // A request for what does not exist comes to the gate too, so that the attempt is on record.
            let inputs = inputs.map_err(|cause| gate.refuse(context, &plan, cause))?;
            let reservation = match &resumption {
                Some(resumption) => Reservation::without_spare(resumption.record.id().clone()),
                None => self.pool.reserve(context, &plan, &inputs)?,
            };
            let id = reservation.id.clone();
            let permit = gate.admit(context, Some(&id), plan).await?;
            let creation = Creation {
                creator: self,
                launcher: &self.resolver.launcher,
                context,
                permit: &permit,
                mode,
                deadline,
                inputs,
                resumption,
            };
            creation.build(reservation).await.inspect_err(|error| {
                gate.record_failure(context, Some(&id), permit.call, error);
                gate.refund(&permit);
            })
        })
    }
}

/// One `create` that has passed the gate.
struct Creation<'a> {
    creator: &'a Creator,
    launcher: &'a Launcher,
    context: &'a CallContext,
    permit: &'a Permit<CreatePlan>,
    mode: CreateMode,
    /// When the caller is told to come back, if an image or a set-up is not ready.
    deadline: Option<Instant>,
    inputs: CreateInputs,
    resumption: Option<Resumption>,
}

impl Creation<'_> {
    async fn build(mut self, mut reservation: Reservation) -> Result<Created> {
        self.check_name_and_room().await?;
        let volumes = self.attach_volumes().await?;
        let mut origin = if reservation.has_spare() {
            MachineOrigin::Pool(reservation.pick_up().await.map(Box::new))
        } else {
            MachineOrigin::New
        };
        let spec = self.resolve_template(&origin).await?;
        let env = self.environment(&spec)?;
        let continued = self.take_left_folder(&spec)?;
        let rescued = self.take_rescued_changes().await?;
        let sidecars = self.plan_sidecars(&spec).await?;
        let (files, binding) = match continued {
            Some(leftover) => {
                let binding = self.bind_left_folder(&leftover).await;
                origin = MachineOrigin::Continue(leftover);
                (InitialFiles::default(), binding)
            }
            None => self.prepare_files(&spec, &env).await?,
        };
        let purpose = self.purpose(&reservation.id, &spec, binding, volumes);

        let request =
            StartRequest { id: reservation.id.clone(), spec: &spec, files: &files, env, origin, purpose };
        let (sandbox, mut created) = self.launcher.start(self.context, request).await?;
        let unpublished = StopOnDrop::new(sandbox, StopReason::CreateFailed);
        let sandbox = &unpublished.sandbox;
        created.warnings.splice(..0, std::mem::take(&mut self.inputs.warnings));
        let about_changes = restore_changes(sandbox, rescued).await?;
        let is_restored = about_changes.is_empty();
        created.warnings.extend(about_changes);
        created.warnings.extend(self.restore_volumes(sandbox).await);
        created.services =
            services::start_all(self.launcher, self.context, sandbox, &sidecars, BTreeMap::new()).await?;
        self.forward_ports(sandbox, &mut created).await;
        created.warnings.extend(sandbox.take_notes());
        checkpoint::save_first(sandbox).await?;

        sandbox.lifecycle.advance(SandboxState::Running);
        let sandbox = unpublished.keep();
        if let Some(resumption) = self.resumption.take() {
            created.warnings.splice(..0, resumption.finish(self.launcher, &sandbox, is_restored).await);
        }
        created.warnings.extend(resume::retire_namesakes(self.launcher, &sandbox).await);
        self.creator.pool.refill(self.context, reservation, &spec);
        Ok(created)
    }

    /// Tells of a name that is taken, or of a full disk, before any slow work.
    async fn check_name_and_room(&self) -> Result<()> {
        let CreatePlan { request, runtime, .. } = &**self.permit;
        drop(self.launcher.reserve(self.context, request.name.as_ref(), *runtime).await?);
        if let Some(name) = &request.name {
            self.launcher.records.check_name(self.context, name).await?;
        }
        if request.persistent == Some(true) {
            self.creator.storage.check_room(self.context).await
        } else {
            Ok(())
        }
    }

    async fn attach_volumes(&mut self) -> Result<Option<AttachedVolumes>> {
        let Some(paths) = self.permit.request.volumes.clone() else { return Ok(None) };
        let volumes = AttachedVolumes::new(&self.launcher.snapshots.store, self.context, paths)?;
        if let Err(full) = self.creator.storage.check_room(self.context).await {
            volumes.save_none();
            self.inputs.warnings.push(format!("its volumes will not be saved: {}", full.message));
        }
        Ok(Some(volumes))
    }

    async fn resolve_template(&mut self, origin: &MachineOrigin) -> Result<Arc<ResolvedSpec>> {
        let CreateInputs { recipe, snapshot, scope, warnings, .. } = &mut self.inputs;
        let preferred = Preferences {
            runtime: if let MachineOrigin::Pool(Some(warm)) = origin { warm.chosen() } else { None },
            image: resolve::basis_on(&recipe.name, snapshot.as_ref()).map(|basis| &basis.image),
        };
        let (spec, warning) = self
            .creator
            .resolver
            .resolve(self.context, self.permit, recipe.clone(), preferred, self.deadline)
            .await?;
        warnings.extend(warning.into_iter().chain(crate::config::files::distrust_warning(self.context)));
        match snapshot {
            Some(record) if *scope == RestoreScope::Machine && record.basis != spec.basis => {
                return Err(Error::unavailable(
                    "the image that the snapshot's machine ran on has gone. To restore its files alone, give `template` too",
                ));
            }
            Some(record) if *scope != RestoreScope::Machine && record.machine.is_some() => {
                warnings.push("only the snapshot's files were restored. Its processes go with no `template`, `setup` or other `runtime`".into());
            }
            _ => {}
        }
        Ok(spec)
    }

    /// Returns the variables of the config, the snapshot, the devcontainer and the request. Each overrides those before it.
    fn environment(&self, spec: &ResolvedSpec) -> Result<Env> {
        let of_snapshot = self.inputs.snapshot.as_ref().map(|record| record.env.clone()).unwrap_or_default();
        let mut env = self.context.policy.env.with(&of_snapshot).map_err(Error::invalid)?;
        if let (Some(file), Template::Image(image)) = (&self.inputs.devcontainer, &spec.template) {
            env = env.with(&file.env(&image.env)?).map_err(Error::invalid)?;
        }
        env.with(self.permit.request.env.as_ref().unwrap_or(&Env::default())).map_err(Error::invalid)
    }

    /// Returns the leftover in whose folder a resumed sandbox goes on. That has all of the work, so the snapshot is then set aside.
    fn take_left_folder(&mut self, spec: &ResolvedSpec) -> Result<Option<Arc<Leftover>>> {
        match &self.resumption {
            Some(resumption) if resumption.continues_in_folder(spec)? => {
                self.inputs.snapshot = None;
                if self.permit.request.setup.iter().flatten().next().is_some() {
                    self.inputs
                        .warnings
                        .push("`setup` was not run, since the sandbox has its earlier files".into());
                }
                Ok(Some(resumption.leftover.clone()))
            }
            _ => Ok(None),
        }
    }

    async fn bind_left_folder(&mut self, leftover: &Arc<Leftover>) -> Option<WorkspaceBinding> {
        let (record, folders) = (leftover.record(), &self.launcher.folders);
        let folder = record.info.workspace.as_ref()?;
        let view = async {
            match &self.permit.workspace {
                Some(workspace) => folders.view(self.context, workspace).await,
                None => folders.view_for_snapshot(self.context, &record.as_snapshot()?, folder).await,
            }
        };
        let bound = files::bind_leftover(folders, leftover, view).await;
        bound
            .map_err(|error| {
                self.inputs.warnings.push(format!("its changes cannot be applied: {}", error.message))
            })
            .ok()
    }

    /// Loads the snapshot if it holds rescued changes. Those go onto a new copy of their folder, so the snapshot is then set aside.
    async fn take_rescued_changes(&mut self) -> Result<Option<RescuedEdits>> {
        match self.inputs.snapshot.take_if(|record| record.kind == StoredKind::RescuedChanges) {
            Some(record) => rescue::load(&self.launcher.snapshots, record.id()).await.map(Some),
            None => Ok(None),
        }
    }

    async fn plan_sidecars(&self, spec: &ResolvedSpec) -> Result<SidecarPlans> {
        let earlier = self.inputs.snapshot.as_ref().map(|record| record.id().clone());
        services::plan_sidecars(
            &self.creator.resolver,
            self.context,
            spec,
            &self.inputs.stack,
            earlier,
            self.deadline,
        )
        .await
    }

    /// Returns the files of the snapshot or the host folder, as the user's set-up and then the caller's leave them.
    async fn prepare_files(
        &mut self,
        spec: &Arc<ResolvedSpec>,
        env: &Env,
    ) -> Result<(InitialFiles, Option<WorkspaceBinding>)> {
        let CreateInputs { snapshot, scope, warnings, .. } = &mut self.inputs;
        // A caller's snapshot, image or variables could each put the caller's own code into the user's set-up.
        let has_users_setup =
            self.mode == CreateMode::Full && !self.context.policy.setup.is_empty() && snapshot.is_none();
        let (mut files, binding) = match snapshot.take() {
            Some(record) => files::of_snapshot(self.launcher, self.context, record, spec, warnings).await?,
            None => {
                files::of_folder(&self.launcher.folders, self.context, self.permit, spec, warnings).await?
            }
        };
        files.scope = *scope;
        if *scope == RestoreScope::Machine && binding.is_none() && files.origin().is_some() {
            warnings
                .push("/workspace is as it was at the snapshot, and gets no more of the user's edits".into());
        }
        let is_copy = binding.as_ref().is_none_or(|binding| binding.mode == WorkspaceMode::Copy);
        if has_users_setup && !(spec.is_users_choice && is_copy) {
            warnings.push("the user's `setup` was not run: it runs only on a template, or on their default image, and in a copy".into());
        } else if has_users_setup {
            files = self.run_users_setup(spec, files).await?;
        }
        Ok((self.run_callers_setup(spec, env, files).await?, binding))
    }

    /// The user's set-up has the network of the set-up phase, and sees only `setup_inputs`.
    async fn run_users_setup(&self, spec: &Arc<ResolvedSpec>, files: InitialFiles) -> Result<InitialFiles> {
        let policy = &self.context.policy;
        let stage = SetupStage {
            commands: policy.setup.clone(),
            phase: Phase::Setup,
            env: policy.env.clone(),
            volumes: Volumes::default(),
            remedy: (
                Code::Unavailable,
                format!("It is the user's, from `setup` in {}", policy.source_of("setup")),
            ),
        };
        self.creator
            .setups
            .files_after(self.context, spec, stage, files, policy.setup_inputs.as_deref(), self.deadline)
            .await
    }

    async fn run_callers_setup(
        &self,
        spec: &Arc<ResolvedSpec>,
        env: &Env,
        files: InitialFiles,
    ) -> Result<InitialFiles> {
        let request = &self.permit.request;
        let Some(commands) = request.setup.clone().filter(|commands| !commands.is_empty()) else {
            return Ok(files);
        };
        let stage = SetupStage {
            commands,
            phase: Phase::Agent,
            env: env.clone(),
            volumes: request.volumes.clone().unwrap_or_default(),
            remedy: (
                Code::InvalidArgument,
                "Correct `setup`, or create a sandbox without it and run the command there".into(),
            ),
        };
        self.creator.setups.files_after(self.context, spec, stage, files, None, self.deadline).await
    }

    fn purpose(
        &self,
        id: &SandboxId,
        spec: &ResolvedSpec,
        binding: Option<WorkspaceBinding>,
        volumes: Option<AttachedVolumes>,
    ) -> Purpose {
        let request = &self.permit.request;
        let persistence = (request.persistent == Some(true)).then(|| {
            let backing = match spec.runtime.claims() {
                Some(claims) => Backing::Claim(claims),
                None if spec.runtime.supports_layer_folders() => Backing::Folder,
                None => Backing::CheckpointOnly,
            };
            Persistence::new(id.clone(), &self.launcher.folders.state, backing)
        });
        let stack = self.inputs.stack.clone();
        Purpose::User(Box::new(UserOptions {
            name: request.name.clone(),
            binding,
            stack,
            volumes,
            persistence,
            earlier: None,
            is_resumed: self.resumption.is_some(),
        }))
    }

    /// Returns the warnings.
    async fn restore_volumes(&self, sandbox: &ManagedSandbox) -> Vec<String> {
        let Some(volumes) = &sandbox.volumes else { return Vec::new() };
        let existing = if self.permit.request.from_snapshot.is_some() || self.resumption.is_some() {
            ExistingFolder::Leave
        } else {
            ExistingFolder::AddMissingFiles
        };
        volumes.restore(&sandbox.guest, existing).await
    }

    /// Exposes the ports that a devcontainer forwards.
    async fn forward_ports(&self, sandbox: &Arc<ManagedSandbox>, created: &mut Created) {
        for &port in &sandbox.spec.stack.forwarded {
            let request = Expose { sandbox_id: sandbox.id().clone().into(), port };
            let exposed = async {
                let permit = self.launcher.gate.admit(self.context, Some(sandbox.id()), request).await?;
                expose::expose(self.context, sandbox, permit).await
            };
            match exposed.await {
                Ok(exposed) => drop(created.urls.insert(port.to_string(), exposed.url)),
                Err(error) => {
                    created.warnings.push(format!("port {port} is not forwarded: {}", error.message))
                }
            }
        }
    }
}

/// Returns the warnings.
async fn restore_changes(sandbox: &ManagedSandbox, rescued: Option<RescuedEdits>) -> Result<Vec<String>> {
    let Some(rescued) = rescued else { return Ok(Vec::new()) };
    let mut warnings = rescue::restore(&sandbox.files, sandbox.working_copy.as_ref(), rescued).await?;
    if sandbox.working_copy.is_none() {
        warnings.insert(0, "its folder is gone, so /workspace has only the files that were changed".into());
    }
    Ok(warnings)
}
