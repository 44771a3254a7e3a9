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
    assert_mentions!(
        result["notes"],
        "git rebase --autostash host/main",
        "has committed their changes to these files"
    );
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
    assert_eq!(sandbox.changed(), ["modified f", "modified g"]);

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

fn a_file_that_becomes_a_folder_does_not_block_a_rebase(world: &World) {
    world.sh(&format!("{REPOSITORY} mkdir -p d/e; echo x >d/e/x; git add d; git commit -qm two"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f; git commit -qam agent");
    world.sh("rm -r g d; mkdir -p g/h; echo z >g/h/z; echo file >d");
    sandbox.sh("test -f d -a -f g/h/z");
    world.sh("git add -A; git commit -qm swap");
    assert_eq!(sandbox.sh("git status --short; git rebase -q host/main; cat d g/h/z"), "file\nz\n");
    assert_eq!(sandbox.changed(), ["modified f"]);
}

fn a_submodule_moves_along_with_the_users(world: &World) {
    world.sh(&format!(
        "{REPOSITORY} git clone -q . ../inner; git -c protocol.file.allow=always submodule -q add ../inner m; git commit -qm two"
    ));
    let mcp = world.mcp();
    let [moving, rebasing] = [mcp.on_project(), mcp.on_project()];
    rebasing.sh("echo a >a; git add a; git commit -qm agent");
    let pointer = "git rev-parse HEAD:m";
    for step in [
        "echo 10 >>m/f; git -C m commit -qam inner; git commit -qam bump",
        "git checkout -q HEAD^ -- m; git commit -qm back; git submodule -q update",
    ] {
        world.sh(step);
        rebasing.sh("git rebase -q host/main");
        for sandbox in [&moving, &rebasing] {
            let script = format!("git status --short; git -C m fsck --no-dangling; {pointer}; cat m/f");
            assert_eq!(sandbox.sh(&script), world.sh(&format!("{pointer}; cat m/f")), "after {step}");
        }
    }
    assert_eq!((moving.changed(), rebasing.changed()), (Vec::new(), vec!["added a".to_owned()]));
}

fn a_shallow_clone_stays_whole(world: &World) {
    world.sh(&format!(
        r#"mkdir ../far; cd ../far; {REPOSITORY} git branch side; for n in 2 3; do echo $n >f; git commit -qam $n; done
        git clone -q --depth 1 "file://$PWD" "$OLDPWD""#
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    for (far, near) in [
        ("for n in 4 5; do echo $n >f; git commit -qam $n; done", "--depth 1"),
        (
            "git switch -q side; echo s >g; git commit -qam side; git switch -q main; git merge -q side",
            "--unshallow",
        ),
    ] {
        world.sh(&format!("(cd ../far; {far}); git fetch -q {near}; git reset -q --hard origin/main"));
        let script = "git fsck --no-dangling; git log -p >/dev/null; git status --short; git rev-parse HEAD";
        assert_eq!(sandbox.sh(script), world.sh("git rev-parse HEAD"), "after {near}");
    }
}

fn a_branch_with_other_settings_stays_outside(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo a >a; git add a; git commit -qm agent");
    to_branch(&sandbox, "b");
    for step in [
        r#"git switch -q b; echo 'workspace.exclude = ["private"]' >.fumehood.toml; echo Zx81 >private; git add private; git commit -qm one"#,
        "git add -A; git commit -qm two",
        "git switch -q main",
    ] {
        world.sh(step);
        assert_mentions!(sandbox.exec("true")["notes"], "the project's settings differ there");
    }
    world.sh("git merge -q b");
    let script =
        "git log -1 --format=%s host/main; git cat-file --batch-all-objects --batch | grep -ac Zx81 || true";
    assert_eq!(sandbox.sh(script), "two\n0\n");
}

fn kept_commits_on_a_commit_that_has_gone_leave_the_repository_whole(world: &World) {
    world.sh(&format!("{REPOSITORY} git commit -q --allow-empty -m two"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo a >a; git add a; git commit -qm agent");
    let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
    world.sh("git commit -q --allow-empty --amend -m amended");
    let restored = mcp.create(json!({"from_snapshot": kept}));
    assert_mentions!(restored.created["warnings"], "only their files are here");
    assert_eq!(restored.sh("git fsck 2>&1; git log --all >/dev/null; git status --short"), "?? a\n");
    mcp.call("apply", json!({"sandbox_id": kept, "branch": "b"}));
    assert_eq!(world.sh("git log --format=%s b"), "agent\ntwo\none\n");
}

cases! {
    a_file_that_becomes_a_folder_does_not_block_a_rebase [Git],
    a_submodule_moves_along_with_the_users [Git],
    a_shallow_clone_stays_whole [Git],
    a_branch_with_other_settings_stays_outside [Git],
    kept_commits_on_a_commit_that_has_gone_leave_the_repository_whole [Git],
    a_sandbox_without_commits_moves_along [Git],
    a_sandbox_with_commits_can_rebase [Git],
    work_that_the_user_commits_or_takes_back_stays_in_the_sandbox [Git],
    another_checkout_changes_nothing_and_a_plain_apply_waits [Git],
    new_commits_bring_no_secret [Git],
    a_fork_and_a_restarted_sandbox_go_on_following [Git],
}
