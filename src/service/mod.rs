//! The operations, and the lives of sandboxes.
//!
//! Every call takes one road: find what it names, pass the gate, then act on the permit. Any call may be
//! dropped at any await, when its client cancels or dies, and must leave nothing half done.

mod boot;
mod commands;
mod content;
mod create;
mod doctor;
mod expose;
mod files;
mod guest;
mod jobs;
mod network;
mod processes;
mod registry;
mod sandbox;
mod session;
mod setup;
mod snapshots;
mod templates;
#[cfg(test)]
mod tests;
mod transcript;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

pub use self::commands::{Attachment, Output};
use self::jobs::Jobs;
use self::registry::Registry;
use self::sandbox::Lease;
pub use self::session::{Context, Session, wanted_variables};
use crate::api::{Call, CommandResult, Destroy, Destroyed, Error, Exec, List, Listing, Reference, Result};
use crate::egress::presets::Answers;
use crate::gate::{Act, Gate, Permit};
use crate::image::Image;
use crate::runtime::Runtimes;
use crate::store::{SnapshotRecord, StateFolder, Store};

/// How long a daemon that is told to go waits for its chores. The next one sweeps up after the rest.
const LAST_CHORES: Duration = Duration::from_secs(3);

pub struct Service {
    state: StateFolder,
    gate: Arc<Gate>,
    store: Arc<Store>,
    runtimes: Runtimes,
    registry: Arc<Registry>,
    images: Arc<Jobs<Arc<Image>>>,
    setups: Arc<Jobs<SnapshotRecord>>,
    registries: Answers,
    /// Work that outlives its call, and that the daemon stays for: pulls, set-ups, and containers' clean-up.
    chores: TaskTracker,
}

impl Service {
    /// Opens the state folder, which the caller has locked, and sweeps what an earlier daemon left.
    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let state = StateFolder(folder);
        let unusable = |error| {
            Error::unavailable(format!("cannot set up in {}: {error}. Check that folder", state.0.display()))
        };
        let chores = TaskTracker::new();
        let runtimes = Runtimes::new(&state, &chores).map_err(unusable)?;
        let gate = Arc::new(Gate::open(&state.audit()).map_err(unusable)?);
        let store = Arc::new(Store::open(&state.database())?);
        runtimes.sweep();
        let (images, setups) =
            (Jobs::new("the template", chores.clone()), Jobs::new("the set-up", chores.clone()));
        let (registry, registries) = (Arc::new(Registry::new(gate.clone())), Answers::default());
        Ok(Arc::new(Self { state, gate, store, runtimes, registry, images, setups, registries, chores }))
    }

    /// Carries out a call, and returns its result as JSON.
    pub async fn call(self: &Arc<Self>, context: &Context, call: Call) -> Result<String> {
        macro_rules! in_sandbox {
            ($request:ident) => {
                self.admit_to(context, &$request.sandbox_id.clone(), $request)?
            };
        }
        match call {
            Call::Create(request) => json(self.create(context, request, &context.policy.setup).await?),
            Call::Exec(request) => json(commands::exec(in_sandbox!(request)).await?),
            Call::Process(request) => json(commands::follow(in_sandbox!(request)).await?),
            Call::ReadFile(request) => json(files::read(in_sandbox!(request)).await?),
            Call::WriteFile(request) => json(files::write(in_sandbox!(request)).await?),
            Call::Snapshot(request) => json(snapshots::take(&self.store, in_sandbox!(request)).await?),
            Call::Expose(request) => json(expose::expose(in_sandbox!(request))?),
            Call::Destroy(request) => json(self.destroy(context, request).await?),
            Call::List(request) => {
                json(self.list(context, self.gate.admit(&context.asker(), None, request)?).await?)
            }
        }
    }

    /// An `exec` whose input and output are streamed, whole, instead of being kept and cut.
    pub async fn attach(
        &self,
        context: &Context,
        request: Exec,
        attachment: Attachment,
    ) -> Result<CommandResult> {
        commands::attach(self.admit_to(context, &request.sandbox_id.clone(), request)?, attachment).await
    }

    /// A call on a sandbox that does not exist passes the gate too, so that the attempt is on record.
    fn admit_to<A: Act>(
        &self,
        context: &Context,
        reference: &Reference,
        act: A,
    ) -> Result<(Lease, Permit<A>)> {
        let found = self.registry.find(context, reference);
        let permit =
            self.gate.admit(&context.asker(), found.as_ref().ok().map(|sandbox| sandbox.id()), act)?;
        Ok((Lease::new(found?), permit))
    }

    async fn destroy(&self, context: &Context, request: Destroy) -> Result<Destroyed> {
        match (request.sandbox_id.clone(), &request.snapshot_id) {
            (Some(reference), None) => {
                Ok(sandbox::destroy(self.admit_to(context, &reference, request)?).await)
            }
            (None, Some(_)) => {
                let permit = self.gate.admit(&context.asker(), None, request)?;
                let record = snapshots::destroy(&self.store, context, permit).await?;
                if record.basis.is_some() {
                    self.collect(context).await?;
                }
                Ok(Destroyed { removed: record.info.snapshot_id.to_string() })
            }
            _ => Err(Error::invalid("give exactly one of `sandbox_id` and `snapshot_id`")),
        }
    }

    async fn list(&self, context: &Context, _permit: Permit<List>) -> Result<Listing> {
        let snapshots = snapshots::visible(&self.store, context, None).await?;
        Ok(Listing {
            sandboxes: self.registry.visible(context).iter().map(|sandbox| sandbox.describe()).collect(),
            snapshots: snapshots.into_iter().map(|record| record.info).collect(),
            templates: self.catalogue(context)?.list(false),
        })
    }

    /// Ends the sandboxes that live only as long as this client. None of its calls may still be running.
    pub async fn end_session(&self, session: &Session) {
        self.registry.end_all(Some(session.id), "its client went away").await;
    }

    pub async fn end_all(&self) {
        self.registry.end_all(None, "the daemon was shut down").await;
        self.chores.close();
        let _ = tokio::time::timeout(LAST_CHORES, self.chores.wait()).await;
    }

    pub fn is_busy(&self) -> bool {
        !self.registry.is_empty() || !self.chores.is_empty()
    }
}

pub fn json(result: impl serde::Serialize) -> Result<String> {
    serde_json::to_string(&result).map_err(Error::internal)
}

fn timestamp() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}
