//! A file keeps its encoding, byte order mark and line endings through every tool.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{World, text};
use crate::{assert_mentions, cases};

type Save = fn(&str) -> Vec<u8>;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

/// Each file's name, the `encoding` that it needs, and how it is saved.
const FORMS: [(&str, Option<&str>, Save); 8] = [
    ("plain", None, |text| text.into()),
    ("crlf", None, |text| text.replace('\n', "\r\n").into()),
    ("marked", None, |text| format!("\u{feff}{text}").into()),
    ("little", None, |text| utf16(&format!("\u{feff}{}", text.replace('\n', "\r\n")), u16::to_le_bytes)),
    ("big", None, |text| utf16(&format!("\u{feff}{text}"), u16::to_be_bytes)),
    ("unmarked", Some("utf-16le"), |text| utf16(text, u16::to_le_bytes)),
    ("latin", Some("latin-1"), |text| {
        text.chars().map(|character| u8::try_from(character).unwrap()).collect()
    }),
    ("marked_crlf", Some("utf8"), |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into()),
];

fn every_tool_keeps_the_form_of_a_file(world: &World) {
    FORMS.iter().for_each(|(name, _, save)| drop(world.write(name, save("café\ntwo\nthree\n"))));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    for (name, encoding, _) in FORMS {
        let call = |tool, mut arguments: Value| {
            (arguments["path"], arguments["encoding"]) = (name.into(), json!(encoding));
            sandbox.call(tool, arguments)
        };
        let read = |arguments| text(&call("read_file", arguments)["content"]).replace(['\r', '\u{feff}'], "");
        assert_eq!(
            [read(json!({})), read(json!({"offset": 1, "limit": 1}))],
            ["café\ntwo\nthree\n", "two\n"],
            "{name}"
        );
        call("write_file", json!({"content": "café\nnaïve\nthree\n"}));
        call("edit_file", json!({"old_text": "ïve\nthree", "new_text": "ïf\nÿ\nthree"}));
        call("write_file", json!({"content": "über\n", "append": true}));
    }
    let diff = sandbox.call("changes", json!({"paths": ["big", "latin"]}))["diff"].take();
    assert_mentions!(text(&diff), "-two\n+naïf\n+ÿ\n", "+na\\xeff\n");
    sandbox.apply();
    for (name, _, save) in FORMS {
        assert_eq!(
            fs::read(world.project.join(name)).unwrap(),
            save("café\nnaïf\nÿ\nthree\nüber\n"),
            "{name}"
        );
    }
}

fn a_call_that_would_change_the_encoding_is_refused(world: &World) {
    FORMS.iter().for_each(|(name, _, save)| drop(world.write(name, save("café\n"))));
    world.write("ascii", "abc\n");
    world.write("late", [&b"c"[..], &[b'\n'; 100_000], b"\xe9"].concat());
    world.write("shift_jis", b"\x95\\ \\");
    world.write("wide", b"\xff\xfe\0\0c\0\0\0");
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    for (path, encoding, new, cause) in [
        ("latin", None, "ï", "Give its `encoding`"),
        ("latin", Some("utf8"), "ï", "Give its `encoding`"),
        ("latin", Some("latin1"), "→", "has no `→`"),
        ("plain", Some("latin1"), "ï", "is UTF-8"),
        ("ascii", Some("utf-16le"), "x", "is UTF-8"),
        ("late", None, "ï", "Give its `encoding`"),
        ("unmarked", None, "x", "Give its `encoding`"),
        ("wide", None, "x", "iconv"),
        ("plain", Some("ebcdic"), "x", "no known encoding"),
    ] {
        let edit = json!({"path": path, "encoding": encoding, "old_text": "c", "new_text": new});
        let write = |append| json!({"path": path, "encoding": encoding, "content": new, "append": append});
        for (tool, arguments) in
            [("edit_file", edit), ("write_file", write(false)), ("write_file", write(true))]
        {
            assert_mentions!(sandbox.refusal("invalid_argument", tool, arguments), cause);
        }
    }
    let slashes = json!({"path": "shift_jis", "old_text": "\\", "new_text": "/", "replace_all": true});
    assert_mentions!(sandbox.refusal("invalid_argument", "edit_file", slashes), "Give its `encoding`");
    assert_mentions!(
        sandbox.call("write_file", json!({"path": "crlf", "content": "café\n"}))["notes"],
        "line endings"
    );
    assert_eq!(sandbox.changed(), [""; 0]);
}

fn edits_of_a_utf16_file_are_merged_and_reviewed(world: &World) {
    let save = FORMS[3].2;
    world.write("f", save("1\n2\n3\n4\n5\n"));
    let mcp = world.mcp();
    let sandbox = mcp.on_project();
    sandbox.call("edit_file", json!({"path": "f", "old_text": "1", "new_text": "agent"}));
    world.write("f", save("1\n2\n3\n4\nuser\n"));
    sandbox.apply();
    assert_eq!(fs::read(world.project.join("f")).unwrap(), save("agent\n2\n3\n4\nuser\n"));
    sandbox.call("edit_file", json!({"path": "f", "old_text": "3", "new_text": "a\u{202e}b"}));
    assert_eq!(sandbox.changed(), ["modified f invisible_unicode"]);
}

fn a_file_that_cannot_be_read_is_not_replaced_in_another_encoding(world: &World) {
    let mcp = world.mcp();
    let sandbox = mcp.sandbox();
    // Root can read any file, and then the encoding is the cause.
    let is_root = sandbox.sh("printf 'caf\\351\\n' >f; chmod 200 f; id -u") == "0\n";
    let code = if is_root { "invalid_argument" } else { "denied" };
    sandbox.refusal(code, "write_file", json!({"path": "f", "content": "thé\n"}));
    assert_eq!(sandbox.sh("chmod 600 f; wc -c <f"), "5\n");
}

cases! {
    a_file_that_cannot_be_read_is_not_replaced_in_another_encoding,
    every_tool_keeps_the_form_of_a_file,
    a_call_that_would_change_the_encoding_is_refused,
    edits_of_a_utf16_file_are_merged_and_reviewed,
}
