//! Shuts a server down without cutting a call short. Its sandboxes stay with the daemon.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::util::BackgroundTasks;

/// How long connections get to send the last bytes of their responses.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Drain {
    pub calls: BackgroundTasks,
    pub streams: BackgroundTasks,
    pub connections: BackgroundTasks,
    /// This is cancelled once no call is left, or the wait for calls has ended.
    pub finished: CancellationToken,
}

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

impl Drain {
    pub fn has_begun(&self) -> bool {
        self.calls.is_closed()
    }

    /// Refuses new calls, and waits up to `grace_period` for the open ones. A further signal ends the wait.
    pub async fn run(&self, grace_period: Duration, signals: &mut Signals) {
        self.calls.close();
        tracing::info!(calls = self.calls.len(), "draining");
        tokio::select! {
            _ = timeout(grace_period, self.calls.wait()) => {}
            () = signals.next() => {}
        }
        tracing::info!(cut_off = self.calls.len(), "stopping");
        self.finished.cancel();
        self.connections.close();
        // A connection that is still open then ends with the process.
        let _ = timeout(FLUSH_TIMEOUT, self.connections.wait()).await;
    }
}
