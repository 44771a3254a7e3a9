//! A sandbox's unapplied changes are saved as a snapshot when it ends.

use serde_json::{Value, json};

use crate::harness::{World, eventually, text};
use crate::{assert_mentions, cases};

fn snapshots(world: &World) -> Vec<Value> {
    serde_json::from_value(world.cli_json(&["ls"])["snapshots"].take()).unwrap()
}

fn a_destroyed_sandboxs_work_comes_back_onto_todays_folder(world: &World) {
    world.sh("seq 9 >f; mkdir d; touch d/gone same");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f; rm -r d; echo new >d");
    let snapshot = sandbox.call("destroy", json!({}))["snapshot_id"].take();
    let listed = &mcp.call("list", json!({}))["snapshots"][0];
    assert!(listed["snapshot_id"] == snapshot && text(&listed["kept_until"]) > text(&listed["created_at"]));
    assert_mentions!(sandbox.refusal("not_found", "exec", json!({"command": "true"})), text(&snapshot));

    world.sh("sed -i s/9/user/ f; touch later");
    let again = mcp.create(json!({"from_snapshot": snapshot}));
    assert_eq!(again.sh("xargs <f; cat d; ls"), "agent 2 3 4 5 6 7 8 user\nnew\nd\nf\nlater\nsame\n");
    assert_eq!(again.changed(), ["added d", "deleted d/gone", "modified f"]);
    again.apply();
    assert_eq!(again.call("destroy", json!({})).get("snapshot_id"), None, "nothing was left to apply");
}

fn work_outlasts_an_expiry_a_lost_client_and_a_shutdown(world: &World) {
    let mcp = world.mcp();
    mcp.create(json!({"workspace": ".", "ttl_seconds": 2})).sh("touch expired");
    eventually("it is kept", || snapshots(world).len() == 1);
    mcp.on_project().sh("touch orphaned");
    drop(mcp);
    eventually("it is kept", || snapshots(world).len() == 2);
    world.cli_ok(&["create", "--name", "s", "--workspace", "."]);
    world.cli_ok(&["exec", "s", "--", "touch shut"]);
    world.cli_ok(&["shutdown"]);
    for snapshot in snapshots(world) {
        world.cli_ok(&["apply", text(&snapshot["snapshot_id"])]);
    }
    assert_eq!(world.sh("ls"), "expired\norphaned\nshut\n");
    assert_eq!(world.events("kept").len(), 3);
}

fn commits_that_the_files_do_not_show_are_kept_too(world: &World) {
    world.sh(
        "git init -q; echo 1 >f; git add -A; git commit -qm one; git branch mine; echo 2 >f; git stash -q",
    );
    let mcp = world.mcp();
    let idle = mcp.on_project();
    idle.sh("git switch -q mine");
    assert_eq!(idle.call("destroy", json!({})).get("snapshot_id"), None);
    let sandbox = mcp.on_project();
    sandbox.sh("git switch -qc topic; echo work >f; git commit -qam work; git switch -q -");
    let destroyed = sandbox.call("destroy", json!({}));
    assert_mentions!(destroyed["notes"], "commits");
    assert_eq!(
        mcp.create(json!({"from_snapshot": destroyed["snapshot_id"]})).sh("git show topic:f"),
        "work\n"
    );
}

cases! {
    commits_that_the_files_do_not_show_are_kept_too [Git],
    a_destroyed_sandboxs_work_comes_back_onto_todays_folder,
    work_outlasts_an_expiry_a_lost_client_and_a_shutdown,
}
