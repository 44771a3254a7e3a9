//! The user's wishes, and pure decisions from them. Nothing here does I/O.
//!
//! A caller can ask for less than the policy allows, never for more. A policy that cannot be read
//! allows nothing.

mod amend;
mod config;
mod folders;
mod images;
mod keys;
mod kubernetes;
pub mod network;
mod rules;
mod scopes;
pub mod secret_text;
pub mod secrets;
mod shell;
mod team;
mod webhooks;

use std::path::PathBuf;
use std::time::Duration;

pub use self::amend::with_grants;
pub use self::config::{Layer, parse_toml, schema};
pub use self::folders::{Places, Workspace, is_credential_folder};
use self::images::ImagePattern;
pub use self::images::ImagePolicy;
pub use self::keys::{ApplyPolicy, Profile};
pub use self::kubernetes::KubernetesPolicy;
use self::network::{Credential, NetworkPolicy};
pub use self::rules::{Caution, EGRESS, Facts, Rules};
pub use self::scopes::merge;
use self::team::TeamPolicy;
pub use self::webhooks::Webhook;
use crate::api::{
    Allowance, Caller, CommandLine, Create, Effect, Env, Error, Grant, GuestPath, ImageRef, Isolation,
    Limits, Name, Result, RuntimeChoice, Scope, Services, Setting, Standing, Volumes,
};

pub const PROJECT_FILE: &str = ".fumehood.toml";

#[derive(Debug)]
pub struct Policy {
    /// The user's config file, for messages that say where to change something.
    pub source: PathBuf,
    pub runtime: RuntimeChoice,
    /// The weakest isolation that any sandbox may have.
    pub floor: Isolation,
    pub template: Option<String>,
    pub setup: Vec<CommandLine>,
    /// In gitignore syntax: the only files of a workspace that `setup` sees. `None` is all.
    pub setup_inputs: Option<Vec<String>>,
    /// Every command gets these variables, beneath the caller's own.
    pub env: Env,
    pub services: Services,
    pub compose: Option<GuestPath>,
    pub volumes: Volumes,
    pub storage: StoragePolicy,
    pub quota: Quota,
    pub team: TeamPolicy,
    pub pool: PoolPolicy,
    pub kubernetes: KubernetesPolicy,
    pub network: NetworkPolicy,
    pub credentials: Vec<Credential>,
    /// Those that secrets are read from, in use or not. No sandbox may be given one by another road.
    pub secret_files: Vec<PathBuf>,
    pub images: ImagePolicy,
    pub limits: Limits,
    pub workspace: WorkspacePolicy,
    pub apply: ApplyPolicy,
    pub keep_days: u64,
    /// Host folders that the `host` template shows besides its own.
    pub show: Vec<PathBuf>,
    pub rules: Rules,
    pub grants: Vec<Grant>,
    pub approvals: ApprovalPolicy,
    pub replay_days: u64,
    pub webhooks: Vec<Webhook>,
    pub ceiling: Ceiling,
    /// Every value of every scope, and what became of it.
    pub settings: Vec<Setting>,
}

#[derive(Debug, Clone, Copy)]
pub struct ApprovalPolicy {
    pub wait_seconds: u64,
    pub expire_seconds: u64,
    pub notifies: bool,
}

#[derive(Debug, Clone)]
pub struct StoragePolicy {
    pub max_bytes: u64,
    /// `None` is for ever.
    pub snapshot_days: Option<u64>,
    pub volume_days: Option<u64>,
    pub shared_volumes: Vec<Name>,
}

#[derive(Debug, Clone, Copy)]
pub struct PoolPolicy {
    pub size: usize,
    pub idle: Duration,
}

/// For each user of a shared server.
#[derive(Debug, Clone, Copy)]
pub struct Quota {
    pub sandboxes: u64,
    pub snapshots: u64,
    pub storage_mb: u64,
}

impl Quota {
    /// For one more of something, under the key of that name.
    pub fn check(key: &str, used: u64, most: u64) -> Result<()> {
        if used < most {
            return Ok(());
        }
        Err(Error::limit(format!(
            "you have reached your quota.{key} of {most}. Destroy something, or ask the server's administrator to raise it"
        )))
    }
}

/// What the managed file lets anyone open, by config or by approval. `None` sets no bound.
#[derive(Debug, Default)]
pub struct Ceiling {
    source: String,
    hosts: Option<Vec<Allowance>>,
    setup_hosts: Vec<Allowance>,
    pub roots: Option<Vec<PathBuf>>,
    images: Option<Vec<ImagePattern>>,
    grants: Option<Vec<Grant>>,
}

impl Ceiling {
    fn refusal(&self, what: impl std::fmt::Display, key: &str) -> Error {
        Error::denied(format!(
            "{what} is not allowed: it is beyond {key} in {}, which only an administrator can change. Do not work around it",
            self.source
        ))
    }

    /// Whether it would hold if it were written to the user's config.
    pub fn has_room_for(&self, grant: &Grant) -> bool {
        matches!(grant, Grant::Host(_) | Grant::Folder(_) | Grant::Image(_))
            || self.grants.as_ref().is_none_or(|grants| grants.contains(grant))
    }
}

#[derive(Debug, Default, Clone, PartialEq)]
pub struct WorkspacePolicy {
    pub roots: Vec<PathBuf>,
    /// In gitignore syntax, as is `include`.
    pub exclude: Vec<String>,
    pub include: Vec<String>,
}

impl Policy {
    /// From a user's file alone.
    #[cfg(test)]
    pub fn parse(source: &std::path::Path, bytes: &[u8]) -> Result<Self> {
        merge(source, vec![Layer::parse(Scope::User, &source.to_string_lossy(), bytes)?])
    }

    /// The company's proxy: the config's, or else the one in this variable of the client's.
    pub fn upstream<'a>(&'a self, caller: &'a Caller, variable: &str) -> Option<&'a str> {
        self.network.proxy.as_ref().map(|own| own.reveal()).or(caller.proxy_variable(variable))
    }

    /// Where to change a value.
    pub fn source_of(&self, key: &str) -> String {
        self.source_of_entry(key, 0)
    }

    fn source_of_entry(&self, key: &str, index: usize) -> String {
        let mut effective =
            self.settings.iter().filter(|one| one.key == key && one.standing == Standing::Effective);
        let given = effective.nth(index).filter(|setting| setting.scope != Scope::Default);
        given.map_or_else(|| self.source.display().to_string(), |setting| setting.source.clone())
    }

    /// The limits that a request asks for, each defaulting to its ceiling.
    pub fn limits_for(&self, request: &Create) -> Limits {
        Limits {
            cpus: request.cpus.unwrap_or(self.limits.cpus),
            memory_mb: request.memory_mb.unwrap_or(self.limits.memory_mb),
            disk_mb: request.disk_mb.unwrap_or(self.limits.disk_mb),
            pids: request.pids.unwrap_or(self.limits.pids),
            ttl_seconds: request.ttl_seconds.unwrap_or(self.limits.ttl_seconds),
        }
    }

    pub fn check_limits(&self, asked: &Limits) -> Result<()> {
        self.check_limit("cpus", asked.cpus, self.limits.cpus)?;
        self.check_limit("memory_mb", asked.memory_mb, self.limits.memory_mb)?;
        self.check_limit("disk_mb", asked.disk_mb, self.limits.disk_mb)?;
        self.check_limit("pids", asked.pids, self.limits.pids)?;
        self.check_limit("ttl_seconds", asked.ttl_seconds, self.limits.ttl_seconds)
    }

    fn check_limit<T: PartialOrd + std::fmt::Display>(&self, name: &str, asked: T, most: T) -> Result<()> {
        if asked <= most {
            return Ok(());
        }
        Err(Error::limit(format!(
            "{name} is {asked}, and the most allowed is {most}. Ask for less, or have the user raise limits.{name} in {}",
            self.source_of(&format!("limits.{name}"))
        )))
    }

    pub fn check_runtime(&self, runtime: RuntimeChoice) -> Result<()> {
        let isolation = self.kubernetes.isolation_of(runtime);
        if runtime == RuntimeChoice::Auto || isolation >= self.floor {
            return Ok(());
        }
        Err(Error::denied(format!(
            "the {runtime} runtime gives {isolation} isolation, and the user requires {} (see `fumehood policy show`). \
             Choose a stronger runtime",
            self.floor
        )))
    }

    /// For whatever would let a sandbox change the user's files.
    pub fn check_apply(&self) -> Result<()> {
        if self.apply != ApplyPolicy::Never {
            return Ok(());
        }
        Err(Error::denied(format!(
            "no sandbox may change the user's files: workspace.apply is `never` in {}. Tell the user, who can take a patch with `fumehood changes --patch`",
            self.source_of("workspace.apply")
        )))
    }

    pub fn is_default_image(&self, image: &ImageRef) -> bool {
        self.template
            .as_ref()
            .is_some_and(|name| name.contains(['/', ':', '@']) && name.parse().as_ref() == Ok(image))
    }

    /// For an image that no template names. The user's own default needs no second mention.
    pub fn check_image(&self, image: &ImageRef) -> Result<Option<Effect>> {
        if self.ceiling.images.as_ref().is_some_and(|patterns| !patterns.iter().any(|one| one.matches(image)))
        {
            return Err(self.ceiling.refusal(format_args!("the image {image}"), "images.allow"));
        }
        let is_allowed = self.is_default_image(image) || self.images.allows(image);
        Ok((!is_allowed).then(|| Effect::Image { image: image.to_string() }))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::api::Code;

    fn policy(text: &str) -> Policy {
        Policy::parse(Path::new("config.toml"), text.as_bytes()).unwrap()
    }

    #[test]
    fn a_caller_may_lower_a_limit_but_not_raise_it() {
        let policy = policy("[limits]\nmemory_mb = 512");
        let asking =
            |memory: &str| policy.limits_for(&Create { memory_mb: memory.parse().ok(), ..Create::default() });
        assert_eq!(asking("").memory_mb.get(), 512);
        assert_eq!(policy.check_limits(&asking("512")), Ok(()));
        assert_eq!(policy.check_limits(&asking("513")).unwrap_err().code, Code::LimitExceeded);
    }

    #[test]
    fn a_named_runtime_is_a_floor() {
        for text in ["runtime = 'docker'", "min_isolation = 'user-kernel'"] {
            assert_eq!(policy(text).check_runtime(RuntimeChoice::Embedded).unwrap_err().code, Code::Denied);
            assert_eq!(policy(text).check_runtime(RuntimeChoice::Firecracker), Ok(()));
        }
    }
}
