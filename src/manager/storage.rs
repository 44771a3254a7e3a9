//! Keeps snapshots, volumes and persistent sandboxes within the state folder's quota, and within each user's quota.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::OwnedMutexGuard;

use super::records::SandboxRecords;
use crate::api::{self, Error, Result, Storage};
use crate::gate::CallContext;
use crate::image::Library;
use crate::policy::{Policy, Quota};
use crate::runtime;
use crate::snapshots::{AgeLimits, Snapshots};
use crate::store::{SnapshotRecord, SnapshotStore, StateFolder};
use crate::util::{KeyedMutex, blocking, lock};

/// How long the size of persistent sandboxes is taken to stay the same. Measuring them is slow.
const MEASURED_FOR: Duration = Duration::from_secs(30);

pub struct StorageQuota {
    state: StateFolder,
    snapshots: Arc<Snapshots>,
    records: Arc<SandboxRecords>,
    /// When the persistent sandboxes' folders were last measured, and their bytes then.
    persistent_usage: Mutex<Option<(Instant, u64)>>,
    /// Each user with a quota takes one snapshot at a time.
    snapshots_in_progress: KeyedMutex<String>,
}

/// Nobody has asked for such a snapshot, so it has a quota of its own.
fn is_expiring_work(record: &SnapshotRecord) -> bool {
    record.info.kept.is_some() && record.expires_at.is_some()
}

/// Fails if a project's expiring work takes up as much as a user of a shared server may store, or elsewhere half of the state folder's quota.
pub async fn check_room_for_kept_work(store: &SnapshotStore, context: &CallContext) -> Result<()> {
    let (store, project) = (store.clone(), context.project_name());
    let kept = blocking(move || Ok(store.listed(Some(&project), None)?)).await?;
    let bytes: u64 =
        kept.iter().filter(|record| is_expiring_work(record)).map(|record| record.info.size).sum();
    let most = context.policy.storage.max_bytes / 2;
    match context.quota() {
        Some(quota) if bytes < most => Quota::check("storage_mb", bytes >> 20, quota.storage_mb),
        _ if bytes < most => Ok(()),
        _ => Err(Error::limit(format!(
            "the project's kept work takes up {}, and may take {}. Destroy some",
            api::size(bytes),
            api::size(most)
        ))),
    }
}

impl StorageQuota {
    pub fn new(state: StateFolder, snapshots: Arc<Snapshots>, records: Arc<SandboxRecords>) -> Self {
        Self {
            state,
            snapshots,
            records,
            persistent_usage: Mutex::default(),
            snapshots_in_progress: KeyedMutex::default(),
        }
    }

    /// Fails if there is no room for a new snapshot or persistent sandbox. What exists may go on growing, each within its `disk_mb`.
    pub async fn check_room(&self, context: &CallContext) -> Result<()> {
        self.snapshots.expire(context, AgeLimits::new(&context.policy, None)).await?;
        self.check_users_storage(context).await?;
        let Storage { snapshots, persistent, quota, .. } = self.counted_usage(&context.policy).await?;
        if snapshots + persistent < quota {
            return Ok(());
        }
        Err(Error::limit(format!(
            "snapshots, volumes and persistent sandboxes take up {}, and may take {}. Destroy some, or have the user run `fumehood gc` or `fumehood gc --volume NAME`, or raise storage.max_mb in {}",
            api::size(snapshots + persistent),
            api::size(quota),
            context.policy.source_of("storage.max_mb")
        )))
    }

    /// Fails if the user has as many snapshots as they may. The guard is to be held until the new snapshot counts.
    pub async fn reserve_snapshot(&self, context: &CallContext) -> Result<Option<OwnedMutexGuard<()>>> {
        let Some(quota) = context.quota() else { return Ok(None) };
        let guard = self.snapshots_in_progress.lock(context.project_name()).await;
        let mut taken = self.snapshots.list(context).await?;
        taken.retain(|record| !is_expiring_work(record));
        Quota::check("snapshots", taken.len() as u64, quota.snapshots).map(|()| Some(guard))
    }

    async fn check_users_storage(&self, context: &CallContext) -> Result<()> {
        let Some(quota) = context.quota() else { return Ok(()) };
        let records = [self.snapshots.list(context).await?, self.snapshots.volumes(context).await?].concat();
        let own = records
            .iter()
            .filter(|record| record.info.project == context.project_name() && !is_expiring_work(record));
        let stored: u64 = own.map(|record| self.snapshots.size_of(record)).sum();
        let persistent = self.records.disk_usage(self.records.visible(context).await?).await?;
        Quota::check("storage_mb", (stored + persistent) >> 20, quota.storage_mb)
    }

    /// Measures what counts against the state folder's quota.
    async fn counted_usage(&self, policy: &Policy) -> Result<Storage> {
        let known = lock(&self.persistent_usage).filter(|(at, _)| at.elapsed() < MEASURED_FOR);
        let state = self.state.clone();
        let quota = policy.storage.max_bytes;
        let storage = self
            .snapshots
            .with_store(move |store| {
                let snapshots = store.size()? + runtime::disk_usage(&state.machines());
                let persistent =
                    known.map_or_else(|| runtime::disk_usage(&state.persistent()), |(_, bytes)| bytes);
                Ok(Storage { snapshots, persistent, quota, ..Storage::default() })
            })
            .await?;
        // A full folder is measured again each time, so that a `destroy` makes room at once.
        let is_full = storage.snapshots + storage.persistent >= quota;
        *lock(&self.persistent_usage) =
            known.or(Some((Instant::now(), storage.persistent))).filter(|_| !is_full);
        Ok(storage)
    }

    /// Measures the whole state folder anew.
    pub async fn total_usage(&self, context: &CallContext) -> Result<Storage> {
        lock(&self.persistent_usage).take();
        let counted = self.counted_usage(&context.policy).await?;
        let library = Library::of(context.caller(), &self.state)?;
        let history = [self.state.audit(), self.state.recordings(), self.state.applies()];
        blocking(move || {
            let history = history.iter().map(|folder| runtime::disk_usage(folder)).sum();
            Ok(Storage { images: runtime::disk_usage(library.folder()), history, ..counted })
        })
        .await
    }
}
