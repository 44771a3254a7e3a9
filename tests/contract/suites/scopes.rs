//! The managed file, the user's and the project's, and the profiles.

use serde_json::json;

use crate::harness::{Mcp, Site, World};
use crate::{assert_mentions, cases};

const GET: &str = "curl -sf http://a.example.test:{http}/";

fn a_projects_file_only_tightens_until_that_content_is_trusted(world: &World) {
    let (site, mcp) = (Site::start(world), world.mcp());
    site.configure(world, "");
    let own =
        site.fill("setup = ['touch ~/ran']\nlimits.pids = 99\nnetwork.allow = ['a.example.test:{http}']\n");
    world.write(".fumehood.toml", &own);
    let before = mcp.sandbox();
    assert_eq!(before.created["limits"]["pids"], 99);
    assert_mentions!(before.created["warnings"], "not trusted", "network.allow", "policy trust");
    before.fails(&site.fill(&format!("test -e ~/ran || {GET}")));

    world.cli_ok(&["policy", "trust"]);
    mcp.sandbox().sh(&site.fill(&format!("test -e ~/ran && {GET}")));
    world.write(".fumehood.toml", format!("{own}# Edited."));
    before.fails(&site.fill(GET));
    world.write(".fumehood.toml", own);
    world.cli_ok(&["shutdown"]);
    world.cli_ok(&["run", &site.fill(GET)]);
    world.cli_ok(&["policy", "trust", "--revoke"]);
    mcp.sandbox().fails(&site.fill(GET));
}

fn a_broken_file_in_any_scope_allows_nothing(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    for (file, text) in [
        ("../managed.toml", "\nrule = []"),
        (".fumehood.toml", "\nrules = ["),
        (".fumehood.toml", "\ncredentials = [{ host = 'a.test', from_command = 'touch ran' }]"),
    ] {
        let path = world.write(file, text);
        assert_mentions!(
            sandbox.refusal("invalid_argument", "exec", json!({"command": "true"})),
            ".toml, line 2"
        );
        std::fs::remove_file(path).unwrap();
    }
}

fn nothing_passes_the_managed_ceiling_and_policy_show_says_why(world: &World) {
    let (site, mcp) = (Site::start(world), world.mcp());
    let managed =
        "limits.pids = 64\nnetwork.allow = ['b.test']\nrules = [{ command = 'id', action = 'ask' }]";
    world.write("../managed.toml", managed);
    site.configure(world, "limits.pids = 500\nnetwork.allow = ['a.example.test:{http}']");
    let sandbox = mcp.sandbox();
    assert_mentions!(sandbox.exec(&site.fill(GET))["blocked"], "managed.toml");
    sandbox.refusal("denied", "request_access", json!({"host": "c.test", "reason": "none"}));
    sandbox.refusal("approval_pending", "exec", json!({"command": "id"}));
    assert_mentions!(
        world.cli_err(&["approve", "--always", world.request()["id"].as_str().unwrap()]),
        "managed"
    );

    let shown = world.cli_ok(&["policy", "show"]);
    let rows = Vec::from_iter(shown.lines().filter(|row| row.starts_with("limits.pids")));
    assert!(rows[0].contains("managed.toml") && rows[0].ends_with(" 64"), "{shown}");
    assert_mentions!(rows[1], "config.toml", "500  (overridden)");
}

fn explore_only_reads_and_untrusted_needs_stronger_isolation(world: &World) {
    let site = Site::start(world);
    site.configure(world, "profile = 'explore'\nnetwork.allow = ['a.example.test:{http}']");
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh(&site.fill(GET));
    assert_mentions!(sandbox.exec(&site.fill(&format!("{GET} -d x")))["blocked"], "the explore profile");
    sandbox.refusal("denied", "write_file", json!({"path": "f", "content": ""}));
    let wary = Mcp::start(world.fumehood().arg("mcp").env("FUMEHOOD_PROFILE", "untrusted"));
    assert_mentions!(wary.refusal("denied", "create", json!({})), "user-kernel");
}

fn a_repositorys_file_binds_its_subfolders(world: &World) {
    world.write(".fumehood.toml", "rules = [{ action = 'deny', reason = 'from the top' }]");
    world.sh("mkdir .git sub");
    assert_mentions!(world.cli_err(&["ls", "--project", "sub"]), "from the top");
}

cases! {
    a_repositorys_file_binds_its_subfolders,
    a_projects_file_only_tightens_until_that_content_is_trusted [Curl],
    a_broken_file_in_any_scope_allows_nothing,
    nothing_passes_the_managed_ceiling_and_policy_show_says_why [Curl],
    explore_only_reads_and_untrusted_needs_stronger_isolation [Curl],
}
