//! The daemon's figures, for Prometheus. No label names a user, a sandbox or a host.

use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::{Registry, Unit};

use crate::api::audit::Event;
use crate::api::{Error, Result, SandboxInfo};

type Labelled<M> = Family<Vec<(&'static str, String)>, M>;

#[derive(Clone, Default)]
pub struct Counters {
    calls: Labelled<Counter>,
    failures: Counter,
    starts: Labelled<Counter>,
    approvals: Labelled<Counter>,
    traffic: Labelled<Counter>,
}

impl Counters {
    pub fn count(&self, event: &Event) {
        let add = |family: &Labelled<Counter>, label, value: &str, amount| {
            family.get_or_create(&vec![(label, value.into())]).inc_by(amount)
        };
        match event {
            Event::Call { tool, decision, .. } => self
                .calls
                .get_or_create(&vec![("tool", tool.clone()), ("decision", decision.to_string())])
                .inc(),
            Event::Failed { .. } => self.failures.inc(),
            Event::Started { runtime, .. } => add(&self.starts, "runtime", &runtime.to_string(), 1),
            Event::ApprovalGranted { .. } => add(&self.approvals, "answer", "granted", 1),
            Event::ApprovalDenied { .. } => add(&self.approvals, "answer", "denied", 1),
            Event::ApprovalExpired { .. } => add(&self.approvals, "answer", "expired", 1),
            Event::Traffic { sent, received, .. } => {
                add(&self.traffic, "direction", "sent", *sent);
                add(&self.traffic, "direction", "received", *received)
            }
            _ => 0,
        };
    }

    /// Returns the figures in OpenMetrics' text, without its last line. `pending` counts open approvals, and `stored` is the store's size.
    pub fn encode(&self, live: Vec<SandboxInfo>, pending: usize, stored: u64) -> Result<String> {
        let sandboxes = Labelled::<Gauge>::default();
        for info in live {
            sandboxes
                .get_or_create(&vec![
                    ("runtime", info.runtime.to_string()),
                    ("state", info.state.to_string()),
                ])
                .inc();
        }
        let Counters { calls, failures, starts, approvals, traffic } = self.clone();
        let mut all = Registry::with_prefix("fumehood");
        all.register("sandboxes", "Sandboxes that run or are paused", sandboxes);
        all.register("sandbox_starts", "Sandboxes that have started", starts);
        all.register("calls", "What came to the gate, the proxy's requests included", calls);
        all.register("call_failures", "Calls that were allowed and came to an error", failures);
        all.register(
            "approvals_pending",
            "Requests that wait for an answer",
            ConstGauge::new(pending as u64),
        );
        all.register("approvals", "Requests that were settled", approvals);
        all.register_with_unit("egress", "Traffic through the proxy", Unit::Bytes, traffic);
        all.register_with_unit(
            "store",
            "The size of the snapshots' store",
            Unit::Bytes,
            ConstGauge::new(stored),
        );
        let mut text = String::new();
        encode_registry(&mut text, &all).map_err(Error::internal)?;
        Ok(text)
    }
}
