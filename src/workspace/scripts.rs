//! The project's files that the host runs without being asked, because a hook, an `.envrc` or the settings of an
//! editor or an agent name them.
//!
//! Commands are not parsed. Each word that may be a path counts, and what a command runs is read in turn: a shell
//! script, a `package.json` script, a make target, and the modules that a program imports.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{host_file, manifests};
use crate::api::Caller;

/// The most files that one review reads.
const MAX_READ: usize = 2000;
const MAX_RECIPE: usize = 64 << 10;
const MAX_LINKS: u8 = 8;
/// The most folders that a command may name, and change to.
const MAX_FOLDERS: usize = 32;

/// The beginnings of names. Each file in one of these folders is a hook.
const HOOK_FOLDERS: [&str; 4] = [".husky", ".githooks", ".git-hooks", ".hooks"];
const SETTINGS_FOLDERS: [&str; 13] = [
    ".claude",
    ".cursor",
    ".gemini",
    ".codex",
    ".windsurf",
    ".vscode",
    ".zed",
    ".kiro",
    ".roo",
    ".continue",
    ".amazonq",
    ".claude-plugin",
    ".devcontainer",
];
const COMMAND_FILES: [&str; 12] = [
    ".envrc",
    ".autoenv",
    ".huskyrc",
    ".lintstagedrc",
    "lint-staged.config",
    ".simple-git-hooks",
    ".pre-commit-config",
    "lefthook",
    ".lefthook",
    ".overcommit",
    "mise.toml",
    ".mise.toml",
];
const SETTINGS_FILES: [&str; 4] = [".mcp.json", "mcp.json", "opencode.json", ".devcontainer.json"];
const INSTRUCTION_FILES: [&str; 4] = ["CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "GEMINI.md"];
/// These files are in the home folder. Their hooks run in whichever project is open.
const USER_HOOKS: [&str; 3] = [".claude/settings.json", ".cursor/hooks.json", ".gemini/settings.json"];
/// These files are in the home folder. Only an absolute path there is about this project.
const USER_SERVERS: [&str; 4] =
    [".claude.json", ".cursor/mcp.json", ".codex/config.toml", ".codeium/windsurf/mcp_config.json"];

const INTERPRETERS: [&str; 16] = [
    "sh",
    "bash",
    "zsh",
    "dash",
    "source",
    "source_env",
    "node",
    "tsx",
    "ts-node",
    "deno",
    "bun",
    "ruby",
    "perl",
    "php",
    "exec",
    "run",
];
/// These programs do not run the files that they are given.
#[rustfmt::skip]
const READERS: [&str; 19] = [
    "echo", "printf", "grep", "diff", "git", "ruff", "mypy", "pyright", "black", "isort", "flake8", "pylint", "eslint",
    "prettier", "biome", "tsc", "shellcheck", "markdownlint", "codespell",
];
const PACKAGE_MANAGERS: [&str; 5] = ["npm", "yarn", "pnpm", "bun", "run-s"];
/// What may be left off the name of a program or a module.
const ENDINGS: [&str; 11] = [
    "",
    ".js",
    ".mjs",
    ".cjs",
    ".ts",
    ".py",
    ".rb",
    "/index.js",
    "/index.ts",
    "/__init__.py",
    "/__main__.py",
];

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?-u){text}")).expect("the built-in patterns are valid")
}

fn captures<'a>(pattern: &'a Regex, text: &'a [u8]) -> impl Iterator<Item = String> + 'a {
    let first = |found: regex::bytes::Captures<'_>| {
        found
            .iter()
            .skip(1)
            .flatten()
            .next()
            .map(|part| String::from_utf8_lossy(part.as_bytes()).into_owned())
    };
    pattern.captures_iter(text).filter_map(first)
}

/// Returns the path with its links followed, even to where nothing is yet.
pub fn resolve_links(path: &Path) -> PathBuf {
    fn follow(path: &Path, links: u8) -> PathBuf {
        let step = |place: PathBuf, name: &OsStr| match (place.join(name).read_link(), links.checked_sub(1)) {
            _ if name == ".." => place.parent().unwrap_or(&place).into(),
            (Ok(target), Some(links)) => follow(&place.join(target), links),
            _ => place.join(name),
        };
        path.iter().fold(PathBuf::new(), step)
    }
    follow(path, MAX_LINKS)
}

fn begins_with_any(name: &OsStr, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Returns whether [`Scripts::add_entry`] has a use for a file or folder of this name.
pub fn may_name_scripts(name: &OsStr) -> bool {
    [&HOOK_FOLDERS[..], &SETTINGS_FOLDERS, &COMMAND_FILES, &SETTINGS_FILES, &INSTRUCTION_FILES]
        .iter()
        .any(|starts| begins_with_any(name, starts))
}

/// How a command uses a file that it names.
#[derive(Clone, Copy, PartialEq)]
enum Usage {
    Run,
    Argument,
}

/// The files that the host runs without being asked. All paths here are the host's, and absolute.
pub struct Scripts {
    /// The top of the repository, or else of the workspace.
    top: PathBuf,
    /// The files that are run. They need not exist: a new file there would be run too.
    files: HashSet<PathBuf>,
    /// Whatever lies directly in one of these is run.
    folders: HashSet<PathBuf>,
    /// Each file that has been read, with the script or target in it.
    read: HashSet<(PathBuf, String)>,
}

impl Scripts {
    pub fn new(top: &Path, caller: &Caller) -> Self {
        let mut scripts =
            Self { top: top.into(), files: HashSet::new(), folders: HashSet::new(), read: HashSet::new() };
        for name in USER_HOOKS {
            scripts
                .add_settings(&host_file::read_small(&caller.home.join(name)).unwrap_or_default(), Some(top));
        }
        for text in USER_SERVERS
            .iter()
            .filter_map(|name| host_file::read_list(&resolve_links(&caller.home), name).ok())
        {
            if memchr::memmem::find(&text, top.as_os_str().as_encoded_bytes()).is_some() {
                scripts.add_settings(&text, None);
            }
        }
        scripts
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.files.contains(path) || path.parent().is_some_and(|folder| self.folders.contains(folder))
    }

    /// Reads a file or folder whose name [`may_name_scripts`].
    pub fn add_entry(&mut self, path: &Path) {
        static IMPORT: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:^|\s)@([\w./-]*\w)"));
        let name = path.file_name().unwrap_or_default();
        let folder = path.parent().unwrap_or(path);
        let inside =
            || Vec::from_iter(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
        if begins_with_any(name, &HOOK_FOLDERS) {
            for hook in &inside() {
                self.add_hook(hook);
            }
        } else if begins_with_any(name, &SETTINGS_FOLDERS) {
            for file in inside().into_iter().filter(|file| !file.ends_with("launch.json")) {
                if file.ends_with("hooks") {
                    for hook in fs::read_dir(file).into_iter().flatten().flatten() {
                        self.add_hook(&hook.path());
                    }
                } else if file.extension().is_some_and(|ending| ending == "json" || ending == "toml")
                    && let Some(text) = self.read(&file, "")
                    // Any other task waits for the user.
                    && (!file.ends_with("tasks.json") || memchr::memmem::find(&text, b"folderOpen").is_some())
                {
                    self.add_settings(&text, Some(folder));
                }
            }
        } else if let Some(text) = self.read(path, "") {
            if begins_with_any(name, &SETTINGS_FILES) {
                self.add_settings(&text, Some(folder));
            } else if begins_with_any(name, &INSTRUCTION_FILES) {
                self.files.extend(captures(&IMPORT, &text).map(|import| resolve_links(&folder.join(import))));
            } else {
                self.add_commands(&String::from_utf8_lossy(&text), Some(folder));
            }
        }
    }

    pub fn add_hook(&mut self, path: &Path) {
        if path.extension() != Some("sample".as_ref()) {
            self.add_program(&resolve_links(path));
        }
    }

    /// Reads what a folder's manifests run at an install or a build.
    pub fn add_manifests(&mut self, folder: &Path) {
        for name in ["package.json", "Cargo.toml"] {
            for command in manifests::run_by(
                &name.to_lowercase(),
                &self.read(&folder.join(name), "").unwrap_or_default(),
            ) {
                self.add_commands(&command, Some(folder));
            }
        }
    }

    /// Reads the start of a file. Nothing is read twice for the same `part`.
    fn read(&mut self, file: &Path, part: &str) -> Option<Vec<u8>> {
        let is_due =
            file.is_file() && self.read.len() < MAX_READ && self.read.insert((file.into(), part.into()));
        is_due.then(|| host_file::read_small(file).ok()).flatten()
    }

    /// Takes the values of those keys that give a program or its arguments, in JSON or TOML.
    fn add_settings(&mut self, text: &[u8], folder: Option<&Path>) {
        static VALUE: LazyLock<Regex> = LazyLock::new(|| {
            let string = r#""(?:[^"\\]|\\.)*"|'[^'\n]*'"#;
            pattern(&format!(
                r#"(?i)(?:command|args|cwd|helper|notify|script|path|executable|refresh)"?\s*[:=]\s*({string}|\[(?:{string}|[^\]])*\])"#
            ))
        });
        // A list of arguments continues the command before it.
        let joined = |value: String| format!("{} {value}", if value.starts_with('[') { "" } else { ";" });
        let line = String::from_iter(captures(&VALUE, text).map(joined));
        self.add_commands(&line.replace("\\\"", "\"").replace("\\/", "/").replace('\n', " "), folder);
    }

    /// Adds the files that some commands name. A relative path may start at `folder`, at any folder above it, or at a
    /// folder that the commands name.
    fn add_commands(&mut self, text: &str, folder: Option<&Path>) {
        static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
            pattern(r#"(?:\$\{[^}]*\}|\$\w+|\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))"?/"#)
        });
        static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"([\w./+@:*\x80-\xff-]+)"));
        static QUOTED: LazyLock<Regex> = LazyLock::new(|| pattern(r#""([^"]* [^"]*)"|'([^']* [^']*)'"#));
        static FOLDER: LazyLock<Regex> = LazyLock::new(|| {
            pattern(
                r#"(?:run-parts|PATH_add)\s+(?:--\S+\s+)*"?([\w./-]+)|\b(?:in|sh|bash|source)\s+"?([\w./-]+)"?/\*|\bgo run\s+([\w./-]+)"#,
            )
        });
        // These keys of a hook manager choose the files that a hook checks.
        let is_command = |line: &&str| {
            !["#", "files:", "exclude:", "glob:", "name:", "include:"]
                .iter()
                .any(|start| line.trim_start_matches([' ', '\t', '-']).starts_with(start))
        };
        let mut bases = Vec::from_iter(
            folder
                .into_iter()
                .flat_map(Path::ancestors)
                .filter(|above| above.starts_with(&self.top))
                .map(Path::to_owned),
        );
        // A hook outside the working tree runs at its top.
        bases.extend((folder.is_some() && bases.is_empty()).then(|| self.top.clone()));
        let text = text.replace("\\\n", " ");
        let lines = Vec::from_iter(
            text.lines().filter(is_command).map(|line| VARIABLE.replace_all(line.as_bytes(), b" ./")),
        );
        let named = Vec::from_iter(
            lines.iter().flat_map(|line| captures(&WORD, line)).flat_map(|word| self.places(&word, &bases)),
        );
        for place in named {
            if bases.len() < MAX_FOLDERS && !bases.contains(&place) && place.is_dir() {
                bases.push(place);
            }
        }
        for line in &lines {
            for place in Vec::from_iter(captures(&FOLDER, line).flat_map(|word| self.places(&word, &bases))) {
                for entry in fs::read_dir(&place).into_iter().flatten().flatten() {
                    self.add_file(entry.path(), Usage::Argument);
                }
                self.folders.insert(place);
            }
            for place in Vec::from_iter(captures(&QUOTED, line).flat_map(|word| self.places(&word, &bases))) {
                self.add_file(place, Usage::Argument);
            }
            for command in line.split(|byte| b";&|(`".contains(byte)) {
                self.add_words(&Vec::from_iter(captures(&WORD, command)), &bases);
            }
        }
    }

    fn add_words(&mut self, words: &[String], bases: &[PathBuf]) {
        let has = |names: &[&str]| words.iter().any(|word| names.contains(&word.as_str()));
        let has_scripts = has(&PACKAGE_MANAGERS);
        let has_targets = has(&["make", "just"]);
        let mut is_run = false;
        let mut is_only_read = false;
        let mut option = "";
        // With no target, make builds its first.
        if words
            .iter()
            .rfind(|word| !word.starts_with('-'))
            .is_some_and(|last| last == "make" || last == "just")
        {
            for base in bases {
                self.add_target(base, None);
            }
        }
        for word in words {
            if word.starts_with('-') {
                option = word;
                continue;
            }
            let program = word.rsplit('/').next().unwrap_or(word);
            let option = std::mem::take(&mut option);
            let is_setting = ["-c", "--config", "--rcfile", "--plugin", "--rulesdir"].contains(&option);
            if is_only_read && !is_setting || option.contains("exclude") || option.contains("ignore") {
                continue;
            }
            let name = if option == "-m" { &word.replace('.', "/") } else { word };
            let endings = if is_run { &ENDINGS[..] } else { &ENDINGS[..1] };
            let places = Vec::from_iter(
                endings.iter().flat_map(|ending| self.places(&format!("{name}{ending}"), bases)),
            );
            // A word after an option may be that option's value, with the program still to come.
            let is_value =
                is_run && !["", "-m"].contains(&option) && !places.iter().any(|place| place.is_file());
            for place in places {
                self.add_file(place, if is_run { Usage::Run } else { Usage::Argument });
            }
            for base in bases {
                if has_scripts {
                    self.add_package_script(base, word);
                }
                if has_targets {
                    self.add_target(base, Some(word));
                }
            }
            is_only_read |= READERS.contains(&program);
            is_run =
                is_value || word == "." || INTERPRETERS.contains(&program) || program.starts_with("python");
        }
    }

    /// Returns the paths within the repository that a word may name.
    fn places(&self, word: &str, bases: &[PathBuf]) -> Vec<PathBuf> {
        let starts = if word.starts_with('/') { &[PathBuf::new()][..] } else { bases };
        Vec::from_iter(
            starts
                .iter()
                .map(|base| resolve_links(&base.join(word)))
                .filter(|place| place.starts_with(&self.top)),
        )
    }

    /// Adds a file. A file that is only an argument is not read, unless it can be run as it is.
    fn add_file(&mut self, path: PathBuf, usage: Usage) {
        let is_executable =
            fs::metadata(&path).is_ok_and(|found| std::os::unix::fs::MetadataExt::mode(&found) & 0o100 != 0);
        if usage == Usage::Run || is_executable || path.extension() == Some("sh".as_ref()) {
            self.add_program(&path);
        }
        self.files.insert(path);
    }

    fn add_program(&mut self, path: &Path) {
        static SHELL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^#!.*[/ ](?:ba|z|da|k)?sh\b"));
        // What a test imports is the project's ordinary source.
        static TEST: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"(?i)(?:^|[/_.-])(?:tests?|specs?)(?:$|[/_.-])"));
        let Some(text) = self.read(path, "").filter(|text| !text.contains(&0)) else { return };
        let folder = path.parent().unwrap_or(path);
        let has_shell_name = path.extension().is_none_or(|ending| ending == "sh" || ending == "bash");
        if SHELL.is_match(&text) || has_shell_name && !text.starts_with(b"#!") {
            return self.add_commands(&String::from_utf8_lossy(&text), Some(folder));
        } else if TEST.is_match(path.strip_prefix(&self.top).unwrap_or(path).as_os_str().as_encoded_bytes()) {
            return;
        }
        let bases = [folder.to_owned(), self.top.clone()];
        for name in imports(&text) {
            let endings = ENDINGS.iter().flat_map(|ending| self.places(&format!("{name}{ending}"), &bases));
            for place in Vec::from_iter(endings) {
                self.add_file(place, Usage::Run);
            }
        }
    }

    fn add_package_script(&mut self, folder: &Path, name: &str) {
        let text = self.read(&folder.join("package.json"), name).unwrap_or_default();
        for command in &manifests::script(&text, name) {
            self.add_commands(command, Some(folder));
        }
    }

    /// Reads the recipe of a target of make or just, and those of its prerequisites.
    fn add_target(&mut self, folder: &Path, target: Option<&str>) {
        for name in ["Makefile", "makefile", "GNUmakefile", "justfile", "Justfile", ".justfile"] {
            let text = self.read(&folder.join(name), target.unwrap_or(":")).unwrap_or_default();
            if let Some((prerequisites, commands)) = rule(&String::from_utf8_lossy(&text), target) {
                for one in prerequisites.split_whitespace() {
                    self.add_target(folder, Some(one));
                }
                self.add_commands(&commands, Some(folder));
            }
        }
    }
}

/// Returns the prerequisites and the recipe of a target in a makefile, or of its first, with its variables filled in.
fn rule(makefile: &str, target: Option<&str>) -> Option<(String, String)> {
    let is_meant = |one: &str| target.map_or(!one.starts_with(['.', '#']), |target| one == target);
    let mut lines = makefile.lines();
    let prerequisites = lines.find_map(|line| {
        let (targets, rest) = line.split_once(':').filter(|_| !line.starts_with([' ', '\t', '#']))?;
        (!targets.contains('=') && !rest.starts_with('=') && targets.split_whitespace().any(is_meant))
            .then_some(rest)
    })?;
    let recipe = lines.take_while(|line| line.is_empty() || line.starts_with([' ', '\t', '#']));
    let commands =
        Vec::from_iter(recipe.map(|line| line.trim_start_matches([' ', '\t', '@', '-']))).join("\n");
    // A variable is filled in once, and its value may name earlier ones.
    let variables = Vec::from_iter(makefile.lines().rev().filter_map(|line| line.split_once('=')));
    let fill = |text: String, (name, value): &(&str, &str)| {
        let name = name.trim_end_matches([' ', ':', '?', '+']);
        let uses = [format!("$({name})"), format!("${{{name}}}")];
        uses.iter().fold(text, |text, one| {
            if text.len() < MAX_RECIPE { text.replacen(one, value.trim(), 16) } else { text }
        })
    };
    let [prerequisites, commands] =
        [prerequisites.into(), commands].map(|text| variables.iter().fold(text, fill));
    Some((prerequisites, commands))
}

/// Returns the paths that a Python, JavaScript or Ruby program may import, without their endings, and the shell scripts
/// that it names.
fn imports(program: &[u8]) -> Vec<String> {
    static QUOTED: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r#"(?:from|import|require|require_relative)\s*\(?\s*["']([\w./-]+)["']|([\w./-]+\.sh)\b"#)
    });
    static PYTHON: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?m)^\s*((?:from\s+[\w.]+\s+)?import\s+(?:\([^)]*\)|[\w., ]+))"));
    // TypeScript imports `x.ts` as `x.js`.
    let mut paths = Vec::from_iter(
        captures(&QUOTED, program).map(|path| path.strip_suffix(".js").unwrap_or(&path).into()),
    );
    for statement in captures(&PYTHON, program) {
        let mut words =
            statement.split(|c: char| c.is_whitespace() || "(),".contains(c)).filter(|word| !word.is_empty());
        let package = if words.next() == Some("from") { words.next().unwrap_or_default() } else { "" };
        let above = "../".repeat((package.len() - package.trim_start_matches('.').len()).saturating_sub(1));
        for name in words.filter(|word| !["import", "as"].contains(word)) {
            // Each package on the way is run too.
            let parts =
                Vec::from_iter(package.split('.').chain(name.split('.')).filter(|part| !part.is_empty()));
            paths.extend((1..=parts.len()).map(|length| above.clone() + &parts[..length].join("/")));
        }
    }
    paths
}
