//! Runs one pod. A task of its own supervises the pod, so that no cancelled call can strand it.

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

use super::cluster::{Cluster, CreateMode};
use super::exec;
use super::manifest::{Manifest, name_of};
use super::status::{Phase, PodState, describe_reason, quoted};
use crate::api::{Error, Result};
use crate::runtime::{Machine, MachineAddress};
use crate::util::{self, lock};
use crate::wire::pod::{IsolationReport, Setup};
use crate::wire::{self, SetupError, Transport};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an exec is tried for. A restart of the API server usually takes less.
const DIAL_TIMEOUT: Duration = Duration::from_secs(25);
/// The least time between two execs, however quickly a pod hangs up.
const REDIAL_INTERVAL: Duration = Duration::from_millis(500);
/// How long to wait for the watch to bring the reason why a pod was told to stop.
const WATCH_LAG: Duration = Duration::from_secs(1);

pub struct Pod {
    lifecycle: Arc<Lifecycle>,
    /// A connection that is open, and not yet in use.
    wire: Mutex<Option<DuplexStream>>,
    next_dial: Mutex<Instant>,
    stop_on_drop: Arc<DropGuard>,
}

/// The state that a pod's handles and its supervising task share.
struct Lifecycle {
    cluster: Arc<Cluster>,
    name: String,
    state: watch::Receiver<PodState>,
    /// Cancelled when the pod's gateway has been told to stop, which the API server may learn only when it is too late.
    stop_notice: CancellationToken,
    stop: CancellationToken,
    ended: CancellationToken,
    exit_cause: OnceLock<String>,
}

impl Pod {
    /// Creates the pod, and returns once its containers run. If they do not, nothing of the pod is left.
    pub async fn start(cluster: &Arc<Cluster>, manifest: &Manifest<'_>) -> Result<Self> {
        let pod = Self::new(cluster, name_of(manifest.id));
        let lifecycle = pod.lifecycle.clone();
        let objects = (manifest.pod(), manifest.sandbox());
        let (tell, answer) = oneshot::channel();
        // A request that has begun is never dropped: it would go on unseen, and outrun the removal.
        cluster.inventory.background.spawn(async move {
            // If the caller has gone, it has cancelled `stop`.
            let _ = tell.send(lifecycle.create(objects).await);
            lifecycle.supervise().await;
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

    /// Takes over an earlier daemon's pod. The pod does not keep this daemon from exiting, and goes on without it.
    pub fn reattach(cluster: &Arc<Cluster>, name: String) -> Self {
        let pod = Self::new(cluster, name);
        let lifecycle = pod.lifecycle.clone();
        util::spawn(async move { lifecycle.supervise().await });
        pod
    }

    fn new(cluster: &Arc<Cluster>, name: String) -> Self {
        let [stop_notice, stop, ended] = [(); 3].map(|()| CancellationToken::new());
        let stop_on_drop = stop.clone().drop_guard();
        let state = cluster.follow(&name);
        let lifecycle = Lifecycle {
            cluster: cluster.clone(),
            name,
            state,
            stop_notice,
            stop,
            ended,
            exit_cause: OnceLock::new(),
        };
        Self::of(lifecycle.into(), stop_on_drop.into())
    }

    /// Returns another handle on the pod. The pod ends when its last handle is dropped.
    pub fn share(&self) -> Self {
        Self::of(self.lifecycle.clone(), self.stop_on_drop.clone())
    }

    fn of(lifecycle: Arc<Lifecycle>, stop_on_drop: Arc<DropGuard>) -> Self {
        Self { lifecycle, stop_on_drop, wire: Mutex::default(), next_dial: Mutex::new(Instant::now()) }
    }

    async fn await_start(&self, Manifest { settings, .. }: &Manifest<'_>) -> Result<()> {
        let lifecycle = &self.lifecycle;
        let is_placed = |phase: &Phase| !matches!(phase, Phase::Unseen | Phase::Unscheduled(_));
        if timeout(settings.time_to_schedule, lifecycle.until(is_placed)).await.is_ok() {
            // The phase below tells whether the wait succeeded.
            let _ = timeout(settings.time_to_start, lifecycle.until(|phase| *phase != Phase::Starting)).await;
        }
        let (cause, remedy) = match lifecycle.phase() {
            Phase::Running => return Ok(()),
            Phase::Unseen if lifecycle.cluster.has_sandboxes => {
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
                    lifecycle.last_event().await.as_deref().unwrap_or("no reason is given")
                ),
                "Try again. The user can raise kubernetes.start_seconds",
            ),
            Phase::Terminated(cause) if cause.contains("ImagePull") => (
                cause,
                "The user must let the nodes pull from kubernetes.registry, as with kubernetes.pull_secret",
            ),
            Phase::Terminating(cause) | Phase::Terminated(cause) | Phase::Deleted(cause) => {
                (cause, "Try again")
            }
        };
        Err(self.start_error(&cause, remedy))
    }

    /// Opens the first connection, on which the guest sets the sandbox up, and returns the guest's findings.
    pub async fn handshake(&self, setup: &Setup) -> Result<IsolationReport> {
        let greeting = async {
            let mut wire = self.exec().await?;
            wire::send(&mut wire, setup).await?;
            let answer =
                wire::receive::<std::result::Result<IsolationReport, SetupError>>(&mut wire, 4096).await?;
            *lock(&self.wire) = Some(wire);
            Result::Ok(answer)
        };
        let remedy = "Check the template, and run `fumehood doctor` on the host";
        match (timeout(HANDSHAKE_TIMEOUT, greeting).await, self.exit_cause()) {
            (_, Some(cause)) => Err(self.start_error(&cause, remedy)),
            (Ok(answer), _) => answer?.map_err(|error| {
                self.start_error(&format!("its agent {}", quoted(&error.to_string())), remedy)
            }),
            (Err(_), _) => Err(self.start_error("its agent does not answer", remedy)),
        }
    }

    /// Opens the connection that the next dial returns.
    pub async fn connect(&self) -> Result<()> {
        self.redial().await.map(|wire| *lock(&self.wire) = Some(wire))
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.lifecycle.state.borrow().labels.clone()
    }

    /// Kills the pod, and returns the error once the pod is gone.
    pub async fn fail(self, error: Error) -> Error {
        self.kill();
        self.ended().await;
        error
    }

    fn start_error(&self, cause: &str, remedy: &str) -> Error {
        Error::unavailable(format!(
            "a sandbox did not start in {}: {cause}. {remedy}",
            self.lifecycle.cluster.api
        ))
    }

    async fn exec(&self) -> Result<DuplexStream> {
        let turn = *lock(&self.next_dial);
        sleep_until(turn).await;
        *lock(&self.next_dial) = Instant::now() + REDIAL_INTERVAL;
        let Lifecycle { cluster, name, stop_notice, stop, .. } = &*self.lifecycle;
        exec::dial(&cluster.api, name, stop_notice.clone(), stop.clone()).await
    }

    async fn redial(&self) -> Result<DuplexStream> {
        let deadline = Instant::now() + DIAL_TIMEOUT;
        let mut pause = REDIAL_INTERVAL;
        let attempts = async {
            loop {
                match self.exec().await {
                    Err(_) if Instant::now() + pause < deadline => sleep(pause).await,
                    outcome => return outcome,
                }
                pause = (2 * pause).min(4 * REDIAL_INTERVAL);
            }
        };
        self.lifecycle
            .stop
            .run_until_cancelled(attempts)
            .await
            .unwrap_or_else(|| Err(wire::Error::Closed.into()))
    }
}

impl Lifecycle {
    async fn create(&self, (pod, sandbox): (Value, Value)) -> Result<()> {
        let cluster = &self.cluster;
        let api = &self.cluster.api;
        let pod: core::Pod = serde_json::from_value(pod).map_err(Error::internal)?;
        // Nobody would hear what admission tells a controller. So the pod is first tried in a dry run.
        let mode = if cluster.has_sandboxes { CreateMode::DryRun } else { CreateMode::Persist };
        cluster.create("create a pod", api.of(), &pod, mode).await?;
        if cluster.has_sandboxes {
            let sandbox = serde_json::from_value(sandbox).map_err(Error::internal)?;
            cluster.create("create a Sandbox", api.sandboxes(), &sandbox, CreateMode::Persist).await?;
        }
        Ok(())
    }

    /// Waits until the pod ends or is killed, and then deletes it.
    async fn supervise(&self) {
        let _ended = self.ended.clone().drop_guard();
        self.stop.run_until_cancelled(self.until(Phase::has_ended)).await;
        self.record_exit_cause();
        self.stop.cancel();
        let _task_token = self.cluster.inventory.background.token();
        // If the deletion fails, the pod ends by itself, and the watch then finds it.
        if self.cluster.delete(&self.name).await.unwrap_or(false) {
            // A pod that is slow to go is left to the cluster.
            let _ = timeout(REMOVAL_TIMEOUT, self.until(|phase| matches!(phase, Phase::Deleted(_)))).await;
        }
        self.cluster.forget(&self.name);
    }

    /// Records why the pod is ending, unless the cause is this daemon's own deletion.
    fn record_exit_cause(&self) {
        if let Some(cause) = self.phase().cause().filter(|_| !self.stop.is_cancelled()) {
            self.exit_cause.get_or_init(|| cause.into());
        }
    }

    fn phase(&self) -> Phase {
        self.state.borrow().phase.clone()
    }

    async fn until(&self, holds: impl Fn(&Phase) -> bool) {
        // The wait fails only once the pod is no longer followed, and then its phase cannot change.
        let _ = self.state.clone().wait_for(|state| holds(&state.phase)).await;
    }

    /// Returns the pod's most telling event. Much that holds a pod up, such as a node that lacks its runtime, is told
    /// only in events.
    async fn last_event(&self) -> Option<String> {
        let api = &self.cluster.api;
        let about = ListParams::default().fields(&format!("involvedObject.name={}", self.name));
        let events = api.call("list events", api.of::<Event>().list(&about)).await.ok()?.items;
        let rank = |event: &Event| (event.type_.as_deref() == Some("Warning"), event.last_timestamp.clone());
        events.into_iter().max_by_key(rank).and_then(|event| describe_reason(&event.reason, &event.message))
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

    fn address(&self) -> Option<MachineAddress> {
        let Lifecycle { cluster, name, state, .. } = &*self.lifecycle;
        Some(MachineAddress {
            cluster: cluster.id.clone(),
            pod: name.clone(),
            uid: state.borrow().uid.clone(),
        })
    }

    async fn termination_notice(&self) -> String {
        let end = self.lifecycle.state.borrow().expires_at;
        let left = end.map_or(Duration::MAX, |end| end.duration_since(SystemTime::now()).unwrap_or_default());
        tokio::select! {
            () = self.lifecycle.until(|phase| phase.cause().is_some()) => self.exit_cause().unwrap_or("its pod stopped".into()),
            () = self.lifecycle.stop_notice.cancelled().then(|()| sleep(WATCH_LAG)) => "its node told its pod to stop".into(),
            () = sleep(left) => "its pod had lasted for kubernetes.max_seconds".into(),
        }
    }

    fn kill(&self) {
        self.lifecycle.record_exit_cause();
        self.lifecycle.stop.cancel();
    }

    async fn ended(&self) {
        self.lifecycle.ended.cancelled().await;
    }

    fn exit_cause(&self) -> Option<String> {
        self.lifecycle.record_exit_cause();
        self.lifecycle.exit_cause.get().cloned()
    }
}
