//! One namespace, and the one watch that tells of all this state folder's pods in it.
//!
//! A pod is followed from before it is asked for. So any other that the watch shows is a leftover, and is deleted.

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
use super::home::Home;
use super::route::{Destination, Route};
use super::status::{Phase, Sight};
use crate::api::{Error, Result, SandboxId};
use crate::util::{self, lock};

const STATE_LABEL: &str = "fumehood.state";
/// The API server ends a watch before this, unless it has vanished.
const LONGEST_WATCH: Duration = Duration::from_secs(320);
/// The shortest and the longest pause before the API server is tried again.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(15));

pub struct Cluster {
    pub id: String,
    pub api: Api,
    pub has_sandboxes: bool,
    pub(super) home: Arc<Home>,
    /// The latest that led here.
    route: Mutex<Route>,
    /// What this state folder's objects are labelled with.
    mark: String,
    followed: Mutex<HashMap<String, watch::Sender<Sight>>>,
    /// Cuts such a pause short.
    is_needed: Notify,
}

pub fn selecting(mark: &str) -> ListParams {
    ListParams::default().labels(&format!("{STATE_LABEL}={mark}"))
}

impl Cluster {
    pub fn new(
        destination: &Destination,
        api: Api,
        has_sandboxes: bool,
        home: Arc<Home>,
        mark: String,
    ) -> Self {
        Self {
            id: destination.id(),
            api,
            has_sandboxes,
            home,
            route: destination.route.clone().into(),
            mark,
            followed: Mutex::default(),
            is_needed: Notify::new(),
        }
    }

    pub fn labels(&self, id: &SandboxId) -> BTreeMap<String, String> {
        let labels = [
            ("app.kubernetes.io/name", "fumehood-sandbox"),
            ("fumehood.sandbox", id),
            (STATE_LABEL, &self.mark),
        ];
        labels.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// Takes up the route and the login of a caller who has come here.
    pub async fn renew(&self, destination: &Destination) -> Result<()> {
        self.api.renew(destination).await.map(|()| *lock(&self.route) = destination.route.clone())
    }

    /// Before anything is made here.
    pub fn enlist(&self) -> Result<()> {
        self.home.enlist(&self.id, &lock(&self.route))
    }

    pub fn follow(&self, pod: &str) -> watch::Receiver<Sight> {
        self.is_needed.notify_waiters();
        lock(&self.home.held).pods.insert(pod.into());
        lock(&self.followed)
            .entry(pod.into())
            .or_insert_with(|| watch::Sender::new(Sight::UNSEEN))
            .subscribe()
    }

    pub fn forget(&self, pod: &str) {
        lock(&self.followed).remove(pod);
        lock(&self.home.held).pods.remove(pod);
    }

    pub async fn create<K>(&self, doing: &str, among: kube::Api<K>, object: &K, is_trial: bool) -> Result<()>
    where
        K: Clone + Debug + DeserializeOwned + Serialize,
    {
        let manner = PostParams { dry_run: is_trial, field_manager: Some("fumehood".into()) };
        // API servers that charge one quota at the same moment make one of the requests fail.
        for _ in 0..3 {
            if self.api.try_to(doing, &[409], among.create(&manner, object)).await?.is_some() {
                return Ok(());
            }
        }
        self.api.call(doing, among.create(&manner, object)).await.map(drop)
    }

    /// False if there was no pod to wait for.
    pub async fn delete(&self, name: &str) -> Result<bool> {
        // First, or its controller would make the pod again.
        if self.has_sandboxes {
            self.api.delete(self.api.sandboxes(), name).await?;
        }
        self.api.delete(self.api.of::<Pod>(), name).await
    }

    pub async fn list(&self) -> Result<ObjectList<Pod>> {
        self.api.call("list pods", self.api.of::<Pod>().list(&selecting(&self.mark))).await
    }

    /// Takes the pods as they are, and follows them from there for as long as the daemon lives.
    pub fn watch(self: &Arc<Self>, pods: ObjectList<Pod>, mut events: Events) {
        let (cluster, mut version) =
            (self.clone(), pods.metadata.resource_version.clone().unwrap_or_default());
        self.take_stock(&pods);
        util::spawn(async move {
            loop {
                let soonest = Instant::now() + PAUSES.0;
                let is_whole =
                    timeout(LONGEST_WATCH, cluster.read(events, &mut version)).await.unwrap_or(false);
                sleep_until(soonest).await;
                events = cluster.watch_again(&mut version, is_whole).await;
            }
        });
    }

    pub async fn open_watch(&self, version: &str) -> Result<Events> {
        let ours =
            WatchParams { label_selector: selecting(&self.mark).label_selector, ..WatchParams::default() };
        Ok(self.api.call("watch pods", self.api.of::<Pod>().watch(&ours, version)).await?.boxed())
    }

    /// After any fault it lists first, which also finds the pods whose deletion failed meanwhile.
    async fn watch_again(self: &Arc<Self>, version: &mut String, mut is_whole: bool) -> Events {
        let mut pause = PAUSES.0;
        loop {
            let attempt = async {
                if !std::mem::take(&mut is_whole) {
                    let route = lock(&self.route).clone();
                    // The login that it has may still hold, though its kubeconfig has gone.
                    if let Ok(destination) = route.follow().await {
                        let _ = self.api.renew(&destination).await;
                    }
                    let pods = self.list().await?;
                    self.take_stock(&pods);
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

    /// True if it ran its course.
    async fn read(self: &Arc<Self>, mut events: Events, version: &mut String) -> bool {
        while let Some(event) = events.next().await {
            let (pod, is_gone) = match event {
                Ok(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => (pod, false),
                Ok(WatchEvent::Deleted(pod)) => (pod, true),
                Ok(WatchEvent::Bookmark(mark)) => {
                    *version = mark.metadata.resource_version;
                    continue;
                }
                Ok(WatchEvent::Error(_)) | Err(_) => return false,
            };
            self.see(&pod, is_gone);
            *version = pod.resource_version().unwrap_or_default();
        }
        true
    }

    fn take_stock(self: &Arc<Self>, pods: &ObjectList<Pod>) {
        let names = HashSet::<_>::from_iter(pods.iter().map(Pod::name_any));
        for (_, sight) in lock(&self.followed).iter().filter(|(name, _)| !names.contains(*name)) {
            // One that was never seen may be newer than the list.
            if sight.borrow().phase != Phase::Unseen {
                sight.send_modify(Sight::note_gone);
            }
        }
        pods.iter().for_each(|pod| self.see(pod, false));
    }

    fn see(self: &Arc<Self>, pod: &Pod, is_gone: bool) {
        let name = pod.name_any();
        let sight = lock(&self.followed).get(&name).cloned();
        if let Some(sight) = sight {
            // A controller may make another of the same name, which is not the same machine.
            if !matches!(sight.borrow().phase, Phase::Gone(_)) {
                let mut seen = Sight::of(pod);
                is_gone.then(|| seen.note_gone());
                sight.send_replace(seen);
            }
        } else if !is_gone
            && pod.metadata.deletion_timestamp.is_none()
            && !lock(&self.home.held).has_pod(&name)
        {
            let cluster = self.clone();
            self.home.chores.spawn(async move { cluster.delete(&name).await });
        }
    }
}

pub type Events = futures_util::stream::BoxStream<'static, kube::Result<WatchEvent<Pod>>>;
