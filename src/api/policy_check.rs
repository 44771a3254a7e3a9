//! The request and the result of `fumehood policy check`.

use serde::{Deserialize, Serialize};

use super::audit::Decision;

/// Asks what the policy would do with a network request.
#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyCheck {
    /// A URL, or `host:port` for plain TCP.
    pub target: String,
    pub method: String,
    pub during_setup: bool,
}

/// What the policy would do with a network request, and why.
#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyCheckResult {
    /// The request would pass without approval.
    pub allowed: bool,
    pub action: Decision,
    /// The rule or setting that decides.
    pub reason: String,
    /// What else would happen to the request.
    pub notes: Vec<String>,
}
