//! The state that all requests to one HTTP server share.

use std::sync::Arc;

use super::auth::Auth;
use super::drain::Drain;
use super::guard::Guard;
use super::observe::Observer;
use super::rate_limit::RateLimiter;
use super::tenants::{TenantSettings, Tenants};
use super::traces::Traces;
use crate::api::{Frontend, Result};
use crate::daemon::{self, ApprovalWait, Client};

pub const METADATA_PATH: &str = "/.well-known/oauth-protected-resource";
/// The most requests a second with no valid token, from everyone together. Any more get 429 in place of 401.
const UNAUTHENTICATED_PER_SECOND: u32 = 20;

pub struct ServerSettings {
    pub guard: Guard,
    pub auth: Auth,
    pub frontend: Frontend,
    pub per_second: u32,
    pub trusts_dialogs: bool,
    pub traces: Option<Traces>,
}

pub struct ServerState {
    pub guard: Arc<Guard>,
    pub auth: Auth,
    pub tenants: Tenants,
    pub unauthenticated: RateLimiter,
    pub observer: Arc<Observer>,
    pub drain: Drain,
    /// The connection to the daemon that `/healthz` checks.
    pub client: Client,
}

impl ServerState {
    pub fn new(
        ServerSettings { guard, auth, frontend, per_second, trusts_dialogs, traces }: ServerSettings,
    ) -> Result<Arc<Self>> {
        daemon::raise_limits();
        let drain = Drain::default();
        Ok(Arc::new(Self {
            tenants: Tenants::new(TenantSettings {
                frontend,
                per_second,
                trusts_dialogs,
                calls: drain.calls.clone(),
            }),
            unauthenticated: RateLimiter::new(UNAUTHENTICATED_PER_SECOND),
            observer: Observer::new(traces).into(),
            client: Client::new(Frontend::Rest, ApprovalWait::NeverAsks)?,
            guard: guard.into(),
            auth,
            drain,
        }))
    }
}
