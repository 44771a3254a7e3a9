//! What the proxy brings to the gate.

use std::sync::Arc;

use super::{Act, Doubts};
use crate::api::audit::Arguments;
use crate::api::{self, Effect, Result};
use crate::policy::network::{Attempt, Reach, Use};
use crate::policy::{EGRESS, Policy};

/// Something that a sandbox would send out.
pub struct Outbound {
    pub attempt: Attempt,
    pub reach: Arc<Reach>,
    /// The names of those that the proxy would add.
    pub credentials: Vec<String>,
    /// What the proxy has found wrong with it, apart from where it goes.
    pub objection: Option<api::Error>,
    /// What it would do. `None` where nobody could be asked about it: for a look-up or an address.
    pub effect: Option<Effect>,
    /// It needs approval even where no rule asks.
    pub is_outward: bool,
    pub is_last: bool,
}

impl Act for Outbound {
    const TOOL: &'static str = EGRESS;

    fn arguments(&self) -> Arguments {
        let Attempt { host, port, kind } = &self.attempt;
        let of = |kind: &str| Arguments {
            host: Some(host.to_string()),
            port: *port,
            kind: Some(kind.into()),
            ..Arguments::default()
        };
        match kind {
            Use::Unknown => of(if port.is_some() { "connect" } else { "lookup" }),
            Use::Uninspected => of("uninspected"),
            Use::Tcp => of("tcp"),
            Use::Address(address) => Arguments { address: Some(*address), ..of("address") },
            Use::Http(request) => Arguments {
                method: Some(api::abridged(&request.methods.join("/"), 40).into()),
                url_path: Some(api::abridged(request.path(), 500).into()),
                credentials: Some(self.credentials.clone()).filter(|names| !names.is_empty()),
                ..of("http")
            },
        }
    }

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        let caution = policy.judge(&self.reach, &self.attempt)?.caution;
        self.objection.clone().map_or(Ok(()), Err)?;
        doubts.caution = doubts.caution.take().max(caution);
        let sends = !matches!(self.attempt.kind, Use::Unknown | Use::Address(_));
        if sends && self.effect.is_none() && doubts.caution.is_some() {
            return Err(api::Error::unavailable(
                "the user's rules changed during this request. Send it again",
            ));
        }
        doubts.effects.extend(self.effect.clone().filter(|_| self.is_outward));
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        self.effect.clone()
    }

    fn change_outside(&self) -> Option<String> {
        let may_write = match &self.attempt.kind {
            Use::Http(request) => request.is_write(),
            Use::Tcp | Use::Uninspected => true,
            Use::Unknown | Use::Address(_) => false,
        };
        may_write.then(|| self.attempt.to_string())
    }

    fn is_last(&self) -> bool {
        self.is_last
    }
}
