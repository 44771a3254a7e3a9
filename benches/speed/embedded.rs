use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::{Client, Comparison, ROUND_PAUSE, WARM_UP, network, run, timed, verdict};

const IDLE_SANDBOXES: usize = 20;
const CROWD: usize = 200;
/// Long enough for the pool to be refilled.
const REFILL: Duration = Duration::from_millis(200);
const BWRAP: &str = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc true";
pub const COLD: &str = "runtime = 'embedded'\npool.size = 0";

pub fn measure() {
    starts();
    let mut client = Client::start(COLD);
    Comparison::of_execs(1000, &mut client, "bash -c true").report("a further exec", "bash -c true", 1.5);

    let (daemon_before, _) = memory(client.state.path());
    for count in 1..=IDLE_SANDBOXES {
        client.create_and_exec();
        if [1, IDLE_SANDBOXES].contains(&count) {
            let (daemon, sandboxes) = memory(client.state.path());
            let each = (sandboxes + (daemon - daemon_before).max(0.0)) / count as f64;
            println!("an idle sandbox, one of {count}: {each:.2} MiB; the daemon: {daemon:.1} MiB");
            println!(
                "    against targets of 2 and 25 MiB: {}, {}",
                verdict(each <= 2.0),
                verdict(daemon <= 25.0)
            );
        }
    }
    beside_a_server(&mut client);
    drop(client);
    crowd();
}

/// Each result tells of new ports, so the guest must look for them.
fn beside_a_server(client: &mut Client) {
    let (busy, idle, mut comparison) =
        (client.create_and_exec(), client.create_and_exec(), Comparison::default());
    client.call("exec", json!({"sandbox_id": busy, "command": "python3 -m http.server", "wait_seconds": 2}));
    for _ in 0..WARM_UP + 1000 {
        timed(&mut comparison.ours, || client.exec(&busy));
        timed(&mut comparison.theirs, || client.exec(&idle));
    }
    comparison.report("an exec beside a server", "with nothing running", None);
}

fn starts() {
    let (mut cold, mut warm) = (Client::start(COLD), Client::start("runtime = 'embedded'"));
    let first = "create and first exec";
    Comparison::of_creates(200, ROUND_PAUSE, &mut cold, || run(BWRAP), || {}).report(
        &format!("cold {first}"),
        "bwrap",
        2.0,
    );
    Comparison::of_creates(100, REFILL, &mut warm, || run(BWRAP), || {}).report(
        &format!("warm {first}"),
        "bwrap",
        1.0,
    );
    if let Some(srt) = network::srt(warm.state.path()) {
        let comparison = Comparison::of_creates(20, ROUND_PAUSE, &mut cold, || drop(srt("true")), || {});
        comparison.report(&format!("cold {first}"), "srt", 1.0 / 15.0);
    }
}

/// Each command goes to the next sandbox. The peer is another daemon, with one.
fn crowd() {
    let (mut crowded, mut alone, mut times) = (Client::start(COLD), Client::start(COLD), Vec::new());
    let crowd = timed(&mut times, || crowded.call_all("create", vec![json!({}); CROWD]));
    println!("{CROWD} creates at once, of which none failed: {:.0?}", times[0]);
    let (only, mut comparison) = (alone.create_and_exec(), Comparison::default());
    crowd.iter().for_each(|created| crowded.exec(&created["sandbox_id"]));
    for created in crowd.iter().cycle().take(WARM_UP + 1000) {
        timed(&mut comparison.ours, || crowded.exec(&created["sandbox_id"]));
        timed(&mut comparison.theirs, || alone.exec(&only));
    }
    comparison.report(&format!("an exec among {CROWD} sandboxes"), "with one", 2.0);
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

/// Returns a figure from the daemon's `/proc/PID/status`, in MiB.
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
