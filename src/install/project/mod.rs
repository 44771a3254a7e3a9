//! What a project needs of a sandbox, told from its files: for `fumehood init`.
//!
//! The files are only read. Of what they hold, only paths and versions reach a command, and each is quoted.
//! Every command must work whether or not the host's dependency folders have come into the sandbox.

mod node;
mod python;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use crate::api::{Preset, shell_word};
use crate::store::read_settings;

/// Where a manifest is not one of the project's own parts.
const PASSED_OVER: [&str; 9] =
    ["node_modules", "vendor", "target", "venv", "docs", "examples", "example", "tests", "third_party"];
const MAX_PARTS: usize = 8;
/// The longest version, or range of versions, that is taken from a file.
const MAX_VERSION: usize = 64;

/// One language's side of a project, in one folder.
pub struct Part {
    pub preset: Preset,
    /// The built-in template that has its tools.
    pub template: Option<&'static str>,
    /// Succeeds where they are.
    pub check: &'static str,
    pub setup: Vec<String>,
    /// All that `setup` reads. `None` if that may be anything.
    inputs: Option<Vec<String>>,
}

struct Folder<'a>(&'a Path);

impl Folder<'_> {
    fn has(&self, name: &str) -> bool {
        self.0.join(name).is_file()
    }

    fn text(&self, name: &str) -> Option<String> {
        let bytes = read_settings(&self.0.join(name)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace('\0', ""))
    }

    /// Whether its part of this language takes in the folders below.
    fn covers(&self, part: &Part) -> bool {
        match part.preset {
            Preset::Npm => {
                self.has("pnpm-workspace.yaml")
                    || self.text("package.json").is_some_and(|text| text.contains("\"workspaces\""))
            }
            Preset::Pip => !part.setup.is_empty(),
            _ => true,
        }
    }

    /// Cargo fetches what it needs as it builds, and could not do so beforehand from its manifests alone.
    fn rust(&self) -> Option<Part> {
        self.has("Cargo.toml").then_some(Part {
            preset: Preset::Cargo,
            template: Some("rust"),
            check: "cargo --version",
            setup: Vec::new(),
            inputs: None,
        })
    }

    fn go(&self) -> Option<Part> {
        let inputs = Some(["go.mod", "go.sum", "go.work*"].map(Into::into).into());
        self.has("go.mod").then(|| Part {
            preset: Preset::Go,
            template: Some("go"),
            check: "go version",
            setup: vec!["go mod download".into()],
            inputs,
        })
    }

    fn conda(&self) -> Option<Part> {
        let is_used = self.has("environment.yml") || self.has("environment.yaml");
        is_used.then_some(Part {
            preset: Preset::Conda,
            template: None,
            check: "true",
            setup: Vec::new(),
            inputs: None,
        })
    }
}

/// Whether the text is a version or a range of versions, and so names no URL, path or other package.
fn is_version(text: &str) -> bool {
    text.len() <= MAX_VERSION
        && text
            .trim_start_matches(['^', '~', '<', '>', '=', '!', ' '])
            .starts_with(|first: char| first.is_ascii_digit())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || ".-^~<>=!*|, ".contains(letter))
}

/// Returns the project's wrapper for a JVM build tool, if it has one.
pub fn jvm_wrapper(project: &Path) -> Option<&'static str> {
    ["gradlew", "mvnw"].into_iter().find(|name| Folder(project).has(name))
}

/// A language that the top folder does not cover is looked for one folder down.
pub fn parts(project: &Path) -> Vec<Part> {
    let is_own = |name: &String| {
        !name.starts_with('.') && !PASSED_OVER.contains(&name.as_str()) && !name.contains(char::is_control)
    };
    let folders = fs::read_dir(project)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let mut names =
        Vec::from_iter(folders.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_own));
    names.sort();
    let languages: [fn(&Folder<'_>) -> Option<Part>; 5] =
        [node::part, python::part, |at| at.rust(), |at| at.go(), |at| at.conda()];
    let each = |find: fn(&Folder<'_>) -> Option<Part>| {
        let below = |name: &String| {
            let part = find(&Folder(&project.join(name)))?;
            Some(Part {
                setup: Vec::from_iter(
                    part.setup
                        .iter()
                        .map(|line| format!("cd {} && {line}", shell_word(&format!("./{name}")))),
                ),
                // A pattern with a slash starts at the top.
                inputs: part.inputs.map(|all| {
                    all.into_iter()
                        .map(|one| if one.contains('/') { format!("**/{one}") } else { one })
                        .collect()
                }),
                ..part
            })
        };
        let top = find(&Folder(project));
        let most = if top.as_ref().is_some_and(|part| Folder(project).covers(part)) { 0 } else { MAX_PARTS };
        Vec::from_iter(top.into_iter().chain(names.iter().filter_map(below).take(most)))
    };
    languages.into_iter().flat_map(each).collect()
}

/// The project's file. A `template` of `None` leaves the choice to the user's config.
pub fn proposal(parts: &[&Part], presets: &[Preset], template: Option<&str>) -> String {
    let list = |items: Vec<String>| {
        let distinct = items.iter().enumerate().filter(|(place, item)| !items[..*place].contains(item));
        toml::Value::from(Vec::from_iter(distinct.map(|(_, item)| item.as_str())))
    };
    let mut text = "# Sandboxes for this project. After each edit, run `fumehood policy trust`.\n".to_owned();
    text.extend(template.map(|name| format!("template = \"{name}\"\n")));
    let with_setup = Vec::from_iter(parts.iter().filter(|part| !part.setup.is_empty()));
    if !with_setup.is_empty() {
        let _ = writeln!(
            text,
            "\n# Run before the agent starts, and cached.\nsetup = [\n{}]",
            String::from_iter(
                with_setup
                    .iter()
                    .flat_map(|part| &part.setup)
                    .map(|line| format!("    {},\n", toml::Value::from(line.as_str())))
            )
        );
        if let Some(inputs) = with_setup.iter().map(|part| part.inputs.clone()).collect::<Option<Vec<_>>>() {
            let _ = writeln!(text, "setup_inputs = {}", list(inputs.concat()));
        }
    }
    if !presets.is_empty() {
        let allowed = list(presets.iter().map(|preset| format!("@{preset}")).collect());
        let _ = writeln!(
            text,
            "\n[network]\n# Downloads from the registries that your own package managers use.\nallow = {allowed}"
        );
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Policy;

    fn setup(files: &[(&str, &str)]) -> (Vec<String>, Option<Vec<String>>) {
        let project = tempfile::tempdir().unwrap();
        for (path, content) in files {
            fs::create_dir_all(project.path().join(path).parent().unwrap()).unwrap();
            fs::write(project.path().join(path), content).unwrap();
        }
        let text = proposal(&Vec::from_iter(&parts(project.path())), &[Preset::Npm], None);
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
