//! Tracks the clusters that this daemon uses, and what an earlier daemon left in them.
//!
//! Before anything is created in a cluster, the route to it is stored. A later daemon follows those routes, keeps the
//! pods and claims that are still wanted, and deletes everything else that has its state folder's label.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::{self as core, PersistentVolumeClaim as Claim};
use kube::ResourceExt;
use tokio::sync::OnceCell;

use super::api::Api;
use super::cluster::{Cluster, selecting};
use super::images::Pushed;
use super::inventory::Inventory;
use super::manifest::name_of;
use super::pod::Pod;
use super::route::{Destination, Route};
use crate::api::Result;
use crate::runtime::{Machine, MachineAddress, Survivors};
use crate::store::StateFolder;
use crate::util::{BackgroundTasks, lock};

pub struct Clusters {
    pub(super) pushed: Pushed,
    inventory: Arc<Inventory>,
    clusters: Mutex<HashMap<String, Arc<OnceCell<Arc<Cluster>>>>>,
    /// The pods of an earlier daemon, by name. Each is held here too until it has been reattached and released.
    orphans: Mutex<HashMap<String, Pod>>,
}

impl Drop for Clusters {
    fn drop(&mut self) {
        // The orphans are for a later daemon, and dropping them would delete them.
        std::mem::forget(std::mem::take(&mut *lock(&self.orphans)));
    }
}

impl Clusters {
    pub fn new(state: &StateFolder, background: BackgroundTasks) -> Self {
        Self {
            pushed: Pushed::default(),
            inventory: Inventory::new(state.clusters(), background).into(),
            clusters: Mutex::default(),
            orphans: Mutex::default(),
        }
    }

    /// Visits each stored cluster in the background, and deletes all but the survivors. A cluster that does not answer
    /// keeps its stored route, for a later daemon.
    pub fn sweep(self: &Arc<Self>, Survivors { machines, claims, .. }: Survivors) {
        let mut owned = lock(&self.inventory.owned);
        owned.awaited.extend(machines.into_iter().map(|address| (address.pod.clone(), address)));
        owned.claims.extend(claims.iter().map(name_of));
        for cluster in self.inventory.recorded_clusters() {
            let clusters = self.clone();
            self.inventory.background.spawn(async move { clusters.resync(&cluster).await });
        }
    }

    pub fn may_have(&self, address: &MachineAddress) -> bool {
        lock(&self.inventory.owned).has_pod(&address.pod)
    }

    pub fn release(&self, address: &MachineAddress) {
        lock(&self.inventory.owned).awaited.remove(&address.pod);
        lock(&self.orphans).remove(&address.pod);
    }

    pub async fn reattach(&self, address: &MachineAddress) -> Result<Option<Box<dyn Machine>>> {
        // A pod that has been found no longer needs its old route.
        if lock(&self.inventory.owned).awaited.contains_key(&address.pod) {
            self.resync(&address.cluster).await?;
        }
        let Some(pod) = lock(&self.orphans).get(&address.pod).map(Pod::share) else { return Ok(None) };
        match pod.connect().await {
            Ok(()) if pod.exit_cause().is_none() => Ok(Some(Box::new(pod))),
            Err(error) if pod.exit_cause().is_none() => Err(error),
            // The pod's claim must be free before another pod mounts it.
            _ => {
                pod.kill();
                pod.ended().await;
                Ok(None)
            }
        }
    }

    /// Connects by a cluster's stored route, which may lead to another address by now. Pods that are not there have
    /// ended. The stored route stays while anything of ours is there, since checkpoints name their claims' locations by
    /// it.
    async fn resync(&self, cluster: &str) -> Result<()> {
        if let Some(route) = self.inventory.route_to(cluster)
            && self.inventory.route_to(&self.connect(route).await?.id).is_none()
        {
            self.inventory.remove_route(cluster);
        }
        lock(&self.inventory.owned).stop_awaiting(cluster);
        Ok(())
    }

    pub(super) async fn connect(&self, route: Route) -> Result<Arc<Cluster>> {
        let destination = route.resolve().await?;
        let cell = lock(&self.clusters).entry(destination.id()).or_default().clone();
        let cluster = cell.get_or_try_init(|| self.open(&destination)).await?;
        cluster.renew(&destination).await.map(|()| cluster.clone())
    }

    /// Connects to a cluster for the first time, starts its watch, and deletes the leftovers in it.
    async fn open(&self, destination: &Destination) -> Result<Arc<Cluster>> {
        let api = Api::new(destination).await?;
        let owner_id = self.inventory.owner_id()?;
        let ours = selecting(&owner_id);
        let sandboxes = api.try_to("list pods", &[403, 404], api.sandboxes().list(&ours)).await?;
        let claims = api.try_to("list volume claims", &[403], api.of::<Claim>().list(&ours)).await?;
        let cluster =
            Arc::new(Cluster::new(destination, api, sandboxes.is_some(), self.inventory.clone(), owner_id));
        let pods = cluster.list().await?;
        let events =
            cluster.open_watch(pods.metadata.resource_version.as_deref().unwrap_or_default()).await?;

        // Nothing is awaited from here on, so that a caller who leaves cannot leave this half done.
        let sandboxes = Vec::from_iter(sandboxes.iter().flatten().map(ResourceExt::name_any));
        let claims = Vec::from_iter(claims.iter().flatten().map(ResourceExt::name_any));
        if pods.items.is_empty() && sandboxes.is_empty() && claims.is_empty() {
            self.inventory.remove_route(&cluster.id);
        } else if let Err(error) = cluster.record_route() {
            tracing::warn!(error = error.message, "a later daemon may not find this cluster");
        }
        let known_as = Vec::from_iter(pods.iter().filter_map(|pod| self.reattach_if_awaited(&cluster, pod)));
        cluster.watch(pods, events);
        let mut owned = lock(&self.inventory.owned);
        for id in known_as.iter().chain([&cluster.id]) {
            owned.stop_awaiting(id);
        }
        for name in sandboxes.into_iter().filter(|name| !owned.has_pod(name)) {
            let cluster = cluster.clone();
            self.inventory.background.spawn(async move { cluster.delete(&name).await });
        }
        for name in claims.into_iter().filter(|name| !owned.claims.contains(name)) {
            let cluster = cluster.clone();
            self.inventory
                .background
                .spawn(async move { cluster.api.delete(cluster.api.of::<Claim>(), &name).await });
        }
        Ok(cluster)
    }

    /// Keeps a pod as an orphan if it is awaited. Returns the id that its cluster had under the earlier daemon.
    fn reattach_if_awaited(&self, cluster: &Arc<Cluster>, pod: &core::Pod) -> Option<String> {
        let name = pod.name_any();
        let mut orphans = lock(&self.orphans);
        let mut owned = lock(&self.inventory.owned);
        // A controller may have created another pod of the same name, which is not the same machine.
        let address = owned.awaited.remove(&name).filter(|address| address.uid == pod.metadata.uid)?;
        owned.pods.insert(name.clone());
        drop(owned);
        orphans.insert(name.clone(), Pod::reattach(cluster, name));
        Some(address.cluster)
    }
}
