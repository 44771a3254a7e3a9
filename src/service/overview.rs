//! `list`, `pause` and `resume`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::sandbox::{Lease, Sandbox};
use super::{Context, Service, lasting, snapshots};
use crate::api::{List, Listing, Pause, Result, SandboxInfo, SnapshotInfo, Usage, VolumeInfo};
use crate::gate::Permit;
use crate::store::{Hidden, SnapshotRecord};
use crate::wire::{Reply, Request, Vitals};

/// How long a sandbox may take to measure itself.
const PATIENCE: Duration = Duration::from_secs(5);

impl Service {
    pub(super) async fn list(&self, context: &Context, _permit: Permit<List>) -> Result<Listing> {
        self.expire(context, None).await?;
        let snapshot = |SnapshotRecord { info, machine, .. }| SnapshotInfo {
            size: info.size + machine.map_or(0, |_| self.machines.size_of(&info.snapshot_id)),
            ..info
        };
        let volume = |Hidden { label, record: SnapshotRecord { info, .. }, .. }| {
            let project = Some(info.project).filter(|project| !project.is_empty());
            Some(VolumeInfo {
                name: label.parse().ok()?,
                project,
                size: info.size,
                saved_at: info.created_at,
            })
        };
        Ok(Listing {
            sandboxes: self.sandboxes(context, context.confinement().is_none()).await?,
            snapshots: snapshots::visible(&self.store, context, None)
                .await?
                .into_iter()
                .map(snapshot)
                .collect(),
            templates: self.catalogue(context)?.list(false),
            volumes: self.volumes(context).await?.into_iter().filter_map(volume).collect(),
        })
    }

    pub(super) async fn sandboxes(&self, context: &Context, is_measured: bool) -> Result<Vec<SandboxInfo>> {
        let live = self.registry.visible(context);
        let live = join_all(Vec::from_iter(live.iter().map(|sandbox| describe(sandbox, is_measured)))).await;
        Ok([live, self.stopped(context, is_measured).await?].concat())
    }

    pub async fn pause(self: &Arc<Self>, context: &Context, request: Pause) -> Result<SandboxInfo> {
        let change = async |(sandbox, permit): (Lease, Permit<Pause>)| {
            sandbox.head().pause_if(|| permit.is_wanted).await?;
            lasting::note_change(&sandbox.head()).await;
            Ok(sandbox.describe())
        };
        self.in_sandbox(context, &request.sandbox_id.clone(), request, change).await
    }
}

/// Measuring walks all its files, so an agent's list does without.
async fn describe(sandbox: &Arc<Sandbox>, is_measured: bool) -> SandboxInfo {
    let mut info = sandbox.describe();
    if is_measured
        && let Ok(Ok(Reply::Vitals(Vitals { cpu_ms, memory_bytes, disk_bytes }))) =
            tokio::time::timeout(PATIENCE, sandbox.guest.ask(&Request::Vitals)).await
    {
        info.usage = Some(Usage { cpu_ms, memory_bytes, disk_bytes });
    }
    info
}
