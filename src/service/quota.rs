//! What one user of a shared server may keep. The registry counts the sandboxes that run.

use super::{Context, Service, snapshots};
use crate::api::Result;
use crate::policy::Quota;

impl Service {
    pub(super) async fn check_sandbox_quota(&self, context: &Context) -> Result<()> {
        let Some(quota) = context.quota() else { return Ok(()) };
        let (stopped, live) = (self.stopped(context, false).await?, self.registry.visible(context));
        Quota::check("sandboxes", (stopped.len() + live.len()) as u64, quota.sandboxes)
    }

    pub(super) async fn check_snapshot_quota(&self, context: &Context) -> Result<()> {
        let Some(quota) = context.quota() else { return Ok(()) };
        Quota::check(
            "snapshots",
            snapshots::visible(&self.store, context, None).await?.len() as u64,
            quota.snapshots,
        )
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
