//! `create`: from a request to a sandbox that is ready for its first command.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::boot::{Blueprint, Particulars};
use super::content::{Content, Folder, HostDependencies, Overlay};
use super::lasting::{Keeper, Lasting};
use super::lookup::{Named, basis_on};
use super::pool::{Claim, Warm};
use super::sandbox::{Doomed, Lease};
use super::setup::Stage;
use super::stack::Plans;
use super::volumes::Attached;
use super::work::{self, Tie, workspace_at};
use super::{Context, Service, settings, tether};
use crate::api::{Code, Create, Created, Env, Error, Expose, Result, WorkspaceMode};
use crate::gate::{Launch, Patience, Permit};
use crate::image::Template;
use crate::policy::network::Phase;
use crate::store::SnapshotRecord;
use crate::util::blocking;
use crate::workspace::{Copy, Mirror, Tree, View};

/// Some clients give up on a call after a minute, and the sandbox has yet to start.
const AGENTS_PATIENCE: Duration = Duration::from_secs(40);

/// When a caller is to be told to come back, if an image or a set-up is not ready by then.
pub fn deadline(context: &Context) -> Option<Instant> {
    context.caller().door.is_mcp().then(|| Instant::now() + AGENTS_PATIENCE)
}

impl Service {
    /// A trial does without the user's set-up, services and volumes.
    pub async fn create(
        self: &Arc<Self>,
        context: &Context,
        mut request: Create,
        is_trial: bool,
    ) -> Result<Created> {
        let named = self.look_up(context, &mut request, is_trial).await;
        if !is_trial && !context.policy.volumes.is_empty() {
            let own = request.volumes.replace(context.policy.volumes.clone());
            request.volumes.get_or_insert_default().extend(own.into_iter().flatten());
        }
        let (found, deadline) = (named.as_ref().ok(), deadline(context));
        let snapshot = found.and_then(|named| named.snapshot.as_ref());
        let launch = self
            .plan_launch(context, request, found.map(|named| (&named.recipe, &named.stack)), snapshot)
            .await?;
        // A request for what does not exist comes to the gate too, so that the attempt is on record.
        let named = named.map_err(|cause| self.gate.refuse(context, &launch, cause))?;
        let claim = self.pool.claim(context, &launch, &named)?;
        let id = claim.id.clone();
        let permit = self.gate.admit(context, Some(&id), launch).await?;
        self.launch(context, claim, &permit, named, is_trial, deadline).await.inspect_err(|error| {
            self.note_failure(context, Some(&id), permit.call, error);
            self.gate.refund(&permit);
        })
    }

    async fn launch(
        self: &Arc<Self>,
        context: &Context,
        mut claim: Claim,
        permit: &Permit<Launch>,
        Named { snapshot, is_resumed, recipe, stack, devcontainer, mut warnings }: Named,
        is_trial: bool,
        deadline: Option<Instant>,
    ) -> Result<Created> {
        let request = &permit.request;
        self.check_place(context, permit).await?;
        let volumes = request
            .volumes
            .clone()
            .map(|volumes| Attached::new(&self.store, context, volumes))
            .transpose()?;
        if let Some(volumes) = &volumes
            && let Err(full) = self.check_room(context).await
        {
            volumes.save_none();
            warnings.push(format!("its volumes will not be saved: {}", full.message));
        }
        // The template's pin may have moved since the snapshot was taken.
        let preferred = basis_on(&recipe.name, snapshot.as_ref()).map(|basis| &basis.image);
        let (id, is_id_spent, warm) = (claim.id.clone(), claim.has_spare(), claim.pick_up().await);
        let chosen = warm.as_ref().and_then(Warm::chosen);
        let (blueprint, warning) = self.draw(context, permit, recipe, (chosen, preferred), deadline).await?;
        warnings.extend(warning.into_iter().chain(settings::distrust_warning(context)));
        let saved_env = snapshot.as_ref().map(|record| record.env.clone()).unwrap_or_default();
        let mut env = context.policy.env.with(&saved_env).map_err(Error::invalid)?;
        if let (Some(file), Template::Image(fitted)) = (devcontainer, &blueprint.template) {
            env = env.with(&file.env(&fitted.env)?).map_err(Error::invalid)?;
        }
        let env = env.with(request.env.as_ref().unwrap_or(&Env::default())).map_err(Error::invalid)?;
        if is_resumed && snapshot.as_ref().is_some_and(|record| record.basis != blueprint.basis) {
            return Err(Error::unavailable(
                "the image that the snapshot's machine ran on has gone. To restore its files alone, give `template` too",
            ));
        } else if !is_resumed && snapshot.as_ref().is_some_and(|record| record.machine.is_some()) {
            warnings.push("only the snapshot's files were restored. Its processes go with no `template`, `setup` or other `runtime`".into());
        }
        let (kept, snapshot) = match snapshot {
            Some(record) if record.info.kept_until.is_some() => {
                (Some(work::kept_edits(self, &record).await?), None)
            }
            whole => (None, whole),
        };
        let earlier = snapshot.as_ref().map(|record| record.info.snapshot_id.clone());
        let plans = self.draw_sidecars(context, &blueprint, &stack, earlier, deadline).await?;

        // A caller's snapshot, image or variables could each put the caller's own code into the user's set-up.
        let is_due = !is_trial && !context.policy.setup.is_empty() && snapshot.is_none();
        let (mut content, tie) = self.content(context, permit, &blueprint, snapshot, &mut warnings).await?;
        content.is_resumed = is_resumed;
        if is_resumed && tie.is_none() && content.origin().is_some() {
            warnings
                .push("/workspace is as it was at the snapshot, and gets no more of the user's edits".into());
        }
        let is_copy = tie.as_ref().is_none_or(|tie| tie.mode == WorkspaceMode::Copy);
        if is_due && !(blueprint.is_users_choice && is_copy) {
            warnings.push("the user's `setup` was not run: it runs only on a template, or on their default image, and in a copy".into());
        } else if is_due {
            content = self.after_users_setup(context, &blueprint, content, deadline).await?;
        }
        if let Some(commands) = request.setup.clone().filter(|commands| !commands.is_empty()) {
            let remedy = "Correct `setup`, or create a sandbox without it and run the command there".into();
            let stage = Stage {
                commands,
                phase: Phase::Agent,
                env: env.clone(),
                volumes: request.volumes.clone().unwrap_or_default(),
                remedy: (Code::InvalidArgument, remedy),
            };
            content = self.set_up(context, &blueprint, stage, content, None, deadline).await?;
        }

        let lasting = (request.persistent == Some(true)).then(|| {
            let keeper = match blueprint.runtime.claims() {
                Some(claims) => Keeper::Claim(claims),
                None if blueprint.runtime.keeps_folders() => Keeper::Folder,
                None => Keeper::Nothing,
            };
            Lasting::new(id.clone(), self.store.clone(), &self.state, keeper, false)
        });
        let owner =
            (context.caller().door.owns_sandboxes() && lasting.is_none()).then_some(context.session.id);
        let own = Particulars {
            name: request.name.clone(),
            owner,
            is_tethered: owner.is_none() && is_copy,
            // A replay could not bring a machine's processes back.
            is_recorded: is_copy && !is_resumed,
            folder: lasting.as_ref().and_then(|lasting| lasting.folder_of(None)),
            tie,
            stack,
            volumes,
            lasting,
            warm,
            is_id_spent,
            ..Particulars::new(id, env, Patience::Usual)
        };
        let (sandbox, mut created) = self.boot(context, &blueprint, own, &content).await?;
        let doomed = Doomed::new(sandbox, "its `create` did not finish");
        created.warnings.splice(..0, warnings);
        if let Some(edits) = kept {
            let is_orphan = doomed.sandbox.work.is_none();
            created
                .warnings
                .extend(is_orphan.then(|| {
                    "its folder is gone, so /workspace has only the files that were changed".into()
                }));
            created.warnings.extend(work::restore(&doomed.sandbox, edits).await?);
        }
        if let Some(volumes) = &doomed.sandbox.origin.volumes {
            created.warnings.extend(volumes.bring_in(&doomed.sandbox, request.from_snapshot.is_some()).await);
        }
        self.settle_in(context, &doomed.sandbox, &plans, &mut created).await?;
        doomed.spare();
        self.refill(context, claim, &blueprint);
        Ok(created)
    }

    /// A name that is taken, or a full disk, is told before any slow work.
    async fn check_place(&self, context: &Context, Launch { request, runtime, .. }: &Launch) -> Result<()> {
        drop(self.reserve(context, request.name.as_ref(), *runtime).await?);
        if let Some(name) = &request.name {
            self.check_stored_name(context, name).await?;
        }
        if request.persistent == Some(true) { self.check_room(context).await } else { Ok(()) }
    }

    /// It has the rights of the set-up phase, and sees only `setup_inputs`.
    async fn after_users_setup(
        self: &Arc<Self>,
        context: &Context,
        blueprint: &Arc<Blueprint>,
        content: Content,
        deadline: Option<Instant>,
    ) -> Result<Content> {
        let policy = &context.policy;
        let remedy =
            (Code::Unavailable, format!("It is the user's, from `setup` in {}", policy.source_of("setup")));
        let stage = Stage {
            commands: policy.setup.clone(),
            phase: Phase::Setup,
            env: policy.env.clone(),
            volumes: Default::default(),
            remedy,
        };
        self.set_up(context, blueprint, stage, content, policy.setup_inputs.as_deref(), deadline).await
    }

    /// Gives a new sandbox its services and forwarded ports, and only then makes it last.
    async fn settle_in(
        self: &Arc<Self>,
        context: &Context,
        sandbox: &Lease,
        plans: &Plans,
        created: &mut Created,
    ) -> Result<()> {
        created.services = self.start_services(context, sandbox, plans, Default::default()).await?;
        for &port in &sandbox.origin.makeup.stack.forwarded {
            let permit = self.gate.admit(
                context,
                Some(sandbox.id()),
                Expose { sandbox_id: sandbox.id().clone().into(), port },
            );
            match async { self.expose(context, (Lease::new(Arc::clone(sandbox)), permit.await?)).await }.await
            {
                Ok(exposed) => drop(created.urls.insert(port.to_string(), exposed.url)),
                Err(error) => {
                    created.warnings.push(format!("port {port} is not forwarded: {}", error.message))
                }
            }
        }
        created.warnings.extend(sandbox.take_remarks());
        match &sandbox.origin.lasting {
            Some(lasting) => lasting.checkpoint(sandbox, true).await,
            None => tether::record(sandbox, true).await,
        }
    }

    /// What the sandbox is filled with, and the host folder that it is tied to.
    async fn content(
        &self,
        context: &Context,
        launch: &Launch,
        blueprint: &Blueprint,
        snapshot: Option<SnapshotRecord>,
        warnings: &mut Vec<String>,
    ) -> Result<(Content, Option<Tie>)> {
        let (mode, disk_mb) =
            (launch.request.workspace_mode.unwrap_or_default(), launch.limits.disk_mb.get());
        if let Some(record) = snapshot {
            let (id, shared) = (&record.info.snapshot_id, self.forks.of(&record.info.snapshot_id));
            let tie = async {
                self.tie_again(
                    context,
                    &record,
                    shared.base.get_or_try_init(|| self.base_of(id)).await?.clone(),
                )
                .await
            };
            let tie = tie.await.unwrap_or_else(|error| {
                warnings.push(format!("its changes cannot be applied: {}", error.message));
                None
            });
            let dependencies = self.dependencies_beneath(context, blueprint, Some(&record), warnings).await;
            return Ok((
                Content { shared: Some(shared), dependencies, ..Content::snapshot(record, disk_mb)? },
                tie,
            ));
        }
        let Some(workspace) = &launch.workspace else { return Ok(Default::default()) };
        if mode == WorkspaceMode::Mount {
            let (mirror, view) = self.view(context, workspace).await?;
            warnings.push("/workspace is the user's own folder: writes there are not reviewed, cannot be undone, and do not count against disk_mb. .git and flagged files are read-only".into());
            return Ok((
                Content::default(),
                Some(Tie { mode, mirror, base: view.tree().clone(), view, is_behind: false }),
            ));
        }
        let mirror = self.mirror(context, workspace)?;
        let is_host = matches!(blueprint.template, Template::Host(_));
        let read = move || {
            let copy = mirror.copy(disk_mb << 20)?;
            let dependencies = is_host.then(|| HostDependencies::of(mirror.clone(), &copy.view, None));
            Ok((copy, dependencies, mirror))
        };
        let (Copy { view, tree, withheld, warnings: about }, dependencies, mirror) = blocking(read).await?;
        warnings.extend(
            about.into_iter().chain(dependencies.iter().flat_map(|found| found.usable.warnings.clone())),
        );
        let dependencies = dependencies.filter(|found| !found.usable.is_empty());
        let overlay = Some(Overlay::Folder(Folder { mirror: mirror.clone(), tree }));
        Ok((
            Content { overlay, dependencies, withheld, ..Content::default() },
            Some(Tie { mode, mirror, base: view.tree().clone(), view, is_behind: false }),
        ))
    }

    /// The dependencies that a snapshot's files lie over, as its host folder has them today.
    pub(super) async fn dependencies_beneath(
        &self,
        context: &Context,
        blueprint: &Blueprint,
        record: Option<&SnapshotRecord>,
        warnings: &mut Vec<String>,
    ) -> Option<HostDependencies> {
        let record = record?;
        let (at, folder) = record.dependencies_at.zip(record.workspace.as_ref())?;
        let find = async {
            if !matches!(blueprint.template, Template::Host(_)) {
                return Err(Error::invalid("only the `host` template has them"));
            }
            let (mirror, view) = self.view_again(context, record, folder).await?;
            blocking(move || Ok(HostDependencies::of(mirror, &view, Some(at)))).await
        };
        let lacks =
            |error: Error| format!("the project's dependencies are missing: {}. Install them", error.message);
        find.await.map_err(|error| warnings.push(lacks(error))).ok()
    }

    /// An approval to copy a folder outside the roots ended with its sandbox.
    async fn view_again(
        &self,
        context: &Context,
        record: &SnapshotRecord,
        folder: &str,
    ) -> Result<(Arc<Mirror>, View)> {
        let workspace = workspace_at(context, folder, Some(&record.info.project));
        if context.policy.check_workspace(&workspace, &self.places(context))?.is_some() {
            return Err(Error::denied(format!("{folder} is outside the project and workspace.roots")));
        }
        self.view(context, &workspace).await
    }

    pub(super) async fn tie_again(
        &self,
        context: &Context,
        record: &SnapshotRecord,
        base: Option<Tree>,
    ) -> Result<Option<Tie>> {
        let Some((base, folder)) = base.zip(record.workspace.as_ref()) else {
            return Ok(None);
        };
        let (mirror, view) = self.view_again(context, record, folder).await?;
        Ok(Some(Tie { mode: WorkspaceMode::Copy, mirror, view, base, is_behind: false }))
    }
}
