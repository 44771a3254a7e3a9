use std::process::Command;

use serde_json::{Value, json};

use crate::client::fumehood;
use crate::{Client, Comparison, timed};

const FORKS: usize = 20;
const MEMORY_MB: u64 = 256;

pub fn measure() {
    let Ok(program) = std::env::var("FUMEHOOD_TEST_FIRECRACKER") else {
        return println!("not run: it needs KVM, and FUMEHOOD_TEST_FIRECRACKER");
    };
    let image = std::env::var("FUMEHOOD_TEST_IMAGE").unwrap_or_else(|_| "base".into());
    let limits = format!("limits = {{ cpus = 1, memory_mb = {MEMORY_MB} }}");
    let mut client =
        Client::start(&format!("runtime = 'firecracker'\ntemplate = '{image}'\npool.size = 0\n{limits}"));
    let kernel = std::env::var("FUMEHOOD_TEST_KERNEL").map(|kernel| format!("--kernel={kernel}"));
    let mut build = fumehood(client.state.path());
    assert!(
        build.args(["template", "build", "--runtime=firecracker"]).args(kernel).status().unwrap().success()
    );
    let boot = bare_boot(&program, &client);

    Comparison::of_creates(30, crate::ROUND_PAUSE, &mut client, &boot, || ()).report(
        "restore and first exec",
        "a bare boot",
        1.0,
    );

    let mut comparison = Comparison::default();
    // No booted template has these limits yet.
    for pids in 100..108 {
        let sandbox =
            timed(&mut comparison.ours, || client.call("create", json!({"pids": pids}))["sandbox_id"].take());
        client.call("destroy", json!({"sandbox_id": sandbox}));
        timed(&mut comparison.theirs, &boot);
    }
    comparison.report("a template's first create, which boots and saves it", "a bare boot", None);

    let (mut comparison, original) = (Comparison::default(), client.create_and_exec());
    client.call("snapshot", json!({"sandbox_id": original, "kind": "machine", "name": "origin"}));
    for _ in 0..5 {
        let forks = timed(&mut comparison.ours, || {
            let forks = client.fork("origin", FORKS);
            client.call_all("exec", forks.iter().map(|id| json!({"sandbox_id": id, "command": "true"})));
            forks
        });
        client.destroy_all(&forks);
        timed(&mut comparison.theirs, || {
            std::thread::scope(|scope| (0..FORKS).for_each(|_| drop(scope.spawn(&boot))))
        });
    }
    comparison.report("20 forks at once, and an exec in each", "20 bare boots at once", 1.0);
}

/// Firecracker alone, with the same kernel and memory. The kernel finds no root to mount, which ends it.
fn bare_boot(program: &str, client: &Client) -> impl Fn() + Sync + use<> {
    let state = client.state.path();
    let machine: Value = json!({
        "boot-source": {
            "kernel_image_path": state.join("images/v1/kernel/vmlinux"),
            "boot_args": "console=ttyS0 quiet panic=-1 reboot=k pci=off swiotlb=noforce i8042.noaux i8042.nomux \
                          i8042.dumbkbd cryptomgr.notests raid=noautodetect",
        },
        "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MB + MEMORY_MB / 32 + 128},
        "drives": [],
    });
    let (program, config) = (program.to_owned(), state.join("bare.json"));
    std::fs::write(&config, machine.to_string()).unwrap();
    move || {
        let output =
            Command::new(&program).args(["--no-api", "--config-file"]).arg(&config).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("Unable to mount root fs"), "{output:?}");
    }
}
