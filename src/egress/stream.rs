//! Connections that the proxy cannot read. Those that can push, SSH and git's own protocol, need approval.

use std::io;

use futures_util::{StreamExt, TryStreamExt};
use tokio::io::BufReader;
use tokio_util::io::{ReaderStream, StreamReader};

use super::connection::Connection;
use super::route::Link;
use crate::api::{Destination, Effect, Error, Result};
use crate::gate::{Outbound, Permit};
use crate::policy::network::{Attempt, Use};

const SSH_PORT: u16 = 22;
const SSH_GREETING: &[u8] = b"SSH-";
const GIT_PORT: u16 = 9418;

/// Its URL scheme, if it needs approval. `said` is what the program has sent so far.
pub fn outward_scheme(port: u16, said: &[u8]) -> Option<&'static str> {
    let asks_for = |service: &[u8]| said.get(4..).is_some_and(|line| line.starts_with(service));
    if port == SSH_PORT || said.starts_with(SSH_GREETING) {
        Some("ssh")
    } else {
        (asks_for(b"git-receive-pack") || port == GIT_PORT && !asks_for(b"git-upload-pack ")).then_some("git")
    }
}

impl Connection {
    /// A program that speaks no HTTP cannot be told why it failed, so that is kept for the next result.
    pub(super) async fn call(
        &self,
        to: &Destination,
        kind: Use,
        tls: Option<Vec<Vec<u8>>>,
        said: &[u8],
    ) -> Result<BufReader<Link>> {
        let scheme = outward_scheme(to.port, said);
        let permit = self.admit_stream(to, kind, scheme).await?;
        let route = self.egress.route()?;
        let link = async { route.secure(route.tunnel(to).await?, to, tls).await };
        let link = link.await.inspect_err(|error| {
            self.egress.gate.refund(&permit);
            self.egress.note(&permit.attempt, error);
        })?;
        let may_be_ssh = scheme.is_none() && matches!(permit.attempt.kind, Use::Tcp);
        Ok(BufReader::new(if may_be_ssh { self.heeding_greeting(to, link) } else { link }))
    }

    async fn admit_stream(
        &self,
        to: &Destination,
        kind: Use,
        outward: Option<&str>,
    ) -> Result<Permit<Outbound>> {
        let scheme = outward.unwrap_or(if matches!(kind, Use::Tcp) { "tcp" } else { "tls" });
        let effect =
            Some(Effect::Connection { url: format!("{scheme}://{to}").parse().map_err(Error::internal)? });
        let act = self.egress.outbound(Attempt::new(to, kind), self.excess.clone());
        self.egress.admit(Outbound { effect, is_outward: outward.is_some(), ..act }).await
    }

    /// A client can hide its own greeting, but it gets nowhere without the server's.
    fn heeding_greeting(&self, to: &Destination, link: Link) -> Link {
        let ((reader, writer), connection, to) = (tokio::io::split(link), self.clone(), to.clone());
        let mut first = Some((connection, to));
        let heard = ReaderStream::with_capacity(reader, 64 << 10).and_then(move |bytes| {
            let greeted = first
                .take()
                .filter(|_| bytes.split(|&byte| byte == b'\n').any(|line| line.starts_with(SSH_GREETING)));
            async move {
                if let Some((connection, to)) = greeted {
                    drop(
                        connection
                            .admit_stream(&to, Use::Tcp, Some("ssh"))
                            .await
                            .map_err(io::Error::other)?,
                    );
                }
                Ok(bytes)
            }
        });
        Box::new(tokio::io::join(StreamReader::new(heard.boxed()), writer))
    }
}
