//! From a `create` to what the gate is asked about, and from its permit to a blueprint.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::time::Instant;

use super::boot::Blueprint;
use super::work::{resolved, secret_files, workspace_at};
use super::{Context, Service, setup};
use crate::api::{self, Create, Digest, Error, Result, RuntimeChoice, Stack, WorkspaceMode};
use crate::gate::Launch;
use crate::image::{Fitted, Recipe, Source, Template, host};
use crate::policy::Places;
use crate::runtime::{Chosen, Wish};
use crate::store::{Basis, SnapshotRecord};
use crate::util::blocking;

impl Service {
    pub(super) async fn plan_launch(
        &self,
        context: &Context,
        request: Create,
        named: Option<(&Recipe, &Stack)>,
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
        if mode != WorkspaceMode::Copy && request.persistent == Some(true) {
            return Err(Error::invalid("a persistent sandbox needs the workspace_mode `copy`"));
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
                self.runtimes.choose(context, wish(context, &request), false).await?;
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
        let image = named.and_then(|(recipe, _)| match &recipe.source {
            Source::Registry { image, is_template: false } => Some(image.clone()),
            _ => None,
        });
        let mut service_images = Vec::new();
        for (recipe, (_, _, image)) in
            named.into_iter().flat_map(|(recipe, stack)| stack.images().map(move |one| (recipe, one)))
        {
            let is_users = recipe
                .services
                .values()
                .chain(policy.services.values())
                .any(|spec| spec.image.as_ref() == Some(image));
            service_images.extend((!is_users && !service_images.contains(image)).then(|| image.clone()));
        }
        Ok(Launch {
            service_images,
            runtime: wish(context, &request).runtime,
            limits: policy.limits_for(&request),
            places,
            reveals,
            new_hosts: policy.beyond_config(request.allow_hosts.as_deref().unwrap_or_default()),
            image,
            folder: workspace
                .as_ref()
                .map(|workspace| workspace.folder.clone())
                .or_else(|| snapshot?.workspace.as_ref().map(PathBuf::from)),
            workspace,
            request,
        })
    }

    /// Chooses the runtime unless that is done, and makes the template ready on it. The choice may come with a warning.
    pub(super) async fn draw(
        self: &Arc<Self>,
        context: &Context,
        Launch { request, limits, places, image, new_hosts, folder, .. }: &Launch,
        recipe: Recipe,
        (chosen, preferred): (Option<Chosen>, Option<&Digest>),
        deadline: Option<Instant>,
    ) -> Result<(Arc<Blueprint>, Option<String>)> {
        let is_host = recipe.source == Source::Host;
        let Chosen { runtime, warning } = match chosen {
            Some(chosen) => chosen,
            None => self.runtimes.choose(context, wish(context, request), is_host).await?,
        };
        let workdir = folder.clone().filter(|folder| {
            folder.to_str().is_some()
                && api::may_be_mounted_at(folder)
                && !Path::new(api::SANDBOX_HOME).starts_with(folder)
        });
        let (template, basis) = if is_host {
            (Template::Host(host_view(context, places, workdir.clone()).await?), None)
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
            workdir,
        };
        Ok((Arc::new(blueprint), warning))
    }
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

async fn host_view(context: &Context, places: &Places, workdir: Option<PathBuf>) -> Result<host::View> {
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
    let secret_files = Vec::from_iter(secret_files(context));
    let asker = context.asker.clone();
    let places = places.clone();
    blocking(move || {
        Ok(host::View::of(&host::Machine {
            caller: asker.caller(),
            places: &places,
            is_local: !asker.project.is_remote(),
            project: &asker.project.folder,
            workdir: workdir.as_deref(),
            extra: &extra,
            secret_files: &secret_files,
        }))
    })
    .await
}
