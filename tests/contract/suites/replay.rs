//! A reviewer's check of what an agent says that it did.

use serde_json::json;

use crate::harness::World;
use crate::{assert_mentions, cases};

fn it_starts_from_the_same_state_and_says_what_differs(world: &World) {
    world.write("given", "then");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "name": "n", "env": {"A": "b"}}));
    sandbox
        .call("write_file", json!({"path": "script", "content": "test $(cat given)$A = thenb && cat >copy"}));
    assert_eq!(sandbox.call("exec", json!({"command": "sh script", "stdin": "input"}))["exit_code"], 0);
    let server = sandbox.call("exec", json!({"command": "sleep 300", "background": true}));
    sandbox
        .call("process", json!({"action": "signal", "process_id": server["process_id"], "wait_seconds": 60}));
    sandbox.exec("exit 4");
    world.write("given", "now");
    assert_mentions!(world.cli_ok(&["replay", "n"]), "agrees: 4 steps are the same", "exit 4");

    sandbox.sh("head -c 9 /dev/urandom >random");
    sandbox.sh(&format!("test $(od -An -N8 -tx8 random) = {}", sandbox.sh("od -An -N8 -tx8 random").trim()));
    sandbox.call("destroy", json!({}));
    let replayed = world.cli_json(&["replay", &sandbox.id]);
    assert_eq!(replayed["files"], json!([{"path": "random", "difference": "content"}]));
    assert_eq!([&replayed["steps"][6]["recorded"], &replayed["steps"][6]["replayed"]], [0, 1]);

    world.sh(&format!(
        "sed -i 's/exit 4/exit 0/' {}/recordings/*/{}.jsonl",
        world.state.display(),
        sandbox.id
    ));
    assert_mentions!(world.complaint(&["replay", "n"]), "not the one that the audit log names");
}

fn it_outlasts_its_snapshot_and_carries_no_grant(world: &World) {
    world.configure(super::approvals::ASKS);
    let mcp = world.mcp();
    let first = mcp.sandbox();
    first.sh("echo saved >f");
    first.call("snapshot", json!({"name": "s"}));
    let sandbox = mcp.create(json!({"from_snapshot": "s"}));
    sandbox.sh("grep saved f");
    sandbox.refusal("approval_pending", "exec", json!({"command": "touch f"}));
    world.answer("approve --always");
    sandbox.sh("touch f");
    sandbox.call("destroy", json!({}));
    mcp.call("destroy", json!({"snapshot_id": "s"}));
    let steps = &world.cli_json(&["replay", &sandbox.id])["steps"];
    assert_eq!([&steps[0]["outcome"], &steps[1]["outcome"]], ["same", "held_back"]);
}

fn a_command_that_never_finished_proves_nothing(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call("exec", json!({"command": "sleep 300", "background": true}));
    sandbox.call("destroy", json!({}));
    assert_mentions!(world.complaint(&["replay"]), "CHECKS NOTHING", "1 never finished");
}

cases! {
    a_command_that_never_finished_proves_nothing,
    it_starts_from_the_same_state_and_says_what_differs,
    it_outlasts_its_snapshot_and_carries_no_grant,
}
