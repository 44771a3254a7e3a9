//! Gives a caller an ended sandbox back, under its id and name: in the folder that it left, or else from its kept work.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::finder::SandboxFinder;
use super::leftover::{self, Leftover, LeftoverRecord, LeftoverState};
use super::managed::ManagedSandbox;
use super::start::Launcher;
use super::{checkpoint, keep, recovery, resolve, same_work};
use crate::api::{Create, Error, Result, RuntimeChoice, WorkspaceMode};
use crate::gate::CallContext;
use crate::snapshots::retention;
use crate::store::{SnapshotRecord, StoredKind};
use crate::templates::ResolvedSpec;
use crate::working_copy::folders;

/// The most kept snapshots that one `create` tells of.
const MAX_ANNOUNCED: usize = 3;

pub struct Resumption {
    pub leftover: Arc<Leftover>,
    pub record: LeftoverRecord,
    /// The snapshots of the work, the fullest last. There is none if the work could not be saved.
    kept: Vec<SnapshotRecord>,
    _in_use: OwnedMutexGuard<()>,
}

impl Resumption {
    /// Returns `None` if the leftover has been resumed meanwhile, or its kept work has gone.
    pub async fn begin(launcher: &Launcher, leftover: Arc<Leftover>) -> Result<Option<Self>> {
        let _in_use = leftover.in_use.clone().lock_owned().await;
        let record = leftover.record();
        let mut kept = Vec::new();
        if record.state == LeftoverState::Running || !launcher.records.leftovers.has(&leftover) {
            return Ok(None);
        } else if let Some(snapshot) = record.state.snapshot() {
            let id = record.id().clone();
            let all = launcher.snapshots.with_store(move |store| store.kept_of(&id)).await?;
            kept.extend(all.into_iter().skip_while(|other| other.id() != snapshot));
            kept.retain(|one| !retention::is_past_its_date(one));
            if kept.is_empty() && !record.state.is_stopped() {
                return Ok(None);
            }
        }
        Ok(Some(Self { leftover, record, kept, _in_use }))
    }

    /// Returns what an agent's `create` resumes: the sandbox that had the same name and folder. The request then names no folder, and has
    /// the old runtime, hosts and limits unless it gives others.
    pub async fn for_create(
        finder: &SandboxFinder,
        context: &CallContext,
        request: &mut Create,
    ) -> Result<Option<Self>> {
        let is_plain = context.caller().frontend.is_mcp()
            && request.from_snapshot.is_none()
            && request.persistent != Some(true)
            && request.workspace_mode.unwrap_or_default() == WorkspaceMode::Copy;
        let Some(name) = request.name.as_ref().filter(|_| is_plain).and_then(|name| name.parse().ok()) else {
            return Ok(None);
        };
        let folder =
            request.workspace.as_deref().map(|folder| folders::workspace_at(context, folder, None).folder);
        let is_meant = |record: &LeftoverRecord| {
            record.info.workspace.as_ref().map(Into::into) == folder
                && !record.spec.env.has_agent_inside()
                && !matches!(record.state, LeftoverState::Unsaved { is_resumable: false, .. })
        };
        let Some(leftover) =
            recovery::find(finder, context, &name).await?.filter(|leftover| leftover.matches(is_meant))
        else {
            return Ok(None);
        };
        let resumption = Self::begin(&finder.resolver.launcher, leftover).await?;
        if let Some(earlier) = resumption.as_ref().map(|resumption| resumption.request(context)) {
            let asked = std::mem::take(request);
            *request = Create {
                workspace: None,
                runtime: asked.runtime.or(earlier.runtime),
                allow_hosts: asked.allow_hosts.or(earlier.allow_hosts),
                cpus: asked.cpus.or(earlier.cpus),
                memory_mb: asked.memory_mb.or(earlier.memory_mb),
                disk_mb: asked.disk_mb.or(earlier.disk_mb),
                pids: asked.pids.or(earlier.pids),
                ttl_seconds: asked.ttl_seconds.or(earlier.ttl_seconds),
                ..asked
            };
        }
        Ok(resumption)
    }

    /// Returns a request for a sandbox like the one that has ended.
    pub fn request(&self, context: &CallContext) -> Create {
        Create {
            name: self.record.name().cloned(),
            ..resolve::request_like(&context.policy, &self.record.spec)
        }
    }

    /// Returns the snapshot that the new sandbox is made from, unless it goes on in the old folder.
    pub fn snapshot(&self) -> Result<SnapshotRecord> {
        let mut snapshot = self.kept.last().cloned().map_or_else(|| self.record.as_snapshot(), Ok)?;
        // The project's folder may have been renamed.
        snapshot.info.project.clone_from(&self.record.info.project);
        snapshot.workspace.clone_from(&self.record.info.workspace);
        Ok(snapshot)
    }

    /// Returns whether a sandbox of this spec goes on in the old folder. It fails if it cannot, and nothing else has the work.
    pub fn continues_in_folder(&self, spec: &ResolvedSpec) -> Result<bool> {
        let fits = self.leftover.kept_files().is_some_and(|files| files.folder.exists())
            && spec.runtime.name() == RuntimeChoice::Embedded
            && (&spec.template_name, &spec.basis) == (&self.record.spec.template, &self.record.spec.basis);
        if fits || !self.record.state.is_stopped() && !self.kept.is_empty() {
            return Ok(fits);
        }
        Err(Error::conflict(format!(
            "the stopped sandbox {} has files that no snapshot has, and can go on only with its own template and runtime. Destroy it, or choose another name",
            self.record.id()
        )))
    }

    /// Hands the work over to the new sandbox, and returns the notes on that. `is_restored` tells that it has all of a snapshot's work.
    pub async fn finish(
        self,
        launcher: &Launcher,
        sandbox: &ManagedSandbox,
        is_restored: bool,
    ) -> Vec<String> {
        let is_in_folder = sandbox.leftover.as_ref().is_some_and(|own| Arc::ptr_eq(own, &self.leftover));
        let may_be_damaged =
            is_in_folder && self.record.files.as_ref().is_some_and(|files| files.boot != leftover::boot_id());
        // An autosave has all that rescued changes have, but only a folder has all of a whole sandbox.
        let is_superseded = |record: &&SnapshotRecord| {
            is_restored && !may_be_damaged && (is_in_folder || record.kind == StoredKind::RescuedChanges)
        };
        let superseded =
            Vec::from_iter(self.kept.iter().filter(is_superseded).map(|record| record.id().clone()));
        sandbox.working_copy.iter().for_each(|copy| copy.mark_used());
        let update = |leftover: &Arc<Leftover>| {
            leftover.update(|record| {
                record.set_sandbox(sandbox);
                (record.state, record.is_retired) = (LeftoverState::Running, false);
                record.superseded = superseded;
                record.files.iter_mut().for_each(|files| files.boot = leftover::boot_id());
            })
        };
        // A machine that outlives the daemon has no record of this kind while it runs.
        let is_marked = sandbox
            .leftover
            .as_ref()
            .filter(|_| sandbox.reattach.is_none())
            .map(update)
            .is_some_and(|updated| updated.is_ok());
        if !is_in_folder {
            launcher.records.leftovers.delete(&self.leftover).await;
        }
        checkpoint::before_write(sandbox).await;
        let is_safe = match &sandbox.autosave {
            Some(autosave) => autosave.renew().await,
            None => is_in_folder && !self.record.is_bound,
        };
        let files = if is_in_folder {
            "all of its files"
        } else {
            "its unapplied work, and perhaps without its build output"
        };
        let mut notes = vec![format!(
            "the sandbox had ended, and was resumed with {files}. Its commands, exposed ports and approvals have ended. For a clean one, destroy it first"
        )];
        if may_be_damaged {
            notes.extend(self.compare_after_reboot(launcher).await);
        } else if is_marked && is_safe {
            keep::remove_superseded(sandbox).await;
        }
        notes
    }

    /// Removes the snapshot of the changes if the folder still has just those, and returns a note on each snapshot that stays.
    async fn compare_after_reboot(&self, Launcher { snapshots, .. }: &Launcher) -> Vec<String> {
        let id = self.record.id().clone();
        let autosave =
            snapshots.with_store(move |store| store.autosaves(Some(&id))).await.unwrap_or_default().pop();
        let mut notes = Vec::new();
        for kept in &self.kept {
            let is_same = match &autosave {
                Some(autosave) if kept.kind == StoredKind::RescuedChanges => {
                    same_work::has_same_work(snapshots, autosave.id(), kept.id()).await.unwrap_or(false)
                }
                _ => false,
            };
            if !is_same || snapshots.remove_unasked(kept.clone(), keep::RESUMED).await.is_err() {
                notes.push(format!("the host has restarted, and a power cut may have damaged its files. {} still has its work", kept.id()));
            }
        }
        notes
    }
}

/// Keeps the ended sandboxes that had a new sandbox's name from being resumed in its place. Their kept work stays.
/// Returns a note on each that has stopped with files of its own.
pub async fn retire_namesakes(launcher: &Launcher, sandbox: &ManagedSandbox) -> Vec<String> {
    let mut notes = Vec::new();
    let leftovers = &launcher.records.leftovers;
    let Some(name) = &sandbox.info.name else { return notes };
    for leftover in
        leftovers.select(|record| record.name() == Some(name) && record.info.project == sandbox.info.project)
    {
        // A recovery may hold the lock, and does not mind a sandbox's name being freed.
        let in_use = leftover.in_use.try_lock();
        if in_use.is_ok() || leftover.state().is_stopped() {
            leftovers.retire(&leftover).await;
        }
        if leftover.state().is_stopped() {
            notes.push(format!(
                "the stopped sandbox {} had this name, and still has its work",
                leftover.record().id()
            ));
        }
    }
    notes
}

/// Returns a note on each snapshot of the project's kept work that nobody has been told of.
pub async fn announce_kept_work(
    Launcher { records, snapshots, .. }: &Launcher,
    context: &CallContext,
) -> Vec<String> {
    let project = context.project_name();
    if !records.leftovers.take_may_have_unannounced(project.clone()) {
        return Vec::new();
    }
    let mut kept = snapshots.list(context).await.unwrap_or_default();
    kept.retain(|record| record.info.project == project && retention::is_unannounced(record));
    snapshots.announce(&mut kept).await;
    let note = |SnapshotRecord { info, .. }: &SnapshotRecord| {
        let work = info.kept.as_ref()?;
        let sandbox = work.sandbox_name.as_deref().unwrap_or(&work.sandbox_id);
        let until = info.kept_until.as_deref().unwrap_or("it is destroyed");
        Some(format!(
            "the unapplied work of the ended sandbox `{sandbox}` is kept as {} until {until}",
            info.snapshot_id
        ))
    };
    let more = kept.len().checked_sub(MAX_ANNOUNCED).filter(|more| *more > 0);
    let more = more
        .map(|more| format!("{more} more snapshots hold unapplied work, and `list` shows when each expires"));
    kept.iter().take(MAX_ANNOUNCED).filter_map(note).chain(more).collect()
}
