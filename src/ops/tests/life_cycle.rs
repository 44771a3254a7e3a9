//! Every way in which a sandbox ends, and a fault at each step of its life.
#![cfg(target_os = "linux")]

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::fake::{FakeRuntime, Fault};
use crate::api::audit::Event;
use crate::api::{self, Call, Caller, Code, Frontend, Project, Result};
use crate::gate::ApprovalWait;
use crate::ops::{CallOptions, CallStreams, Components, Session, dispatch};
use crate::sandbox::ParcelSender;
use crate::store::StateFolder;
use crate::util::{BackgroundTasks, lock};

const FAULTS: [Fault; 4] = [Fault::Error, Fault::Stall, Fault::HangUp, Fault::Die];

struct Daemon {
    components: Components,
    session: Arc<Session>,
    runtime: FakeRuntime,
    folder: tempfile::TempDir,
}

#[derive(Debug, Clone, Copy)]
enum End {
    Destroy,
    Idle,
    ClientLeaves,
    Shutdown,
}

impl Daemon {
    fn start() -> Self {
        rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
        let folder = tempfile::tempdir().unwrap();
        let [home, state, _project] = ["home", "state", "project"].map(|name| {
            std::fs::create_dir(folder.path().join(name)).unwrap();
            folder.path().join(name)
        });
        let config = home.join("config.toml");
        std::fs::write(&config, "pool.size = 0").unwrap();
        let runtime = FakeRuntime::default();
        let components =
            Components::open(StateFolder(state), Arc::new(runtime.clone()), BackgroundTasks::default())
                .unwrap();
        let caller = Caller {
            frontend: Frontend::Mcp,
            config,
            managed: home.join("managed.toml"),
            home,
            ..Caller::default()
        };
        Self { session: components.begin_session(caller), components, runtime, folder }
    }

    async fn call(&self, tool: &str, arguments: Value) -> Result<Value> {
        let call: Call = api::parse(json!({tool: arguments})).unwrap();
        let project = Project { folder: self.folder.path().join("project"), other_roots: Vec::new() };
        let options = CallOptions {
            project,
            secrets: Default::default(),
            approval_wait: ApprovalWait::OnRetry,
            agent: None,
        };
        let streams = CallStreams {
            progress: mpsc::channel(1).0,
            input: mpsc::channel(1).1,
            output: ParcelSender::channel().0,
        };
        Ok(serde_json::from_str(&dispatch(&self.components, &self.session, options, call, streams).await?)
            .unwrap())
    }

    /// Makes the sandbox `box`, and has it do some work.
    async fn work(&self, is_persistent: bool) -> Result<()> {
        self.call(
            "create",
            json!({"name": "box", "workspace": ".", "ttl_seconds": 600, "persistent": is_persistent}),
        )
        .await?;
        self.call("exec", json!({"sandbox_id": "box", "command": "work"})).await.map(drop)
    }

    async fn end(&self, end: End) {
        match end {
            End::Destroy => drop(self.call("destroy", json!({"sandbox_id": "box"})).await),
            End::Idle => tokio::time::sleep(Duration::from_secs(1500)).await,
            End::ClientLeaves => self.components.end_session(&self.session).await,
            End::Shutdown => self.components.shut_down().await,
        }
    }

    async fn list(&self, what: &str) -> Vec<Value> {
        self.call("list", json!({})).await.unwrap()[what].as_array().unwrap().clone()
    }

    fn events(&self) -> Vec<Event> {
        let records = self.components.gate.audit_log.reader().after(0, usize::MAX, |_| true).unwrap();
        records.into_iter().map(|record| record.event).collect()
    }

    fn count(&self, is_meant: impl Fn(&Event) -> bool) -> usize {
        self.events().iter().filter(|event| is_meant(event)).count()
    }

    fn steps(&self) -> usize {
        self.runtime.0.taken.load(Ordering::Relaxed)
    }

    fn fail_at(&self, step: usize, fault: Fault) {
        *lock(&self.runtime.0.fault) = Some((step, fault));
    }

    async fn assert_nothing_is_left(&self, case: &str) {
        self.components.shut_down().await;
        assert_eq!(self.runtime.0.running_machines(), 0, "{case}");
        assert!(self.components.launcher.registry.is_empty(), "{case}");
        let started = self.count(|event| matches!(event, Event::Started { .. }));
        assert_eq!(self.count(|event| matches!(event, Event::Ended { .. })), started, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_orderly_end_rescues_the_work_and_says_why() {
    let ends = [
        (End::Destroy, "it was destroyed"),
        (End::Idle, "it was idle for its ttl_seconds of 600"),
        (End::ClientLeaves, "its client went away"),
        (End::Shutdown, "the daemon was shut down"),
    ];
    for (end, cause) in ends {
        let daemon = Daemon::start();
        daemon.work(false).await.unwrap();
        daemon.end(end).await;
        let [rescued] = &daemon.list("snapshots").await[..] else {
            panic!("{end:?} left no single snapshot")
        };
        let changes = daemon.call("changes", json!({"sandbox_id": rescued["snapshot_id"]})).await.unwrap();
        assert_eq!(changes["files"][0]["path"], "work.txt");
        // While its work is kept, an agent's sandbox could be resumed by its name.
        daemon.call("destroy", json!({"snapshot_id": rescued["snapshot_id"]})).await.unwrap();
        let late = daemon.call("exec", json!({"sandbox_id": "box", "command": "x"})).await.unwrap_err();
        assert!(late.code == Code::NotFound && late.message.contains(cause), "{late}");
        daemon.assert_nothing_is_left(cause).await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_call_restarts_the_idle_timer() {
    let daemon = Daemon::start();
    daemon.work(false).await.unwrap();
    for _ in 0..3 {
        tokio::time::sleep(Duration::from_secs(599)).await;
        daemon.call("exec", json!({"sandbox_id": "box", "command": "x"})).await.unwrap();
    }
    tokio::time::sleep(Duration::from_secs(601)).await;
    assert!(daemon.list("sandboxes").await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_persistent_sandbox_pauses_when_idle_and_starts_again_after_its_machine_dies() {
    let daemon = Daemon::start();
    let exec = json!({"sandbox_id": "box", "command": "x"});
    daemon.work(true).await.unwrap();
    daemon.end(End::Idle).await;
    assert_eq!(daemon.list("sandboxes").await[0]["state"], "paused");
    daemon.call("exec", exec.clone()).await.unwrap();
    assert_eq!(daemon.list("sandboxes").await[0]["state"], "running");

    daemon.fail_at(daemon.steps(), Fault::Die);
    assert_eq!(daemon.call("exec", exec.clone()).await.unwrap_err().code, Code::Unavailable);
    assert_eq!(daemon.list("sandboxes").await[0]["state"], "stopped");
    let notes = daemon.call("exec", exec).await.unwrap()["notes"].to_string();
    assert!(notes.contains("has started again"), "{notes}");
    assert_eq!(daemon.count(|event| matches!(event, Event::Lost { .. })), 0);
}

#[tokio::test(start_paused = true)]
async fn whichever_step_fails_work_is_saved_or_its_loss_is_on_record_and_no_machine_stays() {
    for (is_persistent, end) in
        [(false, End::Destroy), (false, End::ClientLeaves), (true, End::Destroy), (true, End::Shutdown)]
    {
        let sound = Daemon::start();
        sound.work(is_persistent).await.unwrap();
        sound.end(end).await;
        assert!(sound.steps() >= 8, "{}", sound.steps());
        for (step, fault) in (0..sound.steps()).flat_map(|step| FAULTS.map(|fault| (step, fault))) {
            let case = format!("{fault:?} at step {step}, persistent: {is_persistent}, {end:?}");
            let daemon = Daemon::start();
            daemon.fail_at(step, fault);
            let has_work = daemon.work(is_persistent).await.is_ok();
            daemon.end(end).await;
            daemon.assert_nothing_is_left(&case).await;
            let is_saved =
                !daemon.list("snapshots").await.is_empty() || !daemon.list("sandboxes").await.is_empty();
            let is_on_record = daemon.count(|event| matches!(event, Event::Lost { .. })) > 0;
            assert!(!has_work || is_saved || is_on_record, "{case}");
            assert!(is_saved || !has_work || !is_persistent && matches!(fault, Fault::Die), "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_create_that_is_cancelled_at_any_step_leaves_nothing() {
    let create = json!({"name": "box", "workspace": ".", "persistent": true});
    let sound = Daemon::start();
    sound.call("create", create.clone()).await.unwrap();
    for step in 1..sound.steps() {
        let daemon = Daemon::start();
        daemon.fail_at(step, Fault::Stall);
        assert!(
            tokio::time::timeout(Duration::from_secs(1), daemon.call("create", create.clone()))
                .await
                .is_err()
        );
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(
            (daemon.runtime.0.running_machines(), daemon.list("sandboxes").await),
            (0, Vec::new()),
            "step {step}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_daemon_records_the_sandboxes_that_died_with_the_last() {
    let mut daemon = Daemon::start();
    daemon.work(false).await.unwrap();
    daemon.end(End::Destroy).await;
    daemon.work(false).await.unwrap();
    for _ in 0..2 {
        let state = daemon.components.folders.state.clone();
        daemon.components =
            Components::open(state, Arc::new(FakeRuntime::default()), BackgroundTasks::default()).unwrap();
        assert_eq!(
            daemon.count(|event| matches!(event, Event::Lost { cause } if cause == "its daemon was killed")),
            1
        );
    }
}
