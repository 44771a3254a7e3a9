use serde_json::json;

use crate::harness::World;
use crate::{assert_mentions, cases};

const INVENTORY: &str = r"for top in /workspace ~ /tmp/kept; do cd $top; find . -printf '%p %y %m %n %T@ %l\n' 2>/dev/null | sort; done
    cd /workspace; sha256sum big empty sparse";

fn a_restore_has_every_file_mode_link_and_time(world: &World) {
    let mcp = world.mcp();
    let original = mcp.create(json!({"env": {"KEPT": "yes"}}));
    original.sh(
        r"mkdir -p a/empty locked /tmp/kept; echo x >a/run; chmod 751 a/run; ln a/run hard; ln -s ../nowhere a/soft
        head -c 1500000 /dev/urandom >big; : >empty; truncate -s 3M sparse; echo y >$'odd\n\377'; echo t >/tmp/kept/t
        echo h >~/.profile; rm ~/.gitconfig; touch -d '2001-02-03 04:05:06.789' a/run a; echo hidden >locked/f; chmod 0 locked/f locked",
    );
    let before = original.sh(INVENTORY);
    let snapshot = original.call("snapshot", json!({}));
    assert_eq!((&snapshot["kind"], &snapshot["omitted"]), (&json!("files"), &json!([])));
    assert_eq!(original.sh(INVENTORY), before, "taking it changes nothing");

    let restored = mcp.create(json!({"from_snapshot": snapshot["snapshot_id"]}));
    assert_eq!(restored.sh(INVENTORY), before);
    assert_eq!(restored.sh("chmod 700 locked locked/f; cat locked/f; echo $KEPT"), "hidden\nyes\n");
}

fn restores_are_independent_and_outlive_the_daemon(world: &World) {
    let mcp = world.mcp();
    let original = mcp.sandbox();
    original.sh("echo saved >f");
    original.call("snapshot", json!({"name": "good"}));
    original.sh("echo later >f");
    drop(mcp);
    world.kill_daemon();

    let mcp = world.mcp();
    let forks = [(); 3].map(|()| mcp.create(json!({"from_snapshot": "good"})));
    forks[0].sh("echo changed >f");
    assert_eq!(forks.each_ref().map(|fork| fork.sh("cat f")), ["changed\n", "saved\n", "saved\n"]);
    assert_eq!(mcp.call("list", json!({}))["snapshots"][0]["name"], "good");
    forks[0].refusal("conflict", "snapshot", json!({"name": "good"}));

    mcp.call("destroy", json!({"snapshot_id": "good"}));
    mcp.refusal("not_found", "create", json!({"from_snapshot": "good"}));
    assert_eq!(forks[1].sh("cat f"), "saved\n");
}

fn content_is_stored_once_and_freed_with_its_last_snapshot(world: &World) {
    let stored_mb = || {
        world.cli_ok(&["shutdown"]);
        world
            .sh(&format!("du -sm --exclude=reserve --exclude=guest {} | cut -f1", world.state.display()))
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("head -c 10000000 /dev/urandom >a; cp a b");
    let snapshots = [(); 3].map(|()| sandbox.call("snapshot", json!({})));
    sandbox.call("destroy", json!({}));
    drop(mcp);
    assert!((10..14).contains(&stored_mb()));
    let mcp = world.mcp();
    snapshots
        .iter()
        .for_each(|taken| drop(mcp.call("destroy", json!({"snapshot_id": taken["snapshot_id"]}))));
    assert!(stored_mb() < 3);
}

fn what_a_snapshot_cannot_hold_is_named(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("mkfifo pipe; touch /dev/shm/segment");
    sandbox.call("exec", json!({"command": "sleep 300", "background": true}));
    assert_mentions!(
        sandbox.call("snapshot", json!({}))["omitted"],
        "/workspace/pipe",
        "running commands",
        "/dev/shm"
    );
}

fn a_snapshot_too_large_for_its_sandbox_is_refused_whole(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 8}));
    sandbox.sh("truncate -s 6M a");
    sandbox.call("snapshot", json!({"name": "fits"}));
    mcp.refusal("limit_exceeded", "create", json!({"from_snapshot": "fits", "disk_mb": 4}));
    sandbox.sh("truncate -s 6M b");
    sandbox.refusal("limit_exceeded", "snapshot", json!({"name": "next"}));
    sandbox.sh("rm b");
    sandbox.call("snapshot", json!({"name": "next"}));
}

cases! {
    a_restore_has_every_file_mode_link_and_time,
    restores_are_independent_and_outlive_the_daemon,
    content_is_stored_once_and_freed_with_its_last_snapshot,
    what_a_snapshot_cannot_hold_is_named,
    a_snapshot_too_large_for_its_sandbox_is_refused_whole,
}
