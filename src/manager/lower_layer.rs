//! Unpacks a large snapshot once, so that all its forks can lie over that copy.

use crate::api::{Result, SandboxId};
use crate::guest_client::GuestClient;
use crate::runtime::{MachineSpec, WritableLayer};
use crate::snapshots::{SHARED_FROM_BYTES, SharedLowerLayer};
use crate::store::{SnapshotStore, StateFolder};
use crate::templates::ResolvedSpec;
use crate::working_copy::{InitialFiles, PreparedMount};

/// Returns the layer that a sandbox with these files can lie over, if that is worth it.
pub async fn for_fork<'a>(
    state: &StateFolder,
    store: &SnapshotStore,
    spec: &ResolvedSpec,
    files: &'a InitialFiles,
    mount: &PreparedMount,
) -> Result<Option<&'a SharedLowerLayer>> {
    let fits = matches!(mount, PreparedMount::Empty | PreparedMount::Layered(_))
        && files
            .snapshot
            .as_ref()
            .is_some_and(|record| record.info.size >= SHARED_FROM_BYTES && record.basis == spec.basis)
        && files.top.is_none()
        && spec.runtime.supports_layer_folders();
    let Some(shared) = files.shared.as_ref().filter(|_| fits) else { return Ok(None) };
    // A machine of its own unpacks the snapshot, since no path from a snapshot may touch the host.
    let unpack = async || -> Result<SharedLowerLayer> {
        let id = SandboxId::random()?;
        let layer = SharedLowerLayer {
            folder: state.sandboxes().join(format!("{id}.lower")),
            dependencies: mount.layers().cloned(),
        };
        let machine_spec = MachineSpec {
            writable_layer: WritableLayer::SharedLower(&layer.folder),
            workspace_mount: layer.workspace_mount(),
            ..spec.machine_spec(&id)
        };
        let guest = GuestClient::new(spec.runtime.start(&machine_spec).await?.machine, spec.limits);
        files.restore_snapshot(store, &guest, spec.basis.as_ref()).await?;
        guest.machine().kill();
        guest.machine().ended().await;
        Ok(layer)
    };
    shared.lower_layer.get_or_try_init(unpack).await.map(Some)
}
