use std::fs;
use std::path::Path;

use crate::{Client, Race, run, verdict};

const IDLE_SANDBOXES: usize = 20;
const BWRAP: &str = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc true";

pub fn measure() {
    let mut client = Client::start("runtime = 'embedded'");
    Race::of_creates(200, &mut client, || run(BWRAP), || {}).report("create and first exec", "bwrap", 4.0);
    Race::of_execs(1000, &mut client, "bash -c true").report("a further exec", "bash -c true", 2.0);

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

/// The proportional set size of the daemon, and that of all its descendants, in MiB.
fn memory(state: &Path) -> (f64, f64) {
    let read = |pid: &str, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let field = |pid: &str, file, name| {
        read(pid, file)
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.split_whitespace().next()?.to_owned()))
    };
    let pss = |pid: &String| {
        field(pid, "smaps_rollup", "Pss:").expect("the process's memory is readable").parse::<f64>().unwrap()
            / 1024.0
    };
    let pids: Vec<_> = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    let command_line = format!("fumehood\0daemon\0{}\0", state.display());
    let mut family = vec![pids.iter().find(|pid| read(pid, "cmdline") == command_line).unwrap()];
    for generation in 0.. {
        let Some(&parent) = family.get(generation) else { break };
        family.extend(pids.iter().filter(|pid| field(pid, "status", "PPid:").as_ref() == Some(parent)));
    }
    (pss(family[0]), family[1..].iter().copied().map(pss).sum())
}
