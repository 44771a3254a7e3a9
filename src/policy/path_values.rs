//! The config values that name files: a path on the host, and a gitignore pattern.

use std::path::PathBuf;
use std::sync::LazyLock;

use regex::RegexSet;
use schemars::JsonSchema;
use serde::Deserialize;

// A file or folder on the host. Its `~` is not yet expanded.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "PathBuf")]
pub struct HostFile(pub PathBuf);

impl TryFrom<PathBuf> for HostFile {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        if path.is_absolute() || path.starts_with("~") {
            Ok(Self(path))
        } else {
            Err(format!("{path:?} must begin with `/` or `~/`"))
        }
    }
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Pattern(pub String);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // In gitignore syntax each of these would quietly match nothing.
        if text.trim().is_empty() || text.starts_with(['!', '#']) || text.split('/').any(|part| part == "..")
        {
            return Err(format!(
                "{text:?} cannot match: a pattern has no `..`, and does not begin with `!` or `#`"
            ));
        }
        if let Some(advice) = advice_for_mistake(&text) {
            return Err(format!("{text:?} would not match what it seems to mean: {advice}"));
        }
        globset::Glob::new(&text).map_err(|error| error.to_string())?;
        Ok(Self(text.strip_prefix("./").map_or_else(|| text.clone(), |rest| format!("/{rest}"))))
    }
}

/// Returns what to write instead, if a pattern looks like a list, a regular expression or another system's path.
fn advice_for_mistake(pattern: &str) -> Option<&'static str> {
    const LIST: &str = r#"give each pattern as a string of its own, as in ["*.csv", "*.sqlite"]. A `\` before a `,`, `;`, `|` or space makes that part of a name"#;
    #[rustfmt::skip]
    const MISTAKES: [(&str, &str); 8] = [
        (r"^\^|\$$|\.[*+]\\\.|\(.*\|.*\)", "it is a gitignore pattern such as `*.csv`, and no regular expression"),
        (r"^(?:\\.|\{[^}]*\}|\[[^\]]*\]|[^\\{\[])*(?:[,;|\n\t]| \*|/ )|, ", LIST),
        (r"^ ", "take out the space at its start"),
        (r#"^["'].*["']$"#, "take out the inner quotes"),
        (r"(?:^|[^\\])\\[A-Za-z0-9]|[A-Za-z0-9]\\\*", "separate folders with `/`"),
        (r"^\$[A-Z{]|^%[A-Za-z]+%", "variables are not expanded. Write the path, with `~/` for the home folder"),
        (r"//|./\.(?:/|$)|^\./?$", "write the path without an empty or `.` part"),
        (r"(?:^|[^\\])\{[^,]*\}", r"braces list alternatives, as in `*.{csv,tsv}`. Write `\{` and `\}` for those in a name"),
    ];
    static FORMS: LazyLock<RegexSet> =
        LazyLock::new(|| RegexSet::new(MISTAKES.map(|(form, _)| form)).expect("the patterns are valid"));
    FORMS.matches(pattern).iter().next().map(|number| MISTAKES[number].1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_that_cannot_mean_what_it_seems_to_is_refused_with_the_remedy() {
        for (remedy, patterns) in [
            (
                "of its own",
                &["*.csv, *.sqlite", "a,b", "*.csv *.db", "a;b", "data/ logs/", "a\nb", "*.{csv, db}"][..],
            ),
            ("regular expression", &[r".*\.csv", "^data", "csv$", "*.(csv|db)"]),
            ("space", &[" data"]),
            ("quotes", &["'*.csv'"]),
            ("separate folders", &[r"data\raw", r"data\*.csv"]),
            ("not expanded", &["$HOME/data"]),
            ("`.` part", &["a//b", "a/./b", "."]),
            ("braces", &["{{name}}/data"]),
        ] {
            for pattern in patterns {
                let error = Pattern::try_from((*pattern).to_owned()).err().unwrap_or_default();
                assert!(error.contains(remedy), "{pattern}: {error}");
            }
        }
        for pattern in [
            "*.{csv,db}",
            r"a\,b",
            "My Data/",
            "./a",
            "~/a/**",
            "[a,b]",
            r"\{\{name\}\}",
            ".*",
            "$id.tsx",
            "a (1)",
        ] {
            assert!(Pattern::try_from(pattern.to_owned()).is_ok(), "{pattern}");
        }
    }
}
