//! The clusters that this daemon uses, and what an earlier one left in them.
//!
//! Before anything is made in a cluster, the route to it is written down. A later daemon follows those notes, keeps
//! the pods and claims that are still wanted, and deletes all else that bears its state folder's mark.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::ResourceExt;
use tokio::sync::OnceCell;
use tokio_util::task::TaskTracker;

use super::api::{self, Api};
use super::cluster::{Cluster, selecting};
use super::images::Pushed;
use super::manifest::name_of;
use super::pod::Pod;
use super::route::{Destination, Route};
use crate::api::{Error, Result};
use crate::runtime::{Berth, Machine, Wanted};
use crate::store::StateFolder;
use crate::threads::lock;

const MARK: &str = "mark";

pub struct Fleet {
    pub(super) pushed: Pushed,
    home: Arc<Home>,
    clusters: Mutex<HashMap<String, Arc<OnceCell<Arc<Cluster>>>>>,
    /// The pods of an earlier daemon that are wanted, until they are adopted.
    orphans: Mutex<HashMap<Berth, Pod>>,
}

/// What all clusters have of this daemon.
pub struct Home {
    pub chores: TaskTracker,
    folder: PathBuf,
    /// A machine stays here until it is known to have ended.
    pub wanted: Mutex<Wanted>,
}

impl Fleet {
    pub fn new(state: &StateFolder, chores: TaskTracker) -> Self {
        let home = Home { chores, folder: state.clusters(), wanted: Mutex::default() };
        Self {
            pushed: Pushed::default(),
            home: home.into(),
            clusters: Mutex::default(),
            orphans: Mutex::default(),
        }
    }

    /// A cluster that does not answer keeps its note, for a later daemon.
    pub fn sweep(self: &Arc<Self>, wanted: Wanted) {
        *lock(&self.home.wanted) = wanted;
        let notes = fs::read_dir(&self.home.folder).into_iter().flatten().flatten();
        for route in notes.filter_map(|note| read_note(&note.path())) {
            let fleet = self.clone();
            self.home.chores.spawn(async move { fleet.reach(route).await.map(drop) });
        }
    }

    pub fn may_have(&self, berth: &Berth) -> bool {
        lock(&self.home.wanted).machines.contains(berth)
    }

    pub fn abandon(&self, berth: &Berth) {
        lock(&self.home.wanted).machines.remove(berth);
        lock(&self.orphans).remove(berth);
    }

    pub async fn adopt(&self, berth: &Berth) -> Result<Option<Box<dyn Machine>>> {
        if let Some(route) = read_note(&self.home.note(&berth.cluster)).filter(|_| self.may_have(berth)) {
            self.reach(route).await?;
        }
        let Some(pod) = lock(&self.orphans).remove(berth) else { return Ok(None) };
        match pod.connect().await {
            Ok(()) if pod.fate().is_none() => Ok(Some(Box::new(pod))),
            Err(error) if pod.fate().is_none() => {
                lock(&self.orphans).insert(berth.clone(), pod);
                Err(error)
            }
            // Its claim must be free before another pod has it.
            _ => {
                pod.kill();
                pod.ended().await;
                Ok(None)
            }
        }
    }

    pub(super) async fn reach(&self, route: Route) -> Result<Arc<Cluster>> {
        let destination = route.follow().await?;
        let id = format!("{:.16}", blake3::hash(api::name_of(&destination).as_bytes()).to_hex());
        let cell = lock(&self.clusters).entry(id.clone()).or_default().clone();
        let cluster = cell.get_or_try_init(|| self.join(id, &destination)).await?;
        cluster.api.renew(&destination).await.map(|()| cluster.clone())
    }

    async fn join(&self, id: String, destination: &Destination) -> Result<Arc<Cluster>> {
        let (api, mark) = (Api::new(destination).await?, self.home.mark()?);
        let ours = selecting(&mark);
        let sandboxes = api.try_to("list pods", &[403, 404], api.sandboxes().list(&ours)).await?;
        let claims = api.try_to("list volume claims", &[403], api.of::<Claim>().list(&ours)).await?;
        let route = destination.route.clone();
        let cluster = Arc::new(Cluster::new(id, api, sandboxes.is_some(), self.home.clone(), route, mark));
        let pods = cluster.list().await?;

        let berth = |pod: String| Berth { cluster: cluster.id.clone(), pod };
        let living =
            Vec::from_iter(pods.iter().map(|pod| berth(pod.name_any())).filter(|pod| self.may_have(pod)));
        let sights = Vec::from_iter(living.iter().map(|berth| cluster.follow(&berth.pod)));
        let has_pods = !pods.items.is_empty();
        cluster.watch(pods).await?;
        // Nothing is awaited from here on, so that a caller who leaves cannot leave this half done.
        lock(&self.home.wanted)
            .machines
            .retain(|berth| berth.cluster != cluster.id || living.contains(berth));
        for (berth, sight) in living.into_iter().zip(sights) {
            lock(&self.orphans).insert(berth.clone(), Pod::found(&cluster, berth.pod, sight));
        }

        let sandboxes = Vec::from_iter(sandboxes.iter().flatten().map(ResourceExt::name_any));
        let claims = Vec::from_iter(claims.iter().flatten().map(ResourceExt::name_any));
        if !has_pods && sandboxes.is_empty() && claims.is_empty() {
            let _ = fs::remove_file(self.home.note(&cluster.id));
        }
        for name in sandboxes.into_iter().filter(|name| !self.may_have(&berth(name.clone()))) {
            let cluster = cluster.clone();
            self.home.chores.spawn(async move { cluster.delete(&name).await });
        }
        let wanted = Vec::from_iter(lock(&self.home.wanted).claims.iter().map(name_of));
        for name in claims.into_iter().filter(|name| !wanted.contains(name)) {
            let cluster = cluster.clone();
            self.home.chores.spawn(async move { cluster.api.delete(cluster.api.of::<Claim>(), &name).await });
        }
        Ok(cluster)
    }
}

impl Home {
    fn note(&self, cluster: &str) -> PathBuf {
        self.folder.join(format!("{cluster}.json"))
    }

    pub fn enlist(&self, cluster: &str, route: &Route) -> Result<()> {
        let (path, note) = (self.note(cluster), serde_json::to_vec(route).map_err(Error::internal)?);
        if fs::read(&path).is_ok_and(|written| written == note) {
            return Ok(());
        }
        self.draft(&note)
            .and_then(|draft| Ok(draft.persist(&path).map(drop)?))
            .map_err(|error| unwritable(&path, &error))
    }

    /// It is made once, so that the state folder may move.
    fn mark(&self) -> Result<String> {
        let path = self.folder.join(MARK);
        let read = || {
            if !path.exists() {
                // If another was quicker, that one stands.
                let _ = self.draft(random()?.as_bytes())?.persist_noclobber(&path);
            }
            fs::read_to_string(&path)
        };
        read().map(|mark| mark.trim().into()).map_err(|error| unwritable(&path, &error))
    }

    fn draft(&self, content: &[u8]) -> io::Result<tempfile::NamedTempFile> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(content).and_then(|()| file.as_file().sync_all()).map(|()| file)
    }
}

fn read_note(path: &Path) -> Option<Route> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn random() -> io::Result<String> {
    Ok(format!("{:016x}", getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?))
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::unavailable(format!("cannot write {}: {error}. Free some space there", path.display()))
}
