//! Starting one sandbox: its machine, its files and its network, in that order.

use std::sync::Arc;

use super::content::Content;
use super::guest::Guest;
use super::sandbox::{Origin, Sandbox};
use super::session::SessionId;
use super::{Context, Service, network, timestamp};
use crate::api::{Allowance, Created, Env, Limits, Name, Result, SandboxId, SandboxInfo, WORKDIR};
use crate::image::Template;
use crate::policy::network::{Phase, Reach};
use crate::runtime::{Runtime, Spec};
use crate::store::Basis;

/// What a sandbox shares with those that run its set-up.
pub struct Blueprint {
    pub runtime: Arc<dyn Runtime>,
    pub template: Template,
    pub template_name: String,
    /// The user named the template's image, and not just a pattern that a caller's choice fits.
    pub is_users_choice: bool,
    pub basis: Option<Basis>,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
}

/// What is one sandbox's own.
pub struct Particulars {
    pub id: SandboxId,
    pub name: Option<Name>,
    pub owner: Option<SessionId>,
    pub phase: Phase,
    pub env: Env,
}

impl Blueprint {
    pub fn reach(&self, phase: Phase) -> Reach {
        Reach { phase, only: self.allow_hosts.clone(), registries: Vec::new() }
    }
}

impl Service {
    pub(super) async fn boot(
        &self,
        context: &Context,
        blueprint: &Blueprint,
        own: Particulars,
        content: &Content,
    ) -> Result<(Arc<Sandbox>, Created)> {
        let (Blueprint { runtime, template, limits, basis, .. }, Particulars { id, name, owner, phase, env }) =
            (blueprint, own);
        let project = context.project.folder.to_string_lossy().into_owned();
        let slot = self.registry.reserve(&project, name.as_ref())?;

        let started = runtime.start(&Spec { id: &id, template, limits: *limits }).await?;
        let guest = Guest::new(started.machine);
        let egress = self.egress_for(context, blueprint, &id, phase, &guest).await?;
        let of_files = content.fill(&guest, basis.as_ref(), &self.store).await?;
        let (reserved_ports, of_network) = network::hook_up(&guest, egress, started.reserves_ports).await?;

        let info = SandboxInfo {
            sandbox_id: id.clone(),
            name,
            project,
            template: blueprint.template_name.clone(),
            runtime: runtime.name(),
            isolation: started.isolation,
            workspace: content.origin(),
            created_at: timestamp(),
            expires_in_seconds: limits.ttl_seconds.get(),
        };
        let image = if let Template::Image(fitted) = template { Some(fitted.image.clone()) } else { None };
        let sandbox = Arc::new(Sandbox::new(
            info,
            Origin { owner, env, basis: basis.clone(), _image: image },
            *limits,
            guest,
        ));
        self.registry.insert(sandbox.clone(), slot)?;
        let created = Created {
            sandbox_id: id,
            runtime: runtime.name(),
            isolation: started.isolation,
            workdir: WORKDIR.into(),
            limits: started.limits,
            reserved_ports,
            warnings: [started.warnings, of_files, of_network].concat(),
        };
        Ok((sandbox, created))
    }
}
