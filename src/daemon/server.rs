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

use super::full_disk::DiskRoom;
use super::protocol::{CallRequest, Event, FRAME_LIMIT, Greeting, GreetingReply, VERSION};
use super::socket;
use crate::api::{Error, Result};
use crate::gate::PolicySource;
use crate::ops::{self, CallStreams, Components, Session};
use crate::runtime::HostRuntimes;
use crate::sandbox::ParcelSender;
use crate::sandbox::parcels::cancelled;
use crate::store::{Borrower, Reserve, StateFolder};
use crate::util::BackgroundTasks;
use crate::wire::{self, Channel};

/// How long the daemon stays with no client and no sandbox. Starting again takes milliseconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_CHECK: Duration = Duration::from_millis(500);

struct Daemon {
    components: Components,
    disk: DiskRoom,
    leaving: CancellationToken,
}

/// Runs the daemon for a state folder, unless another already does.
pub async fn serve(state: &Path) -> Result<()> {
    let failed = |error: io::Error| Error::unavailable(error);
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    // Registries and engines that speak TLS need this. It fails only if a provider is installed already.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let Some(_lock) = elect(state).map_err(failed)? else { return Ok(()) };
    let disk = DiskRoom { reserve: Reserve::open(state).map_err(failed)?, state: state.into() };
    let room_to_start = disk.reserve.borrow_for_start();
    let components = open_components(StateFolder(state.canonicalize().map_err(failed)?))?;
    let daemon = Arc::new(Daemon { components, disk, leaving: CancellationToken::new() });
    let listener = socket::listen(state).map_err(failed)?;
    // Closing stdout tells the client that the daemon is ready.
    rustix::stdio::dup2_stdout(io::stderr()).map_err(|error| failed(error.into()))?;
    drop(room_to_start);

    let mut clients = JoinSet::new();
    let upkeep = daemon.disk.keep_up(&daemon.components);
    let served = wire::with_background(daemon.accept(&listener, &mut clients), upkeep).await;
    socket::remove(state);
    drop(listener);
    let _room = daemon.disk.reserve.borrow(Borrower::User).await;
    daemon.components.shut_down().await;
    clients.shutdown().await;
    served.map_err(failed)
}

fn open_components(state: StateFolder) -> Result<Components> {
    let background = BackgroundTasks::default();
    let runtimes =
        HostRuntimes::new(&state, &background).map_err(|error| ops::components::unusable(&state, &error))?;
    Components::open(state, Arc::new(runtimes), background)
}

/// Takes the state folder's lock, unless another daemon has it.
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
        while last_busy.elapsed() < IDLE_TIMEOUT {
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
            if !clients.is_empty() || self.components.is_busy() || self.components.is_warm() {
                last_busy = Instant::now();
            }
        }
        Ok(())
    }

    async fn greet(self: Arc<Self>, mut stream: UnixStream, is_only_client: bool) {
        let (answer, caller) = match wire::receive(&mut stream, wire::REPLY_LIMIT).await {
            Ok(Greeting::Hello { version, caller }) if version == VERSION => {
                (GreetingReply::Welcome, serde_json::from_str(&caller).ok())
            }
            Ok(Greeting::Hello { .. }) if !is_only_client || self.components.is_busy() => {
                (GreetingReply::Busy { version: VERSION.into() }, None)
            }
            Ok(_) => (GreetingReply::Leaving, None),
            Err(_) => return,
        };
        // If the client has gone, its session ends at once.
        wire::send(&mut stream, &answer).await.ok();
        if let Some(caller) = caller {
            let session = self.components.begin_session(caller);
            self.serve_session(stream, session).await;
        } else if let GreetingReply::Leaving = answer {
            self.leaving.cancel();
            // The client waits for this to close, which it does only when the process has gone.
            std::mem::forget(stream);
        }
    }

    async fn serve_session(self: Arc<Self>, stream: UnixStream, session: Arc<Session>) {
        let mut calls = JoinSet::new();
        wire::serve(stream, FRAME_LIMIT, |channel| {
            while calls.try_join_next().is_some() {}
            calls.spawn(self.clone().answer(session.clone(), channel));
        })
        .await;
        calls.shutdown().await;
        let _room = if session.caller().frontend.owns_sandboxes() {
            Some(self.disk.reserve.borrow(Borrower::Stop).await)
        } else {
            None
        };
        self.components.end_session(&session).await;
    }

    async fn answer(self: Arc<Self>, session: Arc<Session>, mut channel: Channel) {
        let Ok(request) = channel.rx.receive::<String>().await else { return };
        let result = self.carry_out(&session, request, &mut channel).await;
        // A client that has cancelled needs no result.
        channel.tx.send(&Event::Done(result)).await.ok();
    }

    /// Runs a call, and relays its input, output and progress. The call is dropped if its client closes the channel.
    async fn carry_out(
        &self,
        session: &Arc<Session>,
        request: String,
        channel: &mut Channel,
    ) -> Result<String> {
        let CallRequest { options, call } = serde_json::from_str(&request).map_err(Error::internal)?;
        drop(request);
        let (progress, mut reported) = mpsc::channel(16);
        let (typed, input) = mpsc::channel(1);
        let (output, mut parcels) = ParcelSender::channel();
        let feed = async {
            while let Ok(input) = channel.rx.receive().await {
                // A call need not read all its input.
                typed.send(input).await.ok();
            }
        };
        let relay = async {
            loop {
                let event = tokio::select! {
                    Some(parcel) = parcels.recv() => Event::Parcel(parcel),
                    Some(progress) = reported.recv() => Event::Progress(serde_json::to_string(&progress).map_err(Error::internal)?),
                    else => return Ok(()),
                };
                channel.tx.send(&event).await.map_err(|_| cancelled())?;
            }
        };
        let streams = CallStreams { progress, input, output };
        let frontend = session.caller().frontend;
        let dispatch = async {
            let room = self.disk.for_call(frontend, &call).await?;
            let result = ops::dispatch(&self.components, session, options, call, streams).await;
            result.map_err(|error| self.disk.explain(frontend, &room, error))
        };
        let work = async { Ok(dispatch.await) };
        tokio::select! {
            outcome = async { tokio::try_join!(work, relay) } => outcome.and_then(|(result, ())| result),
            () = feed => Err(cancelled()),
        }
    }
}
