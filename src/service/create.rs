//! `create`: from a request to a sandbox that is ready for its first command.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::content::Content;
use super::guest::Guest;
use super::sandbox::{Origin, Sandbox};
use super::{Context, Service, snapshots, timestamp};
use crate::api::{
    Code, Create, Created, Door, Error, Result, RuntimeChoice, SandboxId, SandboxInfo, WORKDIR,
};
use crate::gate::{Launch, Permit, Workspace};
use crate::image::{self, Fitted, Recipe, Source, Template, host};
use crate::policy::Places;
use crate::runtime::{Chosen, Spec, Wish};
use crate::store::{Basis, SnapshotRecord};
use crate::workspace;

/// What a request names, once it has been looked up.
struct Named {
    snapshot: Option<SnapshotRecord>,
    recipe: Recipe,
}

impl Service {
    pub(super) async fn create(&self, context: &Context, request: Create) -> Result<Created> {
        let id = SandboxId::random()?;
        // A request for what does not exist passes the gate too, so that the attempt is on record.
        let named = self.look_up(context, &request).await;
        let launch = self.plan(context, request, named.as_ref().ok())?;
        let permit = self.gate.admit(&context.asker(), Some(&id), launch)?;
        self.launch(context, id, permit, named?).await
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
        &self,
        context: &Context,
        id: SandboxId,
        permit: Permit<Launch>,
        named: Named,
    ) -> Result<Created> {
        let (Launch { request, limits, workspace, places, .. }, Named { snapshot, recipe }) =
            (permit.into_inner(), named);
        let project = context.project.folder.to_string_lossy().into_owned();
        let slot = self.registry.reserve(&project, request.name.as_ref())?;
        let env = snapshot.as_ref().map(|record| record.env.clone()).unwrap_or_default();
        let env = env.with(request.env.as_ref().unwrap_or(&Default::default())).map_err(Error::invalid)?;
        // The template's pin may have moved since the snapshot was taken.
        let snapshots_image = snapshot
            .as_ref()
            .filter(|record| record.info.template == recipe.name)
            .and_then(|record| Some(record.basis.as_ref()?.image.clone()));
        let content = match (workspace, snapshot) {
            (Some(workspace), _) => {
                Content::Folder(self.source(context, workspace, &places, limits.disk_mb.get() << 20)?)
            }
            (None, Some(record)) => Content::snapshot(record, limits.disk_mb.get())?,
            (None, None) => Content::Empty,
        };

        let is_host = recipe.source == Source::Host;
        let Chosen { runtime, warning } =
            self.runtimes.choose(context.caller(), wish(context, &request), is_host).await?;
        let image = match is_host {
            true => None,
            false => Some(self.provide(context, &recipe, snapshots_image.as_ref(), &runtime).await?),
        };
        let template = match &image {
            Some(image) => Template::Image(Fitted::new(image.clone(), &recipe)),
            None => Template::Host(host_view(context, &places)?),
        };
        let basis =
            image.as_ref().map(|image| Basis { image: image.id.clone(), user: recipe.user, env: recipe.env });
        let started = runtime.start(&Spec { id: &id, template: &template, limits }).await?;
        let guest = Guest::new(started.machine);
        let info = SandboxInfo {
            sandbox_id: id.clone(),
            name: request.name,
            project,
            template: recipe.name,
            runtime: runtime.name(),
            isolation: started.isolation,
            workspace: content.origin(),
            created_at: timestamp(),
            expires_in_seconds: limits.ttl_seconds.get(),
        };
        let mut warnings: Vec<_> = warning.into_iter().chain(started.warnings).collect();
        warnings.extend(content.fill(&guest, basis.as_ref(), &self.store).await?);

        let owner = (context.caller().door != Door::Cli).then_some(context.session.id);
        self.registry.insert(
            Arc::new(Sandbox::new(info, Origin { owner, env, basis, _image: image }, limits, guest)),
            slot,
        )?;
        Ok(Created {
            sandbox_id: id,
            runtime: runtime.name(),
            isolation: started.isolation,
            workdir: WORKDIR.into(),
            limits: started.limits,
            warnings,
        })
    }

    fn source(
        &self,
        context: &Context,
        workspace: Workspace,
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
            folder,
            roots: places.usable_roots(&roots),
            policy: context.policy.workspace.clone(),
            own_paths: own_paths.map(resolved).into(),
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
    Ok(host::View::of(&host::Machine { caller, extra: &extra, private: &private }))
}
