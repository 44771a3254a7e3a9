//! A project with its dependencies, beside `git worktree`: 20,000 tracked files, and 100,000 in `node_modules`.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::workspace::{client, make_repository};
use crate::{Client, Comparison, run, timed, verdict};

const TRACKED: usize = 20_000;
const DEPENDENCIES: usize = 100_000;
const FIRST_ROUNDS: usize = 5;
const ROUNDS: usize = 12;
/// It loads a fifth of the packages and reads all of the source, as a test runner does.
const TESTS: &str = r"const fs = require('fs'), crypto = require('crypto');
for (let number = 0; number < 200; number++) require('p' + number);
for (const file of fs.readdirSync('.', {recursive: false}).filter(name => /^a\d/.test(name)).flatMap(top => fs.readdirSync(top, {recursive: true}).map(path => top + '/' + path)))
    if (file.endsWith('.rs')) crypto.createHash('sha256').update(fs.readFileSync(file)).digest();";

pub fn measure() {
    let scratch = tempfile::tempdir().unwrap();
    let project = scratch.path().join("project");
    fs::create_dir(&project).unwrap();
    fs::write(project.join("test.js"), TESTS).unwrap();
    make_repository(&project, TRACKED);
    install_packages(&project);
    first(&project);
    further(&project);
    tests(&project);
}

/// Each package has 100 files of 0.2 to 4 KB, in ten folders.
fn install_packages(project: &Path) {
    for number in 0..DEPENDENCIES {
        let package = project.join(format!("node_modules/p{}", number / 100));
        let path = |number: usize| format!("./d{}/m{}.js", number / 10 % 10, number % 10);
        let (file, content) = match number % 100 {
            0 => {
                ("index.js".into(), (1..100).map(|other| format!("require('{}');\n", path(other))).collect())
            }
            _ => (
                path(number),
                format!("exports.value = function (a) {{ return a + {number}; }};\n")
                    .repeat(4 + number * 7919 % 80),
            ),
        };
        fs::create_dir_all(package.join(&file).parent().unwrap()).unwrap();
        fs::write(package.join(file), content).unwrap();
    }
}

/// Waits, so that neither side pays for the work that the other has left to the kernel.
fn rest() {
    run("sync");
    thread::sleep(Duration::from_secs(1));
}

fn create_and_exec(client: &mut Client, project: &Path) -> Value {
    let sandbox = client.call("create", json!({"workspace": project}))["sandbox_id"].take();
    let result =
        client.call("exec", json!({"sandbox_id": sandbox, "command": "test -e node_modules/p999/index.js"}));
    assert_eq!(result["exit_code"], 0);
    sandbox
}

/// Nothing is deleted until the end, since a file system is slow to reuse what was freed a moment ago.
fn first(project: &Path) {
    let mut comparison = Comparison::default();
    let mut clients = Vec::new();
    for round in 0..FIRST_ROUNDS {
        rest();
        timed(&mut comparison.theirs, || run(&format!("cp -a {0} {0}-copy-{round}", project.display())));
        let mut client = client(project);
        client.create_and_exec();
        rest();
        timed(&mut comparison.ours, || create_and_exec(&mut client, project));
        clients.push(client);
    }
    comparison.report("the first sandbox", "cp -a", 0.5);
}

fn further(project: &Path) {
    let mut client = client(project);
    create_and_exec(&mut client, project);
    let [mut rested, mut in_a_row, mut edited, mut by_run, mut destroyed] =
        std::array::from_fn(|_| Comparison::default());
    let worktree = |round| format!("{}-worktree-{round}", project.display());
    let mut sandboxes = Vec::new();
    let before = kilobytes(client.state.path());
    for round in 0..ROUNDS {
        rest();
        timed(&mut rested.theirs, || {
            run(&format!("git -C {} worktree add -q --detach {}", project.display(), worktree(round)))
        });
        rest();
        sandboxes.push(timed(&mut rested.ours, || create_and_exec(&mut client, project)));
    }
    let each = (kilobytes(client.state.path()) - before) / ROUNDS as f64 / kilobytes(project);
    for _ in 0..ROUNDS {
        timed(&mut in_a_row.ours, || create_and_exec(&mut client, project));
    }
    for round in 0..ROUNDS {
        fs::write(project.join("a0/b0/c0/f0.rs"), round.to_string()).unwrap();
        timed(&mut edited.ours, || create_and_exec(&mut client, project));
    }
    for _ in 0..ROUNDS {
        let mut command = crate::client::fumehood(client.state.path());
        command.current_dir(project).args(["run", "--", "test -e node_modules/p999/index.js"]);
        assert!(timed(&mut by_run.ours, || command.output()).unwrap().status.success());
    }
    for (round, sandbox) in sandboxes.iter().enumerate() {
        client.call(
            "write_file",
            json!({"sandbox_id": sandbox, "path": "a0/b0/c0/f1.rs", "content": "edited"}),
        );
        rest();
        timed(&mut destroyed.ours, || client.call("destroy", json!({"sandbox_id": sandbox})));
        rest();
        timed(&mut destroyed.theirs, || run(&format!("rm -r {}", worktree(round))));
    }
    let peer = rested.theirs.clone();
    for (what, comparison) in [
        ("a further sandbox", rested),
        ("several in a row", in_a_row),
        ("each after an edit", edited),
        ("fumehood run, to its exit", by_run),
    ] {
        Comparison { theirs: peer.clone(), ..comparison }.report(what, "git worktree add", 0.1);
    }
    println!(
        "a further sandbox's disk: {:.3}% of the project's, against a target of 1%: {}",
        each * 100.0,
        verdict(each <= 0.01)
    );
    destroyed.report("destroy, with an edit to keep", "rm -r of a worktree", 0.1);
}

fn tests(project: &Path) {
    let mut client = client(project);
    let [mut first, mut later] = std::array::from_fn(|_| Comparison::default());
    for _ in 0..ROUNDS {
        let sandbox = create_and_exec(&mut client, project);
        for comparison in [&mut first, &mut later] {
            let inside = timed(&mut comparison.ours, || {
                client.call("exec", json!({"sandbox_id": sandbox, "command": "node test.js"}))
            });
            assert_eq!(inside["exit_code"], 0, "{inside}. Is Node installed?");
            let mut bash = Command::new("/usr/bin/bash");
            bash.args(["-c", "node test.js"])
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            assert!(
                timed(&mut comparison.theirs, || bash.current_dir(project).output())
                    .unwrap()
                    .status
                    .success()
            );
        }
    }
    first.report("the project's tests, in a new sandbox", "the host", 1.05);
    later.report("the same again", "the host", 1.05);
}

fn kilobytes(folder: &Path) -> f64 {
    let output = Command::new("du").arg("-sk").arg(folder).output().unwrap();
    String::from_utf8_lossy(&output.stdout).split('\t').next().unwrap().parse().unwrap()
}
