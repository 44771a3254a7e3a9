//! The `[[rules]]` section. The strictest rule that matches decides.
//!
//! A rule on a command's text or on a path is not a security boundary: a script or a link bypasses it.

use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};
use schemars::JsonSchema;
use serde::Deserialize;

use super::http_scope::{HttpScope, Words};
use super::shell::{self, normalize_spaces};
use crate::api::{
    self, Apply, EditFile, Error, Exec, GuestPath, HostPattern, Operation, ReadFile, Result, TOOLS, WriteFile,
};

/// The name that stands for the proxy wherever a tool is named.
pub const EGRESS: &str = "egress";
/// The name that stands for a sandbox's Docker Engine API.
pub const DOCKER: &str = "docker";

/// The attributes of a call that a rule can match.
#[derive(Debug, Default, Clone, Copy)]
pub struct CallAttributes<'a> {
    pub command: Option<&'a str>,
    pub stdin: Option<&'a str>,
    pub path: Option<&'a GuestPath>,
    /// The path of the same file under the workspace's other name.
    pub same_path: Option<&'a GuestPath>,
    /// Whether the call can do all that an `exec` can, so that the rules on `exec` apply to it too.
    pub runs_code: bool,
}

// The variants are ordered from the mildest to the strictest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Action {
    Allow,
    Ask,
    Deny,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RuleSpec {
    /// A tool's name, or `egress`. Default: every tool.
    tool: Option<String>,
    /// A glob on each command in an `exec`. A courtesy, and no wall.
    command: Option<String>,
    /// A glob on the path of `read_file`, `write_file` or `edit_file`, or on each that `apply` would write.
    path: Option<String>,
    /// With `method` and `url_path`, for the network.
    host: Option<HostPattern>,
    method: Option<Words>,
    url_path: Option<Words>,
    action: Action,
    /// Shown with a refusal or a question.
    reason: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Rule {
    /// The tool that the rule applies to. With `None` it applies to every tool.
    tool: Option<String>,
    subject: Subject,
    pub(super) action: Action,
    reason: Option<String>,
    /// The rule's number and file, for messages.
    pub(super) origin: String,
    is_managed: bool,
    /// Whether the host that a network rule allows or asks about needs no entry in `network.allow`.
    allows_host: bool,
}

#[derive(Debug, Clone)]
enum Subject {
    Any,
    Command(Glob),
    Path(Glob),
    Egress(Option<HostPattern>, HttpScope),
}

/// A rule on the network. Unlike the other rules, it is a security boundary.
#[derive(Clone, Copy)]
pub(super) struct EgressRule<'a> {
    pub host: &'a Option<HostPattern>,
    pub scope: &'a HttpScope,
    pub rule: &'a Rule,
}

impl<'a> EgressRule<'a> {
    /// Returns the hosts that the rule allows without an entry in `network.allow`.
    pub fn allowed_host(self) -> Option<&'a HostPattern> {
        self.host.as_ref().filter(|_| self.rule.allows_host)
    }
}

/// A matching rule that asks for approval. An administrator's rule compares greater than a user's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct AskRule {
    /// Whether the rule is from the managed file, so that no grant in the user's config lifts it.
    pub is_managed: bool,
    /// The rule's origin and reason.
    pub rule: String,
}

impl Rule {
    /// Returns the rule as it applies from a file that may not loosen anything, or `None` if the rule only allows.
    pub(super) fn only_tightening(&self) -> Option<Self> {
        (self.action != Action::Allow).then(|| Self { allows_host: false, ..self.clone() })
    }

    /// Applies the strictest of the rules. Returns an error if that rule denies, and the rule if it asks.
    pub(super) fn decide<'a>(
        rules: impl Iterator<Item = &'a Self>,
        what: impl std::fmt::Display,
    ) -> Result<Option<AskRule>> {
        let Some(rule) = rules.min_by_key(|rule| std::cmp::Reverse((rule.action, rule.is_managed))) else {
            return Ok(None);
        };
        let Self { origin, is_managed, .. } = rule;
        let reason = rule.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        match rule.action {
            Action::Allow => Ok(None),
            Action::Ask => Ok(Some(AskRule { is_managed: *is_managed, rule: format!("{origin}{reason}") })),
            Action::Deny => Err(Error::denied(format!(
                "{what} is not allowed{reason}. Do not work around it; tell the user, who can see {origin}"
            ))),
        }
    }
}

impl RuleSpec {
    pub fn compile(self, origin: String, scope_of_file: api::Scope) -> std::result::Result<Rule, String> {
        let tool = self.tool.filter(|tool| tool != "*");
        let names = || TOOLS.iter().map(|operation| operation.name).chain([EGRESS, DOCKER]);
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
        let scope = HttpScope::new(self.method, self.url_path)?;
        let is_egress = self.host.is_some() || !scope.is_everything() || tool.as_deref() == Some(EGRESS);
        let subject = match (self.command, self.path) {
            (None, None) if is_egress && self.action == Action::Allow && self.host.is_none() => {
                return Err("a rule that allows network access needs its `host`".into());
            }
            (None, None) if is_egress && fits(&[EGRESS]) => Subject::Egress(self.host, scope),
            _ if is_egress => return Err("`host`, `method` and `url_path` go with no `tool`, `command` or `path`".into()),
            (None, None) => Subject::Any,
            (Some(command), None) if fits(&[Exec::NAME]) && !command.trim().is_empty() => Subject::Command(glob(&normalize_spaces(&command), false)?),
            (None, Some(path)) if fits(&[ReadFile::NAME, WriteFile::NAME, EditFile::NAME, Apply::NAME]) => Subject::Path(glob(&anchored(&path)?, true)?),
            _ => return Err("this rule can never match: `command` goes with exec, and `path` with read_file, write_file, edit_file or apply".into()),
        };
        let action = self.action;
        let is_managed = scope_of_file == api::Scope::Managed;
        Ok(Rule {
            tool,
            subject,
            action,
            reason: self.reason.as_deref().map(crate::api::one_line),
            origin,
            is_managed,
            allows_host: action != Action::Deny,
        })
    }
}

/// Converts a rule's path to a glob. As in gitignore, a pattern with no slash matches at any depth, and a pattern that
/// ends in a slash matches all that the folder holds. Any other pattern is resolved as a path argument is.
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

#[derive(Debug, Default)]
pub struct Rules {
    rules: Vec<Rule>,
    general: Vec<usize>,
    commands: GlobIndex,
    paths: GlobIndex,
}

/// A set of globs that are matched all at once, so that many rules cost little more than one.
#[derive(Debug, Default)]
struct GlobIndex {
    globs: GlobSet,
    rules: Vec<usize>,
}

impl GlobIndex {
    fn new(rules: &[Rule], glob_of: fn(&Subject) -> Option<&Glob>) -> Result<Self> {
        let mut globs = GlobSetBuilder::new();
        let mut numbers = Vec::new();
        for (number, rule) in rules.iter().enumerate() {
            if let Some(glob) = glob_of(&rule.subject) {
                globs.add(glob.clone());
                numbers.push(number);
            }
        }
        let globs = globs
            .build()
            .map_err(|error| Error::invalid(format!("the rules: {error}. The user must simplify them")))?;
        Ok(Self { globs, rules: numbers })
    }

    fn matches(&self, text: &str) -> impl Iterator<Item = usize> + use<'_> {
        self.globs.matches(text).into_iter().map(|index| self.rules[index])
    }
}

impl Rules {
    pub(super) fn new(rules: Vec<Rule>) -> Result<Self> {
        Ok(Self {
            general: (0..rules.len())
                .filter(|&number| matches!(rules[number].subject, Subject::Any))
                .collect(),
            commands: GlobIndex::new(&rules, |subject| {
                if let Subject::Command(glob) = subject { Some(glob) } else { None }
            })?,
            paths: GlobIndex::new(
                &rules,
                |subject| if let Subject::Path(glob) = subject { Some(glob) } else { None },
            )?,
            rules,
        })
    }

    /// Applies the rules to a call. A call that no rule matches is allowed, since it stays inside its sandbox.
    pub fn check(&self, tool: &str, call: CallAttributes<'_>) -> Result<Option<AskRule>> {
        let commands = match call.command.filter(|_| !self.commands.rules.is_empty()) {
            Some(line) => [shell::commands(line, call.stdin)?, vec![normalize_spaces(line)]].concat(),
            None => Vec::new(),
        };
        let names_this_tool = |named| {
            named == tool
                || (named, tool) == (WriteFile::NAME, EditFile::NAME)
                || named == Exec::NAME && call.runs_code
        };
        let matching = (self.general.iter().copied())
            .chain(commands.iter().flat_map(|command| self.commands.matches(command)))
            .chain(call.path.into_iter().chain(call.same_path).flat_map(|path| self.paths.matches(path)))
            .map(|number| &self.rules[number])
            .filter(|rule| rule.tool.as_deref().is_none_or(names_this_tool));
        Rule::decide(matching, format_args!("this {tool} call"))
    }

    pub(super) fn egress(&self) -> impl Iterator<Item = EgressRule<'_>> + Clone {
        self.rules.iter().filter_map(|rule| match &rule.subject {
            Subject::Egress(host, scope) => Some(EgressRule { host, scope, rule }),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::Policy;

    fn check(config: &str, tool: &str, command: Option<&str>, path: Option<&str>) -> Result<Option<AskRule>> {
        let policy = Policy::parse("config.toml".as_ref(), config.as_bytes()).unwrap();
        let path = path.map(|path| path.parse().unwrap());
        policy.rules.check(tool, CallAttributes { command, path: path.as_ref(), ..CallAttributes::default() })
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
            assert_eq!(check(config, "exec", Some(line), None), Ok(None));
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
            assert_eq!(check(&config, "write_file", None, Some(path)), Ok(None));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_strictest_match_wins_in_any_order(rules in prop::collection::vec(("exec|list|\\*", "allow|ask|deny"), 0..8)) {
            let config: String = rules.iter().map(|(tool, action)| format!("[[rules]]\ntool = '{tool}'\naction = '{action}'\n")).collect();
            let has = |wanted| rules.iter().any(|(tool, action)| tool != "list" && action == wanted);
            let asks = check(&config, "exec", Some("true"), None).ok().map(|ask_rule| ask_rule.is_some());
            prop_assert_eq!(asks, (!has("deny")).then(|| has("ask")));
        }
    }
}
