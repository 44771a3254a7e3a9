//! A sandbox follows the user's edits and commits, and not their other checkouts.

use serde_json::json;

use super::branches::{REPOSITORY, subjects, to_branch, to_branch_approved};
use crate::harness::{World, text};
use crate::{assert_mentions, cases};

fn a_sandbox_without_commits_moves_along(world: &World) {
    world.sh(&format!("{REPOSITORY} sed -i s/1/staged/ g; git add g"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f; echo a >a; git add a");
    for step in [
        "sed -i s/9/user/ f g; git commit -qam two",
        "mkdir d; echo u >d/u; git add d; git commit -q --amend -m amended",
        "git reset -q --hard HEAD^",
    ] {
        let head = world.sh(&format!("{step}; git rev-parse HEAD"));
        assert_eq!(
            sandbox.sh("git rev-parse HEAD; git status --short; git diff --numstat f"),
            format!("{head}A  a\n M f\n1\t1\tf\n")
        );
        assert_eq!(sandbox.changed(), ["added a", "modified f"]);
    }
    sandbox.apply();
    world.sh("git add -A; git commit -qm applied");
    assert_eq!(sandbox.sh("git status --short; git log -1 --format=%s"), "applied\n");
}

fn a_sandbox_with_commits_can_rebase(world: &World) {
    world.sh(&format!("{REPOSITORY} git clone -q . ../other; git remote add origin ../other; git fetch -q; git branch -qu origin/main"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("git switch -qc work; sed -i s/1/agent/ f; git commit -qam agent");
    world.sh("sed -i s/9/user/ f; echo u >u");
    assert_eq!(sandbox.sh("git status --short"), " M f\n?? u\n");
    world.sh("git add -A; git commit -qm user; git -C ../other pull -q; cd ../other; git rm -q g; git commit -qm pulled; cd -; git pull -q");
    let result = sandbox.exec("git status --short; ls");
    assert_eq!(result["stdout"], "f\ng\n");
    assert_mentions!(result["notes"], "git rebase host/main", "has committed their changes to these files");
    assert_eq!(sandbox.changed(), ["modified f"]);

    world.sh("sed -i s/5/dirty/ f");
    assert_eq!(sandbox.sh("xargs <f"), "agent 2 3 4 dirty 6 7 8 9\n");
    world.sh("git checkout -q f");
    assert_eq!(sandbox.sh("git rev-parse main origin/main host/main | uniq"), world.sh("git rev-parse HEAD"));
    sandbox.sh("git rebase -q main");
    assert_eq!(sandbox.sh("git status --short; ls; xargs <f"), "f\nu\nagent 2 3 4 5 6 7 8 user\n");
    assert_eq!(
        (sandbox.changed(), subjects(&sandbox)),
        (vec!["modified f".to_owned()], vec!["agent".to_owned()])
    );
    to_branch(&sandbox, "b");
    assert_eq!(world.sh("git rev-parse b b^"), sandbox.sh("git rev-parse HEAD main"));

    world.sh("echo v >u; git commit -qa --amend -m amended");
    let advice = text(&sandbox.exec("true")["notes"][0]).split('`').nth(1).unwrap().to_owned();
    assert_eq!(
        sandbox.sh(&format!("{advice} >/dev/null; git status --short; git log -3 --format=%s")),
        "agent\namended\nuser\n"
    );
    to_branch_approved(world, &sandbox, "b");
    assert_eq!(sandbox.call("destroy", json!({})).get("snapshot_id"), None);
}

fn work_that_the_user_commits_or_takes_back_stays_in_the_sandbox(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f; git commit -qam agent; sed -i s/1/draft/ g");
    to_branch(&sandbox, "b");
    sandbox.sh("sed -i s/draft/final/ g");
    for step in ["git switch -q b", "git switch -q main", "git merge -q b", "git reset -q --hard ORIG_HEAD"] {
        world.sh(step);
        assert_eq!(
            sandbox.sh("head -qn1 f g; git log --format=%s | grep -c agent"),
            "agent\nfinal\n1\n",
            "after {step}"
        );
    }
    assert_eq!(sandbox.changed(), ["modified f reverts", "modified g"]);

    sandbox.refusal("approval_pending", "apply", json!({}));
    world.answer("approve");
    sandbox.apply();
    world.sh("git commit -qm squashed f; sed -i s/9/later/ f");
    assert_eq!(sandbox.sh("xargs <f"), "agent 2 3 4 5 6 7 8 later\n");
}

fn another_checkout_changes_nothing_and_a_plain_apply_waits(world: &World) {
    world.sh(&format!(
        r#"{REPOSITORY} git switch -qc other; echo other >f; git rm -q g; printf '[[rules]]\ntool = "exec"\naction = "deny"\n' >.fumehood.toml; git add -A; git commit -qm other
        git switch -q main; echo '# main' >.fumehood.toml; git add -A; git commit -qm two; git commit -q --allow-empty -m three"#
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let files = sandbox.sh("sed -i s/1/agent/ f; cat f g");
    for (leave, place, come_back) in [
        ("git switch -q other", "on the branch `other`", "git switch -q main"),
        ("git switch -q --detach other", "on a detached HEAD", "git switch -q main"),
        ("git merge other || true", "in a merge", "git merge --abort"),
        ("git rebase other 2>&1 || true", "in a rebase", "git rebase --abort"),
        ("git bisect start HEAD HEAD~2", "in a bisect", "git bisect reset 2>&1"),
    ] {
        world.sh(leave);
        let result = sandbox.exec("cat f g");
        assert_eq!(result["stdout"], files, "after {leave}");
        assert_mentions!(result["notes"], place);
        assert_eq!(sandbox.exec("true").get("notes"), None);
        assert_eq!(sandbox.changed(), ["modified f"]);
        assert_mentions!(sandbox.refusal("conflict", "apply", json!({})), "the user is", "`branch`");
        to_branch(&sandbox, "b");
        assert_eq!(
            world.sh(&format!("git rev-parse b^; {come_back} >/dev/null; git branch -qD b")).lines().next(),
            sandbox.sh("git rev-parse HEAD").lines().next()
        );
    }
    world.sh("git branch -m main renamed; sed -i s/9/user/ g");
    assert_eq!(sandbox.sh("tail -n1 g"), "user\n");
    assert_eq!(sandbox.apply()["applied"], json!(["f"]));
}

fn new_commits_bring_no_secret(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let [moving, rebasing] = [mcp.on_project(), mcp.on_project()];
    rebasing.sh("echo a >a; git add a; git commit -qm agent");
    world.sh("echo TOKEN=Zx81kQp02mWn55 >.env; git add .env; git commit -qm env; git commit -q --allow-empty -m later");
    rebasing.sh("git rebase -q host/main");
    for sandbox in [&moving, &rebasing] {
        let script =
            "git status --short; test ! -e .env && git fsck --no-dangling && git log -p | grep -c withholds
            git cat-file --batch-all-objects --batch | grep -ac Zx81 || true";
        assert_eq!(sandbox.sh(script), "1\n0\n");
    }
}

fn a_fork_and_a_restarted_sandbox_go_on_following(world: &World) {
    world.sh(REPOSITORY);
    let id = world.cli_json(&["create", "--workspace", ".", "--persistent"])["sandbox_id"].clone();
    let exec = |id: &str, script: &str| world.cli_ok(&["exec", id, "--", "sh", "-c", script]);
    exec(text(&id), "sed -i s/1/agent/ f");
    let snapshot = world.cli_json(&["snapshot", text(&id)])["snapshot_id"].clone();
    world.kill_daemon();
    world.sh("sed -i s/9/user/ g; git commit -qam user");
    let fork = world.cli_json(&["create", "--from-snapshot", text(&snapshot)])["sandbox_id"].clone();
    for id in [&id, &fork] {
        assert_eq!(exec(text(id), "git log -1 --format=%s; git status --short"), "user\n M f");
    }
}

cases! {
    a_sandbox_without_commits_moves_along [Git],
    a_sandbox_with_commits_can_rebase [Git],
    work_that_the_user_commits_or_takes_back_stays_in_the_sandbox [Git],
    another_checkout_changes_nothing_and_a_plain_apply_waits [Git],
    new_commits_bring_no_secret [Git],
    a_fork_and_a_restarted_sandbox_go_on_following [Git],
}
