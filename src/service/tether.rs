//! Letting a later daemon take over a sandbox whose machine outlives this one, with its commands still running.
//!
//! A checkpoint in the store says what the sandbox is. If it is not persistent, that has no files, and goes with the
//! machine. A file for each machine says where that is, and which commands it runs. The later daemon takes over at
//! the first call that names the sandbox, since only a caller brings a policy and secrets.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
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
use crate::util::{blocking, lock};
use crate::wire::{Offsets, Pid, Reply, Request, Wait};

/// Far more than a guest is ever left with.
const MAX_ROLL: usize = 4096;
const ASKED_AT_ONCE: usize = 32;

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
    /// Those whose files could not be read, and whose machines are therefore deleted as leftovers.
    damaged: Vec<SandboxId>,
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
        let (mut left, mut damaged) = (Vec::new(), Vec::new());
        for file in fs::read_dir(&folder).into_iter().flatten().flatten().map(|file| file.path()) {
            match fs::read(&file).ok().and_then(|json| serde_json::from_slice::<Knot>(&json).ok()) {
                Some(knot) if known.contains(&knot.head) && file.ends_with(file_name(&knot.id)) => {
                    left.push(knot)
                }
                _ => {
                    damaged.extend(known.iter().find(|id| file.ends_with(file_name(id))).cloned());
                    let _ = fs::remove_file(file);
                }
            }
        }
        Self { folder, store, left: Mutex::new(left), damaged }
    }

    pub fn berths(&self) -> Vec<Berth> {
        lock(&self.left).iter().map(|knot| knot.berth.clone()).collect()
    }

    pub fn tie(self: &Arc<Self>, service: Option<Name>) -> Tether {
        Tether { all: self.clone(), service, holds: Mutex::new(true) }
    }

    fn file_of(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(file_name(id))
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

fn file_name(id: &SandboxId) -> String {
    format!("{id}.json")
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
            processes: sandbox.processes.save_released(),
            written_at: SystemTime::now(),
        };
        fs::create_dir_all(&self.all.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.all.folder)?;
        draft.write_all(&serde_json::to_vec(&knot)?)?;
        // The machine outlives a power cut here, so its file must too.
        draft.as_file().sync_all()?;
        draft.persist(self.all.file_of(&knot.id))?;
        fs::File::open(&self.all.folder)?.sync_all()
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

/// For a new sandbox, and for when a command outlives its call or then ends. It blocks, so that no call can be
/// cancelled or answered before the file is whole.
pub fn note_processes(sandbox: &Sandbox) {
    if let Some(tether) = &sandbox.origin.tether
        && let Err(error) = tokio::task::block_in_place(|| tether.write(sandbox))
    {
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

/// Any of these that runs was in the care of a call, and a call that is cut off kills its command.
async fn dismiss(guest: &Guest, strangers: Vec<Pid>) -> Result<()> {
    let kill = |pid| async move {
        let watched = guest.report(Request::Watch { pid, from: Offsets::END, wait: Wait::default() }).await;
        if watched.is_ok_and(|report| report.exit_code.is_none()) {
            guest.ask(&Request::Signal { pid, signal: Signal::KILL.number() }).await?;
        }
        Result::Ok(())
    };
    stream::iter(strangers.clone()).map(Ok).try_for_each_concurrent(ASKED_AT_ONCE, kill).await?;
    guest.ask(&Request::Forget(strangers)).await.map(drop)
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
        let strangers = processes.catch_up(written_at.elapsed().unwrap_or_default(), found);
        guest::within(guest::PATIENCE, dismiss(&guest, strangers)).await?;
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

    /// Those of its services that still run. It comes before the sandbox's own adoption is complete, because after
    /// that a service that fails is lost.
    pub(super) async fn adopt_services(
        &self,
        context: &Context,
        head: &SandboxId,
        plans: &Plans,
        limits: Limits,
    ) -> Result<BTreeMap<Name, Adopted>> {
        let mut all = BTreeMap::new();
        for service in plans.keys() {
            let adopted = self.adopt(context, (head, Some(service)), limits).await?;
            all.extend(adopted.map(|adopted| (service.clone(), adopted)));
        }
        Ok(all)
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
        let cause = match self.tethers.berth_of(sandbox_id) {
            Some(_) => "its pod ended after a restart of the daemon, before any call had named it",
            None if self.tethers.damaged.contains(sandbox_id) => "the daemon's note of its pod was damaged",
            None => return,
        };
        let lost = workspace.as_ref().map(|_| Event::Lost { cause: cause.into() });
        for event in lost.into_iter().chain([Event::Ended { cause: cause.into(), recording: None }]) {
            self.gate.ledger.note_unasked(project, sandbox_id, event);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_of_the_first_version_opens() {
        crate::assert_opens::<super::Knot>(
            r#"{"id": "sb_954048a7cdb3", "head": "sb_c70eb740b971", "service": "web", "isolation": "shared-kernel",
            "berth": {"cluster": "68cbd66568784d27", "pod": "fumehood-sb-954048a7cdb3", "uid": "71234bc2"},
            "written_at": {"secs_since_epoch": 1798576364, "nanos_since_epoch": 968518853},
            "processes": {"last_id": 4, "processes": [
                {"role": {"Service": "web"}, "call": 4, "left_ms": 630719999996, "info": {"process_id": "p1",
                    "command": "serve", "service": "web", "running": true, "timed_out": false, "duration_ms": 3}},
                {"role": "Command", "call": 7, "left_ms": 599739, "info": {"process_id": "p2",
                    "command": "true", "running": false, "exit_code": 0, "timed_out": false, "duration_ms": 4}},
                {"role": {"Interpreter": "python"}, "call": 13, "left_ms": 630719999800, "info": {"process_id": "p3",
                    "command": "run_code's python", "running": true, "timed_out": false, "duration_ms": 199}},
                {"role": "Terminal", "call": 17, "left_ms": 599948, "info": {"process_id": "p4",
                    "command": "top", "running": true, "timed_out": false, "duration_ms": 51}}
            ]}}"#,
        );
    }
}
