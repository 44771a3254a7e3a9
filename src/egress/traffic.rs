//! Counts the bytes that a sandbox exchanges with each destination, for the audit log and for the limit on uploads.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::api::audit::Event;
use crate::api::{Destination, Error, Result, SandboxId};
use crate::gate::{AuditLog, RequestContext};
use crate::policy::Policy;
use crate::util::lock;

/// With more destinations than this, their counts are written out at once.
const MAX_DESTINATIONS: usize = 1024;

pub struct Traffic {
    id: SandboxId,
    context: RequestContext,
    audit_log: Arc<AuditLog>,
    by_destination: Mutex<HashMap<Destination, Arc<Counters>>>,
    total_sent: AtomicU64,
}

/// The bytes exchanged with one destination since they were last recorded.
#[derive(Default)]
pub struct Counters {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

impl Traffic {
    pub fn new(id: SandboxId, context: RequestContext, audit_log: Arc<AuditLog>) -> Self {
        Self { id, context, audit_log, by_destination: Mutex::default(), total_sent: AtomicU64::new(0) }
    }

    pub fn counters(&self, to: &Destination) -> Arc<Counters> {
        if lock(&self.by_destination).len() > MAX_DESTINATIONS {
            self.record();
        }
        lock(&self.by_destination).entry(to.clone()).or_default().clone()
    }

    /// Counts bytes against `network.max_sent_mb`.
    pub fn add_sent(&self, bytes: u64) {
        self.total_sent.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Fails if the sandbox has sent as much as `network.max_sent_mb` allows.
    pub fn check_sent(&self, policy: &Policy) -> Result<()> {
        let most = policy.network.max_sent_mb;
        if self.total_sent.load(Ordering::Relaxed) < most.get() << 20 {
            return Ok(());
        }
        Err(Error::limit(format!(
            "this sandbox has sent its {most} MB. The user can raise network.max_sent_mb in {}",
            policy.source_of("network.max_sent_mb")
        )))
    }

    /// Writes the traffic since the last call to the audit log.
    pub fn record(&self) {
        lock(&self.by_destination).retain(|Destination { host, port }, counters| {
            let is_in_use = Arc::strong_count(counters) > 1;
            let sent = counters.sent.swap(0, Ordering::Relaxed);
            let received = counters.received.swap(0, Ordering::Relaxed);
            if sent + received > 0 {
                let event = Event::Traffic { host: host.to_string(), port: *port, sent, received };
                self.audit_log.record_best_effort(&self.context, Some(&self.id), event);
            }
            is_in_use
        });
    }
}
