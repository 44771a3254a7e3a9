//! Each thing that needs a permit: what policy sees of it, what the user would be shown, and what the
//! audit log keeps.

use std::path::PathBuf;
use std::sync::Arc;

use super::Doubts;
use crate::api::audit::Arguments;
use crate::api::{
    self, Allowance, Create, Destroy, Effect, Env, Exec, Expose, ImageRef, Limits, List, Name, Operation,
    Process, ReadFile, Reference, RequestAccess, Result, RuntimeChoice, Snapshot, WriteFile,
};
use crate::policy::network::{Attempt, Reach, Use};
use crate::policy::{EGRESS, Facts, Places, Policy, Workspace};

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
    pub workspace: Option<Workspace>,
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
            ..Arguments::default()
        }
    }

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        policy.check_runtime(self.runtime)?;
        policy.check_limits(&self.limits)?;
        if let Some(workspace) = &self.workspace {
            doubts.effects.extend(policy.check_workspace(workspace, &self.places)?);
        }
        if let Some(image) = &self.image {
            doubts.effects.extend(policy.check_image(image)?);
        }
        doubts.effects.extend(policy.check_new_hosts(&self.new_hosts)?);
        Ok(())
    }

    fn particulars(&self) -> Option<String> {
        Some(format!("{:?}", self.request))
    }
}

impl Act for Exec {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            command: Some(self.command.to_string()),
            cwd: text(&self.cwd),
            env_names: names(self.env.as_ref()),
            bytes: self.stdin.as_ref().map(|stdin| stdin.len()),
            ..about(&self.sandbox_id)
        }
    }

    fn facts(&self) -> Facts<'_> {
        Facts { command: Some(&self.command), stdin: self.stdin.as_deref(), path: None }
    }

    fn details(&self) -> Vec<String> {
        let variables = self.env.iter().flat_map(Env::iter).map(|(name, value)| format!("{name}={value}"));
        let input = self.stdin.iter().map(|stdin| format!("stdin {}", api::abridged(stdin, 1000)));
        self.cwd.iter().map(|cwd| format!("cwd {cwd}")).chain(variables).chain(input).collect()
    }

    fn particulars(&self) -> Option<String> {
        text(&self.stdin)
    }
}

impl Act for Process {
    const TOOL: &'static str = Self::NAME;

    fn arguments(&self) -> Arguments {
        Arguments {
            action: Some(self.action),
            process: self.process_id,
            signal: self.signal,
            ..about(&self.sandbox_id)
        }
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
        Arguments { port: self.port.get().try_into().ok(), ..about(&self.sandbox_id) }
    }
}

/// A `request_access`, and what its sandbox can reach already.
pub struct Admission {
    pub request: RequestAccess,
    pub reach: Arc<Reach>,
}

impl Act for Admission {
    const TOOL: &'static str = RequestAccess::NAME;

    fn arguments(&self) -> Arguments {
        Arguments { host: Some(self.request.host.0.to_string()), ..about(&self.request.sandbox_id) }
    }

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        doubts.effects.extend(policy.check_access(&self.reach, &self.request.host.0)?);
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        Some(Effect::Host { host: Allowance::Hosts(self.request.host.0.clone()) })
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

/// Something that a sandbox would send out.
pub struct Outbound {
    pub attempt: Attempt,
    pub reach: Arc<Reach>,
    /// The names of those that the proxy would add.
    pub credentials: Vec<String>,
    /// What the proxy has found wrong with it, apart from where it goes.
    pub objection: Option<api::Error>,
    /// What it would do. `None` where nobody could be asked about it: for a look-up or an address.
    pub effect: Option<Effect>,
    /// It needs approval even where no rule asks.
    pub is_outward: bool,
    pub is_last: bool,
}

impl Act for Outbound {
    const TOOL: &'static str = EGRESS;

    fn arguments(&self) -> Arguments {
        let Attempt { host, port, kind } = &self.attempt;
        let of = |kind: &str| Arguments {
            host: Some(host.to_string()),
            port: *port,
            kind: Some(kind.into()),
            ..Arguments::default()
        };
        match kind {
            Use::Unknown => of(if port.is_some() { "connect" } else { "lookup" }),
            Use::Uninspected => of("uninspected"),
            Use::Tcp => of("tcp"),
            Use::Address(address) => Arguments { address: Some(*address), ..of("address") },
            Use::Http(request) => Arguments {
                method: Some(api::abridged(&request.methods.join("/"), 40).into()),
                url_path: Some(api::abridged(request.path(), 500).into()),
                credentials: Some(self.credentials.clone()).filter(|names| !names.is_empty()),
                ..of("http")
            },
        }
    }

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        let caution = policy.judge(&self.reach, &self.attempt)?.caution;
        self.objection.clone().map_or(Ok(()), Err)?;
        doubts.caution = doubts.caution.take().max(caution);
        let sends = !matches!(self.attempt.kind, Use::Unknown | Use::Address(_));
        if sends && self.effect.is_none() && doubts.caution.is_some() {
            return Err(api::Error::unavailable(
                "the user's rules changed during this request. Send it again",
            ));
        }
        doubts.effects.extend(self.effect.clone().filter(|_| self.is_outward));
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        self.effect.clone()
    }

    fn is_last(&self) -> bool {
        self.is_last
    }
}

/// Asking a registry for an image, which tells it the image's name.
pub struct Pull {
    pub image: ImageRef,
    /// A template names it, or it has just passed the gate in a `create`.
    pub is_chosen: bool,
    pub mirror: Option<String>,
}

impl Act for Pull {
    const TOOL: &'static str = "template pull";

    fn arguments(&self) -> Arguments {
        Arguments { image: Some(self.image.to_string()), source: self.mirror.clone(), ..Arguments::default() }
    }

    fn check(&self, policy: &Policy, doubts: &mut Doubts) -> Result<()> {
        if !self.is_chosen {
            doubts.effects.extend(policy.check_image(&self.image)?);
        }
        Ok(())
    }

    fn as_effect(&self) -> Option<Effect> {
        None
    }
}

pub struct Build {
    pub name: Name,
    pub context: PathBuf,
    pub dockerfile: PathBuf,
}

impl Act for Build {
    const TOOL: &'static str = "template build";

    fn arguments(&self) -> Arguments {
        Arguments {
            name: Some(self.name.to_string()),
            source: Some(self.dockerfile.display().to_string()),
            ..Arguments::default()
        }
    }
}

pub struct Import {
    pub name: Name,
    pub archive: PathBuf,
}

impl Act for Import {
    const TOOL: &'static str = "template import";

    fn arguments(&self) -> Arguments {
        Arguments {
            name: Some(self.name.to_string()),
            source: Some(self.archive.display().to_string()),
            ..Arguments::default()
        }
    }
}

pub struct Remove {
    pub pin: String,
}

impl Act for Remove {
    const TOOL: &'static str = "template rm";

    fn arguments(&self) -> Arguments {
        Arguments { image: Some(self.pin.clone()), ..Arguments::default() }
    }
}
