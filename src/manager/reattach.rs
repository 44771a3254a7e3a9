//! Lets a later daemon take over a sandbox whose machine outlives this daemon, with its commands still running.
//!
//! A checkpoint in the store says what the sandbox is. If the sandbox is not persistent, that checkpoint has no files, and goes
//! with the machine. A reattach record for each machine says where the machine is, and which commands it runs. The later daemon
//! reattaches at the first call that names the sandbox, since only a caller brings a policy and secrets.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{fs, io};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::api::{EnforcedLimits, Error, Isolation, Limits, Name, Result, SandboxId, Signal};
use crate::guest_client::{self, GuestClient, REPLY_TIMEOUT};
use crate::policy::Policy;
use crate::runtime::{MachineAddress, Runtimes, Started};
use crate::sandbox::{Sandbox, SavedProcesses};
use crate::util::{atomic_file, lock};
use crate::wire::{Offsets, Pid, Wait};

const ASKED_AT_ONCE: usize = 32;

/// What a machine's file holds. It is a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct ReattachRecord {
    id: SandboxId,
    /// The sandbox itself, or else the sandbox that it runs this service for.
    head: SandboxId,
    service: Option<Name>,
    #[serde(rename = "berth")]
    address: MachineAddress,
    isolation: Isolation,
    processes: SavedProcesses,
    written_at: SystemTime,
}

/// The machines that an earlier daemon left, and that this daemon has not taken over.
pub struct DetachedMachines {
    folder: PathBuf,
    runtimes: Arc<dyn Runtimes>,
    records: Mutex<Vec<ReattachRecord>>,
    /// The sandboxes whose records could not be read, and whose machines are therefore deleted as leftovers.
    damaged: Vec<SandboxId>,
}

/// The file with the reattach record of a sandbox that runs.
pub struct ReattachFile {
    service: Option<Name>,
    /// This is locked while the file is written, and is `None` once the file is gone for good.
    path: Mutex<Option<PathBuf>>,
}

/// A machine that has been taken over.
pub struct Reattached {
    pub id: SandboxId,
    pub started: Started<GuestClient>,
    pub processes: SavedProcesses,
}

impl DetachedMachines {
    /// Removes the records of all but these sandboxes and their services.
    pub fn open(folder: PathBuf, runtimes: Arc<dyn Runtimes>, known: &[SandboxId]) -> Self {
        let mut records = Vec::new();
        let mut damaged = Vec::new();
        for file in fs::read_dir(&folder).into_iter().flatten().flatten().map(|file| file.path()) {
            match fs::read(&file).ok().and_then(|json| serde_json::from_slice::<ReattachRecord>(&json).ok()) {
                Some(record) if known.contains(&record.head) && file.ends_with(file_name(&record.id)) => {
                    records.push(record)
                }
                _ => {
                    damaged.extend(known.iter().find(|id| file.ends_with(file_name(id))).cloned());
                    remove_record(&file);
                }
            }
        }
        Self { folder, runtimes, records: Mutex::new(records), damaged }
    }

    pub fn addresses(&self) -> Vec<MachineAddress> {
        lock(&self.records).iter().map(|record| record.address.clone()).collect()
    }

    /// Returns the file for a sandbox of this daemon's. Nothing is written yet.
    pub fn file_for(&self, id: &SandboxId, service: Option<Name>) -> ReattachFile {
        ReattachFile { service, path: Mutex::new(Some(self.folder.join(file_name(id)))) }
    }

    fn find(&self, head: &SandboxId, service: Option<&Name>) -> Option<ReattachRecord> {
        lock(&self.records)
            .iter()
            .find(|record| record.head == *head && record.service.as_ref() == service)
            .cloned()
    }

    /// Returns whether an earlier daemon has left a machine for this sandbox that may still run.
    pub fn may_run(&self, id: &SandboxId) -> bool {
        self.find(id, None).is_some_and(|record| self.runtimes.may_have(&record.address))
    }

    /// Returns why a sandbox that no longer runs has ended, if no daemon saw its end.
    pub fn unseen_end_of(&self, id: &SandboxId) -> Option<&'static str> {
        match self.find(id, None) {
            Some(_) => Some("its pod ended after a restart of the daemon, before any call had named it"),
            None => self.damaged.contains(id).then_some("the daemon's note of its pod was damaged"),
        }
    }

    /// Takes over the machine of a sandbox, or of one of its services, if there is one to be had. Until
    /// [`Self::complete`], any failure leaves the machine running for another try.
    pub async fn reattach(
        &self,
        policy: &Policy,
        head: &SandboxId,
        service: Option<&Name>,
        limits: Limits,
    ) -> Result<Option<Reattached>> {
        let Some(ReattachRecord { id, address, isolation, mut processes, written_at, .. }) =
            self.find(head, service)
        else {
            return Ok(None);
        };
        let required = policy.min_isolation;
        if isolation < required && self.runtimes.may_have(&address) {
            return Err(Error::denied(format!(
                "it has {isolation} isolation, and the user now requires {required}. Destroy it"
            )));
        }
        let Some(machine) = self.runtimes.reattach(&address).await? else { return Ok(None) };
        let guest = GuestClient::new(machine, limits);
        guest.resume().await?;
        let found = guest.processes().await?;
        let unrecorded = processes.catch_up(written_at.elapsed().unwrap_or_default(), found);
        guest_client::with_timeout(REPLY_TIMEOUT, kill_unrecorded(&guest, unrecorded)).await?;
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
        Ok(Some(Reattached { id, started, processes }))
    }

    /// Completes a reattachment. From here on the machine ends with its sandbox.
    pub fn complete(&self, id: &SandboxId) {
        self.release(|record| record.id == *id);
    }

    /// Ends whatever machines of this sandbox and its services have not been taken over.
    pub fn abandon(&self, head: &SandboxId) {
        for record in self.release(|record| record.head == *head) {
            remove_record(&self.folder.join(file_name(&record.id)));
        }
    }

    fn release(&self, is_meant: impl Fn(&ReattachRecord) -> bool) -> Vec<ReattachRecord> {
        let released = Vec::from_iter(lock(&self.records).extract_if(.., |record| is_meant(record)));
        for record in &released {
            self.runtimes.release(&record.address);
        }
        released
    }
}

fn file_name(id: &SandboxId) -> String {
    format!("{id}.json")
}

/// A record that stays is removed by the next daemon, which finds no checkpoint for it.
fn remove_record(file: &Path) {
    fs::remove_file(file).ok();
}

impl ReattachFile {
    /// Writes the record anew. It blocks, so that no call can be cancelled or answered before the file is whole.
    pub fn update(&self, sandbox: &Sandbox) {
        if let Err(error) = tokio::task::block_in_place(|| self.write(sandbox)) {
            sandbox.add_note(format!("its commands would not outlive the daemon: {error}"));
        }
    }

    fn write(&self, sandbox: &Sandbox) -> io::Result<()> {
        let path = lock(&self.path);
        let Some((path, address)) = path.as_ref().zip(sandbox.guest.machine().address()) else {
            return Ok(());
        };
        let info = &sandbox.info;
        let record = ReattachRecord {
            id: info.sandbox_id.clone(),
            head: info.service_of.as_ref().unwrap_or(&info.sandbox_id).clone(),
            service: self.service.clone(),
            address,
            isolation: info.isolation,
            processes: sandbox.processes.save_detached(),
            written_at: SystemTime::now(),
        };
        atomic_file::write(path, &serde_json::to_vec(&record)?)
    }

    /// Removes the record, once the machine has ended.
    pub fn delete(&self) {
        if let Some(path) = lock(&self.path).take() {
            remove_record(&path);
        }
    }
}

/// Kills commands that no record has. Each belonged to a call, and a call that is cut off kills its command.
async fn kill_unrecorded(guest: &GuestClient, pids: Vec<Pid>) -> Result<()> {
    let kill = |pid| async move {
        if guest
            .watch(pid, Offsets::END, Wait::default())
            .await
            .is_ok_and(|report| report.exit_code.is_none())
        {
            guest.signal(pid, Signal::KILL).await?;
        }
        Result::Ok(())
    };
    stream::iter(pids.clone()).map(Ok).try_for_each_concurrent(ASKED_AT_ONCE, kill).await?;
    guest.forget(pids).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_of_the_first_version_opens() {
        crate::assert_opens::<super::ReattachRecord>(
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
