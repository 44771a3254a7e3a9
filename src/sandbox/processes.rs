//! The host's own record of a sandbox's commands.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::api::{self, Error, Language, Name, ProcessId, ProcessInfo, Result};
use crate::guest_client::MAX_LISTED_PORTS;
use crate::util::{lock, millis};
use crate::wire::Offsets;

const MAX_RUNNING: usize = 128;
/// Finished commands that are remembered. When there are twice as many the oldest go, in one request,
/// and those whose end has been reported go first.
const REMEMBERED: usize = 48;

#[derive(Default)]
pub struct ProcessTable(Mutex<Table>);

#[derive(Default)]
struct Table {
    last_id: u32,
    by_id: BTreeMap<ProcessId, Arc<Process>>,
    listening: Vec<u16>,
}

/// What a process is for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum ProcessRole {
    Command,
    /// A command that has a terminal.
    Terminal,
    Interpreter(Language),
    Service(Name),
}

pub struct Process {
    pub id: ProcessId,
    pub role: ProcessRole,
    /// The number of the command's record in the audit log.
    pub call: u64,
    command: String,
    /// How many of the sandbox's requests had been the user's to decide when the command began.
    pub approvals_met_before: u64,
    started: Instant,
    pub deadline: Instant,
    exit: watch::Sender<Option<(i32, Instant)>>,
    ending: Mutex<()>,
    pub timed_out: AtomicBool,
    /// The command is killed if the call that started it is cancelled.
    pub dies_with_call: AtomicBool,
    /// A caller has been told of its end.
    pub reported: AtomicBool,
    /// How far callers have read. Held during a read, so that no output is given out twice.
    pub read_to: tokio::sync::Mutex<Offsets>,
}

/// The commands of a saved machine, or of a machine that outlives its daemon. It is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedProcesses {
    last_id: u32,
    processes: Vec<SavedProcess>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedProcess {
    info: ProcessInfo,
    role: ProcessRole,
    call: u64,
    /// The time until the command's deadline.
    left_ms: u64,
}

impl SavedProcesses {
    /// Brings the list up to date for a machine that has run on for `time`, and now has the processes `found`. Returns
    /// those of `found` that the list does not have.
    pub fn catch_up(&mut self, time: Duration, mut found: Vec<u32>) -> Vec<u32> {
        self.last_id = found.iter().fold(self.last_id, |last, &id| last.max(id.min(u32::MAX / 2)));
        self.processes.retain(|process| found.contains(&process.info.process_id.0));
        for SavedProcess { info, left_ms, .. } in
            self.processes.iter_mut().filter(|process| process.info.running)
        {
            info.duration_ms += millis(time);
            *left_ms = left_ms.saturating_sub(millis(time));
        }
        found.retain(|&id| self.processes.iter().all(|process| process.info.process_id.0 != id));
        found
    }
}

impl ProcessTable {
    /// Adds a command that dies with its call. Also returns the finished commands that were dropped to make room.
    pub fn add(
        &self,
        role: ProcessRole,
        call: u64,
        command: &str,
        timeout: Duration,
        approvals_met_before: u64,
    ) -> Result<(Arc<Process>, Vec<u32>)> {
        let mut table = lock(&self.0);
        if table.by_id.values().filter(|process| process.is_running()).count() >= MAX_RUNNING {
            return Err(Error::limit(format!(
                "{MAX_RUNNING} commands are running in this sandbox, which is the most. Signal some"
            )));
        }
        let evicted = table.evict();
        table.last_id += 1;
        let process = Arc::new(Process {
            approvals_met_before,
            dies_with_call: true.into(),
            ..Process::new(
                ProcessId(table.last_id),
                role,
                call,
                api::abridged(command, 200).into_owned(),
                timeout,
            )
        });
        table.by_id.insert(process.id, process.clone());
        Ok((process, evicted))
    }

    pub fn remove(&self, id: ProcessId) {
        lock(&self.0).by_id.remove(&id);
    }

    /// Takes over saved commands, each with the time that it had left and all its output unread. Returns those that run.
    pub fn restore(&self, saved: SavedProcesses) -> Vec<Arc<Process>> {
        let mut table = lock(&self.0);
        let now = Instant::now();
        table.last_id = saved.last_id;
        for SavedProcess { info, role, call, left_ms } in saved.processes {
            let process = Process {
                started: now.checked_sub(Duration::from_millis(info.duration_ms)).unwrap_or(now),
                exit: watch::Sender::new(info.exit_code.map(|code| (code, now))),
                timed_out: info.timed_out.into(),
                ..Process::new(info.process_id, role, call, info.command, Duration::from_millis(left_ms))
            };
            table.by_id.insert(process.id, Arc::new(process));
        }
        table.by_id.values().filter(|process| process.is_running()).cloned().collect()
    }

    pub fn get(&self, id: ProcessId) -> Result<Arc<Process>> {
        let found = lock(&self.0).by_id.get(&id).cloned();
        found.ok_or_else(|| {
            Error::not_found(format!(
                "this sandbox has no process {id}, or it ended long ago. Use the action `list`"
            ))
        })
    }

    pub fn latest(&self, role: &ProcessRole) -> Option<Arc<Process>> {
        lock(&self.0).by_id.values().rfind(|process| process.role == *role).cloned()
    }

    /// Returns those of the listening ports that no caller has been told of.
    pub fn newly_listening(&self, mut ports: Vec<u16>) -> Vec<u16> {
        ports.truncate(MAX_LISTED_PORTS);
        let known = std::mem::replace(&mut lock(&self.0).listening, ports.clone());
        ports.retain(|port| !known.contains(port));
        ports
    }

    pub fn has_running(&self) -> bool {
        lock(&self.0).by_id.values().any(|process| process.is_running())
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        lock(&self.0).by_id.values().map(|process| process.describe()).collect()
    }

    pub fn save(&self) -> SavedProcesses {
        self.save_those(|_| true)
    }

    /// Saves the commands that have outlived their calls.
    pub fn save_detached(&self) -> SavedProcesses {
        self.save_those(|process| !process.dies_with_call.load(Ordering::Relaxed))
    }

    fn save_those(&self, is_meant: fn(&Process) -> bool) -> SavedProcesses {
        let save = |process: &Arc<Process>| SavedProcess {
            info: process.describe(),
            role: process.role.clone(),
            call: process.call,
            left_ms: millis(process.deadline - Instant::now()),
        };
        let table = lock(&self.0);
        let processes = table.by_id.values().filter(|process| is_meant(process)).map(save).collect();
        SavedProcesses { last_id: table.last_id, processes }
    }
}

impl Table {
    fn evict(&mut self) -> Vec<u32> {
        let mut finished: Vec<_> =
            self.by_id.values().filter(|process| !process.is_running()).cloned().collect();
        if finished.len() < 2 * REMEMBERED {
            return Vec::new();
        }
        finished.sort_by_key(|process| {
            (!process.reported.load(Ordering::Relaxed), process.exit.borrow().map(|(_, at)| at))
        });
        finished.truncate(finished.len() - REMEMBERED);
        finished
            .iter()
            .filter_map(|process| self.by_id.remove(&process.id))
            .map(|process| process.id.0)
            .collect()
    }
}

impl Process {
    fn new(id: ProcessId, role: ProcessRole, call: u64, command: String, timeout: Duration) -> Self {
        Self {
            id,
            role,
            call,
            command,
            approvals_met_before: 0,
            ending: Mutex::default(),
            started: Instant::now(),
            deadline: Instant::now() + timeout,
            exit: watch::Sender::new(None),
            timed_out: AtomicBool::new(false),
            dies_with_call: AtomicBool::new(false),
            reported: AtomicBool::new(false),
            read_to: tokio::sync::Mutex::default(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    pub async fn ended(&self) {
        // The process owns the sender, so the channel cannot close.
        self.exit.subscribe().wait_for(Option::is_some).await.ok();
    }

    /// Marks the process as ended, unless it has ended already. `record` runs first, and a second caller waits for it.
    pub fn finish(&self, exit_code: i32, record: impl FnOnce()) {
        let _only_caller = lock(&self.ending);
        if self.is_running() {
            record();
            self.exit.send_replace(Some((exit_code, Instant::now())));
        }
    }

    pub fn describe(&self) -> ProcessInfo {
        let exit = *self.exit.borrow();
        ProcessInfo {
            process_id: self.id,
            command: self.command.clone(),
            service: if let ProcessRole::Service(name) = &self.role { Some(name.clone()) } else { None },
            running: exit.is_none(),
            exit_code: exit.map(|(code, _)| code),
            timed_out: self.timed_out.load(Ordering::Relaxed),
            duration_ms: millis(exit.map_or_else(Instant::now, |(_, at)| at) - self.started),
        }
    }
}
