//! The config's `[env]`.

use serde_json::json;

use crate::harness::World;
use crate::{assert_mentions, cases};

fn every_command_gets_it_beneath_the_callers_own(world: &World) {
    world.configure(
        "setup = ['echo $A $B >~/setup']
        env = { A = 'config', B = 'config', C = 'config' }
        services.job = { command = 'echo $A $C >~/service', env = { C = 'service' }, once = true }",
    );
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"env": {"B": "create", "C": "create"}}));
    let result = sandbox
        .call("exec", json!({"command": "echo $A $B $C; cat ~/setup ~/service", "env": {"C": "exec"}}));
    assert_eq!(result["stdout"], "config create exec\nconfig config\nconfig service\n");

    world.configure("setup = ['echo $A $B >~/setup']\nenv.A = 'changed'");
    assert_eq!(mcp.sandbox().sh("cat ~/setup"), "changed\n");
}

fn a_project_sets_none_until_it_is_trusted_and_no_value_is_shown(world: &World) {
    world.configure("env = { OWN = 'CANARY', BOTH = 'CANARY' }");
    world.write(".fumehood.toml", "[env]\nBOTH = 'CANARY-2'\nTHEIRS = 'CANARY-3'");
    let mcp = world.mcp();
    let untrusted = mcp.sandbox();
    assert_mentions!(untrusted.created["warnings"], "not trusted", "env");
    assert_eq!(untrusted.sh("echo $OWN $BOTH $THEIRS"), "CANARY CANARY\n");
    for arguments in [&["policy", "show"][..], &["policy", "show", "--json"], &["policy", "trust"]] {
        let shown = world.cli_ok(arguments);
        assert!(shown.contains("THEIRS") && !shown.contains("CANARY"), "{shown}");
    }
    assert_eq!(mcp.sandbox().sh("echo $OWN $BOTH $THEIRS"), "CANARY CANARY-2 CANARY-3\n");

    world.configure("env.'A=B' = ''");
    assert_mentions!(mcp.refusal("invalid_argument", "create", json!({})), "line 2", "cannot be set");
}

fn no_secret_of_the_config_is_printed(world: &World) {
    world.configure(
        "services.db = { command = 'serve --password CANARY', env = { A = 'CANARY' } }
        setup = ['DB_PASS=CANARY make']
        webhooks = [{ url = 'https://hooks.test/CANARY', secret_file = '~/key' }]",
    );
    for arguments in [&["policy", "show"][..], &["policy", "show", "--json"]] {
        let shown = world.cli_ok(arguments);
        assert!(shown.contains("hooks.test") && !shown.contains("CANARY"), "{shown}");
    }
    for broken in ["env = 'A=CANARY'", "env.A = 'CANARY", "env.A = CANARY", "env.A = 424242"] {
        world.configure(broken);
        let said = world.cli_err(&["doctor"]);
        assert!(said.contains(", line ") && !said.contains("CANARY") && !said.contains("424242"), "{said}");
    }
}

cases! {
    no_secret_of_the_config_is_printed,
    every_command_gets_it_beneath_the_callers_own,
    a_project_sets_none_until_it_is_trusted_and_no_value_is_shown,
}
