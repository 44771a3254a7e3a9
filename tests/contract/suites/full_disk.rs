//! A full disk is an ordinary state: the user can still look, apply, delete and shut down, and no work is lost.

use serde_json::{Value, json};

use super::branches::REPOSITORY;
use crate::harness::{SmallDisk, World, eventually, text};
use crate::{assert_mentions, cases};

/// Leaves a process behind that takes whatever room there is.
const KEEP_FILLING: &str = "setsid sh -c 'while :; do cat /dev/zero >>~/junk; done' >/dev/null 2>&1 &";

fn await_whole_reserve(disk: &SmallDisk<'_>) {
    eventually("the reserve is whole", || disk.reserved_megabytes() >= 63);
}

fn kept_work(disk: &SmallDisk<'_>) -> Vec<Value> {
    let snapshots: Vec<Value> = serde_json::from_value(disk.cli_json(&["ls"])["snapshots"].take()).unwrap();
    snapshots
        .into_iter()
        .filter(|one| one["kept"].is_object())
        .map(|one| one["snapshot_id"].clone())
        .collect()
}

/// The disk is filled again before each call, so that no call lives on the room that an earlier one has left.
fn the_user_can_still_tidy_up(disk: &SmallDisk<'_>) {
    for name in ["one", "two"] {
        disk.cli_ok(&["create", "--name", name, "--workspace", "."]);
        let work =
            format!("echo {name} >f; git commit -qam {name}; echo new >n; head -c 200K /dev/zero >~/junk");
        disk.cli_ok(&["exec", name, "--", &work]);
    }
    disk.cli_ok(&["snapshot", "one", "--name", "early"]);
    await_whole_reserve(disk);
    let when_full = |arguments: &[&str]| {
        disk.fill();
        disk.cli_ok(arguments)
    };
    disk.fill();
    for refused in [&["create"][..], &["snapshot", "one"]] {
        assert_mentions!(
            disk.cli_err(refused),
            "is full, so nothing was done",
            "fumehood exec SANDBOX -- rm"
        );
    }
    assert_mentions!(when_full(&["ls"]), "one", "two", "early");
    when_full(&["exec", "one", "--", "rm g ~/junk"]);
    assert_mentions!(when_full(&["changes", "one"]), "+one", "+new");
    when_full(&["apply", "one"]);
    assert_eq!(disk.sh("cat f n; ls"), "one\nnew\nf\nn\n");
    when_full(&["undo"]);
    assert_eq!(disk.sh("git status --short --ignored"), "");
    when_full(&["destroy", "one"]);
    when_full(&["destroy", "--snapshot", "early"]);
    when_full(&["gc"]);
    when_full(&["shutdown"]);
    disk.fill();
    let [one, two] = kept_work(disk).try_into().unwrap();
    when_full(&["apply", text(&two)]);
    assert_eq!(disk.sh("cat f"), "two\n");

    disk.sh("rm ~/filler");
    let mcp = disk.mcp();
    assert_eq!(mcp.create(json!({"from_snapshot": one})).sh("git log -1 --format=%s"), "one\n");
    await_whole_reserve(disk);
    disk.cli_ok(&["audit", "verify"]);
}

fn the_user_can_still_tidy_up_on_tmpfs(world: &World) {
    world.sh(REPOSITORY);
    the_user_can_still_tidy_up(&SmallDisk::tmpfs(world));
}

fn the_user_can_still_tidy_up_on_ext4(world: &World) {
    world.sh(REPOSITORY);
    the_user_can_still_tidy_up(&SmallDisk::ext4(world));
}

fn an_agent_that_keeps_filling_the_disk_leaves_the_user_room(world: &World) {
    world.write("f", "old\n");
    let disk = SmallDisk::tmpfs(world);
    let mcp = disk.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo work >f");
    await_whole_reserve(&disk);
    let fill = || mcp.try_call("exec", sandbox.with(json!({"command": KEEP_FILLING})));
    let refusal = (0..40).find_map(|_| {
        let refusal = fill().err().filter(|error| error.contains("is full, so nothing was done"));
        eventually("the disk is full", || refusal.is_some() || disk.free_megabytes() == 0);
        refusal
    });
    assert_mentions!(refusal.expect("the agent's share runs out"), "unavailable: ", "ask the user");
    assert!(disk.reserved_megabytes() >= 48);

    disk.cli_ok(&["apply", &sandbox.id]);
    assert_eq!(disk.sh("cat f"), "work\n");
    assert!(fill().is_err());
    disk.cli_ok(&["exec", &sandbox.id, "--", "rm ~/junk"]);
    await_whole_reserve(&disk);
    assert_eq!(sandbox.sh("echo more >f; cat f"), "more\n");
}

fn a_command_that_keeps_writing_is_killed_before_it_takes_the_users_room(world: &World) {
    let disk = SmallDisk::tmpfs(world);
    for name in ["quiet", "writer"] {
        disk.cli_ok(&["create", "--name", name, "--workspace", "."]);
    }
    let mcp = disk.mcp();
    let quiet = crate::harness::Sandbox::called(&mcp, "quiet");
    quiet.call("exec", json!({"command": "sleep 600", "background": true}));
    await_whole_reserve(&disk);
    disk.cli_ok(&["exec", "writer", "--", &format!("echo work >f; {KEEP_FILLING}")]);
    eventually("the disk is full", || disk.free_megabytes() == 0);
    disk.cli_ok(&["apply", "writer"]);
    assert_eq!(disk.sh("cat f"), "work\n");
    eventually("the loan is back", || disk.reserved_megabytes() >= 56);
    assert_eq!(quiet.sleepers(600), 1);
    assert_mentions!(crate::harness::Sandbox::called(&mcp, "writer").exec("rm ~/junk")["notes"], "full disk");
}

fn work_is_kept_when_its_client_goes_or_it_expires_on_a_full_disk(world: &World) {
    let disk = SmallDisk::tmpfs(world);
    let (leaving, staying) = (disk.mcp(), disk.mcp());
    let idle = staying.create(json!({"workspace": ".", "ttl_seconds": 5}));
    leaving.on_project().sh("head -c 3M /dev/urandom >left");
    idle.sh("head -c 3M /dev/urandom >expired");
    await_whole_reserve(&disk);
    let await_ends = |count: &str| {
        let script = r#"grep -c '"event":"ended"' $STATE/audit/current.jsonl || true"#;
        eventually("the end is on record", || disk.sh(script).trim() == count);
    };
    disk.fill();
    drop(leaving);
    await_ends("1");
    disk.fill();
    await_ends("2");
    disk.sh("rm ~/filler; ! grep '\"event\":\"lost\"' $STATE/audit/current.jsonl");
    kept_work(&disk).iter().for_each(|kept| drop(disk.cli_ok(&["apply", text(kept)])));
    assert_eq!(disk.sh("cat left expired | wc -c"), format!("{}\n", 6 << 20));
}

/// Closing the gap that it leaves in the store would take more room than the reserve lends.
fn a_large_snapshot_can_be_destroyed_on_a_full_disk(world: &World) {
    let disk = SmallDisk::tmpfs(world);
    let mcp = disk.mcp();
    let sandbox = mcp.sandbox();
    let [_, sum] = ["first", "second"].map(|name| {
        let sum = sandbox.sh("head -c 30M /dev/urandom >noise; cksum noise");
        sandbox.call("snapshot", json!({"name": name}));
        sum
    });
    disk.cli_ok(&["shutdown"]);
    eventually("the sandbox's files have gone", || {
        disk.sh("find $STATE/trash -mindepth 1 -prune").is_empty()
    });
    disk.fill();
    disk.cli_ok(&["destroy", "--snapshot", "first"]);
    await_whole_reserve(&disk);
    assert!(disk.free_megabytes() >= 25);
    disk.sh("rm ~/filler");
    assert_eq!(disk.mcp().create(json!({"from_snapshot": "second"})).sh("cksum noise"), sum);
}

fn an_apply_that_does_not_fit_says_what_to_do_and_writes_nothing(world: &World) {
    let disk = SmallDisk::tmpfs(world);
    disk.cli_ok(&["create", "--name", "dev", "--workspace", ".", "--persistent"]);
    disk.cli_ok(&["exec", "dev", "--", "echo work >f; head -c 20M /dev/urandom >big"]);
    disk.cli_ok(&["shutdown"]);
    disk.fill();
    assert_mentions!(disk.cli_err(&["apply", "dev"]), "No space left on device", "Free some room");
    assert_eq!(disk.sh("ls -A"), "");
    disk.cli_ok(&["exec", "dev", "--", "rm big"]);
    disk.cli_ok(&["apply", "dev"]);
    assert_eq!(disk.sh("ls -A; cat f"), "f\nwork\n");
}

fn with_no_reserve_left_calls_fail_with_the_cause_and_shutdown_ends(world: &World) {
    let disk = SmallDisk::tmpfs(world);
    disk.cli_ok(&["create", "--name", "dev", "--workspace", ".", "--persistent"]);
    disk.cli_ok(&["exec", "dev", "--", "echo work >f; head -c 4M /dev/urandom >big"]);
    await_whole_reserve(&disk);
    disk.fill();
    disk.sh("truncate -s 0 $STATE/reserve; ! cat /dev/zero 2>/dev/null >>~/filler");
    assert_mentions!(disk.cli_err(&["apply", "dev"]), "No space left on device", "Free some room");
    disk.cli_ok(&["shutdown"]);
    assert_eq!(world.daemon(), None);
    disk.sh("rm ~/filler");
    assert_eq!(disk.cli_ok(&["exec", "dev", "--", "cat f"]), "work\n");
    disk.cli_ok(&["audit", "verify"]);
}

cases! {
    the_user_can_still_tidy_up_on_tmpfs [Git],
    the_user_can_still_tidy_up_on_ext4 [Git, LoopDevice],
    an_agent_that_keeps_filling_the_disk_leaves_the_user_room,
    a_command_that_keeps_writing_is_killed_before_it_takes_the_users_room,
    work_is_kept_when_its_client_goes_or_it_expires_on_a_full_disk,
    a_large_snapshot_can_be_destroyed_on_a_full_disk,
    an_apply_that_does_not_fit_says_what_to_do_and_writes_nothing,
    with_no_reserve_left_calls_fail_with_the_cause_and_shutdown_ends,
}
