//! Letting a later daemon take over a sandbox whose machine outlives this one, with its commands still running.
//!
//! A checkpoint in the store says what the sandbox is. If it is not persistent, that has no files, and goes with the
//! machine. A file for each machine says where that is, and which commands it runs. The later daemon takes over at
//! the first call that names the sandbox, since only a caller brings a policy and secrets.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::capture::{self, Depth};
use super::guest::{self, Guest};
use super::lasting;
use super::processes::Saved;
use super::sandbox::Sandbox;
use super::stack::Plans;
use super::{Context, Service};
use crate::api::audit::Event;
use crate::api::{EnforcedLimits, Error, Isolation, Limits, Name, Result, SandboxId, SandboxInfo, Signal};
use crate::runtime::{Berth, Started};
use crate::store::Store;
use crate::threads::{blocking, lock};
use crate::wire::{Reply, Request};

/// Far more than a guest is ever left with.
const MAX_ROLL: usize = 4096;

/// What a machine's file holds. It is a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct Knot {
    id: SandboxId,
    /// The sandbox itself, or else the one that it runs this service for.
    head: SandboxId,
    service: Option<Name>,
    berth: Berth,
    isolation: Isolation,
    processes: Saved,
    written_at: SystemTime,
}

pub struct Tethers {
    folder: PathBuf,
    store: Arc<Store>,
    /// An earlier daemon's, which this one has not taken over.
    left: Mutex<Vec<Knot>>,
}

/// One sandbox's.
pub struct Tether {
    all: Arc<Tethers>,
    service: Option<Name>,
    /// Held while its file is written. False once that is gone for good.
    holds: Mutex<bool>,
}

/// A machine that has been taken over.
pub struct Adopted {
    pub id: SandboxId,
    pub started: Started<Guest>,
    pub processes: Saved,
}

impl Tethers {
    /// Removes the files of all but these sandboxes and their services.
    pub fn open(folder: PathBuf, store: Arc<Store>, known: &[SandboxId]) -> Self {
        let read = |file: fs::DirEntry| {
            let knot = fs::read(file.path()).ok().and_then(|json| serde_json::from_slice::<Knot>(&json).ok());
            knot.filter(|knot| known.contains(&knot.head))
                .or_else(|| fs::remove_file(file.path()).ok().and(None))
        };
        let left = fs::read_dir(&folder).into_iter().flatten().flatten().filter_map(read).collect();
        Self { folder, store, left: Mutex::new(left) }
    }

    pub fn berths(&self) -> Vec<Berth> {
        lock(&self.left).iter().map(|knot| knot.berth.clone()).collect()
    }

    pub fn tie(self: &Arc<Self>, service: Option<Name>) -> Tether {
        Tether { all: self.clone(), service, holds: Mutex::new(true) }
    }

    fn file_of(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }

    fn find<T>(&self, head: &SandboxId, service: Option<&Name>, read: impl FnOnce(&Knot) -> T) -> Option<T> {
        lock(&self.left).iter().find(|knot| knot.head == *head && knot.service.as_ref() == service).map(read)
    }

    fn berth_of(&self, head: &SandboxId) -> Option<Berth> {
        self.find(head, None, |knot| knot.berth.clone())
    }

    fn take(&self, is_meant: impl Fn(&Knot) -> bool) -> Vec<Knot> {
        lock(&self.left).extract_if(.., |knot| is_meant(knot)).collect()
    }
}

impl Tether {
    fn write(&self, sandbox: &Sandbox) -> std::io::Result<()> {
        let (holds, info) = (lock(&self.holds), &sandbox.info);
        let Some(berth) = sandbox.guest.machine().berth().filter(|_| *holds) else { return Ok(()) };
        let knot = Knot {
            id: info.sandbox_id.clone(),
            head: info.service_of.as_ref().unwrap_or(&info.sandbox_id).clone(),
            service: self.service.clone(),
            berth,
            isolation: info.isolation,
            processes: sandbox.processes.save(),
            written_at: SystemTime::now(),
        };
        let file = self.all.file_of(&knot.id);
        let draft = file.with_extension("new");
        fs::create_dir_all(&self.all.folder)?;
        fs::write(&draft, serde_json::to_vec(&knot)?).and_then(|()| fs::rename(draft, file))
    }

    /// For when its machine has ended.
    pub async fn let_go(&self, sandbox: &Sandbox) {
        *lock(&self.holds) = false;
        let _ = fs::remove_file(self.all.file_of(sandbox.id()));
        if is_transient_head(sandbox) {
            let (store, id) = (self.all.store.clone(), sandbox.id().clone());
            let _ = blocking(move || lasting::forget(&store, &id, None)).await;
        }
    }
}

fn is_transient_head(sandbox: &Sandbox) -> bool {
    sandbox.origin.lasting.is_none() && sandbox.info.service_of.is_none()
}

/// For a new sandbox, and for when a command outlives its call or then ends.
pub fn note_processes(sandbox: &Sandbox) {
    if let Some(Err(error)) = sandbox.origin.tether.as_ref().map(|tether| tether.write(sandbox)) {
        sandbox.remark(format!("its commands would not outlive the daemon: {error}"));
    }
}

/// Makes or renews the checkpoint of a sandbox that has none otherwise.
pub async fn record(sandbox: &Sandbox, is_first: bool) -> Result<()> {
    let Some(tether) = sandbox.origin.tether.as_ref().filter(|_| is_transient_head(sandbox)) else {
        return Ok(());
    };
    if is_first {
        return lasting::save(&tether.all.store, sandbox, Depth::WithoutFiles).await;
    } else if capture::lags(sandbox).await {
        lasting::save(&tether.all.store, sandbox, Depth::WithoutFiles).await?;
        let store = tether.all.store.clone();
        blocking(move || Ok(store.remove_replaced()?)).await?;
    }
    Ok(())
}

impl Service {
    /// Whether an earlier daemon has left a machine for this sandbox that may still run.
    pub(super) fn awaits_adoption(&self, id: &SandboxId) -> bool {
        self.tethers.berth_of(id).is_some_and(|berth| self.runtimes.may_have(&berth))
    }

    /// The machine of a sandbox, or of one of its services. `None` if there is none to be had. Until
    /// [`Self::complete_adoption`], any failure leaves it running for another try.
    pub(super) async fn adopt(
        &self,
        context: &Context,
        (head, service): (&SandboxId, Option<&Name>),
        limits: Limits,
    ) -> Result<Option<Adopted>> {
        let Some(Knot { id, berth, isolation, mut processes, written_at, .. }) =
            self.tethers.find(head, service, Knot::clone)
        else {
            return Ok(None);
        };
        if isolation < context.policy.floor && self.runtimes.may_have(&berth) {
            let floor = context.policy.floor;
            return Err(Error::denied(format!(
                "it has {isolation} isolation, and the user now requires {floor}. Destroy it"
            )));
        }
        let Some(guest) = self.runtimes.adopt(&berth).await?.map(Guest::new) else { return Ok(None) };
        guest.ask(&Request::Pause(false)).await?;
        let found = match guest.ask(&Request::Roll).await? {
            Reply::Roll(found) if found.len() <= MAX_ROLL => found,
            _ => return Err(guest::confused()),
        };
        // Any of these that runs was in the care of a call, and a call that is cut off kills its command.
        let strangers = processes.catch_up(written_at.elapsed().unwrap_or_default(), found);
        for &pid in &strangers {
            let watched = guest.report(Request::Watch {
                pid,
                from: crate::wire::Offsets::END,
                wait: Default::default(),
            });
            if watched.await.is_ok_and(|report| report.exit_code.is_none()) {
                guest.ask(&Request::Signal { pid, signal: Signal::KILL.number() }).await?;
            }
        }
        guest.ask(&Request::Forget(strangers)).await?;
        // Only `create` tells of limits and ports.
        let limits = EnforcedLimits {
            cpus: None,
            memory_mb: None,
            disk_mb: None,
            pids: None,
            ttl_seconds: limits.ttl_seconds,
        };
        let started =
            Started { machine: guest, isolation, limits, reserves_ports: true, warnings: Vec::new() };
        Ok(Some(Adopted { id, started, processes }))
    }

    /// Whether those of its services that still run can be adopted. Once the sandbox itself is, one that fails is lost.
    pub(super) async fn try_services(
        &self,
        context: &Context,
        head: &SandboxId,
        plans: &Plans,
        limits: Limits,
    ) -> Result<()> {
        for service in plans.keys() {
            self.adopt(context, (head, Some(service)), limits).await?;
        }
        Ok(())
    }

    /// From here on the machine ends with its sandbox.
    pub(super) fn complete_adoption(&self, id: &SandboxId) {
        self.tethers.take(|knot| knot.id == *id).iter().for_each(|knot| self.runtimes.release(&knot.berth));
    }

    /// Ends whatever machines of this sandbox and its services have not been taken over.
    pub(super) fn abandon(&self, head: &SandboxId) {
        for Knot { id, berth, .. } in self.tethers.take(|knot| knot.head == *head) {
            self.runtimes.release(&berth);
            let _ = fs::remove_file(self.tethers.file_of(&id));
        }
    }

    /// For one that is not persistent, and no longer runs. If no daemon saw it end, that is put on record.
    pub(super) fn mourn(&self, SandboxInfo { sandbox_id, project, workspace, .. }: &SandboxInfo) {
        if self.tethers.berth_of(sandbox_id).is_none() {
            return;
        }
        let cause = "its pod ended after a restart of the daemon, before any call had named it";
        let lost = workspace.as_ref().map(|_| Event::Lost { cause: cause.into() });
        for event in lost.into_iter().chain([Event::Ended { cause: cause.into(), recording: None }]) {
            self.gate.ledger.note_unasked(project, sandbox_id, event);
        }
    }
}
