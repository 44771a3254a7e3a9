use std::fs;
use std::path::Path;

use serde_json::json;

use crate::{Client, Race, WARM_UP, run, timed, verdict};

const IDLE_SANDBOXES: usize = 20;
const BWRAP: &str = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc true";

pub fn measure() {
    let mut client = Client::start("runtime = 'embedded'");
    Race::of_creates(200, &mut client, || run(BWRAP), || {}).report("create and first exec", "bwrap", 4.0);
    Race::of_execs(1000, &mut client, "bash -c true").report("a further exec", "bash -c true", 2.0);

    rules();

    let (daemon_before, _) = memory(client.state.path());
    for count in 1..=IDLE_SANDBOXES {
        client.create_and_exec();
        if [1, IDLE_SANDBOXES].contains(&count) {
            let (daemon, sandboxes) = memory(client.state.path());
            let each = (sandboxes + (daemon - daemon_before).max(0.0)) / count as f64;
            println!("an idle sandbox, one of {count}: {each:.2} MiB; the daemon: {daemon:.1} MiB");
            println!("    against a target of 3 MiB: {}", verdict(each <= 3.0));
        }
    }
}

/// Both sides write the audit log, which cannot be turned off. The shell line is one that the rules must parse.
fn rules() {
    let rule = |number: usize| match number % 4 {
        0 => format!("{{ command = 'tool{number} apply*', action = 'deny' }}"),
        1 => format!("{{ command = '* --flag{number} *', action = 'ask' }}"),
        2 => format!("{{ path = 'folder{number}/**', action = 'deny' }}"),
        _ => format!("{{ host = 'host{number}.test', method = 'DELETE', action = 'deny' }}"),
    };
    let rules = Vec::from_iter((0..1000).map(rule)).join(",\n");
    let mut sides = [format!("rules = [{rules}]"), "audit.replay_days = 0".into()].map(|config| {
        let mut client = Client::start(&format!("runtime = 'embedded'\n{config}"));
        (client.create_and_exec(), client)
    });
    let mut race = Race::default();
    for _ in 0..WARM_UP + 1000 {
        for ((sandbox, client), times) in sides.iter_mut().zip([&mut race.ours, &mut race.theirs]) {
            let exec = json!({"sandbox_id": sandbox, "command": "cd /tmp && A=b true --some 'more words'"});
            timed(times, || client.call("exec", exec));
        }
    }
    race.report("an exec under 1,000 rules", "no rules", 1.2);
}

fn field(pid: &str, file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_whitespace().next()?.to_owned()))
}

pub fn mebibytes(pid: &str, file: &str, name: &str) -> f64 {
    field(pid, file, name).expect("the process's memory is readable").parse::<f64>().unwrap() / 1024.0
}

fn processes() -> Vec<String> {
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect()
}

pub fn daemon(state: &Path) -> String {
    let command_line = format!("fumehood\0daemon\0{}\0", state.display());
    let is_it = |pid: &String| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|found| found == command_line)
    };
    processes().into_iter().find(is_it).unwrap()
}

/// A line of its status, in MiB.
pub fn daemon_figure(state: &Path, name: &str) -> f64 {
    mebibytes(&daemon(state), "status", name)
}

/// The proportional set size of the daemon, and that of all its descendants, in MiB.
fn memory(state: &Path) -> (f64, f64) {
    let (pids, mut family) = (processes(), vec![daemon(state)]);
    for generation in 0.. {
        let Some(parent) = family.get(generation).cloned() else { break };
        family.extend(
            pids.iter().filter(|pid| field(pid, "status", "PPid:").as_ref() == Some(&parent)).cloned(),
        );
    }
    let pss = |pid: &String| mebibytes(pid, "smaps_rollup", "Pss:");
    (pss(&family[0]), family[1..].iter().map(pss).sum())
}
