//! What only the embedded runtime has: the `host` template, and keepers.

use serde_json::json;

use crate::harness::{World, eventually};
use crate::{assert_mentions, cases};

fn a_toolchain_runs_read_only_and_without_its_credentials(world: &World) {
    let tool =
        world.write("../.cargo/bin/tool", "#!/bin/sh\necho from the toolchain").canonicalize().unwrap();
    let credentials = world.write("../.cargo/credentials.toml", "CANARY").canonicalize().unwrap();
    world.sh("chmod 777 ../.cargo/bin ../.cargo/bin/tool");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("tool"), "from the toolchain\n");
    assert_mentions!(sandbox.exec(&format!("echo >>{}", tool.display()))["stderr"], "Read-only");
    sandbox.refusal("denied", "write_file", json!({"path": tool, "content": ""}));
    sandbox.fails(&format!("cat {}", credentials.display()));

    let snapshot = sandbox.call("snapshot", json!({}));
    assert_eq!(
        mcp.create(json!({"from_snapshot": snapshot["snapshot_id"]})).sh("tool"),
        "from the toolchain\n"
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
    sandbox.fails("prlimit --pid 1 --nofile=0");
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let command = format!("readlink /proc/self/ns/{kind}");
        assert_ne!(sandbox.sh(&command), world.sh(&command));
    }
}

fn a_sandbox_does_not_outlive_a_killed_keeper(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("mkdir d; touch d/f; chmod 0 d; setsid sleep 300 &");
    let [keeper] = world.children_of_daemon()[..] else { panic!("one sandbox has one keeper") };
    rustix::process::kill_process(keeper, rustix::process::Signal::KILL).unwrap();
    eventually("nothing is left", || world.traces_of(&sandbox.id).is_empty());
    eventually("it is not listed", || mcp.call("list", json!({}))["sandboxes"] == json!([]));
}

cases! {
    a_sandbox_does_not_outlive_a_killed_keeper,
    a_toolchain_runs_read_only_and_without_its_credentials,
    the_user_can_show_a_folder_but_never_their_home,
    the_user_inside_has_no_power_and_is_not_the_hosts_root,
}
