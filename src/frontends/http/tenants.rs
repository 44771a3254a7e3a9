//! What the server keeps for each user: a connection to the daemon, MCP sessions, and a share of its room.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use tokio::sync::Semaphore;

use super::auth::Identity;
use crate::api::{Door, Error, Project, Result, Role};
use crate::daemon::{Client, Patience};
use crate::frontends::mcp::{MAX_MESSAGE, Server};
use crate::util::{BackgroundTasks, lock};

pub const MAX_REQUESTS: usize = 192;
/// Fewer than the requests, so that there is always room for a call.
pub const MAX_STREAMS: usize = 128;
const MAX_TENANTS: usize = 1024;
/// Longer than an MCP session lasts.
const IDLE: Duration = Duration::from_secs(3600);

pub struct Tenant {
    pub identity: Identity,
    pub client: Client,
    /// If it runs agents.
    pub mcp: Option<Router>,
    pub pace: Pace,
    pub requests: Arc<Semaphore>,
    pub streams: Arc<Semaphore>,
    /// For the bytes of bodies that are held whole.
    pub bodies: Arc<Semaphore>,
}

impl Tenant {
    pub fn project(&self) -> &Project {
        &self.identity.project
    }
}

/// What all tenants are made by.
pub struct Terms {
    /// That of REST calls by agents.
    pub door: Door,
    pub per_second: u32,
    pub trusts_dialogs: bool,
    pub calls: BackgroundTasks,
}

pub struct Tenants {
    terms: Terms,
    known: Mutex<HashMap<(Role, String), Arc<Tenant>>>,
}

impl Tenants {
    pub fn new(terms: Terms) -> Self {
        Self { terms, known: Mutex::default() }
    }

    pub fn get(&self, identity: Identity) -> Result<Arc<Tenant>> {
        let (key, mut known) = ((identity.role, identity.name()), lock(&self.known));
        if let Some(tenant) = known.get(&key) {
            return Ok(tenant.clone());
        }
        let idle = if known.len() < MAX_TENANTS { IDLE } else { IDLE / 60 };
        known.retain(|_, tenant| {
            tenant.identity.is_own || Arc::strong_count(tenant) > 1 || tenant.pace.idle_for() < idle
        });
        if known.len() >= MAX_TENANTS {
            return Err(Error::limit(format!(
                "{MAX_TENANTS} users are at work here, which is the most. Try again later"
            )));
        }
        Ok(known.entry(key).or_insert(self.terms.tenant(identity)?.into()).clone())
    }
}

impl Terms {
    fn tenant(&self, identity: Identity) -> Result<Tenant> {
        let (door, mcp) = match identity.role {
            Role::Approver => (Door::Console, None),
            Role::Monitor => (Door::Rest, None),
            Role::Agent => {
                let has_dialogs = self.trusts_dialogs && identity.is_own;
                let server = Server::over_http(identity.project.clone(), has_dialogs, self.calls.clone())?;
                (self.door, Some(super::mcp::transports(server)))
            }
        };
        Ok(Tenant {
            client: Client::new(door, Patience::Usual)?
                .on_behalf_of((!identity.is_own).then(|| identity.name())),
            pace: Pace::new(self.per_second),
            requests: Semaphore::new(MAX_REQUESTS).into(),
            streams: Semaphore::new(MAX_STREAMS).into(),
            bodies: Semaphore::new(4 * MAX_MESSAGE).into(),
            identity,
            mcp,
        })
    }
}

/// A token bucket that holds two seconds' worth.
pub struct Pace {
    pub per_second: u32,
    /// What was left, and when.
    left: Mutex<(f64, Instant)>,
}

impl Pace {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, left: (f64::MAX, Instant::now()).into() }
    }

    pub fn admits(&self, now: Instant) -> bool {
        let (rate, (left, since)) = (f64::from(self.per_second), &mut *lock(&self.left));
        (*left, *since) = ((*left + rate * (now - *since).as_secs_f64()).min(2.0 * rate), now);
        let has_room = *left >= 1.0;
        *left -= f64::from(has_room);
        has_room
    }

    fn idle_for(&self) -> Duration {
        lock(&self.left).1.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_two_seconds_worth_and_a_refusal_costs_nothing() {
        let (pace, start) = (Pace::new(10), Instant::now());
        let admitted = |ms| (0..100).filter(|_| pace.admits(start + Duration::from_millis(ms))).count();
        assert_eq!([0, 0, 500, 60_000].map(admitted), [20, 0, 5, 20]);
    }
}
