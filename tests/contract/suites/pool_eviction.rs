//! When the pool keeps a machine, and when it does not hand one out.

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::cases;
use crate::harness::{World, eventually};

fn pooled_machines_are_few_and_are_evicted_when_idle(world: &World) {
    world.configure("pool.size = 2");
    let mcp = world.mcp();
    for pids in 100..106 {
        mcp.create(json!({"pids": pids})).call("destroy", json!({}));
    }
    eventually("four kinds have two each", || world.machines().len() == 8);
    let pooled = world.machines();
    assert!(pooled.contains(&mcp.create(json!({"pids": 102})).id));
    assert!(!pooled.contains(&mcp.create(json!({"pids": 101})).id));
    world.cli_ok(&["gc"]);
    assert_eq!(world.machines().len(), 2);

    world.configure("pool.idle_seconds = 1");
    let before = world.machines();
    let pooled = world.pooled_machine(&[&before[0], &before[1], &mcp.sandbox().id]);
    eventually("it is given up", || world.traces_of(&pooled).is_empty());
    assert_ne!(mcp.sandbox().id, pooled);
}

fn a_pooled_machine_never_shows_what_a_new_machine_would_not(world: &World) {
    let file = world.write("../sdk/file", "old").canonicalize().unwrap();
    world.configure("host.show = ['~/sdk']");
    let (mcp, look) = (world.mcp(), format!("cat {} || echo hidden", file.display()));
    let sandbox_after = |change: &dyn Fn(&str)| {
        let last = mcp.sandbox();
        last.call("destroy", json!({}));
        let pooled = world.pooled_machine(&[]);
        eventually("it has started", || world.shim_and_guest(&pooled).is_some());
        change(&pooled);
        let sandbox = mcp.sandbox();
        (sandbox.sh(&look), sandbox.call("destroy", json!({}))).0
    };
    let kill = |pooled: &str| {
        kill_process(world.shim_and_guest(pooled).unwrap()[1], Signal::KILL).unwrap();
        eventually("it has gone", || !world.machines().contains(&pooled.into()));
    };
    assert_eq!(sandbox_after(&kill), "old");
    assert_eq!(sandbox_after(&|_| drop(world.sh("cd; mv sdk old; mkdir sdk; printf new >sdk/file"))), "new");
    assert_eq!(sandbox_after(&|_| world.configure("")), "hidden\n");
    world.configure("[[rules]]\ntool = 'create'\naction = 'deny'");
    mcp.refusal("denied", "create", json!({}));
}

fn a_sandbox_on_a_project_leaves_the_pooled_machine_alone(world: &World) {
    world.write("a", "");
    let mcp = world.mcp();
    let pooled = world.pooled_machine(&[&mcp.sandbox().id]);
    assert_eq!(mcp.on_project().sh("ls"), "a\n");
    assert_eq!(mcp.sandbox().id, pooled);
}

cases! {
    pooled_machines_are_few_and_are_evicted_when_idle,
    a_pooled_machine_never_shows_what_a_new_machine_would_not,
    a_sandbox_on_a_project_leaves_the_pooled_machine_alone,
}
