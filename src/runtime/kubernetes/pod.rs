//! One pod's life, seen through by a task of its own, so that no cancelled call can strand it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures_util::FutureExt;
use k8s_openapi::api::core::v1::{self as core, Event};
use kube::api::ListParams;
use serde_json::Value;
use tokio::io::DuplexStream;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cluster::Cluster;
use super::exec;
use super::manifest::{Manifest, name_of};
use super::status::{Phase, Sight, quoted, told};
use crate::api::{Error, Result};
use crate::runtime::{Berth, Machine};
use crate::util::{self, lock};
use crate::wire::pod::{Findings, Setup};
use crate::wire::{self, SetupError, Transport};

const GREETING: Duration = Duration::from_secs(60);
const REMOVAL: Duration = Duration::from_secs(30);
/// How long an exec is tried for. A restart of the API server usually takes less.
const DIALLING: Duration = Duration::from_secs(25);
/// The least time between two execs, however quickly a pod hangs up.
const REDIAL: Duration = Duration::from_millis(500);
/// How long the watch gets to bring the reason why a pod was told to stop.
const WATCH_LAG: Duration = Duration::from_secs(1);

pub struct Pod {
    life: Arc<Life>,
    /// A connection that is open, and not yet in use.
    wire: Mutex<Option<DuplexStream>>,
    next_dial: Mutex<Instant>,
    stop_on_drop: Arc<DropGuard>,
}

struct Life {
    cluster: Arc<Cluster>,
    name: String,
    sight: watch::Receiver<Sight>,
    /// Its door has been told to stop, which the API server may learn only when it is too late.
    told: CancellationToken,
    stop: CancellationToken,
    ended: CancellationToken,
    fate: OnceLock<String>,
}

impl Pod {
    /// Returns once its containers run. If they do not, nothing of it is left.
    pub async fn start(cluster: &Arc<Cluster>, manifest: &Manifest<'_>) -> Result<Self> {
        let pod = Self::new(cluster, name_of(manifest.id));
        let (life, objects, (tell, answer)) =
            (pod.life.clone(), (manifest.pod(), manifest.sandbox()), oneshot::channel());
        // A request that has begun is never dropped: it would go on unseen, and outrun the removal.
        cluster.home.chores.spawn(async move {
            let _ = tell.send(life.ask_for(objects).await);
            life.see_out().await;
        });
        let running = async {
            answer.await.map_err(Error::internal)??;
            pod.await_start(manifest).await
        };
        match running.await {
            Ok(()) => Ok(pod),
            Err(error) => Err(pod.fail(error).await),
        }
    }

    /// An earlier daemon's. It does not keep this one from leaving, and then goes on without it.
    pub fn found(cluster: &Arc<Cluster>, name: String) -> Self {
        let pod = Self::new(cluster, name);
        let life = pod.life.clone();
        util::spawn(async move { life.see_out().await });
        pod
    }

    fn new(cluster: &Arc<Cluster>, name: String) -> Self {
        let [told, stop, ended] = [(); 3].map(|()| CancellationToken::new());
        let (stop_on_drop, sight) = (stop.clone().drop_guard(), cluster.follow(&name));
        let life = Life { cluster: cluster.clone(), name, sight, told, stop, ended, fate: OnceLock::new() };
        Self::of(life.into(), stop_on_drop.into())
    }

    /// The pod ends when the last of its holders is dropped.
    pub fn share(&self) -> Self {
        Self::of(self.life.clone(), self.stop_on_drop.clone())
    }

    fn of(life: Arc<Life>, stop_on_drop: Arc<DropGuard>) -> Self {
        Self { life, stop_on_drop, wire: Mutex::default(), next_dial: Mutex::new(Instant::now()) }
    }

    async fn await_start(&self, Manifest { settings, .. }: &Manifest<'_>) -> Result<()> {
        let life = &self.life;
        let is_placed = |phase: &Phase| !matches!(phase, Phase::Unseen | Phase::Unscheduled(_));
        if timeout(settings.time_to_schedule, life.until(is_placed)).await.is_ok() {
            let _ = timeout(settings.time_to_start, life.until(|phase| *phase != Phase::Starting)).await;
        }
        let (cause, remedy) = match life.phase() {
            Phase::Running => return Ok(()),
            Phase::Unseen if life.cluster.has_sandboxes => {
                ("no pod was made for its Sandbox".into(), "The user must check agent-sandbox's controller")
            }
            Phase::Unseen => ("the API server has not told of its pod".into(), "Try again"),
            Phase::Unscheduled(reason) => (
                format!(
                    "no node took its pod ({})",
                    reason.as_deref().unwrap_or("the scheduler gave no reason")
                ),
                "Ask for lower limits, or try again. The user can raise kubernetes.schedule_seconds, or set kubernetes.storage_class",
            ),
            Phase::Starting => (
                format!(
                    "its pod is slow to start ({})",
                    life.last_event().await.as_deref().unwrap_or("no reason is given")
                ),
                "Try again. The user can raise kubernetes.start_seconds",
            ),
            Phase::Over(cause) if cause.contains("ImagePull") => (
                cause,
                "The user must let the nodes pull from kubernetes.registry, as with kubernetes.pull_secret",
            ),
            Phase::Leaving(cause) | Phase::Over(cause) | Phase::Gone(cause) => (cause, "Try again"),
        };
        Err(self.no_start(&cause, remedy))
    }

    /// The first connection, on which the agent sets the sandbox up.
    pub async fn greet(&self, setup: &Setup) -> Result<Findings> {
        let greeting = async {
            let mut wire = self.exec().await?;
            wire::send(&mut wire, setup).await?;
            let answer = wire::receive::<std::result::Result<Findings, SetupError>>(&mut wire, 4096).await?;
            *lock(&self.wire) = Some(wire);
            Result::Ok(answer)
        };
        let remedy = "Check the template, and run `fumehood doctor` on the host";
        match (timeout(GREETING, greeting).await, self.fate()) {
            (_, Some(cause)) => Err(self.no_start(&cause, remedy)),
            (Ok(answer), _) => answer?
                .map_err(|error| self.no_start(&format!("its agent {}", quoted(&error.to_string())), remedy)),
            (Err(_), _) => Err(self.no_start("its agent does not answer", remedy)),
        }
    }

    /// Opens the connection that the next dial gives.
    pub async fn connect(&self) -> Result<()> {
        self.redial().await.map(|wire| *lock(&self.wire) = Some(wire))
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.life.sight.borrow().labels.clone()
    }

    /// Returns the error once the pod is gone.
    pub async fn fail(self, error: Error) -> Error {
        self.kill();
        self.ended().await;
        error
    }

    fn no_start(&self, cause: &str, remedy: &str) -> Error {
        Error::unavailable(format!("a sandbox did not start in {}: {cause}. {remedy}", self.life.cluster.api))
    }

    async fn exec(&self) -> Result<DuplexStream> {
        let turn = *lock(&self.next_dial);
        sleep_until(turn).await;
        *lock(&self.next_dial) = Instant::now() + REDIAL;
        let Life { cluster, name, told, stop, .. } = &*self.life;
        exec::dial(&cluster.api, name, told.clone(), stop.clone()).await
    }

    async fn redial(&self) -> Result<DuplexStream> {
        let (give_up, mut pause) = (Instant::now() + DIALLING, REDIAL);
        let attempts = async {
            loop {
                match self.exec().await {
                    Err(_) if Instant::now() + pause < give_up => sleep(pause).await,
                    outcome => return outcome,
                }
                pause = (2 * pause).min(4 * REDIAL);
            }
        };
        self.life.stop.run_until_cancelled(attempts).await.unwrap_or_else(|| Err(wire::Error::Closed.into()))
    }
}

impl Life {
    async fn ask_for(&self, (pod, sandbox): (Value, Value)) -> Result<()> {
        let (cluster, api) = (&self.cluster, &self.cluster.api);
        let pod: core::Pod = serde_json::from_value(pod).map_err(Error::internal)?;
        // What admission would tell a controller, nobody would hear. So the pod is tried first.
        cluster.create("create a pod", api.of(), &pod, cluster.has_sandboxes).await?;
        if cluster.has_sandboxes {
            let sandbox = serde_json::from_value(sandbox).map_err(Error::internal)?;
            cluster.create("create a Sandbox", api.sandboxes(), &sandbox, false).await?;
        }
        Ok(())
    }

    async fn see_out(&self) {
        let _ended = self.ended.clone().drop_guard();
        self.stop.run_until_cancelled(self.until(Phase::has_ended)).await;
        self.note_fate();
        self.stop.cancel();
        let _chore = self.cluster.home.chores.token();
        // If this fails, the pod ends by itself, and the watch then finds it.
        if self.cluster.delete(&self.name).await.unwrap_or(false) {
            let _ = timeout(REMOVAL, self.until(|phase| matches!(phase, Phase::Gone(_)))).await;
        }
        self.cluster.forget(&self.name);
    }

    /// What follows from our own deletion is no fate.
    fn note_fate(&self) {
        if let Some(cause) = self.phase().cause().filter(|_| !self.stop.is_cancelled()) {
            self.fate.get_or_init(|| cause.into());
        }
    }

    fn phase(&self) -> Phase {
        self.sight.borrow().phase.clone()
    }

    async fn until(&self, holds: impl Fn(&Phase) -> bool) {
        let _ = self.sight.clone().wait_for(|sight| holds(&sight.phase)).await;
    }

    /// Much that holds a pod up, such as a node's lack of its runtime, is told only there.
    async fn last_event(&self) -> Option<String> {
        let (api, about) =
            (&self.cluster.api, ListParams::default().fields(&format!("involvedObject.name={}", self.name)));
        let events = api.call("list events", api.of::<Event>().list(&about)).await.ok()?.items;
        let rank = |event: &Event| (event.type_.as_deref() == Some("Warning"), event.last_timestamp.clone());
        events.into_iter().max_by_key(rank).and_then(|event| told(&event.reason, &event.message))
    }
}

#[async_trait]
impl Machine for Pod {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let ready = lock(&self.wire).take();
        Ok(Box::new(match ready {
            Some(wire) => wire,
            None => self.redial().await?,
        }))
    }

    fn berth(&self) -> Option<Berth> {
        let Life { cluster, name, sight, .. } = &*self.life;
        Some(Berth { cluster: cluster.id.clone(), pod: name.clone(), uid: sight.borrow().uid.clone() })
    }

    async fn given_notice(&self) -> String {
        let end = self.life.sight.borrow().time_ends;
        let left = end.map_or(Duration::MAX, |end| end.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            () = self.life.until(|phase| phase.cause().is_some()) => self.fate().unwrap_or("its pod stopped".into()),
            () = self.life.told.cancelled().then(|()| sleep(WATCH_LAG)) => "its node told its pod to stop".into(),
            () = sleep(left) => "its pod had lasted for kubernetes.max_seconds".into(),
        }
    }

    fn kill(&self) {
        self.life.note_fate();
        self.life.stop.cancel();
    }

    async fn ended(&self) {
        self.life.ended.cancelled().await;
    }

    fn fate(&self) -> Option<String> {
        self.life.note_fate();
        self.life.fate.get().cloned()
    }
}
