//! Looks up what a `create` names: its snapshot, its template, and the services that it is to have.

use crate::api::{self, Create, Env, Error, Name, Result, RuntimeChoice, Stack, WorkspaceMode};
use crate::formats::compose;
use crate::formats::devcontainer::DevContainer;
use crate::gate::CallContext;
use crate::image::{Recipe, host};
use crate::policy::Policy;
use crate::snapshots::{RestoreScope, Snapshots};
use crate::store::{MachineShape, SnapshotRecord, StoredKind};
use crate::templates::{project_files, resolve};
use crate::util::blocking;
use crate::working_copy::HostFolders;

/// How much of the user's config a `create` follows.
#[derive(Clone, Copy, PartialEq)]
pub enum CreateMode {
    Full,
    /// The sandbox only shows that a runtime works, so it has none of the user's set-up, services and volumes.
    HealthCheck,
}

pub struct CreateInputs {
    pub snapshot: Option<SnapshotRecord>,
    /// How much of the snapshot is restored.
    pub scope: RestoreScope,
    pub recipe: Recipe,
    pub stack: Stack,
    pub devcontainer: Option<DevContainer>,
    pub warnings: Vec<String>,
}

/// Looks a request's names up. The request gains what a machine's snapshot or a devcontainer decides.
/// `resumed` stands for the snapshot of a sandbox that is resumed.
pub async fn look_up(
    snapshots: &Snapshots,
    folders: &HostFolders,
    context: &CallContext,
    request: &mut Create,
    mode: CreateMode,
    resumed: Option<SnapshotRecord>,
) -> Result<CreateInputs> {
    let mut snapshot = match &request.from_snapshot {
        Some(reference) => Some(snapshots.find(context, reference).await?),
        None => resumed,
    };
    if let Some(record) = &mut snapshot {
        // Rescued changes have only files of the project.
        if record.kind == StoredKind::RescuedChanges {
            record.env = record
                .env
                .filter_map(|name, value| (name != crate::api::AGENT_VARIABLE).then(|| value.into()));
        }
        context.check_may_use(&record.env)?;
    }
    let (variables, services) = snapshot.as_mut().map(SnapshotRecord::take_withheld).unwrap_or_default();
    let scope =
        snapshot.as_ref().map_or(Ok(RestoreScope::AllFiles), |record| fit_to_machine(request, record))?;
    let (recipe, devcontainer) = find_template(folders, context, request, snapshot.as_ref()).await?;
    let mut inputs =
        CreateInputs { snapshot, scope, recipe, stack: Stack::default(), devcontainer, warnings: Vec::new() };
    inputs.add_services(folders, context, request, mode).await?;
    if mode == CreateMode::Full {
        inputs.add_devcontainer(request);
    }
    inputs.warn_of_withheld(&context.policy, request, variables, services);
    if mode == CreateMode::HealthCheck {
        inputs.stack = Stack::default();
    }
    inputs.stack.check().map(|()| inputs)
}

async fn find_template(
    folders: &HostFolders,
    context: &CallContext,
    request: &Create,
    snapshot: Option<&SnapshotRecord>,
) -> Result<(Recipe, Option<DevContainer>)> {
    let wanted = resolve::runtime_request(context, request);
    // A snapshot of the host template moves to the default image on a runtime that cannot have that template.
    let inherited = snapshot
        .map(|record| record.info.template.as_str())
        .filter(|name| *name != host::NAME || wanted.admits_host());
    let name =
        request.template.as_deref().or(inherited).unwrap_or(resolve::default_template(context, wanted));
    let env = request.env.clone().unwrap_or_default();
    if let Some(found) =
        folders.devcontainer(context, name, request.workspace.as_deref().unwrap_or("."), &env).await?
    {
        return Ok((found.recipe, Some(found.file)));
    }
    let catalogue = resolve::catalogue(context, &folders.state)?;
    Ok((resolve::recipe_with_basis(&catalogue, name, resolve::basis_on(name, snapshot))?, None))
}

impl CreateInputs {
    /// Adds the services of the template, the config, the snapshot and any compose file, in that order.
    async fn add_services(
        &mut self,
        folders: &HostFolders,
        context: &CallContext,
        request: &Create,
        mode: CreateMode,
    ) -> Result<()> {
        let policy = &context.policy;
        self.stack.services = self.recipe.services.clone();
        self.stack.services.extend(policy.services.clone());
        self.stack.add(self.snapshot.as_ref().map(|record| record.stack.clone()).unwrap_or_default());
        let follows_config =
            self.snapshot.is_none() && mode == CreateMode::Full && !context.project.is_remote();
        let Some(file) = request.compose.as_ref().or(policy.compose.as_ref().filter(|_| follows_config))
        else {
            return Ok(());
        };
        let outside = || {
            Error::invalid(format!("`compose`: {file} is not in /workspace. Give its path in the project"))
        };
        let file = file.in_workspace().ok_or_else(outside)?.to_owned();
        let (_, tree) = folders.unapproved_tree(context, request.workspace.as_deref().unwrap_or(".")).await?;
        let env = request.env.clone().unwrap_or_default();
        let found = blocking(move || {
            compose::read(&file, &|path| project_files::content_of(&tree, path), &env, None)
        })
        .await?;
        self.stack.services.extend(found.services);
        self.warnings.extend(found.warnings);
        Ok(())
    }

    /// Adds a devcontainer's services and volumes, and puts its commands before the request's own `setup`.
    fn add_devcontainer(&mut self, request: &mut Create) {
        let Some(file) = &mut self.devcontainer else { return };
        if request.workspace_mode.unwrap_or_default() != WorkspaceMode::Copy {
            file.drop_volumes(|path| path.in_workspace().is_some(), "is not in a copy of the project");
        }
        let DevContainer { setup, stack, volumes, warnings, .. } = file;
        for (name, path) in std::mem::take(volumes) {
            request.volumes.get_or_insert_default().entry(name).or_insert(path);
        }
        self.stack.add(std::mem::take(stack));
        self.warnings.append(warnings);
        if request.workspace.is_some() {
            request.setup.get_or_insert_default().splice(..0, setup.drain(..));
        } else if !setup.is_empty() && self.snapshot.is_none() {
            self.warnings
                .push("the devcontainer's commands were not run, since they need `workspace`".into());
        }
    }

    /// Warns of what holds a secret, and so stays out. `variables` and `services` are those that the snapshot did not keep.
    fn warn_of_withheld(
        &mut self,
        policy: &Policy,
        request: &Create,
        mut variables: Vec<String>,
        mut services: Vec<Name>,
    ) {
        let Self { recipe, stack, warnings, .. } = self;
        variables.retain(|name| {
            policy.env.iter().chain(request.env.iter().flat_map(Env::iter)).all(|(given, _)| given != *name)
        });
        services.retain(|name| !stack.services.contains_key(name));
        for spec in stack.services.values_mut() {
            spec.after.retain(|name| !services.contains(name));
        }
        warnings.extend(api::note_about_paths(
            &[&recipe.withheld_services[..], &policy.team.withheld_services].concat(),
            "these services of the server's are left out, since they hold a secret",
            "Ask the operator to name you for them in `team.services`",
        ));
        warnings.extend(api::note_about_paths(
            &variables,
            "these variables are not set, since the snapshot does not keep their values",
            "Give them in `env`",
        ));
        warnings.extend(api::note_about_paths(
            &Vec::from_iter(services.iter().map(ToString::to_string)),
            "these services are not started, since the snapshot does not keep their secrets",
            "Give `compose` again, or declare them in the config",
        ));
    }
}

/// Gives a request the runtime and limits that its snapshot's machine has. Only the files are restored if
/// there is no machine, or if the request asks for what only the snapshot's files can be given.
fn fit_to_machine(request: &mut Create, snapshot: &SnapshotRecord) -> Result<RestoreScope> {
    let Some(MachineShape { runtime, limits }) = snapshot.machine else { return Ok(RestoreScope::AllFiles) };
    let is_elsewhere = request.runtime.is_some_and(|named| ![RuntimeChoice::Auto, runtime].contains(&named));
    if is_elsewhere
        || request.template.is_some()
        || request.compose.is_some()
        || request.setup.iter().flatten().next().is_some()
    {
        return Ok(RestoreScope::AllFiles);
    }
    request.runtime = Some(runtime);
    require_saved("cpus", &mut request.cpus, limits.cpus)?;
    require_saved("memory_mb", &mut request.memory_mb, limits.memory_mb)?;
    require_saved("disk_mb", &mut request.disk_mb, limits.disk_mb)?;
    require_saved("pids", &mut request.pids, limits.pids).map(|()| RestoreScope::Machine)
}

fn require_saved<T: Copy + PartialEq + std::fmt::Display>(
    name: &str,
    asked: &mut Option<T>,
    saved: T,
) -> Result<()> {
    if *asked.get_or_insert(saved) == saved {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the snapshot's machine has a {name} of {saved}, which cannot change. Leave that out, or give `template` too, to restore its files alone"
    )))
}
