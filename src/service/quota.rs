//! What one user of a shared server may keep. The registry counts the sandboxes that run.

use tokio::sync::OwnedMutexGuard;

use super::registry::Slot;
use super::{Context, Service, snapshots};
use crate::api::{Name, Result, RuntimeChoice};
use crate::policy::Quota;

impl Service {
    /// For a new sandbox. One that has stopped counts against a quota too.
    pub(super) async fn reserve(
        &self,
        context: &Context,
        name: Option<&Name>,
        runtime: RuntimeChoice,
    ) -> Result<Slot> {
        let stopped = if context.quota().is_some() { self.stopped(context, false).await?.len() } else { 0 };
        self.registry.reserve(context, name, runtime, Some(stopped))
    }

    /// What it returns is to be held until the snapshot counts.
    pub(super) async fn reserve_snapshot(&self, context: &Context) -> Result<Option<OwnedMutexGuard<()>>> {
        let Some(quota) = context.quota() else { return Ok(None) };
        let turn = self.savings.lock(context.project_name()).await;
        let taken = snapshots::visible(&self.store, context, None).await?;
        Quota::check("snapshots", taken.len() as u64, quota.snapshots).map(|()| Some(turn))
    }

    pub(super) async fn check_storage_quota(&self, context: &Context) -> Result<()> {
        let Some(quota) = context.quota() else { return Ok(()) };
        let volumes = self.volumes(context).await?.into_iter().map(|volume| volume.record);
        let records = snapshots::visible(&self.store, context, None).await?.into_iter().chain(volumes);
        let size = |record: crate::store::SnapshotRecord| {
            record.info.size + record.machine.map_or(0, |_| self.machines.size_of(&record.info.snapshot_id))
        };
        let own = records.filter(|record| record.info.project == context.project_name());
        let (stored, persistent) = (own.map(size).sum::<u64>(), self.weigh_persistent(context).await?);
        Quota::check("storage_mb", (stored + persistent) >> 20, quota.storage_mb)
    }
}
