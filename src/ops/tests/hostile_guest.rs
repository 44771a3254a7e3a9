//! The host's side against guests that stall, lie and hang up, as the real guest never does.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use proptest::prelude::*;
use serde_json::json;

use super::fake::{Move, ScriptedMachine};
use crate::api::{self, Code, CommandResult, Result};
use crate::gate::tests::{context_for, gate};
use crate::gate::{Act, Permit};
use crate::guest_client::{self, GuestClient};
use crate::manager::group::{GroupCapture, SandboxGroup};
use crate::sandbox::{
    Attachment, Journal, ParcelSender, Sandbox, StopReason, attach, commands, edit, files, interpreters,
    write,
};
use crate::snapshots::{CaptureDepth, capture};
use crate::store::{Database, SnapshotStore, StoredKind};
use crate::wire::{self, Excerpt, Piece, Reply, Report, Request};

/// A sandbox, and the folder of its audit log.
type Stage = (Arc<Sandbox>, tempfile::TempDir);

fn sandbox(script: impl Fn(usize, Request) -> Move + Send + Sync + 'static) -> Stage {
    let info = json!({
        "sandbox_id": "sb_1", "project": "/p", "template": "host", "runtime": "embedded",
        "isolation": "shared-kernel", "created_at": "", "expires_in_seconds": 0, "state": "running", "persistent": false,
    });
    let folder = tempfile::tempdir().unwrap();
    let (creator, _) = context_for("limits.disk_mb = 1");
    let limits = creator.policy.limits;
    let guest = Arc::new(GuestClient::new(Box::new(ScriptedMachine::new(script)), limits));
    let journal =
        Journal { id: "sb_1".parse().unwrap(), creator, gate: Arc::new(gate(folder.path())), recorder: None };
    let spec =
        api::parse(json!({"template": "host", "runtime": "embedded", "limits": limits, "env": {}})).unwrap();
    (Arc::new(Sandbox::new(api::parse(info).unwrap(), spec, guest, journal)), folder)
}

fn permit<A: Act + api::Operation>((sandbox, _): &Stage, mut arguments: serde_json::Value) -> Permit<A> {
    arguments["sandbox_id"] = "sb_1".into();
    let Journal { gate, creator, .. } = &*sandbox.journal;
    gate.admit(creator, None, api::parse(arguments).unwrap()).now_or_never().unwrap().unwrap()
}

async fn snapshot(store: &SnapshotStore, (sandbox, _): &Stage) -> Result<Vec<String>> {
    let source = GroupCapture { sandbox: sandbox.clone(), group: SandboxGroup::new(Default::default()) };
    capture::save(store, &source, sandbox.new_record(StoredKind::User)?, CaptureDepth::Whole).await
}

fn store() -> SnapshotStore {
    SnapshotStore::open(Database::open(":memory:".as_ref()).unwrap()).unwrap()
}

fn job<'a, T: serde::Serialize>(
    work: impl Future<Output = Result<T>> + Send + 'a,
) -> BoxFuture<'a, Result<String>> {
    Box::pin(work.map(|result| Ok(serde_json::to_string(&result?).unwrap())))
}

fn report(exit_code: Option<i32>) -> Move {
    Move::Say(Reply::Report(Report { exit_code, ..Report::default() }))
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_ignores_a_deadline_is_ended_from_outside() {
    let scripts: [fn(_, _) -> _; 2] = [
        |_, _| report(None),
        |_, request| if matches!(request, Request::Start { .. }) { report(None) } else { Move::Stall },
    ];
    for script in scripts {
        let sandbox = sandbox(script);
        let request = json!({"command": "x", "background": true, "timeout_seconds": 5});
        assert!(commands::exec(&sandbox.0, permit(&sandbox, request)).await.unwrap().running);
        assert_eq!(sandbox.0.lifecycle.stop_requested().await.reason, StopReason::Unresponsive);
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_guest_costs_a_bounded_wait() {
    let silent = sandbox(|_, _| Move::Stall);
    assert_eq!(
        files::read(&silent.0, permit(&silent, json!({"path": "f"}))).await.unwrap_err().code,
        Code::Unavailable
    );
    assert_eq!(
        commands::exec(&silent.0, permit(&silent, json!({"command": "x"}))).await.unwrap_err().code,
        Code::Unavailable
    );
}

#[tokio::test(start_paused = true)]
async fn a_command_is_followed_across_a_dropped_connection() {
    let sandbox = sandbox(|dial, request| match (dial, request) {
        (0, Request::Start { .. }) => report(None),
        (0, _) => Move::HangUp,
        _ => report(Some(7)),
    });
    commands::exec(&sandbox.0, permit(&sandbox, json!({"command": "x", "background": true}))).await.unwrap();
    let read = json!({"action": "read", "process_id": "p1", "wait_seconds": 10});
    assert_eq!(commands::follow(&sandbox.0, permit(&sandbox, read)).await.unwrap().exit_code, Some(7));
}

#[tokio::test]
async fn a_guest_that_says_too_much_is_refused() {
    let endless = sandbox(|_, _| Move::Repeat(Reply::Data(vec![b'x'; 1000].into())));
    let oversized = sandbox(|_, _| Move::Say(Reply::Data(vec![0; wire::REPLY_LIMIT].into())));
    for sandbox in [endless, oversized] {
        let error = files::read(&sandbox.0, permit(&sandbox, json!({"path": "f"}))).await.unwrap_err();
        assert_eq!(error, guest_client::protocol_error());
    }

    let wordy = sandbox(|_, _| {
        let stdout = Excerpt { head: vec![b'x'; 100_000].into(), ..Excerpt::default() };
        Move::Say(Reply::Report(Report { exit_code: Some(0), stdout, ..Report::default() }))
    });
    assert_eq!(
        commands::exec(&wordy.0, permit(&wordy, json!({"command": "x"}))).await.unwrap_err(),
        guest_client::protocol_error()
    );
}

#[tokio::test]
async fn an_endless_snapshot_stops_at_the_disk_limit() {
    let store = store();
    let sandbox = sandbox(|_, _| Move::Repeat(Reply::Piece(Piece::Omitted(String::new()))));
    assert_eq!(snapshot(&store, &sandbox).await.unwrap_err().code, Code::LimitExceeded);
    assert!(store.listed(None, None).unwrap().is_empty());
}

async fn attached(stage: &Stage) -> Result<CommandResult> {
    let (_typed, input) = tokio::sync::mpsc::channel(1);
    let (output, mut printed) = ParcelSender::channel();
    tokio::spawn(async move { while printed.recv().await.is_some() {} });
    let request = permit(stage, json!({"command": "x", "timeout_seconds": 5}));
    attach::exec(&stage.0, request, Attachment { input, window: None, output }).await
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_owns_to_an_exit_cannot_keep_an_attached_command_waiting() {
    let sandbox = sandbox(|_, request| match request {
        Request::Attach(_) => Move::Stall,
        Request::Watch { .. } => report(Some(137)),
        _ => Move::Say(Reply::Done),
    });
    let outcome = tokio::time::timeout(Duration::from_secs(600), attached(&sandbox)).await;
    assert_eq!(outcome.unwrap().unwrap_err().code, Code::Unavailable);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_a_guest_says_each_call_ends_and_says_little(frames in prop::collection::vec(crate::fuzz::reply(), 1..4)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let stage = &sandbox(move |_, _| Move::Babble(frames.concat()));
            let store = &store();
            let calls = [
                job(commands::exec(&stage.0, permit(stage, json!({"command": "x"})))),
                job(attached(stage)),
                job(interpreters::run(&stage.0, permit(stage, json!({"code": "x"})))),
                job(files::read(&stage.0, permit(stage, json!({"path": "f"})))),
                job(files::read(&stage.0, permit(stage, json!({"path": "f", "encoding": "base64", "offset": 9})))),
                job(write::write(&stage.0, permit(stage, json!({"path": "f", "content": "x"})))),
                job(edit::edit(&stage.0, permit(stage, json!({"path": "f", "old_text": "line", "new_text": ""})))),
                job(snapshot(store, stage)),
            ];
            for call in calls {
                match tokio::time::timeout(Duration::from_secs(3600), call).await.expect("it ends") {
                    Ok(result) => assert!(result.len() < 4096, "{result}"),
                    Err(error) => assert!(error.message.len() < 1024 && !error.message.contains('\x1b'), "{error:?}"),
                }
            }
        });
    }
}
