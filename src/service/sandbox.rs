//! One running sandbox.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::expose::Entrances;
use super::guest::Guest;
use super::journal::Journal;
use super::processes::Processes;
use super::recording::Step;
use super::session::SessionId;
use super::survey;
use super::work::{self, Work};
use crate::api::{Code, Destroy, Destroyed, Env, Error, Limits, Result, SandboxId, SandboxInfo, SnapshotId};
use crate::gate::Permit;
use crate::image::Image;
use crate::store::Basis;
use crate::threads::lock;
use crate::wire::Incident;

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
    pub work: Option<Work>,
    /// Held by a tool that writes a file, from its look at that to its write.
    pub writing: tokio::sync::Mutex<()>,
    /// Once it has been retired: the snapshot of its unapplied work, and what to say of that.
    pub legacy: OnceLock<(Option<SnapshotId>, Vec<String>)>,
    /// Set once nothing of the sandbox is left.
    pub gone: CancellationToken,
    activity: Mutex<Activity>,
    cause_of_end: OnceLock<String>,
    retiring: CancellationToken,
}

/// What a sandbox was made from, and for whom.
#[derive(Default)]
pub struct Origin {
    /// The client that it lives no longer than.
    pub owner: Option<SessionId>,
    pub env: Env,
    pub basis: Option<Basis>,
    /// Held, so that its layers stay.
    pub _image: Option<Arc<Image>>,
}

struct Activity {
    calls: usize,
    last_call_ended: Instant,
}

impl Sandbox {
    pub fn new(
        info: SandboxInfo,
        origin: Origin,
        limits: Limits,
        guest: Guest,
        journal: Journal,
        work: Option<Work>,
    ) -> Self {
        Self {
            info,
            origin,
            limits,
            guest,
            journal,
            work,
            writing: Default::default(),
            legacy: OnceLock::new(),
            retiring: CancellationToken::new(),
            processes: Processes::default(),
            entrances: Entrances::default(),
            gone: CancellationToken::new(),
            activity: Mutex::new(Activity { calls: 0, last_call_ended: Instant::now() }),
            cause_of_end: OnceLock::new(),
        }
    }

    pub fn id(&self) -> &SandboxId {
        &self.info.sandbox_id
    }

    pub fn describe(&self) -> SandboxInfo {
        SandboxInfo { expires_in_seconds: self.time_left().as_secs(), ..self.info.clone() }
    }

    /// The clock runs only between calls. Background processes do not stop it.
    fn time_left(&self) -> Duration {
        let (ttl, activity) = (Duration::from_secs(self.limits.ttl_seconds.get()), lock(&self.activity));
        if activity.calls > 0 { ttl } else { ttl.saturating_sub(activity.last_call_ended.elapsed()) }
    }

    /// Keeps the idle clock until the machine has ended, and returns why it did.
    pub async fn live(&self) -> String {
        let retire = async {
            while tokio::time::timeout(self.time_left(), self.retiring.cancelled()).await.is_err() {
                if self.time_left().is_zero() {
                    self.retire(&format!("it was idle for its ttl_seconds of {}", self.limits.ttl_seconds));
                }
            }
            // Nothing more may leave, or be approved.
            self.guest.tasks().0.cancel();
            if let Some(recorder) = self.journal.recorder.as_ref().filter(|recorder| recorder.awaits_files())
                && let Ok(Ok(files)) =
                    tokio::time::timeout(LAST_SURVEY, survey::take(&self.guest, false)).await
            {
                recorder.add(Step::Files { files });
            }
            let _ = self.legacy.set(work::wind_up(self).await);
            self.guest.machine().kill();
        };
        crate::wire::beside(self.guest.machine().ended(), retire).await;
        self.guest.tasks().0.cancel();
        self.guest.egress().inspect(|egress| egress.record_traffic());
        self.settle_cause("it ended by itself").into()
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
}

/// A sandbox in use by a call. It does not expire meanwhile.
pub struct Lease(Arc<Sandbox>);

impl Lease {
    pub fn new(sandbox: Arc<Sandbox>) -> Self {
        lock(&sandbox.activity).calls += 1;
        Self(sandbox)
    }
}

impl std::ops::Deref for Lease {
    type Target = Arc<Sandbox>;

    fn deref(&self) -> &Arc<Sandbox> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut activity = lock(&self.activity);
        *activity = Activity { calls: activity.calls - 1, last_call_ended: Instant::now() };
    }
}

/// A sandbox that ends when this is dropped.
pub struct Doomed(pub Lease);

impl Drop for Doomed {
    fn drop(&mut self) {
        self.0.end("its work was done");
    }
}

pub async fn destroy((sandbox, _permit): (Lease, Permit<Destroy>)) -> Result<Destroyed> {
    sandbox.retire("it was destroyed");
    sandbox.gone.cancelled().await;
    let (snapshot_id, notes) = sandbox.legacy.get().cloned().unwrap_or_default();
    Ok(Destroyed { removed: sandbox.id().to_string(), snapshot_id, notes })
}
