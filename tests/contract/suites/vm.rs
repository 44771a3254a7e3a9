//! What sets a virtual machine apart.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{World, eventually};
use crate::{assert_mentions, cases};

fn it_has_a_kernel_of_its_own_and_no_network_device(world: &World) {
    world.configure("limits.cpus = 2");
    let mcp = world.mcp();
    assert_eq!(mcp.sandbox().sh("nproc"), "2\n");
    let sandbox = mcp.create(json!({"cpus": 1, "memory_mb": 200}));
    assert_eq!([&sandbox.created["runtime"], &sandbox.created["isolation"]], ["firecracker", "vm"]);
    let boot_id = "/proc/sys/kernel/random/boot_id";
    assert_ne!(sandbox.sh(&format!("cat {boot_id}")), fs::read_to_string(boot_id).unwrap());
    assert_eq!(sandbox.sh("nproc; tail -n +3 /proc/net/dev | cut -d: -f1 | xargs"), "1\nlo proxy0\n");
    let memory_mb = sandbox.sh("free -m | awk '/Mem/ { print $2 }'").trim().parse::<u32>().unwrap();
    assert!((200..350).contains(&memory_mb), "{memory_mb}");
    let may_jail = world.target.is_real_vm() && rustix::process::geteuid().is_root();
    assert_eq!(sandbox.created["warnings"].to_string().contains("jailer is not in use"), !may_jail);
    [
        "echo b >/proc/sysrq-trigger; test -s /proc/sysrq-trigger",
        "echo x >/proc/sys/kernel/core_pattern",
        "date -s 2001-01-01",
    ]
    .iter()
    .for_each(|attempt| sandbox.fails(attempt));
}

fn the_image_keeps_its_owners_links_and_bytes(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let facts = sandbox
        .sh("stat -c '%U:%G %a' /etc/shadow /usr/bin/passwd /var/cache/apt/archives/partial; readlink /bin");
    assert_eq!(facts, "root:shadow 640\nroot:root 4755\n_apt:root 700\nusr/bin\n");
    sandbox.sh("test /usr/bin/gunzip -ef /usr/bin/uncompress; cd /; md5sum --quiet -c var/lib/dpkg/info/{bash,perl-base}.md5sums");
}

fn only_the_host_writes_a_read_only_workspace(world: &World) {
    world.write("f", "the user's");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "workspace_mode": "read_only"}));
    for descriptor in 0..20 {
        let path = format!("/proc/self/fd/{descriptor}/workspace/f");
        assert!(mcp.try_call("write_file", sandbox.with(json!({"path": path, "content": ""}))).is_err());
    }
    sandbox.fails("echo mine >f");
    world.write("g", ", and more");
    assert_eq!(sandbox.sh("cat f g"), "the user's, and more");
}

fn it_does_not_outlive_its_shim(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let [shim] = world.children_of_daemon().try_into().unwrap();
    rustix::process::kill_process(shim, Signal::KILL).unwrap();
    eventually("nothing is left", || world.traces_of(&sandbox.id).is_empty());
    eventually("it has ended", || mcp.call("list", json!({}))["sandboxes"] == json!([]));
    assert_mentions!(
        sandbox.refusal("not_found", "exec", json!({"command": "true"})),
        "virtual machine stopped"
    );
}

cases! {
    it_has_a_kernel_of_its_own_and_no_network_device,
    the_image_keeps_its_owners_links_and_bytes,
    only_the_host_writes_a_read_only_workspace,
    it_does_not_outlive_its_shim,
}
