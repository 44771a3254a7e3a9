//! A sandbox's unapplied work is saved as it goes, and is kept if the sandbox or the daemon is killed.

use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::branches::REPOSITORY;
use crate::harness::{Sandbox, World, eventually, text};
use crate::{assert_mentions, cases};

fn store(world: &World) -> rusqlite::Connection {
    let store = rusqlite::Connection::open(world.state.join("state.db")).unwrap();
    store.busy_timeout(Duration::from_secs(10)).unwrap();
    store
}

/// Waits until the store has these autosaves and no others, each given by its count of files.
fn await_autosaves(world: &World, files: &str) {
    let query = "SELECT coalesce(group_concat(resident ->> 'files'), '') FROM snapshots WHERE kind = 'autosave' AND complete";
    let found = || store(world).query_row(query, [], |row| row.get::<_, String>(0)).unwrap();
    eventually("the work is saved", || found() == files);
}

/// Leaves only the autosave, as a runtime without folders does.
fn kill_daemon_and_lose_the_files(world: &World) {
    world.sh("rm ~/.local/state/fumehood/sandboxes/*/keep");
    world.kill_daemon();
}

fn only_snapshot(world: &World) -> Value {
    let [snapshot]: [Value; 1] = serde_json::from_value(world.cli_json(&["ls"])["snapshots"].take()).unwrap();
    snapshot
}

fn edits_commits_branches_tags_and_stashes_outlast_a_killed_daemon(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"name": "dev", "workspace": "."}));
    let show = "git for-each-ref refs/heads refs/tags; git stash list --format=%H; git status --short; cat f g n; git fsck --no-dangling";
    let before = sandbox.sh(&format!(
        "git switch -qc side; echo side >f; git commit -qam side; git commit -q --allow-empty -m tagged; git tag -am one v1; git reset -q HEAD^
        git switch -q main; for n in 1 2; do echo stash $n >g; git stash -q; done
        echo one >f; git commit -qam one; echo edit >g; echo new >n; {show}"
    ));
    await_autosaves(world, "3");
    let first = sandbox.listed()["sandbox_id"].clone();
    assert_eq!(world.cli_json(&["ls"])["snapshots"], json!([]));
    kill_daemon_and_lose_the_files(world);
    drop(mcp);

    let snapshot = only_snapshot(world);
    let id = text(&snapshot["snapshot_id"]);
    assert_eq!(
        snapshot["kept"],
        json!({"sandbox_id": first, "sandbox_name": "dev", "agent": snapshot["kept"]["agent"].as_str().unwrap(), "branch": "main", "whole": false, "files": 3, "commits": 1, "other_refs": 4})
    );
    assert!(text(&snapshot["kept_until"]) > text(&snapshot["created_at"]));
    assert_eq!(world.events("kept")[0]["snapshot"], id);
    assert_mentions!(world.cli_ok(&["ls"]), "UNAPPLIED WORK", "No snapshots.");
    assert_mentions!(world.cli_err(&["changes", "dev"]), id, "from_snapshot");
    let mcp = world.mcp();
    assert_mentions!(Sandbox::called(&mcp, id).call("changes", json!({}))["notes"], "stashes");
    assert_eq!(mcp.create(json!({"name": "dev", "from_snapshot": id})).sh(show), before);
}

fn work_outlasts_a_killed_guest_and_a_logout(world: &World) {
    for (round, is_logout) in [false, true].into_iter().enumerate() {
        let id = world.cli_json(&["create", "--workspace", "."])["sandbox_id"].take();
        world.cli_ok(&["exec", text(&id), "--", &format!("echo work >file-{round}")]);
        await_autosaves(world, "1");
        let [shim, guest] = world.shim_and_guest(text(&id)).unwrap();
        let daemon = world.daemon().unwrap();
        if is_logout {
            // The others end with the shim.
            for process in [shim, guest, daemon] {
                kill_process(process, Signal::TERM).ok();
            }
            eventually("it has ended", || world.daemon() != Some(daemon));
        } else {
            kill_process(guest, Signal::KILL).unwrap();
            await_autosaves(world, "");
        }
        let kept = only_snapshot(world)["snapshot_id"].take();
        world.cli_ok(&["apply", text(&kept)]);
        assert_eq!(world.read(&format!("file-{round}")), "work\n");
        world.mcp().call("destroy", json!({"snapshot_id": kept}));
    }
}

fn a_guest_that_dies_at_any_moment_of_a_stop_leaves_its_work_once(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    for delay in 0..30 {
        let sandbox = mcp.on_project();
        sandbox.sh("echo work >f");
        let [_, guest] = world.shim_and_guest(text(&sandbox.listed()["sandbox_id"])).unwrap();
        let call = mcp.begin_call("destroy", sandbox.with(json!({})));
        std::thread::sleep(Duration::from_micros(delay * delay * 50));
        kill_process(guest, Signal::KILL).ok();
        let named =
            mcp.finish_call(call).ok().and_then(|mut result| result.as_object_mut()?.remove("snapshot_id"));
        let kept = only_snapshot(world)["snapshot_id"].take();
        assert!(named.is_none_or(|named| named == kept));
        assert_eq!(Sandbox::called(&mcp, text(&kept)).changed(), ["modified f"]);
        mcp.call("destroy", json!({"snapshot_id": kept}));
    }
}

fn what_a_running_command_writes_is_saved_and_applied_work_is_not(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.call("exec", json!({"command": "touch a; sleep 2; touch b; sleep 600", "background": true}));
    await_autosaves(world, "2");
    sandbox.call("apply", json!({"paths": ["a"]}));
    await_autosaves(world, "1");
    let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
    await_autosaves(world, "");
    assert_eq!(only_snapshot(world)["snapshot_id"], kept);
}

fn a_linked_worktree_or_a_tag_is_kept_whole_whatever_gc_is_told(world: &World) {
    world.sh(&format!(
        "{REPOSITORY} echo mine >f; git stash -q; git tag -am old old $(git commit-tree -m old HEAD^{{tree}}); printf 'trees\\ndist\\n' >.gitignore"
    ));
    let mcp = world.mcp();
    let idle = mcp.on_project();
    idle.sh("git switch -qc other; git tag here; git gc -q");
    assert_eq!(idle.call("destroy", json!({})).get("snapshot_id"), None);
    for (work, check) in [
        ("echo edit >f; git stash -q", "git show stash:f"),
        ("git worktree add -q trees/one; echo edit >trees/one/f", "cat trees/one/f"),
        (
            "git switch -q --detach; echo edit >f; git commit -qam one; git tag v1; git switch -q main",
            "git show v1:f",
        ),
    ] {
        let sandbox = mcp.on_project();
        sandbox.sh(&format!("{work}; git gc -q; git config user.name Agent; mkdir dist; touch dist/app"));
        let destroyed = sandbox.call("destroy", json!({}));
        assert_mentions!(destroyed["notes"], "the whole sandbox is kept", "git ignores them: dist");
        world.cli_ok(&["gc", "--older-than", "0"]);
        assert_eq!(mcp.create(json!({"from_snapshot": destroyed["snapshot_id"]})).sh(check), "edit\n");
    }
}

fn a_call_beside_destroy_fails_or_has_its_file_kept(world: &World) {
    let mcp = world.mcp();
    for delay in 0..12 {
        let sandbox = mcp.on_project();
        sandbox.sh("touch first");
        let call = mcp
            .begin_call("exec", sandbox.with(json!({"command": format!("sleep 0.0{delay:02}; touch last")})));
        std::thread::sleep(Duration::from_millis(4));
        let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
        if mcp.finish_call(call).is_ok_and(|result| result["exit_code"] == 0) {
            assert_eq!(Sandbox::called(&mcp, text(&kept)).changed(), ["added first", "added last"]);
        }
    }
}

fn a_damaged_record_or_project_file_blocks_nothing_else(world: &World) {
    world.cli_ok(&["create", "--name", "damaged", "--persistent"]);
    world.cli_ok(&["shutdown"]);
    store(world).execute("UPDATE snapshots SET resident = '{' WHERE kind = 'checkpoint'", []).unwrap();
    assert_eq!(world.cli_json(&["ls"])["sandboxes"], json!([]));
    assert_eq!(world.sh("ls ~/.local/state/fumehood/persistent/v1 | wc -l"), "1\n");

    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"name": "dev", "workspace": "."}));
    sandbox.sh("echo 'no toml' >.fumehood.toml");
    sandbox.refusal("approval_pending", "apply", json!({}));
    world.answer("approve");
    sandbox.apply();
    world.cli_ok(&["undo"]);
    assert_eq!((world.sh("ls -A"), sandbox.changed().len()), (String::new(), 1));
    let log = world.state.join("daemon.log");
    assert_mentions!(std::fs::read_to_string(&log).unwrap(), "is damaged");
    std::fs::write(log, "").unwrap();
}

fn list_hides_expired_work_and_deletes_nothing(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("touch a");
    let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
    let set_expiry = |year| {
        store(world).execute(
            "UPDATE snapshots SET expires_at = ? || '-01-01T00:00:00Z' WHERE kind = 'rescued'",
            [year],
        )
    };
    set_expiry("2000").unwrap();
    assert_eq!(mcp.call("list", json!({}))["snapshots"], json!([]));
    assert_eq!(set_expiry("2001").unwrap(), 1);
    assert_eq!(world.cli_json(&["gc"])["removed"], json!([kept]));
}

fn kept_work_follows_a_renamed_folder_and_no_other(world: &World) {
    world.sh(REPOSITORY);
    world.cli_ok(&["create", "--name", "s", "--workspace", "."]);
    world.cli_ok(&["exec", "s", "--", "echo one >f; git commit -qam one; echo edit >g"]);
    let kept = world.cli_json(&["destroy", "s"])["snapshot_id"].take();
    let (program, kept) = (crate::harness::binary(), text(&kept));
    let script = format!(
        "mv ../project ../renamed; mkdir ../project; cd ../renamed
        {0} apply {kept} --branch b >/dev/null; {0} apply {kept} >/dev/null 2>&1; cat f g; git log --format=%s -1 b^; ls -A ../project",
        program.display()
    );
    assert_eq!(world.sh(&script), "one\nedit\none\n");
}

fn a_save_in_the_middle_of_a_rebase_says_so_and_has_a_worktrees_commits(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let id = mcp.on_project().sh(
        "git worktree add -q --detach /tmp/tree; git -C /tmp/tree commit -q --allow-empty -m far; git -C /tmp/tree rev-parse HEAD
        echo one >f; git commit -qam one; git switch -qc side HEAD^; echo two >f; git commit -qam two; ! git rebase main >/dev/null 2>&1; touch n",
    );
    await_autosaves(world, "2");
    kill_daemon_and_lose_the_files(world);
    drop(mcp);
    let kept = only_snapshot(world)["snapshot_id"].take();
    assert_mentions!(world.cli_err(&["apply", text(&kept), "--branch", "b"]), "in the middle of a rebase");
    assert_eq!(world.mcp().create(json!({"from_snapshot": kept})).sh("git rev-parse kept/worktree-tree"), id);
}

cases! {
    a_save_in_the_middle_of_a_rebase_says_so_and_has_a_worktrees_commits [Git],
    kept_work_follows_a_renamed_folder_and_no_other [Git],
    edits_commits_branches_tags_and_stashes_outlast_a_killed_daemon [Git],
    work_outlasts_a_killed_guest_and_a_logout,
    a_guest_that_dies_at_any_moment_of_a_stop_leaves_its_work_once [Git],
    what_a_running_command_writes_is_saved_and_applied_work_is_not,
    a_linked_worktree_or_a_tag_is_kept_whole_whatever_gc_is_told [Git],
    a_call_beside_destroy_fails_or_has_its_file_kept,
    a_damaged_record_or_project_file_blocks_nothing_else,
    list_hides_expired_work_and_deletes_nothing,
}
