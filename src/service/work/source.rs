//! From a folder's name to what may be copied of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::api::{Error, Result};
use crate::policy::{Places, Workspace};
use crate::service::{Context, Service};
use crate::util::blocking;
use crate::workspace::{Mirror, Source, View};

/// `path` with its links resolved, as far as it exists. Policy then gives the same answer about a
/// forbidden folder whether it exists or not.
pub fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.components().next_back()) {
        (Some(parent), Some(last)) => resolved(parent).join(last),
        _ => path.to_owned(),
    })
}

pub fn secret_files(context: &Context) -> impl Iterator<Item = PathBuf> {
    context.policy.secret_files.iter().map(|file| resolved(&context.caller().expand(file)))
}

/// `owner` is the project of the snapshot that names the folder, if one does.
pub fn workspace_at(context: &Context, folder: &str, owner: Option<&str>) -> Workspace {
    let (caller, policy, project) = (context.caller(), &context.policy, &context.project);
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
        |roots: &Vec<PathBuf>| Vec::from_iter(roots.iter().map(|root| resolved(&caller.expand(root))));
    let mut roots =
        [vec![project.folder.clone()], project.other_roots.clone(), each_resolved(&policy.workspace.roots)]
            .concat();
    roots.extend(owner.map(PathBuf::from).filter(|owner| *owner != project.folder));
    let ceiling = policy.ceiling.roots.as_ref().map(each_resolved);
    let folder = resolved(&project.folder.join(caller.expand(folder)));
    let holds_project = crate::workspace::worktree::is_top_above(&folder, &project.folder);
    Workspace { folder, roots, ceiling, is_remote: false, holds_project }
}

impl Service {
    pub(in crate::service) fn places(&self, context: &Context) -> Places {
        let caller = context.caller();
        Places { home: resolved(&caller.home), state: self.state.0.clone(), config: resolved(&caller.config) }
    }

    pub(super) fn own_paths(&self, context: &Context) -> Result<Vec<PathBuf>> {
        let catalogue = self.catalogue(context)?;
        let own = [&self.state.0, &context.caller().config, catalogue.folder(), catalogue.library.folder()];
        Ok(own.map(resolved).into_iter().chain(secret_files(context)).collect())
    }

    /// A folder that the user has yet to approve gets one too, so nothing of it may reach a caller before the gate.
    pub(in crate::service) fn mirror(&self, context: &Context, workspace: &Workspace) -> Result<Arc<Mirror>> {
        let (Workspace { folder, roots, .. }, places) = (workspace, self.places(context));
        context.policy.check_workspace(workspace, &places)?;
        if !folder.is_dir() {
            let (folder, project) = (folder.display(), context.project.folder.display());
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

    pub(in crate::service) async fn view(
        &self,
        context: &Context,
        workspace: &Workspace,
    ) -> Result<(Arc<Mirror>, View)> {
        let (mirror, most) = (self.mirror(context, workspace)?, context.policy.limits.disk_mb.get() << 20);
        blocking(move || mirror.fresh_view(most).map(|view| (mirror, view))).await
    }
}
