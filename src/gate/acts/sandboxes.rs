//! Making, using and ending a sandbox.

use std::sync::Arc;

use super::act::{Act, Concerns, about, names, text};
use crate::api::audit::Arguments;
use crate::api::{
    self, Allowance, Create, Destroy, Effect, Env, Expose, ImageRef, Limits, List, Operation, ReadFile,
    RequestAccess, Result, RuntimeChoice, Snapshot, WriteFile,
};
use crate::policy::network::{NetworkAccess, Registry};
use crate::policy::{CallAttributes, HostPaths, Policy, Workspace};

/// A `create`, with its defaults filled in and its folder resolved.
pub struct CreatePlan {
    pub request: Create,
    pub runtime: RuntimeChoice,
    pub limits: Limits,
    /// An image that was named by its reference, and not by a template.
    pub image: Option<ImageRef>,
    /// The images of the services that neither the user's config nor a template names.
    pub service_images: Vec<ImageRef>,
    pub workspace: Option<Workspace>,
    /// The host folder that the workspace is, or that its snapshot was made from.
    pub folder: Option<std::path::PathBuf>,
    /// The secrets that the sandbox would see, if the folder itself is to be mounted.
    pub reveals: Option<Vec<String>>,
    /// The hosts of `allow_hosts` that the config does not allow.
    pub new_hosts: Vec<Allowance>,
    pub places: HostPaths,
}

impl Act for CreatePlan {
    const TOOL: &'static str = Create::NAME;
    const IS_IN_SANDBOX: bool = false;

    fn arguments(&self) -> Arguments {
        Arguments {
            template: text(&self.request.template),
            runtime: Some(self.runtime),
            workspace: self.workspace.as_ref().map(|workspace| workspace.folder.display().to_string()),
            limits: Some(self.limits),
            allow_hosts: self.request.allow_hosts.clone(),
            name: text(&self.request.name),
            snapshot: text(&self.request.from_snapshot),
            env_names: names(self.request.env.as_ref()),
            persistent: self.request.persistent,
            volumes: self
                .request
                .volumes
                .as_ref()
                .map(|volumes| volumes.keys().map(ToString::to_string).collect()),
            ..Arguments::default()
        }
    }

    fn check(&self, policy: &Policy, concerns: &mut Concerns) -> Result<()> {
        policy.check_runtime(self.runtime)?;
        policy.check_limits(&self.limits)?;
        if let Some(workspace) = &self.workspace {
            let copy = policy.check_workspace(workspace, &self.places)?;
            let folder = workspace.folder.display();
            match self.reveals.clone() {
                Some(reveals) => {
                    policy.check_apply()?;
                    concerns.effects.push(Effect::Mount { folder: folder.to_string(), reveals });
                }
                None => concerns.effects.extend(copy),
            }
        }
        for image in self.image.iter().chain(&self.service_images) {
            concerns.effects.extend(policy.check_image(image)?);
        }
        concerns.effects.extend(policy.check_new_hosts(&self.new_hosts)?);
        Ok(())
    }

    fn approval_key(&self) -> Option<String> {
        Some(format!("{:?}", self.request))
    }

    fn env(&self) -> Option<&Env> {
        self.request.env.as_ref()
    }
}

impl Act for ReadFile {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            path: Some(self.path.to_string()),
            user: super::act::text(&self.user),
            ..about(&self.sandbox_id)
        }
    }

    fn facts(&self) -> CallAttributes<'_> {
        CallAttributes { path: Some(&self.path), ..CallAttributes::default() }
    }
}

impl Act for WriteFile {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            path: Some(self.path.to_string()),
            bytes: Some(self.content.len()),
            user: super::act::text(&self.user),
            ..about(&self.sandbox_id)
        }
    }

    fn facts(&self) -> CallAttributes<'_> {
        CallAttributes { path: Some(&self.path), ..CallAttributes::default() }
    }

    fn details(&self) -> Vec<String> {
        let verb = if self.append == Some(true) { "appended" } else { "content" };
        vec![format!("{verb} {}", api::abridged(&self.content, 1000))]
    }

    fn approval_key(&self) -> Option<String> {
        Some(format!("{:?} {}", self.encoding, self.content))
    }
}

impl Act for Snapshot {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { name: text(&self.name), ..about(&self.sandbox_id) }
    }
}

impl Act for Destroy {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            sandbox: text(&self.sandbox_id),
            snapshot: text(&self.snapshot_id),
            ..Arguments::default()
        }
    }
}

impl Act for List {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments::default()
    }
}

impl Act for Expose {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { port: Some(self.port.into()), ..about(&self.sandbox_id) }
    }
}

/// A `request_access`, and what its sandbox can reach already.
pub struct AccessPlan {
    pub request: RequestAccess,
    pub reach: Arc<NetworkAccess>,
    /// What the requested preset stands for. It is `None` for a host, and if the package manager was not asked.
    pub registries: Option<Vec<Registry>>,
}

impl Act for AccessPlan {
    const TOOL: &'static str = RequestAccess::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { host: Some(self.request.host.0.to_string()), ..about(&self.request.sandbox_id) }
    }

    fn check(&self, policy: &Policy, concerns: &mut Concerns) -> Result<()> {
        concerns.effects.extend(policy.check_access(
            &self.reach,
            &self.request.host.0,
            self.registries.as_deref(),
        )?);
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        Some(Effect::Host { host: self.request.host.0.clone() })
    }

    fn reason(&self) -> Option<String> {
        Some(self.request.reason.to_string())
    }
}
