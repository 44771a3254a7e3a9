//! Fumehood over MCP, beside its peers, turn and turn about in one run: `cargo bench`.
//!
//! `docs/performance.md` has the method and the figures.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

const WARM_UP: usize = 10;
const CREATES: usize = 200;
const EXECS: usize = 1000;
const IDLE_SANDBOXES: usize = 20;
/// Between rounds, so that neither side pays for the kernel tearing down the other's namespaces.
const SETTLE: Duration = Duration::from_millis(30);

const BWRAP: &str = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc true";

/// No threads and no checks, so that the client adds as little as it can.
struct Client {
    server: Child,
    replies: BufReader<ChildStdout>,
}

impl Client {
    fn start(state: &Path) -> Self {
        let mut server =
            fumehood(state).arg("mcp").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut client = Self { replies: BufReader::new(server.stdout.take().unwrap()), server };
        let info = json!({"name": "bench", "version": "1"});
        client.request(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}),
        );
        client
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        let request = format!("{}\n", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        self.server.stdin.as_mut().unwrap().write_all(request.as_bytes()).unwrap();
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        serde_json::from_str(&reply).unwrap()
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        let mut reply = self.request("tools/call", json!({"name": tool, "arguments": arguments}));
        assert_eq!(reply["result"]["isError"], false, "{reply}");
        reply["result"]["structuredContent"].take()
    }

    fn exec(&mut self, sandbox: &Value) {
        assert_eq!(self.call("exec", json!({"sandbox_id": sandbox, "command": "true"}))["exit_code"], 0);
    }

    fn create_and_exec(&mut self) -> Value {
        let sandbox = self.call("create", json!({"runtime": "embedded"}))["sandbox_id"].take();
        self.exec(&sandbox);
        sandbox
    }
}

fn fumehood(state: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fumehood"));
    command.env("FUMEHOOD_HOME", state).env("FUMEHOOD_CONFIG", "/dev/null");
    command
}

/// Cargo's own library path would slow the peer's every start.
fn run(line: &str) {
    let mut words = line.split(' ');
    let program = Path::new("/usr/bin").join(words.next().unwrap());
    let output =
        Command::new(program).args(words).env_clear().env("LANG", "C.UTF-8").env("PATH", "/usr/bin").output();
    assert!(output.is_ok_and(|output| output.status.success()), "the peer `{line}` failed. Is it installed?");
}

fn timed<T>(times: &mut Vec<Duration>, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = work();
    times.push(started.elapsed());
    outcome
}

fn compare(what: &str, ours: &mut [Duration], peer: &str, theirs: &mut [Duration], target: f64) {
    let summary = |times: &mut [Duration]| {
        let times = &mut times[WARM_UP..];
        times.sort();
        [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e3)
    };
    let ([median, p99], [peer_median, peer_p99]) = (summary(ours), summary(theirs));
    let ratio = median / peer_median;
    println!("{what}: {median:.2} ms (p99 {p99:.2}); {peer}: {peer_median:.2} ms (p99 {peer_p99:.2})");
    println!("    {ratio:.2}×, against a target of {target}×: {}", verdict(ratio <= target));
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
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

fn main() {
    let state = tempfile::tempdir().unwrap();
    let mut client = Client::start(state.path());
    println!("limits: {}", client.call("create", json!({"runtime": "embedded", "name": "kept"}))["limits"]);

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..WARM_UP + CREATES {
        let sandbox = timed(&mut ours, || client.create_and_exec());
        client.call("destroy", json!({"sandbox_id": sandbox}));
        std::thread::sleep(SETTLE);
        timed(&mut theirs, || run(BWRAP));
        std::thread::sleep(SETTLE);
    }
    compare("create and first exec", &mut ours, "bwrap", &mut theirs, 4.0);

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..WARM_UP + EXECS {
        timed(&mut ours, || client.exec(&json!("kept")));
        timed(&mut theirs, || run("bash -c true"));
    }
    compare("a further exec", &mut ours, "bash -c true", &mut theirs, 2.0);

    client.call("destroy", json!({"sandbox_id": "kept"}));
    let (daemon_before, _) = memory(state.path());
    for count in 1..=IDLE_SANDBOXES {
        client.create_and_exec();
        if [1, IDLE_SANDBOXES].contains(&count) {
            let (daemon, sandboxes) = memory(state.path());
            let each = (sandboxes + (daemon - daemon_before).max(0.0)) / count as f64;
            println!("an idle sandbox, one of {count}: {each:.2} MiB; the daemon: {daemon:.1} MiB");
            println!("    against a target of 3 MiB: {}", verdict(each <= 3.0));
        }
    }
    fumehood(state.path()).arg("shutdown").output().unwrap();
    drop(client.server.stdin.take());
    client.server.wait().unwrap();
}
