//! Talking to a guest that may lie, stall or vanish. Every wait has an end, and every answer a cap.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::processes::{Process, millis};
use crate::api::{self, Error, Result};
use crate::egress::Egress;
use crate::egress::relay::Tasks;
use crate::runtime::Machine;
use crate::util::{blocking, lock};
use crate::wire::{
    self, Channel, Dialer, Failure, FailureKind, Incident, Manner, Piece, Plumbing, Range, Receiver, Reply,
    Report, Request, Wait,
};

/// How long a guest may take over anything, beyond what it was told to wait. A sandbox at its CPU limit
/// slows its agent too.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// More than the channels that can be open at once.
const TURNS: u32 = 1 << 16;
/// In a list of those that listen.
pub const MAX_PORTS: usize = 64;

pub struct Guest {
    machine: Box<dyn Machine>,
    dialer: Mutex<Option<Dialer>>,
    /// One is held by each exchange that could not go on over a new connection.
    turns: Arc<Semaphore>,
    /// How often the connection has been cut on purpose.
    cuts: AtomicU64,
    /// What the guest has reported, and no caller has been told.
    incidents: std::sync::Mutex<BTreeSet<Incident>>,
    aside: Mutex<()>,
    /// Until this is set, the guest's own channels are dropped.
    egress: Arc<OnceLock<Arc<Egress>>>,
    /// All that the host does for the sandbox's network.
    tasks: Tasks,
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.tasks.0.cancel();
    }
}

impl Guest {
    pub fn new(machine: Box<dyn Machine>) -> Self {
        let tasks = Tasks(CancellationToken::new());
        Self {
            machine,
            dialer: Mutex::new(None),
            turns: Arc::new(Semaphore::new(TURNS as usize)),
            cuts: AtomicU64::new(0),
            incidents: Default::default(),
            aside: Mutex::default(),
            egress: Arc::default(),
            tasks,
        }
    }

    /// From now on the guest's channels go to the proxy.
    pub fn serve(&self, egress: Arc<Egress>) {
        self.egress.get_or_init(|| egress);
    }

    pub fn egress(&self) -> Option<&Arc<Egress>> {
        self.egress.get()
    }

    pub fn tasks(&self) -> &Tasks {
        &self.tasks
    }

    /// The connection, which is dialled if there is none.
    pub async fn connect(&self) -> Result<Dialer> {
        let mut slot = self.dialer.lock().await;
        if let Some(dialer) = slot.as_ref().filter(|dialer| !dialer.is_closed()) {
            return Ok(dialer.clone());
        }
        let egress = self.egress.clone();
        let accept = move |channel| egress.get().map_or((), |egress| egress.accept(channel));
        Ok(slot.insert(Dialer::accepting(self.machine.dial().await?, wire::REPLY_LIMIT, accept)).clone())
    }

    /// For a machine whose connection may drop, since without one its commands have no network. Never returns.
    pub async fn stay_connected(&self) {
        while self.machine.berth().is_some() {
            match self.connect().await {
                Ok(dialer) => dialer.closed().await,
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
        std::future::pending().await
    }

    pub fn machine(&self) -> &dyn Machine {
        &*self.machine
    }

    pub fn remember(&self, incidents: &[Incident]) {
        lock(&self.incidents).extend(incidents);
    }

    /// The limits that were hit since the last time this was asked.
    pub fn incidents(&self) -> BTreeSet<Incident> {
        self.remember(&self.machine.incidents());
        std::mem::take(&mut lock(&self.incidents))
    }

    /// Sends a request on a new channel, dialling again if the connection has dropped.
    pub async fn open(&self, request: &Request) -> Result<Channel> {
        let turn = self.turns.clone().acquire_owned().await.map_err(Error::internal)?;
        within(PATIENCE, async {
            let mut channel = loop {
                let dialer = self.connect().await?;
                let sent = async {
                    let mut channel = dialer.open().await?;
                    channel.tx.send(request).await?;
                    Ok(channel)
                };
                match sent.await {
                    Err(error) if self.has_dropped(&error) && dialer.is_closed() => {}
                    sent => break sent?,
                }
            };
            let may_be_cut = matches!(
                request,
                Request::Start { .. }
                    | Request::Watch { .. }
                    | Request::Connect { .. }
                    | Request::Follow { .. }
                    | Request::Observe { .. }
            );
            if !may_be_cut {
                channel.hold(turn);
            }
            Ok(channel)
        })
        .await
    }

    /// Closes the connection once no call depends on it. None is dialled until the permit is dropped.
    pub async fn cut(&self) -> Result<OwnedSemaphorePermit> {
        let all = tokio::time::timeout(PATIENCE / 3, self.turns.clone().acquire_many_owned(TURNS)).await;
        let busy = |_| {
            Error::conflict(
                "the sandbox is moving files, or has a command line attached. Try again after that",
            )
        };
        let all = all.map_err(busy)?.map_err(Error::internal)?;
        self.cuts.fetch_add(1, Ordering::Relaxed);
        self.dialer.lock().await.take();
        Ok(all)
    }

    pub fn cuts(&self) -> u64 {
        self.cuts.load(Ordering::Relaxed)
    }

    /// Whether the error is only that of a connection which is to be replaced. `cuts` is from when it was open.
    pub fn was_cut(&self, cuts: u64, error: &Error) -> bool {
        error.code == api::Code::Unavailable && self.cuts() > cuts || self.has_dropped(error)
    }

    fn has_dropped(&self, error: &Error) -> bool {
        self.machine.berth().is_some() && *error == wire::Error::Closed.into()
    }

    pub async fn ask(&self, request: &Request) -> Result<Reply> {
        next(&mut self.open(request).await?.rx).await
    }

    /// Whether a long try at dialling has failed, though the machine is not known to have ended.
    fn is_out_of_reach(&self, error: &Error) -> bool {
        self.machine.berth().is_some() && error.code == api::Code::Unavailable && !self.has_dropped(error)
    }

    /// Sends a `Start` or a `Watch`, and again for the rest of its wait if the connection [`Self::was_cut`].
    pub async fn report(&self, mut request: Request) -> Result<Report> {
        let (asked_at, mut was_sent) = (Instant::now(), false);
        let wait = Duration::from_millis(request.wait_ms().map_or(0, |wait| *wait));
        loop {
            let (cuts, left) = (self.cuts(), wait.saturating_sub(asked_at.elapsed()));
            request.wait_ms().into_iter().for_each(|wait| *wait = millis(left + Duration::from_micros(999)));
            let mut channel = match self.open(&request).await {
                // Its command runs on, and a call that failed would have to kill that.
                Err(error) if was_sent && self.is_out_of_reach(&error) && asked_at.elapsed() < wait => {
                    continue;
                }
                opened => opened?,
            };
            was_sent = true;
            match within(left + PATIENCE, receive(&mut channel.rx)).await {
                Ok(Reply::Report(report)) => {
                    self.remember(&report.incidents);
                    return Ok(report);
                }
                Ok(_) => return Err(confused()),
                Err(error) if self.was_cut(cuts, &error) && asked_at.elapsed() < wait + 2 * PATIENCE => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs a command of Fumehood's own. Returns its output if it succeeds.
    pub async fn run_aside(&self, line: &str, cwd: &str, stdin: Vec<u8>) -> Result<Option<Vec<u8>>> {
        let Report { exit_code, stdout, .. } = self.try_aside(line, cwd, Vec::new(), stdin, PATIENCE).await?;
        Ok((exit_code == Some(0)).then(|| [stdout.head.into_vec(), stdout.tail.into_vec()].concat()))
    }

    /// As that, with its whole report. It is killed after `time`.
    pub async fn try_aside(
        &self,
        line: &str,
        cwd: &str,
        env: Vec<(String, String)>,
        stdin: Vec<u8>,
        time: Duration,
    ) -> Result<Report> {
        let (_turn, pid) = (self.aside.lock().await, wire::ASIDE);
        let command =
            wire::Command { pid, line: line.into(), cwd: cwd.into(), env, plumbing: Plumbing::Closed };
        let report =
            self.report(Request::Start { command, stdin: stdin.into(), wait: Wait::for_exit(time) }).await?;
        if report.exit_code.is_none() {
            self.ask(&Request::Signal { pid, signal: api::Signal::KILL.number() }).await?;
        }
        Ok(report)
    }

    /// The ports that its commands listen on.
    pub async fn listening(&self) -> Result<Vec<u16>> {
        match self.ask(&Request::Listening).await? {
            Reply::Listening(ports) if ports.len() <= MAX_PORTS => Ok(ports),
            _ => Err(confused()),
        }
    }

    /// Whether a path is a folder, and `None` if there is nothing.
    pub async fn is_folder(&self, path: &str) -> Result<Option<bool>> {
        let probe =
            Request::Read { path: path.into(), range: Range::Lines { skip: 0, take: 0 }, max_bytes: 0 };
        match self.ask(&probe).await {
            Err(error) if error.code == api::Code::Unavailable => Err(error),
            Err(error) if error.code == api::Code::NotFound => Ok(None),
            reply => Ok(Some(matches!(reply, Ok(Reply::Folder { .. })))),
        }
    }

    /// Writes the tree that `produce` makes, on a thread where it may block, into the sandbox.
    pub async fn import<T: Send + 'static>(
        &self,
        manner: Manner,
        produce: impl FnOnce(&mut dyn FnMut(Piece) -> Result<()>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (batches, mut ready) = mpsc::channel(2);
        let producer = blocking(move || {
            let mut batch = Vec::new();
            let mut send = |piece: Piece| {
                batch.extend(wire::encode(&piece)?);
                if batch.len() >= wire::CHUNK / 4 || piece == Piece::End {
                    batches.blocking_send(std::mem::take(&mut batch)).map_err(|_| wire::Error::Closed)?;
                }
                Ok(())
            };
            let produced = produce(&mut send)?;
            send(Piece::End).map(|()| produced)
        });
        let consumer = async {
            let mut channel = self.open(&Request::Import(manner)).await?;
            let mut sent = Ok(());
            while let (Ok(()), Some(batch)) = (&sent, ready.recv().await) {
                sent = within(PATIENCE, async { Ok(channel.tx.send_encoded(&batch).await?) }).await;
            }
            // A guest that stopped reading has said why.
            next(&mut channel.rx).await.and(sent)
        };
        Ok(tokio::try_join!(producer, consumer)?.0)
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let stalled =
        |_| Error::unavailable("the sandbox does not answer. Try again, or destroy it and create another");
    tokio::time::timeout(limit, work).await.map_err(stalled)?
}

/// The next reply, which is due at once.
pub async fn next(rx: &mut Receiver) -> Result<Reply> {
    within(PATIENCE, receive(rx)).await
}

/// The next reply, however long it takes.
pub async fn receive(rx: &mut Receiver) -> Result<Reply> {
    match rx.receive().await? {
        Reply::Failed(failure) => Err(failure.into()),
        reply => Ok(reply),
    }
}

/// The next reply about a command. Once that has ended, it is due at once.
pub async fn until_overdue(rx: &mut Receiver, process: &Process) -> Result<Reply> {
    let overdue = async {
        process.ended().await;
        tokio::time::sleep(PATIENCE).await;
    };
    tokio::select! {
        reply = receive(rx) => reply,
        () = overdue => Err(confused()),
    }
}

pub fn confused() -> Error {
    Error::unavailable("the sandbox's agent broke the protocol. Destroy the sandbox and create another")
}

impl From<wire::Error> for Error {
    fn from(error: wire::Error) -> Self {
        match error {
            wire::Error::Closed | wire::Error::Io(_) => Self::unavailable(
                "the connection to the sandbox was lost during this call. Check that the sandbox is still listed",
            ),
            wire::Error::Oversized { .. } | wire::Error::Malformed(_) => confused(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let cause = api::one_line(&api::abridged(&failure.message, 600));
        match failure.kind {
            FailureKind::NotFound => {
                Self::not_found(format!("{cause}. Check the path; a relative one starts at /workspace"))
            }
            FailureKind::NotPermitted => Self::denied(format!(
                "{cause}. Check its mode; ~, /tmp and a workspace in `copy` mode are writable"
            )),
            FailureKind::Invalid => Self::invalid(cause),
            FailureKind::Exhausted => {
                Self::limit(format!("{cause}. The sandbox is at a limit: delete files or end processes"))
            }
            FailureKind::Other => Self::internal(cause),
        }
    }
}
