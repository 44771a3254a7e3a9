//! Requests and results for exposing a sandbox's ports and for reaching more hosts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{HostOrPreset, Reason, Reference, Whole};

pub type Port = Whole<1, 65535>;

impl From<Port> for u16 {
    fn from(port: Port) -> Self {
        port.get().try_into().unwrap_or(Self::MAX)
    }
}

/// Get a URL on the user's machine for an HTTP server in a sandbox, to open in their browser.
/// WebSockets work.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expose {
    pub sandbox_id: Reference,
    /// Where the server listens, inside.
    pub port: Port,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Exposed {
    pub url: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Ask the user to let a sandbox reach one more host, when `blocked` names one that the task needs. Once
/// granted it works at once.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RequestAccess {
    pub sandbox_id: Reference,
    /// One exact host, with `:port` unless that is 80 or 443. Or a preset, such as `@pip`, for a whole install.
    pub host: HostOrPreset,
    /// Why the task needs it. The user reads this.
    pub reason: Reason,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Access {
    pub granted: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Blocked {
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Why, and the way to get it allowed.
    pub reason: String,
}
