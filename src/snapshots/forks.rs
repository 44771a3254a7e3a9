//! What the sandboxes from one snapshot have in common, so that each need not unpack the snapshot again.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use crate::api::SnapshotId;
use crate::runtime::{self, WorkspaceMount};
use crate::util::lock;
use crate::workspace::{Layers, Tree};

/// From this size on, forks lie over one copy of their snapshot. Below it, a copy for each fork is quicker.
pub const SHARED_FROM_BYTES: u64 = 64 << 20;
/// How long that copy stays with no fork.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// Has, for each snapshot, what its forks share and when that was last in use.
#[derive(Default)]
pub struct ForkCache(Mutex<HashMap<SnapshotId, (Arc<SharedByForks>, Instant)>>);

#[derive(Default)]
pub struct SharedByForks {
    /// The tree that the snapshot's workspace is compared with.
    pub base: OnceCell<Option<Tree>>,
    pub lower_layer: OnceCell<SharedLowerLayer>,
}

/// A folder with a snapshot's files. Dropping this removes the folder in the background.
pub struct SharedLowerLayer {
    pub folder: PathBuf,
    /// The dependencies that the snapshot's workspace was written over.
    pub dependencies: Option<Layers>,
}

impl SharedLowerLayer {
    pub fn workspace_mount(&self) -> WorkspaceMount<'_> {
        self.dependencies
            .as_ref()
            .map_or(WorkspaceMount::Empty, |layers| WorkspaceMount::Layered(layers.paths()))
    }
}

impl Drop for SharedLowerLayer {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.folder);
        std::thread::spawn(move || runtime::remove_writable_layer(&folder));
    }
}

impl ForkCache {
    pub fn of(&self, snapshot: &SnapshotId) -> Arc<SharedByForks> {
        lock(&self.0).entry(snapshot.clone()).or_insert_with(|| (Arc::default(), Instant::now())).0.clone()
    }

    /// Removes what has had no fork for a while. It blocks.
    pub fn remove_idle(&self) {
        self.remove_unused_for(IDLE_TIMEOUT);
    }

    /// Removes all that has no fork now. It blocks.
    pub fn remove_unused(&self) {
        self.remove_unused_for(Duration::ZERO);
    }

    fn remove_unused_for(&self, idle: Duration) {
        let is_spent = |_: &SnapshotId, (shared, used): &mut (Arc<SharedByForks>, Instant)| {
            if Arc::strong_count(shared) > 1 {
                *used = Instant::now();
                return false;
            }
            used.elapsed() >= idle
        };
        let spent = Vec::from_iter(lock(&self.0).extract_if(is_spent));
        for layer in spent.iter().filter_map(|(_, (shared, _))| shared.lower_layer.get()) {
            // The next daemon sweeps what stays.
            runtime::remove_writable_layer(&layer.folder).ok();
        }
    }
}
