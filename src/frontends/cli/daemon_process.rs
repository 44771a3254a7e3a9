//! The hidden subcommand that becomes the daemon: its log and its async runtime.

use std::path::Path;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::daemon;

/// Runs the daemon in this process until it exits.
pub fn run(state: &Path) -> anyhow::Result<()> {
    // `kube_client` logs each failure that it also returns, and each retry would add a line.
    let wanted = Targets::new().with_default(LevelFilter::INFO).with_target("kube_client", LevelFilter::OFF);
    // An error about a log on a full disk would go to that same log, and panic.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(|| RedactedStderr)
        .finish()
        .with(wanted)
        .init();
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    runtime.block_on(daemon::serve(state)).map_err(|error| anyhow::anyhow!(error.message))
}

/// Writes the daemon's log with secrets redacted. Each event arrives in one write, so no secret is split.
struct RedactedStderr;

impl std::io::Write for RedactedStderr {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        let redacted = crate::policy::secret_text::redacted(&String::from_utf8_lossy(event));
        std::io::stderr().write_all(redacted.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
