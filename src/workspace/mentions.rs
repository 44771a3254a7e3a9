//! The files and folders that the agent's calls have named. A change to any other file is a side effect.
//!
//! Commands are not parsed. A word counts by its last part, wherever the file of that name lies.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::Path;

use gix_glob::wildmatch::Mode;

use super::Tree;

const MAX_NAMES: usize = 20_000;
const MAX_PATTERNS: usize = 256;
const MAX_NAME: usize = 255;
/// How much of a script is read.
const MAX_SCRIPT: usize = 64 << 10;
/// These change only what their output is redirected to.
const READERS: [&str; 13] =
    ["cat", "cd", "diff", "echo", "git", "grep", "head", "ls", "printf", "rg", "stat", "tail", "wc"];
/// These are given a folder to change all that it holds.
const FOLDER_TOOLS: [&str; 6] = ["cp", "find", "mv", "rm", "rmdir", "rsync"];

/// A folder's name ends in a slash.
#[derive(Clone, Default)]
pub struct Mentions {
    names: HashSet<String>,
    patterns: HashSet<String>,
}

impl Mentions {
    pub fn add_script(&mut self, script: &str) {
        let is_separator = |c: char| c.is_whitespace() || "'\"`(){},=<>".contains(c);
        for command in script[..script.floor_char_boundary(MAX_SCRIPT)].split([';', '&', '|', '\n']) {
            let has = |programs: &[&str]| command.split(is_separator).any(|word| programs.contains(&word));
            let takes_folders = has(&FOLDER_TOOLS);
            let only_reads = !takes_folders
                && command.split_whitespace().next().is_some_and(|program| READERS.contains(&program));
            let arguments = match only_reads {
                true => command.split_once('>').map_or("", |(_, target)| target),
                false => command,
            };
            // A quoted name may hold spaces.
            for word in arguments.split(is_separator).chain(arguments.split(['\'', '"']).skip(1).step_by(2)) {
                let name = word.trim_end_matches("/*").trim_end_matches('/').rsplit('/').next();
                let name = name.unwrap_or_default();
                self.add(name.into());
                if takes_folders || word.ends_with("/*") {
                    self.add(format!("{name}/"));
                }
            }
        }
    }

    /// Adds a file, or a folder with all that it holds.
    pub fn add_path(&mut self, path: &Path) {
        if let Some(name) = path.file_name().map(OsStr::to_string_lossy) {
            self.add(format!("{name}/"));
            self.add(name.into());
        }
    }

    fn add(&mut self, name: String) {
        let (set, most) = match name.contains(['*', '?']) {
            true => (&mut self.patterns, MAX_PATTERNS),
            false => (&mut self.names, MAX_NAMES),
        };
        // `*` and `.` name nothing in particular.
        if name.contains(|c| !"*?./".contains(c)) && name.len() <= MAX_NAME && set.len() < most {
            set.insert(name);
        }
    }

    fn has(&self, name: &str) -> bool {
        let matches = |pattern: &String| {
            gix_glob::wildmatch(pattern.as_str().into(), name.into(), Mode::NO_MATCH_SLASH_LITERAL)
        };
        self.names.contains(name) || self.patterns.iter().any(matches)
    }

    pub fn covers(&self, path: &Path) -> bool {
        let mut names = path.iter().rev().map(OsStr::to_string_lossy);
        names.next().is_some_and(|file| self.has(&file))
            || names.any(|folder| self.has(&format!("{folder}/")))
    }

    pub fn extend(&mut self, other: Self) {
        self.names.extend(other.names);
        self.patterns.extend(other.patterns);
    }

    /// The names in a tree that have been mentioned, each followed by a zero. No other word is ever stored, since
    /// a word of a command may be a secret.
    pub fn encode_for(&self, tree: &Tree) -> Vec<u8> {
        let mut names = HashSet::new();
        tree.walk(&mut |path, node| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let name = if node.leaf().is_some() { name.into() } else { format!("{name}/") };
            names.extend(self.has(&name).then_some(name));
            true
        });
        names.into_iter().flat_map(|name| name.into_bytes().into_iter().chain([0])).collect()
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let names = String::from_utf8_lossy(bytes).split_terminator('\0').map(String::from).collect();
        Self { names, patterns: HashSet::new() }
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
            "cd docs && rm -rf old/",
            "sed -i s/a/b/ docs/old/*",
            "find . -name '*.txt' -delete",
            "echo new >\"my notes.txt\"",
            "git rm -r docs",
            "os.remove('my notes.txt')",
        ] {
            assert!(after(script).covers(FILE.as_ref()), "{script}");
        }
        for script in
            ["make clean", "rm -rf * .", "cat 'my notes.txt' >copy", "npm run docs", "git checkout *.txt"]
        {
            assert!(!after(script).covers(FILE.as_ref()), "{script}");
        }
    }

    #[test]
    fn only_the_names_of_files_are_stored() {
        let mut tree = Tree::default();
        tree.set_leaf(FILE.as_ref(), Some(Leaf::file(Blob::of(""), 0o644)));
        let stored = after("login hunter2; touch *.txt").encode_for(&tree);
        assert_eq!(stored, b"my notes.txt\0");
        assert!(Mentions::decode(&stored).covers(FILE.as_ref()));
    }
}
