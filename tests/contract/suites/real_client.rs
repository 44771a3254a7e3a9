//! The whole story, told by the official Python client on a project that we did not write.

use crate::cases;
use crate::harness::{World, binary, eventually, setting};

fn tell(world: &World, mode: &str) {
    let story = world.write("../story.py", include_str!("../../clients/story.py"));
    world.sh(&format!("cp -R '{}'/. .", setting("PROJECT").unwrap().display()));
    let inventory = r"find . -printf '%p %s %T@ %C@\n' | sort";
    let before = world.sh(inventory);

    let output =
        world.command(setting("PYTHON").unwrap()).arg(story).arg(binary()).arg(mode).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    assert_eq!(world.sh(inventory), before);
    for id in world.audit().iter().filter_map(|record| record["sandbox_id"].as_str()) {
        assert_eq!(world.traces_of(id), [""; 0]);
    }
    eventually("the daemon is gone", || world.daemon().is_none());
}

fn tests_pass_break_and_are_restored_in_2025(world: &World) {
    tell(world, "legacy");
}

fn tests_pass_break_and_are_restored_in_2026(world: &World) {
    tell(world, "2026-07-28");
}

cases! {
    tests_pass_break_and_are_restored_in_2025 [PythonClient, Python],
    tests_pass_break_and_are_restored_in_2026 [PythonClient, Python],
}
