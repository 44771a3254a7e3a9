//! The config file's text. Anything unknown is an error with its line: a typo must never open a door.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::network::{Credential, CredentialSpec, NetworkPolicy};
use super::rules::{RuleSpec, Rules};
use super::{ImagePolicy, Policy, WorkspacePolicy};
use crate::api::{self, CommandLine, Error, Isolation, Limits, Result, RuntimeChoice, Whole};

const MAX_SIZE: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    /// The format's version. A file without one is version 1.
    #[serde(rename = "version")]
    _version: Option<Whole<1, 1>>,
    runtime: RuntimeChoice,
    min_isolation: Isolation,
    template: Option<String>,
    setup: Vec<CommandLine>,
    setup_inputs: Option<Vec<Pattern>>,
    network: NetworkPolicy,
    credentials: Vec<Spanned<CredentialSpec>>,
    images: ImagePolicy,
    limits: Limits,
    workspace: Workspace,
    host: Host,
    rules: Vec<Spanned<RuleSpec>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Workspace {
    roots: Vec<HostFile>,
    exclude: Vec<Pattern>,
    include: Vec<Pattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Host {
    show: Vec<HostFile>,
}

/// A file or folder on the host. Its `~` is not yet expanded.
#[derive(Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct HostFile(pub PathBuf);

impl TryFrom<PathBuf> for HostFile {
    type Error = String;

    fn try_from(path: PathBuf) -> std::result::Result<Self, String> {
        if path.is_absolute() || path.starts_with("~") {
            Ok(Self(path))
        } else {
            Err(format!("{path:?} must begin with `/` or `~/`"))
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern(String);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> std::result::Result<Self, String> {
        // In gitignore syntax each of these would quietly match nothing.
        if text.trim().is_empty() || text.starts_with(['!', '#']) || text.split('/').any(|part| part == "..")
        {
            return Err(format!(
                "{text:?} cannot match: a pattern has no `..`, and does not begin with `!` or `#`"
            ));
        }
        globset::Glob::new(&text).map_err(|error| error.to_string())?;
        Ok(Self(text.strip_prefix("./").map_or_else(|| text.clone(), |rest| format!("/{rest}"))))
    }
}

/// Reads any of the user's TOML files.
pub fn parse_toml<T: DeserializeOwned>(source: &Path, bytes: &[u8]) -> Result<T> {
    let broken = |offset, cause: &str| broken(source, bytes, offset, cause);
    if bytes.len() > MAX_SIZE {
        return Err(broken(MAX_SIZE, "the file is over the limit of 1 MiB"));
    }
    let text = str::from_utf8(bytes).map_err(|error| broken(error.valid_up_to(), "the file is not UTF-8"))?;
    toml::from_str(text).map_err(|error| {
        broken(error.span().map_or(0, |span| span.start), &api::explain_unknown(error.message(), "key"))
    })
}

fn broken(source: &Path, bytes: &[u8], offset: usize, cause: &str) -> Error {
    let line = 1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count();
    let cause = api::abridged(cause.trim_end(), 400);
    Error::invalid(format!("{}, line {line}: {cause}. The user must correct that file", source.display()))
}

fn inspected(credential: Credential, network: &NetworkPolicy) -> std::result::Result<Credential, String> {
    let own = &credential.host;
    let hides = |pattern: &&crate::api::HostPattern| {
        pattern.meets(own) && pattern.port.is_none_or(|port| own.ports().contains(&port))
    };
    match network.uninspected.iter().find(hides) {
        Some(pattern) => {
            Err(format!("a credential cannot be added for {own}: \"{pattern}\" is in network.uninspected"))
        }
        None => Ok(credential),
    }
}

impl Policy {
    pub fn parse(source: &Path, bytes: &[u8]) -> Result<Self> {
        let broken = |offset, cause: &str| broken(source, bytes, offset, cause);
        let file: File = parse_toml(source, bytes)?;
        let mut rules = Vec::new();
        for rule in file.rules {
            let start = rule.span().start;
            rules.push(rule.into_inner().compile().map_err(|cause| broken(start, &cause))?);
        }
        let mut credentials = Vec::new();
        for credential in file.credentials {
            let start = credential.span().start;
            let credential = credential.into_inner().compile().and_then(|one| inspected(one, &file.network));
            credentials.push(credential.map_err(|cause| broken(start, &cause))?);
        }
        let folders = |folders: Vec<HostFile>| folders.into_iter().map(|folder| folder.0).collect();
        let patterns = |patterns: Vec<Pattern>| patterns.into_iter().map(|pattern| pattern.0).collect();
        Ok(Self {
            source: source.to_owned(),
            runtime: file.runtime,
            min_isolation: file.min_isolation,
            template: file.template,
            setup: file.setup,
            setup_inputs: file.setup_inputs.map(patterns),
            network: file.network,
            credentials,
            images: file.images,
            limits: file.limits,
            workspace: WorkspacePolicy {
                roots: folders(file.workspace.roots),
                exclude: patterns(file.workspace.exclude),
                include: patterns(file.workspace.include),
            },
            show: folders(file.host.show),
            rules: Rules::new(rules).map_err(|error| broken(0, &error.to_string()))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: impl AsRef<[u8]>) -> Result<Policy> {
        Policy::parse(Path::new("config.toml"), text.as_ref())
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let policy = parse("\u{feff}# mine\r\n[limits]\r\ncpus = 1\r\npids = 64\r\n").unwrap();
        assert_eq!((policy.limits.cpus.to_string(), policy.limits.pids.get()), ("1".into(), 64));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let cases: [(&[u8], &str); 11] = [
            (b"\n[limits]\nmemory = 1", "line 3: unknown key `memory`; did you mean `memory_mb`?"),
            (b"[[rule]]\naction = 'deny'", "line 1: unknown key `rule`; did you mean `rules`?"),
            (b"\nruntime = 'embeded'", "line 2: unknown variant `embeded`"),
            (b"[limits]\npids = -1", "line 2: -1 is not between 8 and"),
            (b"[workspace]\nroots = ['code']", "line 2: \"code\" must begin with"),
            (b"[workspace]\nexclude = ['[a']", "line 2: error parsing glob"),
            (
                b"\n\n[[rules]]\ntool = 'exce'\naction = 'deny'",
                "line 3: unknown tool `exce`; did you mean `exec`?",
            ),
            (
                b"[[rules]]\ntool = 'list'\ncommand = 'x'\naction = 'deny'",
                "line 1: this rule can never match",
            ),
            (b"version = 2", "line 1: 2 is not between 1 and 1"),
            (b"a = 1\nb = ", "line 2:"),
            (b"\xff\xfea\0", "line 1: the file is not UTF-8"),
        ];
        for (text, expected) in cases {
            let message = parse(text).unwrap_err().message;
            assert!(message.contains(expected), "{message}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_unknown_key_passes_in_any_table(
            table in "|\\[limits\\]|\\[workspace\\]|\\[host\\]|\\[images\\]|\\[\\[rules\\]\\]\naction = 'deny'",
            key in "x[a-z_]{0,12}",
        ) {
            let message = parse(format!("{table}\n{key} = 1")).unwrap_err().message;
            prop_assert!(message.contains(&format!("unknown key `{key}`")), "{}", message);
        }
    }
}
