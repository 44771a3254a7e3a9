//! What it costs that work outlasts a crash: to each call, and to the first sandbox after one.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::client::{Client, fumehood};
use crate::{Comparison, ROUND_PAUSE, WARM_UP, timed};

const FILES: usize = 2000;
const ROUNDS: usize = 100;
const CRASHES: usize = 8;
const SANDBOXES: usize = 50;

pub fn measure() {
    let project = tempfile::tempdir().unwrap();
    for number in 0..FILES {
        let folder = project.path().join(format!("d{}", number / 20));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(format!("f{number}")), format!("{number}\n").repeat(100)).unwrap();
    }
    let commit = "git init -q && git add -A && git -c user.name=B -c user.email=b@example.com commit -qm one";
    assert!(Command::new("sh").args(["-c", commit]).current_dir(&project).status().unwrap().success());
    if let Some(earlier) = std::env::var_os("FUMEHOOD_BENCH_EARLIER") {
        against_an_earlier_program(project.path(), earlier.as_ref());
    }
    after_a_crash(project.path());
}

fn start(program: &Path, project: &Path) -> Client {
    let state = tempfile::tempdir().unwrap();
    std::fs::write(state.path().join("config.toml"), "").unwrap();
    let settings = fumehood(state.path());
    let mut server = Command::new(program);
    server.envs(settings.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Client::of(server.arg("mcp").current_dir(project), state)
}

fn ours(project: &Path) -> Client {
    start(env!("CARGO_BIN_EXE_fumehood").as_ref(), project)
}

fn against_an_earlier_program(project: &Path, earlier: &Path) {
    let mut clients = [ours(project), start(earlier, project)];
    let [mut creates, mut first_execs, mut execs] = [(); 3].map(|()| [Vec::new(), Vec::new()]);
    for _ in 0..WARM_UP + ROUNDS {
        for (side, client) in clients.iter_mut().enumerate() {
            let created = timed(&mut creates[side], || client.call("create", json!({"workspace": "."})));
            let sandbox = &created["sandbox_id"];
            timed(&mut first_execs[side], || client.exec(sandbox));
            (0..10).for_each(|_| timed(&mut execs[side], || client.exec(sandbox)));
            client.call("destroy", json!({"sandbox_id": sandbox}));
            std::thread::sleep(ROUND_PAUSE);
        }
    }
    for (what, [ours, theirs]) in
        [("create", creates), ("a first exec", first_execs), ("a further exec", execs)]
    {
        Comparison { ours, theirs }.report(what, "the earlier program", 1.05);
    }
}

fn after_a_crash(project: &Path) {
    let [mut creates, mut lists] = [(); 2].map(|()| [Vec::new(), Vec::new()]);
    for _ in 0..CRASHES {
        for (side, count) in [SANDBOXES, 1].into_iter().enumerate() {
            let mut client = ours(project);
            for created in client.call_all("create", vec![json!({"workspace": "."}); count]) {
                client.call(
                    "exec",
                    json!({"sandbox_id": created["sandbox_id"], "command": "echo work >d0/f0"}),
                );
            }
            let daemon = format!("fumehood daemon {}", client.state.path().display());
            assert!(Command::new("pkill").args(["-KILL", "-fx", &daemon]).status().unwrap().success());
            // The kernel takes the dead sandboxes' namespaces down meanwhile.
            std::thread::sleep(ROUND_PAUSE * 50);
            timed(&mut creates[side], || client.call("create", json!({"workspace": "."})));
            let listing = timed(&mut lists[side], || client.call("list", json!({})));
            assert_eq!(listing["snapshots"].as_array().unwrap().len(), count);
        }
    }
    let [ours, theirs] = creates;
    Comparison { ours, theirs }.report(
        &format!("the first create after {SANDBOXES} sandboxes have died"),
        "after one",
        1.05,
    );
    let [ours, theirs] = lists;
    Comparison { ours, theirs }.report("the list that recovers them", "after one", None);
}
