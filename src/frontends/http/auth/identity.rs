//! Whom a token stands for, and how long it stays valid.

use std::time::{Duration, SystemTime};

use crate::api::{Digest, Project, Role};
use crate::store::Tokens;

/// How often an open call or stream checks that its token is still valid.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Identity {
    pub role: Role,
    pub project: Project,
    /// Whether the token is the server's own, which stands for the user who started the server.
    pub has_server_token: bool,
}

impl Identity {
    pub fn name(&self) -> String {
        self.project.folder.to_string_lossy().into()
    }
}

pub enum Validity {
    Forever,
    Until(SystemTime),
    UntilRevoked(Tokens, Digest),
}

impl Validity {
    /// Waits until the token has expired or been revoked.
    pub async fn expired(self) {
        loop {
            tokio::time::sleep(RECHECK_INTERVAL).await;
            let is_valid = match &self {
                Self::Forever => std::future::pending().await,
                Self::Until(end) => SystemTime::now() < *end,
                Self::UntilRevoked(tokens, digest) => {
                    tokens.find(digest).is_some_and(|info| !info.has_expired())
                }
            };
            if !is_valid {
                return;
            }
        }
    }
}
