//! Reads files such as `package.json`, in which some keys run code, some name dependencies, and most do neither.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::api::Flag;
use crate::util::text::BOM;

const MAX_SIZE: usize = 2 << 20;
const JSON: [&str; 4] = ["package.json", "composer.json", "deno.json", "deno.jsonc"];
const TOML: [&str; 3] = ["cargo.toml", "pyproject.toml", "pipfile"];

/// Any tool may keep its hooks in a JSON manifest, so there all but these keys count as running code.
#[rustfmt::skip]
const HARMLESS: [&str; 24] = [
    "name", "version", "description", "keywords", "homepage", "bugs", "author", "authors", "contributors", "funding",
    "repository", "private", "type", "main", "module", "browser", "types", "typings", "exports", "files", "engines",
    "sideeffects", "browserslist", "$schema",
];
/// A key that contains one of these words is about dependencies.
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

/// Returns whether a file name, which must be in lower case, is a manifest's.
pub fn is_manifest(name: &str) -> bool {
    JSON.contains(&name) || TOML.contains(&name)
}

/// Returns the keys that changed and matter, each as a line. What cannot be parsed may be anything.
pub fn compare(name: &str, old: &[u8], new: &[u8]) -> Vec<(Flag, String)> {
    let is_json = JSON.contains(&name);
    let parse = |text: &[u8]| {
        let mut values = BTreeMap::new();
        flatten(Vec::new(), parse(name, text)?, &mut values, &mut { MAX_SIZE }).map(|()| values)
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

/// Collects each value under its whole key. Returns `None` if the keys, each with all those above it, use up the
/// `budget`.
fn flatten(
    key: Vec<String>,
    value: Value,
    values: &mut BTreeMap<Vec<String>, Value>,
    budget: &mut usize,
) -> Option<()> {
    *budget = budget.checked_sub(key.iter().map(|name| name.len() + size_of::<String>()).sum())?;
    match value {
        Value::Object(table) => table
            .into_iter()
            .try_for_each(|(name, value)| flatten([key.clone(), vec![name]].concat(), value, values, budget)),
        value => values.insert(key, value).is_none().then_some(()),
    }
}

/// Returns the commands that a manifest runs unasked: at an install, from a git hook, or as a build script.
pub fn run_by(name: &str, text: &[u8]) -> Vec<String> {
    fn strings(value: &Value) -> Vec<String> {
        match value {
            Value::String(command) => vec![command.clone()],
            Value::Array(values) => values.iter().flat_map(strings).collect(),
            Value::Object(values) => values.values().flat_map(strings).collect(),
            _ => Vec::new(),
        }
    }
    let whole = parse(name, text).unwrap_or_default();
    let scripts = ["preinstall", "install", "postinstall", "prepare"].map(|event| &whole["scripts"][event]);
    let hooks = ["husky", "lint-staged", "simple-git-hooks", "gitHooks"].map(|tool| &whole[tool]);
    scripts.into_iter().chain(hooks).chain([&whole["package"]["build"]]).flat_map(strings).collect()
}

/// Returns the commands that `npm run NAME` runs, from a `package.json`.
pub fn script(text: &[u8], name: &str) -> Vec<String> {
    let whole = parse("package.json", text).unwrap_or_default();
    let command = |prefix| whole["scripts"][format!("{prefix}{name}")].as_str().map(Into::into);
    ["pre", "", "post"].into_iter().filter_map(command).collect()
}

fn parse(name: &str, text: &[u8]) -> Option<Value> {
    match str::from_utf8(text).ok().filter(|text| text.len() <= MAX_SIZE)?.trim_start_matches(BOM) {
        "" => Some(Value::Object(Default::default())),
        text if JSON.contains(&name) => serde_json::from_str(text).ok(),
        text => serde_json::to_value(text.parse::<toml::Table>().ok()?).ok(),
    }
}

/// Returns the flag for a changed key. The outermost name that means something decides.
fn flag(key: &[String], is_json: bool) -> Option<Flag> {
    let of_name = |name: &str| match |parts: &[&str]| parts.iter().any(|part| name.contains(part)) {
        _ if name == "description" => None,
        has if has(&["license"]) => Some(Flag::License),
        has if has(&DEPENDING) => Some(Flag::Dependencies),
        has => has(&RUNNING).then_some(Flag::RunsOnHost),
    };
    let mut names = key.iter().map(|name| name.to_lowercase());
    if is_json {
        names
            .next()
            .or(Some(String::new()))
            .filter(|top| !HARMLESS.contains(&top.as_str()))
            .map(|top| of_name(&top).unwrap_or(Flag::RunsOnHost))
    } else {
        names.find_map(|name| of_name(&name))
    }
}
