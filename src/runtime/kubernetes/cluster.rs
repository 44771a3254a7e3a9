//! One namespace, and the one watch that reports all of this state folder's pods in it.
//!
//! A pod is followed from before it is created. So any other pod that the watch shows is a leftover, and is deleted.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{ListParams, ObjectList, PostParams, WatchEvent, WatchParams};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::api::Api;
use super::inventory::Inventory;
use super::route::{Destination, Route};
use super::status::{Phase, PodState};
use crate::api::{Error, Result, SandboxId};
use crate::util::{self, lock};

const STATE_LABEL: &str = "fumehood.state";
/// The API server ends a watch before this timeout, unless the server has vanished.
const WATCH_TIMEOUT: Duration = Duration::from_secs(320);
/// The shortest and the longest pause before the API server is tried again.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(15));

pub struct Cluster {
    pub id: String,
    pub api: Api,
    pub has_sandboxes: bool,
    pub(super) inventory: Arc<Inventory>,
    /// The latest route that led to this cluster.
    route: Mutex<Route>,
    /// The label value that marks this state folder's objects.
    owner_id: String,
    followed: Mutex<HashMap<String, watch::Sender<PodState>>>,
    /// Cuts short the pause before the API server is tried again.
    is_needed: Notify,
}

/// Whether the API server is to store a new object, or only to run admission on it.
#[derive(Clone, Copy, PartialEq)]
pub enum CreateMode {
    Persist,
    DryRun,
}

/// Selects the objects that have this state folder's label.
pub fn selecting(owner_id: &str) -> ListParams {
    ListParams::default().labels(&format!("{STATE_LABEL}={owner_id}"))
}

impl Cluster {
    pub fn new(
        destination: &Destination,
        api: Api,
        has_sandboxes: bool,
        inventory: Arc<Inventory>,
        owner_id: String,
    ) -> Self {
        Self {
            id: destination.id(),
            api,
            has_sandboxes,
            inventory,
            route: destination.route.clone().into(),
            owner_id,
            followed: Mutex::default(),
            is_needed: Notify::new(),
        }
    }

    pub fn labels(&self, id: &SandboxId) -> BTreeMap<String, String> {
        let labels = [
            ("app.kubernetes.io/name", "fumehood-sandbox"),
            ("fumehood.sandbox", id),
            (STATE_LABEL, &self.owner_id),
        ];
        labels.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Switches to the route and the login of a caller who has reached this cluster.
    pub async fn renew(&self, destination: &Destination) -> Result<()> {
        self.api.renew(destination).await.map(|()| *lock(&self.route) = destination.route.clone())
    }

    /// Stores the route to this cluster. It must be called before anything is created here.
    pub fn record_route(&self) -> Result<()> {
        self.inventory.record_route(&self.id, &lock(&self.route))
    }

    pub fn follow(&self, pod: &str) -> watch::Receiver<PodState> {
        self.is_needed.notify_waiters();
        lock(&self.inventory.owned).pods.insert(pod.into());
        lock(&self.followed)
            .entry(pod.into())
            .or_insert_with(|| watch::Sender::new(PodState::UNSEEN))
            .subscribe()
    }

    pub fn forget(&self, pod: &str) {
        lock(&self.followed).remove(pod);
        lock(&self.inventory.owned).pods.remove(pod);
    }

    pub async fn create<K>(
        &self,
        action: &str,
        resource: kube::Api<K>,
        object: &K,
        mode: CreateMode,
    ) -> Result<()>
    where
        K: Clone + Debug + DeserializeOwned + Serialize,
    {
        let params =
            PostParams { dry_run: mode == CreateMode::DryRun, field_manager: Some("fumehood".into()) };
        // API servers that charge one quota at the same moment make one of the requests fail.
        for _ in 0..3 {
            if self.api.try_to(action, &[409], resource.create(&params, object)).await?.is_some() {
                return Ok(());
            }
        }
        self.api.call(action, resource.create(&params, object)).await.map(drop)
    }

    /// Deletes a pod and its Sandbox resource. Returns false if there was no pod to wait for.
    pub async fn delete(&self, name: &str) -> Result<bool> {
        // The Sandbox goes first, or its controller would create the pod again.
        if self.has_sandboxes {
            self.api.delete(self.api.sandboxes(), name).await?;
        }
        self.api.delete(self.api.of::<Pod>(), name).await
    }

    pub async fn list(&self) -> Result<ObjectList<Pod>> {
        self.api.call("list pods", self.api.of::<Pod>().list(&selecting(&self.owner_id))).await
    }

    /// Takes the listed pods as the current state, and follows them from there for as long as the daemon lives.
    pub fn watch(self: &Arc<Self>, pods: ObjectList<Pod>, mut events: Events) {
        let cluster = self.clone();
        let mut version = pods.metadata.resource_version.clone().unwrap_or_default();
        self.reconcile(&pods);
        util::spawn(async move {
            loop {
                let soonest = Instant::now() + PAUSES.0;
                let ended_cleanly =
                    timeout(WATCH_TIMEOUT, cluster.read(events, &mut version)).await.unwrap_or(false);
                sleep_until(soonest).await;
                events = cluster.watch_again(&mut version, ended_cleanly).await;
            }
        });
    }

    pub async fn open_watch(&self, version: &str) -> Result<Events> {
        let ours = WatchParams {
            label_selector: selecting(&self.owner_id).label_selector,
            ..WatchParams::default()
        };
        Ok(self.api.call("watch pods", self.api.of::<Pod>().watch(&ours, version)).await?.boxed())
    }

    /// Opens the next watch. After any error it lists the pods first, which also finds those whose deletion failed
    /// meanwhile.
    async fn watch_again(self: &Arc<Self>, version: &mut String, mut ended_cleanly: bool) -> Events {
        let mut pause = PAUSES.0;
        loop {
            let attempt = async {
                if !std::mem::take(&mut ended_cleanly) {
                    let route = lock(&self.route).clone();
                    // The current login may still work, even if its kubeconfig has gone or the renewal fails.
                    if let Ok(destination) = route.resolve().await {
                        let _ = self.api.renew(&destination).await;
                    }
                    let pods = self.list().await?;
                    self.reconcile(&pods);
                    *version = pods.metadata.resource_version.ok_or_else(|| Error::internal("no version"))?;
                }
                self.open_watch(version).await
            };
            if let Ok(events) = attempt.await {
                return events;
            }
            tokio::select! {
                () = sleep(pause) => pause = PAUSES.1.min(2 * pause),
                () = self.is_needed.notified() => sleep(PAUSES.0).await,
            }
        }
    }

    /// Applies a watch's events. Returns true if the watch ended without an error.
    async fn read(self: &Arc<Self>, mut events: Events, version: &mut String) -> bool {
        while let Some(event) = events.next().await {
            let (pod, is_deleted) = match event {
                Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => (pod, false),
                Ok(WatchEvent::Deleted(pod)) => (pod, true),
                Ok(WatchEvent::Bookmark(bookmark)) => {
                    *version = bookmark.metadata.resource_version;
                    continue;
                }
                Ok(WatchEvent::Error(_)) | Err(_) => return false,
            };
            self.observe(&pod, is_deleted);
            *version = pod.resource_version().unwrap_or_default();
        }
        true
    }

    fn reconcile(self: &Arc<Self>, pods: &ObjectList<Pod>) {
        let names = HashSet::<_>::from_iter(pods.iter().map(Pod::name_any));
        for (_, state) in lock(&self.followed).iter().filter(|(name, _)| !names.contains(*name)) {
            // A pod that was never seen may be newer than the list.
            if state.borrow().phase != Phase::Unseen {
                state.send_modify(PodState::mark_deleted);
            }
        }
        for pod in pods {
            self.observe(pod, false);
        }
    }

    fn observe(self: &Arc<Self>, pod: &Pod, is_deleted: bool) {
        let name = pod.name_any();
        let state = lock(&self.followed).get(&name).cloned();
        if let Some(state) = state {
            // A controller may create another pod of the same name, which is not the same machine.
            if !matches!(state.borrow().phase, Phase::Deleted(_)) {
                let mut seen = PodState::of(pod);
                if is_deleted {
                    seen.mark_deleted();
                }
                state.send_replace(seen);
            }
        } else if !is_deleted
            && pod.metadata.deletion_timestamp.is_none()
            && !lock(&self.inventory.owned).has_pod(&name)
        {
            let cluster = self.clone();
            self.inventory.background.spawn(async move { cluster.delete(&name).await });
        }
    }
}

pub type Events = futures_util::stream::BoxStream<'static, kube::Result<WatchEvent<Pod>>>;
