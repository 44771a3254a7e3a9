//! `expose`.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::guest;
use super::sandbox::{Lease, Sandbox};
use crate::api::{Code, Error, Expose, Exposed, HostPattern, Result};
use crate::gate::Permit;
use crate::ingress::{self, Site};
use crate::threads::lock;
use crate::wire::{Channel, Request};

const MAX_PORTS: usize = 16;
/// Connections into one sandbox. They share its wire's channels with its commands.
const MAX_VISITS: usize = 96;

/// What of a sandbox is exposed.
pub struct Entrances {
    /// Each port inside, and its port on the host.
    ports: std::sync::Mutex<Vec<(u16, u16)>>,
    visits: Arc<Semaphore>,
}

impl Default for Entrances {
    fn default() -> Self {
        Self { ports: Default::default(), visits: Arc::new(Semaphore::new(MAX_VISITS)) }
    }
}

pub fn expose((sandbox, permit): (Lease, Permit<Expose>)) -> Result<Exposed> {
    let port = permit.port.into();
    let mut ports = lock(&sandbox.entrances.ports);
    let on_host = match ports.iter().find(|(inside, _)| *inside == port) {
        Some(&(_, known)) => known,
        None if ports.len() == MAX_PORTS => {
            return Err(Error::limit(format!(
                "{MAX_PORTS} ports of this sandbox are exposed, which is the most. Use one of those"
            )));
        }
        None => {
            let opened =
                ingress::open(Server { sandbox: Arc::downgrade(&*sandbox), port }, sandbox.guest.tasks());
            let opened = opened.map_err(|error| {
                Error::unavailable(format!("cannot listen on the host's loopback: {error}"))
            })?;
            ports.push((port, opened));
            opened
        }
    };
    Ok(Exposed { url: format!("http://127.0.0.1:{on_host}") })
}

/// A connection to a server in a sandbox.
pub async fn connect(sandbox: &Sandbox, port: u16) -> Result<Channel> {
    let turn = async { sandbox.entrances.visits.clone().acquire_owned().await.map_err(Error::internal) };
    let turn = guest::within(guest::PATIENCE, turn).await?;
    let mut channel = sandbox.guest.open(&Request::Connect { port }).await?;
    channel.hold(turn);
    guest::next(&mut channel.rx).await.map(|_| channel).map_err(|error| match error.code {
        Code::Unavailable => error,
        _ => Error::unavailable(format!("nothing listens on port {port} in the sandbox. Start the server")),
    })
}

struct Server {
    sandbox: Weak<Sandbox>,
    port: u16,
}

#[async_trait]
impl Site for Server {
    async fn dial(&self) -> Result<Channel> {
        // A visit counts as use, as a call does.
        let sandbox =
            Lease::new(self.sandbox.upgrade().ok_or_else(|| Error::unavailable("the sandbox has ended"))?);
        sandbox.wake().await;
        let published =
            sandbox.origin.household.published(self.port).filter(|_| sandbox.info.service_of.is_none());
        match published {
            Some((sidecar, port)) => connect(&sidecar, port).await,
            None => connect(&sandbox, self.port).await,
        }
    }

    fn neighbours(&self) -> (Vec<HostPattern>, Vec<u16>) {
        let Some(sandbox) = self.sandbox.upgrade() else { return Default::default() };
        let hosts = sandbox
            .guest
            .egress()
            .and_then(|egress| Some(egress.policy().ok()?.open_to_pages(&egress.reach())));
        (
            hosts.unwrap_or_default(),
            lock(&sandbox.entrances.ports).iter().map(|(_, on_host)| *on_host).collect(),
        )
    }
}
