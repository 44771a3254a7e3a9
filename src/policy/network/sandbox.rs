//! The state of one sandbox that a network decision depends on.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::{Allowance, Destination, Preset};

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    // The user's own `setup` commands are running.
    Setup,
    #[default]
    Agent,
}

/// The network access of one sandbox, beyond what the config says for all.
#[derive(Debug, Clone, Default)]
pub struct NetworkAccess {
    pub phase: Phase,
    /// The sandbox's `allow_hosts`. What `network.allow` and the rules allow must be in this list too.
    pub allow_hosts: Option<Vec<Allowance>>,
    /// The entries that the user has approved for this sandbox alone.
    pub granted: Vec<Allowance>,
    pub registries: Vec<Registry>,
    /// Hints allow nothing. They only let a refusal name the preset to ask for.
    pub hints: Vec<PresetHint>,
}

/// A sign that a refused destination belongs to a preset.
#[derive(Debug, Clone, PartialEq)]
pub struct PresetHint {
    pub preset: Preset,
    pub at: Destination,
    /// Whether the user's package manager named the destination. Otherwise only the client's `User-Agent` suggests it.
    pub is_certain: bool,
}

/// A destination that a preset stands for.
#[derive(Debug, Clone, PartialEq)]
pub struct Registry {
    pub preset: Preset,
    pub at: Destination,
    /// Whether the user's own settings name the host, which may then have a private address.
    pub is_pinned: bool,
    /// The one path and query that is allowed, if a registry's redirect led here.
    pub redirect_target: Option<String>,
}
