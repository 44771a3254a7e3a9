//! The one road to the audit log: each record is redacted, written, and then told to whoever listens.

use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio::sync::broadcast;

use super::Asker;
use super::audit::{Audit, Log, Redactor, Sanitizer, Written};
use crate::api::audit::{Event, Record};
use crate::api::{Error, Result, SandboxId};
use crate::util::lock;

/// A subscriber that is further behind than this must read the log.
const BACKLOG: usize = 256;

/// Hears of each record that has an asker. It must not block.
pub type Listener = Box<dyn Fn(&Asker, &Written) + Send + Sync>;

pub struct Ledger {
    audit: Audit,
    pub redactor: Redactor,
    listener: Listener,
    /// Held during a write, so that records are told in their order.
    subscribers: Mutex<broadcast::Sender<Arc<Record>>>,
}

impl Ledger {
    pub fn open(folder: &Path, listener: Listener) -> std::io::Result<Self> {
        let subscribers = broadcast::Sender::new(BACKLOG).into();
        Ok(Self { audit: Audit::open(folder)?, redactor: Redactor::default(), listener, subscribers })
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Record>> {
        lock(&self.subscribers).subscribe()
    }

    /// Returns the record's number.
    pub(super) fn write(
        &self,
        asker: Option<&Asker>,
        project: &str,
        sandbox: Option<&SandboxId>,
        mut event: Event,
    ) -> Result<u64> {
        Sanitizer { redactor: &self.redactor, project }.event(&mut event);
        let subscribers = lock(&self.subscribers);
        let written = self.audit.write(project, sandbox, event).map_err(|error| self.unwritable(error))?;
        if subscribers.receiver_count() > 0 {
            let _ = subscribers.send(Arc::new(written.record.clone()));
        }
        drop(subscribers);
        asker.inspect(|asker| (self.listener)(asker, &written));
        Ok(written.record.seq)
    }

    /// For what is about to happen, and must not if it cannot be recorded.
    pub fn record(&self, asker: &Asker, sandbox: Option<&SandboxId>, event: Event) -> Result<u64> {
        self.write(Some(asker), &asker.project_name(), sandbox, event)
    }

    /// For what has happened already, such as a sandbox's end on a full disk.
    pub fn note(&self, asker: &Asker, sandbox: Option<&SandboxId>, event: Event) {
        warn_unless_written(self.record(asker, sandbox, event));
    }

    /// The same, for what no caller had a part in.
    pub fn note_unasked(&self, project: &str, sandbox: &SandboxId, event: Event) {
        warn_unless_written(self.write(None, project, Some(sandbox), event));
    }

    pub fn sync(&self) -> Result<()> {
        self.audit.sync().map_err(|error| self.unwritable(error))
    }

    pub fn log(&self) -> Log {
        Log(self.audit.folder().into())
    }

    fn unwritable(&self, error: std::io::Error) -> Error {
        Error::unavailable(format!(
            "the audit log in {} cannot be written ({error}), so nothing was done. Check the space and the rights there",
            self.audit.folder().display()
        ))
    }
}

fn warn_unless_written(outcome: Result<u64>) {
    if let Err(error) = outcome {
        tracing::error!(%error, "an event was not recorded");
    }
}
