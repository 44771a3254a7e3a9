//! What a sandbox is made of, and making its like again under today's policy: for a replay, or a new start.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::boot::Blueprint;
use super::{Context, Service};
use crate::api::{Allowance, Create, Env, Limits, Name, Result, RuntimeChoice, SandboxId, Stack};
use crate::store::Basis;

/// Recordings and checkpoints store it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Makeup {
    pub template: String,
    pub basis: Option<Basis>,
    pub runtime: RuntimeChoice,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
    pub env: Env,
    #[serde(default)]
    pub stack: Stack,
}

impl Service {
    /// It passes the gate as a `create`. A host that the user approved for the original alone is left out.
    pub(super) async fn draw_again(
        self: &Arc<Self>,
        context: &Context,
        (id, name): (&SandboxId, Option<&Name>),
        Makeup { template, basis, runtime, limits, allow_hosts, stack, .. }: &Makeup,
        folder: Option<&str>,
        deadline: Option<Instant>,
        warnings: &mut Vec<String>,
    ) -> Result<Arc<Blueprint>> {
        let approved = context.policy.beyond_config(allow_hosts.as_deref().unwrap_or_default());
        let most = context.policy.limits;
        if context.policy.check_limits(limits).is_err() {
            warnings.push("it had higher limits than today's policy allows".into());
        }
        let request = Create {
            name: name.cloned(),
            template: template.parse().ok(),
            runtime: Some(*runtime),
            allow_hosts: allow_hosts
                .clone()
                .map(|hosts| hosts.into_iter().filter(|host| !approved.contains(host)).collect()),
            cpus: Some(limits.cpus).filter(|cpus| *cpus <= most.cpus),
            memory_mb: Some(limits.memory_mb).filter(|memory| *memory <= most.memory_mb),
            disk_mb: Some(limits.disk_mb).filter(|disk| *disk <= most.disk_mb),
            pids: Some(limits.pids).filter(|pids| *pids <= most.pids),
            ttl_seconds: Some(limits.ttl_seconds).filter(|ttl| *ttl <= most.ttl_seconds),
            ..Create::default()
        };
        let recipe = self.recipe_as_it_was(context, template, basis.as_ref())?;
        let mut launch = self.plan_launch(context, request, Some((&recipe, stack)), None).await?;
        launch.folder = folder.map(Into::into);
        let permit = self.gate.admit(context, Some(id), launch).await?;
        let drawn = self
            .draw(context, &permit, recipe, (None, basis.as_ref().map(|basis| &basis.image)), deadline)
            .await;
        drawn.map(|(blueprint, _)| blueprint).inspect_err(|_| self.gate.refund(&permit))
    }
}
