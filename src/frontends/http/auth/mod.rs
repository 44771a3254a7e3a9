//! Whose a bearer token is, and for how long it holds.

pub mod oidc;
pub mod own;

use std::time::{Duration, SystemTime};

use self::oidc::Oidc;
use crate::api::{Digest, Error, Project, Result, Role};
use crate::store::Tokens;

/// How soon a call or a stream ends once its token has.
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Identity {
    pub role: Role,
    pub project: Project,
    /// It has the server's own token, and so stands for the user who started that.
    pub is_own: bool,
}

impl Identity {
    pub fn name(&self) -> String {
        self.project.folder.to_string_lossy().into()
    }
}

pub enum Term {
    Endless,
    Until(SystemTime),
    WhileKept(Tokens, Digest),
}

impl Term {
    pub async fn over(self) {
        loop {
            tokio::time::sleep(RECHECK).await;
            let holds = match &self {
                Self::Endless => std::future::pending().await,
                Self::Until(end) => SystemTime::now() < *end,
                Self::WhileKept(tokens, digest) => {
                    tokens.find(digest).is_some_and(|info| !info.has_expired())
                }
            };
            if !holds {
                return;
            }
        }
    }
}

pub struct Auth {
    /// Hashes compare in constant time.
    own: (blake3::Hash, Identity),
    pub named: Option<Tokens>,
    pub oidc: Option<Oidc>,
}

impl Auth {
    pub fn new(token: &str, role: Role, project: Project) -> Self {
        Self {
            own: (blake3::hash(token.as_bytes()), Identity { role, project, is_own: true }),
            named: None,
            oidc: None,
        }
    }

    /// An error is `denied` if the token is at fault.
    pub async fn identify(&self, token: &str) -> Result<(Identity, Term)> {
        if blake3::hash(token.as_bytes()) == self.own.0 {
            return Ok((self.own.1.clone(), Term::Endless));
        }
        if let Some(oidc) = self.oidc.as_ref().filter(|_| token.split('.').count() == 3) {
            return oidc.identify(token).await;
        }
        let digest = Digest::of(token.as_bytes());
        match self.named.as_ref().and_then(|tokens| Some((tokens.find(&digest)?, tokens))) {
            Some((info, _)) if info.has_expired() => {
                Err(Error::denied(format!("the token expired at {}. Ask for a new one", info.expires_at)))
            }
            Some((info, tokens)) => Ok((
                Identity { role: info.role, project: Project::of_user("user", &info.user), is_own: false },
                Term::WhileKept(tokens.clone(), digest),
            )),
            None => Err(Error::denied(
                "the token is missing, wrong or revoked. Send `Authorization: Bearer TOKEN`, with the one that `fumehood serve` named or one from `fumehood token create`",
            )),
        }
    }
}
