//! What the sandboxes from one snapshot have in common, so that each need not unpack it again.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use super::Service;
use super::boot::Blueprint;
use super::content::Content;
use super::guest::Guest;
use super::work::Seating;
use crate::api::{Result, SandboxId, SnapshotId};
use crate::runtime::{self, Footing, Seat, Spec};
use crate::util::lock;
use crate::workspace::{Layers, Tree};

/// From this size on, forks lie over one copy. Below it, a copy for each is quicker.
pub const LARGE: u64 = 64 << 20;
/// How long that copy stays with no fork.
pub const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Forks(Mutex<HashMap<SnapshotId, (Arc<Shared>, Instant)>>);

#[derive(Default)]
pub struct Shared {
    /// The tree that the snapshot's workspace is compared with.
    pub base: OnceCell<Option<Tree>>,
    mould: OnceCell<Mould>,
}

/// A folder with the snapshot's files. Dropped, it is removed in the background.
pub struct Mould {
    pub folder: PathBuf,
    /// The dependencies that its workspace was written over.
    layers: Option<Layers>,
}

impl Mould {
    pub fn seat(&self) -> Seat<'_> {
        self.layers.as_ref().map_or(Seat::Empty, |layers| Seat::Layered(layers.paths()))
    }
}

impl Drop for Mould {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.folder);
        std::thread::spawn(move || runtime::remove_footing(&folder));
    }
}

impl Forks {
    pub fn of(&self, snapshot: &SnapshotId) -> Arc<Shared> {
        lock(&self.0).entry(snapshot.clone()).or_insert_with(|| (Arc::default(), Instant::now())).0.clone()
    }

    /// Blocks. Removes what has had no fork for this long.
    pub fn prune(&self, idle: Duration) {
        let is_spent = |_: &SnapshotId, (shared, used): &mut (Arc<Shared>, Instant)| {
            if Arc::strong_count(shared) > 1 {
                *used = Instant::now();
                return false;
            }
            used.elapsed() >= idle
        };
        let spent = Vec::from_iter(lock(&self.0).extract_if(is_spent));
        for mould in spent.iter().filter_map(|(_, (shared, _))| shared.mould.get()) {
            let _ = runtime::remove_footing(&mould.folder);
        }
    }
}

impl Service {
    /// The folder that a sandbox with this content can lie over, if that is worth it.
    pub(super) async fn mould_for<'a>(
        &self,
        blueprint: &Blueprint,
        content: &'a Content,
        seating: &Seating,
    ) -> Result<Option<&'a Mould>> {
        let Blueprint { runtime, basis, .. } = blueprint;
        let fits = matches!(seating, Seating::Empty | Seating::Layered(_))
            && content
                .snapshot
                .as_ref()
                .is_some_and(|record| record.info.size >= LARGE && record.basis == *basis);
        let Some(shared) =
            content.shared.as_ref().filter(|_| fits && runtime.keeps_folders() && content.overlay.is_none())
        else {
            return Ok(None);
        };
        // A sandbox of its own unpacks it, since no path from a snapshot may touch the host.
        let cast = async || -> Result<Mould> {
            let id = SandboxId::random()?;
            let mould = Mould {
                folder: self.state.sandboxes().join(format!("{id}.mould")),
                layers: seating.layers().cloned(),
            };
            let spec =
                Spec { footing: Footing::Mould(&mould.folder), seat: mould.seat(), ..blueprint.spec(&id) };
            let guest = Guest::new(runtime.start(&spec).await?.machine);
            content.fill(&guest, basis.as_ref(), &self.store, false).await?;
            guest.machine().kill();
            guest.machine().ended().await;
            Ok(mould)
        };
        shared.mould.get_or_try_init(cast).await.map(Some)
    }
}
