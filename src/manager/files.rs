//! Works out which files a new sandbox begins with, and which host folder it is bound to.

use std::sync::Arc;

use super::leftover::Leftover;
use super::start::Launcher;
use crate::api::{Error, Result, WorkspaceMode};
use crate::gate::{CallContext, CreatePlan, Permit};
use crate::store::SnapshotRecord;
use crate::templates::ResolvedSpec;
use crate::util::blocking;
use crate::working_copy::{
    HostDependencies, HostFiles, HostFolders, InitialFiles, TopFiles, WorkspaceBinding,
};
use crate::workspace::commits::Followed;
use crate::workspace::{Mirror, Tree, View};

/// Returns the files of a sandbox that is made from a host folder.
pub async fn of_folder(
    folders: &HostFolders,
    context: &CallContext,
    plan: &Permit<CreatePlan>,
    spec: &ResolvedSpec,
    warnings: &mut Vec<String>,
) -> Result<(InitialFiles, Option<WorkspaceBinding>)> {
    let Some(workspace) = &plan.workspace else { return Ok(Default::default()) };
    let mode = plan.request.workspace_mode.unwrap_or_default();
    let binding = |mirror, view: View, followed| {
        Some(WorkspaceBinding {
            mode,
            mirror,
            base: view.tree().clone(),
            view,
            is_behind: false,
            followed,
            in_layers: None,
        })
    };
    if mode == WorkspaceMode::Mount {
        let (mirror, view) = folders.view(context, workspace).await?;
        warnings.push("/workspace is the user's own folder: writes there are not reviewed, cannot be undone, and do not count against disk_mb. .git and flagged files are read-only".into());
        return Ok((InitialFiles::default(), binding(mirror, view, None)));
    }
    let mirror = folders.mirror(context, workspace)?;
    let max_bytes = plan.limits.disk_mb.get() << 20;
    let is_host = spec.is_host_template();
    let read = move || {
        let copy = mirror.copy(max_bytes)?;
        let dependencies = is_host.then(|| HostDependencies::of(mirror.clone(), &copy.view, None));
        let followed = (mode == WorkspaceMode::Copy).then(|| Followed::of(&copy)).flatten();
        Ok((copy, dependencies, mirror, followed))
    };
    let (copy, dependencies, mirror, followed) = blocking(read).await?;
    warnings.extend(
        copy.warnings.into_iter().chain(dependencies.iter().flat_map(|found| found.usable.warnings.clone())),
    );
    let files = InitialFiles {
        top: Some(TopFiles::Folder(HostFiles { mirror: mirror.clone(), tree: copy.tree })),
        dependencies: dependencies.filter(|found| !found.usable.is_empty()),
        withheld: copy.withheld,
        ..InitialFiles::default()
    };
    Ok((files, binding(mirror, copy.view, followed)))
}

/// Returns the files of a sandbox that is made from a whole snapshot.
pub async fn of_snapshot(
    Launcher { snapshots, folders, .. }: &Launcher,
    context: &CallContext,
    record: SnapshotRecord,
    spec: &ResolvedSpec,
    warnings: &mut Vec<String>,
) -> Result<(InitialFiles, Option<WorkspaceBinding>)> {
    let shared = snapshots.forks.of(record.id());
    let binding = async {
        let base = shared.base.get_or_try_init(|| snapshots.load_base(record.id())).await?.clone();
        bind_again(folders, context, &record, base).await
    };
    let binding = binding.await.unwrap_or_else(|error| {
        warnings.push(format!("its changes cannot be applied: {}", error.message));
        None
    });
    let dependencies = dependencies_beneath(folders, context, spec, &record, warnings).await;
    let files = InitialFiles::of_snapshot(record, spec.limits.disk_mb.get())?;
    Ok((InitialFiles { shared: Some(shared), dependencies, ..files }, binding))
}

/// Returns the dependencies that a snapshot's files lie over, as its host folder has them today.
pub async fn dependencies_beneath(
    folders: &HostFolders,
    context: &CallContext,
    spec: &ResolvedSpec,
    record: &SnapshotRecord,
    warnings: &mut Vec<String>,
) -> Option<HostDependencies> {
    let (at, folder) = record.dependencies_at.zip(record.workspace.as_ref())?;
    let find = async {
        if !spec.is_host_template() {
            return Err(Error::invalid("only the `host` template has them"));
        }
        let (mirror, view) = folders.view_for_snapshot(context, record, folder).await?;
        blocking(move || Ok(HostDependencies::of(mirror, &view, Some(at)))).await
    };
    let lacks =
        |error: Error| format!("the project's dependencies are missing: {}. Install them", error.message);
    find.await.map_err(|error| warnings.push(lacks(error))).ok()
}

/// Binds a sandbox to the folder that its snapshot was made from, if the snapshot has a base.
pub async fn bind_again(
    folders: &HostFolders,
    context: &CallContext,
    record: &SnapshotRecord,
    base: Option<Tree>,
) -> Result<Option<WorkspaceBinding>> {
    let Some((base, folder)) = base.zip(record.workspace.as_ref()) else { return Ok(None) };
    let (mirror, view) = folders.view_for_snapshot(context, record, folder).await?;
    Ok(Some(WorkspaceBinding {
        mode: WorkspaceMode::Copy,
        mirror,
        view,
        base,
        is_behind: false,
        followed: None,
        in_layers: None,
    }))
}

/// Binds a sandbox that goes on in the folder that it left to its host folder, which `view` finds.
pub async fn bind_leftover(
    folders: &HostFolders,
    leftover: &Arc<Leftover>,
    view: impl Future<Output = Result<(Arc<Mirror>, View)>>,
) -> Result<WorkspaceBinding> {
    let (mirror, view) = view.await?;
    let (base, in_layers) = leftover.load_base(&folders.mirrors, view.tree().clone()).await?;
    let in_layers = Some(in_layers);
    Ok(WorkspaceBinding {
        mode: WorkspaceMode::Copy,
        mirror,
        view,
        base,
        is_behind: true,
        followed: None,
        in_layers,
    })
}
