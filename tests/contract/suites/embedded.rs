//! What only the embedded runtime has: the `host` template, and shims.

mod no_cgroup;

use serde_json::json;

use self::no_cgroup::*;
use crate::harness::{Mcp, World, binary, eventually};
use crate::{assert_mentions, cases};

fn a_toolchain_runs_without_its_credentials_and_no_write_reaches_it(world: &World) {
    let tool =
        world.write("../.cargo/bin/tool", "#!/bin/sh\necho from the toolchain").canonicalize().unwrap();
    let credentials = world.write("../.cargo/credentials.toml", "CANARY").canonicalize().unwrap();
    world.sh("chmod 777 ../.cargo/bin ../.cargo/bin/tool");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("tool"), "from the toolchain\n");
    sandbox.sh(&format!("printf '\\necho and more' >>{}", tool.display()));
    assert_eq!(world.sh("../.cargo/bin/tool"), "from the toolchain\n");
    sandbox.refusal("denied", "write_file", json!({"path": "/usr/bin/env", "content": ""}));
    sandbox.fails(&format!("cat {}", credentials.display()));

    let snapshot = sandbox.call("snapshot", json!({}));
    assert_eq!(
        mcp.create(json!({"from_snapshot": snapshot["snapshot_id"]})).sh("tool"),
        "from the toolchain\nand more\n"
    );
}

fn the_user_can_show_a_folder_but_never_their_home(world: &World) {
    let file = world.write("../sdk/file", "shown").canonicalize().unwrap();
    let mcp = world.mcp();
    world.configure("[host]\nshow = ['~/sdk']");
    assert_eq!(mcp.sandbox().sh(&format!("cat {}", file.display())), "shown");
    world.configure("[host]\nshow = ['~']");
    assert_mentions!(mcp.refusal("denied", "create", json!({})), "host.show");
}

fn the_user_inside_has_no_power_and_is_not_the_hosts_root(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let status = sandbox.sh("cat /proc/self/status");
    assert_mentions!(
        status,
        "CapEff:\t0000000000000000",
        "CapBnd:\t0000000000000000",
        "NoNewPrivs:\t1",
        "Seccomp:\t2"
    );
    assert_ne!(sandbox.sh("cat /proc/self/uid_map").split_whitespace().nth(1), Some("0"));
    assert_eq!(
        sandbox.sh("ls -d /etc/shadow /etc/ssh /etc/machine-id /run /mnt /opt/[!r]* 2>/dev/null; true"),
        ""
    );
    sandbox.fails("touch /new");
    for slowing in ["prlimit --pid 1 --nofile=0", "renice 19 -p 1", "chrt -i -p 0 1", "ionice -c 3 -p 1"] {
        sandbox.fails(slowing);
    }
    sandbox.sh("nice ionice -c 3 chrt -i 0 true");
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let command = format!("readlink /proc/self/ns/{kind}");
        assert_ne!(sandbox.sh(&command), world.sh(&command));
    }
}

fn a_sandbox_does_not_outlive_a_killed_shim(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("mkdir d; touch d/f; chmod 0 d; setsid sleep 300 &");
    let [shim, _] = world.shim_and_guest(&sandbox.id).unwrap();
    rustix::process::kill_process(shim, rustix::process::Signal::KILL).unwrap();
    eventually("nothing is left", || world.traces_of(&sandbox.id).is_empty());
    eventually("it is not listed", || mcp.call("list", json!({}))["sandboxes"] == json!([]));
}

fn the_first_clients_signals_and_limits_do_not_reach_commands(world: &World) {
    let script =
        format!("trap '' INT HUP; ulimit -St 100; ulimit -d 8000000; exec {} mcp", binary().display());
    let mcp = Mcp::start(world.command("bash").args(["-c", &script]));
    let sandbox = mcp.sandbox();
    assert_eq!(
        sandbox.sh("ulimit -t; exec grep SigIgn /proc/self/status"),
        "unlimited\nSigIgn:\t0000000000000000\n"
    );
    assert_mentions!(sandbox.created["warnings"], "ulimit -d");
}

fn what_the_host_writes_to_a_shared_cache_is_not_the_sandboxs_disk_use(world: &World) {
    world.write("../.cargo/registry/first", "");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 8}));
    world.write("../.cargo/registry/later", vec![1; 20 << 20]);
    sandbox.sh("ls ~/.cargo/registry/first; head -c 3000000 /dev/zero >~/.cargo/registry/own");
    let file = |path| json!({"path": path, "content": "x".repeat(3 << 20)});
    for _ in 0..4 {
        sandbox.call("write_file", file("again"));
        sandbox.sh("rm again");
    }
    let used = world.cli_json(&["ls"])["sandboxes"][0]["usage"]["disk_bytes"].take();
    assert!((3_000_000..4_000_000).contains(&used.as_u64().unwrap()), "{used}");
    assert_eq!(sandbox.sh("ls /proc/self/fd"), "0\n1\n2\n3\n");
}

fn a_socket_in_a_shown_folder_is_out_of_reach(world: &World) {
    let folder = world.write("../tools/readme", "").canonicalize().unwrap().with_file_name("");
    let listen = |name: &str| {
        let listener = std::os::unix::net::UnixListener::bind(folder.join(name)).unwrap();
        world.sh(&format!("chmod 777 ../tools/{name}"));
        listener
    };
    world.configure(&format!("host.show = [{folder:?}]"));
    let _early = listen("early");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let connect =
        |path: &str| format!("python3 -c \"from socket import *; socket(AF_UNIX).connect('{path}')\"");
    sandbox.sh(&format!("test ! -S {}", folder.join("early").display()));
    sandbox.python("from socket import *; own = socket(AF_UNIX); own.bind('/tmp/own'); own.listen()");
    sandbox.sh(&connect("/tmp/own"));
    // Only Landlock covers a socket that is made later. Its version is the result of this system call.
    if sandbox.sh("python3 -c 'import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1) >= 9)'")
        == "True\n"
    {
        let _late = listen("late");
        let refused = sandbox.exec(&connect(&folder.join("late").to_string_lossy()));
        assert_mentions!(refused["stderr"], "PermissionError");
    }
}

cases! {
    a_socket_in_a_shown_folder_is_out_of_reach [Python],
    what_the_host_writes_to_a_shared_cache_is_not_the_sandboxs_disk_use,
    without_a_cgroup_every_kind_of_memory_counts [Python],
    without_a_cgroup_memory_that_is_shared_or_only_reserved_is_not_held_against_it [Python],
    without_a_cgroup_processes_and_cores_are_limited [Python],
    a_sandbox_does_not_outlive_a_killed_shim,
    a_toolchain_runs_without_its_credentials_and_no_write_reaches_it,
    the_user_can_show_a_folder_but_never_their_home,
    the_user_inside_has_no_power_and_is_not_the_hosts_root,
    the_first_clients_signals_and_limits_do_not_reach_commands,
}
