//! The files that are generated from the code. `UPDATE_GENERATED=1 cargo test --test generated` rewrites them.

mod reference;
mod sdks;
mod wire;

use std::fs;
use std::path::{Path, PathBuf};

use fumehood::frontends::mcp::tools;
use fumehood::install::{Client, instructions};
use serde_json::json;

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn check(path: &str, generated: String) {
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        fs::write(in_checkout(path), &generated).unwrap();
    }
    let is_current = fs::read_to_string(in_checkout(path)).is_ok_and(|published| published == generated);
    assert!(is_current, "{path} has drifted; run: UPDATE_GENERATED=1 cargo test --test generated");
}

fn pretty(value: &impl serde::Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap() + "\n"
}

#[test]
fn the_tools_schemas_and_reference_match_the_types() {
    let tools = tools::all();
    tools.iter().for_each(|tool| check(&format!("tool-schemas/{}.json", tool.name), pretty(tool)));
    assert_eq!(fs::read_dir(in_checkout("tool-schemas")).unwrap().count(), tools.len());
    check("docs/reference.md", reference::of(&tools));
}

#[test]
fn the_sdks_types_match_the_rest_api() {
    let document = fumehood::frontends::http::rest::openapi();
    check("docs/openapi.json", pretty(&document));
    check("sdks/python/src/fumehood/types.py", sdks::python(&document));
    check("sdks/typescript/src/types.ts", sdks::typescript(&document));
    check("sdks/go/types.go", sdks::go(&document));
}

#[test]
fn pythons_plain_client_matches_its_async_one() {
    let source = fs::read_to_string(in_checkout("sdks/python/src/fumehood/aio.py")).unwrap();
    check("sdks/python/src/fumehood/_plain.py", sdks::without_async(&source));
}

#[test]
fn the_configs_schema_matches_the_keys() {
    check("docs/config.schema.json", pretty(&fumehood::policy::schema()));
}

#[test]
fn the_wire_only_grows() {
    let (path, today) = ("src/wire/shape.txt", wire::shape());
    for line in fs::read_to_string(in_checkout(path)).unwrap().lines() {
        assert!(today.lines().any(|own| own == line), "an agent that still runs speaks this: {line}");
    }
    check(path, today);
}

#[test]
fn each_clients_instructions_match_the_skill() {
    check("claude-skill/cursor/fumehood.mdc", instructions::cursor_rules());
    check("claude-skill/windsurf/fumehood.md", instructions::windsurf_rules());
    for (client, path) in
        [(Client::ClaudeCode, "claude-code/settings.json"), (Client::Cursor, "cursor/permissions.json")]
    {
        let mut settings = json!({});
        for (key, entries) in instructions::permissions(client) {
            *key.iter().fold(&mut settings, |value, name| &mut value[name]) = json!(entries);
        }
        check(&format!("claude-skill/{path}"), pretty(&settings));
    }
}

#[test]
fn the_tool_list_costs_a_model_little_context() {
    let mut tools = tools::all();
    for tool in &mut tools {
        assert!((40..2048).contains(&tool.description.as_ref().unwrap().len()), "{}", tool.name);
        tool.output_schema = None;
    }
    let size = serde_json::to_string(&tools).unwrap().len();
    assert!(size <= 14_000, "{size} bytes");
}
