//! What each pod costs the server and the API server, from 10 to 1,000. The control plane is real. The node and the
//! guests are fakes, so no figure here has a container's start in it.

#[allow(dead_code)]
#[path = "../../tests/contract/harness/cluster/mod.rs"]
mod cluster;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use self::cluster::{Cluster, Namespace};
use crate::client::fumehood;
use crate::embedded::{daemon, daemon_figure};
use crate::{Client, timed, verdict};

const CROWDS: [usize; 3] = [10, 100, 1000];
/// The creates that are counted and timed, before each crowd is full.
const SAMPLE: usize = 9;
const IDLE: Duration = Duration::from_secs(60);
const EXECS: usize = 3000;

pub fn measure() {
    let setting = |name| std::env::var_os(format!("FUMEHOOD_TEST_{name}")).map(PathBuf::from);
    let [Some(programs), Some(registry), Some(image)] = ["KUBERNETES", "REGISTRY", "IMAGE"].map(setting)
    else {
        return println!(
            "not run: it needs FUMEHOOD_TEST_KUBERNETES, FUMEHOOD_TEST_REGISTRY and FUMEHOOD_TEST_IMAGE"
        );
    };
    // The node has a connection for each pod.
    fumehood::daemon::raise_limits();
    let namespace = Namespace::new(Cluster::start(&programs, "/no/engine".as_ref()).into());
    namespace.kubectl("delete resourcequota fumehood");
    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    fs::write(&kubeconfig, namespace.kubeconfig.to_string()).unwrap();
    let mut client = Client::start(&format!(
        "runtime = 'kubernetes'\ntemplate = {image:?}\npool.size = 0\n[kubernetes]\nregistry = {registry:?}\n\
         kubeconfig = {:?}\nruntime_class = 'scripted'\nreserve_percent = 1",
        kubeconfig.path()
    ));
    assert!(fumehood(client.state.path()).arg("doctor").output().unwrap().status.success());

    let (mut sandboxes, mut counts, mut memory) = (vec![client.create_and_exec()], Vec::new(), Vec::new());
    for crowd in CROWDS {
        while sandboxes.len() + SAMPLE < crowd {
            let batch = vec![json!({}); (crowd - SAMPLE - sandboxes.len()).min(20)];
            sandboxes
                .extend(client.call_all("create", batch).into_iter().map(|mut one| one["sandbox_id"].take()));
        }
        let mut times = Vec::new();
        let calls = calls_during(&namespace, || {
            sandboxes.extend((0..SAMPLE).map(|_| timed(&mut times, || client.create_and_exec())));
        });
        times.sort();
        memory.push(daemon_figure(client.state.path(), "RssAnon:"));
        println!(
            "up to {crowd}: {SAMPLE} creates made {calls:?}; each with its first exec {:.1?}",
            times[SAMPLE / 2]
        );
        counts.push(calls);
    }
    println!("    the same at every size: {}", verdict(counts.iter().all(|calls| *calls == counts[0])));

    let (pid, all) = (daemon(client.state.path()), sandboxes.len());
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let each = (memory[2] - memory[0]) * 1024.0 / (all - CROWDS[0]) as f64;
    println!("the daemon: {memory:.0?} MiB, so {each:.0} KiB for each sandbox; {descriptors} descriptors");
    let before = cpu_time(&pid);
    let calls = calls_during(&namespace, || std::thread::sleep(IDLE));
    println!("idle for {IDLE:?}: the calls {calls:?}, and {:?} of the daemon's CPU", cpu_time(&pid) - before);
    let watches = namespace.calls().iter().filter(|call| call.starts_with("watch")).count();
    println!(
        "    watches in all: {watches}; no polling: {}",
        verdict(calls.keys().all(|call| call == "watch pods"))
    );

    let (before, mut times) = (cpu_time(&pid), Vec::new());
    let calls = calls_during(&namespace, || {
        sandboxes.iter().cycle().take(EXECS).for_each(|sandbox| timed(&mut times, || client.exec(sandbox)));
    });
    times.sort();
    let cpu = (cpu_time(&pid) - before).div_f64(EXECS as f64);
    println!(
        "an exec among {all}: {:.2?}, with {cpu:.2?} of the daemon's CPU, and the calls {calls:?}",
        times[EXECS / 2]
    );
    sandboxes.chunks(50).for_each(|some| client.destroy_all(some));
    println!("pods left: {}", namespace.names("pods").len());
}

/// Counts the calls that are made during `work`, from the API server's own audit log.
fn calls_during(namespace: &Namespace, work: impl FnOnce()) -> BTreeMap<String, usize> {
    let (before, mut counts) = (namespace.calls().len(), BTreeMap::new());
    work();
    namespace.calls().into_iter().skip(before).for_each(|call| *counts.entry(call).or_default() += 1);
    counts
}

fn cpu_time(pid: &str) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks =
        stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2).flat_map(str::parse::<u64>);
    Duration::from_millis(10 * ticks.sum::<u64>())
}
