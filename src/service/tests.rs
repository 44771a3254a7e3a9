//! The host's side against scripted guests that stall, lie and hang up, as the real one never does.

use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use futures_util::FutureExt;
use proptest::prelude::*;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::guest::Guest;
use super::journal::Journal;
use super::sandbox::{Origin, Sandbox};
use super::*;
use crate::api::{self, Code};
use crate::gate::tests::{asker, gate};
use crate::runtime::Machine;
use crate::wire::{self, Excerpt, Piece, Reply, Report, Request, Transport};

/// What the guest does about a request.
enum Move {
    Say(Reply),
    Repeat(Reply),
    /// These frames, and then silence.
    Babble(Vec<u8>),
    Stall,
    HangUp,
}

struct Scripted {
    /// Given the number of the connection too.
    script: Arc<dyn Fn(usize, Request) -> Move + Send + Sync>,
    dials: AtomicUsize,
    killed: CancellationToken,
}

#[async_trait]
impl Machine for Scripted {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (script, dial, hang_up) =
            (self.script.clone(), self.dials.fetch_add(1, Ordering::Relaxed), CancellationToken::new());
        tokio::spawn(hang_up.clone().run_until_cancelled_owned(wire::serve(
            far,
            wire::REQUEST_LIMIT,
            move |mut channel| {
                let (script, hang_up) = (script.clone(), hang_up.clone());
                tokio::spawn(async move {
                    let Ok(request) = channel.rx.receive().await else { return };
                    match script(dial, request) {
                        Move::Say(reply) => drop(channel.tx.send(&reply).await),
                        Move::Repeat(reply) => while channel.tx.send(&reply).await.is_ok() {},
                        Move::Babble(frames) => {
                            let _ = channel.tx.send_encoded(&frames).await;
                            let _ = tokio::io::copy(&mut channel, &mut tokio::io::sink()).await;
                        }
                        Move::Stall => channel.rx.hung_up().await,
                        Move::HangUp => hang_up.cancel(),
                    }
                });
            },
        )));
        Ok(Box::new(near))
    }

    fn kill(&self) {
        self.killed.cancel();
    }

    async fn ended(&self) {
        self.killed.cancelled().await;
    }
}

/// With the folder of its audit log.
type Stage = (Arc<Sandbox>, tempfile::TempDir);

fn sandbox(script: impl Fn(usize, Request) -> Move + Send + Sync + 'static) -> Stage {
    let info = json!({
        "sandbox_id": "sb_1", "project": "/p", "template": "host", "runtime": "embedded",
        "isolation": "shared-kernel", "created_at": "", "expires_in_seconds": 0, "state": "running", "persistent": false,
    });
    let guest = Guest::new(Box::new(Scripted {
        script: Arc::new(script),
        dials: AtomicUsize::new(0),
        killed: CancellationToken::new(),
    }));
    let (folder, (asker, _)) = (tempfile::tempdir().unwrap(), asker("limits.disk_mb = 1"));
    let (limits, gate) = (asker.policy.limits, Arc::new(gate(folder.path())));
    let journal = Journal { id: "sb_1".parse().unwrap(), asker, gate, recorder: None };
    let makeup =
        api::parse(json!({"template": "host", "runtime": "embedded", "limits": limits, "env": {}})).unwrap();
    let origin = Origin {
        workdir: super::workdir::Workdir::Plain,
        dependencies_at: None,
        _layers: None,
        owner: None,
        makeup,
        household: Arc::default(),
        volumes: None,
        lasting: None,
        tether: None,
        _image: None,
        _shared: None,
    };
    let sandbox = Arc::new(Sandbox::new(api::parse(info).unwrap(), origin, guest, journal, None));
    (sandbox, folder)
}

fn admitted<A: Act + api::Operation>(
    (sandbox, _): &Stage,
    mut arguments: serde_json::Value,
) -> (Lease, Permit<A>) {
    arguments["sandbox_id"] = "sb_1".into();
    let Journal { gate, asker, .. } = &sandbox.journal;
    (
        Lease::new(sandbox.clone()),
        gate.admit(asker, None, api::parse(arguments).unwrap()).now_or_never().unwrap().unwrap(),
    )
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
        assert!(commands::exec(admitted(&sandbox, request)).await.unwrap().running);
        assert_eq!(sandbox.0.live().await, "a command in it could not be stopped");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_guest_costs_a_bounded_wait() {
    let silent = sandbox(|_, _| Move::Stall);
    assert_eq!(
        files::read(admitted(&silent, json!({"path": "f"}))).await.unwrap_err().code,
        Code::Unavailable
    );
    assert_eq!(
        commands::exec(admitted(&silent, json!({"command": "x"}))).await.unwrap_err().code,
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
    commands::exec(admitted(&sandbox, json!({"command": "x", "background": true}))).await.unwrap();
    let read = json!({"action": "read", "process_id": "p1", "wait_seconds": 10});
    assert_eq!(commands::follow(admitted(&sandbox, read)).await.unwrap().exit_code, Some(7));
}

#[tokio::test]
async fn a_guest_that_says_too_much_is_refused() {
    let endless = sandbox(|_, _| Move::Repeat(Reply::Data(vec![b'x'; 1000].into())));
    let oversized = sandbox(|_, _| Move::Say(Reply::Data(vec![0; wire::REPLY_LIMIT].into())));
    for sandbox in [endless, oversized] {
        let error = files::read(admitted(&sandbox, json!({"path": "f"}))).await.unwrap_err();
        assert_eq!(error, guest::confused());
    }

    let wordy = sandbox(|_, _| {
        let stdout = Excerpt { head: vec![b'x'; 100_000].into(), ..Excerpt::default() };
        Move::Say(Reply::Report(Report { exit_code: Some(0), stdout, ..Report::default() }))
    });
    assert_eq!(
        commands::exec(admitted(&wordy, json!({"command": "x"}))).await.unwrap_err(),
        guest::confused()
    );
}

#[tokio::test]
async fn an_endless_snapshot_stops_at_the_disk_limit() {
    let store = Arc::new(Store::open(":memory:".as_ref()).unwrap());
    let sandbox = sandbox(|_, _| Move::Repeat(Reply::Piece(Piece::Omitted(String::new()))));
    assert_eq!(snapshots::save(&store, &sandbox.0, None).await.unwrap_err().code, Code::LimitExceeded);
    assert!(store.snapshots(None, None).unwrap().is_empty());
}

async fn attached(stage: &Stage) -> Result<CommandResult> {
    let ((_typed, input), (output, _printed)) =
        (tokio::sync::mpsc::channel(1), tokio::sync::mpsc::channel(64));
    let request = admitted(stage, json!({"command": "x", "timeout_seconds": 5}));
    attachment::attach(request, Attachment { input, window: None, output }).await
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
            let (stage, store) = (&sandbox(move |_, _| Move::Babble(frames.concat())), Store::open(":memory:".as_ref()));
            let store = &Arc::new(store.unwrap());
            let calls = [
                job(commands::exec(admitted(stage, json!({"command": "x"})))),
                job(attached(stage)),
                job(interpreters::run(admitted(stage, json!({"code": "x"})))),
                job(files::read(admitted(stage, json!({"path": "f"})))),
                job(files::read(admitted(stage, json!({"path": "f", "encoding": "base64", "offset": 9})))),
                job(write::write(admitted(stage, json!({"path": "f", "content": "x"})))),
                job(edit::edit(admitted(stage, json!({"path": "f", "old_text": "line", "new_text": ""})))),
                job(snapshots::save(store, &stage.0, None)),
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
