//! Finds the host folder that a caller names, and what a sandbox may get of it.

use std::path::PathBuf;
use std::sync::Arc;

use crate::api::{Env, Error, Result};
use crate::gate::CallContext;
use crate::policy::{HostPaths, Workspace};
use crate::store::{SnapshotRecord, StateFolder};
use crate::templates::{DevContainerTemplate, project_files, resolve};
use crate::util::{blocking, resolve_links};
use crate::workspace::{Mirror, Mirrors, Source, Tree, View};

pub fn secret_files(context: &CallContext) -> impl Iterator<Item = PathBuf> {
    context.policy.secret_files.iter().map(|file| resolve_links(&context.caller().expand(file)))
}

/// Returns a host folder with the roots that the policy judges it by. `owner` is the project of the snapshot that names the folder, if one does.
pub fn workspace_at(context: &CallContext, folder: &str, owner: Option<&str>) -> Workspace {
    let caller = context.caller();
    let policy = &context.policy;
    let project = &context.project;
    if project.is_remote() {
        return Workspace {
            folder: folder.into(),
            roots: Vec::new(),
            ceiling: None,
            is_remote: true,
            holds_project: false,
        };
    }
    let each_resolved =
        |roots: &Vec<PathBuf>| Vec::from_iter(roots.iter().map(|root| resolve_links(&caller.expand(root))));
    let mut roots =
        [vec![project.folder.clone()], project.other_roots.clone(), each_resolved(&policy.workspace.roots)]
            .concat();
    roots.extend(owner.map(PathBuf::from).filter(|owner| *owner != project.folder));
    let ceiling = policy.ceiling.roots.as_ref().map(each_resolved);
    let folder = resolve_links(&project.folder.join(caller.expand(folder)));
    let holds_project = crate::workspace::worktree::is_top_above(&folder, &project.folder);
    Workspace { folder, roots, ceiling, is_remote: false, holds_project }
}

#[derive(Clone)]
pub struct HostFolders {
    pub state: StateFolder,
    pub mirrors: Arc<Mirrors>,
}

impl HostFolders {
    /// Returns whether the user would have to approve a copy of this folder. It fails if the policy refuses the folder.
    pub fn needs_approval(&self, context: &CallContext, workspace: &Workspace) -> Result<bool> {
        Ok(context.policy.check_workspace(workspace, &self.places(context))?.is_some())
    }

    pub fn places(&self, context: &CallContext) -> HostPaths {
        let caller = context.caller();
        HostPaths {
            home: resolve_links(&caller.home),
            state: self.state.0.clone(),
            config: resolve_links(&caller.config),
        }
    }

    /// Returns Fumehood's own paths and the user's secret files, which no sandbox gets.
    pub fn own_paths(&self, context: &CallContext) -> Result<Vec<PathBuf>> {
        let catalogue = resolve::catalogue(context, &self.state)?;
        let own = [&self.state.0, &context.caller().config, catalogue.folder(), catalogue.library.folder()];
        Ok(own.map(resolve_links).into_iter().chain(secret_files(context)).collect())
    }

    /// Returns a folder's mirror. A folder that the user has yet to approve gets one too, so nothing of it may reach a caller before the gate.
    pub fn mirror(&self, context: &CallContext, workspace: &Workspace) -> Result<Arc<Mirror>> {
        let Workspace { folder, roots, .. } = workspace;
        let places = self.places(context);
        context.policy.check_workspace(workspace, &places)?;
        if !folder.is_dir() {
            let folder = folder.display();
            let project = context.project.folder.display();
            return Err(Error::not_found(format!(
                "{folder} is not a folder on the host. Use \".\" for the project, {project}"
            )));
        }
        Ok(self.mirrors.of(Source {
            folder: folder.clone(),
            roots: places.usable_roots(roots),
            policy: context.policy.workspace.clone(),
            own_paths: self.own_paths(context)?,
            caller: context.caller().clone(),
        }))
    }

    pub async fn view(&self, context: &CallContext, workspace: &Workspace) -> Result<(Arc<Mirror>, View)> {
        let mirror = self.mirror(context, workspace)?;
        let max_bytes = context.policy.limits.disk_mb.get() << 20;
        blocking(move || mirror.fresh_view(max_bytes).map(|view| (mirror, view))).await
    }

    /// Returns the folder that a snapshot was made from. An approval to copy a folder outside the roots ended with its sandbox.
    pub async fn view_for_snapshot(
        &self,
        context: &CallContext,
        record: &SnapshotRecord,
        folder: &str,
    ) -> Result<(Arc<Mirror>, View)> {
        let workspace = workspace_at(context, folder, Some(&record.info.project));
        if self.needs_approval(context, &workspace)? {
            return Err(Error::denied(format!("{folder} is outside the project and workspace.roots")));
        }
        self.view(context, &workspace).await
    }

    /// Returns a folder's path and files, to read a compose file or a devcontainer from. That comes before the gate, so it must need no approval.
    pub async fn unapproved_tree(&self, context: &CallContext, folder: &str) -> Result<(PathBuf, Tree)> {
        let workspace = workspace_at(context, folder, None);
        if self.needs_approval(context, &workspace)? {
            return Err(Error::denied(
                "a compose file or a devcontainer is read only from the project, or from workspace.roots. Do without it",
            ));
        }
        let (_, view) = self.view(context, &workspace).await?;
        Ok((workspace.folder, view.tree().clone()))
    }

    /// Reads a folder's devcontainer, if the template of this name is that.
    pub async fn devcontainer(
        &self,
        context: &CallContext,
        template: &str,
        folder: &str,
        env: &Env,
    ) -> Result<Option<DevContainerTemplate>> {
        if !project_files::is_devcontainer(&resolve::catalogue(context, &self.state)?, template)? {
            return Ok(None);
        }
        let (folder, tree) = self.unapproved_tree(context, folder).await?;
        project_files::read_devcontainer(folder, tree, env.clone()).await.map(Some)
    }
}
