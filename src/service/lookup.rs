//! Looking up what a `create` names: its snapshot, its template, and the project's own descriptions of a machine.

use std::path::{Path, PathBuf};

use super::plan::wish;
use super::work::workspace_at;
use super::{Context, Service, machines, snapshots};
use crate::api::{Code, Create, Digest, Env, Error, Name, Result, Stack};
use crate::formats::devcontainer::{self, DevContainer, Origin};
use crate::formats::{self, compose};
use crate::image::{self, Recipe, Source, host};
use crate::runtime::Wish;
use crate::store::{Basis, SnapshotRecord};
use crate::util::blocking;
use crate::workspace::{Node, Tree};

pub struct Named {
    pub snapshot: Option<SnapshotRecord>,
    /// Its machine is restored, and not just its files.
    pub is_resumed: bool,
    pub recipe: Recipe,
    pub stack: Stack,
    pub devcontainer: Option<DevContainer>,
    pub warnings: Vec<String>,
}

/// A project's devcontainer, as a template.
pub struct Described {
    pub recipe: Recipe,
    pub folder: PathBuf,
    pub file: DevContainer,
}

impl Service {
    /// The request gains what a machine's snapshot or a devcontainer settles.
    pub(super) async fn look_up(
        &self,
        context: &Context,
        request: &mut Create,
        is_trial: bool,
    ) -> Result<Named> {
        let mut snapshot = match &request.from_snapshot {
            Some(reference) => Some(snapshots::find(&self.store, context, reference).await?),
            None => None,
        };
        let (mut variables, mut services) =
            snapshot.as_mut().map(SnapshotRecord::take_withheld).unwrap_or_default();
        let is_resumed = snapshot.as_ref().map_or(Ok(false), |record| machines::fit(request, record))?;
        let (wish, policy) = (wish(context, request), &context.policy);
        let inherited = snapshot.as_ref().map(|record| record.info.template.as_str());
        // A snapshot of the host template moves to the default image on a runtime that cannot have it.
        let inherited = inherited.filter(|name| *name != host::NAME || wish.admits_host());
        let name = request.template.as_deref().or(inherited).unwrap_or(default_template(context, wish));
        let (folder, env) =
            (request.workspace.as_deref().unwrap_or("."), request.env.clone().unwrap_or_default());
        variables.retain(|name| policy.env.iter().chain(env.iter()).all(|(given, _)| given != *name));
        let (recipe, mut devcontainer) = match self.described(context, name, folder, &env).await? {
            Some(Described { recipe, file, .. }) => (recipe, Some(file)),
            None => (self.recipe_as_it_was(context, name, basis_on(name, snapshot.as_ref()))?, None),
        };

        let (mut stack, mut warnings) =
            (Stack { services: recipe.services.clone(), ..Stack::default() }, Vec::new());
        stack.services.extend(policy.services.clone());
        stack.add(snapshot.as_ref().map(|record| record.stack.clone()).unwrap_or_default());
        let is_projects_due = snapshot.is_none() && !is_trial && !context.project.is_remote();
        if let Some(file) = request.compose.as_ref().or(policy.compose.as_ref().filter(|_| is_projects_due)) {
            let outside = || {
                Error::invalid(format!(
                    "`compose`: {file} is not in /workspace. Give its path in the project"
                ))
            };
            let (file, tree) = (
                file.in_workspace().ok_or_else(outside)?.to_owned(),
                self.files_of(context, folder).await?.1,
            );
            let found =
                blocking(move || compose::read(&file, &|path| content_of(&tree, path), &env, None)).await?;
            stack.services.extend(found.services);
            warnings.extend(found.warnings);
        }
        if let Some(DevContainer { setup, stack: own, warnings: about, .. }) =
            devcontainer.as_mut().filter(|_| !is_trial)
        {
            stack.add(std::mem::take(own));
            warnings.append(about);
            if request.workspace.is_some() {
                request.setup.get_or_insert_default().splice(..0, setup.drain(..));
            } else if !setup.is_empty() && snapshot.is_none() {
                warnings.push("the devcontainer's commands were not run, since they need `workspace`".into());
            }
        }
        services.retain(|name| !stack.services.contains_key(name));
        stack.services.values_mut().for_each(|spec| spec.after.retain(|name| !services.contains(name)));
        warnings.extend(crate::api::remark(
            &[&recipe.withheld_services[..], &policy.team.withheld_services].concat(),
            "these services of the server's are left out, since they hold a secret",
            "Ask the operator to name you for them in `team.services`",
        ));
        warnings.extend(crate::api::remark(
            &variables,
            "these variables are not set, since the snapshot does not keep their values",
            "Give them in `env`",
        ));
        warnings.extend(crate::api::remark(
            &Vec::from_iter(services.iter().map(ToString::to_string)),
            "these services are not started, since the snapshot does not keep their secrets",
            "Give `compose` again, or declare them in the config",
        ));
        let stack = if is_trial { Stack::default() } else { stack };
        stack.check().map(|()| Named { snapshot, is_resumed, recipe, stack, devcontainer, warnings })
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
        self.catalogue(context)?.find(default_template(context, wish))
    }

    /// `None` unless the name is `devcontainer`, and the user has no template of that name.
    pub(super) async fn described(
        &self,
        context: &Context,
        name: &str,
        folder: &str,
        env: &Env,
    ) -> Result<Option<Described>> {
        if name != devcontainer::NAME
            || self.catalogue(context)?.named(&name.parse().map_err(Error::internal)?)?.is_some()
        {
            return Ok(None);
        }
        let ((folder, tree), env) = (self.files_of(context, folder).await?, env.clone());
        let inner = tree
            .get(".devcontainer".as_ref())
            .and_then(Node::folder)
            .into_iter()
            .flat_map(|inner| inner.nodes.keys());
        let inner = inner.map(|name| Path::new(".devcontainer").join(name).join("devcontainer.json"));
        let found = devcontainer::PLACES
            .map(PathBuf::from)
            .into_iter()
            .chain(inner)
            .find(|path| tree.leaf(path).is_some());
        let (path, name) = (
            found.unwrap_or(devcontainer::PLACES[0].into()),
            folder.file_name().unwrap_or_default().to_owned(),
        );
        let file = blocking(move || {
            devcontainer::read(&path, &|path| content_of(&tree, path), &name.to_string_lossy(), &env)
        })
        .await?;
        let recipe = match &file.origin {
            Origin::Image(image) => Recipe::of_image(image.clone()),
            Origin::Dockerfile { file, .. } => {
                let key = Digest::of(folder.as_os_str().as_encoded_bytes());
                let name: Name = format!("{}-{:.12}", devcontainer::NAME, key.hex())
                    .try_into()
                    .map_err(Error::internal)?;
                Recipe { source: Source::Own(Some(folder.join(file))), ..Recipe::own(&name) }
            }
        };
        Ok(Some(Described { recipe: Recipe { user: file.user.clone(), ..recipe }, folder, file }))
    }

    /// What a sandbox would get of a folder. It is read before the gate, so it must need no approval.
    async fn files_of(&self, context: &Context, folder: &str) -> Result<(PathBuf, Tree)> {
        let workspace = workspace_at(context, folder, None);
        if context.policy.check_workspace(&workspace, &self.places(context))?.is_some() {
            return Err(Error::denied(
                "a compose file or a devcontainer is read only from the project, or from workspace.roots. Do without it",
            ));
        }
        let (_, view) = self.view(context, &workspace).await?;
        Ok((workspace.folder, view.tree().clone()))
    }
}

pub fn default_template(context: &Context, wish: Wish) -> &str {
    context.policy.template.as_deref().unwrap_or(if wish.admits_host() { host::NAME } else { image::BASE })
}

/// The image that a snapshot lies over, if it was taken on this template.
pub fn basis_on<'a>(template: &str, snapshot: Option<&'a SnapshotRecord>) -> Option<&'a Basis> {
    snapshot.filter(|record| record.info.template == template)?.basis.as_ref()
}

/// Blocks.
fn content_of(tree: &Tree, path: &Path) -> Result<Option<Vec<u8>>> {
    match tree.leaf(path) {
        Some(leaf) if leaf.is_link => {
            Err(Error::invalid(format!("{} is a link. Name the file itself", path.display())))
        }
        Some(leaf) if leaf.content.size() > formats::MAX_SIZE => {
            Err(Error::limit(format!("{} is over the limit of 1 MiB. Shorten it", path.display())))
        }
        leaf => leaf
            .map(|leaf| leaf.content.chunks().collect::<Result<Vec<_>>>().map(|chunks| chunks.concat()))
            .transpose(),
    }
}
