//! Turns a `create` into what the gate is asked about, and its permit into a template that is ready on a runtime.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::time::Instant;

use super::setup_run::{self, SetupStage};
use super::start::Launcher;
use super::{setup, snapshot};
use crate::api::{
    self, Code, Create, Digest, Env, Error, ImageRef, Name, Result, SandboxId, Stack, Volumes, WorkspaceMode,
};
use crate::gate::{CallContext, CreatePlan, Permit, Receipt};
use crate::image::{ConfiguredImage, Image, ProgressMeter, Recipe, Source, Template, derive, host};
use crate::policy::network::Phase;
use crate::policy::{HostPaths, Policy};
use crate::runtime::{Chosen, Runtime, Runtimes};
use crate::sandbox::SandboxSpec;
use crate::store::{Basis, SnapshotRecord, StoredKind};
use crate::templates::resolve::{self, runtime_request};
use crate::templates::{Images, ResolvedSpec, images};
use crate::util::{blocking, resolve_links};
use crate::working_copy::{InitialFiles, folders};

pub struct Resolver {
    pub launcher: Arc<Launcher>,
    pub runtimes: Arc<dyn Runtimes>,
    pub images: Arc<Images>,
}

/// What is known of a sandbox's runtime and image before its template is resolved.
#[derive(Default)]
pub struct Preferences<'a> {
    /// The runtime of its spare machine.
    pub runtime: Option<Chosen>,
    /// The image that it or its snapshot ran on, which the template's pin may have left since.
    pub image: Option<&'a Digest>,
}

impl Resolver {
    /// Fills in a request's defaults and resolves its folder. `template` is `None` if the request names what does not exist.
    pub async fn plan(
        &self,
        context: &CallContext,
        request: Create,
        template: Option<(&Recipe, &Stack)>,
        snapshot: Option<&SnapshotRecord>,
    ) -> Result<CreatePlan> {
        check_combination(&request)?;
        let policy = &context.policy;
        let places = self.launcher.folders.places(context);
        // Rescued changes go back onto their folder, while that is there.
        let rescued = snapshot.filter(|record| record.kind == StoredKind::RescuedChanges);
        let of_rescued = rescued.and_then(|record| {
            Some(folders::workspace_at(context, record.workspace.as_ref()?, Some(&record.info.project)))
        });
        let named = request.workspace.as_deref().map(|folder| folders::workspace_at(context, folder, None));
        let workspace = named.or(of_rescued.filter(|workspace| workspace.folder.is_dir()));
        let reveals =
            match workspace.as_ref().filter(|_| request.workspace_mode == Some(WorkspaceMode::Mount)) {
                // The gate refuses what the policy does, so that the refusal is on record.
                Some(workspace) if policy.check_workspace(workspace, &places).is_ok() => {
                    self.runtimes.choose(context, runtime_request(context, &request), false).await?;
                    let (_, view) = self.launcher.folders.view(context, workspace).await?;
                    Some(view.secrets().iter().map(|path| path.to_string_lossy().into()).collect())
                }
                mounted => mounted.map(|_| Vec::new()),
            };
        Ok(CreatePlan {
            image: template.and_then(|(recipe, _)| match &recipe.source {
                Source::Registry { image, is_template: false } => Some(image.clone()),
                _ => None,
            }),
            service_images: template
                .map(|(recipe, stack)| callers_service_images(policy, recipe, stack))
                .unwrap_or_default(),
            runtime: runtime_request(context, &request).runtime,
            limits: policy.limits_for(&request),
            places,
            reveals,
            new_hosts: policy.unconfigured_hosts(request.allow_hosts.as_deref().unwrap_or_default()),
            folder: workspace
                .as_ref()
                .map(|workspace| workspace.folder.clone())
                .or_else(|| snapshot?.workspace.as_ref().map(PathBuf::from)),
            workspace,
            request,
        })
    }

    /// Chooses the runtime, and makes the template ready on it. The choice may come with a warning.
    pub async fn resolve(
        &self,
        context: &CallContext,
        permit: &Permit<CreatePlan>,
        recipe: Recipe,
        preferred: Preferences<'_>,
        deadline: Option<Instant>,
    ) -> Result<(Arc<ResolvedSpec>, Option<String>)> {
        let CreatePlan { request, limits, places, image, new_hosts, folder, .. } = &**permit;
        let is_host = recipe.source == Source::Host;
        if recipe.is_privileged && request.workspace_mode == Some(WorkspaceMode::ReadOnly) {
            return Err(Error::invalid(
                "this template is privileged, so its root could write a `read_only` workspace. Use the workspace_mode `copy`",
            ));
        }
        let wanted = runtime_request(context, request).for_template(&recipe);
        let Chosen { runtime, warning } = match preferred.runtime {
            Some(chosen) => chosen,
            None => self.runtimes.choose(context, wanted, is_host).await?,
        };
        let workdir = folder.clone().filter(|folder| {
            folder.to_str().is_some()
                && api::may_be_mounted_at(folder)
                && !Path::new(api::SANDBOX_HOME).starts_with(folder)
        });
        let (template, basis) = if is_host {
            (Template::Host(host_view(context, places, workdir.clone()).await?), None)
        } else {
            let image = self
                .prepare_image(context, permit.receipt(), &recipe, preferred.image, &runtime, deadline)
                .await?;
            let basis = Basis { image: image.id.clone(), user: recipe.user.clone(), env: recipe.env.clone() };
            (Template::Image(ConfiguredImage::new(image, &recipe)), Some(basis))
        };
        let spec = ResolvedSpec {
            admitted: permit.receipt(),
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
        Ok((Arc::new(spec), warning))
    }

    /// Resolves a stored spec under today's policy, for a replay or a restart. It passes the gate as a `create`.
    pub async fn resolve_stored(
        &self,
        context: &CallContext,
        target: StoredTarget<'_>,
        stored: &SandboxSpec,
        deadline: Option<Instant>,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<ResolvedSpec>> {
        if context.policy.check_limits(&stored.limits).is_err() {
            warnings.push("it had higher limits than today's policy allows".into());
        }
        let request = Create { name: target.name.cloned(), ..request_like(&context.policy, stored) };
        let recipe = resolve::recipe_with_basis(
            &self.images.catalogue(context)?,
            &stored.template,
            stored.basis.as_ref(),
        )?;
        let mut plan = self.plan(context, request, Some((&recipe, &stored.stack)), None).await?;
        plan.folder = target.folder.map(Into::into);
        let gate = &self.launcher.gate;
        let permit = gate.admit(context, Some(target.id), plan).await?;
        let preferred = Preferences { runtime: None, image: stored.basis.as_ref().map(|basis| &basis.image) };
        let resolved = self.resolve(context, &permit, recipe, preferred, deadline).await;
        resolved.map(|(spec, _)| spec).inspect_err(|_| gate.refund(&permit))
    }

    /// Returns a recipe's image, installed on this runtime. That may take a pull, and a run of the template's set-up.
    pub async fn prepare_image(
        &self,
        context: &CallContext,
        admitted: Receipt,
        recipe: &Recipe,
        preferred: Option<&Digest>,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        let image = match self.images.find(context, recipe, preferred).await? {
            Some(image) => image,
            None if recipe.setup.is_empty() => self.images.obtain(context, recipe, runtime, deadline).await?,
            None => {
                let base = self.images.obtain(context, &recipe.base(), runtime, deadline).await?;
                self.derive_image(context, admitted, recipe, base, runtime, deadline).await?
            }
        };
        self.images.install(context, image, runtime, deadline).await
    }

    /// Runs a template's own `setup` on its base image, and makes a layer of the files that this writes.
    ///
    /// Nothing of a caller's reaches that sandbox, so it may reach the template's `setup_allow` unasked.
    pub async fn derive_image(
        &self,
        context: &CallContext,
        admitted: Receipt,
        recipe: &Recipe,
        base: Arc<Image>,
        runtime: &Arc<dyn Runtime>,
        deadline: Option<Instant>,
    ) -> Result<Arc<Image>> {
        let base = self.images.install(context, base, runtime, deadline).await?;
        let key = format!("{} {}", base.library.folder().display(), recipe.pin());
        let granted = context.policy.unconfigured_hosts(&recipe.setup_allow);
        context.policy.check_new_hosts(&granted)?;
        let home = Env::try_from(BTreeMap::from([("HOME".into(), derive::HOME.into())]));
        let env = home.and_then(|home| recipe.env.with(&home)).map_err(Error::invalid)?;
        let as_root = Recipe { user: Some("0".into()), is_privileged: false, env, ..recipe.base() };
        let spec = ResolvedSpec {
            template_name: recipe.name.clone(),
            is_users_choice: true,
            allow_hosts: Some(recipe.setup_allow.clone()),
            granted,
            ..ResolvedSpec::on_image(admitted, runtime.clone(), base.clone(), &as_root, context.policy.limits)
        };
        let stage = SetupStage {
            commands: recipe.setup.clone(),
            phase: Phase::Agent,
            env: Env::default(),
            volumes: Volumes::default(),
            remedy: (Code::Unavailable, format!("It belongs to the template `{}`", recipe.name)),
        };
        let launcher = self.launcher.clone();
        let detached = context.detached();
        let recipe = recipe.clone();
        let lines = context.progress.downgrade();
        let work = |meter: ProgressMeter| {
            Ok(async move {
                let temporary = setup_run::run(
                    &launcher,
                    &detached,
                    &spec,
                    &stage,
                    &InitialFiles::default(),
                    &meter,
                    lines,
                )
                .await?;
                meter.begin("saving the template", 0);
                let sandbox = &temporary.sandbox;
                let id =
                    snapshot::save_files(sandbox, sandbox.new_record(StoredKind::User)?).await?.snapshot_id;
                let store = sandbox.snapshots.store.clone();
                blocking(move || {
                    let image = derive::derive(&base, &recipe.pin(), &meter, |send| store.restore(&id, send));
                    store.remove(&id)?;
                    image.and_then(|image| {
                        images::unpin_derived(&base.library, &recipe, Some(&recipe.pin())).map(|()| image)
                    })
                })
                .await
            })
        };
        self.images.jobs.join(key, &context.progress, deadline, work).await
    }
}

/// The sandbox that a stored spec is resolved for.
pub struct StoredTarget<'a> {
    pub id: &'a SandboxId,
    pub name: Option<&'a Name>,
    /// The host folder that its workspace began as.
    pub folder: Option<&'a str>,
}

/// Refuses arguments that do not go together.
fn check_combination(request: &Create) -> Result<()> {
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
    Ok(())
}

/// Returns the images of those services that neither the user's config nor the template declares.
fn callers_service_images(policy: &Policy, recipe: &Recipe, stack: &Stack) -> Vec<ImageRef> {
    let mut images = Vec::new();
    for (_, _, image) in stack.images() {
        let is_users = recipe
            .services
            .values()
            .chain(policy.services.values())
            .any(|spec| spec.image.as_ref() == Some(image));
        if !is_users && !images.contains(image) {
            images.push(image.clone());
        }
    }
    images
}

/// Returns a request for a sandbox like a stored one. It leaves out higher limits than the policy allows, and the hosts that
/// the user approved for the original alone.
pub fn request_like(
    policy: &Policy,
    SandboxSpec { template, runtime, limits, allow_hosts, .. }: &SandboxSpec,
) -> Create {
    let approved = policy.unconfigured_hosts(allow_hosts.as_deref().unwrap_or_default());
    let most = policy.limits;
    Create {
        template: template.parse().ok(),
        runtime: Some(*runtime),
        allow_hosts: allow_hosts
            .clone()
            .map(|hosts| hosts.into_iter().filter(|host| !approved.contains(host)).collect()),
        cpus: Some(limits.cpus).filter(|cpus| *cpus <= most.cpus),
        memory_mb: Some(limits.memory_mb).filter(|memory| *memory <= most.memory_mb),
        disk_mb: Some(limits.disk_mb).filter(|disk| *disk <= most.disk_mb),
        pids: Some(limits.pids).filter(|pids| *pids <= most.pids),
        ttl_seconds: Some(limits.ttl_seconds).filter(|ttl| *ttl <= most.ttl_seconds),
        ..Create::default()
    }
}

/// Returns what a `host` sandbox sees of this machine.
async fn host_view(
    context: &CallContext,
    places: &HostPaths,
    workdir: Option<PathBuf>,
) -> Result<host::View> {
    let caller = context.caller();
    let extra: Vec<_> = context.policy.show.iter().map(|folder| caller.expand(folder)).collect();
    if let Some((folder, objection)) =
        extra.iter().find_map(|folder| Some((folder, places.refusal_reason(&resolve_links(folder))?)))
    {
        let config = places.config.display();
        return Err(Error::denied(format!(
            "{} is never shown: {objection}. The user must take it out of host.show in {config}",
            folder.display()
        )));
    }
    let secret_files = Vec::from_iter(folders::secret_files(context));
    let request_context = context.request.clone();
    let places = places.clone();
    blocking(move || {
        Ok(host::View::of(&host::HostContext {
            caller: request_context.caller(),
            places: &places,
            is_local: !request_context.project.is_remote(),
            project: &request_context.project.folder,
            workdir: workdir.as_deref(),
            extra: &extra,
            secret_files: &secret_files,
        }))
    })
    .await
}
