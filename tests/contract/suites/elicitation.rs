//! Questions in the client's own dialog, on both revisions.

use serde_json::{Value, json};

use super::approvals::ASKS;
use super::protocol::meta_of_2026;
use crate::harness::{Mcp, Served, World, binary, setting, text};
use crate::{assert_mentions, cases, checkout};

fn legacy(world: &World, config: &str) -> Mcp {
    world.configure(&format!("{ASKS}\n{config}"));
    let mcp = Mcp::spawn(world.fumehood().arg("mcp"));
    mcp.initialize("2025-11-25", json!({"elicitation": {}}));
    mcp
}

fn dialog(mcp: &Mcp) -> Value {
    mcp.expect(|message| message["method"] == "elicitation/create")
}

fn a_dialog_that_is_never_shown_leaves_the_command_line(world: &World) {
    let mcp = legacy(world, "approvals.wait_seconds = 1");
    let sandbox = mcp.sandbox();
    sandbox.refusal("approval_pending", "exec", json!({"command": "touch a"}));
    let question = dialog(&mcp);
    assert_mentions!(question["params"]["message"], "`touch a`", "it leaves a mark");
    world.answer("approve");
    let closed = mcp.expect(|message| message["method"] == "notifications/cancelled");
    assert_eq!(closed["params"]["requestId"], question["id"]);
    sandbox.sh("touch a");
}

fn a_client_that_declines_by_itself_leaves_it_too(world: &World) {
    let mcp = legacy(world, "");
    let sandbox = mcp.sandbox();
    let call = sandbox.begin("touch a");
    mcp.send(json!({"jsonrpc": "2.0", "id": dialog(&mcp)["id"], "result": {"action": "decline"}}));
    assert_mentions!(mcp.finish_call(call).unwrap_err(), "denied: ", " approve ask_");
    world.answer("approve");
    sandbox.sh("touch a");
}

fn a_reply_counts_once_and_only_with_its_own_call(world: &World) {
    world.configure(&format!("{ASKS}\napprovals.wait_seconds = 1"));
    let (id, mcp) = (world.cli_ok(&["create"]), Mcp::spawn(world.fumehood().arg("mcp")));
    let call = |command: &str, state: &Value| {
        let mut params = json!({"name": "exec", "_meta": meta_of_2026(json!({"elicitation": {}}))});
        params["arguments"] = json!({"sandbox_id": id, "command": command});
        params["inputResponses"] = json!({"approval": {"action": "accept", "content": {"approve": "once"}}});
        if state.is_string() {
            params["requestState"] = state.clone();
        }
        mcp.request("tools/call", params)["result"].take()
    };
    let state = call("touch a", &Value::Null)["requestState"].take();
    assert_mentions!(call("touch b", &state), "conflict: ");
    assert_eq!(world.cli_ok(&["exec", &id, "ls"]), "");
    assert_eq!(call("touch a", &state)["structuredContent"]["exit_code"], 0);
    assert_mentions!(call("touch a", &state), "conflict: ", "may have run");
    assert_eq!(world.events("approval_granted").len(), 1);
}

fn the_typescript_clients_approve_and_decline(world: &World) {
    world.configure(ASKS);
    checkout!(world, "tests/clients/asking.mjs");
    let (served, program) = (Served::start(world, &["--trust-dialogs"]), binary().display().to_string());
    let (program, http, sse) = (program.as_str(), "$URL/mcp", "$URL/sse");
    for (server, revision) in
        [(program, "2025"), (program, "2026"), (http, "2025"), (http, "2026"), (sse, "2025")]
    {
        served.sh(
            world,
            &format!("{}node ~/checkout/tests/clients/asking.mjs {server} {revision}", world.with_node()),
        );
        assert_mentions!(text(&world.events("approval_granted").pop().unwrap()["via"]), revision);
    }
}

fn the_python_client_approves_over_each_transport(world: &World) {
    world.configure(ASKS);
    checkout!(world, "tests/clients/transports.py");
    let (python, program) = (setting("PYTHON").unwrap(), binary());
    let script =
        format!("{} ~/checkout/tests/clients/transports.py {} $URL", python.display(), program.display());
    Served::start(world, &["--trust-dialogs"]).sh(world, &script);
    assert_eq!(world.events("approval_granted").len(), 5);
}

cases! {
    a_dialog_that_is_never_shown_leaves_the_command_line,
    a_client_that_declines_by_itself_leaves_it_too,
    a_reply_counts_once_and_only_with_its_own_call,
    the_typescript_clients_approve_and_decline [NodeClients],
    the_python_client_approves_over_each_transport [PythonClient],
}
