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

use super::boot::Blueprint;
use super::guest::Guest;
use super::lookup::Named;
use super::session::SessionId;
use super::{Context, Service, forks, plan};
use crate::api::{Isolation, Limits, Result, RuntimeChoice, SandboxId, WorkspaceMode};
use crate::egress::Authority;
use crate::gate::Launch;
use crate::image::{Likeness, Source, Template};
use crate::runtime::{Chosen, Seat, Started, Wish};
use crate::util::lock;

/// The kinds that have spares at once. The one that was asked for longest ago makes way.
const KINDS: usize = 4;
/// Before a refill, so that the new sandbox's first command has the CPU.
const REST: Duration = Duration::from_millis(100);

/// The latest kind is last.
#[derive(Default)]
pub struct Pool(Mutex<Vec<(Kind, Vec<Spare>)>>);

/// All that is known before the gate of which machine a `create` needs.
#[derive(Clone, PartialEq)]
struct Kind {
    /// These two lead to the runtimes and the images.
    home: PathBuf,
    variables: BTreeMap<String, String>,
    template: String,
    wish: Wish,
    limits: Limits,
}

/// Dropping it gives the machine up.
struct Spare {
    id: SandboxId,
    owner: SessionId,
    call: oneshot::Sender<Pickup>,
    gone: CancellationToken,
}

type Pickup = oneshot::Sender<Warm>;

pub struct Warm {
    chosen: Chosen,
    /// Held, so that its image's layers stay.
    _blueprint: Arc<Blueprint>,
    likeness: Likeness,
    authority: Authority,
    started: Started<Guest>,
}

/// A `create`'s id, which is that of its spare if it has one.
pub struct Claim {
    pub id: SandboxId,
    kind: Option<Kind>,
    spare: Option<Spare>,
}

impl Kind {
    /// None for a caller that will not be back, or a machine that is made around its files.
    fn of(context: &Context, Launch { request, limits, folder, .. }: &Launch, named: &Named) -> Option<Self> {
        let wish = plan::wish(context, request);
        let is_embedded = named.recipe.source == Source::Host || wish.runtime == RuntimeChoice::Embedded;
        let is_usual = request.persistent != Some(true)
            && !(is_embedded && folder.is_some())
            && request.workspace_mode.unwrap_or_default() == WorkspaceMode::Copy
            && !named.is_resumed
            && named.snapshot.as_ref().is_none_or(|record| record.info.size < forks::LARGE);
        let caller = context.caller();
        (is_usual && caller.door.is_agents()).then(|| Self {
            home: caller.home.clone(),
            variables: caller.variables.clone(),
            template: named.recipe.name.clone(),
            wish,
            limits: *limits,
        })
    }
}

impl Pool {
    pub fn claim(&self, context: &Context, launch: &Launch, named: &Named) -> Result<Claim> {
        let (kind, mut kinds) = (Kind::of(context, launch, named), lock(&self.0));
        let spare =
            kinds.iter_mut().find(|(known, _)| Some(known) == kind.as_ref()).and_then(|(_, spares)| {
                spares.retain(|spare| !spare.call.is_closed());
                (!spares.is_empty()).then(|| spares.remove(0))
            });
        let id = spare.as_ref().map_or_else(SandboxId::random, |spare| Ok(spare.id.clone()))?;
        Ok(Claim { id, kind, spare })
    }

    /// Gives up one client's spares, or else all, and waits until they are gone.
    pub async fn empty(&self, owner: Option<SessionId>) {
        let is_meant = |spare: &mut Spare| owner.is_none_or(|owner| owner == spare.owner);
        let gone = Vec::from_iter(
            lock(&self.0)
                .iter_mut()
                .flat_map(|(_, spares)| spares.extract_if(.., is_meant))
                .map(|spare| spare.gone),
        );
        for gone in gone {
            gone.cancelled().await;
        }
    }
}

impl Claim {
    pub fn has_spare(&self) -> bool {
        self.spare.is_some()
    }

    /// One that is still starting is waited for, since no other could be sooner.
    pub async fn pick_up(&mut self) -> Option<Warm> {
        let (pickup, warm) = oneshot::channel();
        self.spare.take()?.call.send(pickup).ok()?;
        warm.await.ok()
    }
}

impl Warm {
    /// The choice that was made as it started, which spares the `create` its questions to an engine. Where a stronger
    /// runtime may have become ready since, or the config may name another cluster, there is none.
    pub fn chosen(&self) -> Option<Chosen> {
        let Chosen { runtime, warning } = &self.chosen;
        (runtime.name().isolation() > Isolation::SharedKernel && warning.is_none())
            .then(|| self.chosen.clone())
    }

    /// None if the runtime or the template has changed meanwhile, or the machine has ended or cannot take this workspace.
    pub fn fit(
        self,
        Blueprint { runtime, template, workdir, .. }: &Blueprint,
        seat: Seat<'_>,
    ) -> Option<(Started<Guest>, Authority)> {
        let fits = self.chosen.runtime.likeness() == runtime.likeness()
            && self.likeness == template.likeness()
            && self.started.machine.machine().fate().is_none()
            && matches!(seat, Seat::Empty)
            && !(workdir.is_some() && runtime.mounts_workdir());
        fits.then_some((self.started, self.authority))
    }
}

impl Service {
    /// After a `create` that has succeeded with this claim.
    pub(super) fn refill(self: &Arc<Self>, context: &Context, claim: Claim, blueprint: &Arc<Blueprint>) {
        let is_made_around_project = blueprint.workdir.is_some() && blueprint.runtime.mounts_workdir();
        let Some(kind) = claim.kind.filter(|_| !is_made_around_project) else { return };
        let mut kinds = lock(&self.pool.0);
        kinds.iter_mut().for_each(|(_, spares)| spares.retain(|spare| !spare.call.is_closed()));
        let mut spares =
            Vec::from_iter(kinds.extract_if(.., |(known, _)| *known == kind).flat_map(|(_, spares)| spares));
        spares.truncate(context.policy.pool.size);
        while spares.len() < context.policy.pool.size {
            let Ok(id) = SandboxId::random() else { break };
            let ((call, called), gone) = (oneshot::channel(), CancellationToken::new());
            let (service, asker, blueprint) = (self.clone(), context.asker.clone(), blueprint.clone());
            let (own_id, wish, at_end) = (id.clone(), kind.wish, gone.clone().drop_guard());
            let start = async move {
                let is_host = matches!(blueprint.template, Template::Host(_));
                warm_up(service.runtimes.choose(&asker, wish, is_host).await?, blueprint, &own_id).await
            };
            let idle = context.policy.pool.idle;
            self.chores.spawn(async move {
                keep(Box::pin(start), called, idle).await;
                drop(at_end);
            });
            spares.push(Spare { id, owner: context.session.id, call, gone });
        }
        kinds.push((kind, spares));
        kinds.retain(|(_, spares)| !spares.is_empty());
        let excess = kinds.len().saturating_sub(KINDS);
        kinds.drain(..excess);
    }
}

async fn warm_up(chosen: Chosen, blueprint: Arc<Blueprint>, id: &SandboxId) -> Result<Warm> {
    let likeness = blueprint.template.likeness();
    let started = chosen.runtime.start(&blueprint.spec(id)).await?.map(Guest::new);
    // That dials it, and has its kernel load the shell.
    started.machine.run_aside(":", "/", Vec::new()).await?;
    Ok(Warm { chosen, _blueprint: blueprint, likeness, authority: Authority::new(id)?, started })
}

/// A spare's whole life. If its start fails, the next `create` meets the fault itself, and tells of it.
async fn keep(
    start: impl Future<Output = Result<Warm>>,
    mut called: oneshot::Receiver<Pickup>,
    idle: Duration,
) {
    let Ok(early) = timeout(REST, &mut called).await.ok().transpose() else { return };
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
    if let Some(Warm { started: Started { machine: guest, .. }, .. }) = unwanted {
        guest.machine().kill();
        guest.machine().ended().await;
    }
}
