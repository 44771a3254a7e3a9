//! The host's own record of a sandbox's commands, and the enforcement of their deadlines.
//!
//! The guest is asked to kill a command that is over its time. If it does not, the whole sandbox is
//! ended from outside.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::commands::NEVER_STARTED;
use super::guest::{self, PATIENCE};
use super::recording::Step;
use super::sandbox::Sandbox;
use super::tether;
use crate::api::{self, Code, Error, Language, Name, ProcessId, ProcessInfo, Result, Signal};
use crate::gate::Permit;
use crate::util::{self, lock};
use crate::wire::{Offsets, Report, Request, Wait};

const MAX_RUNNING: usize = 128;
/// Finished commands that are remembered. When there are twice as many the oldest go, in one request,
/// and those whose end has been reported go first.
const REMEMBERED: usize = 48;
const RETRY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Processes(Mutex<Table>);

#[derive(Default)]
struct Table {
    last_id: u32,
    by_id: BTreeMap<ProcessId, Arc<Process>>,
    listening: Vec<u16>,
}

/// What a process is for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Command,
    /// A command that has a terminal.
    Terminal,
    Interpreter(Language),
    Service(Name),
}

pub struct Process {
    pub id: ProcessId,
    pub role: Role,
    /// The number of its record in the audit log.
    pub call: u64,
    command: String,
    /// How many of its sandbox's attempts had been the user's to decide when it began.
    referred: u64,
    started: Instant,
    pub deadline: Instant,
    exit: watch::Sender<Option<(i32, Instant)>>,
    ending: Mutex<()>,
    timed_out: AtomicBool,
    /// A [`Charge`] has it.
    is_in_care: AtomicBool,
    /// A caller has been told of its end.
    pub reported: AtomicBool,
    /// How far callers have read. Held during a read, so that no output is given out twice.
    pub read_to: tokio::sync::Mutex<Offsets>,
}

/// The commands of a saved machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct Saved {
    last_id: u32,
    processes: Vec<SavedProcess>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedProcess {
    info: ProcessInfo,
    role: Role,
    call: u64,
    /// Until its deadline.
    left_ms: u64,
}

impl Saved {
    /// Makes them those of a machine that has run on for a time, and now has the processes `found`. Returns the
    /// ones among those that it knows nothing of.
    pub fn catch_up(&mut self, time: Duration, mut found: Vec<u32>) -> Vec<u32> {
        self.last_id = found.iter().fold(self.last_id, |last, &id| last.max(id.min(u32::MAX / 2)));
        self.processes.retain(|process| found.contains(&process.info.process_id.0));
        for SavedProcess { info, left_ms, .. } in
            self.processes.iter_mut().filter(|process| process.info.running)
        {
            (info.duration_ms, *left_ms) =
                (info.duration_ms + millis(time), left_ms.saturating_sub(millis(time)));
        }
        found.retain(|&id| self.processes.iter().all(|process| process.info.process_id.0 != id));
        found
    }

    /// Makes them a restored sandbox's, each with the time that it had left and all its output unread.
    pub fn hand_to(self, sandbox: &Arc<Sandbox>) {
        let (mut table, now) = (lock(&sandbox.processes.0), Instant::now());
        table.last_id = self.last_id;
        for SavedProcess { info, role, call, left_ms } in self.processes {
            let process = Arc::new(Process {
                started: now.checked_sub(Duration::from_millis(info.duration_ms)).unwrap_or(now),
                exit: watch::Sender::new(info.exit_code.map(|code| (code, now))),
                timed_out: info.timed_out.into(),
                ..Process::new(info.process_id, role, call, info.command, Duration::from_millis(left_ms))
            });
            table.by_id.insert(process.id, process.clone());
            if info.running {
                util::spawn(Job { sandbox: sandbox.clone(), process }.supervise());
            }
        }
    }
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Processes {
    pub fn get(&self, id: ProcessId) -> Result<Arc<Process>> {
        let found = lock(&self.0).by_id.get(&id).cloned();
        found.ok_or_else(|| {
            Error::not_found(format!(
                "this sandbox has no process {id}, or it ended long ago. Use the action `list`"
            ))
        })
    }

    pub fn latest(&self, role: &Role) -> Option<Arc<Process>> {
        lock(&self.0).by_id.values().rfind(|process| process.role == *role).cloned()
    }

    /// Those among the ports that listen now, which no caller has been told of.
    pub fn newly_listening(&self, mut ports: Vec<u16>) -> Vec<u16> {
        ports.truncate(guest::MAX_PORTS);
        let known = std::mem::replace(&mut lock(&self.0).listening, ports.clone());
        ports.retain(|port| !known.contains(port));
        ports
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        lock(&self.0).by_id.values().map(|process| process.describe()).collect()
    }

    pub fn save(&self) -> Saved {
        self.save_those(|_| true)
    }

    /// Without the commands that are to die with their calls.
    pub fn save_released(&self) -> Saved {
        self.save_those(|process| !process.is_in_care.load(Ordering::Relaxed))
    }

    fn save_those(&self, is_meant: fn(&Process) -> bool) -> Saved {
        let save = |process: &Arc<Process>| SavedProcess {
            info: process.describe(),
            role: process.role.clone(),
            call: process.call,
            left_ms: millis(process.deadline - Instant::now()),
        };
        let table = lock(&self.0);
        let processes = table.by_id.values().filter(|process| is_meant(process)).map(save).collect();
        Saved { last_id: table.last_id, processes }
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
    fn new(id: ProcessId, role: Role, call: u64, command: String, timeout: Duration) -> Self {
        Self {
            id,
            role,
            call,
            command,
            referred: 0,
            ending: Mutex::default(),
            started: Instant::now(),
            deadline: Instant::now() + timeout,
            exit: watch::Sender::new(None),
            timed_out: AtomicBool::new(false),
            is_in_care: AtomicBool::new(false),
            reported: AtomicBool::new(false),
            read_to: tokio::sync::Mutex::default(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    pub async fn ended(&self) {
        let _ = self.exit.subscribe().wait_for(Option::is_some).await;
    }

    pub fn note_report(&self, sandbox: &Sandbox, report: &Report) {
        report.exit_code.inspect(|&code| self.note_exit(sandbox, code, &report.started));
    }

    /// The first word of its end stands. It is on record before anyone hears, or a second word returns.
    pub fn note_exit(&self, sandbox: &Sandbox, code: i32, started: &[String]) {
        let _turn = lock(&self.ending);
        if self.is_running() {
            sandbox.guest.egress().inspect(|egress| egress.record_traffic());
            sandbox.journal.exited(self, code, started, sandbox.referred() > self.referred);
            self.exit.send_replace(Some((code, Instant::now())));
        }
    }

    pub fn describe(&self) -> ProcessInfo {
        let exit = *self.exit.borrow();
        ProcessInfo {
            process_id: self.id,
            command: self.command.clone(),
            service: if let Role::Service(name) = &self.role { Some(name.clone()) } else { None },
            running: exit.is_none(),
            exit_code: exit.map(|(code, _)| code),
            timed_out: self.timed_out.load(Ordering::Relaxed),
            duration_ms: millis(exit.map_or_else(Instant::now, |(_, at)| at) - self.started),
        }
    }
}

/// A command in the care of the call that started it. If that call is cancelled, the command is killed.
pub struct Charge {
    job: Job,
}

#[derive(Clone)]
pub struct Job {
    sandbox: Arc<Sandbox>,
    pub process: Arc<Process>,
}

impl Charge {
    pub fn new<A>(
        sandbox: &Arc<Sandbox>,
        permit: &Permit<A>,
        role: Role,
        command: &str,
        timeout: Duration,
    ) -> Result<Self> {
        let mut table = lock(&sandbox.processes.0);
        if table.by_id.values().filter(|process| process.is_running()).count() >= MAX_RUNNING {
            return Err(Error::limit(format!(
                "{MAX_RUNNING} commands are running in this sandbox, which is the most. Signal some"
            )));
        }
        let evicted = table.evict();
        if !evicted.is_empty() {
            let sandbox = sandbox.clone();
            util::spawn(async move { sandbox.guest.ask(&Request::Forget(evicted)).await });
        }
        table.last_id += 1;
        let (id, command) = (ProcessId(table.last_id), api::abridged(command, 200).into_owned());
        let process = Arc::new(Process {
            referred: sandbox.referred(),
            is_in_care: true.into(),
            ..Process::new(id, role, permit.call, command, timeout)
        });
        table.by_id.insert(process.id, process.clone());
        Ok(Self { job: Job { sandbox: sandbox.clone(), process } })
    }

    /// Lets the command outlive this call, up to its deadline.
    pub fn release(self) {
        self.process.is_in_care.store(false, Ordering::Relaxed);
        if self.process.is_running() {
            tether::note_processes(&self.sandbox);
            util::spawn(self.job.clone().supervise());
        }
    }
}

impl std::ops::Deref for Charge {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.process.is_in_care.load(Ordering::Relaxed) && self.process.is_running() {
            self.sandbox.journal.record(|| Step::Signal { process: self.process.id, signal: Signal::KILL });
            let job = self.job.clone();
            util::spawn(async move { job.kill().await });
        }
    }
}

impl Job {
    pub fn of(sandbox: &Arc<Sandbox>, process: &Arc<Process>) -> Self {
        Self { sandbox: sandbox.clone(), process: process.clone() }
    }

    async fn supervise(self) {
        self.see_through().await;
        tether::note_processes(&self.sandbox);
    }

    async fn see_through(&self) {
        while self.process.is_running() && self.sandbox.cause_of_end().is_none() {
            let left = self.process.deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return self.time_out().await;
            }
            // A dropped connection is dialled again, and an early answer is asked for again.
            let watched = tokio::time::timeout(left, self.watch(left)).await;
            // It was about to start when its machine was saved.
            if matches!(watched, Ok(Err(error)) if error.code == Code::NotFound) {
                return self.never_started();
            }
            if self.process.is_running() {
                tokio::time::sleep_until(self.process.deadline.min(Instant::now() + RETRY)).await;
            }
        }
        // It went with its sandbox.
        self.process.note_exit(&self.sandbox, 128 + Signal::KILL.number(), &[]);
    }

    async fn watch(&self, wait: Duration) -> Result<()> {
        let request =
            Request::Watch { pid: self.process.id.0, from: Offsets::END, wait: Wait::for_exit(wait) };
        self.process.note_report(&self.sandbox, &self.sandbox.guest.report(request).await?);
        Ok(())
    }

    pub async fn time_out(&self) {
        self.process.timed_out.store(true, Ordering::Relaxed);
        self.kill().await;
    }

    pub async fn kill(&self) {
        let attempt = async || {
            self.sandbox
                .guest
                .ask(&Request::Signal { pid: self.process.id.0, signal: Signal::KILL.number() })
                .await?;
            self.watch(PATIENCE).await
        };
        // The kill may have overtaken the start, or the connection may have dropped.
        let mut outcome = attempt().await;
        if outcome.is_err() {
            tokio::time::sleep(RETRY).await;
            outcome = attempt().await;
        }
        if outcome.is_err_and(|error| error.code == Code::NotFound) {
            lock(&self.sandbox.processes.0).by_id.remove(&self.process.id);
        } else if self.process.is_running() && !self.sandbox.is_dying().await {
            self.sandbox.end("a command in it could not be stopped");
        }
        self.process.note_exit(&self.sandbox, 128 + Signal::KILL.number(), &[]);
    }

    /// Drops the record of a command that the guest refused to start.
    pub fn never_started(&self) {
        lock(&self.sandbox.processes.0).by_id.remove(&self.process.id);
        self.process.note_exit(&self.sandbox, NEVER_STARTED, &[]);
    }
}
