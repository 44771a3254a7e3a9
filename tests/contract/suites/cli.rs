use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use serde_json::Value;

use crate::harness::{World, binary, eventually, text};
use crate::{assert_mentions, cases};

fn run_works_on_a_copy_and_returns_the_exit_code(world: &World) {
    world.write("f", "host\n");
    let output = world.cli(&[
        "run",
        "--discard",
        "-e",
        "A=b",
        "--",
        "sh",
        "-c",
        "cat f; echo \"$A $1\" >&2; rm f; exit 7",
        "-",
        "it's $HOME",
    ]);
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"host\n"[..]));
    assert!(output.stderr.ends_with(b"b it's $HOME\n"));
    assert!(world.project.join("f").exists());
    assert_eq!(world.cli(&["run", "--timeout-seconds", "1", "sleep 300"]).status.code(), Some(124));
    assert_eq!(world.cli(&["run", "--template", "none", "true"]).status.code(), Some(125));
    eventually("no sandbox is left", || world.cli_ok(&["ls"]).starts_with("No sandboxes"));
}

fn run_streams_any_amount_both_ways_without_loss(world: &World) {
    let bytes: Vec<u8> = (0..=250).cycle().take(30 << 20).collect();
    let input = File::open(world.write("../input", &bytes)).unwrap();
    assert!(world.fumehood().args(["run", "cat"]).stdin(input).output().unwrap().stdout == bytes);
    assert_eq!(world.sh(&format!("yes | {} run -- cat | head -1", binary().display())), "y\n");
}

fn a_created_sandbox_lasts_from_command_to_command(world: &World) {
    let id = world.cli_ok(&["create", "--name", "dev"]);
    world.cli_ok(&["exec", "dev", "echo kept >f"]);
    let snapshot = world.cli_ok(&["snapshot", &id, "--name", "s"]);
    let result: Value = serde_json::from_str(&world.cli_ok(&["exec", "--json", "dev", "cat f"])).unwrap();
    assert_eq!(result["stdout"], "kept\n");
    assert_mentions!(world.cli_ok(&["ls"]), &id, &snapshot, "dev");
    assert_eq!(world.cli_ok(&["run", "--from-snapshot", "s", "cat f"]), "kept");

    world.cli_ok(&["shutdown"]);
    assert_eq!(world.traces_of(&id), [""; 0]);
    assert_eq!(world.cli_ok(&["destroy", &snapshot]), snapshot);
    let again = world.cli(&["destroy", "--snapshot", "s"]);
    assert!(again.status.code() == Some(1) && again.stderr.starts_with(b"fumehood: not_found: "));
}

fn killing_exec_kills_its_command(world: &World) {
    let id = world.cli_ok(&["create"]);
    let is_running = || world.cli(&["exec", &id, "grep -qx sleep /proc/*/comm"]).status.success();
    let mut exec = world.fumehood().args(["exec", &id, "sleep 300"]).spawn().unwrap();
    eventually("it runs", is_running);
    exec.kill().and_then(|()| exec.wait()).unwrap();
    eventually("it is gone", || !is_running());
}

fn doctor_tries_a_sandbox_and_names_what_is_broken(world: &World) {
    let checks: Vec<Value> = serde_json::from_str(&world.cli_ok(&["doctor", "--json"])).unwrap();
    assert!(
        checks.iter().any(|check| text(&check["name"]) == "sandbox" && check["status"] == "ok"),
        "{checks:?}"
    );
    world.configure("limit = 1");
    let output = world.cli(&["doctor"]);
    assert_eq!(output.status.code(), Some(1));
    assert_mentions!(String::from_utf8_lossy(&output.stdout), "FAILED", "line 2", "`limits`");
}

fn the_state_folder_may_be_anywhere_usable(world: &World) {
    let with_state =
        |state: &str, command| world.fumehood().env("FUMEHOOD_HOME", state).arg(command).output().unwrap();
    let long = format!("../{}/with, a: space", "long".repeat(40));
    assert!(with_state(&long, "doctor").status.success());
    assert!(with_state(&long, "shutdown").status.success());
    world.write("file", "");
    assert_mentions!(
        String::from_utf8_lossy(&with_state("file/state", "ls").stderr),
        "unavailable: ",
        "FUMEHOOD_HOME"
    );
}

fn the_next_start_sweeps_what_a_power_cut_left(world: &World) {
    world.write(world.state.join("sandboxes/sb_0ddba11/workspace/f"), "");
    world.cli_ok(&["ls"]);
    eventually("it is swept", || world.traces_of("sb_0ddba11").is_empty());
}

fn json_does_not_wait_for_a_stdin_that_stays_open(world: &World) {
    let mut run = world
        .fumehood()
        .args(["run", "--json", "echo hi"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let _held_open = run.stdin.take();
    let result: Value = serde_json::from_slice(&run.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(result["stdout"], "hi\n");
}

fn a_daemon_of_another_version_gives_way_unless_it_is_in_use(world: &World) {
    // The greeting's bytes are fixed for all versions: `Hello`, version "0", and no caller.
    let greet = || {
        let mut daemon = UnixStream::connect(world.state.join("daemon.sock")).unwrap();
        daemon.write_all(&[4, 0, 0, 0, 0, 1, b'0', 0]).unwrap();
        let mut answer = Vec::new();
        daemon.read_to_end(&mut answer).unwrap();
        answer[4]
    };
    let (leaving, busy) = (1, 2);
    let id = world.cli_ok(&["create"]);
    assert_eq!(greet(), busy);
    world.cli_ok(&["destroy", &id]);
    eventually("it gives way", || greet() == leaving);
    eventually("it has gone", || world.daemon().is_none());
}

cases! {
    json_does_not_wait_for_a_stdin_that_stays_open,
    a_daemon_of_another_version_gives_way_unless_it_is_in_use,
    run_works_on_a_copy_and_returns_the_exit_code,
    run_streams_any_amount_both_ways_without_loss,
    a_created_sandbox_lasts_from_command_to_command,
    killing_exec_kills_its_command,
    doctor_tries_a_sandbox_and_names_what_is_broken,
    the_state_folder_may_be_anywhere_usable,
    the_next_start_sweeps_what_a_power_cut_left,
}
