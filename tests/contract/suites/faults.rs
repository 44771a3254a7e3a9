//! A state folder that is full, failing or read-only, and a clock that jumps.

use std::os::unix::process::CommandExt;
use std::process::Stdio;

use serde_json::json;

use super::fault_trials::a_failing_disk_at_any_step_loses_no_acknowledged_work;
use crate::harness::{World, binary, eventually, fake_time};
use crate::{assert_mentions, cases};

/// All that a script says. It runs in a mount namespace of its own, where the state folder is a disk of 24 MB, `$STATE`.
fn on_a_small_disk(world: &World, script: &str) -> String {
    std::fs::create_dir_all(&world.state).unwrap();
    let own_user: &[_] = if rustix::process::geteuid().is_root() { &["-m"] } else { &["-cm", "--keep-caps"] };
    let script = format!(
        r#"exec 2>&1; fumehood() {{ "$0" "$@"; }}; STATE=$1; mount -t tmpfs -o size=24m,mode=700 none "$STATE" || exit
        {script}
        fumehood shutdown"#
    );
    let output = world
        .command("unshare")
        .args(own_user)
        .args(["sh", "-c", &script])
        .arg(binary())
        .arg(&world.state)
        .output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

fn a_full_disk_refuses_work_and_loses_none(world: &World) {
    world.write("f", "old\n");
    let said = on_a_small_disk(
        world,
        r#"fumehood create --name dev --workspace . --persistent >/dev/null
        fumehood exec dev -- 'echo saved >f'; fumehood snapshot dev --name early >/dev/null
        fumehood exec dev -- 'echo precious >f; head -c 6M /dev/urandom >big'
        head -c $(($(df --output=avail -B1 $STATE | tail -n 1) - 3000000)) /dev/zero >$STATE/filler
        fumehood snapshot dev --name late; echo "snapshot: $?"
        fumehood destroy dev; echo "destroy: $?"
        cat /dev/zero >$STATE/more 2>/dev/null
        for try in $(seq 40); do fumehood run -- true || break; done; echo "run: $try"
        fumehood shutdown; fumehood ls >/dev/null; fumehood shutdown
        rm $STATE/filler $STATE/more
        fumehood exec dev -- cat f; fumehood run --from-snapshot early --discard -- cat f
        fumehood ls | grep -c late; fumehood audit verify >/dev/null; echo "audit: $?""#,
    );
    assert_mentions!(said, "snapshot: 1", "destroy: 1", "run: 1\n", "precious\n", "saved\n", "\n0\naudit: 0");
    assert!(!said.contains("internal:"), "{said}");
}

fn a_read_only_state_folder_is_named_and_left_as_it_is(world: &World) {
    let said = on_a_small_disk(
        world,
        r#"fumehood create --name dev --persistent >/dev/null; fumehood exec dev -- 'echo kept >f'; fumehood shutdown
        for try in $(seq 300); do mount -o remount,ro,bind $STATE 2>/dev/null && break; sleep 0.1; done
        fumehood run -- true; echo "run: $?"
        fumehood audit verify >/dev/null; echo "audit: $?"
        mount -o remount,rw,bind $STATE; fumehood exec dev -- cat f"#,
    );
    assert_mentions!(
        said,
        &*world.state.to_string_lossy(),
        "Read-only",
        "FUMEHOOD_HOME",
        "run: 125",
        "audit: 0",
        "kept\n"
    );
}

/// The daemon's wall clock is `libfaketime`'s.
fn a_clock_that_jumps_ends_nothing_early_and_stalls_nothing(world: &World) {
    world.configure("approvals = { expire_seconds = 2 }\n[[rules]]\ncommand = 'whoami'\naction = 'ask'");
    world.write("f", "");
    let (offset, mut daemon) = (world.write("../offset", "+0"), world.fumehood());
    let jump = |to: &str| std::fs::rename(world.write("../next", to), &offset).unwrap();
    daemon.arg0("fumehood").arg("daemon").arg(&world.state).env("LD_PRELOAD", fake_time());
    daemon.env("FAKETIME_TIMESTAMP_FILE", &offset).stdout(Stdio::piped());
    daemon
        .envs(["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"].map(|name| (name, "1")));
    let mut daemon = daemon.spawn().unwrap();
    assert_eq!(std::io::read_to_string(daemon.stdout.take().unwrap()).unwrap(), "");

    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let snapshot = sandbox.call("snapshot", json!({}))["snapshot_id"].take();
    for (number, to) in ["+400d", "-400d"].into_iter().enumerate() {
        let call = sandbox.begin("touch ~/begun; until rm ~/go 2>/dev/null; do sleep 0.05; done; echo whole");
        eventually("it runs", || sandbox.exec("rm ~/begun")["exit_code"] == 0);
        jump(to);
        sandbox.sh("touch ~/go");
        let result = sandbox.finish(call);
        assert!(result["stdout"] == "whole\n" && result["duration_ms"].as_u64() < Some(60_000), "{result}");
        assert_eq!(
            sandbox.call("exec", json!({"command": "sleep 300", "timeout_seconds": 1}))["timed_out"],
            true
        );
        world.write("f", to);
        assert_eq!(sandbox.sh(&format!("cat f; echo >{number}")), to);
        assert_eq!(sandbox.changed().len(), number + 1);
    }
    sandbox.refusal("approval_pending", "exec", json!({"command": "whoami"}));
    jump("-800d");
    eventually("it has expired", || !world.events("approval_expired").is_empty());
    mcp.create(json!({"from_snapshot": snapshot})).sh("true");
    let times = Vec::from_iter(world.audit().into_iter().map(|record| record["time"].to_string()));
    assert!(!times.is_sorted(), "the clock never jumped");
    world.cli_ok(&["audit", "verify"]);
    world.cli_ok(&["shutdown"]);
    daemon.wait().unwrap();
}

cases! {
    a_failing_disk_at_any_step_loses_no_acknowledged_work [Git, Strace],
    a_full_disk_refuses_work_and_loses_none,
    a_read_only_state_folder_is_named_and_left_as_it_is,
    a_clock_that_jumps_ends_nothing_early_and_stalls_nothing [FakeTime],
}
