//! What the log holds, what it never holds, and that tampering shows.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Site, World, eventually};
use crate::{assert_mentions, cases};

fn it_has_each_act_and_no_content(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"name": "n", "env": {"TOKEN": "CANARY"}}));
    mcp.call(
        "exec",
        json!({"sandbox_id": "n", "command": "API_TOKEN=CANARY cat; exit 3", "stdin": "CANARY"}),
    );
    sandbox.call("write_file", json!({"path": "f", "content": "CANARY"}));
    sandbox.refusal("not_found", "read_file", json!({"path": "\x1b[2J\n"}));
    sandbox.call("destroy", json!({}));
    let records = world.audit();
    let events = Vec::from_iter(records.iter().map(|record| record.get("tool").unwrap_or(&record["event"])));
    assert_eq!(
        events,
        ["create", "started", "exec", "exited", "write_file", "read_file", "failed", "destroy", "ended"]
    );
    assert!(records.iter().all(|record| record["v"] == 1 && record["sandbox_id"] == sandbox.id));
    assert!(!json!(records).to_string().contains("CANARY"));
    assert_eq!(world.sh(&format!("stat -c %a {}", world.state.display())), "700\n");

    let timeline = world.cli_ok(&["audit", "show", "n"]);
    assert_mentions!(timeline, "exec `API_TOKEN=[redacted] cat; exit 3`", "exited with 3", r"/\u{1b}[2J\n`");
    let exported = world.cli_ok(&["audit", "export", "--after", "2"]);
    assert_eq!(Vec::from_iter(exported.lines().map(|line| line.parse::<Value>().unwrap())), records[2..]);
}

fn no_secret_is_in_the_log_or_anywhere_in_the_state_folder_after_destroy(world: &World) {
    let site = Site::start(world);
    site.configure(
        world,
        "network.allow = ['a.example.test:{http}']
        env.OWN = 'CANARY-config'
        setup = ['true']
        services.job = { command = 'true CANARY-service', env = { S = 'CANARY-service' }, once = true }
        rules = [{ command = 'touch *', action = 'ask' }]",
    );
    world.write("settings", "one\nCANARY-context\n");
    let mcp = world.mcp();
    let env = json!({"A": "CANARY/create it", "NODE_ENV": "production"});
    let sandbox = mcp.create(json!({"workspace": ".", "env": env}));
    sandbox.sh("echo 'CANARY/create it' CANARY-config; sh -c 'sleep 1; true' \"$A\"");
    sandbox.call("exec", json!({"command": "echo CANARY-exec", "env": {"B": "CANARY-exec"}}));
    sandbox.exec("mysql -pCANARY-option; DB_PASS=CANARY-inline make; echo CANARY-inline");
    sandbox.exec(&site.fill("curl -s http://a.example.test:{http}/files/CANARY%2Fcreate%20it"));
    sandbox.exec("curl -s http://CANARY-exec.example.test");
    sandbox.sh(&format!("sh -c 'sleep 1; true' {} \"$A\"", "x".repeat(269)));
    sandbox.refusal("not_found", "read_file", json!({"path": "CANARY-exec"}));
    sandbox.refusal(
        "approval_pending",
        "exec",
        json!({"command": "touch CANARY-exec", "env": {"C": "CANARY-c"}}),
    );
    sandbox.sh("mkdir -p x; NODE_ENV=production true ssh -p 22");
    sandbox.sh("sed -i s/one/two/ settings");
    sandbox.apply();
    sandbox.sh("echo 1 >unapplied");
    let kept = sandbox.call("destroy", json!({}));

    let log = json!(world.audit()).to_string();
    assert!(!log.to_uppercase().contains("CANARY"), "{log}");
    assert_mentions!(
        log,
        "mkdir -p x; NODE_ENV=production true ssh -p 22",
        "mysql -p[redacted];",
        "+++ b/settings"
    );
    // The files themselves are kept for `undo` and `replay`.
    let search = format!("grep -rlaP 'CANARY(?!-context)' {} || true", world.state.display());
    eventually("only its files are left", || world.sh(&search).is_empty());

    let again = mcp.create(json!({"from_snapshot": kept["snapshot_id"]}));
    assert_mentions!(again.created["warnings"], "does not keep their values: A.");
    assert_eq!(again.sh("echo $A $OWN $NODE_ENV; cat unapplied"), "CANARY-config production\n1\n");
    assert_eq!(again.created["services"][0]["name"], "job");
}

fn a_destroyed_snapshot_or_persistent_sandbox_leaves_no_value_in_the_store(world: &World) {
    let search = format!("grep -rla CANARY {} || true", world.state.display());
    let mcp = world.mcp();
    let sandbox =
        mcp.create(json!({"persistent": true, "env": {"A": "CANARY".repeat(2000), "B": "CANARY-b"}}));
    sandbox.sh("touch f");
    sandbox.call("snapshot", json!({"name": "s"}));
    sandbox.call("destroy", json!({}));
    let fork = mcp.create(json!({"from_snapshot": "s"}));
    assert_eq!(fork.sh("echo $B"), "CANARY-b\n");
    fork.call("destroy", json!({}));
    mcp.call("destroy", json!({"snapshot_id": "s"}));
    eventually("no value is left", || world.sh(&search).is_empty());
}

fn it_has_started_processes_and_bytes(world: &World) {
    let site = Site::start(world);
    site.configure(world, "network.allow = ['a.example.test:{http}']");
    let post = "head -c 50000 /dev/zero | curl -sfo /dev/null -T - http://a.example.test:{http}/back";
    world.mcp().sandbox().sh(&site.fill(&format!("{post}; sleep $((0 + 1)); true")));
    assert_mentions!(world.events("exited")[0]["reported"]["processes"], "sleep 1");
    let traffic = &world.events("traffic")[0];
    assert!(
        ["sent", "received"].iter().all(|way| (50_000..52_000).contains(&traffic[way].as_u64().unwrap()))
    );
}

fn verify_finds_an_edit_a_removal_and_a_cut(world: &World) {
    world.cli_ok(&["run", "echo harmless"]);
    world.cli_ok(&["shutdown"]);
    let path = world.state.join("audit/current.jsonl");
    let whole = fs::read_to_string(&path).unwrap();
    let without = |index: usize| whole.replace(&format!("{}\n", whole.lines().nth(index).unwrap()), "");
    for (tampered, fault) in [
        (whole.replace("harmless", "harmful!"), "record 3 was edited"),
        (without(1), "record 2 is missing"),
        (without(whole.lines().count() - 1), "was cut off"),
        (whole[..whole.len() - 9].into(), "not a whole record"),
    ] {
        fs::write(&path, tampered).unwrap();
        assert_mentions!(world.cli_err(&["audit", "verify"]), fault);
    }
    fs::write(&path, whole).unwrap();
    world.cli_ok(&["audit", "verify"]);
}

fn it_is_whole_after_a_kill_in_the_midst_of_calls(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    (0..100).for_each(|_| _ = sandbox.begin("true"));
    eventually("some have ended", || {
        fs::read_to_string(world.state.join("audit/current.jsonl")).unwrap().contains("exited")
    });
    world.kill_daemon();
    eventually("the daemon is gone", || world.daemon().is_none());
    world.cli_ok(&["run", "true"]);
    world.cli_ok(&["audit", "verify"]);
}

fn what_cannot_be_recorded_does_not_happen(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let log = world.state.join("audit/current.jsonl").display().to_string();
    world.sh(&format!("mv {log} kept; ln -s /dev/full {log}"));
    assert_mentions!(sandbox.refusal("unavailable", "exec", json!({"command": "touch ran"})), "audit log");
    world.sh(&format!("mv kept {log}"));
    assert_eq!(sandbox.sh("ls"), "");
    world.cli_ok(&["audit", "verify"]);
}

cases! {
    it_has_each_act_and_no_content,
    no_secret_is_in_the_log_or_anywhere_in_the_state_folder_after_destroy [Curl],
    a_destroyed_snapshot_or_persistent_sandbox_leaves_no_value_in_the_store,
    it_has_started_processes_and_bytes [Curl],
    verify_finds_an_edit_a_removal_and_a_cut,
    it_is_whole_after_a_kill_in_the_midst_of_calls,
    what_cannot_be_recorded_does_not_happen,
}
