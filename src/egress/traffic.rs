//! The bytes that a sandbox has exchanged with each destination, for the audit log.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::Egress;
use crate::api::Destination;
use crate::api::audit::Event;
use crate::util::lock;

/// With more destinations than this, their counts are written out at once.
const MAX_TALLIES: usize = 1024;

#[derive(Default)]
pub struct Traffic(Mutex<HashMap<Destination, Arc<Tally>>>);

#[derive(Default)]
pub struct Tally {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

impl Egress {
    pub(super) fn tally(&self, to: &Destination) -> Arc<Tally> {
        if lock(&self.traffic.0).len() > MAX_TALLIES {
            self.record_traffic();
        }
        lock(&self.traffic.0).entry(to.clone()).or_default().clone()
    }

    /// Of all since the last time.
    pub fn record_traffic(&self) {
        lock(&self.traffic.0).retain(|Destination { host, port }, tally| {
            let is_in_use = Arc::strong_count(tally) > 1;
            let [sent, received] =
                [&tally.sent, &tally.received].map(|count| count.swap(0, Ordering::Relaxed));
            if sent + received > 0 {
                let event = Event::Traffic { host: host.to_string(), port: *port, sent, received };
                self.gate.ledger.note(&self.asker, Some(&self.id), event);
            }
            is_in_use
        });
    }
}
