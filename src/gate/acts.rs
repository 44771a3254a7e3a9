//! Each thing that needs a permit: what policy sees of it, and what the audit log keeps.
//!
//! The log never holds a file's content, standard input, a variable's value, a header or a URL's query.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use crate::api::{
    self, Allowance, Create, Destroy, Env, Exec, Expose, GuestPath, ImageRef, Limits, List, Name, Operation,
    Port, Process, ProcessAction, ProcessId, ReadFile, Reference, Result, RuntimeChoice, Signal, Snapshot,
    WriteFile,
};
use crate::policy::network::{Attempt, Reach, Use};
use crate::policy::{EGRESS, Facts, Places, Policy};

pub trait Act {
    const TOOL: &'static str;

    fn summary(&self) -> Summary<'_>;

    fn facts(&self) -> Facts<'_> {
        let summary = self.summary();
        Facts { command: summary.command, path: summary.path }
    }

    /// What the act must satisfy besides the rules.
    fn check(&self, _policy: &Policy) -> Result<()> {
        Ok(())
    }
}

/// An act's arguments, as the audit log keeps them.
#[derive(Default, Serialize)]
pub struct Summary<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<&'a Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot: Option<&'a Reference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    launch: Option<LaunchSummary<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<&'a GuestPath>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env_names: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<&'a GuestPath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    action: Option<ProcessAction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<ProcessId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    signal: Option<Signal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    /// The mirror, Dockerfile or archive that an image comes from.
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<Port>,
    #[serde(flatten)]
    outbound: Option<OutboundSummary<'a>>,
}

#[derive(Default, Serialize)]
struct OutboundSummary<'a> {
    host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    url_path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<IpAddr>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    credentials: &'a [String],
}

#[derive(Serialize)]
struct LaunchSummary<'a> {
    template: Option<&'a str>,
    runtime: RuntimeChoice,
    workspace: Option<String>,
    limits: Limits,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_hosts: Option<&'a [Allowance]>,
}

fn names(env: Option<&Env>) -> Vec<String> {
    env.into_iter().flat_map(Env::iter).map(|(name, _)| name).collect()
}

fn about(sandbox: &Reference) -> Summary<'_> {
    Summary { sandbox: Some(sandbox), ..Summary::default() }
}

/// A `create`, with its defaults filled in and its folder resolved.
pub struct Launch {
    pub request: Create,
    pub runtime: RuntimeChoice,
    pub limits: Limits,
    /// An image that was named by its reference, and not by a template.
    pub image: Option<ImageRef>,
    pub workspace: Option<Workspace>,
    pub places: Places,
}

/// A folder to copy, and the roots that might allow it, all with their links resolved.
pub struct Workspace {
    pub folder: PathBuf,
    pub roots: Vec<PathBuf>,
}

impl Act for Launch {
    const TOOL: &'static str = Create::NAME;

    fn summary(&self) -> Summary<'_> {
        let launch = LaunchSummary {
            template: self.request.template.as_deref(),
            runtime: self.runtime,
            workspace: self.workspace.as_ref().map(|workspace| workspace.folder.display().to_string()),
            limits: self.limits,
            allow_hosts: self.request.allow_hosts.as_deref(),
        };
        Summary {
            launch: Some(launch),
            name: self.request.name.as_ref(),
            snapshot: self.request.from_snapshot.as_ref(),
            env_names: names(self.request.env.as_ref()),
            ..Summary::default()
        }
    }

    fn check(&self, policy: &Policy) -> Result<()> {
        policy.check_runtime(self.runtime)?;
        policy.check_limits(&self.limits)?;
        policy.check_allow_hosts(self.request.allow_hosts.as_deref().unwrap_or_default())?;
        self.image.iter().try_for_each(|image| policy.check_image(image))?;
        self.workspace.iter().try_for_each(|workspace| {
            policy.check_workspace(&workspace.folder, &workspace.roots, &self.places)
        })
    }
}

impl Act for Exec {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary {
            command: Some(&self.command),
            cwd: self.cwd.as_ref(),
            env_names: names(self.env.as_ref()),
            bytes: self.stdin.as_ref().map(|stdin| stdin.len()),
            ..about(&self.sandbox_id)
        }
    }
}

impl Act for Process {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary {
            action: Some(self.action),
            process: self.process_id,
            signal: self.signal,
            ..about(&self.sandbox_id)
        }
    }
}

impl Act for ReadFile {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary { path: Some(&self.path), ..about(&self.sandbox_id) }
    }
}

impl Act for WriteFile {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary { path: Some(&self.path), bytes: Some(self.content.len()), ..about(&self.sandbox_id) }
    }
}

impl Act for Snapshot {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary { name: self.name.as_ref(), ..about(&self.sandbox_id) }
    }
}

impl Act for Destroy {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary {
            sandbox: self.sandbox_id.as_ref(),
            snapshot: self.snapshot_id.as_ref(),
            ..Summary::default()
        }
    }
}

impl Act for List {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary::default()
    }
}

impl Act for Expose {
    const TOOL: &'static str = Self::NAME;

    fn summary(&self) -> Summary<'_> {
        Summary { port: Some(self.port), ..about(&self.sandbox_id) }
    }
}

impl Act for api::Question {
    const TOOL: &'static str = "policy check";

    fn summary(&self) -> Summary<'_> {
        Summary::default()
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
}

impl Act for Outbound {
    const TOOL: &'static str = EGRESS;

    fn summary(&self) -> Summary<'_> {
        let Attempt { host, port, kind } = &self.attempt;
        let place = OutboundSummary { host: host.to_string(), port: *port, ..OutboundSummary::default() };
        let outbound = match kind {
            Use::Unknown => {
                OutboundSummary { kind: if port.is_some() { "connect" } else { "lookup" }, ..place }
            }
            Use::Uninspected => OutboundSummary { kind: "uninspected", ..place },
            Use::Tcp => OutboundSummary { kind: "tcp", ..place },
            Use::Address(address) => OutboundSummary { kind: "address", address: Some(*address), ..place },
            Use::Http(request) => OutboundSummary {
                kind: "http",
                method: Some(api::abridged(&request.methods.join("/"), 40).into()),
                url_path: Some(api::abridged(request.path(), 500).into()),
                credentials: &self.credentials,
                ..place
            },
        };
        Summary { outbound: Some(outbound), ..Summary::default() }
    }

    fn check(&self, policy: &Policy) -> Result<()> {
        policy.judge(&self.reach, &self.attempt)?;
        self.objection.clone().map_or(Ok(()), Err)
    }
}

/// Asking a registry for an image, which tells it the image's name.
pub struct Pull {
    pub image: ImageRef,
    /// A template names it, so the user has chosen it.
    pub is_template: bool,
    pub mirror: Option<String>,
}

impl Act for Pull {
    const TOOL: &'static str = "template pull";

    fn summary(&self) -> Summary<'_> {
        Summary { image: Some(self.image.to_string()), source: self.mirror.clone(), ..Summary::default() }
    }

    fn check(&self, policy: &Policy) -> Result<()> {
        if self.is_template { Ok(()) } else { policy.check_image(&self.image) }
    }
}

pub struct Build {
    pub name: Name,
    pub context: PathBuf,
    pub dockerfile: PathBuf,
}

impl Act for Build {
    const TOOL: &'static str = "template build";

    fn summary(&self) -> Summary<'_> {
        Summary {
            name: Some(&self.name),
            source: Some(self.dockerfile.display().to_string()),
            ..Summary::default()
        }
    }
}

pub struct Import {
    pub name: Name,
    pub archive: PathBuf,
}

impl Act for Import {
    const TOOL: &'static str = "template import";

    fn summary(&self) -> Summary<'_> {
        Summary {
            name: Some(&self.name),
            source: Some(self.archive.display().to_string()),
            ..Summary::default()
        }
    }
}

pub struct Remove {
    pub pin: String,
}

impl Act for Remove {
    const TOOL: &'static str = "template rm";

    fn summary(&self) -> Summary<'_> {
        Summary { image: Some(self.pin.clone()), ..Summary::default() }
    }
}
