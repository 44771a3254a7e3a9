//! When a warm machine is kept, and when it is not handed out.

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::cases;
use crate::harness::{World, eventually};

fn spares_are_few_and_are_given_up_when_idle(world: &World) {
    world.configure("pool.size = 2");
    let mcp = world.mcp();
    for pids in 100..106 {
        mcp.create(json!({"pids": pids})).call("destroy", json!({}));
    }
    eventually("four kinds have two each", || world.machines().len() == 8);
    let spares = world.machines();
    assert!(spares.contains(&mcp.create(json!({"pids": 102})).id));
    assert!(!spares.contains(&mcp.create(json!({"pids": 101})).id));
    world.cli_ok(&["gc"]);
    assert_eq!(world.machines().len(), 2);

    world.configure("pool.idle_seconds = 1");
    let before = world.machines();
    let spare = world.spare(&[&before[0], &before[1], &mcp.sandbox().id]);
    eventually("it is given up", || world.traces_of(&spare).is_empty());
    assert_ne!(mcp.sandbox().id, spare);
}

fn a_spare_never_shows_what_a_new_machine_would_not(world: &World) {
    let file = world.write("../sdk/file", "old").canonicalize().unwrap();
    world.configure("host.show = ['~/sdk']");
    let (mcp, look) = (world.mcp(), format!("cat {} || echo hidden", file.display()));
    let sandbox_after = |change: &dyn Fn(&str)| {
        let last = mcp.sandbox();
        last.call("destroy", json!({}));
        let spare = world.spare(&[]);
        eventually("it has started", || world.keeper_and_agent(&spare).is_some());
        change(&spare);
        let sandbox = mcp.sandbox();
        (sandbox.sh(&look), sandbox.call("destroy", json!({}))).0
    };
    let kill = |spare: &str| {
        kill_process(world.keeper_and_agent(spare).unwrap()[1], Signal::KILL).unwrap();
        eventually("it has gone", || !world.machines().contains(&spare.into()));
    };
    assert_eq!(sandbox_after(&kill), "old");
    assert_eq!(sandbox_after(&|_| drop(world.sh("cd; mv sdk old; mkdir sdk; printf new >sdk/file"))), "new");
    assert_eq!(sandbox_after(&|_| world.configure("")), "hidden\n");
    world.configure("[[rules]]\ntool = 'create'\naction = 'deny'");
    mcp.refusal("denied", "create", json!({}));
}

fn a_sandbox_on_a_project_leaves_the_spare_alone(world: &World) {
    world.write("a", "");
    let mcp = world.mcp();
    let spare = world.spare(&[&mcp.sandbox().id]);
    assert_eq!(mcp.on_project().sh("ls"), "a\n");
    assert_eq!(mcp.sandbox().id, spare);
}

cases! {
    spares_are_few_and_are_given_up_when_idle,
    a_spare_never_shows_what_a_new_machine_would_not,
    a_sandbox_on_a_project_leaves_the_spare_alone,
}
