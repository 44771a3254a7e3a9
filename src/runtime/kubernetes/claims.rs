//! The volume claims of persistent sandboxes.

use async_trait::async_trait;
use k8s_openapi::api::core::v1::PersistentVolumeClaim as Claim;
use serde_json::Value;

use super::cluster::Cluster;
use super::manifest::name_of;
use crate::api::{Error, Result, SandboxId};
use crate::runtime::Claims;

impl Cluster {
    pub(super) async fn make_claim(&self, manifest: &Value) -> Result<()> {
        let claim: Claim = serde_json::from_value(manifest.clone()).map_err(Error::internal)?;
        // A full quota would refuse it before anyone saw that it exists.
        if !self.has_claim(claim.metadata.name.as_deref().unwrap_or_default()).await? {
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
    async fn has(&self, sandbox: &SandboxId) -> Result<bool> {
        self.has_claim(&name_of(sandbox)).await
    }

    async fn release(&self, sandbox: &SandboxId) {
        let _chore = self.home.chores.token();
        let _ = self.api.delete(self.api.of::<Claim>(), &name_of(sandbox)).await;
    }
}
