//! A runtime whose machines are scripts, and which can fail at any step.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use crate::api::{Check, EnforcedLimits, Error, Isolation, Result, RuntimeChoice};
use crate::gate::RequestContext;
use crate::image::{Image, ProgressMeter};
use crate::runtime::{
    Chosen, Machine, MachineAddress, MachineSpec, Runtime, RuntimeRequest, Runtimes, Started, Survivors,
};
use crate::util::lock;
use crate::wire::{self, Child, Fetched, Listing, Piece, Reply, Report, Request, Stamp, Transport};

/// What the guest does about a request.
pub enum Move {
    Say(Reply),
    Repeat(Reply),
    /// It sends these frames, and then nothing.
    Babble(Vec<u8>),
    /// It reads a tree to its end, and says that it is done.
    TakeTree,
    Stall,
    HangUp,
    /// Its machine ends.
    Die,
}

pub struct ScriptedMachine {
    /// It is given the number of the connection too.
    script: Arc<dyn Fn(usize, Request) -> Move + Send + Sync>,
    dials: AtomicUsize,
    ended: CancellationToken,
}

impl ScriptedMachine {
    pub fn new(script: impl Fn(usize, Request) -> Move + Send + Sync + 'static) -> Self {
        Self { script: Arc::new(script), dials: AtomicUsize::new(0), ended: CancellationToken::new() }
    }
}

impl Drop for ScriptedMachine {
    fn drop(&mut self) {
        self.kill();
    }
}

#[async_trait]
impl Machine for ScriptedMachine {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        let script = self.script.clone();
        let dial = self.dials.fetch_add(1, Ordering::Relaxed);
        let ended = self.ended.clone();
        let hang_up = ended.child_token();
        tokio::spawn(hang_up.clone().run_until_cancelled_owned(wire::serve(
            far,
            wire::REQUEST_LIMIT,
            move |mut channel| {
                let (script, hang_up, ended) = (script.clone(), hang_up.clone(), ended.clone());
                tokio::spawn(async move {
                    let Ok(request) = channel.rx.receive().await else { return };
                    match script(dial, request) {
                        Move::Say(reply) => drop(channel.tx.send(&reply).await),
                        Move::Repeat(reply) => while channel.tx.send(&reply).await.is_ok() {},
                        Move::Babble(frames) => {
                            channel.tx.send_encoded(&frames).await.ok();
                            tokio::io::copy(&mut channel, &mut tokio::io::sink()).await.ok();
                        }
                        Move::TakeTree => {
                            while channel.rx.receive::<Piece>().await.is_ok_and(|piece| piece != Piece::End) {
                            }
                            channel.tx.send(&Reply::Done).await.ok();
                        }
                        Move::Stall => channel.rx.hung_up().await,
                        Move::HangUp => hang_up.cancel(),
                        Move::Die => ended.cancel(),
                    }
                });
            },
        )));
        Ok(Box::new(near))
    }

    fn kill(&self) {
        self.ended.cancel();
    }

    async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Error,
    Stall,
    HangUp,
    Die,
}

/// Each start of a machine, and each request to a guest, is one step.
#[derive(Default)]
pub struct Steps {
    pub taken: AtomicUsize,
    pub fault: Mutex<Option<(usize, Fault)>>,
    machines: Mutex<Vec<CancellationToken>>,
}

impl Steps {
    fn next_fault(&self) -> Option<Fault> {
        let step = self.taken.fetch_add(1, Ordering::Relaxed);
        lock(&self.fault).filter(|(at, _)| *at == step).map(|(_, fault)| fault)
    }

    pub fn running_machines(&self) -> usize {
        lock(&self.machines).iter().filter(|ended| !ended.is_cancelled()).count()
    }
}

/// Its guests run no command, and their workspaces always hold one file, `work.txt`.
#[derive(Clone, Default)]
pub struct FakeRuntime(pub Arc<Steps>);

fn answer(request: Request) -> Move {
    let frames = |replies: &[Reply]| {
        Move::Babble(replies.iter().flat_map(|reply| wire::encode(reply).unwrap()).collect())
    };
    let stamp = Stamp::default();
    match request {
        Request::Start { command, .. } => {
            let exit_code = Some(i32::from(command.pid == wire::INTERNAL_PID));
            Move::Say(Reply::Report(Report { exit_code, ..Report::default() }))
        }
        Request::Watch { .. } => {
            Move::Say(Reply::Report(Report { exit_code: Some(137), ..Report::default() }))
        }
        Request::Import(_) => Move::TakeTree,
        Request::Capture { .. } => Move::Say(Reply::Piece(Piece::End)),
        Request::List(_) => frames(&[
            Reply::Listed(Listing::Children(vec![(b"work.txt".to_vec().into(), Child::Leaf(stamp))])),
            Reply::Listed(Listing::Complete),
        ]),
        Request::Fetch(_) => {
            frames(&[Reply::Fetched(Fetched::Leaf { stamp, is_stable: true, mode: 0o644, target: None })])
        }
        _ => Move::Say(Reply::Done),
    }
}

#[async_trait]
impl Runtime for FakeRuntime {
    fn name(&self) -> RuntimeChoice {
        RuntimeChoice::Embedded
    }

    fn image_store(&self) -> String {
        String::new()
    }

    async fn has(&self, _: &Image) -> Result<bool> {
        Ok(true)
    }

    async fn install(&self, _: &Arc<Image>, _: &ProgressMeter) -> Result<()> {
        Ok(())
    }

    async fn start(&self, spec: &MachineSpec<'_>) -> Result<Started> {
        if self.0.next_fault().is_some() {
            return Err(Error::unavailable("the machine did not start"));
        }
        let steps = self.0.clone();
        let machine = ScriptedMachine::new(move |_, request| match steps.next_fault() {
            None => answer(request),
            Some(Fault::Error) => Move::Say(Reply::Failed(wire::Failure {
                kind: wire::FailureKind::Other,
                message: "it failed".into(),
            })),
            Some(Fault::Stall) => Move::Babble(Vec::new()),
            Some(Fault::HangUp) => Move::HangUp,
            Some(Fault::Die) => Move::Die,
        });
        lock(&self.0.machines).push(machine.ended.clone());
        let limits = EnforcedLimits {
            cpus: None,
            memory_mb: None,
            disk_mb: None,
            pids: None,
            ttl_seconds: spec.limits.ttl_seconds,
        };
        Ok(Started {
            machine: Box::new(machine),
            isolation: Isolation::SharedKernel,
            limits,
            reserves_ports: false,
            warnings: Vec::new(),
        })
    }
}

#[async_trait]
impl Runtimes for FakeRuntime {
    fn sweep(&self, _: Survivors) {}

    fn may_have(&self, _: &MachineAddress) -> bool {
        false
    }

    fn release(&self, _: &MachineAddress) {}

    async fn reattach(&self, _: &MachineAddress) -> Result<Option<Box<dyn Machine>>> {
        Ok(None)
    }

    async fn probe(&self, _: &RequestContext) -> Vec<Check> {
        Vec::new()
    }

    async fn choose(&self, _: &RequestContext, _: RuntimeRequest, _: bool) -> Result<Chosen> {
        Ok(Chosen { runtime: Arc::new(self.clone()), warning: None })
    }
}
