//! `create`: from a request to a sandbox that is ready for its first command.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::boot::{Blueprint, Particulars};
use super::content::{Content, Folder, Overlay};
use super::setup::{self, Stage};
use super::{Context, Service, settings, snapshots};
use crate::api::{
    Code, CommandLine, Create, Created, Digest, Door, Env, Error, Result, RuntimeChoice, SandboxId,
};
use crate::gate::{Launch, Patience, Permit};
use crate::image::{self, Fitted, Recipe, Source, Template, host};
use crate::policy::network::Phase;
use crate::policy::{Places, Workspace};
use crate::runtime::{Chosen, Wish};
use crate::store::{Basis, SnapshotRecord};
use crate::workspace;

/// Some clients give up on a call after a minute, and the sandbox has yet to start.
const AGENTS_PATIENCE: Duration = Duration::from_secs(40);

/// What a request names, once it has been looked up.
struct Named {
    snapshot: Option<SnapshotRecord>,
    recipe: Recipe,
}

impl Service {
    /// `users_setup` runs before the request's own, with the rights of the set-up phase.
    pub(super) async fn create(
        self: &Arc<Self>,
        context: &Context,
        request: Create,
        users_setup: &[CommandLine],
    ) -> Result<Created> {
        let (id, named) = (SandboxId::random()?, self.look_up(context, &request).await);
        let deadline = (context.caller().door == Door::Mcp).then(|| Instant::now() + AGENTS_PATIENCE);
        let launch = self.plan(context, request, named.as_ref().ok().map(|named| &named.recipe))?;
        // A request for what does not exist comes to the gate too, so that the attempt is on record.
        let named = named.map_err(|cause| self.gate.refuse(context, &launch, cause))?;
        let permit = self.gate.admit(context, Some(&id), launch).await?;
        self.launch(context, id.clone(), &permit, named, users_setup, deadline).await.inspect_err(|error| {
            self.note_failure(context, &id, permit.call, error);
            self.gate.refund(&permit);
        })
    }

    async fn look_up(&self, context: &Context, request: &Create) -> Result<Named> {
        let snapshot = match &request.from_snapshot {
            Some(reference) => Some(snapshots::find(&self.store, context, reference).await?),
            None => None,
        };
        let wish = wish(context, request);
        let inherited = snapshot.as_ref().map(|record| record.info.template.as_str());
        // A snapshot of the host template moves to the default image on a runtime that cannot have it.
        let inherited = inherited.filter(|name| *name != host::NAME || wish.admits_host());
        let recipe = match request.template.as_deref().or(inherited) {
            Some(name) => self.recipe_as_it_was(context, name, basis_on(name, snapshot.as_ref()))?,
            None => self.default_recipe(context, wish)?,
        };
        Ok(Named { snapshot, recipe })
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

    pub(super) fn plan(&self, context: &Context, request: Create, recipe: Option<&Recipe>) -> Result<Launch> {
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
        let (caller, policy, project) = (context.caller(), &context.policy, &context.project);
        let workspace = request.workspace.as_deref().map(|folder| {
            let each_resolved = |roots: &Vec<PathBuf>| {
                Vec::from_iter(roots.iter().map(|root| resolved(&caller.expand(root))))
            };
            let roots = [project.folder.clone()]
                .into_iter()
                .chain(project.other_roots.clone())
                .chain(each_resolved(&policy.workspace.roots))
                .collect();
            let ceiling = policy.ceiling.roots.as_ref().map(each_resolved);
            Workspace { folder: resolved(&project.folder.join(caller.expand(folder))), roots, ceiling }
        });
        let image = recipe.and_then(|recipe| match &recipe.source {
            Source::Registry { image, is_template: false } => Some(image.clone()),
            _ => None,
        });
        Ok(Launch {
            runtime: wish(context, &request).runtime,
            limits: policy.limits_for(&request),
            places: Places {
                home: resolved(&caller.home),
                state: self.state.0.clone(),
                config: resolved(&caller.config),
            },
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
        Named { snapshot, recipe }: Named,
        users_setup: &[CommandLine],
        deadline: Option<Instant>,
    ) -> Result<Created> {
        let (request, disk_mb) = (&permit.request, permit.limits.disk_mb.get());
        // A name that is taken is told before any slow work.
        drop(self.registry.reserve(&context.project.folder.to_string_lossy(), request.name.as_ref())?);
        let env = snapshot.as_ref().map(|record| record.env.clone()).unwrap_or_default();
        let env = env.with(request.env.as_ref().unwrap_or(&Default::default())).map_err(Error::invalid)?;
        let mut content = match (&permit.workspace, snapshot.clone()) {
            (_, Some(record)) => Content::snapshot(record, disk_mb)?,
            (workspace, None) => {
                let source = |workspace| self.source(context, workspace, &permit.places, disk_mb << 20);
                Content {
                    snapshot: None,
                    overlay: workspace
                        .as_ref()
                        .map(source)
                        .transpose()?
                        .map(Folder::new)
                        .map(Overlay::Folder),
                }
            }
        };
        // The template's pin may have moved since the snapshot was taken.
        let preferred = basis_on(&recipe.name, snapshot.as_ref()).map(|basis| &basis.image);
        let (blueprint, warning) = self.draw(context, permit, recipe, preferred, deadline).await?;
        let mut warnings = Vec::from_iter(warning.into_iter().chain(settings::distrust_warning(context)));

        // A caller's snapshot, image or variables could each put the caller's own code into the user's set-up.
        let is_due = !users_setup.is_empty() && snapshot.is_none();
        if is_due && !blueprint.is_users_choice {
            warnings.push(
                "the user's `setup` was not run: it runs only on a template, or on their default image"
                    .into(),
            );
        } else if is_due {
            let mut rest = None;
            if let (Some(Overlay::Folder(folder)), Some(patterns)) =
                (&mut content.overlay, &context.policy.setup_inputs)
            {
                let (inputs, others) = folder.split(patterns)?;
                (*folder, rest) = (inputs, Some(Overlay::Folder(others)));
            }
            let stage = Stage { commands: users_setup.to_vec(), phase: Phase::Setup, env: Env::default() };
            let result = self.set_up(context, &blueprint, stage, content, deadline, &mut warnings).await?;
            content = Content { overlay: rest, ..Content::snapshot(result, disk_mb)? };
        }
        if let Some(commands) = request.setup.clone().filter(|commands| !commands.is_empty()) {
            let stage = Stage { commands, phase: Phase::Agent, env: env.clone() };
            let result = self.set_up(context, &blueprint, stage, content, deadline, &mut warnings).await?;
            content = Content::snapshot(result, disk_mb)?;
        }

        let owner = (context.caller().door != Door::Cli).then_some(context.session.id);
        let own = Particulars {
            id,
            name: request.name.clone(),
            owner,
            phase: Phase::Agent,
            env,
            patience: Patience::Usual,
            is_recorded: true,
        };
        let (_, created) = self.boot(context, &blueprint, own, &content).await?;
        Ok(Created { warnings: [warnings, created.warnings].concat(), ..created })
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

    fn source(
        &self,
        context: &Context,
        workspace: &Workspace,
        places: &Places,
        max_bytes: u64,
    ) -> Result<workspace::Source> {
        let Workspace { folder, roots, .. } = workspace;
        if !folder.is_dir() {
            let project = context.project.folder.display();
            return Err(Error::not_found(format!(
                "{} is not a folder on the host. Use \".\" for the project, {project}",
                folder.display()
            )));
        }
        let catalogue = self.catalogue(context)?;
        let own_paths = [&places.state, &places.config, catalogue.folder(), catalogue.library.folder()];
        Ok(workspace::Source {
            folder: folder.clone(),
            roots: places.usable_roots(roots),
            policy: context.policy.workspace.clone(),
            own_paths: own_paths.map(resolved).into_iter().chain(secret_files(context)).collect(),
            caller: context.caller().clone(),
            max_bytes,
        })
    }
}

/// The image that a snapshot lies over, if it was taken on this template.
fn basis_on<'a>(template: &str, snapshot: Option<&'a SnapshotRecord>) -> Option<&'a Basis> {
    snapshot.filter(|record| record.info.template == template)?.basis.as_ref()
}

/// A caller that leaves the choice open gets the user's.
pub(super) fn wish(context: &Context, request: &Create) -> Wish {
    let named = request.runtime.filter(|&runtime| runtime != RuntimeChoice::Auto);
    Wish { runtime: named.unwrap_or(context.policy.runtime), floor: context.policy.floor }
}

/// `path` with its links resolved, as far as it exists. Policy then gives the same answer about a
/// forbidden folder whether it exists or not.
fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.components().next_back()) {
        (Some(parent), Some(last)) => resolved(parent).join(last),
        _ => path.to_owned(),
    })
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

fn secret_files(context: &Context) -> impl Iterator<Item = PathBuf> {
    context.policy.secret_files.iter().map(|file| resolved(&context.caller().expand(file)))
}
