//! What must hold after any fault.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::workload::{LIST_FILES, STEPS, Step, Workload, open_store};
use crate::harness::{Mcp, Sandbox, processes, text};

/// How long the shims may take to remove what ended sandboxes have left.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(20);

/// Prints whatever the state folder has besides its history, its caches and its empty folders.
const LIST_STRAYS: &str = r"cd ~/.local/state/fumehood
    find . -mindepth 1 \( -path ./etc -o -path ./images -o -path ./histories -o -path ./engines -o -path ./clusters \) -prune \
        -o -type d ! -path './*/*' -o -type d -name v1 -o -path './state.db*' -o -path './daemon.lo*' -o -path ./reserve -o -path ./guest \
        -o -path './audit/*.json*' -o -path './recordings/v1/*.jsonl' -o -path './applies/v1/*.undo' -o -print -prune 2>&1 || true";

/// Returns a script that prints each of the promised steps up to `last` whose work the files lack.
fn list_missing_files(workload: &Workload<'_>, last: Step) -> String {
    let promised = STEPS.into_iter().filter(|&step| step <= last && workload.has_acknowledged(step));
    String::from_iter(
        promised.map(|step| format!("{{ {}; }} 2>/dev/null || echo {step:?}\n", step.condition())),
    )
}

/// As [`list_missing_files`], with the commit too.
fn list_missing_work(workload: &Workload<'_>, last: Step) -> String {
    let has_commit = Step::Commit <= last && workload.has_acknowledged(Step::Commit);
    let commit =
        if has_commit { "git log --all --format=%s | grep -qx agent || echo the commit" } else { "true" };
    list_missing_files(workload, last) + commit
}

/// If the agent's sandbox still answers, it must have all of the work. It is then destroyed, which must keep that work.
pub fn check_live_sandbox(workload: &mut Workload<'_>) {
    workload.note_machines();
    let Some(mcp) = workload.mcp.take() else { return };
    // A call would resume a sandbox that has ended, and so hide whether its work is kept.
    let listed = mcp.try_call("list", json!({})).unwrap_or_default();
    if listed["sandboxes"][0]["state"] != "running" {
        return;
    }
    let check = json!({"sandbox_id": "dev", "command": list_missing_work(workload, workload.last_promised)});
    if let Ok(result) = mcp.try_call("exec", check) {
        workload.story.push(format!("the sandbox is live: {result}"));
        assert_eq!(result["stdout"], "", "the live sandbox lacks work");
        // A sandbox whose shim was killed as it started may end by itself first.
        let destroyed = mcp.try_call("destroy", json!({"sandbox_id": "dev"}));
        workload.story.push(format!("it was destroyed: {destroyed:?}"));
    }
}

pub fn check(mut workload: Workload<'_>) {
    check_live_sandbox(&mut workload);
    let world = workload.world;
    // The sandboxes that only check the work need no spares.
    world.configure("pool.size = 0");
    let listed = world.cli_json(&["ls"]);
    workload.story.push(format!("ls: {} {}", listed["sandboxes"], listed["snapshots"]));
    check_folder(&workload);
    let mcp = world.mcp();
    check_kept_work(&workload, &mcp, listed["snapshots"].as_array().unwrap());
    workload.note_machines();
    destroy_all(&mcp);
    drop(mcp);
    world.cli_ok(&["shutdown"]);
    check_for_orphans(&workload);
    world.cli_ok(&["audit", "verify"]);
    // The daemon may well complain of a fault.
    let log = world.state.join("daemon.log");
    assert!(!fs::read_to_string(&log).unwrap().contains("panicked"), "the daemon has panicked");
    fs::write(log, "").unwrap();
}

fn check_folder(workload: &Workload<'_>) {
    let Workload { folder_before: before, folder_after: after, failure, .. } = workload;
    let wrote_nothing = failure.contains("nothing was written") || failure.contains("nothing was done");
    let allowed = match (workload.begun, workload.begun == workload.acknowledged) {
        (Some(Step::Apply), true) => vec![after],
        (Some(Step::Apply), false) if wrote_nothing => vec![before],
        (Some(Step::Undo), false) if wrote_nothing => vec![after],
        (Some(Step::Apply | Step::Undo), false) => vec![before, after],
        _ => vec![before],
    };
    let found = workload.world.sh(LIST_FILES);
    assert!(allowed.contains(&&found), "the user's folder is\n{found}and not one of {allowed:?}");
}

fn check_kept_work(workload: &Workload<'_>, mcp: &Mcp, snapshots: &[Value]) {
    let world = workload.world;
    if workload.has_acknowledged(Step::Snapshot) {
        let fork = mcp.create(json!({"from_snapshot": "taken"}));
        assert_eq!(fork.sh(&list_missing_work(workload, Step::Snapshot)), "", "the snapshot lacks work");
    }
    let last = workload.last_promised;
    if last < Step::Write || !workload.has_acknowledged(Step::Write) {
        return;
    }
    // The latest is listed last, and is the one that a user would take.
    let kept = snapshots.iter().rfind(|one| one["kept"].is_object()).expect("some work is kept");
    let restored = mcp.create(json!({"from_snapshot": kept["snapshot_id"]}));
    assert_eq!(restored.sh(&list_missing_work(workload, last)), "", "the kept work lacks these steps");
    // A sandbox that is kept whole has no expiry, and cannot be applied.
    if kept["kept_until"].is_string() {
        world.cli_ok(&["apply", text(&kept["snapshot_id"])]);
        assert_eq!(world.sh(&list_missing_files(workload, last)), "", "the applied work lacks these steps");
    }
}

fn destroy_all(mcp: &Mcp) {
    for sandbox in mcp.call("list", json!({}))["sandboxes"].as_array().unwrap() {
        Sandbox::called(mcp, text(&sandbox["sandbox_id"])).call("destroy", json!({}));
    }
    for snapshot in mcp.call("list", json!({}))["snapshots"].as_array().unwrap() {
        mcp.call("destroy", json!({"snapshot_id": snapshot["snapshot_id"]}));
    }
}

fn check_for_orphans(workload: &Workload<'_>) {
    let started = Instant::now();
    while let orphans @ [_, ..] = &orphans(workload)[..] {
        assert!(started.elapsed() < REMOVAL_TIMEOUT, "these are orphaned: {orphans:#?}");
        std::thread::sleep(Duration::from_millis(50));
    }
    let query = "SELECT (SELECT integrity_check FROM pragma_integrity_check)
        || coalesce((SELECT group_concat(' ' || kind) FROM snapshots WHERE kind != 'recording'), '')
        || iif(EXISTS (SELECT 1 FROM chunks WHERE hash NOT IN (SELECT hash FROM uses)), ' chunks', '')";
    let found: String = open_store(workload.world).query_row(query, [], |row| row.get(0)).unwrap();
    assert_eq!(found, "ok", "the store is damaged, or has orphans");
}

fn orphans(workload: &Workload<'_>) -> Vec<String> {
    let world = workload.world;
    let in_project =
        "find . -name '.fumehood-*' -o -name '*.before-fumehood' -o -name 'tmp_*' -o -name '*.lock'";
    let files = world.sh(&format!("{in_project}; {LIST_STRAYS}"));
    let log = fs::read_to_string(world.state.join("audit/current.jsonl")).unwrap();
    let is_ours = |cgroup: &&str| {
        cgroup.rsplit('-').next().is_some_and(|id| workload.machines.contains(id) || log.contains(id))
    };
    let cgroups = world.sh("find /sys/fs/cgroup -type d -name 'fumehood-sb_*' 2>/dev/null || true");
    // A shim writes to the daemon's log, a sandbox has mounts from the state folder, and an apply names its record.
    let state = world.state.to_str().unwrap();
    let is_left = |pid: &_| {
        let mentions =
            |file| fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|all| all.contains(state));
        mentions("cmdline")
            || mentions("mountinfo")
            || fs::read_link(format!("/proc/{pid}/fd/2")).is_ok_and(|file| file.starts_with(state))
    };
    let processes = processes().filter(is_left).map(|pid| format!("process {pid}"));
    let found = files.lines().chain(cgroups.lines().filter(is_ours)).map(str::to_owned);
    found.chain(processes).chain(world.machines()).collect()
}
