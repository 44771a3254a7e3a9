//! One task from start to end. It is all that the quick tier of CI runs on the other runtimes.

use serde_json::json;

use crate::harness::{World, eventually, text};
use crate::{assert_mentions, cases};

fn a_task_runs_isolated_and_its_work_comes_back(world: &World) {
    let canary = world.write("../canary", "alive").canonicalize().unwrap();
    world.write("src/a", "old\n");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    assert_eq!(text(&sandbox.created["workdir"]), world.project.to_str().unwrap());
    assert_eq!(sandbox.sh("cat src/a; echo new >src/a; pwd"), format!("old\n{}\n", world.project.display()));
    let refused = sandbox.exec(&format!("cat {} || curl -sf http://closed.example.test", canary.display()));
    assert_eq!(refused["stdout"], "");
    assert_mentions!(refused["blocked"], "closed.example.test");
    sandbox.apply();
    assert_eq!(world.read("src/a"), "new\n");
    sandbox.call("destroy", json!({}));
    eventually("nothing is left", || world.traces_of(&sandbox.id).is_empty());
}

cases! {
    a_task_runs_isolated_and_its_work_comes_back [Curl],
}
