//! The whole story, told by the official Python client on a project that we did not write.

use super::pushes::{self, URL};
use crate::harness::{Site, World, binary, eventually, setting};
use crate::{assert_mentions, cases};

fn tell(world: &World, mode: &str) {
    let story = world.write("../story.py", include_str!("../../clients/story.py"));
    // Python takes a file for unchanged if its size is, and its time to the second.
    world.sh(&format!("cp -R --preserve=timestamps '{}'/. .", setting("PROJECT").unwrap().display()));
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

fn work(world: &World, mode: &str) {
    let (site, task) =
        (pushes::remote(world, ""), world.write("../task.py", include_str!("../../clients/task.py")));
    world.sh(&format!(
        "cp -R '{}'/. .; git add -A; git commit -qm idna",
        setting("PROJECT").unwrap().display()
    ));
    let mut python = world.command(setting("PYTHON").unwrap());
    python
        .arg(task)
        .arg(binary())
        .args([mode, &site.fill(URL), "../site/r.git"])
        .env("API_TOKEN", Site::TOKEN);
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    assert_eq!(world.sh("git -C ../site/r.git log -1 --format=%s topic"), "Test case 11\n");
    let pushed_changes = world.sh("git -C ../site/r.git diff topic~12 topic");
    assert_mentions!(pushed_changes, "+def added_11()", "+    def test_11(self)");
    assert_mentions!(world.cli_ok(&["audit", "verify"]), "is whole");
    let pushed = pushes::refs(world);
    let replayed = world.fumehood().arg("replay").env("API_TOKEN", Site::TOKEN).output().unwrap();
    assert_mentions!(
        String::from_utf8_lossy(&replayed.stdout),
        "agrees: 44 steps are the same, 0 differ, 1 need"
    );
    assert_eq!((world.events("approval_requested").len(), pushes::refs(world)), (1, pushed));
}

fn fifty_steps_ask_nothing_and_the_push_asks_once_in_2025(world: &World) {
    work(world, "legacy");
}

fn fifty_steps_ask_nothing_and_the_push_asks_once_in_2026(world: &World) {
    work(world, "2026-07-28");
}

cases! {
    fifty_steps_ask_nothing_and_the_push_asks_once_in_2025 [PythonClient, Python, Git],
    fifty_steps_ask_nothing_and_the_push_asks_once_in_2026 [PythonClient, Python, Git],
    tests_pass_break_and_are_restored_in_2025 [PythonClient, Python],
    tests_pass_break_and_are_restored_in_2026 [PythonClient, Python],
}
