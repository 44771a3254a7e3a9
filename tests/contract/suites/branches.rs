use serde_json::json;

use crate::harness::{World, text};
use crate::{assert_mentions, cases};

fn a_branch_adds_objects_and_one_ref_and_runs_nothing(world: &World) {
    world.sh(
        r"git init -q; seq 9 >f; touch gone; echo '* filter=x' >.gitattributes; git add -A; git commit -qm one; sed -i s/9/uncommitted/ f
        for hook in pre-commit post-commit reference-transaction post-index-change; do printf '#!/bin/sh\ntouch ~/ran' >.git/hooks/$hook; chmod +x .git/hooks/$hook; done
        git config filter.x.clean 'touch ~/ran; cat'; git config commit.gpgSign true; git config gpg.program 'touch ~/ran'",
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
    let applied = sandbox.call("apply", request.clone());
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

    sandbox.refusal("conflict", "apply", request);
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
    a_branch_adds_objects_and_one_ref_and_runs_nothing [Git],
    a_subfolders_work_is_applied_at_its_place_in_the_repository [Git],
    a_branch_needs_a_commit_and_stays_out_of_submodules [Git],
}
