//! `fumehood policy show` and `policy trust`.

use serde::{Deserialize, Serialize};

use super::Digest;
use super::values::display_as_serialized;

/// Each is answered by the [`Settings`] that hold afterwards.
#[derive(Debug, Serialize, Deserialize)]
pub enum PolicyTask {
    Show,
    /// Trusts the project's file with exactly this content, or with `None`, no longer.
    Trust(Option<Digest>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Settings {
    pub settings: Vec<Setting>,
    pub project_file: Option<ProjectFile>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProjectFile {
    pub path: String,
    pub digest: Digest,
    pub is_trusted: bool,
}

/// A value, or one entry of a list.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub key: String,
    pub value: toml::Value,
    pub scope: Scope,
    /// The file, profile or variable.
    pub source: String,
    pub standing: Standing,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Managed,
    Environment,
    User,
    Project,
    Profile,
    Default,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Effective,
    /// It opens nothing, and nothing beyond it can be opened.
    Ceiling,
    /// Another scope's value wins.
    Overridden,
    /// It would loosen the policy, and its file is not trusted.
    Untrusted,
}

display_as_serialized!(Scope, Standing);
