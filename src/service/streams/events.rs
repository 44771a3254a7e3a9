//! The audit log's records as they are written, and an overview of the sandboxes, for whoever may see them.

use std::time::Duration;

use tokio::sync::broadcast::error::RecvError;
use tokio::time::Instant;

use super::{Outlet, cancelled};
use crate::api::audit::{Event, Record};
use crate::api::{Events, Overview, Parcel, Result, SandboxInfo};
use crate::policy::secret_text::Syntax;
use crate::service::{Context, Service, json, snapshots};
use crate::util::blocking;

/// Records that are read from the log at once.
const PAGE: usize = 500;
/// Between measurements, and at least so many times as long as one takes: it holds up the sandbox's agent.
const INTERVAL: (Duration, u32) = (Duration::from_secs(2), 20);
/// A sandbox is listed a moment after its record.
const SETTLING: Duration = Duration::from_millis(50);

impl Service {
    pub(super) async fn events(&self, context: &Context, request: Events, outlet: &Outlet) -> Result<()> {
        let permit = self.gate.admit(context, None, request).await?;
        let after = permit.after.map_or(permit.call, |after| after.get().min(permit.call));
        outlet.send(Parcel::Ready(Some(after))).await?;
        let overviews = async {
            if permit.overview == Some(true) { self.overviews(context, outlet).await } else { Ok(()) }
        };
        tokio::try_join!(self.records(context, &permit, after, outlet), overviews).map(drop)
    }

    async fn records(
        &self,
        context: &Context,
        request: &Events,
        mut last: u64,
        outlet: &Outlet,
    ) -> Result<()> {
        let (project, sandbox) =
            (context.confinement().map(|_| context.project_name()), request.sandbox_id.clone());
        let is_meant = move |record: &Record| {
            project.as_ref().is_none_or(|own| *own == record.project)
                && (sandbox.is_none() || sandbox == record.sandbox_id)
        };
        let (mut live, mut is_behind) = (self.gate.ledger.subscribe(), true);
        loop {
            while is_behind {
                let (log, is_meant) = (self.gate.ledger.log(), is_meant.clone());
                let page = blocking(move || log.after(last, PAGE, is_meant)).await?;
                is_behind = page.len() == PAGE;
                for record in page {
                    last = record.seq;
                    outlet.send(Parcel::Record(json(record)?)).await?;
                }
            }
            match live.recv().await {
                Ok(record) if record.seq > last => {
                    last = record.seq;
                    if is_meant(&record) {
                        outlet.send(Parcel::Record(json(&*record)?)).await?;
                    }
                }
                Ok(_) => {}
                Err(RecvError::Lagged(_)) => is_behind = true,
                Err(RecvError::Closed) => return Err(cancelled()),
            }
        }
    }

    /// As the log would have it.
    fn latest_command(&self, info: &SandboxInfo) -> Option<(String, String)> {
        let mut command = self.registry.get(&info.sandbox_id)?.processes.list().pop()?.command;
        self.gate.ledger.redactor.redact(&info.project, &mut command, Some(Syntax::Shell));
        Some((info.sandbox_id.to_string(), command))
    }

    async fn overviews(&self, context: &Context, outlet: &Outlet) -> Result<()> {
        let (mut live, mut due, mut is_measured) = (self.gate.ledger.subscribe(), Instant::now(), false);
        let mut earlier = Vec::<SandboxInfo>::new();
        loop {
            let (began, mut sandboxes) = (Instant::now(), self.sandboxes(context, is_measured).await?);
            if is_measured {
                due = Instant::now() + INTERVAL.0.max(began.elapsed() * INTERVAL.1).min(30 * INTERVAL.0);
            }
            for info in sandboxes.iter_mut().filter(|info| info.usage.is_none()) {
                info.usage =
                    earlier.iter().find(|old| old.sandbox_id == info.sandbox_id).and_then(|old| old.usage);
            }
            let stored =
                snapshots::visible(&self.store, context, None).await?.into_iter().map(|record| record.info);
            let kept = stored.filter(|info| info.kept_until.is_some()).collect();
            let commands = sandboxes.iter().filter_map(|info| self.latest_command(info)).collect();
            let overview = Overview { sandboxes, commands, kept };
            outlet.send(Parcel::Overview(json(&overview)?)).await?;
            earlier = overview.sandboxes;

            let is_own = |record: &Record| context.confinement().is_none_or(|own| *own == *record.project);
            let news = async {
                while live
                    .recv()
                    .await
                    .is_ok_and(|record| !(is_own(&record) && alters_overview(&record.event)))
                {
                }
                tokio::time::sleep(SETTLING).await;
            };
            let _ = tokio::time::timeout_at(due, news).await;
            (live, is_measured) = (live.resubscribe(), due <= Instant::now());
        }
    }
}

fn alters_overview(event: &Event) -> bool {
    match event {
        Event::Call { tool, .. } => ["pause", "destroy"].contains(&tool.as_str()),
        event => matches!(event, Event::Started { .. } | Event::Ended { .. }),
    }
}
