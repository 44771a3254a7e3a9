//! Detects a Python project's package manager and its version, and builds the commands that install with it.

use serde_json::{Value, json};

use super::component::{Component, Folder, is_version};
use crate::api::{Preset, shell_word};

/// The first two files hold all that a project needs, and the rest may hold only its tools.
const REQUIREMENTS_FILES: [&str; 8] = [
    "requirements.txt",
    "requirements/base.txt",
    "requirements/dev.txt",
    "requirements/test.txt",
    "requirements-dev.txt",
    "requirements_dev.txt",
    "dev-requirements.txt",
    "requirements-test.txt",
];

/// A package manager other than pip.
struct Manager {
    name: &'static str,
    /// The version to install, only where the sandbox lacks the user's own copy of the manager.
    version: Option<String>,
    /// The arguments that install. They never remove a package from an environment that has come from the host.
    arguments: &'static str,
    check: &'static str,
}

pub fn component(folder: &Folder<'_>) -> Option<Component> {
    let manifest = table(folder, "pyproject.toml");
    let (setup, inputs, check) = match manager(folder, &manifest) {
        Some(manager) => (manager.commands(), None, manager.check),
        None => {
            let (setup, inputs) = pip(folder, &manifest)?;
            (setup, inputs, "python3 -m pip --version || python3 -m ensurepip --version")
        }
    };
    Some(Component { preset: Preset::Pip, template: Some("python"), check, setup, inputs })
}

/// Reads a TOML file as JSON. Returns null if there is no such file.
fn table(folder: &Folder<'_>, file: &str) -> Value {
    json!(folder.text(file).map(|text| text.parse::<toml::Table>().unwrap_or_default()))
}

/// Returns the manager, unless it is pip. A lock file decides. Without one, only Poetry's and Pipenv's manifests are
/// beyond pip.
fn manager(folder: &Folder<'_>, manifest: &Value) -> Option<Manager> {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let poetry = || {
        let header = folder.text("poetry.lock").unwrap_or_default();
        let of_lock =
            header.lines().next().and_then(|line| line.split_once("by Poetry ")?.1.split(' ').next());
        Manager {
            name: "poetry",
            version: of_lock
                .filter(|version| is_version(version))
                .map(Into::into)
                .or(text(&manifest["tool"]["poetry"]["requires-poetry"])),
            arguments: "install --no-interaction",
            check: "poetry --version || python3 -m ensurepip --version",
        }
    };
    let pipenv = |arguments| Manager {
        name: "pipenv",
        version: None,
        arguments,
        check: "pipenv --version || python3 -m ensurepip --version",
    };
    if folder.has("uv.lock") {
        Some(Manager {
            name: "uv",
            version: text(&table(folder, "uv.toml")["required-version"])
                .or(text(&manifest["tool"]["uv"]["required-version"])),
            arguments: "sync --frozen --inexact",
            check: "uv --version || python3 -m ensurepip --version",
        })
    } else if folder.has("poetry.lock") {
        Some(poetry())
    } else if folder.has("pdm.lock") {
        Some(Manager {
            name: "pdm",
            version: None,
            arguments: "sync",
            check: "pdm --version || python3 -m ensurepip --version",
        })
    } else if folder.has("Pipfile.lock") {
        Some(pipenv("sync --dev"))
    } else if manifest["tool"]["poetry"].is_object() {
        Some(poetry())
    } else {
        (folder.has("Pipfile") && !folder.has(REQUIREMENTS_FILES[0]))
            .then(|| pipenv("install --dev --skip-lock"))
    }
}

impl Manager {
    /// Returns the set-up commands. A missing manager gets an environment of its own, so that its dependencies do not
    /// mix with the project's.
    fn commands(&self) -> Vec<String> {
        let Self { name, version, arguments, .. } = self;
        let requirement = match version.as_deref().filter(|version| is_version(version)) {
            Some(exact) if exact.starts_with(|first: char| first.is_ascii_digit()) => {
                format!("{name}=={exact}")
            }
            range => format!("{name}{}", range.unwrap_or_default()),
        };
        let own = format!("~/.local/share/{name}-venv");
        let install = format!("python3 -m venv {own} && {own}/bin/pip install {}", shell_word(&requirement));
        let link = format!("mkdir -p ~/.local/bin && ln -sf {own}/bin/{name} ~/.local/bin/");
        vec![
            format!("command -v {name} >/dev/null || {{ {install} && {link}; }}"),
            format!("PATH=\"$PATH:$HOME/.local/bin\" {name} {arguments}"),
        ]
    }
}

/// Returns pip's commands, and the files that they read if those are known. Returns `None` unless this is a Python
/// project.
fn pip(folder: &Folder<'_>, manifest: &Value) -> Option<(Vec<String>, Option<Vec<String>>)> {
    let lists = Vec::from_iter(REQUIREMENTS_FILES.into_iter().filter(|list| folder.has(list)));
    let is_package =
        folder.has("setup.py") || manifest.get("project").or(manifest.get("build-system")).is_some();
    if lists.is_empty() && !is_package {
        return manifest.is_object().then_some((Vec::new(), None));
    }
    let environment = [".venv", "venv"].into_iter().find(|name| folder.has(&format!("{name}/pyvenv.cfg")));
    let python = environment.map_or("python3".into(), |name| format!("{name}/bin/python"));
    let mut commands =
        Vec::from_iter(environment.map(|name| format!("test -x {python} || python3 -m venv --clear {name}")));
    // An environment that uv has made has no pip.
    commands.push(format!("{python} -m pip --version || {python} -m ensurepip"));
    let install =
        lists.iter().fold(format!("{python} -m pip install"), |line, list| format!("{line} -r {list}"));

    if is_package && !lists.iter().any(|list| REQUIREMENTS_FILES[..2].contains(list)) {
        let extras = ["dev", "test", "tests"]
            .into_iter()
            .filter(|extra| manifest["project"]["optional-dependencies"].get(extra).is_some());
        commands.push(match Vec::from_iter(extras).join(",") {
            extras if extras.is_empty() => format!("{install} -e ."),
            extras => format!("{install} -e '.[{extras}]'"),
        });
        return Some((commands, None));
    }
    let reads_more = |list: &&str| {
        folder.text(list).unwrap_or_default().lines().any(|line| {
            line.trim_start().starts_with(['-', '.']) && !line.contains("--hash") || line.contains("file:")
        })
    };
    commands.push(install);
    Some((
        commands,
        (!lists.iter().any(reads_more)).then(|| lists.iter().map(|list| list.to_string()).collect()),
    ))
}
