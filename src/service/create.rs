//! `create`: from a request to a sandbox that is ready for its first command.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::boot::{Blueprint, Particulars};
use super::content::{Content, Folder, Overlay};
use super::setup::{self, Stage};
use super::work::{self, Tie, resolved, secret_files, workspace_at};
use super::{Context, Service, machines, settings, snapshots};
use crate::api::{
    Code, CommandLine, Create, Created, Digest, Env, Error, Result, RuntimeChoice, SandboxId, WorkspaceMode,
};
use crate::gate::{Launch, Patience, Permit};
use crate::image::{self, Fitted, Recipe, Source, Template, host};
use crate::policy::Places;
use crate::policy::network::Phase;
use crate::runtime::{Chosen, Wish};
use crate::store::{Basis, SnapshotRecord};
use crate::threads::blocking;
use crate::workspace::Copy;

/// Some clients give up on a call after a minute, and the sandbox has yet to start.
const AGENTS_PATIENCE: Duration = Duration::from_secs(40);

/// What a request names, once it has been looked up.
struct Named {
    snapshot: Option<SnapshotRecord>,
    /// Its machine is restored, and not just its files.
    is_resumed: bool,
    recipe: Recipe,
}

impl Service {
    /// `users_setup` runs before the request's own, with the rights of the set-up phase.
    pub async fn create(
        self: &Arc<Self>,
        context: &Context,
        mut request: Create,
        users_setup: &[CommandLine],
    ) -> Result<Created> {
        let (id, named) = (SandboxId::random()?, self.look_up(context, &mut request).await);
        let deadline = context.caller().door.is_agents().then(|| Instant::now() + AGENTS_PATIENCE);
        let (recipe, snapshot) =
            named.as_ref().ok().map(|named| (&named.recipe, named.snapshot.as_ref())).unzip();
        let launch = self.plan_launch(context, request, recipe, snapshot.flatten()).await?;
        // A request for what does not exist comes to the gate too, so that the attempt is on record.
        let named = named.map_err(|cause| self.gate.refuse(context, &launch, cause))?;
        let permit = self.gate.admit(context, Some(&id), launch).await?;
        self.launch(context, id.clone(), &permit, named, users_setup, deadline).await.inspect_err(|error| {
            self.note_failure(context, Some(&id), permit.call, error);
            self.gate.refund(&permit);
        })
    }

    async fn look_up(&self, context: &Context, request: &mut Create) -> Result<Named> {
        let snapshot = match &request.from_snapshot {
            Some(reference) => Some(snapshots::find(&self.store, context, reference).await?),
            None => None,
        };
        let is_resumed = snapshot.as_ref().map_or(Ok(false), |record| machines::fit(request, record))?;
        let wish = wish(context, request);
        let inherited = snapshot.as_ref().map(|record| record.info.template.as_str());
        // A snapshot of the host template moves to the default image on a runtime that cannot have it.
        let inherited = inherited.filter(|name| *name != host::NAME || wish.admits_host());
        let recipe = match request.template.as_deref().or(inherited) {
            Some(name) => self.recipe_as_it_was(context, name, basis_on(name, snapshot.as_ref()))?,
            None => self.default_recipe(context, wish)?,
        };
        Ok(Named { snapshot, is_resumed, recipe })
    }

    /// With a `basis`, the template may have changed or gone since.
    pub(super) fn recipe_as_it_was(
        &self,
        context: &Context,
        name: &str,
        basis: Option<&Basis>,
    ) -> Result<Recipe> {
        let found = self.catalogue(context)?.find(name);
        let Some(Basis { user, env, .. }) = basis.cloned() else { return found };
        let recipe = match (found, name.parse()) {
            (Err(error), Ok(name)) if error.code == Code::NotFound => Recipe::own(&name),
            (found, _) => found?,
        };
        Ok(Recipe { user, env, ..recipe })
    }

    pub(super) fn default_recipe(&self, context: &Context, wish: Wish) -> Result<Recipe> {
        let usual = if wish.admits_host() { host::NAME } else { image::BASE };
        self.catalogue(context)?.find(context.policy.template.as_deref().unwrap_or(usual))
    }

    pub(super) async fn plan_launch(
        &self,
        context: &Context,
        request: Create,
        recipe: Option<&Recipe>,
        snapshot: Option<&SnapshotRecord>,
    ) -> Result<Launch> {
        let mode = request.workspace_mode.unwrap_or_default();
        if mode != WorkspaceMode::Copy
            && (request.workspace.is_none() || request.setup.iter().flatten().next().is_some())
        {
            return Err(Error::invalid(format!(
                "the workspace_mode `{mode}` needs `workspace`, and goes with no `setup`"
            )));
        }
        if request.workspace.is_some() && request.from_snapshot.is_some() {
            return Err(Error::invalid(
                "a snapshot brings its own workspace: give `workspace` or `from_snapshot`, not both",
            ));
        }
        if request.setup.iter().flatten().count() > setup::MAX_COMMANDS {
            return Err(Error::invalid(format!(
                "`setup` takes at most {} commands. Join some with &&",
                setup::MAX_COMMANDS
            )));
        }
        let (policy, places) = (&context.policy, self.places(context));
        // Unapplied work goes back onto its folder, while that is there.
        let kept = snapshot.filter(|record| record.info.kept_until.is_some());
        let of_kept = kept.and_then(|record| {
            Some(workspace_at(context, record.workspace.as_ref()?, Some(&record.info.project)))
        });
        let workspace = request
            .workspace
            .as_deref()
            .map(|folder| workspace_at(context, folder, None))
            .or(of_kept.filter(|kept| kept.folder.is_dir()));
        let reveals = match workspace.as_ref().filter(|_| mode == WorkspaceMode::Mount) {
            // What policy refuses, the gate does, on record.
            Some(workspace) if policy.check_workspace(workspace, &places).is_ok() => {
                self.runtimes.choose(context.caller(), wish(context, &request), false).await?;
                Some(
                    self.view(context, workspace)
                        .await?
                        .1
                        .secrets()
                        .iter()
                        .map(|path| path.to_string_lossy().into())
                        .collect(),
                )
            }
            mounted => mounted.map(|_| Vec::new()),
        };
        let image = recipe.and_then(|recipe| match &recipe.source {
            Source::Registry { image, is_template: false } => Some(image.clone()),
            _ => None,
        });
        Ok(Launch {
            runtime: wish(context, &request).runtime,
            limits: policy.limits_for(&request),
            places,
            reveals,
            new_hosts: policy.beyond_config(request.allow_hosts.as_deref().unwrap_or_default()),
            image,
            workspace,
            request,
        })
    }

    async fn launch(
        self: &Arc<Self>,
        context: &Context,
        id: SandboxId,
        permit: &Permit<Launch>,
        Named { snapshot, is_resumed, recipe }: Named,
        users_setup: &[CommandLine],
        deadline: Option<Instant>,
    ) -> Result<Created> {
        let (request, disk_mb) = (&permit.request, permit.limits.disk_mb.get());
        // A name that is taken is told before any slow work.
        drop(self.registry.reserve(&context.project.folder.to_string_lossy(), request.name.as_ref())?);
        let env = snapshot.as_ref().map(|record| record.env.clone()).unwrap_or_default();
        let env = env.with(request.env.as_ref().unwrap_or(&Default::default())).map_err(Error::invalid)?;
        // The template's pin may have moved since the snapshot was taken.
        let preferred = basis_on(&recipe.name, snapshot.as_ref()).map(|basis| &basis.image);
        let (blueprint, warning) = self.draw(context, permit, recipe, preferred, deadline).await?;
        let mut warnings = Vec::from_iter(warning.into_iter().chain(settings::distrust_warning(context)));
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
        // A caller's snapshot, image or variables could each put the caller's own code into the user's set-up.
        let is_due = !users_setup.is_empty() && snapshot.is_none();
        let (mut content, tie) = self.content(context, permit, snapshot, &mut warnings).await?;
        content.is_resumed = is_resumed;
        if is_resumed && tie.is_none() && content.origin().is_some() {
            warnings
                .push("/workspace is as it was at the snapshot, and gets no more of the user's edits".into());
        }

        let is_copy = tie.as_ref().is_none_or(|tie| tie.mode == WorkspaceMode::Copy);
        if is_due && !(blueprint.is_users_choice && is_copy) {
            warnings.push("the user's `setup` was not run: it runs only on a template, or on their default image, and in a copy".into());
        } else if is_due {
            let mut rest = Content::default();
            if let (Some(Overlay::Folder(folder)), Some(patterns)) =
                (&mut content.overlay, &context.policy.setup_inputs)
            {
                let (inputs, others) = folder.split(patterns)?;
                *folder = inputs;
                (rest.overlay, rest.withheld) =
                    (Some(Overlay::Folder(others)), std::mem::take(&mut content.withheld));
            }
            let stage = Stage { commands: users_setup.to_vec(), phase: Phase::Setup, env: Env::default() };
            let result = self.set_up(context, &blueprint, stage, content, deadline).await?;
            content = Content { snapshot: Content::snapshot(result, disk_mb)?.snapshot, ..rest };
        }
        if let Some(commands) = request.setup.clone().filter(|commands| !commands.is_empty()) {
            let stage = Stage { commands, phase: Phase::Agent, env: env.clone() };
            content = Content::snapshot(
                self.set_up(context, &blueprint, stage, content, deadline).await?,
                disk_mb,
            )?;
        }

        let owner = context.caller().door.owns_sandboxes().then_some(context.session.id);
        let (name, patience) = (request.name.clone(), Patience::Usual);
        // A replay could not bring a machine's processes back.
        let is_recorded = is_copy && !is_resumed;
        let own = Particulars { id, name, owner, phase: Phase::Agent, env, patience, is_recorded, tie };
        let (sandbox, created) = self.boot(context, &blueprint, own, &content).await?;
        if let Some(edits) = kept {
            warnings.extend(
                sandbox
                    .work
                    .is_none()
                    .then(|| "its folder is gone, so /workspace has only the files that were changed".into()),
            );
            warnings.extend(
                work::restore(&sandbox, edits)
                    .await
                    .inspect_err(|_| sandbox.end("its files could not be restored"))?,
            );
        }
        Ok(Created { warnings: [warnings, created.warnings].concat(), ..created })
    }

    /// What the sandbox is filled with, and the host folder that it is tied to.
    async fn content(
        &self,
        context: &Context,
        launch: &Launch,
        snapshot: Option<SnapshotRecord>,
        warnings: &mut Vec<String>,
    ) -> Result<(Content, Option<Tie>)> {
        let (mode, disk_mb) =
            (launch.request.workspace_mode.unwrap_or_default(), launch.limits.disk_mb.get());
        if let Some(record) = snapshot {
            let tie = self.tie_again(context, &record).await.unwrap_or_else(|error| {
                warnings.push(format!("its changes cannot be applied: {}", error.message));
                None
            });
            return Ok((Content::snapshot(record, disk_mb)?, tie));
        }
        let Some(workspace) = &launch.workspace else { return Ok(Default::default()) };
        if mode == WorkspaceMode::Mount {
            let (mirror, view) = self.view(context, workspace).await?;
            warnings.push("/workspace is the user's own folder: writes there are not reviewed, cannot be undone, and do not count against disk_mb. .git and flagged files are read-only".into());
            return Ok((Content::default(), Some(Tie { mode, mirror, base: view.tree().clone(), view })));
        }
        let mirror = self.mirror(context, workspace)?;
        let (Copy { view, tree, withheld, warnings: about }, mirror) =
            blocking(move || mirror.copy(disk_mb << 20).map(|copy| (copy, mirror))).await?;
        warnings.extend(about);
        let overlay = Some(Overlay::Folder(Folder { mirror: mirror.clone(), tree }));
        Ok((
            Content { overlay, withheld, ..Content::default() },
            Some(Tie { mode, mirror, base: view.tree().clone(), view }),
        ))
    }

    /// An approval to copy a folder outside the roots ended with its sandbox.
    async fn tie_again(&self, context: &Context, record: &SnapshotRecord) -> Result<Option<Tie>> {
        let Some((base, folder)) =
            self.base_of(&record.info.snapshot_id).await?.zip(record.workspace.as_ref())
        else {
            return Ok(None);
        };
        let workspace = workspace_at(context, folder, Some(&record.info.project));
        if context.policy.check_workspace(&workspace, &self.places(context))?.is_some() {
            return Err(Error::denied(format!("{folder} is outside the project and workspace.roots")));
        }
        let (mirror, view) = self.view(context, &workspace).await?;
        Ok(Some(Tie { mode: WorkspaceMode::Copy, mirror, view, base }))
    }

    /// Chooses the runtime, and makes the template ready on it. The choice may come with a warning.
    pub(super) async fn draw(
        &self,
        context: &Context,
        Launch { request, limits, places, image, new_hosts, .. }: &Launch,
        recipe: Recipe,
        preferred: Option<&Digest>,
        deadline: Option<Instant>,
    ) -> Result<(Arc<Blueprint>, Option<String>)> {
        let is_host = recipe.source == Source::Host;
        let Chosen { runtime, warning } =
            self.runtimes.choose(context.caller(), wish(context, request), is_host).await?;
        let (template, basis) = if is_host {
            (Template::Host(host_view(context, places)?), None)
        } else {
            let image = self.provide(context, &recipe, preferred, &runtime, deadline).await?;
            let basis = Basis { image: image.id.clone(), user: recipe.user.clone(), env: recipe.env.clone() };
            (Template::Image(Fitted::new(image, &recipe)), Some(basis))
        };
        let blueprint = Blueprint {
            is_users_choice: image.as_ref().is_none_or(|image| context.policy.is_default_image(image)),
            template_name: recipe.name,
            limits: *limits,
            allow_hosts: request.allow_hosts.clone(),
            granted: new_hosts.clone(),
            runtime,
            template,
            basis,
        };
        Ok((Arc::new(blueprint), warning))
    }
}

/// The image that a snapshot lies over, if it was taken on this template.
fn basis_on<'a>(template: &str, snapshot: Option<&'a SnapshotRecord>) -> Option<&'a Basis> {
    snapshot.filter(|record| record.info.template == template)?.basis.as_ref()
}

/// A caller that leaves the choice open gets the user's.
pub(super) fn wish(context: &Context, request: &Create) -> Wish {
    let named = request.runtime.filter(|&runtime| runtime != RuntimeChoice::Auto);
    Wish {
        runtime: named.unwrap_or(context.policy.runtime),
        floor: context.policy.floor,
        mounts: request.workspace_mode == Some(WorkspaceMode::Mount),
    }
}

fn host_view(context: &Context, places: &Places) -> Result<host::View> {
    let caller = context.caller();
    let extra: Vec<_> = context.policy.show.iter().map(|folder| caller.expand(folder)).collect();
    if let Some((folder, objection)) =
        extra.iter().find_map(|folder| Some((folder, places.objection(&resolved(folder))?)))
    {
        let config = places.config.display();
        return Err(Error::denied(format!(
            "{} is never shown: {objection}. The user must take it out of host.show in {config}",
            folder.display()
        )));
    }
    let private =
        [&places.home, &places.state, &places.config, &context.project.folder].map(PathBuf::as_path);
    let secret_files: Vec<_> = secret_files(context).collect();
    let private: Vec<_> = private.into_iter().chain(secret_files.iter().map(PathBuf::as_path)).collect();
    Ok(host::View::of(&host::Machine { caller, extra: &extra, private: &private }))
}
