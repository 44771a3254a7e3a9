//! Parses the config files, merges them into one [`Policy`], and makes decisions from it. Nothing here does I/O.
//!
//! A caller can ask for less than the policy allows, never for more. A policy that cannot be read
//! allows nothing.
//!
//! `keys` lists what a file may hold, `config` parses one file, and `merge` combines the files. `effective` defines
//! the result, whose methods only delegate: each section, such as `workspace` or `network`, has its own checks.

mod amend;
mod ceiling;
mod config;
mod effective;
mod host_paths;
mod http_scope;
mod images;
mod keys;
mod kubernetes;
mod limits;
mod merge;
pub mod network;
mod path_values;
mod rules;
pub mod secret_text;
pub mod secrets;
mod shell;
mod sources;
mod team;
mod webhooks;
mod workspace;

pub use self::amend::with_grants;
pub use self::ceiling::Ceiling;
pub use self::config::{Layer, parse_toml, schema};
pub use self::effective::Policy;
pub use self::host_paths::{HostPaths, is_credential_folder};
pub use self::http_scope::{HttpScope, Words};
pub use self::images::ImagePolicy;
pub use self::keys::Profile;
pub use self::kubernetes::KubernetesPolicy;
pub use self::limits::{ApprovalPolicy, PoolPolicy, Quota, StoragePolicy};
pub use self::merge::{merge, merge_with_agent};
pub use self::rules::{AskRule, CallAttributes, DOCKER, EGRESS, Rules};
pub use self::webhooks::Webhook;
pub use self::workspace::{ApplyPolicy, Workspace, WorkspacePolicy};

/// The name of a project's config file.
pub const PROJECT_FILE: &str = ".fumehood.toml";
