//! The agent's work goes back and forth between a branch and the user's files, and each side's work stays its own.

use serde_json::json;

use super::branches::{REPOSITORY, to_branch};
use crate::harness::World;
use crate::{assert_mentions, cases};

fn work_that_the_user_tries_out_and_takes_out_stays(world: &World) {
    world.sh(&format!("{REPOSITORY} git tag start"));
    let mcp = world.mcp();
    let commits = ["", "git add -A; git commit -qm agent", "git commit -qam agent"];
    let trials: [&[_]; 5] = [
        &["git merge -q --squash b"],
        &["git checkout b -- ."],
        &["git checkout b -- .", "sed -i 's/agent/agent\\nuser/' f"],
        &["git merge -q --squash b", "sed -i s/5/user/ f"],
        &["git merge -q --squash b", "git commit -qm squashed", "git commit -q --amend -m reworded"],
    ];
    for (commit, trial) in commits.into_iter().flat_map(|commit| trials.map(|trial| (commit, trial))) {
        let sandbox = mcp.on_project();
        sandbox.sh(&format!("sed -i s/1/agent/ f; echo n >n; rm g; {commit}"));
        to_branch(&sandbox, "b");
        for step in trial.iter().chain(&["git reset -q --hard start"]) {
            world.sh(step);
            assert_eq!(sandbox.sh("ls; head -n1 f"), "f\nn\nagent\n", "{commit}: {trial:?} at {step}");
        }
        assert_eq!(sandbox.changed(), ["modified f", "deleted g", "added n"], "{commit}: {trial:?}");
        assert_eq!(sandbox.sh("xargs <f"), "agent 2 3 4 5 6 7 8 9\n");
        sandbox.call("destroy", json!({}));
        world.sh("git branch -qD b");
    }
}

fn the_user_can_take_merged_work_out_for_good(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f; echo n >n");
    to_branch(&sandbox, "b");
    for (step, files) in [
        ("git merge -q --squash b; git commit -qm squashed", "f\ng\nn\nagent\n"),
        ("rm n", "f\ng\nagent\n"),
        ("sed -i s/agent/1/ f; git commit -qam undone", "f\ng\n1\n"),
    ] {
        world.sh(step);
        assert_eq!(sandbox.sh("ls; head -n1 f"), files, "after {step}");
    }
    assert_eq!(sandbox.changed(), [""; 0]);

    sandbox.sh("sed -i s/1/again/ f; echo m >m");
    to_branch(&sandbox, "c");
    world.sh("git merge -q c; git revert --no-edit HEAD");
    assert_eq!(sandbox.sh("git status --short; ls; head -n1 f"), "f\ng\n1\n");

    sandbox.sh("echo last >m");
    to_branch(&sandbox, "d");
    world.sh("git branch -qD d");
    assert!(sandbox.call("destroy", json!({}))["snapshot_id"].is_string());
}

fn a_branch_keeps_work_that_is_in_the_users_folder_too(world: &World) {
    world.sh(REPOSITORY);
    let id =
        world.cli_json(&["create", "--name", "s", "--workspace", ".", "--persistent"])["sandbox_id"].take();
    let exec = |script: &str| world.cli_ok(&["exec", crate::harness::text(&id), "--", "sh", "-c", script]);
    exec("sed -i s/1/agent/ g; git commit -qam agent; sed -i s/1/agent/ f; echo n >n");
    world.cli_ok(&["apply", "s", "--branch", "b"]);
    world.cli_ok(&["apply", "s"]);
    exec("sed -i s/9/more/ f");
    world.cli_ok(&["apply", "s", "--branch", "b"]);
    let wanted = "agent 2 3 4 5 6 7 8 more n agent 2 3 4 5 6 7 8 9";
    assert_eq!(world.sh("git show b:f b:n b:g | xargs").trim(), wanted);
    world.kill_daemon();
    world.sh("git stash -qu");
    assert_eq!(exec("cat f n g | xargs"), wanted);
}

fn a_branch_names_what_it_lacks_and_what_it_has_of_the_users(world: &World) {
    world.sh(&format!("{REPOSITORY} sed -i s/1/user/ g; echo mine >todo"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f");
    sandbox.apply();
    sandbox.sh("sed -i s/9/agent/ f g; git add g todo; git commit -qm agent");
    let users = "uncommitted in the user's folder: g, todo.";
    assert_mentions!(sandbox.call("changes", json!({}))["notes"], users);
    assert_mentions!(to_branch(&sandbox, "b")["notes"], users, "wrote to the user's folder: f.");
}

fn work_that_the_user_has_under_other_ids_reverts_nothing(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f; git commit -qam agent");
    to_branch(&sandbox, "b");
    world.sh("git merge -q --squash b; git commit -qm squashed");
    sandbox.sh("sed -i s/9/more/ f; git commit -qam more");
    assert_eq!(sandbox.changed(), ["modified f"]);
    // A conflict with an edit that the user has not committed is no matter for the branch.
    world.sh("sed -i s/9/user/ f");
    assert_mentions!(sandbox.exec("true")["notes"], "conflict");
    to_branch(&sandbox, "b");
    assert_eq!(world.sh("git rev-parse b"), sandbox.sh("git rev-parse HEAD"));
}

fn work_that_is_not_checked_out_whole_is_named(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("git switch -qc one; echo one >f; git commit -qam one; git switch -q main");
    assert_mentions!(sandbox.call("changes", json!({}))["notes"], "not checked out");
    sandbox.sh("echo two >f; git commit -qam two");
    for command in ["merge", "rebase", "cherry-pick"] {
        sandbox.sh(&format!("! git {command} one 2>&1"));
        assert_mentions!(sandbox.call("changes", json!({}))["notes"], "Finish that or abort it");
        assert_mentions!(sandbox.refusal("conflict", "apply", json!({"branch": "b"})), "Finish that");
        sandbox.sh(&format!("git {command} --abort"));
    }
    assert_eq!(world.sh("git branch --list b"), "");
}

cases! {
    work_that_the_user_tries_out_and_takes_out_stays [Git],
    the_user_can_take_merged_work_out_for_good [Git],
    a_branch_keeps_work_that_is_in_the_users_folder_too [Git],
    a_branch_names_what_it_lacks_and_what_it_has_of_the_users [Git],
    work_that_the_user_has_under_other_ids_reverts_nothing [Git],
    work_that_is_not_checked_out_whole_is_named [Git],
}
