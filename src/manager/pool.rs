//! Warm machines, started ahead for the next `create` that is like the last.
//!
//! A spare has had no file, variable, network or command of any caller's. It is handed out once, and nothing
//! ever comes back. It is no sandbox until the gate has admitted a `create`, and then only if a new machine would
//! have been the same.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::inputs::CreateInputs;
use crate::api::{Isolation, Limits, Result, RuntimeChoice, SandboxId, WorkspaceMode};
use crate::egress::CertificateAuthority;
use crate::gate::{CallContext, CreatePlan, SessionId};
use crate::guest_client::GuestClient;
use crate::image::{Source, TemplateFingerprint};
use crate::runtime::{Chosen, RuntimeRequest, Runtimes, Started, WorkspaceMount};
use crate::snapshots::{RestoreScope, SHARED_FROM_BYTES};
use crate::templates::ResolvedSpec;
use crate::templates::resolve;
use crate::util::{BackgroundTasks, lock};

/// The most kinds that have spares at once. The kind that was asked for longest ago makes way.
const MAX_KINDS: usize = 4;
/// The wait before a refill, so that the new sandbox's first command has the CPU.
const REFILL_DELAY: Duration = Duration::from_millis(100);

/// Has the spare machines of each kind. The kind that was asked for last is last.
pub struct Pool {
    kinds: Mutex<Vec<(MachineKind, Vec<PoolEntry>)>>,
    runtimes: Arc<dyn Runtimes>,
    background: BackgroundTasks,
}

/// All that is known before the gate of which machine a `create` needs.
#[derive(Clone, PartialEq)]
struct MachineKind {
    /// The home and the variables lead to the runtimes and the images.
    home: PathBuf,
    variables: BTreeMap<String, String>,
    template: String,
    runtime_request: RuntimeRequest,
    limits: Limits,
}

/// Dropping it gives the machine up.
struct PoolEntry {
    id: SandboxId,
    owner: SessionId,
    call: oneshot::Sender<Pickup>,
    gone: CancellationToken,
}

type Pickup = oneshot::Sender<WarmMachine>;

pub struct WarmMachine {
    chosen: Chosen,
    /// This is held so that its image's layers stay.
    _spec: Arc<ResolvedSpec>,
    fingerprint: TemplateFingerprint,
    authority: CertificateAuthority,
    started: Started<GuestClient>,
}

/// The id of a `create`'s sandbox, which is the id of its spare if it has one.
pub struct Reservation {
    pub id: SandboxId,
    kind: Option<MachineKind>,
    spare: Option<PoolEntry>,
}

impl MachineKind {
    /// Returns `None` for a caller that will not be back, or a machine that is made around its files.
    fn of(
        context: &CallContext,
        CreatePlan { request, limits, folder, .. }: &CreatePlan,
        inputs: &CreateInputs,
    ) -> Option<Self> {
        let runtime_request = resolve::runtime_request(context, request).for_template(&inputs.recipe);
        let is_embedded =
            inputs.recipe.source == Source::Host || runtime_request.runtime == RuntimeChoice::Embedded;
        let is_usual = request.persistent != Some(true)
            && !(is_embedded && folder.is_some())
            && request.workspace_mode.unwrap_or_default() == WorkspaceMode::Copy
            && inputs.scope != RestoreScope::Machine
            && inputs.snapshot.as_ref().is_none_or(|record| record.info.size < SHARED_FROM_BYTES);
        let caller = context.caller();
        (is_usual && caller.frontend.is_agents()).then(|| Self {
            home: caller.home.clone(),
            variables: caller.variables.clone(),
            template: inputs.recipe.name.clone(),
            runtime_request,
            limits: *limits,
        })
    }
}

impl Pool {
    pub fn new(runtimes: Arc<dyn Runtimes>, background: BackgroundTasks) -> Self {
        Self { kinds: Mutex::default(), runtimes, background }
    }

    /// Takes a spare that fits a `create` out of the pool, if there is one.
    pub fn reserve(
        &self,
        context: &CallContext,
        plan: &CreatePlan,
        inputs: &CreateInputs,
    ) -> Result<Reservation> {
        let kind = MachineKind::of(context, plan, inputs);
        let mut kinds = lock(&self.kinds);
        let spare =
            kinds.iter_mut().find(|(known, _)| Some(known) == kind.as_ref()).and_then(|(_, spares)| {
                spares.retain(|spare| !spare.call.is_closed());
                (!spares.is_empty()).then(|| spares.remove(0))
            });
        let id = spare.as_ref().map_or_else(SandboxId::random, |spare| Ok(spare.id.clone()))?;
        Ok(Reservation { id, kind, spare })
    }

    /// Starts spares after a `create` that has succeeded with this reservation.
    pub fn refill(&self, context: &CallContext, reservation: Reservation, spec: &Arc<ResolvedSpec>) {
        let is_made_around_project = spec.workdir.is_some() && spec.runtime.mounts_workdir();
        let Some(kind) = reservation.kind.filter(|_| !is_made_around_project) else { return };
        let mut kinds = lock(&self.kinds);
        kinds.iter_mut().for_each(|(_, spares)| spares.retain(|spare| !spare.call.is_closed()));
        let mut spares =
            Vec::from_iter(kinds.extract_if(.., |(known, _)| *known == kind).flat_map(|(_, spares)| spares));
        spares.truncate(context.policy.pool.size);
        while spares.len() < context.policy.pool.size {
            let Ok(id) = SandboxId::random() else { break };
            let (call, called) = oneshot::channel();
            let gone = CancellationToken::new();
            let runtimes = self.runtimes.clone();
            let request_context = context.request.clone();
            let spec = spec.clone();
            let own_id = id.clone();
            let runtime_request = kind.runtime_request;
            let at_end = gone.clone().drop_guard();
            let start = async move {
                let is_host = spec.is_host_template();
                warm_up(runtimes.choose(&request_context, runtime_request, is_host).await?, spec, &own_id)
                    .await
            };
            let idle = context.policy.pool.idle;
            self.background.spawn(async move {
                hold(Box::pin(start), called, idle).await;
                drop(at_end);
            });
            spares.push(PoolEntry { id, owner: context.session, call, gone });
        }
        kinds.push((kind, spares));
        kinds.retain(|(_, spares)| !spares.is_empty());
        let excess = kinds.len().saturating_sub(MAX_KINDS);
        kinds.drain(..excess);
    }

    /// Gives up one client's spares, or else all, and waits until they are gone.
    pub async fn empty(&self, owner: Option<SessionId>) {
        let is_meant = |spare: &mut PoolEntry| owner.is_none_or(|owner| owner == spare.owner);
        let gone = Vec::from_iter(
            lock(&self.kinds)
                .iter_mut()
                .flat_map(|(_, spares)| spares.extract_if(.., is_meant))
                .map(|spare| spare.gone),
        );
        for gone in gone {
            gone.cancelled().await;
        }
    }
}

impl Reservation {
    pub fn without_spare(id: SandboxId) -> Self {
        Self { id, kind: None, spare: None }
    }

    pub fn has_spare(&self) -> bool {
        self.spare.is_some()
    }

    /// Returns the spare. A spare that is still starting is waited for, since no other machine could be ready sooner.
    pub async fn pick_up(&mut self) -> Option<WarmMachine> {
        let (pickup, warm) = oneshot::channel();
        self.spare.take()?.call.send(pickup).ok()?;
        warm.await.ok()
    }
}

impl WarmMachine {
    /// Returns the runtime that was chosen as the machine started, which spares the `create` its questions to an engine. Where a stronger
    /// runtime may have become ready since, or the config may name another cluster, there is none.
    pub fn chosen(&self) -> Option<Chosen> {
        let Chosen { runtime, warning } = &self.chosen;
        (runtime.name().isolation() > Isolation::SharedKernel && warning.is_none())
            .then(|| self.chosen.clone())
    }

    /// Hands the machine over. Returns `None` if the runtime or the template has changed meanwhile, or the machine has ended or cannot take this workspace.
    pub fn fit(
        self,
        ResolvedSpec { runtime, template, workdir, .. }: &ResolvedSpec,
        workspace_mount: WorkspaceMount<'_>,
    ) -> Option<(Started<GuestClient>, CertificateAuthority)> {
        let fits = self.chosen.runtime.fingerprint() == runtime.fingerprint()
            && self.fingerprint == template.fingerprint()
            && self.started.machine.machine().exit_cause().is_none()
            && matches!(workspace_mount, WorkspaceMount::Empty)
            && !(workdir.is_some() && runtime.mounts_workdir());
        fits.then_some((self.started, self.authority))
    }
}

async fn warm_up(chosen: Chosen, spec: Arc<ResolvedSpec>, id: &SandboxId) -> Result<WarmMachine> {
    let fingerprint = spec.template.fingerprint();
    let started = chosen
        .runtime
        .start(&spec.machine_spec(id))
        .await?
        .map(|machine| GuestClient::new(machine, spec.limits));
    // The command dials the machine, and has its kernel load the shell.
    started.machine.run_internal(":", "/", Vec::new()).await?;
    Ok(WarmMachine { chosen, _spec: spec, fingerprint, authority: CertificateAuthority::new(id)?, started })
}

/// Starts a spare, and holds it until it is picked up or has been idle for too long. If its start fails, the next `create` meets the fault itself, and tells of it.
async fn hold(
    start: impl Future<Output = Result<WarmMachine>>,
    mut called: oneshot::Receiver<Pickup>,
    idle: Duration,
) {
    let Ok(early) = timeout(REFILL_DELAY, &mut called).await.ok().transpose() else { return };
    let Ok(warm) = start.await else { return };
    let pickup = match early {
        Some(pickup) => Some(pickup),
        None => tokio::select! {
            biased;
            () = warm.started.machine.machine().ended() => None,
            pickup = called => pickup.ok(),
            () = sleep(idle) => None,
        },
    };
    let unwanted = match pickup {
        Some(pickup) => pickup.send(warm).err(),
        None => Some(warm),
    };
    if let Some(WarmMachine { started: Started { machine: guest, .. }, .. }) = unwanted {
        guest.machine().kill();
        guest.machine().ended().await;
    }
}
