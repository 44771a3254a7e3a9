//! The host's side against scripted guests that stall, lie and hang up, as the real one never does.

use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use futures_util::FutureExt;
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
    Stall,
    HangUp,
}

struct Scripted {
    /// Given the number of the connection too.
    script: fn(usize, Request) -> Move,
    dials: AtomicUsize,
    killed: CancellationToken,
}

#[async_trait]
impl Machine for Scripted {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (script, dial, hang_up) =
            (self.script, self.dials.fetch_add(1, Ordering::Relaxed), CancellationToken::new());
        tokio::spawn(hang_up.clone().run_until_cancelled_owned(wire::serve(
            far,
            4096,
            move |mut channel| {
                let hang_up = hang_up.clone();
                tokio::spawn(async move {
                    match script(dial, channel.rx.receive().await.unwrap()) {
                        Move::Say(reply) => drop(channel.tx.send(&reply).await),
                        Move::Repeat(reply) => while channel.tx.send(&reply).await.is_ok() {},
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

fn sandbox(script: fn(usize, Request) -> Move) -> Stage {
    let info = json!({
        "sandbox_id": "sb_1", "project": "/p", "template": "host", "runtime": "embedded",
        "isolation": "shared-kernel", "created_at": "", "expires_in_seconds": 0, "state": "running", "persistent": false,
    });
    let guest = Guest::new(Box::new(Scripted {
        script,
        dials: AtomicUsize::new(0),
        killed: CancellationToken::new(),
    }));
    let (folder, (asker, _)) = (tempfile::tempdir().unwrap(), asker("limits.disk_mb = 1"));
    let (limits, gate) = (asker.policy.limits, Arc::new(gate(folder.path())));
    let journal = Journal { id: "sb_1".parse().unwrap(), asker, gate, recorder: None };
    let makeup =
        api::parse(json!({"template": "host", "runtime": "embedded", "limits": limits, "env": {}})).unwrap();
    let origin = Origin {
        owner: None,
        makeup,
        household: Arc::default(),
        volumes: None,
        lasting: None,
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
