//! The clusters that this daemon uses, and what an earlier one left in them.
//!
//! Before anything is made in a cluster, the route to it is written down. A later daemon follows those notes, keeps
//! the pods and claims that are still wanted, and deletes all else that bears its state folder's mark.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::{self as core, PersistentVolumeClaim as Claim};
use kube::ResourceExt;
use tokio::sync::OnceCell;

use super::api::Api;
use super::cluster::{Cluster, selecting};
use super::home::Home;
use super::images::Pushed;
use super::manifest::name_of;
use super::pod::Pod;
use super::route::{Destination, Route};
use crate::api::Result;
use crate::runtime::{Berth, Machine, Wanted};
use crate::store::StateFolder;
use crate::util::{BackgroundTasks, lock};

pub struct Fleet {
    pub(super) pushed: Pushed,
    home: Arc<Home>,
    clusters: Mutex<HashMap<String, Arc<OnceCell<Arc<Cluster>>>>>,
    /// The pods of an earlier daemon, by name. Each is held here too until its adoption is complete.
    orphans: Mutex<HashMap<String, Pod>>,
}

impl Drop for Fleet {
    fn drop(&mut self) {
        // They are for a later daemon, and to drop them would delete them.
        std::mem::forget(std::mem::take(&mut *lock(&self.orphans)));
    }
}

impl Fleet {
    pub fn new(state: &StateFolder, chores: BackgroundTasks) -> Self {
        Self {
            pushed: Pushed::default(),
            home: Home::new(state.clusters(), chores).into(),
            clusters: Mutex::default(),
            orphans: Mutex::default(),
        }
    }

    /// A cluster that does not answer keeps its note, for a later daemon.
    pub fn sweep(self: &Arc<Self>, Wanted { machines, claims }: Wanted) {
        let mut held = lock(&self.home.held);
        held.awaited.extend(machines.into_iter().map(|berth| (berth.pod.clone(), berth)));
        held.claims.extend(claims.iter().map(name_of));
        for cluster in self.home.enlisted() {
            let fleet = self.clone();
            self.home.chores.spawn(async move { fleet.revisit(&cluster).await });
        }
    }

    pub fn may_have(&self, berth: &Berth) -> bool {
        lock(&self.home.held).has_pod(&berth.pod)
    }

    pub fn release(&self, berth: &Berth) {
        lock(&self.home.held).awaited.remove(&berth.pod);
        lock(&self.orphans).remove(&berth.pod);
    }

    pub async fn adopt(&self, berth: &Berth) -> Result<Option<Box<dyn Machine>>> {
        // One that has been found needs its old route no more.
        if lock(&self.home.held).awaited.contains_key(&berth.pod) {
            self.revisit(&berth.cluster).await?;
        }
        let Some(pod) = lock(&self.orphans).get(&berth.pod).map(Pod::share) else { return Ok(None) };
        match pod.connect().await {
            Ok(()) if pod.fate().is_none() => Ok(Some(Box::new(pod))),
            Err(error) if pod.fate().is_none() => Err(error),
            // Its claim must be free before another pod has it.
            _ => {
                pod.kill();
                pod.ended().await;
                Ok(None)
            }
        }
    }

    /// The route may lead to another address by now. Whichever pods are not there have ended. Its note stays while
    /// anything of ours is there, since checkpoints name their claims' places by it.
    async fn revisit(&self, cluster: &str) -> Result<()> {
        if let Some(route) = self.home.route_to(cluster)
            && self.home.route_to(&self.reach(route).await?.id).is_none()
        {
            self.home.strike_off(cluster);
        }
        lock(&self.home.held).stop_awaiting(cluster);
        Ok(())
    }

    pub(super) async fn reach(&self, route: Route) -> Result<Arc<Cluster>> {
        let destination = route.follow().await?;
        let cell = lock(&self.clusters).entry(destination.id()).or_default().clone();
        let cluster = cell.get_or_try_init(|| self.join(&destination)).await?;
        cluster.renew(&destination).await.map(|()| cluster.clone())
    }

    async fn join(&self, destination: &Destination) -> Result<Arc<Cluster>> {
        let (api, mark) = (Api::new(destination).await?, self.home.mark()?);
        let ours = selecting(&mark);
        let sandboxes = api.try_to("list pods", &[403, 404], api.sandboxes().list(&ours)).await?;
        let claims = api.try_to("list volume claims", &[403], api.of::<Claim>().list(&ours)).await?;
        let cluster = Arc::new(Cluster::new(destination, api, sandboxes.is_some(), self.home.clone(), mark));
        let pods = cluster.list().await?;
        let events =
            cluster.open_watch(pods.metadata.resource_version.as_deref().unwrap_or_default()).await?;

        // Nothing is awaited from here on, so that a caller who leaves cannot leave this half done.
        let sandboxes = Vec::from_iter(sandboxes.iter().flatten().map(ResourceExt::name_any));
        let claims = Vec::from_iter(claims.iter().flatten().map(ResourceExt::name_any));
        if pods.items.is_empty() && sandboxes.is_empty() && claims.is_empty() {
            self.home.strike_off(&cluster.id);
        } else {
            let _ = cluster.enlist();
        }
        let known_as = Vec::from_iter(pods.iter().filter_map(|pod| self.take_in(&cluster, pod)));
        cluster.watch(pods, events);
        let mut held = lock(&self.home.held);
        known_as.iter().chain([&cluster.id]).for_each(|id| held.stop_awaiting(id));
        for name in sandboxes.into_iter().filter(|name| !held.has_pod(name)) {
            let cluster = cluster.clone();
            self.home.chores.spawn(async move { cluster.delete(&name).await });
        }
        for name in claims.into_iter().filter(|name| !held.claims.contains(name)) {
            let cluster = cluster.clone();
            self.home.chores.spawn(async move { cluster.api.delete(cluster.api.of::<Claim>(), &name).await });
        }
        Ok(cluster)
    }

    /// If it is awaited. Returns the id that its cluster had then.
    fn take_in(&self, cluster: &Arc<Cluster>, pod: &core::Pod) -> Option<String> {
        let (name, mut orphans, mut held) = (pod.name_any(), lock(&self.orphans), lock(&self.home.held));
        // A controller may have made another of the same name, which is not the same machine.
        let berth = held.awaited.remove(&name).filter(|berth| berth.uid == pod.metadata.uid)?;
        held.pods.insert(name.clone());
        drop(held);
        orphans.insert(name.clone(), Pod::found(cluster, name));
        Some(berth.cluster)
    }
}
