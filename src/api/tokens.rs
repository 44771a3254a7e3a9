//! The named tokens of a shared server.

use serde::{Deserialize, Serialize};

use super::values::display_as_serialized;
use super::{Name, Secret};

/// What a token is for. None is for two of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Agent,
    Approver,
    Monitor,
}

display_as_serialized!(Role);

/// A stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenInfo {
    pub name: Name,
    pub user: Name,
    pub role: Role,
    pub created_at: String,
    pub expires_at: String,
}

impl TokenInfo {
    pub fn has_expired(&self) -> bool {
        !humantime::parse_rfc3339(&self.expires_at).is_ok_and(|end| std::time::SystemTime::now() < end)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Minted {
    #[serde(flatten)]
    pub info: TokenInfo,
    /// It is told this once.
    pub token: Secret,
}
