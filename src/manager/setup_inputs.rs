//! Which of a project's files a set-up depends on, where the config's `setup_inputs` does not say.
//!
//! A package manager's install depends on manifests and lock files. Any other command may depend on all but the
//! project's prose and git's own folder. A path that a command names is always an input.

use std::sync::LazyLock;

use regex::Regex;

use crate::api::CommandLine;

#[rustfmt::skip]
const MANIFESTS: &[&str] = &[
    "package.json", "package.yaml", "*-lock.*", "*.lock", "*.lockb", "npm-shrinkwrap.json", "pnpm-workspace.yaml",
    ".pnpmfile.*", ".npmrc", ".yarnrc*", ".yarn/", "bunfig.toml", "patches/", "*.patch", "*.tgz", "*.whl", "*.prisma", "binding.gyp",
    "pyproject.toml", "setup.py", "setup.cfg", "Pipfile", "uv.toml", "poetry.toml", "pdm.toml", "*requirements*", "*constraints*",
    "*.pyx", "*.pxd", "*.c", "*.cc", "*.cpp", "*.h", "Cargo.toml", ".cargo/", "rust-toolchain*", "go.mod", "go.sum", "go.work*",
    "Gemfile", "*.gemspec", "composer.json", ".*-version", ".tool-versions", ".nvmrc",
];
#[rustfmt::skip]
const ALL_BUT_PROSE: &[&str] = &[
    "*", "!*/", "!*.md", "!*.rst", "!*.adoc", "!README*", "!CHANGELOG*", "!LICENSE*", "!**/.git/**",
];

/// Returns gitignore patterns for the files that these commands depend on.
pub fn infer(commands: &[CommandLine]) -> Vec<String> {
    let mut steps = commands.iter().flat_map(|line| line.split(['&', ';', '|', '\n'])).map(str::trim);
    let are_installs = steps.all(|step| step.is_empty() || is_install(step));
    let mut patterns = Vec::from_iter(
        (if are_installs { MANIFESTS } else { ALL_BUT_PROSE }).iter().map(ToString::to_string),
    );
    for word in
        commands.iter().flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"._-/*".contains(c)))
    {
        let path = word.trim_start_matches("./").trim_end_matches('/');
        if word == "git" {
            patterns.push("**/.git/**".into());
        } else if !path.is_empty() && !path.starts_with(['/', '-']) && ![".", ".."].contains(&path) {
            // An install names the folder of a manifest, and any other command may read all that the folder holds.
            patterns.push(path.into());
            patterns.extend(are_installs.then(|| format!("!{path}/")));
        }
    }
    patterns
}

/// Returns whether a simple command only installs what manifests name. `pip install .` copies the project's source too.
fn is_install(step: &str) -> bool {
    static INSTALL: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?x) ^ (?:[A-Z_]+=[[:graph:]]*\ +)* (?:
              (?:corepack\ +)? (?:npm|pnpm|yarn|bun) (?:\ +(?:ci|i|install|fetch) (?:\ +-[[:graph:]]+)*)?
            | corepack\ [[:print:]]* | cd\ +[[:graph:]]+ | (?:\.|source)\ +[[:graph:]]*activate
            | [[:graph:]]*python[0-9.]*\ +-m\ +venv\ [[:print:]]* | uv\ +venv[[:print:]]*
            | (?:uv\ +sync|poetry\ +(?:install|sync)|pdm\ +(?:install|sync)|pipenv\ +(?:install|sync)) (?:\ +[-[:word:]=,]+)*
            | (?:[[:graph:]]*python[0-9.]*\ +-m\ +|uv\ +)? [[:graph:]]*pip3?\ +(?:install|sync)
                (?:\ +(?:(?:-[rce]|--requirement|--editable)\ +[[:graph:]]+|-[-[:word:]]+|[[:word:]][-[:word:]=<>.,]*))*
            | (?:cargo\ +fetch|go\ +mod\ +download|bundle\ +install|composer\ +install) (?:\ +-[[:graph:]]+)*
        ) $";
        Regex::new(pattern).expect("the pattern is valid")
    });
    INSTALL.is_match(step) && !step.contains("--no-editable")
}

#[cfg(test)]
mod tests {
    use ignore::gitignore::GitignoreBuilder;

    use super::*;

    #[test]
    fn an_install_depends_on_manifests_and_any_other_command_on_all_but_prose() {
        let files = ["README.md", ".git/index", "web/package.json", "web/a.js", "deps/dev.txt", "docs/a.md"];
        let cases: [(&str, &[&str]); 7] = [
            ("cd web && npm ci", &["web/package.json"]),
            (
                "python3 -m venv .venv; .venv/bin/pip install -q -r deps/dev.txt -e .",
                &["web/package.json", "deps/dev.txt"],
            ),
            ("pip install .", &["web/package.json", "web/a.js", "deps/dev.txt"]),
            ("npm ci && npm run build", &["web/package.json", "web/a.js", "deps/dev.txt"]),
            ("wc README.md", &["README.md", "web/package.json", "web/a.js", "deps/dev.txt"]),
            ("make -C docs", &["web/package.json", "web/a.js", "deps/dev.txt", "docs/a.md"]),
            ("git describe", &[".git/index", "web/package.json", "web/a.js", "deps/dev.txt"]),
        ];
        for (command, expected) in cases {
            let mut patterns = GitignoreBuilder::new("");
            for pattern in infer(&[command.parse().unwrap()]) {
                patterns.add_line(None, &pattern).unwrap();
            }
            let patterns = patterns.build().unwrap();
            let is_input =
                |file: &&str| crate::working_copy::initial_files::matches(&patterns, file.as_ref(), false);
            assert_eq!(Vec::from_iter(files.into_iter().filter(is_input)), expected, "{command}");
        }
    }
}
