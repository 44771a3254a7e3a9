//! Authenticates bearer tokens: the server's own token, named tokens and OIDC access tokens.

mod identity;
pub mod oidc;
pub mod server_token;

pub use self::identity::{Identity, Validity};
use self::oidc::Oidc;
use crate::api::{Digest, Error, Project, Result, Role};
use crate::store::Tokens;

pub struct Auth {
    /// The hash of the server's own token, which compares in constant time, and that token's identity.
    server_token: (blake3::Hash, Identity),
    pub named: Option<Tokens>,
    pub oidc: Option<Oidc>,
}

impl Auth {
    pub fn new(token: &str, role: Role, project: Project) -> Self {
        Self {
            server_token: (
                blake3::hash(token.as_bytes()),
                Identity { role, project, has_server_token: true },
            ),
            named: None,
            oidc: None,
        }
    }

    /// Returns whom a token stands for, and for how long. The error is `denied` if the token is at fault.
    pub async fn identify(&self, token: &str) -> Result<(Identity, Validity)> {
        if blake3::hash(token.as_bytes()) == self.server_token.0 {
            return Ok((self.server_token.1.clone(), Validity::Forever));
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
                Identity {
                    role: info.role,
                    project: Project::of_user("user", &info.user),
                    has_server_token: false,
                },
                Validity::UntilRevoked(tokens.clone(), digest),
            )),
            None => Err(Error::denied(
                "the token is missing, wrong or revoked. Send `Authorization: Bearer TOKEN`, with the one that `fumehood serve` named or one from `fumehood token create`",
            )),
        }
    }
}
