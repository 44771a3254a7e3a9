//! Creates, finds and deletes the volume claims of persistent sandboxes.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::ResourceExt;
use serde_json::Value;

use super::cluster::{Cluster, CreateMode};
use super::manifest::name_of;
use crate::api::{Error, Result, SandboxId};
use crate::runtime::VolumeClaims;
use crate::util::lock;

/// Creates the claim that `manifest` describes, unless it exists.
pub async fn create_if_absent(cluster: &Cluster, manifest: &Value) -> Result<()> {
    let claim: Claim = serde_json::from_value(manifest.clone()).map_err(Error::internal)?;
    lock(&cluster.inventory.owned).claims.insert(claim.name_any());
    // A full quota would refuse the claim before the API server noticed that it exists.
    if !exists(cluster, &claim.name_any()).await? {
        cluster.create("make a volume claim", cluster.api.of(), &claim, CreateMode::Persist).await?;
    }
    Ok(())
}

async fn exists(cluster: &Cluster, name: &str) -> Result<bool> {
    let api = &cluster.api;
    let found = api.try_to("look for a volume claim", &[404], api.of::<Claim>().get(name)).await?;
    Ok(found.is_some_and(|claim| claim.metadata.deletion_timestamp.is_none()))
}

#[async_trait]
impl VolumeClaims for Cluster {
    fn location(&self) -> String {
        self.id.clone()
    }

    async fn has(&self, sandbox: &SandboxId, location: &str) -> Result<bool> {
        if exists(self, &name_of(sandbox)).await? {
            // The claim is here, so this cluster is that location, whatever its address was.
            lock(&self.inventory.owned).stop_awaiting(location);
            return Ok(true);
        } else if let Some(route) = self.inventory.route_to(location).filter(|_| location != self.id)
            && let Some(other) = route.resolve().await.ok().filter(|other| other.id() != self.id)
        {
            return Err(Error::unavailable(format!(
                "its workspace is on a volume claim in {other}, and the kubeconfig now leads to {}. The user must \
                 switch back or set kubernetes.context, or remove that context if its cluster has gone",
                self.api
            )));
        }
        Ok(false)
    }

    async fn release(&self, sandbox: &SandboxId) {
        let _task_token = self.inventory.background.token();
        lock(&self.inventory.owned).claims.remove(&name_of(sandbox));
        if let Err(error) = self.api.delete(self.api.of::<Claim>(), &name_of(sandbox)).await {
            tracing::warn!(%sandbox, error = error.message, "a volume claim stays until the next start");
        }
    }
}
