//! The patterns of one ignore file, matched as git matches them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_glob::Pattern;
use gix_glob::pattern::Case;
use gix_glob::wildmatch::Mode;

pub struct IgnoreFile {
    folder: PathBuf,
    patterns: Vec<Pattern>,
}

impl IgnoreFile {
    pub fn parse(folder: &Path, content: &[u8]) -> Self {
        let patterns = gix_ignore::parse(content, false).map(|(pattern, ..)| pattern).collect();
        Self { folder: folder.into(), patterns }
    }

    /// Returns `None` if no pattern is about this path.
    pub fn ignores(&self, path: &Path, is_folder: bool, case: Case) -> Option<bool> {
        let matches = matcher(path.strip_prefix(&self.folder).ok()?, is_folder, case);
        self.patterns.iter().rfind(|pattern| matches(pattern)).map(|pattern| !pattern.is_negative())
    }
}

/// Returns a test of patterns against one path, which starts at the folder of the patterns' file.
pub fn matcher(path: &Path, is_folder: bool, case: Case) -> impl Fn(&Pattern) -> bool {
    let path = path.as_os_str().as_bytes();
    let name = memchr::memrchr(b'/', path).map(|slash| slash + 1);
    move |pattern| {
        let mode = Mode::NO_MATCH_SLASH_LITERAL;
        pattern.matches_repo_relative_path(path.into(), name, Some(is_folder), case, mode)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[rustfmt::skip]
    const NAMES: [&str; 14] =
        ["a", "B", "ab", "a.LOG", "b.log", "{{name}}", "{a,b}", "[a]", "a b", "a ", "#a", "!a", "$a", "é"];
    #[rustfmt::skip]
    const PARTS: [&str; 27] = [
        "a", "A", "b", "*", "**", "?", "??", "*.log", "*.LOG", "{{name}}", "{a,b}", "[a]", r"\[a]", "[!a]", "[^a]*",
        "[a-c]*", "[[:upper:]]", "[a", "a b", r"a\ ", r"\#a", "#a", r"\!a", "$a", "é", r"a\", "a*",
    ];

    fn line() -> impl Strategy<Value = String> {
        let parts = prop::collection::vec(select(&PARTS[..]), 1..3);
        let starts = ["", "", "", "/", "!", "!/", " "];
        let ends = ["", "", "/", "  ", "\r", "/ \r"];
        (select(starts.to_vec()), parts, select(ends.to_vec()))
            .prop_map(|(start, parts, end)| format!("{start}{}{end}\n", parts.join("/")))
    }

    #[test]
    fn the_same_files_are_ignored_as_git_ignores() {
        let top = tempfile::tempdir().unwrap();
        let git = |arguments: &[&str]| {
            let mut git = Command::new("git");
            git.env("GIT_CONFIG_GLOBAL", "/dev/null").current_dir(&top).args(arguments);
            String::from_utf8(git.output().unwrap().stdout).unwrap()
        };
        git(&["init", "-q"]);
        let folders = ["a", "B", "{{name}}", "ab/a"];
        let files =
            Vec::from_iter(folders.iter().flat_map(|folder| NAMES.map(|name| format!("{folder}/{name}"))));
        for folder in &folders {
            fs::create_dir_all(top.path().join(folder)).unwrap();
        }
        for file in &files {
            fs::write(top.path().join(file), "").unwrap();
        }

        let content = (select(vec!["", "\u{feff}"]), prop::collection::vec(line(), 1..6));
        proptest!(crate::seeded(), |((mark, lines) in content, folds: bool)| {
            let content = mark.to_owned() + &lines.concat();
            fs::write(top.path().join(".gitignore"), &content).unwrap();
            let setting = format!("core.ignorecase={folds}");
            let listed = git(&["-c", &setting, "ls-files", "-z", "--others", "--ignored", "--exclude-standard"]);
            let expected = BTreeSet::from_iter(listed.split('\0').filter(|file| file.contains('/')));

            let ignore_file = IgnoreFile::parse("".as_ref(), content.as_bytes());
            let case = if folds { Case::Fold } else { Case::Sensitive };
            let is_ignored = |file: &&str| {
                let mut paths = Path::new(file).ancestors().filter(|path| path.parent().is_some());
                paths.any(|path| ignore_file.ignores(path, path != Path::new(file), case) == Some(true))
            };
            prop_assert_eq!(BTreeSet::from_iter(files.iter().map(String::as_str).filter(is_ignored)), expected);
        });
    }
}
