//! Ways to start a machine and dial it. Everything else rides the wire, and is written once.
//!
//! A runtime never falls back to weaker walls, and never reports a limit that it does not enforce.

pub mod embedded;

use std::sync::Arc;

use async_trait::async_trait;

use crate::api::{Check, EnforcedLimits, Error, Isolation, Limits, Result, RuntimeChoice, SandboxId};
use crate::image::Template;
use crate::store::StateFolder;
use crate::wire::{Area, Transport};

/// The static Linux binary that is PID 1 in every sandbox.
const GUEST: &[u8] = include_bytes!(env!("FUMEHOOD_GUEST_BINARY"));

#[async_trait]
pub trait Runtime: Send + Sync {
    fn name(&self) -> RuntimeChoice;

    /// Findings that `doctor` cannot learn by starting a sandbox.
    async fn probe(&self) -> Vec<Check>;

    /// Dropping the future, or the machine, leaves nothing behind.
    async fn start(&self, spec: &Spec<'_>) -> Result<Started>;

    /// Removes what an earlier daemon left.
    fn sweep(&self);
}

pub struct Spec<'a> {
    pub id: &'a SandboxId,
    pub template: &'a Template,
    pub limits: Limits,
}

pub struct Started {
    pub machine: Box<dyn Machine>,
    pub isolation: Isolation,
    pub limits: EnforcedLimits,
    /// One for each limit that is not enforced, with its remedy.
    pub warnings: Vec<String>,
}

#[async_trait]
pub trait Machine: Send + Sync {
    /// A new connection to the guest.
    async fn dial(&self) -> Result<Box<dyn Transport>>;

    /// The folders that hold all that the sandbox can write.
    fn writable(&self) -> Vec<(Area, String)>;

    /// Limits that were hit since the last time this was asked, as seen from outside.
    fn incidents(&self) -> Vec<Incident>;

    /// Ends the machine from outside, with no help from the guest.
    fn kill(&self);

    /// Resolves when the machine has ended, for any reason, and nothing of it is left.
    async fn ended(&self);
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Incident {
    OutOfMemory,
    DiskFull,
    TooManyProcesses,
}

/// Every runtime of this build, strongest first.
pub struct Runtimes(Vec<Arc<dyn Runtime>>);

impl Runtimes {
    pub fn new(state: &StateFolder) -> std::io::Result<Self> {
        Ok(Self(vec![Arc::new(embedded::Embedded::new(state.sandboxes())?)]))
    }

    pub fn all(&self) -> &[Arc<dyn Runtime>] {
        &self.0
    }

    pub fn choose(&self, choice: RuntimeChoice, floor: Isolation) -> Result<&dyn Runtime> {
        let suits =
            |name: RuntimeChoice| name.isolation() >= floor && [name, RuntimeChoice::Auto].contains(&choice);
        let found = self.0.iter().find(|runtime| suits(runtime.name()));
        found.map(Arc::as_ref).ok_or_else(|| {
            let wanted = if choice == RuntimeChoice::Auto { format!("{floor} isolation") } else { format!("the {choice} runtime") };
            Error::unavailable(format!(
                "this Fumehood cannot give {wanted}. It has the embedded runtime, with shared-kernel isolation"
            ))
        })
    }
}
