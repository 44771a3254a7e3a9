use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use crate::harness::{World, text};
use crate::{assert_mentions, cases};

fn text_comes_back_exactly(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let content = "\u{feff}a\r\n\t$$ $& $1 \0 €";
    let written = sandbox.call("write_file", json!({"path": "~/notes/a b.txt", "content": content}));
    assert_eq!(written["size"], content.len());
    let read = sandbox.call("read_file", json!({"path": written["path"]}));
    assert_eq!(read, json!({"content": content, "size": content.len(), "truncated": false}));
    sandbox.call("write_file", json!({"path": written["path"], "content": ""}));
    assert_eq!(sandbox.sh("wc -c <~/'notes/a b.txt'"), "0\n");
}

fn eight_mebibytes_of_every_byte_come_back_the_same(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let bytes: Vec<u8> = (0..=255).chain(0..7).cycle().take(8 << 20).collect();
    let encoded = BASE64_STANDARD.encode(&bytes);
    sandbox.call("write_file", json!({"path": "blob", "content": encoded, "encoding": "base64"}));
    world.write("blob", &bytes);
    assert_eq!(sandbox.sh("sha256sum blob"), world.sh("sha256sum blob"));
    assert!(
        sandbox.call("read_file", json!({"path": "blob", "encoding": "base64", "limit": 8 << 20}))["content"]
            == encoded
    );
    let part =
        sandbox.call("read_file", json!({"path": "blob", "encoding": "base64", "offset": 254, "limit": 3}));
    assert_eq!(
        (text(&part["content"]), &part["next_offset"]),
        (&*BASE64_STANDARD.encode([254, 255, 0]), &json!(257))
    );
    assert_mentions!(sandbox.refusal("invalid_argument", "read_file", json!({"path": "blob"})), "base64");
}

fn pages_of_a_large_file_add_up_to_it(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("seq 50000 >f");
    assert_eq!(
        sandbox.call("read_file", json!({"path": "f", "offset": 9, "limit": 2}))["content"],
        "10\n11\n"
    );
    let (mut joined, mut offset) = (String::new(), Some(json!(0)));
    while let Some(from) = offset {
        let page = sandbox.call("read_file", json!({"path": "f", "offset": from}));
        joined += text(&page["content"]);
        offset = page.get("next_offset").cloned();
        assert_eq!(page["truncated"], offset.is_some());
    }
    assert!(joined == (1..=50000).map(|n| format!("{n}\n")).collect::<String>());
}

fn tools_and_commands_are_the_same_user(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.call("write_file", json!({"path": "a/b/c", "content": "x"}));
    let entries = &sandbox.call("read_file", json!({"path": "a/b"}))["entries"];
    assert_eq!(entries, &json!([{"name": "c", "kind": "file", "size": 1}]));
    sandbox.sh("rm -r a");
    sandbox.refusal("not_found", "read_file", json!({"path": "a/b/c"}));
}

fn a_write_keeps_the_mode_and_the_links(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("echo a much longer text >script; chmod 755 script; ln -s script soft; ln script hard");
    sandbox.call("write_file", json!({"path": "soft", "content": "echo new"}));
    assert_eq!(sandbox.sh("./hard; stat -c %a script; readlink soft"), "new\n755\nscript\n");
}

fn appends_sent_at_once_all_land(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    let append =
        |n| sandbox.with(json!({"path": "log", "content": format!("{n}\n").repeat(50_000), "append": true}));
    let calls: Vec<_> = (0..20).map(|n| mcp.begin_call("write_file", append(n))).collect();
    calls.into_iter().for_each(|call| drop(mcp.finish_call(call).unwrap()));
    assert_eq!(sandbox.sh("uniq log | wc -l; wc -l <log"), "20\n1000000\n");
}

fn what_is_endless_gets_a_quick_answer(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    sandbox.sh("mkfifo pipe; truncate -s 5G huge");
    for path in ["pipe", "/dev/zero"] {
        assert_mentions!(
            sandbox.refusal("invalid_argument", "read_file", json!({"path": path})),
            "not a regular file"
        );
        sandbox.refusal("invalid_argument", "write_file", json!({"path": path, "content": "x"}));
    }
    let huge = sandbox.call("read_file", json!({"path": "huge"}));
    assert_eq!((&huge["size"], &huge["truncated"]), (&json!(5u64 << 30), &json!(true)));
    sandbox.refusal("limit_exceeded", "read_file", json!({"path": "huge", "offset": 5}));
}

fn a_bad_write_loses_nothing(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.create(json!({"disk_mb": 2}));
    sandbox.sh("echo old >f");
    sandbox.refusal(
        "invalid_argument",
        "write_file",
        json!({"path": "f", "content": "not base64!", "encoding": "base64"}),
    );
    sandbox.refusal("invalid_argument", "write_file", json!({"path": "f/below", "content": "x"}));
    sandbox.refusal("invalid_argument", "write_file", json!({"path": ".", "content": "x"}));
    sandbox.refusal("limit_exceeded", "write_file", json!({"path": "f", "content": "x".repeat(3 << 20)}));
    assert_eq!(sandbox.sh("cat f"), "old\n");
}

cases! {
    text_comes_back_exactly,
    eight_mebibytes_of_every_byte_come_back_the_same,
    pages_of_a_large_file_add_up_to_it,
    tools_and_commands_are_the_same_user,
    a_write_keeps_the_mode_and_the_links,
    appends_sent_at_once_all_land,
    what_is_endless_gets_a_quick_answer,
    a_bad_write_loses_nothing,
}
