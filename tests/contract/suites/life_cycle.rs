use std::time::Duration;

use serde_json::json;

use crate::harness::{Mcp, World, eventually};
use crate::{assert_mentions, cases};

/// A sandbox with a command that will not go quietly, and files that resist removal.
fn stubborn(world: &World, mcp: &Mcp) -> String {
    let sandbox = mcp.sandbox();
    sandbox.sh("mkdir -p a/b; chmod 0 a/b a; trap '' TERM HUP INT; setsid sleep 300 &");
    mcp.begin_call("exec", sandbox.with(json!({"command": "sleep 300"})));
    eventually("both sleeps run", || sandbox.sleepers(300) == 2);
    assert!(!world.traces_of(&sandbox.id).is_empty());
    sandbox.id
}

fn destroy_leaves_nothing(world: &World) {
    let mcp = world.mcp();
    let id = stubborn(world, &mcp);
    assert_eq!(mcp.call("destroy", json!({"sandbox_id": id}))["removed"], id);
    assert_eq!(world.traces_of(&id), [""; 0]);
    assert_mentions!(
        mcp.refusal("not_found", "exec", json!({"sandbox_id": id, "command": "true"})),
        "destroyed"
    );
    assert_eq!(mcp.call("list", json!({}))["sandboxes"], json!([]));
}

fn closing_stdin_ends_the_server_its_sandboxes_and_the_daemon(world: &World) {
    let mcp = world.mcp();
    let id = stubborn(world, &mcp);
    mcp.close_stdin();
    assert!(mcp.server.borrow_mut().wait().unwrap().success());
    eventually("the sandbox is gone", || world.traces_of(&id).is_empty());
    eventually("the daemon is gone", || world.daemon().is_none());
}

fn killing_a_client_ends_its_sandboxes_and_no_others(world: &World) {
    let (doomed, survivor) = (world.mcp(), world.mcp());
    let (id, kept) = (stubborn(world, &doomed), survivor.sandbox());
    drop(doomed);
    eventually("the sandbox is gone", || world.traces_of(&id).is_empty());
    assert_eq!(kept.sh("echo alive"), "alive\n");
}

fn killing_the_daemon_ends_every_sandbox_and_the_server_carries_on(world: &World) {
    let mcp = world.mcp();
    let id = stubborn(world, &mcp);
    let waiting = mcp.begin_call("exec", json!({"sandbox_id": id, "command": "touch started; sleep 300"}));
    eventually("the command runs", || {
        mcp.try_call("read_file", json!({"sandbox_id": id, "path": "started"})).is_ok()
    });
    world.kill_daemon();
    assert_mentions!(mcp.finish_call(waiting).unwrap_err(), "unavailable: ");
    // A pod waits for the next daemon, or else for its own time. An embedded sandbox's files wait until its work is saved.
    if ["kubernetes", "embedded"].contains(&world.target.runtime) {
        mcp.call("list", json!({}));
    }
    eventually("the sandbox is gone", || world.traces_of(&id).is_empty());
    mcp.refusal("not_found", "exec", json!({"sandbox_id": id, "command": "true"}));
    assert_eq!(mcp.sandbox().sh("echo again"), "again\n");
}

fn a_client_killed_during_create_leaves_nothing(world: &World) {
    (0..300).for_each(|n| drop(world.write(n.to_string(), vec![1; 100_000])));
    let witness = world.mcp();
    witness.call("list", json!({}));
    for delay in [1, 3, 6, 10, 20, 40] {
        let mcp = world.mcp();
        mcp.call("list", json!({}));
        mcp.begin_call("create", json!({"workspace": "."}));
        std::thread::sleep(Duration::from_millis(delay));
    }
    for id in world.audit().iter().filter_map(|record| record["sandbox_id"].as_str()) {
        eventually("the sandbox is gone", || world.traces_of(id).is_empty());
    }
    assert_eq!(witness.call("list", json!({}))["sandboxes"], json!([]));
}

fn an_idle_sandbox_expires_whatever_runs_in_it(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"ttl_seconds": 2}));
    assert_eq!(sandbox.sh("sleep 3; echo a call holds it; sleep 300 &"), "a call holds it\n");
    eventually("it is gone", || world.traces_of(&sandbox.id).is_empty());
    assert_mentions!(sandbox.refusal("not_found", "exec", json!({"command": "true"})), "idle");
}

fn a_name_works_as_an_id_and_is_taken_once(world: &World) {
    let mcp = world.mcp();
    let calls = [(); 3].map(|()| mcp.begin_call("create", json!({"name": "work"})));
    let errors: Vec<_> = calls.into_iter().filter_map(|call| mcp.finish_call(call).err()).collect();
    assert!(errors.len() == 2 && errors.iter().all(|error| error.starts_with("conflict: ")), "{errors:?}");
    assert_eq!(mcp.call("exec", json!({"sandbox_id": "work", "command": "true"}))["exit_code"], 0);
    mcp.call("destroy", json!({"sandbox_id": "work"}));
    mcp.call("create", json!({"name": "work"}));
}

fn servers_that_start_together_share_one_daemon(world: &World) {
    let servers = [(); 4].map(|()| world.mcp());
    let calls = servers.each_ref().map(|mcp| mcp.begin_call("create", json!({})));
    servers.iter().zip(calls).for_each(|(mcp, call)| drop(mcp.finish_call(call).unwrap()));
    assert_eq!(servers[0].call("list", json!({}))["sandboxes"].as_array().unwrap().len(), 4);
}

cases! {
    destroy_leaves_nothing,
    closing_stdin_ends_the_server_its_sandboxes_and_the_daemon,
    killing_a_client_ends_its_sandboxes_and_no_others,
    killing_the_daemon_ends_every_sandbox_and_the_server_carries_on,
    a_client_killed_during_create_leaves_nothing,
    an_idle_sandbox_expires_whatever_runs_in_it,
    a_name_works_as_an_id_and_is_taken_once,
    servers_that_start_together_share_one_daemon,
}
