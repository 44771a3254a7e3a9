//! Snapshots of memory and processes, and forks of them, on the real Firecracker.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::{Mcp, Sandbox, Site, World, eventually, text};
use crate::{assert_mentions, cases};

/// Keeps a sum in memory alone, and adds each number that it is sent.
const ADDER: &str = "mkfifo in; echo ready; while read n <in; do echo $((sum += n)); done";

fn fork<'a>(mcp: &'a Mcp, snapshot: &str) -> Sandbox<'a> {
    mcp.create(json!({"from_snapshot": snapshot}))
}

fn save(sandbox: &Sandbox<'_>, name: &str) {
    assert_eq!(sandbox.call("snapshot", json!({"kind": "machine", "name": name}))["kind"], "machine");
}

#[track_caller]
fn expect_output(sandbox: &Sandbox<'_>, process: &Value, expected: &str) {
    let mut output = String::new();
    eventually("the output comes", || {
        output += text(&sandbox.call("process", json!({"action": "read", "process_id": process}))["stdout"]);
        output.len() >= expected.len()
    });
    assert_eq!(output, expected);
}

fn forks_go_on_with_their_processes_and_output(world: &World) {
    let mcp = world.mcp();
    let original = mcp.create(json!({"memory_mb": 256}));
    let adder = &original.call("exec", json!({"command": ADDER, "background": true}))["process_id"];
    original
        .sh("until test -p in; do sleep 0.1; done; echo 40 >in; echo shared >/dev/shm/s; echo disk >f; sync");
    save(&original, "at-40");

    let calls = [(); 3].map(|()| mcp.begin_call("create", json!({"from_snapshot": "at-40"})));
    let forks = calls.map(|call| Sandbox::of(&mcp, mcp.finish_call(call).unwrap()));
    for (number, fork) in forks.iter().enumerate() {
        assert_eq!(fork.created["limits"]["memory_mb"], 256);
        assert_eq!(
            fork.sh(&format!("echo {number} | tee -a f >in; cat /dev/shm/s f")),
            format!("shared\ndisk\n{number}\n")
        );
        expect_output(fork, adder, &format!("ready\n40\n{}\n", 40 + number));
    }
    assert_eq!(original.sh("echo 100 >in; cat f"), "disk\n");

    // A fork of a fork, which outlives the daemon and the snapshot that it came from.
    save(&forks[2], "at-42");
    mcp.call("destroy", json!({"snapshot_id": "at-40"}));
    world.cli_ok(&["shutdown"]);
    let mcp = world.mcp();
    let last = fork(&mcp, "at-42");
    last.sh("echo 8 >in");
    expect_output(&last, adder, "ready\n40\n42\n50\n");
    assert_eq!(last.call("process", json!({"action": "signal", "process_id": adder}))["exit_code"], 143);
}

fn each_fork_has_its_own_randomness_clock_and_authority(world: &World) {
    let site = Site::start(world);
    site.configure(world, &site.fill("network.allow = ['api.example.test:{https}']"));
    let mcp = world.mcp();
    let original = mcp.sandbox();
    save(&original, "one");
    std::thread::sleep(Duration::from_secs(5));
    let sandboxes = [fork(&mcp, "one"), fork(&mcp, "one"), mcp.sandbox(), original];
    for draw in ["head -c 16 /dev/urandom | od -An", "cksum <$SSL_CERT_FILE"] {
        assert_eq!(
            HashSet::<_>::from_iter(sandboxes.iter().map(|sandbox| sandbox.sh(draw))).len(),
            4,
            "{draw}"
        );
    }
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for sandbox in &sandboxes {
        let (before, inside) = (now(), sandbox.sh("date +%s").trim().parse::<u64>().unwrap());
        assert!((before - 2..=now() + 1).contains(&inside), "{inside} at {before}");
        sandbox.sh(&site.fill("curl -sf https://api.example.test:{https}/"));
    }
}

fn a_running_call_survives_a_snapshot(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let command = "echo once >>log; until test -e go; do sleep 0.2; done; cat log";
    let call = mcp.begin_call("exec", sandbox.with(json!({"command": command, "wait_seconds": 600})));
    sandbox.sh("until test -e log; do sleep 0.1; done");
    save(&sandbox, "meanwhile");
    sandbox.sh("touch go");
    assert_eq!(sandbox.finish(call)["stdout"], "once\n");
}

fn a_fork_applies_its_work_and_its_files_restore_alone(world: &World) {
    world.write("f", "the user's\n");
    let mcp = world.mcp();
    let original = mcp.on_project();
    original.sh("echo before >a; setsid sleep 300 >/dev/null 2>&1 &");
    save(&original, "work");
    let resumed = fork(&mcp, "work");
    world.write("f", "edited\n");
    assert_eq!(resumed.sh("echo after >b; cat f"), "edited\n");
    assert_eq!((resumed.changed(), resumed.sleepers(300)), (vec!["added a".into(), "added b".into()], 1));

    let files = mcp.create(json!({"from_snapshot": "work", "template": world.target.template()}));
    assert_mentions!(files.created["warnings"], "only the snapshot's files");
    assert_eq!((files.sh("cat a"), files.sleepers(300)), ("before\n".into(), 0));
    resumed.apply();
    assert_eq!(world.read("b"), "after\n");
}

cases! {
    forks_go_on_with_their_processes_and_output,
    each_fork_has_its_own_randomness_clock_and_authority [Curl],
    a_running_call_survives_a_snapshot,
    a_fork_applies_its_work_and_its_files_restore_alone,
}
