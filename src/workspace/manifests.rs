//! Files such as `package.json`, in which some keys run code, some name dependencies, and most do neither.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::api::Flag;

const JSON: [&str; 4] = ["package.json", "composer.json", "deno.json", "deno.jsonc"];
const TOML: [&str; 3] = ["cargo.toml", "pyproject.toml", "pipfile"];

/// Any tool may keep its hooks in a JSON manifest, so there all but these keys count as running code.
#[rustfmt::skip]
const HARMLESS: [&str; 24] = [
    "name", "version", "description", "keywords", "homepage", "bugs", "author", "authors", "contributors", "funding",
    "repository", "private", "type", "main", "module", "browser", "types", "typings", "exports", "files", "engines",
    "sideeffects", "browserslist", "$schema",
];
/// Parts of a key.
const DEPENDING: [&str; 10] = [
    "dependenc",
    "require",
    "overrides",
    "resolutions",
    "patch",
    "replace",
    "source",
    "packages",
    "index",
    "members",
];
const RUNNING: [&str; 11] = [
    "script",
    "build",
    "backend",
    "proc-macro",
    "proc_macro",
    "hook",
    "task",
    "plugin",
    "command",
    "addopts",
    "entry-points",
];

/// `name` is in lower case.
pub fn is_manifest(name: &str) -> bool {
    JSON.contains(&name) || TOML.contains(&name)
}

/// The keys that changed and matter, each as a line. What cannot be parsed may be anything.
pub fn compare(name: &str, old: &[u8], new: &[u8]) -> Vec<(Flag, String)> {
    let is_json = JSON.contains(&name);
    let parse = |text: &[u8]| {
        let text = str::from_utf8(text).ok()?.trim_start_matches('\u{feff}');
        let value = match (text, is_json) {
            ("", _) => Value::Object(Default::default()),
            (_, true) => serde_json::from_str(text).ok()?,
            _ => serde_json::to_value(text.parse::<toml::Table>().ok()?).ok()?,
        };
        let mut values = BTreeMap::new();
        flatten(Vec::new(), value, &mut values);
        Some(values)
    };
    let (old, Some(new)) = (parse(old).unwrap_or_default(), parse(new)) else {
        return vec![(Flag::RunsOnHost, "it cannot be parsed".into())];
    };
    let changed = BTreeSet::from_iter(old.keys().chain(new.keys()))
        .into_iter()
        .filter(|key| old.get(*key) != new.get(*key));
    let line = |key: &Vec<String>| {
        new.get(key).map_or_else(
            || format!("removes {}", key.join(".")),
            |value| format!("{} = {value}", key.join(".")),
        )
    };
    changed.filter_map(|key| Some((flag(key, is_json)?, line(key)))).collect()
}

fn flatten(key: Vec<String>, value: Value, values: &mut BTreeMap<Vec<String>, Value>) {
    match value {
        Value::Object(table) => table
            .into_iter()
            .for_each(|(name, value)| flatten([key.clone(), vec![name]].concat(), value, values)),
        value => drop(values.insert(key, value)),
    }
}

/// The outermost name that means something decides.
fn flag(key: &[String], is_json: bool) -> Option<Flag> {
    let of_name = |name: &str| match |parts: &[&str]| parts.iter().any(|part| name.contains(part)) {
        _ if name == "description" => None,
        has if has(&["license"]) => Some(Flag::License),
        has if has(&DEPENDING) => Some(Flag::Dependencies),
        has => has(&RUNNING).then_some(Flag::RunsOnHost),
    };
    let mut names = key.iter().map(|name| name.to_lowercase());
    match is_json {
        true => names
            .next()
            .or(Some(String::new()))
            .filter(|top| !HARMLESS.contains(&top.as_str()))
            .map(|top| of_name(&top).unwrap_or(Flag::RunsOnHost)),
        false => names.find_map(|name| of_name(&name)),
    }
}
