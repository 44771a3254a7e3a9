//! Each attempt on a limit is bounded, and would be harmless if the limit did not hold.

use serde_json::json;

use crate::harness::{World, eventually, text};
use crate::{assert_mentions, cases};

fn create_reports_each_limit_or_warns_of_it(world: &World) {
    let asked = json!({"cpus": 0.5, "memory_mb": 256, "disk_mb": 100, "pids": 64, "ttl_seconds": 500});
    let created = world.mcp().call("create", asked.clone());
    for (limit, value) in asked.as_object().unwrap() {
        let is_warned_of = created["warnings"].to_string().contains(&format!("{limit} is not enforced"));
        assert_eq!(created["limits"].get(limit), (!is_warned_of).then_some(value), "{created}");
    }
}

fn a_caller_cannot_ask_for_more_than_the_user_allows(world: &World) {
    world.configure("[limits]\nmemory_mb = 256\npids = 99");
    let mcp = world.mcp();
    assert_eq!(mcp.call("create", json!({"memory_mb": 256}))["limits"]["pids"], 99);
    assert_mentions!(
        mcp.refusal("limit_exceeded", "create", json!({"memory_mb": 257})),
        "limits.memory_mb",
        "config.toml"
    );
}

fn passing_the_memory_limit_is_reported_and_survived(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"memory_mb": 128}));
    sandbox.sh("head -c 30000000 /dev/zero | tail -c 30000000 >/dev/null");
    let result = sandbox.exec("head -c 600000000 /dev/zero | tail -c 600000000 >/dev/null");
    assert_eq!(result["exit_code"], 137, "{result}");
    assert_mentions!(result["notes"], "memory limit of 128 MB");
    let next = sandbox.exec("echo alive");
    assert_eq!((text(&next["stdout"]), next.get("notes")), ("alive\n", None));
}

fn a_bounded_fork_bomb_stops_at_the_limit(world: &World) {
    let script = "
import os, time
count = 0
try:
    while count < 300:
        if os.fork() == 0:
            time.sleep(300)
            os._exit(0)
        count += 1
finally:
    print(count, flush=True)
    time.sleep(300)
";
    let mcp = world.mcp();
    let (sandbox, neighbour) = (mcp.create(json!({"pids": 32})), mcp.sandbox());
    let started = sandbox.call("exec", json!({"command": "python3", "stdin": script, "background": true}));
    let mut output = text(&started["stdout"]).to_owned();
    eventually("the bomb has spent itself", || {
        output += text(
            &sandbox.call("process", json!({"action": "read", "process_id": started["process_id"]}))["stdout"],
        );
        output.ends_with('\n')
    });
    assert!((20..32).contains(&output.trim().parse::<u32>().unwrap()), "{output}");
    assert_eq!(neighbour.sh("echo unharmed"), "unharmed\n");
    sandbox.call("write_file", json!({"path": "f", "content": "the guest still works"}));
    sandbox
        .call("process", json!({"action": "signal", "process_id": started["process_id"], "signal": "KILL"}));
    let recovers = || {
        mcp.try_call("exec", sandbox.with(json!({"command": "cat f | cat"})))
            .is_ok_and(|result| result["exit_code"] == 0)
    };
    eventually("commands run again", recovers);
}

fn a_busy_loop_gets_only_its_share_of_cpu(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"cpus": 0.25}));
    // It adds up the moments in which it saw the clock move, since gVisor counts a wait for the CPU as use.
    // A longer gap is another's turn, so a loaded machine can only lower the share.
    let percent = sandbox.sh(
        "now=${EPOCHREALTIME/./}; end=$((now + 3000000)); while ((now < end)); do
        last=$now; now=${EPOCHREALTIME/./}; ((ran += now - last < 500 ? now - last : 0)); done; echo $((ran / 30000))",
    );
    assert!(percent.trim().parse::<u32>().unwrap() < 40, "{percent}");
}

fn filling_the_disk_is_stopped_and_can_be_undone(world: &World) {
    let mcp = world.mcp();
    // Hidden from an ordinary user's walk, and then from any walk.
    let writes = [
        "mkdir -p d; chmod 300 d; head -c 8000000 /dev/zero >d/$n",
        "exec {fd}>f; rm f; head -c 8000000 /dev/zero >&$fd",
    ];
    for write in writes {
        let sandbox = mcp.create(json!({"disk_mb": 32}));
        let result =
            sandbox.exec(&format!("for n in $(seq 40); do {write} || exit; sleep 0.1; done; sleep 20"));
        assert_ne!(result["exit_code"], 0, "{result}");
        assert_mentions!(result["notes"], "disk limit of 32 MB");
        sandbox.sh("chmod -R u+rwx .; rm -rf d; head -c 8000000 /dev/zero >again");
    }
}

fn one_file_cannot_pass_the_disk_limit(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 16}));
    sandbox.fails("head -c 100000000 /dev/zero >big");
    let size = || {
        mcp.try_call("read_file", sandbox.with(json!({"path": "big", "limit": 1}))).unwrap()["size"].as_u64()
    };
    assert!(size().unwrap() <= 16 << 20);
}

fn kept_output_never_fills_the_disk(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 40}));
    for _ in 0..8 {
        let result = sandbox.exec("yes | head -c 7000000");
        assert_eq!((&result["exit_code"], result.get("notes")), (&json!(0), None));
    }
    assert!(sandbox.sh("du -sm /tmp | cut -f1").trim().parse::<u32>().unwrap() <= 11);
    assert_mentions!(sandbox.exec("yes | head -c 4000000")["stdout"], "they are in");
}

fn written_files_count_against_the_disk(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 5}));
    let file = |path| json!({"path": path, "content": "x".repeat(2 << 20)});
    ["a", "b", "b"].into_iter().for_each(|path| drop(sandbox.call("write_file", file(path))));
    sandbox.refusal("limit_exceeded", "write_file", file("c"));
    sandbox.sh("rm a");
    sandbox.call("write_file", file("c"));
}

fn programs_can_find_their_memory_limit(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"memory_mb": 256}));
    let files = "$(ls /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes)";
    let found = sandbox.exec(&format!("echo 1G | tee {files} >/dev/null; cat {files}"))["stdout"].take();
    // A pod on Linux shows the kernel's cap, which is above the one that its guest keeps.
    let has_headroom = world.target.runtime == "kubernetes" && sandbox.created["isolation"] != "user-kernel";
    assert_eq!(found, if has_headroom { "536870912\n" } else { "268435456\n" });
}

fn many_small_processes_are_killed_before_the_guest(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"memory_mb": 32}));
    // The command waits until the guest has had time to rank it.
    let command = "until test -e go; do sleep 0.05; done; for n in $(seq 300); do sleep 300 & done; wait";
    let id = &sandbox.call("exec", json!({"command": command, "background": true}))["process_id"];
    sandbox.call("write_file", json!({"path": "go", "content": ""}));
    let read = || sandbox.call("process", json!({"action": "read", "process_id": id}));
    eventually("memory runs out", || read()["notes"].to_string().contains("memory limit"));
    sandbox.call("process", json!({"action": "signal", "process_id": id, "signal": "KILL"}));
    eventually("a command runs", || sandbox.exec("echo alive")["stdout"] == "alive\n");
}

cases! {
    many_small_processes_are_killed_before_the_guest [MemoryLimit],
    create_reports_each_limit_or_warns_of_it,
    a_caller_cannot_ask_for_more_than_the_user_allows [ProcessLimit],
    passing_the_memory_limit_is_reported_and_survived [MemoryLimit],
    a_bounded_fork_bomb_stops_at_the_limit [Python, ProcessLimit],
    a_busy_loop_gets_only_its_share_of_cpu [CpuLimit],
    filling_the_disk_is_stopped_and_can_be_undone,
    one_file_cannot_pass_the_disk_limit,
    kept_output_never_fills_the_disk,
    written_files_count_against_the_disk,
    programs_can_find_their_memory_limit [MemoryLimit],
}
