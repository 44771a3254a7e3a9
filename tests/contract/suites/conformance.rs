//! The protocol's own judges: the Inspector's lint, and the conformance scenarios that apply.

use crate::harness::{Served, World, binary};
use crate::{assert_mentions, cases, checkout};

fn the_inspector_finds_nothing_in_the_schemas(world: &World) {
    let inspect = format!(
        "node $MODULES/.bin/mcp-inspector --cli {} mcp --method tools/list --strict",
        binary().display()
    );
    assert_mentions!(world.sh(&format!("{}{inspect} 2>findings", world.with_node())), "\"edit_file\"");
    assert_eq!(world.read("findings"), "");
}

fn pass(world: &World, package: &str, scenarios: &[&str]) {
    checkout!(world, "tests/clients/bearer.mjs");
    let (served, node) = (Served::start(world, &[]), world.with_node());
    for scenario in scenarios {
        let judge = format!("$MODULES/{package}/dist/index.js server --scenario {scenario} --url");
        let report = served.sh(
            world,
            &format!("{node}node ~/checkout/tests/clients/bearer.mjs $URL/mcp {judge} 2>&1 || true"),
        );
        // A few checks call tools that only the suite's own sample server has.
        let untestable = report.matches("Not testable: server does not list the diagnostic tool").count();
        assert!(
            report.contains(&format!(", {untestable} failed")) && !report.contains("Passed: 0/"),
            "{report}"
        );
    }
}

fn the_scenarios_of_2025_pass(world: &World) {
    let scenarios = [
        "server-initialize",
        "ping",
        "tools-list",
        "resources-list",
        "prompts-list",
        "server-sse-multiple-streams",
        "dns-rebinding-protection",
    ];
    pass(world, "@modelcontextprotocol/conformance", &scenarios);
}

fn the_scenarios_of_2026_pass(world: &World) {
    pass(world, "conformance-2026", &["http-header-validation", "caching", "server-stateless"]);
}

cases! {
    the_inspector_finds_nothing_in_the_schemas [NodeClients],
    the_scenarios_of_2025_pass [NodeClients],
    the_scenarios_of_2026_pass [NodeClients],
}
