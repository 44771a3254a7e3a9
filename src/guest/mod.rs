//! PID 1 of every sandbox: runs commands and moves files for the host.
//!
//! It decides nothing, and holds no secret and no privilege that reaches outside the sandbox. It starts no
//! thread once commands run, so it keeps answering when commands have used up the process limit.

pub mod account;
pub mod container;
mod counters;
pub mod door;
mod export;
mod family;
mod files;
pub mod furnish;
mod gvisor;
mod import;
pub mod jailed;
mod layout;
pub mod machine;
pub mod network;
mod observe;
mod output;
mod plumbing;
pub mod pod;
mod process;
mod renames;
mod settle;
mod shared;
mod stillness;
mod survey;
mod tap;
mod transfer;
mod vitals;
mod warden;
mod workspace;

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::DumpableBehavior;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

pub use self::account::Account;
pub use self::counters::Counters;
use self::export::Memory;
use self::layout::Layout;
pub use self::layout::change_time;
use self::network::Network;
use self::process::Processes;
use self::stillness::{Hold, Stillness};
pub use self::survey::now as coarse_now;
use self::workspace::Workspace;
use crate::confine::powers::Power;
use crate::wire::{self, Channel, Failure, Incident, Offsets, Reply, Report, Request, Transport, Wait};

struct Agent {
    layout: Layout,
    processes: Processes,
    network: Rc<Network>,
    /// The host has brought its files, and has started no command yet.
    filled: tokio::sync::Notify,
    /// Limits that the host cannot see being hit: the kernel's counts, and the warden's.
    counters: Counters,
    incidents: RefCell<Vec<Incident>>,
    /// When the sandbox had been filled.
    ready_at: Cell<(i64, i64)>,
    stillness: Rc<Stillness>,
    pause: Cell<Option<Hold>>,
    /// Of the latest snapshot.
    captured: Cell<Memory>,
}

impl Agent {
    /// `env` is every command's.
    fn new(layout: Layout, env: Vec<(String, String)>, counters: Counters, tun: Option<OwnedFd>) -> Self {
        let (processes, network) = (Processes::new(env), Network::new(tun));
        Self {
            layout,
            processes,
            network,
            filled: Default::default(),
            counters,
            incidents: RefCell::default(),
            ready_at: Cell::default(),
            stillness: Rc::default(),
            pause: Cell::default(),
            captured: Cell::default(),
        }
    }

    /// Reaps children for as long as `work` lasts.
    fn run(self, work: impl AsyncFnOnce(Rc<Self>) -> io::Result<()>) -> io::Result<()> {
        // Commands share this user. Undumpable, the agent cannot be traced and its descriptors cannot be
        // taken; as PID 1, it gets no signal from them that it has no handler for.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        // That goes for Rust's handlers for a stack overflow too: two faults at once would overflow their stack.
        crate::sys::reset_signals();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        LocalSet::new().block_on(&runtime, async {
            let mut exits = signal(SignalKind::child())?;
            // A write past the file size limit must fail, not kill.
            let _ignored = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
            let agent = Rc::new(self);
            let reaper = agent.clone();
            spawn_local(async move {
                while exits.recv().await.is_some() {
                    reaper.processes.reap();
                }
            });
            work(agent).await
        })
    }

    /// Answers requests until the connection ends.
    async fn serve(self: Rc<Self>, connection: impl Transport) {
        let accept = |channel| drop(spawn_local(self.clone().answer(channel)));
        let (host, serving) = wire::serve_and_dial(connection, wire::REQUEST_LIMIT, accept);
        self.network.use_connection(host);
        serving.await;
    }

    async fn answer(self: Rc<Self>, mut channel: Channel) {
        let reply = match channel.rx.receive().await {
            Ok(Request::Connect { port }) => return self.network.let_in(channel, port).await,
            Ok(request) => self.carry_out(request, &mut channel).await,
            Err(error) => Err(error.into()),
        };
        // If the host has gone, there is nobody to tell.
        let _ = channel.tx.send(&reply.unwrap_or_else(Reply::Failed)).await;
    }

    async fn carry_out(&self, request: Request, channel: &mut Channel) -> Result<Reply, Failure> {
        let Self { layout, processes, network, .. } = self;
        let (seconds, nanos) = self.ready_at.get();
        let workspace = Workspace { layout, ready_at: wire::Timestamp { seconds, nanos } };
        match request {
            Request::Start { command, stdin, wait } => {
                let pid = command.pid;
                self.start(command, stdin.into_vec())?;
                self.watch(channel, pid, Offsets::default(), wait).await
            }
            Request::Follow { start, pid, from } => {
                start.map(|(command, stdin)| self.start(command, stdin.into_vec())).transpose()?;
                let process = processes.get(pid)?;
                process.follow(from, channel).await?;
                Ok(self.with_incidents(process.report(Offsets::END)))
            }
            Request::Attach(mut command) => {
                network.equip(&mut command);
                let report = processes.attach(&command, &self.folder_for(&command)?, channel).await?;
                Ok(self.with_incidents(report))
            }
            Request::Watch { pid, from, wait } => self.watch(channel, pid, from, wait).await,
            Request::Feed { pid, input } => processes.get(pid)?.feed(input).map(|()| Reply::Done),
            Request::Converse { pid, said } => processes.get(pid)?.converse(&said, channel).await,
            Request::Signal { pid, signal } => processes.get(pid)?.signal(signal).map(|()| Reply::Done),
            Request::Forget(pids) => {
                pids.into_iter().for_each(|pid| processes.forget(pid));
                Ok(Reply::Done)
            }
            Request::Read { path, range, max_bytes } => {
                files::read(&layout.expand(&path), range, max_bytes, &mut channel.tx).await
            }
            Request::Write { path, content, append } => {
                files::write(layout, &layout.expand(&path), &content, append)
            }
            Request::Receive { path } => {
                transfer::receive(layout, &layout.expand(&path), &mut channel.rx).await
            }
            Request::Send { path, skip } => {
                transfer::send(&layout.expand(&path), skip, &mut channel.tx).await
            }
            Request::Observe { path, skip } => observe::observe(layout.expand(&path), skip, channel).await,
            Request::Import(manner) => {
                Power::for_work(import::receive(layout, manner, &mut channel.rx)).await.map(|()| Reply::Done)
            }
            Request::Export(path) => {
                Power::for_work(export::send(layout, &layout.expand(&path), &mut channel.tx)).await
            }
            Request::ExportWritten(path) => {
                Power::for_work(export::send_written(layout, &layout.expand(&path), &mut channel.tx)).await
            }
            Request::Dependencies(paths) => {
                let paths = paths.into_iter().map(|path| OsString::from_vec(path.into_vec()).into());
                layout.shared.dependencies.replace(paths.collect());
                Ok(Reply::Done)
            }
            Request::Times(paths) => {
                let times =
                    paths.into_iter().map(|path| shared::times(OsString::from_vec(path.into_vec()).as_ref()));
                times
                    .collect::<Result<_, _>>()
                    .map(Reply::Times)
                    .map_err(|error| Failure::io(wire::WORKDIR, error))
            }
            Request::Capture { name, after } => {
                let (_still, earlier) = (self.stillness.hold().await, self.captured.take().if_named(after));
                self.captured
                    .set(Power::for_work(export::capture(layout, name, earlier, &mut channel.tx)).await?);
                Ok(Reply::Piece(wire::Piece::End))
            }
            Request::Pause(is_wanted) => {
                self.pause.set(if is_wanted { Some(self.stillness.hold().await) } else { None });
                Ok(Reply::Done)
            }
            Request::Listening => Ok(Reply::Listening(network.ports.listening(Duration::ZERO))),
            Request::Roll => Ok(Reply::Roll(processes.roll())),
            Request::Vitals => Ok(Reply::Vitals(vitals::measure(layout))),
            Request::List(folders) => Power::for_work(workspace.list(folders, &mut channel.tx)).await,
            Request::Fetch(paths) => Power::for_work(workspace.fetch(paths, &mut channel.tx)).await,
            Request::Amend => Power::for_work(workspace.amend(&mut channel.rx)).await,
            Request::Survey { whole } => {
                survey::send(&layout.shared, (!whole).then(|| self.ready_at.get()), &mut channel.tx).await
            }
            Request::HookUp(hookup) => {
                self.ready_at.set(survey::now());
                self.filled.notify_one();
                network.hook_up(layout, hookup).map(|()| Reply::Done)
            }
            Request::UpdateNetwork(hookup) => network.hook_up(layout, hookup).map(|()| Reply::Done),
            Request::Connect { .. } => {
                Err(Failure::new(wire::FailureKind::Invalid, "a connection has no reply"))
            }
        }
    }

    /// A host whose connection was cut asks again.
    fn start(&self, mut command: wire::Command, stdin: Vec<u8>) -> Result<(), Failure> {
        if command.pid != wire::ASIDE && self.processes.get(command.pid).is_ok() {
            return Ok(());
        }
        self.network.equip(&mut command);
        self.processes.start(&command, &self.folder_for(&command)?, stdin)
    }

    /// A new process enters it while it still has all that the agent has.
    fn folder_for(&self, command: &wire::Command) -> Result<PathBuf, Failure> {
        let folder = self.layout.expand(&command.cwd);
        match self.layout.may_use_hatch(&folder) {
            true => Err(Failure::io(folder.display(), rustix::io::Errno::ACCESS)),
            false => Ok(folder),
        }
    }

    async fn watch(
        &self,
        channel: &mut Channel,
        pid: wire::Pid,
        from: Offsets,
        wait: Wait,
    ) -> Result<Reply, Failure> {
        let process = self.processes.get(pid)?;
        tokio::select! {
            biased;
            () = process.ended() => {}
            // No report would arrive, so its incidents wait for the next.
            () = channel.rx.hung_up() => return Ok(Reply::Done),
            () = std::future::ready(()), if wait.ms == 0 => {}
            () = tokio::time::sleep(Duration::from_millis(wait.ms)) => {}
            () = process.prompted(from), if wait.ends_at_prompt => {}
        }
        let listening = if from == Offsets::END {
            Vec::new()
        } else {
            self.network.ports.listening(network::ports::LATELY)
        };
        Ok(self.with_incidents(Report { listening, ..process.report(from) }))
    }

    fn with_incidents(&self, report: Report) -> Reply {
        Reply::Report(Report {
            incidents: [self.incidents.take(), self.counters.incidents()].concat(),
            ..report
        })
    }

    fn note(&self, incident: Incident) {
        let mut incidents = self.incidents.borrow_mut();
        if !incidents.contains(&incident) {
            incidents.push(incident);
        }
    }
}

/// The agent's own variables, and then these.
fn inherited_with(more: impl IntoIterator<Item = (String, String)>) -> Vec<(String, String)> {
    let text = |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
    std::env::vars_os().filter_map(text).chain(more).collect()
}

/// The runtime makes the sandbox's disk limit the limit on each file's size too.
fn disk_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}
