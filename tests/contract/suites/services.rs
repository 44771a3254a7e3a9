//! Services that run in the sandbox itself.

use serde_json::json;

use crate::harness::{World, eventually};
use crate::{assert_mentions, cases};

const STACK: &str = r#"
[services.app]
command = "cat ~/order >~/seen; exec sleep 300"
health = "test -e ~/seen"
after = ["seed"]

[services.seed]
command = "curl -sf localhost:8100 >/dev/null && echo $WORD >>~/order"
env = { WORD = "seeded" }
once = true
after = ["web"]

[services.web]
command = "sleep 0.5; echo web >>~/order; echo serving; exec python3 -m http.server 8100"
port = 8100
"#;

fn create_returns_once_all_are_healthy_in_their_order(world: &World) {
    world.write(".fumehood.toml", STACK);
    let mcp = world.mcp();
    let untrusted = mcp.sandbox().created;
    assert!(
        untrusted["services"].is_null() && untrusted["warnings"].to_string().contains("services"),
        "{untrusted}"
    );

    world.cli_ok(&["policy", "trust"]);
    let sandbox = mcp.sandbox();
    assert_eq!(sandbox.sh("cat ~/seen"), "web\nseeded\n");
    let web = &sandbox.created["services"][2];
    assert_eq!(json!([web["name"], web["addresses"]]), json!(["web", ["localhost:8100"]]));
    assert_eq!(
        sandbox.call("process", json!({"action": "read", "process_id": web["process_id"]}))["running"],
        true
    );
    assert_mentions!(sandbox.call("process", json!({"action": "list"})), "\"service\":\"app\"");

    let snapshot = &sandbox.call("snapshot", json!({}))["snapshot_id"];
    std::fs::remove_file(world.project.join(".fumehood.toml")).unwrap();
    mcp.create(json!({"from_snapshot": snapshot})).sh("curl -sf localhost:8100");
    sandbox.sh("curl -sf localhost:8100");
}

fn one_that_is_never_healthy_fails_create_with_its_log(world: &World) {
    let mcp = world.mcp();
    let cases = [
        ("command = 'seq 50; exit 3', port = 1", "exited with 3"),
        ("command = 'seq 50; sleep 300', port = 81, wait_seconds = 1", "after 1 s: port 81 does not listen"),
        ("command = 'seq 50; sleep 300', health = 'echo not yet; false', wait_seconds = 1", "fails. not yet"),
    ];
    for (service, cause) in cases {
        world.configure(&format!("services.sick = {{ {service} }}"));
        let error = mcp.refusal("unavailable", "create", json!({"name": "dev", "persistent": true}));
        assert_mentions!(error, "`sick`", cause, "Its log ended:\n31\n", "\n50");
        assert_eq!(mcp.call("list", json!({}))["sandboxes"], json!([]));
    }
    eventually("nothing is left", || {
        world.sh("find ~/.local/state/fumehood -path '*/sb_*' ! -path '*/recordings/*'").is_empty()
    });
    world.cli_ok(&["doctor"]);
}

cases! {
    create_returns_once_all_are_healthy_in_their_order [Python, Curl],
    one_that_is_never_healthy_fails_create_with_its_log,
}
