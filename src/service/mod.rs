//! The operations, and the lives of sandboxes.
//!
//! Every call takes one road: find what it names, pass the gate, then act on the permit. Any call may be
//! dropped at any await, when its client cancels or dies, and must leave nothing half done.

mod approvals;
mod attachment;
mod boot;
mod capture;
mod commands;
mod content;
mod create;
mod derive;
mod doctor;
mod edit;
mod expose;
mod files;
mod forks;
mod guest;
mod history;
mod housekeeping;
mod interpreters;
mod jobs;
mod journal;
mod lasting;
mod lookup;
mod machines;
mod makeup;
mod metrics;
mod network;
mod once;
mod overview;
mod placeholders;
mod plan;
mod pool;
mod processes;
mod quota;
mod recording;
mod registry;
mod registry_finder;
mod replay;
mod revival;
mod sandbox;
mod session;
mod settings;
mod setup;
mod setup_inputs;
mod snapshots;
mod stack;
mod streams;
mod survey;
mod templates;
#[cfg(test)]
mod tests;
mod tether;
mod text_file;
mod tokens;
mod transcript;
mod volumes;
mod work;
mod workdir;
mod write;

use std::future::ready;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

pub use self::attachment::{Attachment, Output};
use self::forks::Forks;
use self::housekeeping::Scales;
use self::jobs::Jobs;
use self::machines::Machines;
use self::metrics::Tallies;
use self::once::Keys;
use self::pool::Pool;
use self::recording::Recordings;
use self::registry::Registry;
use self::sandbox::Lease;
pub use self::session::{Circumstances, Context, Session, wanted_variables};
use self::settings::Trust;
pub use self::settings::secrets;
pub use self::streams::Flow;
use self::tether::Tethers;
use crate::api::audit::Event;
use crate::api::{
    self, Call, Caller, CommandResult, Destroy, Destroyed, Error, Exec, Process, ProcessAction,
    ProcessResult, Reference, Result, RunCode, SandboxId,
};
use crate::egress::presets::Answers;
use crate::gate::{Act, Gate, Listener, Permit};
use crate::image::Image;
use crate::notify::Announcer;
use crate::runtime::{Runtimes, Wanted};
use crate::store::{StateFolder, Store};
use crate::util::{self, BackgroundTasks, KeyedMutex};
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
    tethers: Arc<Tethers>,
    registry: Arc<Registry>,
    pool: Pool,
    images: Arc<Jobs<Arc<Image>>>,
    setups: Arc<Jobs<setup::Outcome>>,
    registries: Answers,
    recordings: Arc<Recordings>,
    trust: Arc<Trust>,
    mirrors: Arc<Mirrors>,
    applies: Applies,
    forks: Arc<Forks>,
    /// Each sandbox is started again by one call at a time.
    revivals: KeyedMutex<SandboxId>,
    /// Each user with a quota takes one snapshot at a time.
    savings: KeyedMutex<String>,
    scales: Scales,
    keys: Keys,
    tallies: Tallies,
    /// Work that outlives its call, and that the daemon stays for: pulls, set-ups, webhooks and clean-up.
    chores: BackgroundTasks,
}

impl Service {
    /// Opens the state folder, which the caller has locked, and sweeps what an earlier daemon left.
    pub fn open(folder: PathBuf) -> Result<Arc<Self>> {
        let state = StateFolder(folder);
        let unusable = |error| {
            Error::unavailable(format!("cannot set up in {}: {error}. Check that folder", state.0.display()))
        };
        let chores = BackgroundTasks::default();
        let runtimes = Runtimes::new(&state, &chores).map_err(unusable)?;
        let store = Arc::new(Store::open(&state.database())?);
        let (announcer, tallies) = (Announcer::new(state.0.clone(), chores.clone()), Tallies::default());
        let (announce, counter) = (announcer.listener(), tallies.clone());
        let listener: Listener = Box::new(move |asker, written| {
            counter.count(&written.record.event);
            announce(asker, written);
        });
        let gate = Arc::new(Gate::open(&state.audit(), store.clone(), listener)?);
        announcer.report_to(&gate.ledger);
        let kept = revival::sweep(&state, &store)?;
        let tethers = Arc::new(Tethers::open(state.tethers(), store.clone(), &kept));
        runtimes.sweep(Wanted { machines: tethers.berths(), claims: kept });
        let mirrors = Arc::new(Mirrors::open(state.copies()).map_err(unusable)?);
        let forks = Arc::<Forks>::default();
        let recordings =
            Recordings::open(state.recordings(), store.clone(), chores.clone()).map_err(unusable)?;
        util::spawn(tidy(mirrors.clone(), forks.clone(), recordings.clone()));
        Ok(Arc::new(Self {
            images: Jobs::new("the template", chores.clone()),
            setups: Jobs::new("the set-up", chores.clone()),
            recordings,
            trust: Arc::new(store.trusted()?.into()),
            applies: Applies::open(state.applies()).map_err(unusable)?,
            machines: Machines::open(state.machines(), &store)?,
            tethers,
            mirrors,
            forks,
            revivals: KeyedMutex::default(),
            savings: KeyedMutex::default(),
            scales: Scales::default(),
            keys: Keys::default(),
            tallies,
            registry: Arc::default(),
            pool: Pool::default(),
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
                job(async move { self.in_sandbox(context, &$request.sandbox_id.clone(), $request, $work).await })
            };
        }
        macro_rules! in_workspace {
            ($request:ident, $work:expr) => {
                job(async move { self.in_workspace(context, &$request.sandbox_id.clone(), $request, $work).await })
            };
        }
        if !matches!(call, Call::List(_) | Call::Changes(_) | Call::Apply(_) | Call::Destroy(_)) {
            context.insist_on_runner()?;
        }
        let followed = match &call {
            Call::Exec(Exec { sandbox_id, .. })
            | Call::Process(Process { sandbox_id, .. })
            | Call::RunCode(RunCode { sandbox_id, .. }) => Some(sandbox_id.clone()),
            _ => None,
        };
        let work = match call {
            Call::Create(request) => job(self.create(context, request, false)),
            Call::Exec(request) => in_workspace!(request, commands::exec),
            Call::Process(request) => job(self.process(context, request)),
            Call::RunCode(request) => in_workspace!(request, interpreters::run),
            Call::ReadFile(request) => in_workspace!(request, files::read),
            Call::WriteFile(request) => in_workspace!(request, write::write),
            Call::EditFile(request) => in_workspace!(request, edit::edit),
            Call::Changes(request) => job(self.changes(context, request, work::Form::Paged)),
            Call::Apply(request) => job(self.apply(context, request)),
            Call::Snapshot(request) => in_sandbox!(request, |admitted| self.snapshot(context, admitted)),
            Call::Expose(request) => in_sandbox!(request, |admitted| self.expose(context, admitted)),
            Call::RequestAccess(request) => job(self.request_access(context, request)),
            Call::Destroy(request) => job(self.destroy(context, request)),
            Call::List(request) => {
                job(async move { self.list(context, self.gate.admit(context, None, request).await?).await })
            }
        };
        self.with_questions(context, followed.as_ref(), work).await
    }

    /// An `exec` whose input and output are streamed, whole, instead of being kept and cut.
    pub async fn attach(
        self: &Arc<Self>,
        context: &Context,
        request: Exec,
        attachment: Attachment,
    ) -> Result<CommandResult> {
        let reference = request.sandbox_id.clone();
        let work = self
            .in_workspace(context, &reference, request, |admitted| attachment::attach(admitted, attachment));
        self.with_questions(context, Some(&reference), Box::pin(work)).await
    }

    async fn process(self: &Arc<Self>, context: &Context, request: Process) -> Result<ProcessResult> {
        let reference = request.sandbox_id.clone();
        if request.action != ProcessAction::List {
            let command = self.in_workspace(context, &reference, request, commands::follow).await?;
            return Ok(ProcessResult { command: Some(command), processes: None });
        }
        let list = |(sandbox, _): (Lease, _)| ready(Ok(sandbox.processes.list()));
        Ok(ProcessResult {
            command: None,
            processes: Some(self.in_sandbox(context, &reference, request, list).await?),
        })
    }

    /// A call on a sandbox that does not exist comes to the gate too, so that the attempt is on record.
    async fn in_sandbox<A: Act, T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        context: &Context,
        reference: &Reference,
        act: A,
        work: impl FnOnce((Lease, Permit<A>)) -> F,
    ) -> Result<T> {
        let found =
            self.find(context, reference).await.map_err(|cause| self.gate.refuse(context, &act, cause))?;
        let (mut context, sandbox) = (context.within(&found.info.project)?, Lease::new(found.clone()));
        context.asker.workdir = Some(found.origin.workdir.path().into());
        let permit = self.gate.admit(&context, Some(found.id()), act).await?;
        let call = permit.call;
        sandbox.wake().await;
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

    async fn destroy(self: &Arc<Self>, context: &Context, request: Destroy) -> Result<Destroyed> {
        match (request.sandbox_id.clone(), &request.snapshot_id) {
            (Some(reference), None) => self.destroy_sandbox(context, &reference, request).await,
            (None, Some(_)) => {
                let permit = self.gate.admit(context, None, request).await?;
                let record = snapshots::destroy(&self.store, context, permit).await?;
                self.machines.remove(&record.info.snapshot_id).await;
                self.prune_forks().await;
                if record.basis.is_some() || record.stack.images().next().is_some() {
                    self.collect(context).await?;
                }
                Ok(Destroyed {
                    removed: record.info.snapshot_id.to_string(),
                    snapshot_id: None,
                    lost: false,
                    notes: Vec::new(),
                })
            }
            _ => Err(Error::invalid("give exactly one of `sandbox_id` and `snapshot_id`")),
        }
    }

    /// Ends the sandboxes that live only as long as this client. None of its calls may still be running.
    pub async fn end_session(&self, session: &Session) {
        tokio::join!(
            self.registry.end_all(Some(session.id), "its client went away"),
            self.pool.empty(Some(session.id))
        );
    }

    pub async fn end_all(&self) {
        let spares = tokio::time::timeout(LAST_CHORES, self.pool.empty(None));
        let _ = tokio::join!(self.registry.end_all(None, "the daemon was shut down"), spares);
        self.recordings.settle(None).await;
        let (mirrors, forks) = (self.mirrors.clone(), self.forks.clone());
        self.chores.spawn_blocking(move || mirrors.prune(true));
        self.chores.spawn_blocking(move || forks.prune(Duration::ZERO));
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

async fn tidy(mirrors: Arc<Mirrors>, forks: Arc<Forks>, recordings: Arc<Recordings>) {
    loop {
        tokio::time::sleep(TIDY_INTERVAL).await;
        if !mirrors.are_worth_keeping() {
            recordings.forget_start_if_idle();
        }
        let (mirrors, forks) = (mirrors.clone(), forks.clone());
        let _ =
            tokio::task::spawn_blocking(move || (mirrors.prune(false), forks.prune(forks::KEPT_FOR))).await;
    }
}

/// Work whose result is JSON. It is boxed, or every call's future would be as large as the largest.
pub fn job<'a, T: serde::Serialize>(
    work: impl Future<Output = Result<T>> + Send + 'a,
) -> BoxFuture<'a, Result<String>> {
    Box::pin(work.map(|result| json(result?)))
}

pub fn json(result: impl serde::Serialize) -> Result<String> {
    serde_json::to_string(&result).map_err(Error::internal)
}

fn timestamp() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}
