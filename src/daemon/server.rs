//! The daemon's life: win the lock, serve clients, and leave when idle.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::protocol::{Answer, Errand, Event, FRAME_LIMIT, Greeting, Task, VERSION};
use super::socket;
use crate::api::{Error, Progress, Result};
use crate::service::{Attachment, Circumstances, Flow, Output, Service, Session, job, json};
use crate::wire::{self, Channel, Input};

/// How long the daemon stays with no client and no sandbox. Starting again takes milliseconds.
const LINGER: Duration = Duration::from_secs(2);
const IDLE_CHECK: Duration = Duration::from_millis(500);

struct Daemon {
    service: Arc<Service>,
    leaving: CancellationToken,
}

/// Runs the daemon for a state folder, unless another already does.
pub async fn serve(state: &Path) -> Result<()> {
    let failed = |error: io::Error| Error::unavailable(error);
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    // For registries, and for engines that speak TLS.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let Some(_lock) = elect(state).map_err(failed)? else { return Ok(()) };
    let service = Service::open(state.canonicalize().map_err(failed)?)?;
    let daemon = Arc::new(Daemon { service, leaving: CancellationToken::new() });
    let listener = socket::listen(state).map_err(failed)?;
    // Closing stdout tells the client that the daemon is ready.
    rustix::stdio::dup2_stdout(io::stderr()).map_err(|error| failed(error.into()))?;

    let mut clients = JoinSet::new();
    let served = daemon.accept(&listener, &mut clients).await;
    socket::remove(state);
    drop(listener);
    daemon.service.end_all().await;
    clients.shutdown().await;
    served.map_err(failed)
}

fn elect(state: &Path) -> io::Result<Option<File>> {
    socket::secure_folder(state)?;
    let lock = File::options().append(true).create(true).open(state.join("daemon.lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

impl Daemon {
    async fn accept(self: &Arc<Self>, listener: &UnixListener, clients: &mut JoinSet<()>) -> io::Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut last_busy = Instant::now();
        while last_busy.elapsed() < LINGER {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) if socket::is_same_user(&stream) => drop(clients.spawn(self.clone().greet(stream, clients.is_empty()))),
                    Ok(_) => tracing::warn!("refused a connection from another user"),
                    Err(error) => {
                        tracing::error!(%error, "cannot accept a client");
                        tokio::time::sleep(IDLE_CHECK).await;
                    }
                },
                Some(_) = clients.join_next() => last_busy = Instant::now(),
                () = tokio::time::sleep(IDLE_CHECK), if clients.is_empty() => {}
                () = self.leaving.cancelled() => break,
                _ = terminate.recv() => break,
            }
            if !clients.is_empty() || self.service.is_busy() || self.service.is_warm() {
                last_busy = Instant::now();
            }
        }
        Ok(())
    }

    async fn greet(self: Arc<Self>, mut stream: UnixStream, is_only_client: bool) {
        let (answer, caller) = match wire::receive(&mut stream, wire::REPLY_LIMIT).await {
            Ok(Greeting::Hello { version, caller }) if version == VERSION => {
                (Answer::Welcome, serde_json::from_str(&caller).ok())
            }
            Ok(Greeting::Hello { .. }) if !is_only_client || self.service.is_busy() => {
                (Answer::Busy { version: VERSION.into() }, None)
            }
            Ok(_) => (Answer::Leaving, None),
            Err(_) => return,
        };
        let _ = wire::send(&mut stream, &answer).await;
        if let Some(caller) = caller {
            let session = self.service.session(caller);
            self.converse(stream, session).await;
        } else if let Answer::Leaving = answer {
            self.leaving.cancel();
            // The client waits for this to close, which it does only when the process has gone.
            std::mem::forget(stream);
        }
    }

    async fn converse(self: Arc<Self>, stream: UnixStream, session: Arc<Session>) {
        let mut calls = JoinSet::new();
        wire::serve(stream, FRAME_LIMIT, |channel| {
            while calls.try_join_next().is_some() {}
            calls.spawn(self.clone().answer(session.clone(), channel));
        })
        .await;
        calls.shutdown().await;
        self.service.end_session(&session).await;
    }

    async fn answer(self: Arc<Self>, session: Arc<Session>, mut channel: Channel) {
        let Ok(errand) = channel.rx.receive::<String>().await else { return };
        let result = self.carry_out(&session, errand, &mut channel).await;
        let _ = channel.tx.send(&Event::Done(result)).await;
    }

    async fn carry_out(
        &self,
        session: &Arc<Session>,
        errand: String,
        channel: &mut Channel,
    ) -> Result<String> {
        let Errand { circumstances, task } = serde_json::from_str(&errand).map_err(Error::internal)?;
        drop(errand);
        let (progress, mut reported) = mpsc::channel(16);
        let service = &self.service;
        let task = match task {
            Task::Attach(request, window) => {
                let context = session.context(circumstances, progress)?;
                let work = |input, output| async move {
                    json(service.attach(&context, request, Attachment { input, window, output }).await?)
                };
                let event = |output| match output {
                    Output::Stdout(bytes) => Event::Stdout(bytes.into()),
                    Output::Stderr(bytes) => Event::Stderr(bytes.into()),
                };
                return stream(channel, reported, work, event).await;
            }
            Task::Stream(task) => {
                let context = session.context(circumstances, progress)?;
                let work = |input, outlet| async move {
                    service.stream(&context, task, Flow { input, outlet }).await
                };
                return stream(channel, reported, work, Event::Parcel).await;
            }
            task => task,
        };
        let relay = async {
            while let Some(progress) = reported.recv().await {
                let _ = channel.tx.send(&told(&progress)).await;
            }
        };
        tokio::select! {
            (result, ()) = async { tokio::join!(self.perform(session, circumstances, task, progress), relay) } => result,
            () = channel.rx.hung_up() => Err(cancelled()),
        }
    }

    async fn perform(
        &self,
        session: &Arc<Session>,
        circumstances: Circumstances,
        task: Task,
        progress: mpsc::Sender<Progress>,
    ) -> Result<String> {
        let service = &self.service;
        let context = || session.context(circumstances.clone(), progress.clone());
        match task {
            Task::Call(call) => service.call(&context()?, call).await,
            Task::Template(task) => {
                let context = context()?;
                service.with_questions(&context, None, job(service.template_task(&context, task))).await
            }
            Task::Replay(reference, values) => {
                let context = context()?;
                service.with_questions(&context, None, job(service.replay(&context, reference, values))).await
            }
            Task::Work(task) => service.work_task(&context()?, task).await,
            Task::History(reference) => job(service.history(&context()?, reference)).await,
            Task::Trial(request) => job(service.create(&context()?, request, true)).await,
            Task::Check(question) => job(service.check(&context()?, question)).await,
            Task::Policy(task) => json(service.policy_task(&context()?, task)?),
            Task::Approval(task) => service.approval_task(session, circumstances.project, task).await,
            Task::Doctor => json(Box::pin(service.doctor(session, circumstances, progress)).await),
            Task::SyncAudit => json(service.sync_audit()?),
            Task::Pause(request) => job(service.pause(&context()?, request)).await,
            Task::Collect(request) => job(service.gc(&context()?, request)).await,
            Task::CreateOnce(request, key) => service.create_once(&context()?, request, key).await,
            Task::Token(task) => service.token_task(&context()?, task).await,
            Task::Metrics => service.metrics().await,
            Task::Attach(..) | Task::Stream(_) => Err(Error::internal("a stream needs its channel")),
        }
    }
}

/// `work` must own the call's context, so that its end ends the relay.
async fn stream<T, F: Future<Output = Result<String>>>(
    channel: &mut Channel,
    mut reported: mpsc::Receiver<Progress>,
    work: impl FnOnce(mpsc::Receiver<Input>, mpsc::Sender<T>) -> F,
    event: impl Fn(T) -> Event,
) -> Result<String> {
    let ((typed, input), (output, mut printed)) = (mpsc::channel(1), mpsc::channel(1));
    let feed = async {
        while let Ok(input) = channel.rx.receive().await {
            let _ = typed.send(input).await;
        }
    };
    let relay = async {
        loop {
            let event = tokio::select! {
                Some(output) = printed.recv() => event(output),
                Some(progress) = reported.recv() => told(&progress),
                else => return Ok(()),
            };
            channel.tx.send(&event).await.map_err(|_| cancelled())?;
        }
    };
    let work = async { Ok(work(input, output).await) };
    tokio::select! {
        outcome = async { tokio::try_join!(work, relay) } => outcome.and_then(|(result, ())| result),
        () = feed => Err(cancelled()),
    }
}

fn told(progress: &Progress) -> Event {
    Event::Progress(json(progress).unwrap_or_default())
}

fn cancelled() -> Error {
    Error::unavailable("the call was cancelled")
}
