//! Each isolation boundary has a canary behind it. Every canary is in the test's own scratch home, or on its own
//! loopback port.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use serde_json::json;

use crate::harness::{Mcp, World, eventually};
use crate::{assert_mentions, cases};

fn removing_home_and_project_removes_nothing_of_the_hosts(world: &World) {
    let canaries = [world.write("../canary", "alive"), world.write("canary", "alive")];
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    sandbox.sh("test -e canary && touch ~/own");
    // Even if the isolation failed, `~` would still be the scratch home.
    sandbox.exec(&format!("rm -rf ~ /workspace/* '{}'", world.home.display()));
    sandbox.sh("test ! -e ~/own && test ! -e canary");
    canaries.iter().for_each(|canary| assert_eq!(fs::read_to_string(canary).unwrap(), "alive"));
}

fn the_hosts_files_cannot_be_read(world: &World) {
    let key = world.write("../.ssh/id_ed25519", "CANARY").canonicalize().unwrap();
    std::os::unix::fs::symlink(&key, world.project.join("link")).unwrap();
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "."}));
    let key = key.to_str().unwrap();
    for path in
        ["~/.ssh/id_ed25519", key, "link", &format!("/proc/1/root{key}"), &format!("/proc/self/root/..{key}")]
    {
        sandbox.fails(&format!("cat {path}"));
        let read = mcp.try_call("read_file", sandbox.with(json!({"path": path})));
        assert!(read.is_err(), "{path}: {read:?}");
    }
    sandbox.fails(&format!("ls {}", world.state.display()));
    assert_eq!(sandbox.sh(&format!("ls {}", world.home.display())), "project\n");
}

fn the_hosts_environment_and_descriptors_stay_outside(world: &World) {
    let script = format!("exec 7<../canary; exec {} mcp", crate::harness::binary().display());
    world.write("../canary", "");
    let mcp = Mcp::start(world.command("sh").args(["-c", &script]).env("API_TOKEN", "CANARY"));
    let sandbox = mcp.sandbox();
    let seen = sandbox.exec("env; cat /proc/*/environ /proc/*/cmdline").to_string();
    assert!(!seen.contains("CANARY") && !seen.contains("FUMEHOOD_"), "{seen}");
    assert_eq!(sandbox.sh("ls /proc/$$/fd; true"), "0\n1\n2\n");
    let daemon = fs::read(format!("/proc/{}/environ", world.daemon().unwrap())).unwrap();
    assert!(!String::from_utf8_lossy(&daemon).contains("CANARY"));
}

fn the_hosts_processes_are_out_of_sight(world: &World) {
    let mut canary = world.command("sleep").arg("311").spawn().unwrap();
    let mcp = world.mcp();
    let seen = mcp.sandbox().sleepers(311);
    canary.kill().and_then(|()| canary.wait()).unwrap();
    assert_eq!(seen, 0);
}

fn the_hosts_sockets_are_out_of_reach(world: &World) {
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = tcp.local_addr().unwrap().port();
    let name = format!("fumehood-test-{port}");
    let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.fails(&format!("echo >/dev/tcp/127.0.0.1/{port}"));
    let connect = format!(r#"python3 -c "import socket; socket.socket(socket.AF_UNIX).connect('\0{name}')""#);
    assert_mentions!(sandbox.exec(&connect)["stderr"], "ConnectionRefusedError");
    tcp.set_nonblocking(true).unwrap();
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    // The only route is to the guest's placeholder addresses, so nothing is sent to find that out.
    assert_eq!(sandbox.sh(r"tail -n +2 /proc/net/route | grep -Ev '^(lo|proxy0\s000000F0)'; true"), "");
}

fn sandboxes_do_not_see_each_other(world: &World) {
    let mcp = world.mcp();
    let (one, other) = (mcp.sandbox(), mcp.sandbox());
    one.sh("touch /workspace/x /tmp/x ~/x /dev/shm/x; sleep 300 &");
    eventually("the sleep runs", || one.sleepers(300) == 1);
    assert_eq!(other.sh("ls /workspace/x /tmp/x ~/x /dev/shm/x 2>/dev/null; true"), "");
    assert_eq!(other.sleepers(300), 0);
}

fn the_guest_cannot_be_killed_or_read(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    // Nothing is signalled until PID 1 is known to be the sandbox's own.
    assert_mentions!(sandbox.sh("cat /proc/1/cmdline"), "fumehood-guest");
    sandbox.exec("for signal in $(seq 31) SEGV BUS; do kill -$signal 1; done");
    for attempt in [
        "ls /proc/1/root/",
        "cat /proc/1/environ",
        "readlink -v /proc/1/fd/0",
        "cat /proc/1/maps",
        ": >/proc/1/mem",
    ] {
        sandbox.fails(attempt);
    }
    for path in ["/proc/self/mem", "/proc/1/mem", "/proc/self/fd/4", "/proc/self/oom_score_adj"] {
        let written = mcp.try_call("write_file", sandbox.with(json!({"path": path, "content": "1000"})));
        assert!(written.is_err(), "{path}: {written:?}");
    }
    assert_eq!(sandbox.sh("echo alive"), "alive\n");
}

fn commands_cannot_gain_privileges(world: &World) {
    let script = "
import ctypes, socket
libc = ctypes.CDLL(None)
PTRACE_SEIZE, CLONE_NEWUSER, IO_URING_SETUP = 0x4206, 0x10000000, 425
print(libc.ptrace(PTRACE_SEIZE, 1, 0, 0), libc.unshare(CLONE_NEWUSER), libc.mount(b'x', b'/tmp', b'tmpfs', 0, None),
      libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120)), libc.socket(socket.AF_VSOCK, socket.SOCK_STREAM, 0))
";
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    assert_eq!(
        sandbox.call("exec", json!({"command": "python3", "stdin": script}))["stdout"],
        "-1 -1 -1 -1 -1\n"
    );
    assert_eq!(sandbox.sh("find /dev -type b"), "");
}

cases! {
    removing_home_and_project_removes_nothing_of_the_hosts,
    the_hosts_files_cannot_be_read,
    the_hosts_environment_and_descriptors_stay_outside,
    the_hosts_processes_are_out_of_sight,
    the_hosts_sockets_are_out_of_reach [Python, Namespaces],
    sandboxes_do_not_see_each_other,
    the_guest_cannot_be_killed_or_read,
    commands_cannot_gain_privileges [Python],
}
