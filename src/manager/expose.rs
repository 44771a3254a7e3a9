//! Gives a sandbox's server a URL on the host, and has the sandbox follow the user's edits from then on.

use std::sync::{Arc, Weak};

use async_trait::async_trait;

use super::checkpoint;
use super::managed::{Lease, ManagedSandbox};
use crate::api::audit::Event;
use crate::api::{Error, Expose, Exposed, Result, WorkspaceMode};
use crate::gate::{CallContext, Permit};
use crate::ingress::{Backend, PageReach};
use crate::peer::{self, Users};
use crate::sandbox::{OpenPort, Sandbox, ports};
use crate::wire::Channel;
use crate::working_copy::follow::{self, Poll};

pub async fn expose(
    context: &CallContext,
    sandbox: &Arc<ManagedSandbox>,
    permit: Permit<Expose>,
) -> Result<Exposed> {
    let port = permit.port.into();
    let users = Users::with_sudo_user(context.caller().variable(peer::SUDO_VARIABLE));
    let server = Server { sandbox: Arc::downgrade(sandbox), port };
    let OpenPort { url, is_first } = sandbox.ports.open(&sandbox.guest, port, server, users)?;
    // A mounted folder has the user's edits already.
    if is_first && sandbox.working_copy.as_ref().is_some_and(|copy| copy.mode != WorkspaceMode::Mount) {
        sandbox.guest.network_tasks().spawn(follow_edits(context.detached(), Arc::downgrade(sandbox)));
    }
    let mut notes = Vec::new();
    if published_by_sidecar(sandbox, port).is_none() {
        notes.extend(ports::note_if_silent(&sandbox.guest, port).await);
    }
    if context.project.is_remote() {
        notes
            .push("the URL is on the server's loopback, and answers only to the server's own account".into());
    }
    Ok(Exposed { url, notes })
}

/// Follows the user's edits until the sandbox ends. It takes no lease, so the sandbox still expires and is never woken.
async fn follow_edits(context: CallContext, sandbox: Weak<ManagedSandbox>) {
    let mut poll = Poll::IDLE;
    loop {
        tokio::time::sleep(poll.pause).await;
        let Some(sandbox) = sandbox.upgrade() else { return };
        let Some(copy) = &sandbox.working_copy else { return };
        poll = follow::poll(copy, &context, || sandbox.lifecycle.is_paused()).await;
        if poll.has_edits {
            checkpoint::after_exchange(&sandbox).await;
        }
    }
}

fn published_by_sidecar(sandbox: &ManagedSandbox, port: u16) -> Option<(Arc<Sandbox>, u16)> {
    sandbox.group.published(port).filter(|_| !sandbox.is_sidecar())
}

struct Server {
    sandbox: Weak<ManagedSandbox>,
    port: u16,
}

#[async_trait]
impl Backend for Server {
    async fn dial(&self) -> Result<Channel> {
        // A visit counts as use, as a call does.
        let sandbox =
            Lease::new(self.sandbox.upgrade().ok_or_else(|| Error::unavailable("the sandbox has ended"))?);
        sandbox.wake().await;
        let (target, port) =
            published_by_sidecar(&sandbox, self.port).unwrap_or_else(|| (sandbox.sandbox.clone(), self.port));
        target.ports.connect(&target.guest, port).await
    }

    fn reach(&self) -> PageReach {
        self.sandbox.upgrade().map(|sandbox| sandbox.ports.page_reach(&sandbox.guest)).unwrap_or_default()
    }

    fn allow_unconfined_pages(&self) {
        if let Some(sandbox) = self.sandbox.upgrade() {
            sandbox.journal.note(Event::Unconfined { port: self.port });
            sandbox.ports.allow_unconfined_pages();
        }
    }
}
