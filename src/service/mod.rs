//! The operations, and the lives of sandboxes.
//!
//! Every call takes one road: find what it names, pass the gate, then act on the permit. Any call may be
//! dropped at any await, when its client cancels or dies, and must leave nothing half done.

mod approvals;
mod boot;
mod commands;
mod content;
mod create;
mod doctor;
mod edit;
mod expose;
mod files;
mod guest;
mod history;
mod jobs;
mod journal;
mod machines;
mod network;
mod processes;
mod recording;
mod registry;
mod replay;
mod sandbox;
mod session;
mod settings;
mod setup;
mod snapshots;
mod survey;
mod templates;
#[cfg(test)]
mod tests;
mod transcript;
mod work;

use std::future::ready;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

pub use self::commands::{Attachment, Output};
use self::jobs::Jobs;
use self::machines::Machines;
use self::recording::Recordings;
use self::registry::Registry;
use self::sandbox::Lease;
pub use self::session::{Circumstances, Context, Session, wanted_variables};
use self::settings::Trust;
pub use self::settings::secrets;
use crate::announce::Announcer;
use crate::api::audit::Event;
use crate::api::{
    self, Call, Caller, CommandResult, Destroy, Destroyed, Error, Exec, List, Listing, Process, Reference,
    Result, SandboxId,
};
use crate::egress::presets::Answers;
use crate::gate::{Act, Gate, Permit};
use crate::image::Image;
use crate::runtime::Runtimes;
use crate::store::{SnapshotRecord, StateFolder, Store};
use crate::workspace::Mirrors;
use crate::workspace::land::Applies;

/// How long a daemon that is told to go waits for its chores. The next one sweeps up after the rest.
const LAST_CHORES: Duration = Duration::from_secs(3);
const TIDY_INTERVAL: Duration = Duration::from_secs(30);

pub struct Service {
    state: StateFolder,
    gate: Arc<Gate>,
    store: Arc<Store>,
    machines: Machines,
    runtimes: Runtimes,
    registry: Arc<Registry>,
    images: Arc<Jobs<Arc<Image>>>,
    setups: Arc<Jobs<SnapshotRecord>>,
    registries: Answers,
    recordings: Arc<Recordings>,
    trust: Arc<Trust>,
    mirrors: Arc<Mirrors>,
    applies: Applies,
    /// Work that outlives its call, and that the daemon stays for: pulls, set-ups, webhooks and clean-up.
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
        let store = Arc::new(Store::open(&state.database())?);
        let announcer = Announcer::new(chores.clone());
        let gate = Arc::new(Gate::open(&state.audit(), store.clone(), announcer.listener())?);
        announcer.report_to(&gate.ledger);
        runtimes.sweep();
        let mirrors = Arc::new(Mirrors::open(state.copies()).map_err(unusable)?);
        tokio::spawn(tidy(mirrors.clone()));
        Ok(Arc::new(Self {
            images: Jobs::new("the template", chores.clone()),
            setups: Jobs::new("the set-up", chores.clone()),
            recordings: Recordings::open(state.recordings(), store.clone(), chores.clone())
                .map_err(unusable)?,
            trust: Arc::new(store.trusted()?.into()),
            applies: Applies::open(state.applies()).map_err(unusable)?,
            machines: Machines::open(state.machines(), &store)?,
            mirrors,
            registry: Arc::default(),
            registries: Answers::default(),
            state,
            gate,
            store,
            runtimes,
            chores,
        }))
    }

    pub fn session(&self, caller: Caller) -> Arc<Session> {
        Session::new(caller, self.trust.clone())
    }

    /// Carries out a call, and returns its result as JSON.
    pub async fn call(self: &Arc<Self>, context: &Context, call: Call) -> Result<String> {
        macro_rules! in_sandbox {
            ($request:ident, $work:expr) => {
                json(self.in_sandbox(context, &$request.sandbox_id.clone(), $request, $work).await?)
            };
        }
        macro_rules! in_workspace {
            ($request:ident, $work:expr) => {
                json(self.in_workspace(context, &$request.sandbox_id.clone(), $request, $work).await?)
            };
        }
        let followed = match &call {
            Call::Exec(Exec { sandbox_id, .. }) | Call::Process(Process { sandbox_id, .. }) => {
                Some(sandbox_id.clone())
            }
            _ => None,
        };
        let work = async {
            match call {
                Call::Create(request) => json(self.create(context, request, &context.policy.setup).await?),
                Call::Exec(request) => in_workspace!(request, commands::exec),
                Call::Process(request) => in_sandbox!(request, commands::follow),
                Call::ReadFile(request) => in_workspace!(request, files::read),
                Call::WriteFile(request) => in_workspace!(request, files::write),
                Call::EditFile(request) => in_workspace!(request, edit::edit),
                Call::Changes(request) => json(self.changes(context, request, work::Form::Paged).await?),
                Call::Apply(request) => json(self.apply(context, request).await?),
                Call::Snapshot(request) => {
                    in_sandbox!(request, |admitted| self.snapshot(admitted))
                }
                Call::Expose(request) => in_sandbox!(request, |admitted| ready(expose::expose(admitted))),
                Call::RequestAccess(request) => json(self.request_access(context, request).await?),
                Call::Destroy(request) => json(self.destroy(context, request).await?),
                Call::List(request) => {
                    json(self.list(context, self.gate.admit(context, None, request).await?).await?)
                }
            }
        };
        self.with_questions(context, followed.as_ref(), work).await
    }

    /// An `exec` whose input and output are streamed, whole, instead of being kept and cut.
    pub async fn attach(
        &self,
        context: &Context,
        request: Exec,
        attachment: Attachment,
    ) -> Result<CommandResult> {
        let reference = request.sandbox_id.clone();
        let work = self
            .in_workspace(context, &reference, request, |admitted| commands::attach(admitted, attachment));
        self.with_questions(context, Some(&reference), work).await
    }

    /// A call on a sandbox that does not exist comes to the gate too, so that the attempt is on record.
    async fn in_sandbox<A: Act, T, F: Future<Output = Result<T>>>(
        &self,
        context: &Context,
        reference: &Reference,
        act: A,
        work: impl FnOnce((Lease, Permit<A>)) -> F,
    ) -> Result<T> {
        let found =
            self.registry.find(context, reference).map_err(|cause| self.gate.refuse(context, &act, cause))?;
        let (context, sandbox) = (context.within(&found.info.project)?, Lease::new(found.clone()));
        let permit = self.gate.admit(&context, Some(found.id()), act).await?;
        let call = permit.call;
        work((sandbox, permit))
            .await
            .inspect_err(|error| self.note_failure(&context, Some(found.id()), call, error))
    }

    fn note_failure(&self, context: &Context, sandbox: Option<&SandboxId>, call: u64, error: &Error) {
        // A later line may be a command's output.
        let error = api::abridged(error.to_string().lines().next().unwrap_or_default(), 1000).into();
        self.gate.ledger.note(context, sandbox, Event::Failed { call, error });
    }

    /// So that a check of the log covers its very last record.
    pub fn sync_audit(&self) -> Result<()> {
        self.gate.ledger.sync()
    }

    async fn destroy(&self, context: &Context, request: Destroy) -> Result<Destroyed> {
        match (request.sandbox_id.clone(), &request.snapshot_id) {
            (Some(reference), None) => self.in_sandbox(context, &reference, request, sandbox::destroy).await,
            (None, Some(_)) => {
                let permit = self.gate.admit(context, None, request).await?;
                let record = snapshots::destroy(&self.store, context, permit).await?;
                self.machines.remove(&record.info.snapshot_id).await;
                if record.basis.is_some() {
                    self.collect(context).await?;
                }
                Ok(Destroyed {
                    removed: record.info.snapshot_id.to_string(),
                    snapshot_id: None,
                    notes: Vec::new(),
                })
            }
            _ => Err(Error::invalid("give exactly one of `sandbox_id` and `snapshot_id`")),
        }
    }

    async fn list(&self, context: &Context, _permit: Permit<List>) -> Result<Listing> {
        let snapshots = snapshots::visible(&self.store, context, None).await?;
        let describe = |SnapshotRecord { info, machine, .. }| api::SnapshotInfo {
            size: info.size + machine.map_or(0, |_| self.machines.size_of(&info.snapshot_id)),
            ..info
        };
        Ok(Listing {
            sandboxes: self.registry.visible(context).iter().map(|sandbox| sandbox.describe()).collect(),
            snapshots: snapshots.into_iter().map(describe).collect(),
            templates: self.catalogue(context)?.list(false),
        })
    }

    /// Ends the sandboxes that live only as long as this client. None of its calls may still be running.
    pub async fn end_session(&self, session: &Session) {
        self.registry.end_all(Some(session.id), "its client went away").await;
    }

    pub async fn end_all(&self) {
        self.registry.end_all(None, "the daemon was shut down").await;
        self.recordings.settle(None).await;
        let mirrors = self.mirrors.clone();
        self.chores.spawn_blocking(move || mirrors.prune(true));
        self.chores.close();
        let _ = tokio::time::timeout(LAST_CHORES, self.chores.wait()).await;
    }

    pub fn is_busy(&self) -> bool {
        !self.registry.is_empty() || !self.chores.is_empty()
    }

    /// Whether it is worth staying for, though it has nothing to do.
    pub fn is_warm(&self) -> bool {
        self.mirrors.are_worth_keeping()
    }
}

async fn tidy(mirrors: Arc<Mirrors>) {
    loop {
        tokio::time::sleep(TIDY_INTERVAL).await;
        let mirrors = mirrors.clone();
        let _ = tokio::task::spawn_blocking(move || mirrors.prune(false)).await;
    }
}

pub fn json(result: impl serde::Serialize) -> Result<String> {
    serde_json::to_string(&result).map_err(Error::internal)
}

fn timestamp() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}
