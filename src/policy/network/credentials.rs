//! The `[[credentials]]` section: where each secret comes from, and which requests may carry it.

use std::path::PathBuf;

use http::HeaderName;
use schemars::JsonSchema;
use serde::Deserialize;

use super::sandbox::Phase;
use crate::api::{Destination, HostPattern, Secret};
use crate::policy::http_scope::{HttpScope, Request, Words};
use crate::policy::path_values::HostFile;
use crate::policy::team::User;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CredentialSpec {
    /// One host, and perhaps a port. It must be allowed too.
    host: HostPattern,
    from_env: Option<String>,
    from_file: Option<HostFile>,
    from_command: Option<Words>,
    /// The variable inside, which holds a placeholder. Default: the name in `from_env`.
    env: Option<String>,
    /// Default: Authorization.
    header: Option<String>,
    /// The header's value, with {} for the secret.
    format: Option<String>,
    /// The only methods that get it, which then need no approval. Without this, a write asks.
    methods: Option<Words>,
    paths: Option<Words>,
    phase: Option<Phase>,
    /// The users of a shared server who get it too. Default: none.
    #[serde(default)]
    users: Vec<User>,
}

#[derive(Debug, Clone)]
pub struct Credential {
    pub host: HostPattern,
    pub source: SecretSource,
    /// The variable that holds the placeholder inside the sandbox.
    pub variable: Option<String>,
    pub header: HeaderName,
    format: String,
    scope: HttpScope,
    phase: Option<Phase>,
    pub(in crate::policy) users: Vec<User>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum SecretSource {
    Env(String),
    File(PathBuf),
    /// The secret is the output of this program with these arguments.
    Command(Vec<String>),
    /// The secret was found in a package manager's settings.
    Known(Secret),
}

impl CredentialSpec {
    pub fn compile(self) -> Result<Credential, String> {
        if self.host.exact().is_none() {
            return Err("a credential's `host` is one host, and no wildcard".into());
        }
        let variable = self.env.or(self.from_env.clone());
        let is_variable =
            |name: &&String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if let Some(name) = variable.iter().chain(&self.from_env).find(|name| !is_variable(name)) {
            return Err(format!("{name:?} is not a variable's name, such as EXAMPLE_TOKEN"));
        }
        let source = match (self.from_env, self.from_file, self.from_command) {
            (Some(name), None, None) => SecretSource::Env(name),
            (None, Some(file), None) => SecretSource::File(file.0),
            (None, None, Some(Words::One(line))) => {
                SecretSource::Command(vec!["/bin/sh".into(), "-c".into(), line])
            }
            (None, None, Some(Words::Many(words))) if !words.is_empty() => SecretSource::Command(words),
            _ => {
                return Err(
                    "a credential needs exactly one of `from_env`, `from_file` and `from_command`".into()
                );
            }
        };
        let header = self.header.as_deref().unwrap_or("Authorization");
        let header: HeaderName = header.parse().map_err(|_| format!("{header:?} is not a header's name"))?;
        let usual = if header == http::header::AUTHORIZATION { "Bearer {}" } else { "{}" };
        let format = self.format.unwrap_or_else(|| usual.into());
        if format.matches("{}").count() != 1 || format.contains(char::is_control) {
            return Err("a credential's `format` is one line, with `{}` once for the secret".into());
        }
        let scope = HttpScope::new(self.methods, self.paths)?;
        Ok(Credential {
            host: self.host,
            source,
            variable,
            header,
            format,
            scope,
            phase: self.phase,
            users: self.users,
        })
    }
}

impl Credential {
    /// Builds a registry's login, for downloads whose path begins with `prefix`. `scheme` is `Basic` or `Bearer`.
    pub fn of_registry(registry: Destination, prefix: &str, scheme: &str, secret: Secret) -> Self {
        Self {
            host: registry.into(),
            source: SecretSource::Known(secret),
            variable: None,
            header: http::header::AUTHORIZATION,
            format: format!("{scheme} {{}}").trim_start().into(),
            scope: HttpScope::downloads(prefix),
            phase: None,
            users: Vec::new(),
        }
    }

    /// Returns the credential's name in the audit log and in messages.
    pub fn name(&self) -> String {
        self.variable.clone().unwrap_or_else(|| format!("the credential for {}", self.host))
    }

    /// Returns the text that a sandbox holds in place of the secret. The text is not secret, and is the same in every
    /// sandbox, so a file that holds it works after a restore.
    pub fn placeholder(&self) -> Option<String> {
        self.variable.as_ref().map(|name| format!("fumehood_placeholder_{}", name.to_ascii_lowercase()))
    }

    pub fn source_variable(&self) -> Option<&str> {
        if let SecretSource::Env(name) = &self.source { Some(name) } else { None }
    }

    pub fn file(&self) -> Option<&PathBuf> {
        if let SecretSource::File(file) = &self.source { Some(file) } else { None }
    }

    /// Returns whether the user has named the credential's methods, and so need not be asked about them.
    pub fn names_methods(&self) -> bool {
        self.scope.names_methods()
    }

    pub fn formatted(&self, secret: &str) -> String {
        self.format.replace("{}", secret)
    }

    pub fn is_for(&self, phase: Phase) -> bool {
        self.phase.is_none_or(|own| own == phase)
    }

    pub fn covers(&self, phase: Phase, request: &Request) -> bool {
        self.is_for(phase) && self.scope.surely_matches(request)
    }
}
