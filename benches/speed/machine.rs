//! Interpreters, snapshots and forks, on the embedded runtime.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Client, Comparison, WARM_UP, run, timed, verdict};

const FORKS: usize = 20;
const ROUNDS: usize = 5;
/// 5,000 files of 100 KB, of which half is random.
const FILL: &str = "
import os
for number in range(5000):
    os.makedirs(f'd{number % 100}', exist_ok=True)
    open(f'd{number % 100}/f{number}', 'wb').write(os.urandom(50_000).hex().encode())
";

pub fn measure() {
    code();
    let (mut snapshots, mut cold, mut warm) =
        (Comparison::default(), Comparison::default(), Comparison::default());
    let mut disk = [0.0; 3];
    for _ in 0..ROUNDS {
        let mut client = Client::start("runtime = 'embedded'");
        let (state, sandbox) =
            (client.state.path().to_owned(), client.call("create", json!({}))["sandbox_id"].take());
        client.call("run_code", json!({"sandbox_id": sandbox, "code": FILL}));
        rest();
        timed(&mut snapshots.theirs, || snapshot(&mut client, &sandbox, "first"));
        client.call("exec", json!({"sandbox_id": sandbox, "command": "echo more >>d1/f1"}));
        rest();
        timed(&mut snapshots.ours, || snapshot(&mut client, &sandbox, "second"));

        let (files, copy) = (state.join("sandboxes").join(sandbox.as_str().unwrap()), state.join("copy"));
        for (comparison, place) in [(&mut cold, 0), (&mut warm, 1)] {
            let before = megabytes(&state);
            let forks = timed(&mut comparison.ours, || client.fork("second", FORKS));
            disk[place] = megabytes(&state) - before;
            client.destroy_all(&forks);
            rest();
            timed(&mut comparison.theirs, || run(&format!("cp -a {} {}", files.display(), copy.display())));
            disk[2] = megabytes(&copy);
            run(&format!("rm -r {}", copy.display()));
        }
    }
    snapshots.report("a second snapshot of 500 MB, after a change to one file", "the first", 0.1);
    for (comparison, used, what) in [(cold, disk[0], "its first 20 forks"), (warm, disk[1], "20 more")] {
        comparison.report(what, "one cp -a", 1.0);
        println!("    {used:.0} MB of disk, against {:.0} MB: {}", disk[2], verdict(used < disk[2]));
    }
}

fn code() {
    let (mut client, mut comparison) = (Client::start("runtime = 'embedded'"), Comparison::default());
    let sandbox = client.call("create", json!({}))["sandbox_id"].take();
    for _ in 0..WARM_UP + 300 {
        timed(&mut comparison.ours, || {
            assert_eq!(
                client.call("run_code", json!({"sandbox_id": sandbox, "code": "1 + 1"}))["result"],
                "2"
            )
        });
        timed(&mut comparison.theirs, || run("python3 -c pass"));
    }
    comparison.report("a warm run_code", "python3 -c pass", 1.0);
}

fn snapshot(client: &mut Client, sandbox: &Value, name: &str) {
    client.call("snapshot", json!({"sandbox_id": sandbox, "name": name}));
}

/// Waits, so that neither side pays for the other's writes.
fn rest() {
    std::thread::sleep(Duration::from_secs(1));
    run("sync");
}

fn megabytes(folder: &Path) -> f64 {
    rest();
    let said = std::process::Command::new("du").arg("-sk").arg(folder).output().unwrap().stdout;
    String::from_utf8(said).unwrap().split('\t').next().unwrap().parse::<f64>().unwrap() / 1024.0
}
