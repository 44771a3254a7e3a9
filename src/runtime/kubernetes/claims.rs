//! The volume claims of persistent sandboxes.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use kube::ResourceExt;
use serde_json::Value;

use super::cluster::Cluster;
use super::manifest::name_of;
use crate::api::{Error, Result, SandboxId};
use crate::runtime::Claims;
use crate::util::lock;

impl Cluster {
    pub(super) async fn make_claim(&self, manifest: &Value) -> Result<()> {
        let claim: Claim = serde_json::from_value(manifest.clone()).map_err(Error::internal)?;
        lock(&self.home.held).claims.insert(claim.name_any());
        // A full quota would refuse it before anyone saw that it exists.
        if !self.has_claim(&claim.name_any()).await? {
            self.create("make a volume claim", self.api.of(), &claim, false).await?;
        }
        Ok(())
    }

    async fn has_claim(&self, name: &str) -> Result<bool> {
        let found =
            self.api.try_to("look for a volume claim", &[404], self.api.of::<Claim>().get(name)).await?;
        Ok(found.is_some_and(|claim| claim.metadata.deletion_timestamp.is_none()))
    }
}

#[async_trait]
impl Claims for Cluster {
    fn place(&self) -> String {
        self.id.clone()
    }

    async fn has(&self, sandbox: &SandboxId, place: &str) -> Result<bool> {
        if self.has_claim(&name_of(sandbox)).await? {
            // So this is that place, whatever its address was.
            lock(&self.home.held).stop_awaiting(place);
            return Ok(true);
        } else if let Some(route) = self.home.route_to(place).filter(|_| place != self.id)
            && let Some(other) = route.follow().await.ok().filter(|other| other.id() != self.id)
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
        let _chore = self.home.chores.token();
        lock(&self.home.held).claims.remove(&name_of(sandbox));
        let _ = self.api.delete(self.api.of::<Claim>(), &name_of(sandbox)).await;
    }
}
