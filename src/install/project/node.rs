//! Detects a Node project's package manager and its version, and builds the command that installs with it.

use serde_json::Value;

use super::component::{Component, Folder, is_version};
use crate::api::{Preset, shell_word};

/// Runs a package with npx. The prefix lies outside the project, where `devEngines` would make npm refuse to start
/// another manager.
const NPX: &str = "npx --yes --prefix /tmp";

#[derive(Clone, Copy, PartialEq)]
enum Manager {
    Npm,
    Pnpm,
    Yarn,
    Bun,
}

/// Of several lock files, the first here decides. npm's come last, since a stray `npm install` leaves one.
const LOCK_FILES: [(&str, Manager); 6] = [
    ("pnpm-lock.yaml", Manager::Pnpm),
    ("bun.lock", Manager::Bun),
    ("bun.lockb", Manager::Bun),
    ("yarn.lock", Manager::Yarn),
    ("npm-shrinkwrap.json", Manager::Npm),
    ("package-lock.json", Manager::Npm),
];

impl Manager {
    fn named(name: &str) -> Option<Self> {
        [Self::Npm, Self::Pnpm, Self::Yarn, Self::Bun].into_iter().find(|manager| manager.name() == name)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Npm => "npm",
            Self::Pnpm => "pnpm",
            Self::Yarn => "yarn",
            Self::Bun => "bun",
        }
    }
}

pub fn component(folder: &Folder<'_>) -> Option<Component> {
    let text = folder.text("package.json")?;
    let manifest: Value = serde_json::from_str(&text).unwrap_or_default();
    let declared = declared(&manifest);
    let lock = LOCK_FILES
        .into_iter()
        .find(|&(file, manager)| folder.has(file) && declared.is_none_or(|(named, _)| named == manager));
    let manager =
        declared.map(|(named, _)| named).or(lock.map(|(_, manager)| manager)).unwrap_or(Manager::Npm);
    let versions = [
        declared.and_then(|(_, version)| version),
        manifest["volta"][manager.name()].as_str(),
        // For npm that is usually an old lower bound, which the installed npm meets.
        manifest["engines"][manager.name()].as_str().filter(|_| manager != Manager::Npm),
    ];
    let version = versions.into_iter().flatten().find(|version| is_version(version));
    let is_locked = lock.is_some();
    let setup = match manager {
        Manager::Npm => npm(version, is_locked),
        Manager::Pnpm => pnpm(folder, version, is_locked),
        Manager::Yarn => yarn(folder, version, is_locked),
        Manager::Bun => bun(folder, version, is_locked),
    };

    let reads_more = ["preinstall", "install", "postinstall", "prepare"]
        .iter()
        .any(|script| manifest["scripts"].get(script).is_some())
        || ["\"workspaces\"", "\"file:", "\"link:", "\"patchedDependencies\""]
            .iter()
            .any(|mark| text.contains(mark))
        || ["pnpm-workspace.yaml", ".pnpmfile.cjs", ".yarnrc.yml", ".yarnrc", "bunfig.toml", "binding.gyp"]
            .iter()
            .any(|file| folder.has(file));
    let inputs = ["package.json", ".npmrc"].into_iter().chain(lock.map(|(file, _)| file));
    Some(Component {
        preset: Preset::Npm,
        template: Some("node"),
        check: if manager == Manager::Bun && !setup.starts_with(NPX) {
            "bun --version || npm --version"
        } else {
            "npm --version"
        },
        inputs: (!reads_more).then(|| inputs.map(Into::into).collect()),
        setup: vec![setup],
    })
}

/// Returns the manager that `packageManager` or else `devEngines` names, with any version.
fn declared(manifest: &Value) -> Option<(Manager, Option<&str>)> {
    let by_field = manifest["packageManager"].as_str().and_then(|named| {
        let (name, version) = named.split_once('@').unwrap_or((named, ""));
        Some((Manager::named(name)?, version.split('+').next()))
    });
    let engines = &manifest["devEngines"]["packageManager"];
    let engine = engines.get(0).unwrap_or(engines);
    by_field.or_else(|| Some((Manager::named(engine["name"].as_str()?)?, engine["version"].as_str())))
}

fn fetched(package: &str, version: &str) -> String {
    format!("{NPX} {}", shell_word(&format!("{package}@{version}")))
}

/// Returns a command that prefers the user's own program, which is the best guess where the project names no version.
fn installed_or_fetched(name: &str, version: &str, arguments: &str) -> String {
    format!(
        "if command -v {name} >/dev/null; then {name} {arguments}; else {} {arguments}; fi",
        fetched(name, version)
    )
}

/// Returns the value of the first line with this key, in a file of YAML or JSON.
fn value_in(folder: &Folder<'_>, file: &str, key: &str) -> Option<String> {
    let text = folder.text(file)?;
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = pairs.find(|(name, _)| name.trim_matches([' ', '"']) == key)?;
    Some(value.trim_matches([' ', '"', '\'', ',']).into())
}

/// Returns npm's command. `npm ci` would delete a `node_modules` that has come from the host, and download all of it
/// again.
fn npm(version: Option<&str>, is_locked: bool) -> String {
    let npm = version.map_or("npm".into(), |version| fetched("npm", version));
    if is_locked {
        format!("if [ -d node_modules ]; then {npm} install --no-save; else {npm} ci; fi")
    } else {
        format!("{npm} install --no-package-lock")
    }
}

fn pnpm(folder: &Folder<'_>, version: Option<&str>, is_locked: bool) -> String {
    // pnpm would otherwise ask before it replaces a `node_modules` that was made from another store.
    let lock = if is_locked { "--frozen-lockfile" } else { "--no-frozen-lockfile" };
    let arguments = format!("install {lock} --config.confirmModulesPurge=false");
    let last_used = value_in(folder, "node_modules/.modules.yaml", "packageManager");
    let last_used = last_used
        .as_deref()
        .and_then(|named| named.strip_prefix("pnpm@"))
        .filter(|version| is_version(version));
    let of_lock = match value_in(folder, "pnpm-lock.yaml", "lockfileVersion").as_deref() {
        Some("5.3") => Some("6"),
        Some("5.4") => Some("7"),
        Some("6.0" | "6.1") => Some("8"),
        _ => None,
    };
    match version.or(last_used).or(of_lock) {
        Some(version) => format!("{} {arguments}", fetched("pnpm", version)),
        None => installed_or_fetched("pnpm", "10", &arguments),
    }
}

fn yarn(folder: &Folder<'_>, version: Option<&str>, is_locked: bool) -> String {
    let [classic, berry] = ["install --frozen-lockfile", "install --immutable"]
        .map(|locked| if is_locked { locked } else { "install" });
    let is_inside = |path: &String| !path.starts_with('/') && !path.contains("..") && folder.has(path);
    if let Some(wrapper) = value_in(folder, ".yarnrc.yml", "yarnPath").filter(is_inside) {
        return format!("node {} {berry}", shell_word(&format!("./{}", wrapper.trim_start_matches("./"))));
    }
    // Only Berry's lock file has a `version:` line, and the first one is that of its format.
    let of_lock = match value_in(folder, "yarn.lock", "version").and_then(|format| format.parse().ok()) {
        Some(..=4_u32) => "2",
        Some(5 | 6) => "3",
        Some(_) => "4",
        None if folder.has(".yarnrc.yml") && !is_locked => "4",
        None => "1",
    };
    // A lower bound does not tell Yarn 1 from Berry.
    let version = version.filter(|version| !version.starts_with('>')).unwrap_or(of_lock);
    match version.split(|letter: char| !letter.is_ascii_digit()).find(|number| !number.is_empty()) {
        Some("0" | "1") => format!("{} {classic}", fetched("yarn", version)),
        // The package `yarn` stops at its first version.
        _ => format!("{} {berry}", fetched("@yarnpkg/cli-dist", version)),
    }
}

fn bun(folder: &Folder<'_>, version: Option<&str>, is_locked: bool) -> String {
    let arguments = if is_locked { "install --frozen-lockfile" } else { "install" };
    let of_file = folder.text(".bun-version");
    match version.or(of_file.as_deref().map(str::trim).filter(|version| is_version(version))) {
        Some(version) => format!("{} {arguments}", fetched("bun", version)),
        None => installed_or_fetched("bun", "1", arguments),
    }
}
