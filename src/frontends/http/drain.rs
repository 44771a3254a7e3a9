//! Ending a server without cutting a call short. Its sandboxes stay with the daemon.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::util::BackgroundTasks;

/// For the last bytes of the last answers.
const FLUSH: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Drain {
    pub calls: BackgroundTasks,
    pub streams: BackgroundTasks,
    pub connections: BackgroundTasks,
    /// No call is left, or none is waited for any longer.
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

    /// A further signal cuts it short.
    pub async fn run(&self, patience: Duration, signals: &mut Signals) {
        self.calls.close();
        tracing::info!(calls = self.calls.len(), "draining");
        tokio::select! {
            _ = timeout(patience, self.calls.wait()) => {}
            () = signals.next() => {}
        }
        tracing::info!(cut_off = self.calls.len(), "stopping");
        self.finished.cancel();
        self.connections.close();
        let _ = timeout(FLUSH, self.connections.wait()).await;
    }
}
