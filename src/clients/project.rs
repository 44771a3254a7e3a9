//! What a project needs of a sandbox, told from its files: for `fumehood init`.
//!
//! The files are only read. Of what they hold, nothing but a folder's name and some fixed words reach a command.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::api::{Preset, shell_word};
use crate::store::read_settings;

/// Where a manifest is not one of the project's own parts.
const PASSED_OVER: [&str; 9] =
    ["node_modules", "vendor", "target", "venv", "docs", "examples", "example", "tests", "third_party"];
const MAX_PARTS: usize = 8;

/// One language's side of a project, in one folder.
pub struct Part {
    pub preset: Preset,
    /// The built-in template that has its tools.
    pub template: Option<&'static str>,
    /// Succeeds where they are.
    pub check: &'static str,
    pub setup: Option<String>,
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

    fn node(&self) -> Option<Part> {
        let text = self.text("package.json")?;
        let manifest: Value = serde_json::from_str(&text).unwrap_or_default();
        // The version that the project names, if it does.
        let manager = |name: &str| {
            let version = manifest["packageManager"]
                .as_str()
                .and_then(|named| named.strip_prefix(name)?.strip_prefix('@')?.split('+').next());
            let version = version.filter(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'));
            match version {
                // The package `yarn` stops at its first version.
                Some(version) if name == "yarn" && !version.starts_with("1.") => {
                    format!("npx --yes @yarnpkg/cli-dist@{version}")
                }
                Some(version) => format!("npx --yes {name}@{version}"),
                None => format!("npx --yes {name}"),
            }
        };
        let managers = [
            ("pnpm-lock.yaml", format!("{} install --frozen-lockfile", manager("pnpm"))),
            ("bun.lock", format!("{} install --frozen-lockfile", manager("bun"))),
            ("bun.lockb", format!("{} install --frozen-lockfile", manager("bun"))),
            (
                "yarn.lock",
                format!(
                    "{} install {}",
                    manager("yarn"),
                    if self.has(".yarnrc.yml") { "--immutable" } else { "--frozen-lockfile" }
                ),
            ),
            ("package-lock.json", "npm ci".into()),
            ("npm-shrinkwrap.json", "npm ci".into()),
        ];
        let named = ["npm", "pnpm", "yarn", "bun"].into_iter().find(|name| {
            manifest["packageManager"].as_str().is_some_and(|named| named.split('@').next() == Some(name))
        });
        let is_named = |setup: &str| {
            named.is_none_or(|name| {
                setup.trim_start_matches("npx --yes ").trim_start_matches('@').starts_with(name)
            })
        };
        let (lock, setup) =
            match (managers.into_iter().find(|(lock, setup)| self.has(lock) && is_named(setup)), named) {
                (Some((lock, setup)), _) => (Some(lock), setup),
                (None, None | Some("npm")) => (None, "npm install --no-package-lock".into()),
                (None, Some(name)) => (None, format!("{} install", manager(name))),
            };
        let reads_more = ["preinstall", "install", "postinstall", "prepare"]
            .iter()
            .any(|script| manifest["scripts"].get(script).is_some())
            || ["\"workspaces\"", "\"file:", "\"link:", "\"patchedDependencies\""]
                .iter()
                .any(|mark| text.contains(mark))
            || ["pnpm-workspace.yaml", ".yarnrc.yml", "binding.gyp"].iter().any(|file| self.has(file));
        let inputs = (!reads_more)
            .then(|| ["package.json", ".npmrc"].into_iter().chain(lock).map(Into::into).collect());
        Some(Part {
            preset: Preset::Npm,
            template: Some("node"),
            check: "npm --version",
            setup: Some(setup),
            inputs,
        })
    }

    fn python(&self) -> Option<Part> {
        const LISTS: [&str; 8] = [
            "requirements.txt",
            "requirements/base.txt",
            "requirements/dev.txt",
            "requirements/test.txt",
            "requirements-dev.txt",
            "requirements_dev.txt",
            "dev-requirements.txt",
            "requirements-test.txt",
        ];
        let lists = Vec::from_iter(LISTS.into_iter().filter(|list| self.has(list)));
        let manifest =
            self.text("pyproject.toml").map(|text| json!(text.parse::<toml::Table>().unwrap_or_default()));
        let is_package = self.has("setup.py")
            || manifest
                .as_ref()
                .filter(|found| found["tool"]["poetry"]["package-mode"] != false)
                .is_some_and(|found| found.get("project").or(found.get("build-system")).is_some());
        // Otherwise the lists hold only tools, and the package names what it needs.
        let are_lists_whole = !is_package || lists.iter().any(|list| LISTS[..2].contains(list));
        let extras = ["dev", "test", "tests"].into_iter().filter(|extra| {
            manifest
                .as_ref()
                .is_some_and(|found| found["project"]["optional-dependencies"].get(extra).is_some())
        });
        let package = match Vec::from_iter(extras).join(",") {
            extras if extras.is_empty() => " -e .".into(),
            extras => format!(" -e '.[{extras}]'"),
        };
        let reads_more = |list: &&str| {
            self.text(list).unwrap_or_default().lines().any(|line| {
                line.trim_start().starts_with(['-', '.']) && !line.contains("--hash")
                    || line.contains("file:")
            })
        };
        let install =
            lists.iter().fold("python3 -m pip install".to_owned(), |line, list| format!("{line} -r {list}"));
        let (setup, inputs) = if self.has("uv.lock") {
            (Some("python3 -m pip install uv && python3 -m uv sync --frozen".into()), None)
        } else if !lists.is_empty() && are_lists_whole {
            (
                Some(install),
                (!lists.iter().any(reads_more)).then(|| lists.iter().map(|list| list.to_string()).collect()),
            )
        } else if is_package {
            (Some(install + &package), None)
        } else {
            (manifest.is_some() || self.has("Pipfile")).then_some((None, None))?
        };
        Some(Part {
            preset: Preset::Pip,
            template: Some("python"),
            check: "python3 -m pip --version",
            setup,
            inputs,
        })
    }

    /// Whether its part of this language takes in the folders below.
    fn covers(&self, part: &Part) -> bool {
        match part.preset {
            Preset::Npm => {
                self.has("pnpm-workspace.yaml")
                    || self.text("package.json").is_some_and(|text| text.contains("\"workspaces\""))
            }
            Preset::Pip => part.setup.is_some(),
            _ => true,
        }
    }

    /// Cargo fetches what it needs as it builds, and could not do so beforehand from its manifests alone.
    fn rust(&self) -> Option<Part> {
        self.has("Cargo.toml").then_some(Part {
            preset: Preset::Cargo,
            template: Some("rust"),
            check: "cargo --version",
            setup: None,
            inputs: None,
        })
    }

    fn go(&self) -> Option<Part> {
        let inputs = Some(["go.mod", "go.sum", "go.work*"].map(Into::into).into());
        self.has("go.mod").then(|| Part {
            preset: Preset::Go,
            template: Some("go"),
            check: "go version",
            setup: Some("go mod download".into()),
            inputs,
        })
    }

    fn conda(&self) -> Option<Part> {
        let is_used = self.has("environment.yml") || self.has("environment.yaml");
        is_used.then_some(Part {
            preset: Preset::Conda,
            template: None,
            check: "true",
            setup: None,
            inputs: None,
        })
    }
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
        [|at| at.node(), |at| at.python(), |at| at.rust(), |at| at.go(), |at| at.conda()];
    let each = |find: fn(&Folder<'_>) -> Option<Part>| {
        let below = |name: &String| {
            let part = find(&Folder(&project.join(name)))?;
            Some(Part {
                setup: part.setup.map(|line| format!("cd {} && {line}", shell_word(&format!("./{name}")))),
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
    let with_setup = Vec::from_iter(parts.iter().filter(|part| part.setup.is_some()));
    if !with_setup.is_empty() {
        let _ = writeln!(
            text,
            "\n# Run before the agent starts, and cached.\nsetup = {}",
            list(with_setup.iter().flat_map(|part| part.setup.clone()).collect())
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

    #[test]
    fn the_lock_file_chooses_the_command() {
        let cases: [(&[_], _, _); 10] = [
            (
                &[
                    ("package.json", r#"{"packageManager": "npm@10"}"#),
                    ("yarn.lock", ""),
                    ("package-lock.json", ""),
                ],
                "npm ci",
                true,
            ),
            (&[("package.json", r#"{"packageManager": "pnpm@9"}"#)], "npx --yes pnpm@9 install", true),
            (
                &[("setup.py", ""), ("requirements-dev.txt", "")],
                "python3 -m pip install -r requirements-dev.txt -e .",
                false,
            ),
            (
                &[("pyproject.toml", "[tool.ruff]"), ("api/requirements.txt", "")],
                "cd ./api && python3 -m pip install -r requirements.txt",
                true,
            ),
            (&[("package.json", "{}"), ("package-lock.json", "")], "npm ci", true),
            (
                &[("package.json", "\u{feff}{\"scripts\": {\"prepare\": \"\"}}")],
                "npm install --no-package-lock",
                false,
            ),
            (
                &[("package.json", r#"{"packageManager": "pnpm@9.1.0+sha"}"#), ("pnpm-lock.yaml", "")],
                "npx --yes pnpm@9.1.0 install --frozen-lockfile",
                true,
            ),
            (&[("requirements.txt", "a\r\n-e .")], "python3 -m pip install -r requirements.txt", false),
            (
                &[("pyproject.toml", "project.optional-dependencies.test = []")],
                "python3 -m pip install -e '.[test]'",
                false,
            ),
            (&[("go.mod", ""), ("docs/requirements.txt", ""), ("Cargo.toml", "")], "go mod download", true),
        ];
        for (files, command, has_inputs) in cases {
            let (commands, inputs) = setup(files);
            assert_eq!((commands, inputs.is_some()), (vec![command.to_owned()], has_inputs));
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
        assert_eq!(setup(&files).0, [r#"cd './a'\'';"b' && npx --yes pnpm install --frozen-lockfile"#]);
    }
}
