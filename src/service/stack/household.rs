//! A sandbox, and the sandboxes that run its services. They reach each other by name, and nothing else does.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::api::{Error, Name, Result, Stack};
use crate::egress::Neighbours;
use crate::service::expose;
use crate::service::sandbox::Sandbox;
use crate::util::lock;
use crate::wire::Channel;

#[derive(Default)]
pub struct Household {
    /// The head's.
    stack: Stack,
    head: OnceLock<Weak<Sandbox>>,
    sidecars: Mutex<BTreeMap<Name, Weak<Sandbox>>>,
    over: CancellationToken,
}

impl Household {
    pub fn of(stack: Stack) -> Arc<Self> {
        Arc::new(Self { stack, ..Self::default() })
    }

    /// With no `service`, it is the head.
    pub fn admit(&self, sandbox: &Arc<Sandbox>, service: Option<Name>) {
        match service {
            Some(name) => drop(lock(&self.sidecars).insert(name, Arc::downgrade(sandbox))),
            None => drop(self.head.set(Arc::downgrade(sandbox))),
        }
    }

    pub fn head(&self) -> Option<Arc<Sandbox>> {
        self.head.get()?.upgrade()
    }

    /// Not one that has ended.
    pub fn sidecar(&self, name: &Name) -> Option<Arc<Sandbox>> {
        lock(&self.sidecars).get(name)?.upgrade().filter(|sidecar| sidecar.cause_of_end().is_none())
    }

    pub fn sidecars(&self) -> Vec<Arc<Sandbox>> {
        self.stack.images().filter_map(|(name, ..)| self.sidecar(name)).collect()
    }

    /// Where a port of the head's `localhost` leads, if it is a service's.
    pub fn published(&self, port: u16) -> Option<(Arc<Sandbox>, u16)> {
        let mut pairs =
            self.stack.images().flat_map(|(name, spec, _)| spec.publish.iter().map(move |pair| (name, pair)));
        let (name, &[_, own]) = pairs.find(|(_, [outer, _])| u16::from(*outer) == port)?;
        Some((self.sidecar(name)?, own.into()))
    }

    /// Resolves once the head has ended.
    pub async fn ended(&self) {
        self.over.cancelled().await;
    }

    /// For the head, at its end. Returns once its sidecars have gone.
    pub async fn break_up(&self) {
        let sidecars = self.sidecars();
        self.over.cancel();
        for sidecar in sidecars {
            sidecar.gone.cancelled().await;
        }
    }

    fn named(&self, host: &str) -> Option<&Name> {
        self.stack.images().map(|(name, ..)| name).find(|name| name.eq_ignore_ascii_case(host))
    }
}

/// The household as one member sees it.
pub struct Outlook {
    pub household: Arc<Household>,
    pub is_head: bool,
}

#[async_trait]
impl Neighbours for Outlook {
    fn unproxied(&self) -> Option<Vec<String>> {
        self.is_head.then(|| self.household.stack.images().map(|(name, ..)| name.to_string()).collect())
    }

    fn published(&self) -> Vec<u16> {
        let pairs = self.household.stack.images().flat_map(|(_, spec, _)| &spec.publish);
        pairs.filter(|_| self.is_head).map(|&[outer, _]| outer.into()).collect()
    }

    async fn ports(&self, name: &str) -> Option<Vec<u16>> {
        let name = self.household.named(name)?;
        let mut ports = super::declared_ports(&self.household.stack.services[name]);
        if let Some(sidecar) = self.household.sidecar(name) {
            ports.extend(sidecar.guest.listening().await.unwrap_or_default());
        }
        Some(ports)
    }

    async fn dial(&self, host: &str, port: u16) -> Option<Result<Channel>> {
        let found = match self.household.named(host) {
            Some(name) => self.household.sidecar(name).map(|sidecar| (sidecar, port)),
            None if host == "localhost" && self.published().contains(&port) => self.household.published(port),
            None => return None,
        };
        Some(match found {
            Some((sidecar, port)) => expose::connect(&sidecar, port).await,
            None => Err(Error::unavailable("the service's sandbox has ended")),
        })
    }
}
