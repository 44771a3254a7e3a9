//! `create`: from a request to a sandbox that is ready for its first command.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::boot::{Blueprint, Particulars};
use super::content::{Content, Folder};
use super::setup::{self, Stage};
use super::{Context, Service, snapshots};
use crate::api::{Code, CommandLine, Create, Created, Door, Env, Error, Result, RuntimeChoice, SandboxId};
use crate::gate::{Launch, Permit, Workspace};
use crate::image::{self, Fitted, Recipe, Source, Template, host};
use crate::policy::Places;
use crate::policy::network::{Phase, SecretSource};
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
        let id = SandboxId::random()?;
        // A request for what does not exist passes the gate too, so that the attempt is on record.
        let named = self.look_up(context, &request).await;
        let launch = self.plan(context, request, named.as_ref().ok())?;
        let permit = self.gate.admit(&context.asker(), Some(&id), launch)?;
        self.launch(context, id, permit, named?, users_setup).await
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
        let recipe = match (request.template.as_deref().or(inherited), &snapshot) {
            (Some(name), Some(SnapshotRecord { info, basis: Some(basis), .. })) if name == info.template => {
                // The template may have changed or gone since.
                let recipe = match (self.catalogue(context)?.find(name), name.parse()) {
                    (Err(error), Ok(name)) if error.code == Code::NotFound => Recipe::own(&name),
                    (found, _) => found?,
                };
                Recipe { user: basis.user.clone(), env: basis.env.clone(), ..recipe }
            }
            (Some(name), _) => self.catalogue(context)?.find(name)?,
            (None, _) => self.default_recipe(context, wish)?,
        };
        Ok(Named { snapshot, recipe })
    }

    pub(super) fn default_recipe(&self, context: &Context, wish: Wish) -> Result<Recipe> {
        let usual = if wish.admits_host() { host::NAME } else { image::BASE };
        self.catalogue(context)?.find(context.policy.template.as_deref().unwrap_or(usual))
    }

    fn plan(&self, context: &Context, request: Create, named: Option<&Named>) -> Result<Launch> {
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
            let configured = policy.workspace.roots.iter().map(|root| resolved(&caller.expand(root)));
            let roots = [project.folder.clone()]
                .into_iter()
                .chain(project.other_roots.clone())
                .chain(configured)
                .collect();
            Workspace { folder: resolved(&project.folder.join(caller.expand(folder))), roots }
        });
        let image = named.and_then(|named| match &named.recipe.source {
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
            image,
            workspace,
            request,
        })
    }

    async fn launch(
        self: &Arc<Self>,
        context: &Context,
        id: SandboxId,
        permit: Permit<Launch>,
        Named { snapshot, recipe }: Named,
        users_setup: &[CommandLine],
    ) -> Result<Created> {
        let deadline = (context.caller().door == Door::Mcp).then(|| Instant::now() + AGENTS_PATIENCE);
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
                    folder: workspace.as_ref().map(source).transpose()?.map(Folder::new),
                }
            }
        };
        let (blueprint, warning) = self.draw(context, &permit, recipe, snapshot.as_ref(), deadline).await?;
        let mut warnings = Vec::from_iter(warning);

        // A caller's snapshot, image or variables could each put the caller's own code into the user's set-up.
        let is_due = !users_setup.is_empty() && snapshot.is_none();
        if is_due && !blueprint.is_users_choice {
            warnings.push(
                "the user's `setup` was not run: it runs only on a template, or on their default image"
                    .into(),
            );
        } else if is_due {
            let mut rest = None;
            if let (Some(folder), Some(patterns)) = (&mut content.folder, &context.policy.setup_inputs) {
                let (inputs, others) = folder.split(patterns)?;
                (*folder, rest) = (inputs, Some(others));
            }
            let stage = Stage { commands: users_setup.to_vec(), phase: Phase::Setup, env: Env::default() };
            let result = self.set_up(context, &blueprint, stage, content, deadline, &mut warnings).await?;
            content = Content { folder: rest, ..Content::snapshot(result, disk_mb)? };
        }
        if let Some(commands) = request.setup.clone().filter(|commands| !commands.is_empty()) {
            let stage = Stage { commands, phase: Phase::Agent, env: env.clone() };
            let result = self.set_up(context, &blueprint, stage, content, deadline, &mut warnings).await?;
            content = Content::snapshot(result, disk_mb)?;
        }

        let owner = (context.caller().door != Door::Cli).then_some(context.session.id);
        let own = Particulars { id, name: request.name.clone(), owner, phase: Phase::Agent, env };
        let (_, created) = self.boot(context, &blueprint, own, &content).await?;
        Ok(Created { warnings: [warnings, created.warnings].concat(), ..created })
    }

    /// Chooses the runtime, and makes the template ready on it. The choice may come with a warning.
    async fn draw(
        &self,
        context: &Context,
        Launch { request, limits, places, image, .. }: &Launch,
        recipe: Recipe,
        snapshot: Option<&SnapshotRecord>,
        deadline: Option<Instant>,
    ) -> Result<(Arc<Blueprint>, Option<String>)> {
        let is_host = recipe.source == Source::Host;
        let Chosen { runtime, warning } =
            self.runtimes.choose(context.caller(), wish(context, request), is_host).await?;
        let (template, basis) = if is_host {
            (Template::Host(host_view(context, places)?), None)
        } else {
            // The template's pin may have moved since the snapshot was taken.
            let known = snapshot
                .filter(|record| record.info.template == recipe.name)
                .and_then(|record| record.basis.as_ref());
            let image =
                self.provide(context, &recipe, known.map(|basis| &basis.image), &runtime, deadline).await?;
            let basis = Basis { image: image.id.clone(), user: recipe.user.clone(), env: recipe.env.clone() };
            (Template::Image(Fitted::new(image, &recipe)), Some(basis))
        };
        let blueprint = Blueprint {
            is_users_choice: image.as_ref().is_none_or(|image| context.policy.is_default_image(image)),
            template_name: recipe.name,
            limits: *limits,
            allow_hosts: request.allow_hosts.clone(),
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
        let Workspace { folder, roots } = workspace;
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

/// A caller that leaves the choice open gets the user's.
pub(super) fn wish(context: &Context, request: &Create) -> Wish {
    let named = request.runtime.filter(|&runtime| runtime != RuntimeChoice::Auto);
    Wish { runtime: named.unwrap_or(context.policy.runtime), floor: context.policy.floor() }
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

/// Those that credentials are read from, which no sandbox may be given by another road.
fn secret_files(context: &Context) -> impl Iterator<Item = PathBuf> {
    context.policy.credentials.iter().filter_map(|credential| match &credential.source {
        SecretSource::File(file) => Some(resolved(&context.caller().expand(file))),
        _ => None,
    })
}
