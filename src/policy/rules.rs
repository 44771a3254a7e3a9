//! `[[rules]]`: the strictest one that matches decides.
//!
//! A rule on a command's text or on a path is a courtesy, not a wall: a script or a link walks past it.

use std::path::Path;

use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};
use serde::Deserialize;

use super::network::{Scope, Words};
use crate::api::{
    self, Error, Exec, GuestPath, HostPattern, OPERATIONS, Operation, ReadFile, Result, WriteFile,
};

/// Stands for the proxy where a tool is named.
pub const EGRESS: &str = "egress";

/// What a rule can see of a call.
#[derive(Debug, Default, Clone, Copy)]
pub struct Facts<'a> {
    pub command: Option<&'a str>,
    pub path: Option<&'a GuestPath>,
}

/// Mildest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Allow,
    Ask,
    Deny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleSpec {
    tool: Option<String>,
    command: Option<String>,
    path: Option<String>,
    host: Option<HostPattern>,
    method: Option<Words>,
    url_path: Option<Words>,
    action: Action,
    reason: Option<String>,
}

#[derive(Debug)]
pub struct Rule {
    /// `None` is every tool.
    tool: Option<String>,
    subject: Subject,
    action: Action,
    reason: Option<String>,
}

#[derive(Debug)]
enum Subject {
    Any,
    Command(Glob),
    Path(Glob),
    Egress(Option<HostPattern>, Scope),
}

/// A rule on the network. Unlike the others it is a wall, and one that allows opens something.
#[derive(Clone, Copy)]
pub(super) struct EgressRule<'a> {
    pub number: usize,
    pub host: &'a Option<HostPattern>,
    pub scope: &'a Scope,
    pub action: Action,
    rule: &'a Rule,
}

impl EgressRule<'_> {
    pub fn verdict(&self, what: impl std::fmt::Display, source: &Path) -> Result<()> {
        self.rule.verdict(self.number, what, source)
    }
}

impl Rule {
    fn verdict(&self, number: usize, what: impl std::fmt::Display, source: &Path) -> Result<()> {
        let verdict = match self.action {
            Action::Allow => return Ok(()),
            Action::Ask => "needs the user's approval, which Fumehood cannot ask for",
            Action::Deny => "is not allowed",
        };
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        Err(Error::denied(format!(
            "{what} {verdict}{reason}. Do not work around it; tell the user, who can change rule {number} in {}",
            source.display()
        )))
    }
}

impl RuleSpec {
    pub fn compile(self) -> std::result::Result<Rule, String> {
        let tool = self.tool.filter(|tool| tool != "*");
        let names = || OPERATIONS.iter().map(|operation| operation.name).chain([EGRESS]);
        if let Some(tool) = tool.as_deref().filter(|tool| names().all(|name| name != *tool)) {
            return Err(format!(
                "unknown tool `{tool}`; did you mean `{}`?",
                api::nearest(tool, names()).unwrap_or_default()
            ));
        }
        let fits = |tools: &[&str]| tool.as_deref().is_none_or(|tool| tools.contains(&tool));
        let glob = |pattern: &str, is_path| {
            GlobBuilder::new(pattern).literal_separator(is_path).build().map_err(|error| error.to_string())
        };
        let scope = Scope::new(self.method, self.url_path)?;
        let is_egress = self.host.is_some() || !scope.is_everything() || tool.as_deref() == Some(EGRESS);
        let subject = match (self.command, self.path) {
            (None, None) if is_egress && self.action == Action::Allow && self.host.is_none() => {
                return Err("a rule that allows network access needs its `host`".into());
            }
            (None, None) if is_egress && fits(&[EGRESS]) => Subject::Egress(self.host, scope),
            _ if is_egress => return Err("`host`, `method` and `url_path` go with no `tool`, `command` or `path`".into()),
            (None, None) => Subject::Any,
            (Some(command), None) if fits(&[Exec::NAME]) => Subject::Command(glob(&spaced(&command), false)?),
            (None, Some(path)) if fits(&[ReadFile::NAME, WriteFile::NAME]) => Subject::Path(glob(&anchored(&path)?, true)?),
            _ => return Err("this rule can never match: `command` goes with exec, and `path` with read_file or write_file".into()),
        };
        Ok(Rule { tool, subject, action: self.action, reason: self.reason })
    }
}

/// As in gitignore, a pattern with no slash matches at any depth, and one that ends in a slash matches
/// all that the folder holds. Any other is placed as a path argument is.
fn anchored(pattern: &str) -> std::result::Result<String, String> {
    if let Some(folder) = pattern.strip_suffix('/') {
        Ok(format!("{}/**", if folder.is_empty() { String::new() } else { anchored(folder)? }))
    } else if pattern.starts_with("**/") || pattern == "~" {
        Ok(pattern.to_owned())
    } else if pattern.contains('/') {
        Ok(pattern.parse::<GuestPath>()?.to_string())
    } else {
        Ok(format!("**/{pattern}"))
    }
}

fn spaced(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[derive(Debug, Default)]
pub struct Rules {
    rules: Vec<Rule>,
    general: Vec<usize>,
    commands: Index,
    paths: Index,
}

/// Globs matched all at once, so that many rules cost little more than one.
#[derive(Debug, Default)]
struct Index {
    globs: GlobSet,
    rules: Vec<usize>,
}

impl Index {
    fn new(
        rules: &[Rule],
        glob_of: fn(&Subject) -> Option<&Glob>,
    ) -> std::result::Result<Self, globset::Error> {
        let (mut globs, mut numbers) = (GlobSetBuilder::new(), Vec::new());
        for (number, rule) in rules.iter().enumerate() {
            if let Some(glob) = glob_of(&rule.subject) {
                globs.add(glob.clone());
                numbers.push(number);
            }
        }
        Ok(Self { globs: globs.build()?, rules: numbers })
    }

    fn matches(&self, text: &str) -> impl Iterator<Item = usize> + use<'_> {
        self.globs.matches(text).into_iter().map(|index| self.rules[index])
    }
}

impl Rules {
    pub(super) fn new(rules: Vec<Rule>) -> std::result::Result<Self, globset::Error> {
        Ok(Self {
            general: (0..rules.len())
                .filter(|&number| matches!(rules[number].subject, Subject::Any))
                .collect(),
            commands: Index::new(&rules, |subject| {
                if let Subject::Command(glob) = subject { Some(glob) } else { None }
            })?,
            paths: Index::new(
                &rules,
                |subject| if let Subject::Path(glob) = subject { Some(glob) } else { None },
            )?,
            rules,
        })
    }

    /// A call that no rule matches is allowed: it stays inside its sandbox.
    pub fn check(&self, tool: &str, facts: Facts<'_>, source: &Path) -> Result<()> {
        let commands = facts
            .command
            .into_iter()
            .flat_map(|line| line.split(['\n', ';', '&', '|', '(', ')']).chain([line]));
        let strictest = (self.general.iter().copied())
            .chain(commands.flat_map(|command| self.commands.matches(&spaced(command))))
            .chain(facts.path.into_iter().flat_map(|path| self.paths.matches(path)))
            .filter(|&number| self.rules[number].tool.as_deref().is_none_or(|named| named == tool))
            .max_by_key(|&number| (self.rules[number].action, std::cmp::Reverse(number)));
        strictest.map_or(Ok(()), |index| {
            self.rules[index].verdict(index + 1, format_args!("this {tool} call"), source)
        })
    }

    pub(super) fn egress(&self) -> impl Iterator<Item = EgressRule<'_>> + Clone {
        self.rules.iter().zip(1..).filter_map(|(rule, number)| match &rule.subject {
            Subject::Egress(host, scope) => {
                Some(EgressRule { number, host, scope, action: rule.action, rule })
            }
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::Policy;

    fn check(config: &str, tool: &str, command: Option<&str>, path: Option<&str>) -> Result<()> {
        let policy = Policy::parse(Path::new("config.toml"), config.as_bytes()).unwrap();
        let path = path.map(|path| path.parse().unwrap());
        policy.rules.check(tool, Facts { command, path: path.as_ref() }, &policy.source)
    }

    #[test]
    fn a_command_rule_sees_each_command_of_a_line() {
        let config = "[[rules]]\ncommand = 'terraform apply*'\naction = 'deny'\nreason = 'it is real'";
        for line in [
            "terraform apply",
            " terraform   apply a/b",
            "cd x && terraform apply -y",
            "ls\n(terraform apply)",
        ] {
            assert!(
                check(config, "exec", Some(line), None).unwrap_err().message.contains("it is real"),
                "{line}"
            );
        }
        for line in ["terraform plan", "echo terraform apply"] {
            assert_eq!(check(config, "exec", Some(line), None), Ok(()));
        }
    }

    #[test]
    fn a_path_rule_sees_through_spelling() {
        let cases = [
            ("*.pem", "deep/down/a.pem", true),
            ("*.pem", "~/a.pem", true),
            ("secrets/**", "x/../secrets/a/b", true),
            ("secrets/", "/workspace/x/secrets/a", true),
            ("~/", "~/.profile", true),
            ("secrets/*", "secrets/a/b", false),
            ("/etc/*", "etc/a", false),
        ];
        for (pattern, path, denied) in cases {
            let config = format!("[[rules]]\ntool = 'read_file'\npath = '{pattern}'\naction = 'deny'");
            assert_eq!(check(&config, "read_file", None, Some(path)).is_err(), denied, "{pattern} {path}");
            assert_eq!(check(&config, "write_file", None, Some(path)), Ok(()));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_strictest_match_wins_in_any_order(rules in prop::collection::vec(("exec|list|\\*", "allow|ask|deny"), 0..8)) {
            let config: String = rules.iter().map(|(tool, action)| format!("[[rules]]\ntool = '{tool}'\naction = '{action}'\n")).collect();
            let has = |wanted| rules.iter().any(|(tool, action)| tool != "list" && action == wanted);
            let message = check(&config, "exec", Some("true"), None).err().map(|error| error.message).unwrap_or_default();
            prop_assert_eq!(message.contains("is not allowed"), has("deny"));
            prop_assert_eq!(message.contains("approval"), has("ask") && !has("deny"));
        }
    }
}
