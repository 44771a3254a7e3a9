//! The user's wishes, and pure decisions from them. Nothing here does I/O.
//!
//! A caller can ask for less than the policy allows, never for more. A policy that cannot be read
//! allows nothing.

mod config;
mod folders;
mod images;
pub mod network;
mod rules;

use std::path::{Path, PathBuf};

pub use self::config::parse_toml;
pub use self::folders::{Places, is_credential_folder};
pub use self::images::ImagePolicy;
use self::network::{Credential, NetworkPolicy};
pub use self::rules::{EGRESS, Facts, Rules};
use crate::api::{CommandLine, Create, Error, ImageRef, Isolation, Limits, Result, RuntimeChoice};

#[derive(Debug, Default)]
pub struct Policy {
    /// The config file, for messages that say where to change something.
    pub source: PathBuf,
    pub runtime: RuntimeChoice,
    pub min_isolation: Isolation,
    pub template: Option<String>,
    pub setup: Vec<CommandLine>,
    /// In gitignore syntax: the only files of a workspace that `setup` sees. `None` is all.
    pub setup_inputs: Option<Vec<String>>,
    pub network: NetworkPolicy,
    pub credentials: Vec<Credential>,
    pub images: ImagePolicy,
    pub limits: Limits,
    pub workspace: WorkspacePolicy,
    /// Host folders that the `host` template shows besides its own.
    pub show: Vec<PathBuf>,
    pub rules: Rules,
}

#[derive(Debug, Default, Clone)]
pub struct WorkspacePolicy {
    pub roots: Vec<PathBuf>,
    /// In gitignore syntax, as is `include`.
    pub exclude: Vec<String>,
    pub include: Vec<String>,
}

impl Policy {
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
            self.source.display()
        )))
    }

    /// The weakest isolation that any sandbox may have. Naming a runtime sets a floor too.
    pub fn floor(&self) -> Isolation {
        self.min_isolation.max(self.runtime.isolation())
    }

    pub fn check_runtime(&self, runtime: RuntimeChoice) -> Result<()> {
        if runtime == RuntimeChoice::Auto || runtime.isolation() >= self.floor() {
            return Ok(());
        }
        Err(Error::denied(format!(
            "the {runtime} runtime gives {} isolation, and the user requires {} (runtime and min_isolation in {}). \
             Choose a stronger runtime",
            runtime.isolation(),
            self.floor(),
            self.source.display()
        )))
    }

    pub fn is_default_image(&self, image: &ImageRef) -> bool {
        self.template
            .as_ref()
            .is_some_and(|name| name.contains(['/', ':', '@']) && name.parse().as_ref() == Ok(image))
    }

    /// For an image that no template names. The user's own default needs no second mention.
    pub fn check_image(&self, image: &ImageRef) -> Result<()> {
        if self.is_default_image(image) || self.images.allows(image) {
            return Ok(());
        }
        Err(Error::denied(format!(
            "the image {image} is not allowed. Use a template from `list`, or have the user add it to images.allow in {}",
            self.source.display()
        )))
    }

    /// Whether `folder` may be copied. It, and every root, must have had its links resolved.
    pub fn check_workspace(&self, folder: &Path, roots: &[PathBuf], places: &Places) -> Result<()> {
        folders::check(folder, roots, places, &self.source)
    }
}

#[cfg(test)]
mod tests {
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
