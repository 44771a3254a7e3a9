//! Tracks what the agent's calls say that it means to change. A change to any other file is a side effect.
//!
//! Commands are not parsed. A relative path counts from any folder, since the command may have changed to that.

use std::collections::HashSet;
use std::path::{Component, Path};

use gix_glob::wildmatch::Mode;

use super::Tree;

const MAX_PATHS: usize = 20_000;
const MAX_PATTERNS: usize = 256;
const MAX_PATH: usize = 1024;
/// How much of a script is read.
const MAX_SCRIPT: usize = 64 << 10;
/// Programs, options and functions that change each file or folder that they are given.
#[rustfmt::skip]
const WRITERS: [&str; 18] = [
    "rm", "rmdir", "unlink", "mv", "truncate", "tee", "dd", "-delete", "remove", "rmtree", "rename", "rmSync",
    "unlinkSync", "write_text", "write_bytes", "writeFile", "writeFileSync", "open",
];
/// These programs change their last argument.
const COPIERS: [&str; 4] = ["cp", "rsync", "ln", "install"];
/// These programs and options edit lines, in files that the command need not name.
const FIXERS: [&str; 5] = ["--fix", "--write", "--in-place", "fix", "patch"];
/// With these subcommands, git puts a committed version in the place of a file.
const GIT_RESTORERS: [&str; 6] = ["checkout", "restore", "stash", "reset", "switch", "apply"];
/// These names stand for the two switches among the stored paths.
const STORED_SWITCHES: [&str; 2] = ["//fixer", "//git"];

/// The paths that the agent's calls have named. A path that begins with a slash starts at the top of the workspace. A
/// path may be a file or a folder.
#[derive(Clone, Default)]
pub struct Mentions {
    paths: HashSet<String>,
    patterns: HashSet<String>,
    /// A command has set out to edit lines wherever it finds them, as `ruff --fix .` and `xargs sed -i` do.
    pub has_run_fixer: bool,
    pub has_restored_from_git: bool,
}

fn words(command: &str) -> impl DoubleEndedIterator<Item = &str> {
    command.split(|c: char| c.is_whitespace() || "'\"`(){},=<>".contains(c)).filter(|word| !word.is_empty())
}

/// Returns each ending of a path that begins after a slash, and the path itself.
fn endings(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[slash + 1..]).chain([path])
}

impl Mentions {
    pub fn add_script(&mut self, script: &str) {
        // What `for`, `find` or `ls` has listed, for a later command that takes it from a variable or from `xargs`.
        let mut listed = "";
        for command in script[..script.floor_char_boundary(MAX_SCRIPT)].split([';', '&', '|', '\n']) {
            // In code, a function may follow its module and a dot.
            let has = |names: &[&str]| {
                words(command).any(|word| names.contains(&word.rsplit('.').next().unwrap_or(word)))
            };
            let is_in_place =
                has(&["sed", "perl"]) && words(command).any(|word| word.starts_with("-i") || word == "-pi");
            let is_fixer = has(&FIXERS) || is_in_place && (has(&["xargs", "find"]) || command.contains('$'));
            let only_opens = has(&["open"]) && !has(&["w", "wb", "a", "r+"]);
            self.has_run_fixer |= is_fixer;
            self.has_restored_from_git |= has(&["git"]) && has(&GIT_RESTORERS) && !has(&["-b", "-c", "list"]);

            // A quoted path may hold spaces.
            let quoted = command.split(['\'', '"']).skip(1).step_by(2);
            let is_writer = has(&WRITERS) && !only_opens || is_in_place;
            let is_indirect = is_writer && (has(&["xargs"]) || command.contains('$'))
                || command
                    .split('>')
                    .skip(1)
                    .any(|target| target.trim_start_matches([' ', '"']).starts_with('$'));
            if is_indirect {
                for word in words(listed) {
                    self.add(word);
                }
            } else if has(&["for", "find", "ls"]) {
                listed = command;
            }
            if is_writer {
                for word in words(command).chain(quoted) {
                    self.add(word);
                }
            } else if has(&COPIERS)
                && let Some(last) = words(command).next_back()
            {
                self.add(last);
            }
            for target in command.split('>').skip(1).map(str::trim_start) {
                let quoted = target.strip_prefix(['\'', '"']).and_then(|rest| rest.split(['\'', '"']).next());
                if let Some(word) = quoted.or(words(target).next()) {
                    self.add(word);
                }
            }
        }
    }

    /// Adds a file, or a folder with all that it holds.
    pub fn add_path(&mut self, path: &Path) {
        self.add(&path.to_string_lossy());
    }

    fn add(&mut self, word: &str) {
        let names = Path::new(word.trim_end_matches("/*")).components().filter_map(|part| match part {
            Component::Normal(name) => name.to_str(),
            _ => None,
        });
        let path = Vec::from_iter(names).join("/");
        // `*` and `.` name nothing in particular.
        if !path.contains(|c| !"*?./".contains(c)) || path.len() > MAX_PATH {
            return;
        }
        let (set, limit) = if path.contains(['*', '?']) {
            (&mut self.patterns, MAX_PATTERNS)
        } else {
            (&mut self.paths, MAX_PATHS)
        };
        if set.len() >= limit {
            return;
        }
        if word.starts_with(['/', '~', '$']) {
            // The workspace has several names, so its top may be anywhere in the path.
            set.extend(endings(&path).map(|ending| format!("/{ending}")));
        } else {
            set.insert(path);
        }
    }

    fn has(&self, path: &Path) -> bool {
        let from_top = format!("/{}", path.to_string_lossy());
        let matches = |pattern: &str, path: &str| {
            gix_glob::wildmatch(pattern.into(), path.into(), Mode::NO_MATCH_SLASH_LITERAL)
        };
        endings(&from_top).any(|path| {
            self.paths.contains(path) || self.patterns.iter().any(|pattern| matches(pattern, path))
        })
    }

    /// Returns whether a call has named the file, or a folder above it, as something to change.
    pub fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|part| !part.as_os_str().is_empty() && self.has(part))
    }

    pub fn extend(&mut self, other: Self) {
        self.paths.extend(other.paths);
        self.patterns.extend(other.patterns);
        self.has_run_fixer |= other.has_run_fixer;
        self.has_restored_from_git |= other.has_restored_from_git;
    }

    /// Returns the paths in a tree that have been named, each followed by a zero. No other word is ever stored, since a
    /// word of a command may be a secret.
    pub fn encode_for(&self, tree: &Tree) -> Vec<u8> {
        let switches = STORED_SWITCHES.into_iter().zip([self.has_run_fixer, self.has_restored_from_git]);
        let mut paths = Vec::from_iter(switches.filter(|(_, is_on)| *is_on).map(|(name, _)| name.to_owned()));
        if !(self.paths.is_empty() && self.patterns.is_empty()) {
            tree.walk(&mut |path, _| {
                let is_named = self.has(path);
                paths.extend(is_named.then(|| format!("/{}", path.to_string_lossy())));
                !is_named
            });
        }
        paths.into_iter().flat_map(|path| path.into_bytes().into_iter().chain([0])).collect()
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let mut paths =
            HashSet::from_iter(String::from_utf8_lossy(bytes).split_terminator('\0').map(String::from));
        let [has_run_fixer, has_restored_from_git] = STORED_SWITCHES.map(|name| paths.remove(name));
        Self { paths, patterns: HashSet::new(), has_run_fixer, has_restored_from_git }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace::{Blob, Leaf};

    const FILE: &str = "docs/old/my notes.txt";

    fn after(script: &str) -> Mentions {
        let mut mentions = Mentions::default();
        mentions.add_script(script);
        mentions
    }

    #[test]
    fn a_command_names_what_it_is_given_to_change() {
        for script in [
            "rm 'docs/old/my notes.txt'",
            "cd docs && rm -rf ./old/",
            "rm -r /workspace/docs",
            "sed -i s/a/b/ docs/old/*",
            "find . -name '*.txt' -delete",
            "echo new >\"my notes.txt\"",
            "git rm -r docs",
            "for f in docs/old/*; do echo new >\"$f\"; done",
            "find . -name '*.txt' | xargs rm",
            "cp -r /tmp/new/. docs",
            "os.remove('my notes.txt')",
            "open('my notes.txt', 'w')",
        ] {
            assert!(after(script).covers(FILE.as_ref()), "{script}");
        }
        for script in [
            "make clean",
            "rm -rf * .",
            "cat 'my notes.txt' >copy",
            "npm run docs",
            "git checkout *.txt",
            "find docs -name '*.txt'",
            "sed -n 1p docs/old/*",
            "cp -r docs /tmp/backup",
            "ls 2>/dev/null docs",
            "rm 'other/my notes.txt' /tmp/old",
            "open('my notes.txt').read()",
        ] {
            assert!(!after(script).covers(FILE.as_ref()), "{script}");
        }
    }

    #[test]
    fn fixers_and_gits_restores_are_told_from_other_commands() {
        let switches = |script| [after(script).has_run_fixer, after(script).has_restored_from_git];
        for script in ["ruff check --fix .", "grep -rl a | xargs sed -i s/a/b/", "patch -p1 <x"] {
            assert_eq!(switches(script), [true, false], "{script}");
        }
        assert_eq!(switches("git checkout -p"), [false, true]);
        assert_eq!(switches("git checkout -b new; sed -i s/a/b/ f; git commit -am 'Add it'"), [false, false]);
    }

    #[test]
    fn only_the_paths_of_files_are_stored() {
        let mut tree = Tree::default();
        tree.set_leaf(FILE.as_ref(), Some(Leaf::file(Blob::of(""), 0o644)));
        let stored = after("git stash; rm hunter2 *.txt").encode_for(&tree);
        assert_eq!(stored, b"//git\0/docs/old/my notes.txt\0");
        let mentions = Mentions::decode(&stored);
        assert!(mentions.covers(FILE.as_ref()) && mentions.has_restored_from_git && !mentions.has_run_fixer);
    }
}
