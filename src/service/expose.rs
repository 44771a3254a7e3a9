//! `expose`.

use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::sandbox::{Lease, Sandbox};
use super::{Context, Service, guest};
use crate::api::{Code, Error, Expose, Exposed, Result};
use crate::gate::Permit;
use crate::ingress::{self, PageReach, Site};
use crate::peer::{self, Users};
use crate::util::lock;
use crate::wire::{Channel, Request};

const MAX_PORTS: usize = 16;
/// Connections into one sandbox. They share its wire's channels with its commands.
const MAX_VISITS: usize = 96;

/// What of a sandbox is exposed.
pub struct Entrances {
    /// Each port inside, and its port on the host.
    ports: std::sync::Mutex<Vec<(u16, u16)>>,
    host_name: OnceLock<String>,
    visits: Arc<Semaphore>,
}

impl Default for Entrances {
    fn default() -> Self {
        Self {
            ports: Default::default(),
            host_name: OnceLock::new(),
            visits: Arc::new(Semaphore::new(MAX_VISITS)),
        }
    }
}

impl Service {
    pub(super) async fn expose(
        self: &Arc<Self>,
        context: &Context,
        (sandbox, permit): (Lease, Permit<Expose>),
    ) -> Result<Exposed> {
        let port = permit.port.into();
        let fresh_name = ingress::host_name()?;
        let host_name = sandbox.entrances.host_name.get_or_init(|| fresh_name);
        let on_host = self.open_port(context, &sandbox, port)?;
        let mut notes = Vec::from_iter(note_if_silent(&sandbox, port).await);
        if context.project.is_remote() {
            notes.push(
                "the URL is on the server's loopback, and answers only to the server's own account".into(),
            );
        }
        Ok(Exposed { url: format!("http://{host_name}:{on_host}"), notes })
    }

    /// Returns the port on the host. From a sandbox's first exposed port on, it follows the user's edits.
    fn open_port(self: &Arc<Self>, context: &Context, sandbox: &Arc<Sandbox>, port: u16) -> Result<u16> {
        let mut ports = lock(&sandbox.entrances.ports);
        if let Some(&(_, known)) = ports.iter().find(|(inside, _)| *inside == port) {
            return Ok(known);
        } else if ports.len() == MAX_PORTS {
            return Err(Error::limit(format!(
                "{MAX_PORTS} ports of this sandbox are exposed, which is the most. Use one of those"
            )));
        }
        let users = Users::with_sudo_user(context.caller().variable(peer::SUDO_VARIABLE));
        let opened =
            ingress::open(Server { sandbox: Arc::downgrade(sandbox), port }, users, sandbox.guest.tasks())
                .map_err(|error| {
                    Error::unavailable(format!("cannot listen on the host's loopback: {error}"))
                })?;
        if ports.is_empty() {
            self.follow_edits(context, sandbox);
        }
        ports.push((port, opened));
        Ok(opened)
    }
}

/// The guest is asked for its listeners, since a trial connection would use up a server that accepts only one.
async fn note_if_silent(sandbox: &Sandbox, port: u16) -> Option<String> {
    if sandbox.info.service_of.is_none() && sandbox.origin.household.published(port).is_some() {
        return None;
    }
    let listening = sandbox.guest.listening().await.ok()?;
    // A full list may have been cut short.
    if listening.contains(&port) || listening.len() == guest::MAX_PORTS {
        return None;
    }
    let others = match Vec::from_iter(listening.iter().map(u16::to_string)).join(", ") {
        others if others.is_empty() => others,
        others => format!(", or expose a port that has one: {others}"),
    };
    Some(format!(
        "nothing listens on port {port} in the sandbox yet. The URL works once a server does: start one{others}"
    ))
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

    fn reach(&self) -> PageReach {
        let Some(sandbox) = self.sandbox.upgrade() else { return Default::default() };
        let hosts = sandbox
            .guest
            .egress()
            .and_then(|egress| Some(egress.policy().ok()?.open_to_pages(&egress.reach())));
        PageReach {
            hosts: hosts.unwrap_or_default(),
            own_host: sandbox.entrances.host_name.get().cloned().unwrap_or_default(),
            own_ports: lock(&sandbox.entrances.ports).iter().map(|(_, on_host)| *on_host).collect(),
        }
    }
}
