use serde_json::{Value, json};

use crate::harness::{Sandbox, World, text};
use crate::{assert_mentions, cases};

/// A repository on `main` with the files `f` and `g`, of nine lines each.
pub const REPOSITORY: &str =
    "git init -qb main; git config user.name User; git config user.email user@example.com
    seq 9 >f; seq 9 >g; git add -A; git commit -qm one\n";

#[track_caller]
pub fn to_branch(sandbox: &Sandbox<'_>, name: &str) -> Value {
    sandbox.call("apply", json!({"branch": name}))
}

/// Applies to a branch with the user's approval, and returns what the user was shown.
#[track_caller]
pub fn to_branch_approved(world: &World, sandbox: &Sandbox<'_>, name: &str) -> String {
    sandbox.refusal("approval_pending", "apply", json!({"branch": name}));
    let shown = world.answer("approve");
    assert_eq!(to_branch(sandbox, name)["conflicts"], json!([]));
    shown
}

#[track_caller]
pub fn subjects(sandbox: &Sandbox<'_>) -> Vec<String> {
    let listed = sandbox.call("changes", json!({}));
    listed["commits"].as_array().unwrap().iter().map(|commit| text(&commit["subject"]).into()).collect()
}

fn commits_come_back_as_they_are_and_uncommitted_work_follows(world: &World) {
    world.sh(&format!("{REPOSITORY} sed -i s/9/uncommitted/ g"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh(
        "git switch -qc side; echo s >s; git add s; git commit -qm side --author 'Ada <ada@example.com>' --date '2001-02-03 04:05:06 +0700'
        git switch -q main; git mv f h; git commit -qm 'rename' -m 'with a body'; git merge -q --no-edit side
        git update-index --add --cacheinfo 160000,1111111111111111111111111111111111111111,sub; mkdir sub; git commit -qm pointer
        sed -i s/1/agent/ g; echo new >new; rm s",
    );
    assert_eq!(subjects(&sandbox), ["rename", "side", "Merge branch 'side'", "pointer"]);
    world.sh("echo later >later; git add later; git commit -qm later");
    assert_mentions!(
        to_branch_approved(world, &sandbox, "agent"),
        "adds the commit",
        "pointer",
        "dependencies"
    );
    assert_eq!(
        world.sh("git fsck --strict --no-dangling; git rev-parse agent^"),
        sandbox.sh("git rev-parse HEAD")
    );
    assert_eq!(world.sh("git show --name-status --format= agent"), "M\tg\nA\tnew\nD\ts\n");
    assert_eq!(
        world.sh("git show agent:g | xargs"),
        "agent 2 3 4 5 6 7 8 9\n",
        "the user's own edit stays out"
    );
    assert!(subjects(&sandbox).is_empty());
    assert_eq!(sandbox.call("destroy", json!({})).get("snapshot_id"), None);
}

fn a_second_round_moves_the_branch_and_a_rewrite_asks(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let log = || world.sh("git log --format=%s main..b");
    for line in 1..=2 {
        sandbox.sh(&format!("echo {line} >>f"));
        to_branch(&sandbox, "b");
    }
    assert_eq!(log(), "Apply a sandbox's changes\n".repeat(2));
    assert_mentions!(to_branch(&sandbox, "b")["notes"], "has this work already");
    for subject in ["first", "second"] {
        sandbox.sh(&format!("echo {subject} >>f; git commit -qam {subject}"));
        to_branch(&sandbox, "b");
    }
    assert_eq!(log(), "second\nfirst\n");

    sandbox.sh("git commit -q --amend -m amended");
    assert_mentions!(
        to_branch_approved(world, &sandbox, "b"),
        "rewriting the branch",
        "removes the commit",
        "second"
    );
    assert_eq!(log(), "amended\nfirst\n");
    world.cli_ok(&["undo"]);
    assert_eq!((log(), subjects(&sandbox)), ("second\nfirst\n".into(), vec!["amended".to_owned()]));

    world.sh("git switch -q b");
    assert_mentions!(sandbox.refusal("conflict", "apply", json!({"branch": "b"})), "is checked out");
    assert_mentions!(sandbox.refusal("conflict", "apply", json!({"branch": "main"})), "that no apply made");
    let other = mcp.on_project();
    world.sh("git switch -q main");
    other.sh("echo other >>g");
    to_branch(&other, "b");
    sandbox.sh("git reset -q --hard HEAD@{1}; echo more >>f; git commit -qam more");
    assert_mentions!(
        to_branch_approved(world, &sandbox, "b"),
        "removes the commit",
        "Apply a sandbox's changes"
    );
}

fn the_users_commits_on_the_branch_reach_the_sandbox(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo a >>f; git commit -qam agent");
    to_branch(&sandbox, "b");
    world.sh("git switch -q b; echo review >>g; git commit -qam review; git switch -q main");
    assert_mentions!(to_branch(&sandbox, "b")["notes"], "has this work already");
    assert_mentions!(sandbox.exec("echo b >>f; git commit -qam more")["notes"], "host/b");
    sandbox.sh("git rebase -q host/b");
    to_branch(&sandbox, "b");
    assert_eq!(world.sh("git log --format=%s main..b"), "more\nreview\nagent\n");
}

fn flags_cover_every_commit(world: &World) {
    world.sh(REPOSITORY);
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo 'touch x' >Makefile; git add -A; git commit -qm \"$(printf 'add\\033[2J')\"; git rm -q Makefile; git commit -qm remove");
    let listed = sandbox.call("changes", json!({}));
    assert_eq!((&listed["files"], &listed["commits"][0]["flagged"]), (&json!([]), &json!(["Makefile"])));
    let printed = world.cli_ok(&["changes", &sandbox.id]);
    assert!(printed.contains("[runs_on_host] Makefile") && !printed.contains('\x1b'), "{printed}");
    assert_mentions!(sandbox.apply()["notes"], "2 commits", "`branch`");
    assert_mentions!(to_branch_approved(world, &sandbox, "b"), "Makefile", "touch x");

    sandbox.sh("git commit -q --allow-empty -m late");
    sandbox.refusal("conflict", "apply", json!({"branch": "b", "digest": listed["digest"]}));
    sandbox.sh(
        "ln -s /etc/passwd link; git add link; git commit -qm link; git rm -q link; git commit -qm unlink",
    );
    assert_mentions!(
        sandbox.refusal("denied", "apply", json!({"branch": "b"})),
        "link",
        "out of the commits"
    );
}

fn malformed_and_borrowed_objects_are_refused(world: &World) {
    world.sh(&format!("{REPOSITORY} echo TOKEN=Zx81kQp02mWn55 >.env; git add .env; git commit -qm env"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let start = sandbox.sh("git rev-parse HEAD");
    let tree_of = |entry: &str| format!("printf \"{entry}\\n\" | git mktree --missing");
    let nested = "tree=$(git rev-parse HEAD^^{tree}); for level in $(seq 9); do
        tree=$(for name in 0 1 2 3 4 5 6 7 8 9; do printf '040000 tree %s\\t%s\\n' $tree $name; done | git mktree); done; echo $tree";
    for (tree, code, cause) in [
        (tree_of("100644 blob $(git rev-parse HEAD:f)\\t.GIT"), "invalid_argument", "hasDotgit"),
        (
            tree_of("100644 blob $(git rev-parse HEAD:.env)\\tpublic"),
            "denied",
            "which the sandbox does not have",
        ),
        (nested.into(), "limit_exceeded", "over 1000000 files"),
    ] {
        sandbox.sh(&format!(
            "git update-ref HEAD {start} git update-ref HEAD $(git commit-tree -p HEAD -m bad $({tree}))"
        ));
        assert_mentions!(sandbox.refusal(code, "apply", json!({"branch": "b"})), cause);
    }
    assert_eq!(world.sh("git fsck --strict; git branch --list b"), "");
}

fn commits_outlive_their_sandbox(world: &World) {
    world.sh(&format!("{REPOSITORY} echo '*.log' >.gitignore; git add -A; git commit -qm ignore"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo x | tee forced.log staged.log other.log gone; git add -f forced.log gone; git commit -qm forced; git add -f staged.log; rm gone");
    assert_eq!(sandbox.changed(), ["added forced.log unignores", "added staged.log unignores"]);
    let tip = sandbox.sh("git rev-parse HEAD");
    let id = sandbox.call("destroy", json!({}))["snapshot_id"].clone();

    let again = mcp.create(json!({"from_snapshot": id}));
    assert_eq!(again.sh("git rev-parse HEAD; git status --short"), format!("{tip} D gone\n"));
    let kept = Sandbox::called(&mcp, text(&id));
    assert_eq!(subjects(&kept), ["forced"]);
    to_branch_approved(world, &kept, "b");
    assert_eq!(
        world.sh("git rev-parse b^; git show --no-renames --name-status --format= b"),
        format!("{tip}D\tgone\nA\tstaged.log\n")
    );

    world.sh("git commit -q --allow-empty -m later");
    assert_eq!(mcp.create(json!({"from_snapshot": id})).sh("git rev-parse --branches='kept/*'"), tip);
    let run = world.cli(&["run", "--apply", "--", "sh", "-c", "echo run >>f; git commit -qam run"]);
    assert_mentions!(String::from_utf8(run.stderr).unwrap(), "commits are kept", "--branch");
}

fn a_subfolders_commits_go_both_ways(world: &World) {
    world.sh(&format!("{REPOSITORY} mkdir app; seq 9 | tee app/a >app/b; git add -A; git commit -qm app"));
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "app"}));
    world.sh("echo u | tee -a f >>app/b; git commit -qam early");
    assert_eq!(sandbox.sh("git status --short; git log -1 --format=%s"), "early\n");
    for subject in ["first", "second"] {
        sandbox.sh(&format!("echo {subject} >>a; git commit -qam {subject}"));
        to_branch(&sandbox, "b");
    }
    assert_eq!(
        world.sh("git log --format=%s main..b; git diff --name-only main b"),
        "second\nfirst\napp/a\n"
    );
    world.sh("echo u | tee -a f >>app/b; git commit -qam late");
    sandbox.sh("git rebase -q host/main");
    to_branch_approved(world, &sandbox, "b");
    assert_eq!(
        world.sh("git fsck --strict --no-dangling; git log --format=%s -3 b; git diff --name-only main b"),
        "second\nfirst\nlate\napp/a\n"
    );
}

fn commits_come_back_in_every_shape_of_repository(world: &World) {
    let clone = "git init -qb main ../origin; (cd ../origin; seq 9 >f; git add f; git commit -qm one; git commit -q --allow-empty -m two; git config uploadpack.allowFilter true); git clone -q";
    let shapes = [
        "git init -qb main".into(),
        "git init -qb main --object-format=sha256".into(),
        "git init -qb main --ref-format=reftable || git init -qb main".into(),
        format!("{clone} --depth 1 file://$PWD/../origin ."),
        format!("{clone} --filter=blob:none file://$PWD/../origin ."),
        format!(
            "{clone} ../origin ../first; rmdir $PWD; git -C $OLDPWD/$name/first worktree add -q $PWD; cd $PWD"
        ),
    ];
    let mcp = world.mcp();
    for (number, shape) in shapes.iter().enumerate() {
        let folder = format!("{number}/work");
        let on_host =
            |script: &str| world.sh(&format!("name={number}; mkdir -p {folder}; cd {folder}; {script}"));
        on_host(&format!("{shape}; git config user.name User; git config user.email user@example.com"));
        let sandbox = mcp.create(json!({"workspace": folder}));
        on_host("echo u >u; git add u; git commit -qm user");
        sandbox.sh("test -z \"$(git status --short)\" && echo a >a && git add a && git commit -qm agent && echo b >b");
        to_branch(&sandbox, "b");
        assert_eq!(
            on_host("git fsck --no-dangling; git rev-parse b^ b^^"),
            sandbox.sh("git rev-parse HEAD HEAD^"),
            "{shape}"
        );
    }
}

fn a_branch_adds_objects_and_one_ref_and_runs_no_hook(world: &World) {
    world.sh(
        r"git init -q; seq 9 >f; touch gone; git add -A; git commit -qm one; sed -i s/9/uncommitted/ f
        for hook in pre-commit post-commit reference-transaction post-index-change; do printf '#!/bin/sh\ntouch ~/ran' >.git/hooks/$hook; chmod +x .git/hooks/$hook; done",
    );
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh(r#"sed -i s/1/agent/ f; rm gone; mkdir d; echo 1 >'d/"a b'; chmod +x d/*"#);
    let outside_objects = |inventory: String| {
        Vec::from_iter(
            inventory
                .lines()
                .filter(|line| !line.contains(".git/objects") && !line.contains("heads/agent"))
                .map(str::to_owned),
        )
    };
    let (before, request) = (outside_objects(world.inventory()), json!({"branch": "agent/fix"}));
    sandbox.refusal("approval_pending", "apply", request.clone());
    assert_mentions!(world.answer("approve"), "agent/fix", "executable");
    let applied = sandbox.call("apply", request);
    assert_eq!(outside_objects(world.inventory()), before);
    assert!(!world.home.join("ran").exists());
    assert_eq!(
        world.sh("git rev-parse agent/fix; git fsck --strict --no-dangling").trim(),
        text(&applied["commit"])
    );
    assert_eq!(
        world.sh("git show agent/fix:f | xargs; git diff --summary HEAD agent/fix"),
        "agent 2 3 4 5 6 7 8 9\n create mode 100755 \"d/\\\"a b\"\n delete mode 100644 gone\n"
    );

    sandbox.refusal("invalid_argument", "apply", json!({"branch": "../x"}));
    assert_eq!(sandbox.call("destroy", json!({})).get("snapshot_id"), None, "the work is on the branch");
    world.cli_ok(&["undo"]);
    assert_eq!(world.sh("git branch --list 'agent/*'"), "");
}

fn a_subfolders_work_is_applied_at_its_place_in_the_repository(world: &World) {
    world.sh("git init -q; mkdir app; echo 1 >app/f; git add -A; git commit -qm one; echo untracked >app/u");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "app"}));
    sandbox.sh("echo 2 | tee -a f u");
    assert_mentions!(sandbox.call("apply", json!({"branch": "b"}))["notes"], "committed whole: u.");
    assert_eq!(world.sh("git show b:app/f b:app/u"), "1\n2\nuntracked\n2\n");
    world.write("../patch", world.cli(&["changes", &sandbox.id, "--patch"]).stdout);
    assert_eq!(world.sh("cd app; git apply ~/patch; cat f"), "1\n2\n");
}

fn a_branch_needs_a_commit_and_stays_out_of_submodules(world: &World) {
    world.sh("mkdir plain; git init -q unborn; git init -q outer; cd outer; git init -q sub; git -C sub commit -q --allow-empty -m s; git add sub 2>&1; git commit -qm one");
    let (mcp, request) = (world.mcp(), json!({"branch": "b"}));
    let [plain, unborn, outer] =
        ["plain", "unborn", "outer"].map(|folder| mcp.create(json!({"workspace": folder})));
    for sandbox in [&plain, &unborn, &outer] {
        sandbox.sh("mkdir -p sub; touch sub/f");
    }
    assert_mentions!(plain.refusal("invalid_argument", "apply", request.clone()), "no git repository");
    assert_mentions!(unborn.refusal("invalid_argument", "apply", request.clone()), "no commit");
    assert_mentions!(outer.call("apply", request)["conflicts"], "submodule");
}

cases! {
    commits_come_back_as_they_are_and_uncommitted_work_follows [Git],
    a_second_round_moves_the_branch_and_a_rewrite_asks [Git],
    the_users_commits_on_the_branch_reach_the_sandbox [Git],
    flags_cover_every_commit [Git],
    malformed_and_borrowed_objects_are_refused [Git],
    commits_outlive_their_sandbox [Git],
    a_subfolders_commits_go_both_ways [Git],
    commits_come_back_in_every_shape_of_repository [Git],
    a_branch_adds_objects_and_one_ref_and_runs_no_hook [Git],
    a_subfolders_work_is_applied_at_its_place_in_the_repository [Git],
    a_branch_needs_a_commit_and_stays_out_of_submodules [Git],
}
