//! Opens the connections that the proxy cannot read. SSH and git's own protocol can push, so they need approval.

use std::io;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use tokio::io::BufReader;
use tokio_util::io::{ReaderStream, StreamReader};

use super::admission::Admission;
use super::connection_limit::ConnectionSlot;
use super::dialer::Link;
use super::upstream::Upstream;
use crate::api::{Destination, Effect, Error, Result};
use crate::gate::{Outbound, Permit};
use crate::policy::network::{Attempt, TrafficKind};

const SSH_PORT: u16 = 22;
const SSH_GREETING: &[u8] = b"SSH-";
const GIT_PORT: u16 = 9418;

/// Returns a connection's URL scheme, if the connection could carry a push and so needs approval. `first_bytes` is
/// what the program has sent so far.
pub fn push_scheme(port: u16, first_bytes: &[u8]) -> Option<&'static str> {
    let asks_for = |service: &[u8]| first_bytes.get(4..).is_some_and(|line| line.starts_with(service));
    if port == SSH_PORT || first_bytes.starts_with(SSH_GREETING) {
        Some("ssh")
    } else {
        (asks_for(b"git-receive-pack") || port == GIT_PORT && !asks_for(b"git-upload-pack ")).then_some("git")
    }
}

/// Opens the outgoing side of one of the sandbox's connections.
#[derive(Clone)]
pub struct StreamConnector {
    pub admission: Arc<Admission>,
    pub upstream: Arc<Upstream>,
    pub slot: ConnectionSlot,
}

impl StreamConnector {
    /// Gets a permit and connects. A program that speaks no HTTP cannot be told why it failed, so the cause is kept
    /// for the next result.
    pub async fn connect(
        &self,
        to: &Destination,
        kind: TrafficKind,
        tls: Option<Vec<Vec<u8>>>,
        first_bytes: &[u8],
    ) -> Result<BufReader<Link>> {
        let scheme = push_scheme(to.port, first_bytes);
        let permit = self.admit_stream(to, kind, scheme).await?;
        let dialer = self.upstream.dialer()?;
        let link = async { dialer.wrap_in_tls(dialer.tunnel(to).await?, to, tls).await };
        let link = link.await.inspect_err(|error| {
            self.admission.refund(&permit);
            self.admission.blocked.add_refusal(&permit.attempt, error);
        })?;
        let may_be_ssh = scheme.is_none() && matches!(permit.attempt.kind, TrafficKind::Tcp);
        Ok(BufReader::new(if may_be_ssh { self.check_for_ssh_greeting(to, link) } else { link }))
    }

    async fn admit_stream(
        &self,
        to: &Destination,
        kind: TrafficKind,
        push_scheme: Option<&str>,
    ) -> Result<Permit<Outbound>> {
        let scheme = push_scheme.unwrap_or(if matches!(kind, TrafficKind::Tcp) { "tcp" } else { "tls" });
        let effect =
            Some(Effect::Connection { url: format!("{scheme}://{to}").parse().map_err(Error::internal)? });
        let act = self.admission.outbound(Attempt::new(to, kind), self.slot.limit_error.clone());
        self.admission.admit(Outbound { effect, is_outward: push_scheme.is_some(), ..act }).await
    }

    /// Holds the server's first bytes back for approval if they are an SSH greeting. A client can hide its own
    /// greeting, but it gets nowhere without the server's.
    fn check_for_ssh_greeting(&self, to: &Destination, link: Link) -> Link {
        let (reader, writer) = tokio::io::split(link);
        let mut first = Some((self.clone(), to.clone()));
        let checked = ReaderStream::with_capacity(reader, 64 << 10).and_then(move |bytes| {
            let greeted = first
                .take()
                .filter(|_| bytes.split(|&byte| byte == b'\n').any(|line| line.starts_with(SSH_GREETING)));
            async move {
                if let Some((connector, to)) = greeted {
                    drop(
                        connector
                            .admit_stream(&to, TrafficKind::Tcp, Some("ssh"))
                            .await
                            .map_err(io::Error::other)?,
                    );
                }
                Ok(bytes)
            }
        });
        Box::new(tokio::io::join(StreamReader::new(checked.boxed()), writer))
    }
}
