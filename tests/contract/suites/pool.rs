//! Pooled machines, on every runtime.

use serde_json::json;

use crate::cases;
use crate::harness::{World, eventually};

fn the_next_create_gets_a_pooled_machine_that_nobody_has_used(world: &World) {
    world.configure("pool.size = 1");
    world.write("src/a", "old\n");
    let mcp = world.mcp();
    let first = mcp.create(json!({"env": {"FIRST": "1"}}));
    first.sh("touch /tmp/mark ~/mark mark; sleep 300 &");
    let pooled = world.pooled_machine(&[&first.id]);
    mcp.refusal("not_found", "exec", json!({"sandbox_id": pooled, "command": "true"}));
    assert_eq!(mcp.call("list", json!({}))["sandboxes"].as_array().unwrap().len(), 1);
    first.call("destroy", json!({}));

    // The embedded runtime mounts a project as it starts, so a sandbox on a project takes no pooled machine there.
    let workspace = (world.target.runtime != "embedded").then_some(".");
    let second = mcp.create(json!({"workspace": workspace, "env": {"SECOND": "2"}}));
    assert_eq!((&second.id, &second.created["limits"]), (&pooled, &first.created["limits"]));
    assert_eq!(second.sh("ls /tmp/mark ~/mark mark 2>/dev/null; echo $FIRST$SECOND"), "2\n");
    assert_eq!(second.sleepers(300), 0);
    if workspace.is_some() {
        assert_eq!((second.sh("ls -A; cat src/a"), second.changed().len()), ("src\nold\n".into(), 0));
        second.sh("mv src lib; echo new >b");
        assert_eq!(second.changed(), ["added b", "renamed lib/a"]);
    }

    let next = world.pooled_machine(&[&second.id]);
    assert!(world.machines().contains(&pooled), "it was thrown away for a new machine");
    drop(mcp);
    eventually("it has gone with its client", || world.traces_of(&next).is_empty());
}

cases! {
    the_next_create_gets_a_pooled_machine_that_nobody_has_used,
}
