use serde_json::json;

use crate::harness::{Mcp, World};
use crate::{assert_mentions, cases};

fn a_rule_binds_the_very_next_call_and_gives_its_reason(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    world.configure(
        "[[rules]]\ntool = 'exec'\naction = 'allow'
        [[rules]]\ncommand = 'touch denied*'\naction = 'deny'\nreason = 'not today'
        [[rules]]\ncommand = 'touch asked*'\naction = 'ask'
        [[rules]]\ntool = 'write_file'\npath = '*.lock'\naction = 'deny'",
    );
    assert_mentions!(
        sandbox.refusal("denied", "exec", json!({"command": "true && touch denied"})),
        "not today"
    );
    for dodge in [
        "echo | /usr/bin/touch denied",
        "env A=b sh -c 'cd . && t\"ou\"ch  denied'",
        "x=$(nice touch denied)",
    ] {
        sandbox.refusal("denied", "exec", json!({"command": dodge}));
    }
    sandbox.refusal("approval_pending", "exec", json!({"command": "touch asked"}));
    sandbox.refusal("denied", "write_file", json!({"path": "a/../b.lock", "content": ""}));
    assert_mentions!(
        String::from_utf8_lossy(&world.cli(&["exec", &sandbox.id, "--", "touch", "denied"]).stderr),
        "not today"
    );
    assert_eq!(sandbox.sh("ls"), "");
}

fn every_tool_passes_the_gate(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let calls = [
        ("create", json!({})),
        ("exec", sandbox.with(json!({"command": "true"}))),
        ("process", sandbox.with(json!({"action": "list"}))),
        ("run_code", sandbox.with(json!({"code": "1"}))),
        ("read_file", sandbox.with(json!({"path": "."}))),
        ("write_file", sandbox.with(json!({"path": "f", "content": ""}))),
        ("edit_file", sandbox.with(json!({"path": "f", "old_text": "a", "new_text": "b"}))),
        ("changes", sandbox.with(json!({}))),
        ("apply", sandbox.with(json!({}))),
        ("snapshot", sandbox.with(json!({}))),
        ("destroy", sandbox.with(json!({}))),
        ("list", json!({})),
        ("expose", sandbox.with(json!({"port": 80}))),
        ("request_access", sandbox.with(json!({"host": "a.test", "reason": "none"}))),
    ];
    assert_eq!(
        mcp.request("tools/list", json!({}))["result"]["tools"].as_array().unwrap().len(),
        calls.len()
    );
    world.configure("[[rules]]\naction = 'deny'");
    for (tool, arguments) in calls {
        mcp.refusal("denied", tool, arguments);
        let record = world.audit().pop().unwrap();
        assert_eq!([&record["tool"], &record["decision"]], [tool, "deny"]);
    }
}

fn a_broken_config_refuses_until_it_is_mended(world: &World) {
    world.configure("[[rules]]\naction = 'deny'\ncomand = 'rm*'");
    let mcp = world.mcp();
    assert_mentions!(
        mcp.refusal("invalid_argument", "create", json!({})),
        "config.toml, line 4",
        "`comand`",
        "did you mean `command`"
    );
    world.configure("");
    mcp.sandbox();
    let misnamed = Mcp::start(world.fumehood().arg("mcp").env("FUMEHOOD_CONFIG", "absent.toml"));
    assert_mentions!(misnamed.refusal("invalid_argument", "create", json!({})), "absent.toml");
}

fn isolation_is_never_weaker_than_was_asked(world: &World) {
    let mcp = Mcp::start(world.fumehood().arg("mcp").env_remove("FUMEHOOD_RUNTIME"));
    assert_eq!(mcp.sandbox().created["isolation"], "shared-kernel");
    mcp.refusal("unavailable", "create", json!({"runtime": "firecracker"}));
    mcp.sandbox().refusal("unavailable", "snapshot", json!({"kind": "machine"}));
    world.configure("min_isolation = 'vm'");
    mcp.refusal("unavailable", "create", json!({}));
    mcp.refusal("denied", "create", json!({"runtime": "embedded"}));
}

fn another_projects_agent_finds_nothing_and_the_user_finds_all(world: &World) {
    world.sh("mkdir ../other");
    let (owner, stranger) =
        (world.mcp(), Mcp::start(world.fumehood().args(["mcp", "--project", "../other"])));
    let sandbox = owner.create(json!({"name": "n"}));
    let snapshot = &sandbox.call("snapshot", json!({"name": "s"}))["snapshot_id"];
    let listing = stranger.call("list", json!({}));
    assert_eq!([&listing["sandboxes"], &listing["snapshots"]], [&json!([]); 2]);
    stranger.refusal("not_found", "exec", sandbox.with(json!({"command": "true"})));
    stranger.refusal("not_found", "destroy", json!({"sandbox_id": "n"}));
    stranger.refusal("not_found", "create", json!({"from_snapshot": snapshot}));
    stranger.refusal("not_found", "destroy", json!({"snapshot_id": snapshot}));
    let namesake = stranger.create(json!({"name": "n"}));
    assert_mentions!(world.cli_ok(&["ls"]), &sandbox.id, &namesake.id);
    assert_mentions!(
        String::from_utf8_lossy(&world.cli(&["--project", "..", "destroy", "n"]).stderr),
        "conflict: "
    );
    assert_eq!(world.cli_ok(&["destroy", "n"]), sandbox.id);
}

fn a_config_that_is_not_really_there_is_never_taken_as_empty(world: &World) {
    let piped = Mcp::start(world.fumehood().arg("mcp").env("FUMEHOOD_CONFIG", "/dev/stdin"));
    assert_mentions!(piped.refusal("invalid_argument", "list", json!({})), "not a regular file");
    world.sh("ln -sf moved ~/.config/fumehood/config.toml");
    world.mcp().refusal("invalid_argument", "list", json!({}));
    world.sh("rm ~/.config/fumehood/config.toml");
    world.mcp().sandbox();
}

cases! {
    a_rule_binds_the_very_next_call_and_gives_its_reason,
    every_tool_passes_the_gate,
    a_broken_config_refuses_until_it_is_mended,
    isolation_is_never_weaker_than_was_asked,
    another_projects_agent_finds_nothing_and_the_user_finds_all,
    a_config_that_is_not_really_there_is_never_taken_as_empty,
}
