//! The state folder's quota, retention, `gc` and `ls`.

use serde_json::json;

use crate::harness::{World, eventually};
use crate::{assert_mentions, cases};

fn alter_store(world: &World, statement: &str) {
    rusqlite::Connection::open(world.state.join("state.db")).unwrap().execute_batch(statement).unwrap();
}

fn a_full_state_folder_takes_nothing_new_and_loses_no_work(world: &World) {
    world.write("f", "");
    world.configure("storage.max_mb = 3");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("head -c 4M /dev/urandom >~/big; echo work >f");
    sandbox.call("snapshot", json!({"name": "big"}));
    assert_mentions!(
        sandbox.refusal("limit_exceeded", "snapshot", json!({})),
        "3.0 MiB",
        "storage.max_mb",
        "fumehood gc"
    );
    mcp.refusal("limit_exceeded", "create", json!({"persistent": true}));
    assert_mentions!(mcp.call("create", json!({"volumes": {"a": "~/a"}}))["warnings"], "will not be saved");
    assert!(sandbox.call("destroy", json!({}))["snapshot_id"].is_string());
    mcp.call("destroy", json!({"snapshot_id": "big"}));
    mcp.create(json!({"persistent": true}));
}

fn gc_removes_what_is_old_and_nothing_that_is_needed(world: &World) {
    world.write("f", "");
    let mcp = world.mcp();
    let [persistent, brief] =
        [true, false].map(|persistent| mcp.create(json!({"workspace": ".", "persistent": persistent})));
    persistent.sh("echo persistent >f");
    brief.sh("echo unapplied >f; head -c 3M /dev/urandom >~/old; head -c 1M /dev/urandom >~/both");
    brief.call("snapshot", json!({"name": "old"}));
    let sum = brief.sh("rm ~/old; cksum <~/both");
    brief.call("snapshot", json!({"name": "new"}));
    let kept = brief.call("destroy", json!({}))["snapshot_id"].take();
    world.cli_ok(&["shutdown"]);
    alter_store(world, "UPDATE snapshots SET created_at = '2020-01-01T00:00:00Z' WHERE name IS NOT 'new'");

    assert_eq!(world.cli_json(&["gc"])["removed"], json!([]));
    let collected = world.cli_json(&["gc", "--older-than", "30"]);
    assert!(
        collected["removed"].as_array().unwrap().len() == 1 && collected["freed"].as_u64() > Some(2 << 20),
        "{collected}"
    );
    assert_eq!(mcp.create(json!({"from_snapshot": "new"})).sh("cksum <~/both"), sum);
    assert_eq!(
        mcp.create(json!({"from_snapshot": kept})).sh("cat f") + &persistent.sh("cat f"),
        "unapplied\npersistent\n"
    );

    alter_store(world, "UPDATE snapshots SET created_at = '2020-01-01T00:00:00Z'");
    world.configure("storage.snapshot_days = 7");
    assert_eq!(mcp.call("list", json!({}))["snapshots"][0]["snapshot_id"], kept);
}

fn a_kept_folder_outlasts_a_kill_and_a_lost_record(world: &World) {
    world.write("f", "one\n");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "persistent": true}));
    sandbox.sh("echo precious >~/marker");
    world.write("f", "two\n");
    assert_eq!(sandbox.call("read_file", json!({"path": "f"}))["content"], "two\n");
    world.kill_daemon();
    world.write("f", "three\n");
    eventually("it answers again", || mcp.try_call("list", json!({})).is_ok());
    assert_eq!((sandbox.sh("cat f"), sandbox.changed()), ("three\n".into(), vec![]));

    world.cli_ok(&["shutdown"]);
    alter_store(world, "DELETE FROM snapshots WHERE kind = 'checkpoint'");
    assert_eq!(world.cli_json(&["ls"])["sandboxes"], json!([]));
    world.cli_ok(&["shutdown"]);
    let search = format!(
        "chmod -R u+rX '{0}'/persistent; find '{0}'/persistent -name marker -exec cat {{}} +",
        world.state.display()
    );
    assert_eq!(world.sh(&search), "precious\n");
    let log = world.state.join("daemon.log");
    assert_mentions!(std::fs::read_to_string(&log).unwrap(), "has no record", &sandbox.id);
    std::fs::write(log, "").unwrap();
}

fn an_undo_leaves_a_stopped_sandbox_its_work(world: &World) {
    world.write("f", "old\n");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "persistent": true}));
    sandbox.sh("echo work >f");
    sandbox.apply();
    world.cli_ok(&["shutdown"]);
    world.cli_ok(&["undo"]);
    world.kill_daemon();
    eventually("it answers again", || mcp.try_call("list", json!({})).is_ok());
    assert_eq!((world.read("f"), sandbox.sh("cat f")), ("old\n".into(), "work\n".into()));
}

fn a_missing_blob_is_named_at_restore(world: &World) {
    let mcp = world.mcp();
    for size in ["1K", "70M"] {
        let sandbox = mcp.sandbox();
        sandbox.sh(&format!("head -c {size} /dev/zero >data.bin"));
        let snapshot = &sandbox.call("snapshot", json!({}))["snapshot_id"];
        alter_store(world, "DELETE FROM chunks WHERE length(data) < 40");
        assert_mentions!(
            mcp.refusal("internal", "create", json!({"from_snapshot": snapshot})),
            "data.bin",
            "missing or corrupt"
        );
    }
}

fn ls_shows_what_each_sandbox_uses(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.python("import time\nheld = b'x' * (60 << 20)\nopen('f', 'wb').write(held[:30 << 20])\nwhile time.process_time() < 0.5: pass");
    let usage = world.cli_json(&["ls"])["sandboxes"][0]["usage"].take();
    let figure = |name: &str| usage[name].as_u64().unwrap();
    assert!(
        figure("cpu_ms") >= 400
            && (60..100).contains(&(figure("memory_bytes") >> 20))
            && figure("disk_bytes") >> 20 == 30,
        "{usage}"
    );
    assert_mentions!(
        world.cli_ok(&["ls"]),
        "MEMORY",
        &format!("{:.1} MiB", figure("disk_bytes") as f64 / f64::from(1 << 20)),
        "running, ends in"
    );
}

cases! {
    a_full_state_folder_takes_nothing_new_and_loses_no_work,
    gc_removes_what_is_old_and_nothing_that_is_needed,
    a_kept_folder_outlasts_a_kill_and_a_lost_record,
    an_undo_leaves_a_stopped_sandbox_its_work,
    a_missing_blob_is_named_at_restore,
    ls_shows_what_each_sandbox_uses [Python],
}
