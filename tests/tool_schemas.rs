//! The published schemas are generated from the types. `UPDATE_SCHEMAS=1 cargo test --test tool_schemas` rewrites them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fumehood::doors::mcp::tools;

#[test]
fn the_published_schemas_match_the_types() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tool-schemas");
    let generated: BTreeMap<_, _> = tools::all()
        .iter()
        .map(|tool| {
            (folder.join(format!("{}.json", tool.name)), serde_json::to_string_pretty(tool).unwrap() + "\n")
        })
        .collect();
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        generated.iter().for_each(|(path, json)| fs::write(path, json).unwrap());
    }
    let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let published: BTreeMap<_, _> =
        paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect();
    assert!(
        published == generated,
        "tool-schemas/ has drifted; run: UPDATE_SCHEMAS=1 cargo test --test tool_schemas"
    );
}

#[test]
fn the_published_config_schema_matches_the_keys() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/config.schema.json");
    let generated = serde_json::to_string_pretty(&fumehood::policy::schema()).unwrap() + "\n";
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == generated, "it has drifted; run with UPDATE_SCHEMAS=1");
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
