//! Builds the daemon's components, and shuts them down. Only handlers see all of them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::counters::Counters;
use super::idempotency::IdempotencyKeys;
use super::session::Session;
use crate::api::{Caller, Error, Result};
use crate::config::TrustedProjects;
use crate::egress::presets::PresetResolver;
use crate::gate::{CallContext, Gate, Listener};
use crate::manager::{
    Creator, Launcher, Pool, Resolver, SandboxFinder, SandboxRecords, SandboxRegistry, SetupCache,
    StorageQuota, recovery,
};
use crate::notify::Notifier;
use crate::runtime::Runtimes;
use crate::sandbox::agent::AgentSessions;
use crate::sandbox::{Recordings, StopReason};
use crate::snapshots::{ForkCache, Snapshots};
use crate::store::{ApprovalStore, Database, SnapshotStore, StateFolder, TrustStore};
use crate::templates::Images;
use crate::util::{self, BackgroundTasks, blocking};
use crate::working_copy::{Applier, HostFolders};
use crate::workspace::Mirrors;

/// How long a daemon that is told to go waits for its background tasks. The next daemon sweeps up after the rest.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
const PRUNE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Components {
    pub(super) gate: Arc<Gate>,
    pub(super) trust: Arc<TrustedProjects>,
    pub(super) folders: HostFolders,
    pub(super) snapshots: Arc<Snapshots>,
    pub(super) applier: Arc<Applier>,
    pub(super) launcher: Arc<Launcher>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) creator: Creator,
    pub(super) finder: SandboxFinder,
    pub(super) idempotency_keys: IdempotencyKeys,
    pub(super) counters: Counters,
    pub(super) agents: AgentSessions,
    /// Work that outlives its call, and that the daemon stays for: pulls, set-ups, webhooks and clean-up.
    pub(super) background: BackgroundTasks,
}

impl Components {
    /// Opens the state folder, which the caller has locked, and sweeps what an earlier daemon left.
    pub fn open(
        state: StateFolder,
        runtimes: Arc<dyn Runtimes>,
        background: BackgroundTasks,
    ) -> Result<Self> {
        let unusable = |error| unusable(&state, &error);
        let database = Database::open(&state.database())?;
        let store = SnapshotStore::open(database.clone())?;
        let counters = Counters::default();
        let gate = open_gate(&state, ApprovalStore(database.clone()), counters.clone(), &background)?;
        let registry = Arc::new(SandboxRegistry::default());
        let (report_unsaved, unsaved) = mpsc::unbounded_channel();
        let records = Arc::new(SandboxRecords::open(
            state.clone(),
            store.clone(),
            registry.clone(),
            gate.audit_log.clone(),
            runtimes.clone(),
            report_unsaved,
        )?);
        let mirrors =
            Arc::new(Mirrors::open(state.copies(), &records.leftovers.folders()).map_err(unusable)?);
        let folders = HostFolders { state: state.clone(), mirrors: mirrors.clone() };
        let snapshots =
            Arc::new(Snapshots::open(&state, store.clone(), mirrors.clone(), gate.audit_log.clone())?);
        let recordings =
            Recordings::open(state.recordings(), store.clone(), gate.audit_log.clone(), background.clone())
                .map_err(unusable)?;
        util::spawn(prune_caches(mirrors, snapshots.forks.clone(), recordings.clone()));
        let (docker_connections, for_docker_api) = mpsc::unbounded_channel();
        let launcher = Arc::new(Launcher {
            docker_connections,
            gate: gate.clone(),
            registry,
            records: records.clone(),
            snapshots: snapshots.clone(),
            recordings,
            folders: folders.clone(),
            presets: PresetResolver::default(),
        });
        let images = Arc::new(Images::new(state.clone(), gate.clone(), store, background.clone()));
        let resolver = Arc::new(Resolver { launcher: launcher.clone(), runtimes: runtimes.clone(), images });
        util::spawn(crate::docker_api::serve(resolver.clone(), for_docker_api));
        let finder = SandboxFinder { resolver: resolver.clone(), background: background.clone() };
        util::spawn(recover_on_request(finder.clone(), unsaved));
        Ok(Self {
            trust: Arc::new(TrustedProjects::open(TrustStore(database))?),
            applier: Arc::new(Applier::open(folders.clone(), gate.audit_log.clone()).map_err(unusable)?),
            creator: Creator {
                resolver: resolver.clone(),
                finder: finder.clone(),
                setups: Arc::new(SetupCache::new(launcher.clone(), background.clone())),
                storage: StorageQuota::new(state.clone(), snapshots.clone(), records),
                pool: Pool::new(runtimes, background.clone()),
            },
            finder,
            idempotency_keys: IdempotencyKeys::default(),
            gate,
            folders,
            snapshots,
            launcher,
            resolver,
            counters,
            agents: AgentSessions::default(),
            background,
        })
    }

    pub fn begin_session(&self, caller: Caller) -> Arc<Session> {
        Session::new(caller, self.trust.clone())
    }

    /// Ends the sandboxes that live only as long as this client. None of its calls may still be running.
    pub async fn end_session(&self, session: &Session) {
        let owner = Some(session.id);
        tokio::join!(
            self.launcher.registry.stop_all(owner, StopReason::ClientGone),
            self.creator.pool.empty(owner)
        );
        self.agents.note_client_gone(session.id);
    }

    /// Ends every sandbox, and waits a moment for the background tasks.
    pub async fn shut_down(&self) {
        let spares =
            async { tokio::time::timeout(SHUTDOWN_TIMEOUT, self.creator.pool.empty(None)).await.ok() };
        tokio::join!(self.launcher.registry.stop_all(None, StopReason::DaemonShutdown), spares);
        self.launcher.recordings.flush(None).await;
        let mirrors = self.folders.mirrors.clone();
        self.background.spawn_blocking(move || mirrors.prune(true));
        let forks = self.snapshots.forks.clone();
        self.background.spawn_blocking(move || forks.remove_unused());
        self.background.close();
        tokio::time::timeout(SHUTDOWN_TIMEOUT, self.background.wait()).await.ok();
    }

    /// Frees the images that no pin, sandbox, leftover or snapshot needs.
    pub(super) async fn remove_unused_images(&self, context: &CallContext) -> Result<()> {
        self.resolver.images.remove_unused(context, self.launcher.records.leftovers.images()).await
    }

    pub fn is_busy(&self) -> bool {
        !self.launcher.registry.is_empty() || !self.background.is_empty()
    }

    /// Returns whether an idle sandbox will be stopped or paused within this time, unless it gets a call.
    pub fn has_expiry_within(&self, time: Duration) -> bool {
        let all = self.launcher.registry.all();
        all.iter().any(|sandbox| {
            !sandbox.is_sidecar() && (Duration::from_nanos(1)..time).contains(&sandbox.time_left())
        })
    }

    /// Returns whether the daemon has a large project ready or an agent's end to show, which is worth staying for.
    pub fn is_warm(&self) -> bool {
        self.folders.mirrors.are_worth_keeping() || !self.agents.all().is_empty()
    }
}

pub fn unusable(state: &StateFolder, error: &io::Error) -> Error {
    Error::unavailable(format!("cannot set up in {}: {error}. Check that folder", state.0.display()))
}

/// Opens the gate, with each of its records going to the counters and the notifier.
fn open_gate(
    state: &StateFolder,
    approvals: ApprovalStore,
    counters: Counters,
    background: &BackgroundTasks,
) -> Result<Arc<Gate>> {
    let notifier = Notifier::new(state.0.clone(), background.clone());
    let notify = notifier.listener();
    let listener: Listener = Box::new(move |context, written| {
        counters.count(&written.record.event);
        notify(context, written);
    });
    let gate = Arc::new(Gate::open(&state.audit(), approvals, listener)?);
    notifier.report_to(&gate.audit_log);
    Ok(gate)
}

/// Recovers the work of each sandbox that ends with that unsaved.
async fn recover_on_request(finder: SandboxFinder, mut requests: mpsc::UnboundedReceiver<CallContext>) {
    while let Some(context) = requests.recv().await {
        if !finder.background.is_closed() {
            recovery::recover_all(&finder, &context).await;
        }
    }
}

async fn prune_caches(mirrors: Arc<Mirrors>, forks: Arc<ForkCache>, recordings: Arc<Recordings>) {
    loop {
        tokio::time::sleep(PRUNE_INTERVAL).await;
        if !mirrors.are_worth_keeping() {
            recordings.forget_start_if_idle();
        }
        let mirrors = mirrors.clone();
        let forks = forks.clone();
        let prune = move || {
            mirrors.prune(false);
            forks.remove_idle();
            Ok(())
        };
        if let Err(error) = blocking(prune).await {
            tracing::warn!(%error, "the caches were not pruned");
        }
    }
}
