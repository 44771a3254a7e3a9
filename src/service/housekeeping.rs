//! The state folder's quota, what expires in it, and `gc`.
//!
//! Only what the user's retention names is removed. A sandbox holds its image and the files that it lies over,
//! and the store keeps each chunk until its last snapshot goes.

use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use super::{Context, Service, snapshots};
use crate::api::{self, Collect, Collected, Error, Result, Storage};
use crate::runtime::weigh;
use crate::store::{Hidden, SnapshotRecord};
use crate::util::{blocking, lock};

/// How long the size of persistent sandboxes is taken to stay the same. Measuring them is slow.
const MEASURED_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Scales(Mutex<Option<(Instant, u64)>>);

fn is_older(record: &SnapshotRecord, days: Option<u64>) -> bool {
    let age = humantime::parse_rfc3339(&record.info.created_at)
        .ok()
        .and_then(|taken| SystemTime::now().duration_since(taken).ok());
    age.zip(days).is_some_and(|(age, days)| age.as_secs() >= days * 24 * 3600)
}

impl Service {
    /// For a new snapshot or persistent sandbox. What exists may go on growing, each within its `disk_mb`.
    pub(super) async fn check_room(&self, context: &Context) -> Result<()> {
        self.expire(context, None).await?;
        self.check_storage_quota(context).await?;
        let Storage { snapshots, persistent, quota, .. } = self.weigh(context, false).await?;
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

    /// Removes the caller's snapshots and volumes that are past their time, or older than `days`. Returns which.
    pub(super) async fn expire(&self, context: &Context, days: Option<u64>) -> Result<Vec<String>> {
        let storage = &context.policy.storage;
        let [snapshot_days, volume_days] =
            [storage.snapshot_days, storage.volume_days].map(|own| own.into_iter().chain(days).min());
        let mut spent = match snapshot_days {
            Some(_) => snapshots::visible(&self.store, context, None).await?,
            None => Vec::new(),
        };
        // Unapplied work has a date of its own.
        spent.retain(|record| record.info.kept_until.is_none() && is_older(record, snapshot_days));
        let mut spent =
            Vec::from_iter(spent.into_iter().map(|record| (record.info.snapshot_id.to_string(), record)));
        let volumes =
            self.volumes(context).await?.into_iter().filter(|volume| is_older(&volume.record, volume_days));
        spent.extend(volumes.map(|volume| (volume.label, volume.record)));
        self.discard(spent).await
    }

    async fn discard(&self, spent: Vec<(String, SnapshotRecord)>) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (name, record) in spent {
            let (store, id) = (self.store.clone(), record.info.snapshot_id.clone());
            blocking(move || Ok(store.remove(&id)?)).await?;
            self.machines.remove(&record.info.snapshot_id).await;
            names.push(name);
        }
        Ok(names)
    }

    /// Those that a caller may see.
    pub(super) async fn volumes(&self, context: &Context) -> Result<Vec<Hidden>> {
        let store = self.store.clone();
        let mut all = blocking(move || Ok(store.volumes()?)).await?;
        all.retain(|volume| context.confinement().is_none() || is_usable(context, volume));
        Ok(all)
    }

    async fn weigh(&self, context: &Context, is_whole: bool) -> Result<Storage> {
        let known = *lock(&self.scales.0);
        let known = known.filter(|(at, _)| !is_whole && at.elapsed() < MEASURED_FOR);
        let (state, store, quota) =
            (self.state.clone(), self.store.clone(), context.policy.storage.max_bytes);
        let library = self.catalogue(context)?.library;
        let storage = blocking(move || {
            let others = [state.audit(), state.recordings(), state.applies()];
            Ok(Storage {
                snapshots: store.size()? + weigh(&state.machines()),
                persistent: known.map_or_else(|| weigh(&state.persistent()), |(_, bytes)| bytes),
                images: if is_whole { weigh(library.folder()) } else { 0 },
                history: if is_whole { others.iter().map(|folder| weigh(folder)).sum() } else { 0 },
                quota,
            })
        });
        let storage = storage.await?;
        // A full folder is measured again each time, so that a `destroy` makes room at once.
        let is_full = storage.snapshots + storage.persistent >= quota;
        *lock(&self.scales.0) = known.or(Some((Instant::now(), storage.persistent))).filter(|_| !is_full);
        Ok(storage)
    }

    pub async fn gc(&self, context: &Context, request: Collect) -> Result<Collected> {
        context.insist_on_user()?;
        let Collect { days, volumes: named } = self.gate.admit(context, None, request).await?.into_inner();
        let (before, mut volumes) = (self.weigh(context, true).await?, self.volumes(context).await?);
        volumes
            .retain(|volume| is_usable(context, volume) && named.iter().any(|name| **name == volume.label));
        if let Some(unknown) = named.iter().find(|name| volumes.iter().all(|volume| volume.label != ***name))
        {
            return Err(Error::not_found(format!(
                "this project has no volume `{unknown}`. See `fumehood ls`"
            )));
        }
        let mut removed =
            self.discard(volumes.into_iter().map(|volume| (volume.label, volume.record)).collect()).await?;
        // Looking at them removes unapplied work that is past its time.
        snapshots::visible(&self.store, context, None).await?;
        removed.extend(self.expire(context, days.map(Into::into)).await?);
        self.recordings.tidy(days.map_or(u64::MAX, u64::from).min(context.policy.replay_days)).await?;
        self.prune_forks().await;
        self.pool.empty(None).await;
        self.collect(context).await?;
        let storage = self.weigh(context, true).await?;
        let total =
            |storage: &Storage| storage.snapshots + storage.persistent + storage.images + storage.history;
        Ok(Collected { removed, freed: total(&before).saturating_sub(total(&storage)), storage })
    }

    /// Frees what no fork uses.
    pub(super) async fn prune_forks(&self) {
        let forks = self.forks.clone();
        let _ = tokio::task::spawn_blocking(move || forks.prune(Duration::ZERO)).await;
    }
}

/// Whether the caller's project would get this volume.
fn is_usable(context: &Context, volume: &Hidden) -> bool {
    let owner = &volume.record.info.project;
    owner.is_empty() || *owner == context.project_name()
}
