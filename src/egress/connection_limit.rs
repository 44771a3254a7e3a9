//! Counts a sandbox's open connections against `network.max_connections`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::admission::Admission;
use crate::api::Error;

#[derive(Default)]
pub struct ConnectionCounter(Arc<AtomicU64>);

/// Counts as one of the sandbox's connections while any clone lives.
#[derive(Clone)]
pub struct ConnectionSlot {
    /// This is set if the connection is over the limit. Such a connection is not counted, and is only told why it fails.
    pub limit_error: Option<Error>,
    _guard: Option<Arc<DecrementOnDrop>>,
}

struct DecrementOnDrop(Arc<AtomicU64>);

impl Drop for DecrementOnDrop {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl ConnectionCounter {
    pub fn acquire(&self, admission: &Admission) -> ConnectionSlot {
        let open = 1 + self.0.fetch_add(1, Ordering::Relaxed);
        let guard = DecrementOnDrop(self.0.clone());
        let exceeded = admission.policy().ok().filter(|policy| open > policy.network.max_connections.get());
        let limit_error = exceeded.map(|policy| {
            Error::limit(format!(
                "this sandbox has {} connections open, which is the most (network.max_connections in {}). Close some",
                policy.network.max_connections,
                policy.source_of("network.max_connections")
            ))
        });
        ConnectionSlot { _guard: limit_error.is_none().then(|| Arc::new(guard)), limit_error }
    }
}
