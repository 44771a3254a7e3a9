//! A sandbox, and the sidecars that run its services. They reach each other by name, and nothing else reaches them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::api::{Error, Name, Result, ServiceSpec, Stack};
use crate::egress::SidecarNetwork;
use crate::guest_client::GuestClient;
use crate::sandbox::Sandbox;
use crate::snapshots::{CaptureSource, LastCapture};
use crate::store::{SnapshotRecord, StoredKind};
use crate::util::lock;
use crate::wire::Channel;
use crate::workspace::{Tree, UserEdits};

pub struct SandboxGroup {
    /// The services of the group's head, which is the sandbox that a caller made.
    stack: Stack,
    sidecars: Mutex<BTreeMap<Name, Weak<Sandbox>>>,
    head_ended: CancellationToken,
}

impl SandboxGroup {
    pub fn new(stack: Stack) -> Arc<Self> {
        Arc::new(Self { stack, sidecars: Mutex::default(), head_ended: CancellationToken::new() })
    }

    pub fn add_sidecar(&self, service: Name, sandbox: &Arc<Sandbox>) {
        lock(&self.sidecars).insert(service, Arc::downgrade(sandbox));
    }

    /// Returns a service's sandbox, unless that has ended.
    pub fn sidecar(&self, service: &Name) -> Option<Arc<Sandbox>> {
        lock(&self.sidecars).get(service)?.upgrade().filter(|sidecar| sidecar.lifecycle.is_live())
    }

    pub fn sidecars(&self) -> Vec<Arc<Sandbox>> {
        self.stack.images().filter_map(|(name, ..)| self.sidecar(name)).collect()
    }

    /// Returns where a port of the head's `localhost` leads, if it is a service's port.
    pub fn published(&self, port: u16) -> Option<(Arc<Sandbox>, u16)> {
        let mut pairs =
            self.stack.images().flat_map(|(name, spec, _)| spec.publish.iter().map(move |pair| (name, pair)));
        let (name, &[_, own]) = pairs.find(|(_, [outer, _])| u16::from(*outer) == port)?;
        Some((self.sidecar(name)?, own.into()))
    }

    pub async fn head_ended(&self) {
        self.head_ended.cancelled().await;
    }

    /// Stops the sidecars at the head's end, and waits until they have gone.
    pub async fn stop_sidecars(&self) {
        let sidecars = self.sidecars();
        self.head_ended.cancel();
        for sidecar in sidecars {
            sidecar.lifecycle.ended().await;
        }
    }

    fn named(&self, host: &str) -> Option<&Name> {
        self.stack.images().map(|(name, ..)| name).find(|name| name.eq_ignore_ascii_case(host))
    }
}

/// The group's network, as one member sees it.
pub struct GroupNetwork {
    pub group: Arc<SandboxGroup>,
    pub is_head: bool,
}

#[async_trait]
impl SidecarNetwork for GroupNetwork {
    fn unproxied(&self) -> Option<Vec<String>> {
        self.is_head.then(|| self.group.stack.images().map(|(name, ..)| name.to_string()).collect())
    }

    fn published(&self) -> Vec<u16> {
        let pairs = self.group.stack.images().flat_map(|(_, spec, _)| &spec.publish);
        pairs.filter(|_| self.is_head).map(|&[outer, _]| outer.into()).collect()
    }

    async fn ports(&self, name: &str) -> Option<Vec<u16>> {
        let name = self.group.named(name)?;
        let mut ports = declared_ports(&self.group.stack.services[name]);
        if let Some(sidecar) = self.group.sidecar(name) {
            ports.extend(sidecar.guest.listening().await.unwrap_or_default());
        }
        Some(ports)
    }

    async fn dial(&self, host: &str, port: u16) -> Option<Result<Channel>> {
        let found = match self.group.named(host) {
            Some(name) => self.group.sidecar(name).map(|sidecar| (sidecar, port)),
            None if host == "localhost" && self.published().contains(&port) => self.group.published(port),
            None => return None,
        };
        Some(match found {
            Some((sidecar, port)) => sidecar.ports.connect(&sidecar.guest, port).await,
            None => Err(Error::unavailable("the service's sandbox has ended")),
        })
    }
}

fn declared_ports(spec: &ServiceSpec) -> Vec<u16> {
    spec.port.into_iter().chain(spec.publish.iter().map(|&[_, own]| own)).map(Into::into).collect()
}

/// A sandbox and its sidecars, as a snapshot takes them.
pub struct GroupCapture {
    pub sandbox: Arc<Sandbox>,
    pub group: Arc<SandboxGroup>,
}

#[async_trait]
impl CaptureSource for GroupCapture {
    fn guest(&self) -> &GuestClient {
        &self.sandbox.guest
    }

    fn new_record(&self, kind: StoredKind) -> Result<SnapshotRecord> {
        self.sandbox.new_record(kind)
    }

    fn last_capture(&self) -> &tokio::sync::Mutex<LastCapture> {
        &self.sandbox.last_capture
    }

    async fn base(&self) -> Option<Tree> {
        self.sandbox.working_copy.as_ref()?.base().await
    }

    async fn user_edits(&self) -> UserEdits {
        match &self.sandbox.working_copy {
            Some(copy) => copy.user_edits().await,
            None => UserEdits::default(),
        }
    }

    fn sidecars(&self) -> Vec<(Name, Option<Box<dyn CaptureSource>>)> {
        let source =
            |sandbox| Box::new(Self { sandbox, group: self.group.clone() }) as Box<dyn CaptureSource>;
        self.sandbox
            .spec
            .stack
            .images()
            .map(|(name, ..)| (name.clone(), self.group.sidecar(name).map(source)))
            .collect()
    }
}
