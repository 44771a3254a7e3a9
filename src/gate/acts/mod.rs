//! Each thing that needs a permit: what policy sees of it, what the user would be shown, and what the
//! audit log keeps.

mod commands;
mod images;
mod outbound;
mod streams;
mod work;

use std::sync::Arc;

pub use self::images::{Build, Equip, Import, Pull, Remove};
pub use self::outbound::Outbound;
pub use self::work::{Delivery, Undo};
use super::Doubts;
use crate::api::audit::Arguments;
use crate::api::{
    self, Allowance, Create, Destroy, Effect, Env, Expose, ImageRef, Limits, List, Operation, ReadFile,
    Reference, RequestAccess, Result, RuntimeChoice, Snapshot, WriteFile,
};
use crate::policy::network::{Reach, Registry};
use crate::policy::{Facts, Places, Policy, Workspace};

pub trait Act: Send + Sync {
    const TOOL: &'static str;
    /// If not, its sandbox does not exist yet, and no approval can belong to it.
    const IS_IN_SANDBOX: bool = true;

    fn arguments(&self) -> Arguments;

    fn facts(&self) -> Facts<'_> {
        Facts::default()
    }

    /// What the act must satisfy besides the rules on tools.
    fn check(&self, _policy: &Policy, _doubts: &mut Doubts) -> Result<()> {
        Ok(())
    }

    /// What the user is shown when a rule asks about it.
    fn as_effect(&self) -> Option<Effect> {
        let Arguments { command, path, .. } = self.arguments();
        Some(Effect::Call { tool: Self::TOOL.into(), subject: command.or(path), details: self.details() })
    }

    fn details(&self) -> Vec<String> {
        let serde_json::Value::Object(fields) = serde_json::json!(self.arguments()) else {
            return Vec::new();
        };
        let rest =
            fields.into_iter().filter(|(name, _)| !["sandbox", "command", "path"].contains(&name.as_str()));
        rest.map(|(name, value)| format!("{name} {value}")).collect()
    }

    /// What an approval for one time is bound to, besides the effects that were shown.
    fn particulars(&self) -> Option<String> {
        None
    }

    /// The caller's own word on why.
    fn reason(&self) -> Option<String> {
        None
    }

    /// The variables that it sets.
    fn env(&self) -> Option<&Env> {
        None
    }

    /// What a shell or an interpreter would read of it.
    fn script(&self) -> Option<&str> {
        self.facts().command
    }

    /// What it is, if it may change something beyond this machine.
    fn change_outside(&self) -> Option<String> {
        None
    }

    /// False for an early part of an effect that takes several acts.
    fn is_last(&self) -> bool {
        true
    }
}

fn names(env: Option<&Env>) -> Option<Vec<String>> {
    Some(Vec::from_iter(env?.iter().map(|(name, _)| name))).filter(|names| !names.is_empty())
}

fn text(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

fn about(sandbox: &Reference) -> Arguments {
    Arguments { sandbox: Some(sandbox.to_string()), ..Arguments::default() }
}

/// A `create`, with its defaults filled in and its folder resolved.
pub struct Launch {
    pub request: Create,
    pub runtime: RuntimeChoice,
    pub limits: Limits,
    /// An image that was named by its reference, and not by a template.
    pub image: Option<ImageRef>,
    /// Those of its services that neither the user's config nor a template names.
    pub service_images: Vec<ImageRef>,
    pub workspace: Option<Workspace>,
    /// The host folder that the workspace is, or that its snapshot was made from.
    pub folder: Option<std::path::PathBuf>,
    /// If the folder itself is to be mounted: the secrets that this reveals.
    pub reveals: Option<Vec<String>>,
    /// Those of its `allow_hosts` that the config does not allow.
    pub new_hosts: Vec<Allowance>,
    pub places: Places,
}

impl Act for Launch {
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

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        policy.check_runtime(self.runtime)?;
        policy.check_limits(&self.limits)?;
        if let Some(workspace) = &self.workspace {
            let (copy, folder) =
                (policy.check_workspace(workspace, &self.places)?, workspace.folder.display());
            match self.reveals.clone() {
                Some(reveals) => {
                    policy.check_apply()?;
                    doubts.effects.push(Effect::Mount { folder: folder.to_string(), reveals });
                }
                None => doubts.effects.extend(copy),
            }
        }
        for image in self.image.iter().chain(&self.service_images) {
            doubts.effects.extend(policy.check_image(image)?);
        }
        doubts.effects.extend(policy.check_new_hosts(&self.new_hosts)?);
        Ok(())
    }

    fn particulars(&self) -> Option<String> {
        Some(format!("{:?}", self.request))
    }

    fn env(&self) -> Option<&Env> {
        self.request.env.as_ref()
    }
}

impl Act for ReadFile {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { path: Some(self.path.to_string()), ..about(&self.sandbox_id) }
    }

    fn facts(&self) -> Facts<'_> {
        Facts { path: Some(&self.path), ..Facts::default() }
    }
}

impl Act for WriteFile {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            path: Some(self.path.to_string()),
            bytes: Some(self.content.len()),
            ..about(&self.sandbox_id)
        }
    }

    fn facts(&self) -> Facts<'_> {
        Facts { path: Some(&self.path), ..Facts::default() }
    }

    fn details(&self) -> Vec<String> {
        let verb = if self.append == Some(true) { "appended" } else { "content" };
        vec![format!("{verb} {}", api::abridged(&self.content, 1000))]
    }

    fn particulars(&self) -> Option<String> {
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
pub struct Admission {
    pub request: RequestAccess,
    pub reach: Arc<Reach>,
    /// What the requested preset stands for. It is `None` for a host, and if the package manager was not asked.
    pub registries: Option<Vec<Registry>>,
}

impl Act for Admission {
    const TOOL: &'static str = RequestAccess::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { host: Some(self.request.host.0.to_string()), ..about(&self.request.sandbox_id) }
    }

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        doubts.effects.extend(policy.check_access(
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

impl Act for api::Question {
    const TOOL: &'static str = "policy check";

    fn arguments(&self) -> Arguments {
        Arguments::default()
    }

    fn as_effect(&self) -> Option<Effect> {
        None
    }
}

impl Act for api::Pause {
    const TOOL: &'static str = "pause";

    fn arguments(&self) -> Arguments {
        Arguments {
            kind: Some(if self.is_wanted { "pause" } else { "resume" }.into()),
            ..about(&self.sandbox_id)
        }
    }
}

impl Act for api::Collect {
    const TOOL: &'static str = "gc";

    fn arguments(&self) -> Arguments {
        let volumes = Vec::from_iter(self.volumes.iter().map(ToString::to_string));
        Arguments { volumes: Some(volumes).filter(|volumes| !volumes.is_empty()), ..Arguments::default() }
    }
}

impl Act for api::TokenTask {
    const TOOL: &'static str = "token";

    fn arguments(&self) -> Arguments {
        let (name, user, kind) = match self {
            Self::List => (None, None, "list".into()),
            Self::Create { name, user, role, .. } => (Some(name), Some(user), role.to_string()),
            Self::Revoke(name) => (Some(name), None, "revoke".into()),
        };
        Arguments { name: text(&name), user: text(&user), kind: Some(kind), ..Arguments::default() }
    }
}

/// Reading what the audit log has of a sandbox.
pub struct History(pub Reference);

impl Act for History {
    const TOOL: &'static str = "audit show";

    fn arguments(&self) -> Arguments {
        about(&self.0)
    }
}
