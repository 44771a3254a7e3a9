//! One running sandbox.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::capture::Captured;
use super::expose::Entrances;
use super::forks::Shared;
use super::guest::Guest;
use super::journal::Journal;
use super::lasting::{self, Lasting};
use super::makeup::Makeup;
use super::processes::Processes;
use super::recording::Step;
use super::session::SessionId;
use super::stack::Household;
use super::tether::Tether;
use super::volumes::{self, Attached};
use super::work::{self, Legacy, Work};
use super::workdir::Workdir;
use super::{interpreters, survey};
use crate::api::{Code, Destroy, Destroyed, Error, Limits, Result, SandboxId, SandboxInfo, State};
use crate::gate::Permit;
use crate::image::Image;
use crate::util::lock;
use crate::wire::{Incident, Request, Timestamp};
use crate::workspace::Layers;

/// How long a sandbox that is told to end may take to list its files for its recording.
const LAST_SURVEY: Duration = Duration::from_millis(1500);

pub struct Sandbox {
    pub info: SandboxInfo,
    pub origin: Origin,
    pub limits: Limits,
    pub guest: Guest,
    pub journal: Journal,
    pub processes: Processes,
    pub entrances: Entrances,
    pub streams: super::streams::Room,
    pub work: Option<Work>,
    pub interpreters: interpreters::Turns,
    /// Held while a snapshot is taken.
    pub captured: tokio::sync::Mutex<Captured>,
    /// Held by a tool that writes a file, from its look at that to its write.
    pub writing: tokio::sync::Mutex<()>,
    /// Once it has been retired: what became of its unapplied work.
    pub legacy: OnceLock<Legacy>,
    /// Set once nothing of the sandbox is left.
    pub gone: CancellationToken,
    activity: Mutex<Activity>,
    /// What its next result is to say.
    remarks: Mutex<Vec<String>>,
    is_paused: AtomicBool,
    /// Held while that changes.
    pausing: tokio::sync::Mutex<()>,
    cause_of_end: OnceLock<String>,
    retiring: CancellationToken,
}

/// What a sandbox was made from, and for whom.
pub struct Origin {
    /// The client that it lives no longer than.
    pub owner: Option<SessionId>,
    pub makeup: Makeup,
    pub household: Arc<Household>,
    pub volumes: Option<Attached>,
    /// If it is persistent.
    pub lasting: Option<Lasting>,
    /// If a later daemon could take it over.
    pub tether: Option<Tether>,
    pub workdir: Workdir,
    /// If its snapshots can do without the dependencies that it has not changed: when it got those.
    pub dependencies_at: Option<Timestamp>,
    pub _layers: Option<Layers>,
    /// Held, so that its layers stay, and the files that it has in common with other forks.
    pub _image: Option<Arc<Image>>,
    pub _shared: Option<Arc<Shared>>,
}

struct Activity {
    calls: usize,
    last_call_ended: Instant,
}

impl Sandbox {
    pub fn new(
        info: SandboxInfo,
        origin: Origin,
        guest: Guest,
        journal: Journal,
        work: Option<Work>,
    ) -> Self {
        Self {
            info,
            limits: origin.makeup.limits,
            origin,
            interpreters: Default::default(),
            captured: Default::default(),
            remarks: Mutex::default(),
            is_paused: false.into(),
            pausing: Default::default(),
            guest,
            journal,
            work,
            writing: Default::default(),
            legacy: OnceLock::new(),
            retiring: CancellationToken::new(),
            processes: Processes::default(),
            entrances: Entrances::default(),
            streams: Default::default(),
            gone: CancellationToken::new(),
            activity: Mutex::new(Activity { calls: 0, last_call_ended: Instant::now() }),
            cause_of_end: OnceLock::new(),
        }
    }

    pub fn id(&self) -> &SandboxId {
        &self.info.sandbox_id
    }

    pub fn describe(self: &Arc<Self>) -> SandboxInfo {
        let head = self.head();
        let state = if head.is_paused() { State::Paused } else { State::Running };
        SandboxInfo { expires_in_seconds: head.time_left().as_secs(), state, ..self.info.clone() }
    }

    /// The sandbox whose service it runs, or else itself. That one's clock, pause and end hold for it too.
    pub fn head(self: &Arc<Self>) -> Arc<Self> {
        self.origin.household.head().unwrap_or_else(|| self.clone())
    }

    /// Those that run its services.
    pub fn sidecars(&self) -> Vec<Arc<Self>> {
        if self.info.service_of.is_none() { self.origin.household.sidecars() } else { Vec::new() }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// For its sidecars too. `is_wanted` is asked once no other such change is under way.
    pub async fn pause_if(&self, is_wanted: impl FnOnce() -> bool) -> Result<()> {
        let (_turn, is_wanted) = (self.pausing.lock().await, is_wanted());
        if is_wanted == self.is_paused() {
            return Ok(());
        }
        // Until all of them have gone on, any may be still.
        self.is_paused.store(true, Ordering::Relaxed);
        for sidecar in self.sidecars() {
            let _ = sidecar.guest.ask(&Request::Pause(is_wanted)).await;
        }
        self.guest.ask(&Request::Pause(is_wanted)).await?;
        self.is_paused.store(is_wanted, Ordering::Relaxed);
        Ok(())
    }

    /// The clock runs only between calls. Background processes do not stop it.
    fn time_left(&self) -> Duration {
        let (ttl, activity) = (Duration::from_secs(self.limits.ttl_seconds.get()), lock(&self.activity));
        if activity.calls > 0 { ttl } else { ttl.saturating_sub(activity.last_call_ended.elapsed()) }
    }

    /// Keeps the idle clock until the machine has ended, and returns why it did.
    pub async fn live(&self) -> String {
        let retire = async {
            let heed_notice = async { self.retire(&self.guest.machine().given_notice().await) };
            let keep_time = async {
                tokio::join!(
                    self.keep_time(),
                    lasting::keep_current(self),
                    self.guest.stay_connected(),
                    heed_notice
                )
            };
            crate::wire::beside(self.retiring.cancelled(), keep_time).await;
            // Nothing more may leave, or be approved.
            self.guest.tasks().0.cancel();
            if let Some(recorder) = self.journal.recorder.as_ref().filter(|recorder| recorder.awaits_files())
                && let Ok(Ok(files)) =
                    tokio::time::timeout(LAST_SURVEY, survey::take(&self.guest, false)).await
            {
                recorder.add(Step::Files { files });
            }
            let unsaved = volumes::put_away(self).await;
            if !lasting::stop(self).await {
                let mut legacy = work::wind_up(self).await;
                legacy.notes.extend(unsaved);
                let _ = self.legacy.set(legacy);
            }
            self.guest.machine().kill();
        };
        crate::wire::beside(self.guest.machine().ended(), retire).await;
        self.guest.tasks().0.cancel();
        self.guest.egress().inspect(|egress| egress.record_traffic());
        let cause = self.settle_cause("it ended by itself").into();
        if self.info.service_of.is_none() {
            self.origin.household.break_up().await;
        }
        if let Some(tether) = &self.origin.tether {
            tether.let_go(self).await;
        }
        if let Some(lasting) = &self.origin.lasting {
            // It has ended before its work could be saved.
            if self.legacy.get().is_none() && self.info.workspace.is_some() {
                lasting.reprieve();
            }
            lasting.let_go().await;
        }
        cause
    }

    async fn keep_time(&self) {
        if self.info.service_of.is_some() {
            self.origin.household.ended().await;
            return self.retire("the sandbox that it served has ended");
        }
        let ttl = self.limits.ttl_seconds;
        loop {
            tokio::time::sleep(self.time_left()).await;
            if !self.time_left().is_zero() {
                continue;
            } else if self.origin.lasting.is_none() {
                return self.retire(&format!("it was idle for its ttl_seconds of {ttl}"));
            } else if !self.is_paused() {
                let _ = self.pause_if(|| self.time_left().is_zero()).await;
                lasting::note_change(self).await;
                volumes::put_away(self).await.into_iter().for_each(|failure| self.remark(failure));
            }
            tokio::time::sleep(Duration::from_secs(ttl.get())).await;
        }
    }

    /// Ends it in a moment, once its recording is complete and its unapplied work is kept.
    pub fn retire(&self, cause: &str) {
        self.settle_cause(cause);
        self.retiring.cancel();
    }

    pub fn end(&self, cause: &str) {
        self.settle_cause(cause);
        self.guest.machine().kill();
    }

    /// The first cause stands, and the machine's own comes before any other.
    fn settle_cause(&self, cause: &str) -> &str {
        self.cause_of_end.get_or_init(|| self.guest.machine().fate().unwrap_or_else(|| cause.into()))
    }

    /// Puts the sandbox's end in place of a lost connection, where that is what happened.
    pub async fn explain(&self, error: Error) -> Error {
        if error.code == Code::Unavailable && (self.is_dying().await || self.guest.machine().fate().is_some())
        {
            let cause = self.settle_cause("it ended by itself");
            return Error::unavailable(format!(
                "the sandbox ended during this call: {cause}. Create a new one"
            ));
        }
        error
    }

    /// Whether the machine is ending by itself, which explains a guest's silence better than any guess.
    pub async fn is_dying(&self) -> bool {
        tokio::time::timeout(Duration::from_secs(2), self.guest.machine().ended()).await.is_ok()
    }

    pub fn referred(&self) -> u64 {
        self.guest.egress().map_or(0, |egress| egress.referred())
    }

    pub fn cause_of_end(&self) -> Option<&str> {
        self.cause_of_end.get().map(String::as_str)
    }

    /// What to tell the caller about the limits that were hit since it was last told.
    pub fn notes(&self) -> Vec<String> {
        let Limits { memory_mb, disk_mb, pids, .. } = self.limits;
        let note = |incident| match incident {
            Incident::OutOfMemory => {
                format!("a process was killed: the sandbox reached its memory limit of {memory_mb} MB")
            }
            Incident::DiskFull => format!(
                "all commands were killed: the sandbox passed its disk limit of {disk_mb} MB. Delete files before writing more"
            ),
            Incident::TooManyProcesses => format!(
                "a process could not start: the sandbox reached its limit of {pids} processes and threads"
            ),
        };
        self.guest.incidents().into_iter().map(note).collect()
    }

    pub fn take_remarks(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.remarks))
    }

    pub fn remark(&self, remark: String) {
        const KEPT: usize = 20;
        let mut remarks = lock(&self.remarks);
        if remarks.len() < KEPT && !remarks.contains(&remark) {
            remarks.push(remark);
        }
    }
}

/// A sandbox in use by a call. It does not expire meanwhile.
pub struct Lease {
    sandbox: Arc<Sandbox>,
    head: Arc<Sandbox>,
}

impl Lease {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        let head = sandbox.head();
        lock(&head.activity).calls += 1;
        Self { sandbox, head }
    }

    /// If it stays paused, its guest does not answer, and the call will say so.
    pub async fn wake(&self) {
        let _ = self.head.pause_if(|| false).await;
    }
}

impl std::ops::Deref for Lease {
    type Target = Arc<Sandbox>;

    fn deref(&self) -> &Arc<Sandbox> {
        &self.sandbox
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut activity = lock(&self.head.activity);
        *activity = Activity { calls: activity.calls - 1, last_call_ended: Instant::now() };
    }
}

/// A sandbox that ends when this is dropped, unless it has been spared.
pub struct Doomed {
    pub sandbox: Lease,
    cause: Option<&'static str>,
}

impl Doomed {
    pub fn new(sandbox: Arc<Sandbox>, cause: &'static str) -> Self {
        Self { sandbox: Lease::new(sandbox), cause: Some(cause) }
    }

    pub fn spare(mut self) -> Arc<Sandbox> {
        self.cause = None;
        self.sandbox.clone()
    }
}

impl Drop for Doomed {
    fn drop(&mut self) {
        self.cause.inspect(|cause| self.sandbox.end(cause));
    }
}

pub async fn destroy((sandbox, permit): (Lease, Permit<Destroy>)) -> Result<Destroyed> {
    let (lasting, is_forced) = (sandbox.origin.lasting.as_ref(), permit.force == Some(true));
    let refusal = |cause: &str| {
        Error::unavailable(format!(
            "the sandbox stays: {cause}. Mend that, or give its unapplied work up with `force`"
        ))
    };
    if let Some(lasting) = lasting {
        // Its machine may have the only copy of that work.
        if !is_forced && sandbox.info.workspace.is_some() && lasting.folder_of(None).is_none() {
            lasting.checkpoint(&sandbox, false).await.map_err(|error| refusal(&error.message))?;
        }
        lasting.give_up(is_forced);
    }
    sandbox.retire("it was destroyed");
    sandbox.gone.cancelled().await;
    let Legacy { snapshot, notes, is_lost } = sandbox.legacy.get().cloned().unwrap_or_default();
    if lasting.is_some_and(Lasting::is_kept) {
        return Err(refusal(
            &[vec!["it has stopped with its work unsaved".into()], notes].concat().join("; "),
        ));
    }
    Ok(Destroyed { removed: sandbox.id().to_string(), snapshot_id: snapshot, lost: is_lost, notes })
}
