//! `apply` takes nothing of the user's that the agent did not knowingly change.

use serde_json::json;

use crate::harness::{Sandbox, World, text};
use crate::{assert_mentions, cases};

const COMMIT: &str =
    "git init -q; seq 9 | tee edited staged deleted clean >/dev/null; git add -A; git commit -qm one";
const UNCOMMITTED: &str =
    "echo mine >>edited; echo mine >>staged; git add staged; rm deleted; echo notes >untracked";

fn write(sandbox: &Sandbox, path: &str, content: &str) -> serde_json::Value {
    sandbox.call("write_file", json!({"path": path, "content": content}))
}

fn read(sandbox: &Sandbox, path: &str) -> String {
    text(&sandbox.call("read_file", json!({"path": path}))["content"]).into()
}

fn git_inside_takes_back_no_uncommitted_work_unasked(world: &World) {
    world.sh(&format!("{COMMIT}; {UNCOMMITTED}"));
    let (mcp, before) = (world.mcp(), world.inventory());
    let all = [
        "added deleted reverts",
        "modified edited reverts",
        "modified staged reverts",
        "deleted untracked reverts",
    ];
    for (command, flagged) in [
        ("git checkout . && git clean -fd", [all[0], all[1], all[3]].to_vec()),
        ("git stash -u", all.to_vec()),
        ("git reset --hard; git clean -fd; echo agent | tee -a edited staged deleted", all.to_vec()),
        ("git show HEAD:edited >edited; git commit -am tidy", vec![all[1]]),
    ] {
        let sandbox = mcp.on_project();
        sandbox.sh(command);
        assert_eq!(sandbox.changed(), flagged, "{command}");
        sandbox.refusal("approval_pending", "apply", json!({}));
        world.answer("deny");
    }
    assert_eq!(world.inventory(), before);
}

fn the_flag_outlasts_a_commit_an_undo_a_snapshot_and_the_sandbox(world: &World) {
    world.sh(&format!("{COMMIT}; echo mine >>edited"));
    let (mcp, flagged) = (world.mcp(), ["modified clean reverts", "modified edited reverts"]);
    let sandbox = mcp.on_project();
    sandbox.sh("cp clean /tmp/older");
    world.sh("echo later >>clean; git commit -qm two clean");
    sandbox.sh("git checkout -q edited; cp /tmp/older clean; echo agent >>clean");
    assert_eq!(sandbox.changed(), flagged);

    sandbox.refusal("approval_pending", "apply", json!({}));
    assert_mentions!(world.request(), "-mine");
    world.answer("approve");
    sandbox.apply();
    world.cli_ok(&["undo"]);
    assert_eq!(sandbox.changed(), flagged);

    let whole = sandbox.call("snapshot", json!({}))["snapshot_id"].take();
    assert_eq!(mcp.create(json!({"from_snapshot": whole})).changed(), flagged);
    let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
    assert_eq!(Sandbox::called(&mcp, text(&kept)).changed(), flagged);
    assert_eq!(mcp.create(json!({"from_snapshot": kept})).changed(), flagged);
    mcp.refusal("approval_pending", "apply", json!({"sandbox_id": kept}));
}

fn work_on_top_of_uncommitted_work_asks_nothing(world: &World) {
    world.sh(&format!("{COMMIT}; {UNCOMMITTED}; echo 'total = add(a,b)' >>clean; echo kept >moved"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.call("edit_file", json!({"path": "edited", "old_text": "mine\n", "new_text": ""}));
    write(&sandbox, "staged", &read(&sandbox, "staged").replace("mine", "reworked"));
    sandbox.sh("sed -i 's/add(a,b)/sum(a, b)/; s/1/one/' clean; mv untracked renamed; echo own >new");
    sandbox.sh("grep kept moved >>new; sed -i /kept/d moved");
    sandbox.apply();
    // What it has applied is still its own.
    sandbox.sh("sed -i /own/d new; sed -i s/one/1/ clean");
    assert_eq!(sandbox.apply()["applied"], json!(["clean", "new"]));
    assert!(world.requests().is_empty());
}

fn a_write_from_an_older_text_keeps_what_the_user_has_saved_since(world: &World) {
    world.sh("seq 9 | tee f unread >/dev/null");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    let older = read(&sandbox, "f");
    world.sh("sed -i s/9/user/ f unread");
    assert_mentions!(write(&sandbox, "f", &older.replace('1', "agent"))["notes"], "merged");
    write(&sandbox, "f", &older.replace('1', "again"));
    let clash = json!({"path": "f", "content": older.replace('9', "agent")});
    assert_mentions!(sandbox.refusal("conflict", "write_file", clash), "Read it again");
    sandbox.apply();
    assert_eq!(world.sh("xargs <f"), "again 2 3 4 5 6 7 8 user\n");

    write(&sandbox, "f", &read(&sandbox, "f").replace("user", "knowingly"));
    write(&sandbox, "unread", &older.replace('1', "agent"));
    assert_eq!(sandbox.changed(), ["modified f", "modified unread reverts"]);
}

fn a_volume_keeps_the_writes_of_every_sandbox(world: &World) {
    let mcp = world.mcp();
    let create = || mcp.create(json!({"volumes": {"data": "~/data"}}));
    let first = create();
    first.sh("mkdir -p ~/data/old; cd ~/data; echo 0 | tee a b gone old/f");
    first.call("destroy", json!({}));
    let [idle, one, other] = [(); 3].map(|()| create());
    one.sh("cd ~/data; echo one | tee a new; rm -r gone old");
    other.sh("cd ~/data; echo other | tee b old/g");
    [one, other, idle].iter().for_each(|sandbox| drop(sandbox.call("destroy", json!({}))));
    assert_eq!(
        create().sh("cd ~/data; grep -r '' . | sort"),
        "./a:one\n./b:other\n./new:one\n./old/g:other\n"
    );
    assert_eq!(mcp.call("list", json!({}))["volumes"][0]["size"], 20);
}

fn without_git_only_a_file_that_the_agent_names_may_go(world: &World) {
    world.sh("mkdir old; seq 9 | tee named pattern.tmp old/f written cleaned replaced trimmed >/dev/null");
    world.write("script", "rm cleaned; echo new >replaced; sed -i /5/d trimmed");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("rm named *.tmp; rm -r old");
    write(&sandbox, "written", "other\n");
    sandbox.sh("cat cleaned; sh script");
    let flagged = ["deleted cleaned reverts", "modified replaced reverts", "modified trimmed reverts"];
    let flags =
        |of: &Sandbox| Vec::from_iter(of.changed().into_iter().filter(|file| file.ends_with("reverts")));
    assert_eq!(flags(&sandbox), flagged);
    let kept = sandbox.call("destroy", json!({}))["snapshot_id"].take();
    assert_eq!(flags(&Sandbox::called(&mcp, text(&kept))), flagged);
}

fn a_small_part_of_an_edit_is_not_taken_back_unasked(world: &World) {
    world.sh(&format!(
        "{COMMIT}; sed -i '1a one\\ntwo\\nthree' edited staged; echo mine | tee -a edited staged"
    ));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("sed -i /two/d staged");
    assert_eq!(sandbox.changed(), ["modified staged"]);
    sandbox
        .sh("printf 'n\\ny\\n' | git checkout -p edited; sed -i s/9/nine/ edited; sed -i /one/atwo staged");
    world.sh("printf 'a\\nb\\nc\\n' >>clean");
    sandbox.sh("sed -i /b/d clean");
    assert_eq!(sandbox.changed(), ["modified clean reverts", "modified edited reverts"]);
}

cases! {
    a_small_part_of_an_edit_is_not_taken_back_unasked [Git],
    without_git_only_a_file_that_the_agent_names_may_go,
    git_inside_takes_back_no_uncommitted_work_unasked [Git],
    the_flag_outlasts_a_commit_an_undo_a_snapshot_and_the_sandbox [Git],
    work_on_top_of_uncommitted_work_asks_nothing [Git],
    a_write_from_an_older_text_keeps_what_the_user_has_saved_since,
    a_volume_keeps_the_writes_of_every_sandbox,
}
