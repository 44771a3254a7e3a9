//! One connection from a sandbox: learning where it is meant for and what it speaks, and passing it on.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::Egress;
use super::exchange::Front;
use super::opening::{Hello, Opening, Peeked};
use super::relay::{self, HEAD_TIMEOUT};
use super::route::Link;
use crate::api::{Destination, Error, Host};
use crate::policy::network::{Attempt, Use};
use crate::wire::{Channel, Outbound, Transport};

const HTTP: [&[u8]; 2] = [b"h2", b"http/1.1"];
/// After this silence a program is taken to be waiting for the server's greeting, as MySQL's clients do.
const SILENCE: Duration = Duration::from_millis(100);
/// A replay refuses plain TCP, so there a program that is only slow to speak must not be taken for such a client.
const SILENCE_IN_REPLAY: Duration = Duration::from_secs(3);
/// How long a connection that is already refused may take to show whether it can read the reason.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// Counts as one of the sandbox's connections while any clone lives.
#[derive(Clone)]
pub struct Connection {
    pub egress: Arc<Egress>,
    /// Set if it is one too many.
    pub excess: Option<Error>,
    /// Its destination is not screened. Each request on it still passes the gate, and is refused there.
    pub defers_refusal: bool,
    _counted: Option<Arc<Counted>>,
}

struct Counted(Arc<Egress>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Egress {
    /// Takes a channel that the guest has opened.
    pub fn accept(self: &Arc<Self>, mut channel: Channel) {
        let egress = self.clone();
        self.tasks.spawn(async move {
            match timeout(HEAD_TIMEOUT, channel.rx.receive()).await.ok()?.ok()? {
                Outbound::Lookup { name } => channel.tx.send(&egress.look_up(&name).await).await.ok(),
                Outbound::Proxy => Connection::new(egress).speak_http(channel, Front::Proxy).await,
                Outbound::Direct { host, port } => {
                    if let Some(neighbour) = egress.neighbours.dial(&host, port).await {
                        relay::splice(channel, neighbour.ok()?).await;
                        return Some(());
                    }
                    let to = Destination { host: host.parse().ok()?, port };
                    Connection::new(egress).tunnel(Peeked::new(channel), to).await
                }
            }
        });
    }

    async fn look_up(self: &Arc<Self>, name: &str) -> Vec<u16> {
        if let Some(ports) = self.neighbours.ports(name).await {
            return ports;
        }
        let Ok(host @ Host::Name(_)) = name.parse() else { return Vec::new() };
        let screened =
            self.screen(Attempt { host: host.clone(), port: None, kind: Use::Unknown }, None).await;
        screened
            .and(self.policy())
            .map(|policy| Vec::from_iter(policy.ports(&self.reach(), Some(&host))))
            .unwrap_or_default()
    }
}

impl Connection {
    fn new(egress: Arc<Egress>) -> Self {
        let (open, counted) =
            (1 + egress.connections.fetch_add(1, Ordering::Relaxed), Counted(egress.clone()));
        let excess = egress.policy().ok().filter(|policy| open > policy.network.max_connections.get()).map(|policy| {
            Error::limit(format!(
                "this sandbox has {} connections open, which is the most (network.max_connections in {}). Close some",
                policy.network.max_connections,
                policy.source_of("network.max_connections")
            ))
        });
        Self { _counted: excess.is_none().then(|| Arc::new(counted)), egress, excess, defers_refusal: false }
    }

    /// A connection that the program takes to be with `to`. Boxed, because CONNECT leads back here.
    pub fn tunnel(self, mut program: Peeked, to: Destination) -> BoxFuture<'static, Option<()>> {
        Box::pin(async move {
            let screened = match self.defers_refusal {
                true => Ok(()),
                false => self.egress.screen(Attempt::new(&to, Use::Unknown), self.excess.clone()).await,
            };
            let mut server = None;
            let opening = self.await_opening(&mut program, &to, screened.is_ok(), false, &mut server).await?;
            match opening {
                Opening::Http => {
                    drop(server);
                    self.speak_http(program.rewound(), Front::Tunnel { to, is_tls: false }).await
                }
                Opening::Tls(hello) => {
                    drop(server);
                    self.speak_tls(program, to, hello).await
                }
                other => screened.ok().map(|()| self.carry(program, to, other, server, None))?.await,
            }
        })
    }

    /// Where plain TCP is allowed and the program is silent, the server is called, and may speak first.
    async fn await_opening(
        &self,
        program: &mut Peeked,
        to: &Destination,
        is_screened: bool,
        is_tls: bool,
        server: &mut Option<BufReader<Link>>,
    ) -> Option<Opening> {
        let is_tcp_allowed = is_screened && self.egress.would_allow(&Attempt::new(to, Use::Tcp));
        let otherwise = async {
            if !is_tcp_allowed {
                tokio::time::sleep(if is_screened { HEAD_TIMEOUT } else { LAST_CHANCE }).await;
                return Some(Opening::Other);
            }
            let is_replay = self.egress.asker.patience == crate::gate::Patience::NeverAsks;
            tokio::time::sleep(if is_replay { SILENCE_IN_REPLAY } else { SILENCE }).await;
            let server = server.insert(self.call(to, Use::Tcp, is_tls.then(Vec::new), &[]).await.ok()?);
            server.fill_buf().await.ok().map(|_| Opening::Other)
        };
        tokio::select! {
            opening = program.opening() => opening.ok()?.or(is_tcp_allowed.then_some(Opening::Other)),
            opening = otherwise => opening,
        }
    }

    async fn speak_tls(self, program: Peeked, to: Destination, hello: Hello) -> Option<()> {
        let is_uninspected = self.egress.policy().is_ok_and(|policy| policy.network.is_uninspected(&to));
        let kind = if is_uninspected { Use::Uninspected } else { Use::Unknown };
        // The proxy sends the right name itself, unless it is only passing the bytes on.
        let agrees = match &hello.server_name {
            Some(name) => name.parse().as_ref() == Ok(&to.host),
            None => !is_uninspected || matches!(to.host, Host::Address(_)),
        };
        if !agrees {
            let named = hello.server_name.unwrap_or_else(|| "no host".into());
            let cause = format!("a connection to {to} names {named} in its TLS. The two must agree");
            return self.refuse(Attempt::new(&to, kind), cause).await;
        } else if is_uninspected {
            relay::splice(program.rewound(), self.call(&to, kind, None, &[]).await.ok()?).await;
            return Some(());
        }
        let http = HTTP.iter().find_map(|known| hello.protocols.iter().find(|offered| offered == known));
        let protocol = http.or(hello.protocols.first()).cloned();
        let acceptor = TlsAcceptor::from(self.egress.authority.server_for(&to.host, protocol.clone()).ok()?);
        let mut program =
            Peeked::new(timeout(HEAD_TIMEOUT, acceptor.accept(program.rewound())).await.ok()?.ok()?);
        let mut server = None;
        let opening = match http {
            Some(_) => Opening::Http,
            None => self.await_opening(&mut program, &to, true, true, &mut server).await?,
        };
        if opening == Opening::Http {
            drop(server);
            return self.speak_http(program.rewound(), Front::Tunnel { to, is_tls: true }).await;
        }
        let server = server.filter(|_| protocol.is_none());
        self.carry(program, to, opening, server, Some(Vec::from_iter(protocol))).await
    }

    /// Passes on what is not HTTP, in TLS with these protocols if any are given.
    async fn carry(
        self,
        program: Peeked,
        to: Destination,
        opening: Opening,
        server: Option<BufReader<Link>>,
        tls: Option<Vec<Vec<u8>>>,
    ) -> Option<()> {
        if opening != Opening::Other {
            let cause = format!("a connection to {to} began as TLS or HTTP, and was malformed");
            return self.refuse(Attempt::new(&to, Use::Unknown), cause).await;
        }
        let server = match server {
            Some(server) => server,
            None => self.call(&to, Use::Tcp, tls, program.seen()).await.ok()?,
        };
        relay::splice(program.rewound(), server).await;
        Some(())
    }

    /// Through the gate, so that it is on record.
    async fn refuse(&self, attempt: Attempt, cause: String) -> Option<()> {
        self.egress.admit(self.egress.outbound(attempt, Some(Error::denied(cause)))).await.ok().map(drop)
    }

    async fn speak_http(self, program: impl Transport, front: Front) -> Option<()> {
        let tasks = self.egress.tasks.clone();
        let mut program = BufReader::with_capacity(64, program);
        timeout(HEAD_TIMEOUT, program.fill_buf()).await.ok()?.ok()?;
        relay::serve(program, &tasks, move |request| self.clone().answer(front.clone(), request)).await;
        Some(())
    }
}
