use serde_json::json;

use crate::harness::World;
use crate::{assert_mentions, cases};

const TREE: &str = r"(find . -mindepth 1 -printf '%p %y %l\n' -type f -perm -u+x -print; find . -type f -exec cksum {} +) | LC_ALL=C sort";

fn every_kind_of_host_edit_arrives_before_the_next_call(world: &World) {
    world.sh("mkdir -p src/deep old; for f in a b c src/deep/d old/e; do echo $f >$f; done; ln -s a link");
    let mcp = world.mcp();
    let (sandbox, other) = (mcp.on_project(), mcp.on_project());
    let edits = [
        "echo A >a; echo B >b.tmp; mv b.tmp b; chmod +x c",
        "touch -r a stamp; echo Z >a; touch -r stamp a",
        "mv src lib; rm -r old; mkdir -p new/empty; ln -sf b link",
        "echo again >lib/deep/d; rm c; mkdir c; echo in >c/f",
        "rm -r lib; echo file >lib; head -c 3000000 /dev/urandom >big",
    ];
    for edit in edits {
        world.sh(edit);
        assert_eq!(sandbox.sh(TREE), world.sh(TREE), "{edit}");
    }
    assert_eq!(other.call("read_file", json!({"path": "lib"}))["content"], "file\n");
    assert_eq!(other.sh(TREE), world.sh(TREE));
    assert_eq!(sandbox.changed(), [""; 0]);
    assert_mentions!(world.events("synced")[0]["paths"], "\"a\"");
}

fn what_a_copy_leaves_out_never_comes_in_later(world: &World) {
    world.sh("echo '*.log' >.gitignore; echo 1 >notes");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    world.configure("[workspace]\nexclude = ['private']");
    world
        .sh("mkdir private .ssh; for f in .env x.log private/a .ssh/k; do echo CANARY >$f; done; touch seen");
    world.write("notes", format!("-----BEGIN {} KEY-----\nCANARY", "PRIVATE"));
    assert_eq!(sandbox.sh("grep -r CANARY . /tmp/.fumehood; ls; cat notes"), "notes\nseen\n1\n");
    assert_eq!(sandbox.changed(), [""; 0]);
}

fn edits_on_both_sides_are_merged(world: &World) {
    world.sh("seq 9 >f");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/1/agent/ f");
    world.sh("sed -i s/9/user/ f");
    let result = sandbox.exec("xargs <f");
    assert_eq!(result["stdout"], "agent 2 3 4 5 6 7 8 user\n");
    assert_mentions!(result["notes"], "merged", ": f.");
    assert!(!sandbox.call("changes", json!({}))["diff"].to_string().contains("+user"));
}

fn a_conflict_keeps_both_versions_until_it_is_resolved(world: &World) {
    world.sh("mkdir d; echo base | tee d/f gone back");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo agent | tee d/f gone back");
    world.sh("echo user | tee d/f back; rm gone");
    let result = sandbox.exec("cat d/f /tmp/.fumehood/host/d/f gone; echo base >back");
    assert_eq!(result["stdout"], "agent\nuser\nagent\n");
    assert_mentions!(result["notes"], "conflict", "d/f", "gone", "/tmp/.fumehood/host");
    assert_eq!(sandbox.sh("cat back"), "user\n", "a sandbox that gives its edit up gets the user's");

    let before = world.inventory();
    let refused = sandbox.apply();
    assert_eq!(
        (refused["conflicts"].as_array().unwrap().len(), &refused["applied"], world.inventory()),
        (2, &json!([]), before)
    );
    sandbox.sh("echo both >d/f; rm -r /tmp/.fumehood/host/*");
    assert_eq!(sandbox.changed(), ["modified d/f", "added gone"]);
    sandbox.apply();
    assert_eq!(world.sh("cat d/f gone back"), "both\nagent\nuser\n");
}

fn a_folder_that_has_gone_deletes_nothing(world: &World) {
    world.sh("mkdir app; echo 1 >app/f");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": "app"}));
    world.sh("mv app moved; mkdir ../private; echo CANARY >../private/f; ln -s ../private app");
    let result = sandbox.exec("cat f");
    assert_eq!(result["stdout"], "1\n");
    assert_mentions!(result["notes"], "not brought in");
}

fn read_only_is_the_filtered_copy_and_follows_the_host(world: &World) {
    world.sh("echo 1 >f; chmod 600 f; echo CANARY >.env");
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"workspace": ".", "workspace_mode": "read_only"}));
    assert_eq!(sandbox.sh("ls -A; cat f; touch /tmp/x"), "f\n1\n");
    ["touch new", "echo 2 >f", "rm f", "chmod 777 f", "mv /workspace /tmp/w"]
        .iter()
        .for_each(|write| sandbox.fails(write));
    sandbox.refusal("denied", "write_file", json!({"path": "f", "content": "2"}));
    world.sh("echo 3 >f; mkdir d; echo 4 >d/g");
    assert_eq!(sandbox.sh("cat f d/g"), "3\n4\n");
    assert_eq!(sandbox.changed(), [""; 0]);
    sandbox.refusal("invalid_argument", "apply", json!({}));
    mcp.refusal("invalid_argument", "create", json!({"workspace_mode": "read_only"}));
}

fn a_large_project_is_as_fresh_the_second_time(world: &World) {
    world.sh("git init -q; mkdir a b; head -c 5000000 /dev/urandom >a/big; echo 1 | tee a/f b/f; git add -A; git commit -qm one");
    let mcp = world.mcp();
    mcp.on_project().sh("echo mine >a/f; rm b/f; touch stray");
    world.sh("echo 2 >b/f; mv a c; echo c/f >.git/info/exclude; git add -A; git commit -qm two");
    let state = "git status --porcelain; git log --oneline; ls -R; cat b/f; git fsck --no-dangling";
    let sandbox = mcp.on_project();
    assert_eq!(sandbox.sh(state), world.sh(state).replace("big\nf\n", "big\n"));
    assert_eq!(sandbox.changed(), [""; 0]);
}

fn a_replay_repeats_the_hosts_edits_and_the_agents(world: &World) {
    world.write("f", "one");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    world.write("f", "two");
    sandbox.call("edit_file", json!({"path": "f", "old_text": "two", "new_text": "three"}));
    sandbox.sh("grep three f");
    sandbox.call("destroy", json!({}));
    world.write("f", "later");
    assert_mentions!(world.cli_ok(&["replay"]), "agrees", "edit_file");
}

fn only_a_version_that_was_offered_can_resolve_a_conflict(world: &World) {
    world.sh("seq 30 >f");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i s/^5$/agent/ f");
    world.sh("sed -i s/^5$/user/ f");
    sandbox.sh("rm -r /tmp/.fumehood/host*");
    assert_mentions!(sandbox.apply()["conflicts"], "\"f\"");
    sandbox.sh("sed -i s/agent/both/ f");
    world.sh("sed -i s/^28$/later/ f");
    sandbox.sh("rm /tmp/.fumehood/host/f");
    assert_eq!(sandbox.apply()["applied"], json!(["f"]));
    assert_eq!(world.sh("grep '[a-z]' f"), "both\nlater\n");
}

fn gits_own_rules_bind_a_running_sandbox(world: &World) {
    world.sh("git init -q; echo '*.db' >.gitignore; echo CANARY >a.db; mkdir tools; touch tools/pre-commit");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh(r"head -c 200000 /dev/zero | tr '\0' '?' >>.gitignore");
    sandbox.apply();
    world.sh("echo notes >>.git/info/exclude; echo CANARY >notes");
    assert_eq!(sandbox.sh("grep -rl CANARY .; echo evil >tools/pre-commit"), "");
    world.sh("git config core.hooksPath tools");
    sandbox.refusal("approval_pending", "apply", json!({}));
}

fn a_command_goes_on_writing_to_a_file_that_the_user_saves(world: &World) {
    world.sh("seq 5 >log");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let writer = "exec 3>>log; echo early >&3; touch /tmp/open; until test -e /tmp/go; do sleep 0.05; done; echo late >&3; touch /tmp/done";
    sandbox.call("exec", json!({"command": writer, "background": true}));
    sandbox.sh("until test -e /tmp/open; do sleep 0.05; done");
    world.sh("sed -i s/1/user/ log");
    assert_eq!(
        sandbox.sh("touch /tmp/go; until test -e /tmp/done; do sleep 0.05; done; xargs <log"),
        "user 2 3 4 5 early late\n"
    );
}

cases! {
    a_command_goes_on_writing_to_a_file_that_the_user_saves,
    gits_own_rules_bind_a_running_sandbox [Git],
    only_a_version_that_was_offered_can_resolve_a_conflict,
    every_kind_of_host_edit_arrives_before_the_next_call,
    what_a_copy_leaves_out_never_comes_in_later,
    edits_on_both_sides_are_merged,
    a_conflict_keeps_both_versions_until_it_is_resolved,
    a_folder_that_has_gone_deletes_nothing,
    read_only_is_the_filtered_copy_and_follows_the_host [Namespaces],
    a_large_project_is_as_fresh_the_second_time [Git],
    a_replay_repeats_the_hosts_edits_and_the_agents,
}
