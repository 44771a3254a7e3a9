//! The limits of a user who has no cgroup. No attempt takes more than 400 MB if its limit does not hold.

use serde_json::{Value, json};

use crate::assert_mentions;
use crate::harness::{Mcp, Sandbox, World, binary};

const PRELUDE: &str = "
import ctypes, mmap, os, subprocess, threading, time
libc, MB = ctypes.CDLL(None), 1 << 20
libc.shmat.restype = ctypes.c_void_p
def fill(memory):
    for at in range(0, len(memory), 4096): memory[at] = 1
    return memory
def in_child(work):
    child = os.fork()
    if child == 0:
        work()
        os._exit(0)
    return child
def memfd(megabytes):
    file = os.memfd_create('held')
    for _ in range(megabytes): os.write(file, bytes(MB))
    return file
def segment(megabytes):
    at = ctypes.c_void_p(libc.shmat(libc.shmget(0, megabytes * MB, 0o600), None, 0))
    ctypes.memset(at, 1, megabytes * MB)
    libc.shmdt(at)
";

/// A client whose daemon finds no cgroups, because a mount namespace of its own covers them.
fn client(world: &World) -> Mcp {
    let as_user =
        ["--map-current-user", "--keep-caps"].into_iter().filter(|_| !rustix::process::geteuid().is_root());
    let cover = "mount -t tmpfs -o ro none /sys/fs/cgroup && exec setpriv --inh-caps=-all --ambient-caps=-all \"$0\" mcp";
    Mcp::start(world.command("unshare").args(as_user).args(["--mount", "sh", "-c", cover]).arg(binary()))
}

fn run(sandbox: &Sandbox<'_>, script: &str) -> Value {
    sandbox.call("exec", json!({"command": "python3", "stdin": format!("{PRELUDE}{script}")}))
}

pub fn without_a_cgroup_every_kind_of_memory_counts(world: &World) {
    let mcp = client(world);
    for attempt in [
        "held = fill(bytearray(400 * MB))",
        "for _ in range(20): in_child(lambda: (fill(bytearray(20 * MB)), time.sleep(5)))\nassert os.wait()[1] == 0",
        "held = fill(mmap.mmap(-1, 400 * MB))",
        "held = mmap.mmap(-1, 400 * MB)\nfor n in range(40): os.waitpid(in_child(lambda: fill(memoryview(held)[n * 10 * MB:][:10 * MB])), 0)",
        "held = [memfd(20) for _ in range(20)]",
        "libc.prctl(4, 0); held = memfd(400)",
        "for _ in range(20): segment(20)",
        "open('/dev/shm/held', 'wb').writelines([bytes(MB)] * 30); held = fill(bytearray(40 * MB))",
        "threading.Thread(target=lambda: (time.sleep(0.2), fill(bytearray(400 * MB)), time.sleep(5), os._exit(0))).start(); libc.pthread_exit(0)",
    ] {
        let sandbox = mcp.create(json!({"memory_mb": 64}));
        assert_eq!(sandbox.created["limits"]["memory_mb"], 64);
        let result = run(&sandbox, &format!("{attempt}\ntime.sleep(5)"));
        assert!(result["notes"].to_string().contains("memory limit of 64 MB"), "{attempt}: {result}");
        assert_eq!(sandbox.sh("cat /sys/fs/cgroup/memory/memory.limit_in_bytes"), "67108864\n");
        let detached = sandbox.sh("sleep 0.3; awk '{ sum += $15 } END { print sum + 0 }' /proc/sysvipc/shm");
        assert!(detached.trim().parse::<u64>().unwrap() < 64 << 20, "{attempt}: {detached}");
        sandbox.call("destroy", json!({}));
    }
}

pub fn without_a_cgroup_memory_that_is_shared_or_only_reserved_is_not_held_against_it(world: &World) {
    let mcp = client(world);
    let sandbox = mcp.create(json!({"memory_mb": 128}));
    for work in [
        "held = fill(bytearray(70 * MB))\nfor _ in range(8): in_child(lambda: time.sleep(1))\ntime.sleep(1)",
        "held = fill(bytearray(80 * MB))\nfor _ in range(500): subprocess.run('true')",
        "held = mmap.mmap(-1, 64 << 30, mmap.MAP_PRIVATE, prot=0); time.sleep(0.5)",
        "file = memfd(70); os.truncate(file, 1 << 30); held = fill(mmap.mmap(file, 70 * MB)); in_child(lambda: time.sleep(1)); os.wait()",
        "open('large', 'wb').writelines([bytes(MB)] * 200); file = open('large'); sum(mmap.mmap(file.fileno(), 0, prot=1)[::4096]); time.sleep(0.5)",
    ] {
        let result = run(&sandbox, work);
        assert_eq!((&result["exit_code"], result.get("notes")), (&json!(0), None), "{work}: {result}");
    }
}

pub fn without_a_cgroup_processes_and_cores_are_limited(world: &World) {
    let mcp = client(world);
    let sandbox = mcp.create(json!({"cpus": 1, "pids": 16}));
    assert_eq!(sandbox.created["limits"]["cpus"], 1.0);
    let cores = run(&sandbox, "os.sched_setaffinity(0, range(1024)); print(len(os.sched_getaffinity(0)))");
    assert_eq!(cores["stdout"], "1\n");
    let forks = run(&sandbox, "for _ in range(40): in_child(lambda: time.sleep(1))");
    assert_mentions!(forks["stderr"], "Resource temporarily unavailable");
    assert_mentions!(mcp.create(json!({"cpus": 0.5})).created["warnings"], "rounded up to whole cores");
}
