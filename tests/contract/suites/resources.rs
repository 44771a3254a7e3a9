//! A sandbox's files, diff and timeline as MCP resources.

use serde_json::{Value, json};

use crate::harness::{Mcp, World, text};
use crate::{assert_mentions, cases};

fn read(mcp: &Mcp, sandbox: &str, rest: &str) -> Value {
    let reply =
        mcp.request("resources/read", json!({"uri": format!("fumehood://sandboxes/{sandbox}/{rest}")}));
    reply.get("error").unwrap_or(&reply["result"]["contents"][0]).clone()
}

fn each_that_is_listed_can_be_read(world: &World) {
    let mcp = world.mcp();
    assert_eq!(mcp.request("resources/list", json!({}))["result"]["resources"], json!([]));
    let sandbox = mcp.on_project();
    mcp.expect(|message| message["method"] == "notifications/resources/list_changed");
    sandbox.sh(r"echo hello >'a é'; printf '\0\377' >/tmp/b");

    let listed = mcp.request("resources/list", json!({}))["result"]["resources"].take();
    let [files, diff, audit] = [0, 1, 2].map(|place| {
        mcp.request("resources/read", json!({"uri": listed[place]["uri"]}))["result"]["contents"][0].take()
    });
    assert_mentions!(files["text"], "a é");
    assert_mentions!(diff["text"], "+hello");
    assert_mentions!(audit["text"], "echo hello");
    assert_eq!(read(&mcp, &sandbox.id, "files/a%20%C3%A9")["text"], "hello\n");
    assert_eq!(read(&mcp, &sandbox.id, "files//tmp/b")["blob"], "AP8=");
}

fn a_resource_is_no_way_round_the_gate(world: &World) {
    world.configure("rules = [{ action = 'deny', tool = 'read_file', path = '/tmp/private' }]");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.sh("echo CANARY >/tmp/private; truncate -s 9M large");
    let code =
        |mcp, rest| text(&read(mcp, &sandbox.id, rest)["message"]).split(':').next().unwrap().to_owned();
    assert_eq!(
        ["files/../tmp/private", "files/large", "files/absent", "other"].map(|rest| code(&mcp, rest)),
        ["denied", "limit_exceeded", "not_found", "not_found"]
    );
    world.write("../other/file", "");
    let stranger = Mcp::start(world.fumehood().args(["mcp", "--project", "../other"]));
    assert_eq!(["files/", "diff", "audit"].map(|rest| code(&stranger, rest)), ["not_found"; 3]);
}

cases! {
    each_that_is_listed_can_be_read,
    a_resource_is_no_way_round_the_gate,
}
