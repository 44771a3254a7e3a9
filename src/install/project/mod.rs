//! Detects from a project's files what it needs of a sandbox, for `fumehood init`.
//!
//! The files are only read. Of what they hold, only paths and versions reach a command, and each is quoted.
//! Every command must work whether or not the host's dependency folders have come into the sandbox.

mod component;
mod node;
mod python;

use std::fs;
use std::path::Path;

pub use self::component::Component;
use self::component::Folder;
use crate::api::{Preset, shell_word};

/// A manifest in these folders is not one of the project's own components.
const SKIPPED_FOLDERS: [&str; 9] =
    ["node_modules", "vendor", "target", "venv", "docs", "examples", "example", "tests", "third_party"];
const MAX_COMPONENTS: usize = 8;

/// Returns the project's wrapper for a JVM build tool, if it has one.
pub fn jvm_wrapper(project: &Path) -> Option<&'static str> {
    ["gradlew", "mvnw"].into_iter().find(|name| Folder(project).has(name))
}

/// Finds a project's components. A language that the top folder does not cover is looked for one folder down.
pub fn components(project: &Path) -> Vec<Component> {
    let is_own = |name: &String| {
        !name.starts_with('.')
            && !SKIPPED_FOLDERS.contains(&name.as_str())
            && !name.contains(char::is_control)
    };
    let folders = fs::read_dir(project)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut names =
        Vec::from_iter(folders.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_own));
    names.sort();
    let languages: [fn(&Folder<'_>) -> Option<Component>; 5] = [
        node::component,
        python::component,
        |folder| folder.rust(),
        |folder| folder.go(),
        |folder| folder.conda(),
    ];
    let each = |find: fn(&Folder<'_>) -> Option<Component>| {
        let below = |name: &String| {
            let component = find(&Folder(&project.join(name)))?;
            Some(Component {
                setup: Vec::from_iter(
                    component
                        .setup
                        .iter()
                        .map(|line| format!("cd {} && {line}", shell_word(&format!("./{name}")))),
                ),
                // A pattern with a slash starts at the top.
                inputs: component.inputs.map(|all| {
                    all.into_iter()
                        .map(|input| if input.contains('/') { format!("**/{input}") } else { input })
                        .collect()
                }),
                ..component
            })
        };
        let top = find(&Folder(project));
        let limit = if top.as_ref().is_some_and(|component| Folder(project).covers(component)) {
            0
        } else {
            MAX_COMPONENTS
        };
        Vec::from_iter(top.into_iter().chain(names.iter().filter_map(below).take(limit)))
    };
    languages.into_iter().flat_map(each).collect()
}

/// Returns the text of the project's config file. A `template` of `None` leaves the choice to the user's config.
pub fn proposal(components: &[&Component], presets: &[Preset], template: Option<&str>) -> String {
    let list = |items: Vec<String>| {
        let distinct = items.iter().enumerate().filter(|(index, item)| !items[..*index].contains(item));
        toml::Value::from(Vec::from_iter(distinct.map(|(_, item)| item.as_str())))
    };
    let mut text = "# Sandboxes for this project. After each edit, run `fumehood policy trust`.\n".to_owned();
    text.extend(template.map(|name| format!("template = \"{name}\"\n")));
    let with_setup = Vec::from_iter(components.iter().filter(|component| !component.setup.is_empty()));
    if !with_setup.is_empty() {
        text += &format!(
            "\n# Run before the agent starts, and cached.\nsetup = [\n{}]\n",
            String::from_iter(
                with_setup
                    .iter()
                    .flat_map(|component| &component.setup)
                    .map(|line| format!("    {},\n", toml::Value::from(line.as_str())))
            )
        );
        if let Some(inputs) =
            with_setup.iter().map(|component| component.inputs.clone()).collect::<Option<Vec<_>>>()
        {
            text += &format!("setup_inputs = {}\n", list(inputs.concat()));
        }
    }
    if !presets.is_empty() {
        let allowed = list(presets.iter().map(|preset| format!("@{preset}")).collect());
        text += &format!(
            "\n[network]\n# Downloads from the registries that your own package managers use.\nallow = {allowed}\n"
        );
    }
    text
}

#[cfg(test)]
mod tests {
    use super::component::is_version;
    use super::*;
    use crate::policy::Policy;

    fn setup(files: &[(&str, &str)]) -> (Vec<String>, Option<Vec<String>>) {
        let project = tempfile::tempdir().unwrap();
        for (path, content) in files {
            fs::create_dir_all(project.path().join(path).parent().unwrap()).unwrap();
            fs::write(project.path().join(path), content).unwrap();
        }
        let text = proposal(&Vec::from_iter(&components(project.path())), &[Preset::Npm], None);
        let policy = Policy::parse("c".as_ref(), text.as_bytes()).unwrap();
        (policy.setup.iter().map(ToString::to_string).collect(), policy.setup_inputs)
    }

    /// Each case has a project's files, and a part of its last command.
    fn expect(cases: &[(&[(&str, &str)], &str)]) {
        for (files, expected) in cases {
            let commands = setup(files).0;
            assert!(commands.last().unwrap().contains(expected), "{files:?}: {commands:?}");
        }
    }

    #[test]
    fn a_node_project_gets_its_own_manager_at_its_own_version() {
        let plain = ("package.json", "{}");
        let dev_engines = r#"{"devEngines": {"packageManager": [{"name": "pnpm", "version": "^9.1"}]}}"#;
        expect(&[
            (&[plain], "npm install --no-package-lock"),
            (&[plain, ("package-lock.json", "")], "then npm install --no-save; else npm ci; fi"),
            (
                &[
                    ("package.json", r#"{"packageManager": "npm@10"}"#),
                    ("yarn.lock", ""),
                    ("package-lock.json", ""),
                ],
                "npm@10 ci",
            ),
            (
                &[("package.json", r#"{"packageManager": "pnpm@9.1.0+sha"}"#), ("pnpm-lock.yaml", "")],
                "pnpm@9.1.0 install --frozen-lockfile",
            ),
            (
                &[("package.json", dev_engines), ("package-lock.json", "")],
                "'pnpm@^9.1' install --no-frozen-lockfile",
            ),
            (
                &[("package.json", r#"{"volta": {"yarn": "1.22.5"}}"#), ("yarn.lock", "")],
                "yarn@1.22.5 install --frozen-lockfile",
            ),
            (&[("package.json", r#"{"engines": {"pnpm": "8"}}"#), ("pnpm-lock.yaml", "")], "pnpm@8 install"),
            (&[plain, ("pnpm-lock.yaml", "lockfileVersion: '6.0'\n")], "pnpm@8 install"),
            (&[plain, ("pnpm-lock.yaml", "lockfileVersion: '9.0'\n")], "then pnpm install --frozen-lockfile"),
            (
                &[
                    plain,
                    ("pnpm-lock.yaml", ""),
                    ("node_modules/.modules.yaml", "packageManager: pnpm@9.4.0\n"),
                ],
                "pnpm@9.4.0 install",
            ),
            (&[plain, ("yarn.lock", "# yarn lockfile v1\n")], "yarn@1 install --frozen-lockfile"),
            (
                &[plain, ("yarn.lock", "__metadata:\n  version: 6\n")],
                "@yarnpkg/cli-dist@3 install --immutable",
            ),
            (
                &[("package.json", r#"{"packageManager": "yarn@4.1.0"}"#), ("yarn.lock", "")],
                "cli-dist@4.1.0 install --immutable",
            ),
            (
                &[
                    plain,
                    ("yarn.lock", ""),
                    (".yarnrc.yml", "yarnPath: .yarn/y.cjs\r\n"),
                    (".yarn/y.cjs", ""),
                ],
                "node ./.yarn/y.cjs install --immutable",
            ),
            (&[plain, ("bun.lock", "")], "then bun install --frozen-lockfile"),
            (&[plain, ("bun.lockb", ""), (".bun-version", "1.1.8\n")], "bun@1.1.8 install"),
        ]);
    }

    #[test]
    fn a_python_project_gets_its_own_manager_at_its_own_version() {
        expect(&[
            (&[("uv.lock", ""), ("requirements.txt", "")], "uv sync --frozen --inexact"),
            (&[("pyproject.toml", "tool.poetry.name = 'a'")], "poetry install"),
            (&[("pdm.lock", "")], "pdm sync"),
            (&[("Pipfile", "")], "pipenv install --dev --skip-lock"),
            (&[("Pipfile", ""), ("Pipfile.lock", "")], "pipenv sync --dev"),
            (
                &[("setup.py", ""), ("requirements-dev.txt", "")],
                "python3 -m pip install -r requirements-dev.txt -e .",
            ),
            (
                &[("pyproject.toml", "project.optional-dependencies.test = []")],
                "python3 -m pip install -e '.[test]'",
            ),
            (
                &[("pyproject.toml", "[tool.ruff]"), ("api/requirements.txt", "")],
                "cd ./api && python3 -m pip install -r",
            ),
            (
                &[("requirements.txt", ""), ("venv/pyvenv.cfg", "")],
                "venv/bin/python -m pip install -r requirements.txt",
            ),
        ]);
        let pins: [(&[_], _); 3] = [
            (&[("uv.lock", ""), ("pyproject.toml", "tool.uv.required-version = '>=0.5'")], "'uv>=0.5'"),
            (&[("uv.lock", ""), ("uv.toml", "required-version = '0.5.1'")], "uv==0.5.1"),
            (
                &[("poetry.lock", "# This file is automatically @generated by Poetry 1.8.3 and should")],
                "poetry==1.8.3",
            ),
        ];
        for (files, expected) in pins {
            assert!(setup(files).0[0].contains(expected), "{:?}", setup(files));
        }
    }

    #[test]
    fn inputs_are_named_only_where_they_are_all_known() {
        let cases: [(&[_], _); 6] = [
            (&[("package.json", "{}"), ("package-lock.json", "")], true),
            (&[("package.json", "\u{feff}{\"scripts\": {\"prepare\": \"\"}}")], false),
            (&[("requirements.txt", "a")], true),
            (&[("requirements.txt", "a\r\n-e .")], false),
            (&[("uv.lock", "")], false),
            (&[("go.mod", ""), ("docs/requirements.txt", ""), ("Cargo.toml", "")], true),
        ];
        for (files, has_inputs) in cases {
            assert_eq!(setup(files).1.is_some(), has_inputs, "{files:?}");
        }
    }

    #[test]
    fn inputs_are_found_one_folder_down() {
        assert_eq!(setup(&[("api/requirements/base.txt", "")]).1.unwrap(), ["**/requirements/base.txt"]);
    }

    #[test]
    fn a_projects_text_stays_text() {
        let files =
            [("a';\"b/package.json", r#"{"packageManager": "pnpm@1;evil"}"#), ("a';\"b/pnpm-lock.yaml", "")];
        let [command] = setup(&files).0.try_into().unwrap();
        assert!(command.starts_with(r#"cd './a'\'';"b' && "#) && !command.contains("evil"), "{command}");
        for other in ["1;id", "npm:other@1", "https://example.com/a.tgz", "1/../a", "", "-1"] {
            assert!(!is_version(other), "{other}");
        }
    }
}
