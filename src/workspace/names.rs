//! What a guest's names and links could come to mean on a host, whatever its file system.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

const MAX_NAME: usize = 255;

/// Returns whether this is a single name, which leads nowhere else.
pub fn is_plain_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME
        && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// Returns a form that is the same for any two names that macOS or Windows would take for one.
pub fn folded(name: &OsStr) -> String {
    let is_overlooked = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let name = name.to_string_lossy();
    let folded: String = name
        .nfd()
        .filter(|c| !is_overlooked(c))
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .collect();
    folded.trim_end_matches(['.', ' ']).into()
}

/// Returns whether any name in the path could stand for `.git`.
pub fn reaches_git(path: &Path) -> bool {
    let names = path.as_os_str().as_bytes().split(|byte| matches!(byte, b'/' | b'\\' | b':'));
    names.map(|name| folded(OsStr::from_bytes(name))).any(|name| name == ".git" || name == "git~1")
}

/// Returns where a link leads, if that is in the workspace and outside `.git`. A `..` after a name is refused, since
/// that name may be a link itself.
pub fn destination(link: &Path, target: &Path) -> Option<PathBuf> {
    let mut place = link.parent()?.to_owned();
    let mut has_descended = false;
    for part in target.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if !has_descended && place.pop() => {}
            Component::Normal(name) => {
                place.push(name);
                has_descended = true;
            }
            _ => return None,
        }
    }
    (!reaches_git(&place) && !target.as_os_str().is_empty()).then_some(place)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_spelling_of_git_is_seen() {
        for path in [
            ".git",
            "a/.GIT/hooks",
            ".git ",
            ".git.",
            "GIT~1/x",
            ".g\u{200c}it",
            ".git::$INDEX_ALLOCATION",
            r"a\.git\x",
        ] {
            assert!(reaches_git(path.as_ref()), "{path}");
        }
        for path in [".github/x", "a.git", ".gitignore", "git"] {
            assert!(!reaches_git(path.as_ref()), "{path}");
        }
    }

    #[test]
    fn names_that_a_host_may_confuse_fold_alike() {
        for (one, other) in [
            ("Makefile", "makefile"),
            ("caf\u{e9}", "cafe\u{301}"),
            ("a.", "a"),
            (".v\u{17f}code", ".vscode"),
        ] {
            assert_eq!(folded(one.as_ref()), folded(other.as_ref()));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_accepted_link_climbs_out(link in "[ab](/[ab]){0,2}", target in r"/?((\.\.|\.|a|\.git)/){0,5}(a|\.\.)") {
            let climbs = target.matches("..").count();
            if let Some(place) = destination(link.as_ref(), target.as_ref()) {
                prop_assert!(climbs <= link.matches('/').count() && !target.starts_with('/') && !target.contains(".git"));
                prop_assert!(place.iter().all(|name| is_plain_name(name.as_bytes())));
            }
        }
    }
}
