use serde_json::json;

use crate::harness::{Mcp, Sandbox, World};
use crate::{assert_mentions, cases};

/// With what the user was shown.
fn mounted<'a>(world: &World, mcp: &'a Mcp) -> (Sandbox<'a>, String) {
    let request = json!({"workspace": ".", "workspace_mode": "mount"});
    mcp.refusal("approval_pending", "create", request.clone());
    let shown = world.answer("approve");
    (mcp.create(request), shown)
}

fn a_mount_asks_and_then_writes_directly_except_where_flagged(world: &World) {
    world.sh("git init -q; mkdir -p a/.vscode; echo .env >.gitignore; echo 1 | tee f .env Makefile package.json a/.vscode/tasks.json");
    let mcp = world.mcp();
    let (sandbox, shown) = mounted(world, &mcp);
    assert_mentions!(shown, "work directly", "reveals `.env`");
    sandbox.sh("echo 2 >f; mkdir d; touch d/new; git status");
    assert_eq!(world.sh("cat f; stat -c %u d/new"), world.sh("echo 2; id -u"));
    let before = world.inventory();
    for write in [
        "echo x >Makefile",
        "rm package.json",
        "touch a/.vscode/new",
        "touch .git/hooks/pre-commit",
        "git config a.b c",
        "mv .git g",
    ] {
        sandbox.fails(write);
    }
    assert_eq!(world.inventory(), before);
    assert_eq!(sandbox.changed(), ["added d/new", "modified f"]);
    sandbox.refusal("invalid_argument", "apply", json!({}));
    sandbox.call("destroy", json!({}));
    assert_eq!(world.inventory(), before, "the folder is not the sandbox's to clean up");
    mcp.refusal("approval_pending", "create", json!({"workspace": ".", "workspace_mode": "mount"}));
}

fn new_flagged_files_are_reported(world: &World) {
    let mcp = world.mcp();
    let (sandbox, _) = mounted(world, &mcp);
    assert_eq!(sandbox.exec("touch plain").get("notes"), None);
    assert_mentions!(
        sandbox.exec("mkdir -p .husky d/.git; touch .husky/pre-commit .envrc")["notes"],
        ".husky/pre-commit",
        ".envrc",
        "d/.git"
    );
    assert_eq!(world.events("flagged").len(), 1);
}

fn no_mount_where_nothing_may_be_applied_or_guarded(world: &World) {
    let mcp = world.mcp();
    mcp.refusal(
        "unavailable",
        "create",
        json!({"workspace": ".", "workspace_mode": "mount", "runtime": "docker"}),
    );
    mcp.refusal("denied", "create", json!({"workspace": "~", "workspace_mode": "mount"}));
    world.configure("workspace.apply = 'never'");
    mcp.refusal("denied", "create", json!({"workspace": ".", "workspace_mode": "mount"}));
}

fn a_flagged_file_is_never_left_unguarded(world: &World) {
    world.sh("mkdir -p a/b; echo 1 >a/b/Makefile");
    let mcp = world.mcp();
    let (sandbox, _) = mounted(world, &mcp);
    ["mv a old", "mv a/b a/old"].iter().for_each(|write| drop(sandbox.exec(write)));
    sandbox.fails("mkdir -p a/b; echo evil >a/b/Makefile");
    world.sh("sed -i s/1/2/ a/b/Makefile");
    assert_mentions!(
        sandbox.refusal("unavailable", "exec", json!({"command": "echo evil >a/b/Makefile"})),
        "a/b/Makefile",
        "replaced"
    );
    assert_eq!(world.read("a/b/Makefile"), "2\n");
}

cases! {
    a_flagged_file_is_never_left_unguarded,
    a_mount_asks_and_then_writes_directly_except_where_flagged [Git],
    new_flagged_files_are_reported,
    no_mount_where_nothing_may_be_applied_or_guarded,
}
