//! One container's life, seen through by a task of its own, so that no cancelled call can strand it.
//!
//! The wire is the container's own stdin and stdout. If the daemon dies, the engine closes that stdin,
//! the agent exits, and the engine removes the container. So there is no second connection to be had.

use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bollard::container::{AttachContainerResults, LogOutput};
use bollard::query_parameters::{AttachContainerOptions, CreateContainerOptions, InspectContainerOptions};
use futures_util::StreamExt;
use tokio::sync::oneshot;
use tokio_util::io::StreamReader;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::settings::Settings;
use super::{Engine, Fleet, fleet};
use crate::api::{self, Error, Result};
use crate::runtime::{Machine, RUNAWAY};
use crate::util::lock;
use crate::wire::{self, SetupError, Transport};

const START_TIMEOUT: Duration = Duration::from_secs(45);
const DISK_CHECK: Duration = Duration::from_secs(30);
/// gVisor's file grows in steps, and never shrinks.
const DISK_MARGIN: u64 = 8 << 30;
const MAX_LAST_WORDS: usize = 400;

pub struct Container {
    wire: Mutex<Option<Box<dyn Transport>>>,
    state: Arc<State>,
    _stop_on_drop: DropGuard,
}

#[derive(Default)]
struct State {
    stop: CancellationToken,
    wire_closed: CancellationToken,
    ended: CancellationToken,
    fate: OnceLock<String>,
    /// The first that the agent, or its runtime, wrote to stderr.
    last_words: OnceLock<String>,
}

impl Container {
    pub async fn start(engine: &Engine, fleet: &Fleet, settings: Settings) -> Result<Self> {
        fleet.enlist(&engine.endpoint)?;
        let state = Arc::new(State::default());
        let stop_on_drop = state.stop.clone().drop_guard();
        let (ready, started) = oneshot::channel();
        fleet.chores.spawn(live(engine.clone(), settings, state.clone(), ready));
        let late = |_| {
            Error::unavailable(format!(
                "the engine at {} is slow to start a container. Try again",
                engine.endpoint
            ))
        };
        let wire =
            tokio::time::timeout(START_TIMEOUT, started).await.map_err(late)?.map_err(Error::internal)??;
        Ok(Self { wire: Mutex::new(Some(wire)), state, _stop_on_drop: stop_on_drop })
    }
}

async fn live(
    engine: Engine,
    settings: Settings,
    state: Arc<State>,
    ready: oneshot::Sender<Result<Box<dyn Transport>>>,
) {
    let _ended = state.ended.clone().drop_guard();
    match boot(&engine, &settings, &state).await {
        Ok(wire) => {
            let _ = ready.send(Ok(wire));
            let fate = tokio::select! {
                biased;
                () = state.stop.cancelled() => None,
                () = state.wire_closed.cancelled() => Some(state.account_of_end()),
                () = overgrown(&engine, &settings), if settings.boot.gvisor => Some(RUNAWAY.into()),
            };
            fate.map(|fate| state.fate.set(fate));
            fleet::remove(&engine, &settings.name).await;
        }
        Err(error) => {
            fleet::remove(&engine, &settings.name).await;
            let _ = ready.send(Err(error));
        }
    }
}

/// A request that the engine has begun is never dropped: it would go on unseen, and outrun the removal.
async fn boot(engine: &Engine, settings: &Settings, state: &Arc<State>) -> Result<Box<dyn Transport>> {
    let (client, name) = (&engine.client, &settings.name);
    let failed = |fault| engine.failed("start a container", &fault);
    let called_off = || Error::unavailable("the start was called off");
    let options = CreateContainerOptions { name: Some(name.clone()), ..CreateContainerOptions::default() };
    client.create_container(Some(options), settings.body.clone()).await.map_err(failed)?;
    let all = AttachContainerOptions {
        stream: true,
        stdin: true,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let mut wire = transport(client.attach_container(name, Some(all)).await.map_err(failed)?, state.clone());
    if state.stop.is_cancelled() {
        return Err(called_off());
    }
    client.start_container(name, None).await.map_err(failed)?;
    let greet = async {
        let _ = wire::send(&mut wire, &settings.boot).await;
        wire::receive::<std::result::Result<(), SetupError>>(&mut wire, 4096).await
    };
    let cause = match state.stop.run_until_cancelled(greet).await.ok_or_else(called_off)? {
        Ok(Ok(())) => return Ok(Box::new(wire)),
        Ok(Err(error)) => format!("its agent {}", api::printable(&error.to_string())),
        Err(_) => state.account_of_end(),
    };
    Err(Error::unavailable(format!(
        "a container did not start on the engine at {}: {cause}. Check the template, and run `fumehood doctor` on the host",
        engine.endpoint
    )))
}

fn transport(
    AttachContainerResults { output, input }: AttachContainerResults,
    state: Arc<State>,
) -> impl Transport {
    let closed_on_drop = state.wire_closed.clone().drop_guard();
    let stdout = output.filter_map(move |frame| {
        let _ = &closed_on_drop;
        std::future::ready(match frame {
            Ok(LogOutput::StdOut { message }) => Some(Ok(message)),
            Ok(other) => {
                state
                    .last_words
                    .get_or_init(|| api::printable(&api::abridged(other.to_string().trim(), MAX_LAST_WORDS)));
                None
            }
            Err(fault) => Some(Err(io::Error::other(fault))),
        })
    });
    tokio::io::join(StreamReader::new(stdout), input)
}

/// Resolves if the engine sees the container far past its disk limit. The agent keeps that limit, and
/// under gVisor only a system call filter keeps commands from stopping the agent.
async fn overgrown(engine: &Engine, settings: &Settings) {
    loop {
        tokio::time::sleep(DISK_CHECK).await;
        let found = engine
            .client
            .inspect_container(&settings.name, Some(InspectContainerOptions { size: true }))
            .await;
        let size = found.ok().and_then(|found| found.size_rw?.try_into().ok()).unwrap_or(0);
        if size > 2 * settings.boot.disk_bytes + DISK_MARGIN {
            return;
        }
    }
}

impl State {
    fn account_of_end(&self) -> String {
        match self.last_words.get() {
            Some(words) => format!("its container stopped, saying {words:?}"),
            None => {
                "its container stopped: the engine restarted, someone removed it, or it ran out of memory"
                    .into()
            }
        }
    }
}

#[async_trait]
impl Machine for Container {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let wire = lock(&self.wire).take();
        wire.ok_or_else(|| wire::Error::Closed.into())
    }

    fn kill(&self) {
        self.state.stop.cancel();
    }

    async fn ended(&self) {
        self.state.ended.cancelled().await;
    }

    fn fate(&self) -> Option<String> {
        self.state.fate.get().cloned()
    }
}
