//! Commands: starting them, collecting their output, and reaping them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;

use super::family::{self, Family};
use super::output::{Budget, Output};
use crate::wire::{self, Channel, Command, Failure, FailureKind, Input, Offsets, Reply, Report};

const SHELLS: [&str; 5] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/busybox/sh"];
const READ_SIZE: usize = 64 << 10;
const FIRST_CENSUS: Duration = Duration::from_millis(10);
const SLOWEST_CENSUS: Duration = Duration::from_secs(2);

pub struct Processes {
    by_id: RefCell<BTreeMap<wire::Pid, Rc<Process>>>,
    spools: Rc<Budget>,
    env: Vec<(String, String)>,
    started: Notify,
}

pub struct Process {
    leader: Pid,
    family: Family,
    exit_code: watch::Sender<Option<i32>>,
    stdout: Rc<Tap>,
    stderr: Rc<Tap>,
    started: RefCell<Vec<String>>,
}

/// A pipe from a command, and what has been kept of it.
struct Tap {
    pipe: pipe::Receiver,
    output: RefCell<Output>,
}

impl Processes {
    pub fn new(env: Vec<(String, String)>) -> Self {
        Self {
            by_id: RefCell::default(),
            spools: Budget::new(super::disk_limit()),
            env,
            started: Notify::new(),
        }
    }

    /// Resolves at once if a command has started since the last time.
    pub async fn next_start(&self) {
        self.started.notified().await;
    }

    pub fn get(&self, pid: wire::Pid) -> Result<Rc<Process>, Failure> {
        let process = self.by_id.borrow().get(&pid).cloned();
        process.ok_or_else(|| Failure::new(FailureKind::NotFound, format!("no process p{pid}")))
    }

    pub fn forget(&self, pid: wire::Pid) {
        self.by_id.borrow_mut().remove(&pid);
    }

    /// Starts a command whose output is kept, to be read by offset.
    pub fn start(&self, command: &Command, cwd: &Path, input: Vec<u8>) -> Result<(), Failure> {
        let (process, stdin) = self.spawn(command, cwd, !input.is_empty())?;
        if let Some(mut stdin) = stdin {
            spawn_local(async move { stdin.write_all(&input).await });
        }
        process.keep_output();
        Ok(())
    }

    /// Runs a command joined to `channel`, at the pace of whoever reads the other end.
    pub async fn attach(
        &self,
        command: &Command,
        cwd: &Path,
        channel: &mut Channel,
    ) -> Result<Report, Failure> {
        let (process, mut stdin) = self.spawn(command, cwd, true)?;
        let feed = async {
            while let Ok(input) = channel.rx.receive().await {
                match (input, &mut stdin) {
                    (Input::Data(bytes), Some(pipe)) => drop(pipe.write_all(&bytes).await),
                    _ => stdin = None,
                }
            }
        };
        let relayed = tokio::select! {
            relayed = process.relay(&mut channel.tx) => relayed,
            () = feed => Err(wire::Error::Closed),
        };
        process.keep_output();
        relayed?;
        Ok(process.report(Offsets::END))
    }

    fn spawn(
        &self,
        command: &Command,
        cwd: &Path,
        piped: bool,
    ) -> Result<(Rc<Process>, Option<pipe::Sender>), Failure> {
        self.make_room_for_output();
        let shell = SHELLS.into_iter().find(|shell| Path::new(shell).exists()).ok_or_else(|| {
            Failure::new(
                FailureKind::Invalid,
                "this sandbox has no /bin/sh to run commands. Use a template that has",
            )
        })?;
        let family = Family::of(command.pid);
        let mut launch = std::process::Command::new(shell);
        launch.args(["-c", "--", &command.line]).current_dir(cwd);
        launch.envs(self.env.iter().chain(&command.env).cloned());
        launch.stdin(if piped { Stdio::piped() } else { Stdio::null() });
        launch.stdout(Stdio::piped()).stderr(Stdio::piped());
        family.found(&mut launch);

        let failed = |error| Failure::io(format_args!("cannot start a command in {}", cwd.display()), error);
        let mut child = launch.spawn().map_err(failed)?;
        self.started.notify_one();
        // When memory ends, the kernel should pick a command and not the agent. The child cannot set this
        // itself, being undumpable until its exec.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");

        let tap = |pipe: Option<OwnedFd>, name| -> io::Result<Rc<Tap>> {
            let pipe = pipe::Receiver::from_owned_fd(pipe.ok_or(io::ErrorKind::BrokenPipe)?)?;
            Ok(Rc::new(Tap {
                pipe,
                output: RefCell::new(Output::new(
                    wire::spool_path(command.pid, name).into(),
                    self.spools.clone(),
                )),
            }))
        };
        let process = Rc::new(Process {
            leader: Pid::from_child(&child),
            family,
            exit_code: watch::Sender::new(None),
            stdout: tap(child.stdout.take().map(Into::into), "stdout").map_err(failed)?,
            stderr: tap(child.stderr.take().map(Into::into), "stderr").map_err(failed)?,
            started: RefCell::default(),
        });
        spawn_local(process.clone().take_census(format!("{shell} -c -- ")));
        self.by_id.borrow_mut().insert(command.pid, process.clone());
        let stdin = child.stdin.take().map(|stdin| pipe::Sender::from_owned_fd(stdin.into()));
        Ok((process, stdin.transpose().map_err(failed)?))
    }

    /// Drops the oldest spool files. The latest command's stay, since this one may be about to read them.
    fn make_room_for_output(&self) {
        let by_id = self.by_id.borrow();
        for process in by_id.values().rev().skip(1).rev().take_while(|_| self.spools.is_tight()) {
            [&process.stdout, &process.stderr].iter().for_each(|tap| tap.output.borrow_mut().discard_spool());
        }
    }

    /// Collects every child that has ended, orphans included.
    pub fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let by_id = self.by_id.borrow();
            if let Some(process) = by_id.values().find(|process| process.live_leader() == Some(pid)) {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                process.exit_code.send_replace(code);
            }
        }
    }
}

impl Process {
    fn live_leader(&self) -> Option<Pid> {
        self.exit_code.borrow().is_none().then_some(self.leader)
    }

    /// Resolves when the shell has exited. Children that it left may still hold its pipes open.
    pub async fn ended(&self) {
        let _ = self.exit_code.subscribe().wait_for(Option::is_some).await;
    }

    pub fn signal(&self, number: i32) -> Result<(), Failure> {
        let signal =
            Signal::from_named_raw(number).ok_or(Failure::new(FailureKind::Invalid, "no such signal"))?;
        self.family.signal(self.live_leader(), signal);
        Ok(())
    }

    pub fn report(&self, from: Offsets) -> Report {
        let excerpt = |tap: &Tap, from| {
            let mut output = tap.output.borrow_mut();
            // Whoever wants no output must not take it from under an attached reader.
            if from != u64::MAX {
                output.push(&tap.take_waiting());
            }
            output.excerpt(from)
        };
        Report {
            exit_code: *self.exit_code.borrow(),
            stdout: excerpt(&self.stdout, from.stdout),
            stderr: excerpt(&self.stderr, from.stderr),
            incidents: Vec::new(),
            started: if self.live_leader().is_none() { self.started.borrow().clone() } else { Vec::new() },
        }
    }

    /// Looks, ever less often, at what runs in the command's session. Whatever is quick goes unseen.
    async fn take_census(self: Rc<Self>, own_shell: String) {
        let mut pause = FIRST_CENSUS;
        while tokio::time::timeout(pause, self.ended()).await.is_err() {
            let mut started = self.started.borrow_mut();
            for line in family::session(self.leader).filter(|line| !line.starts_with(&own_shell)) {
                if started.len() == wire::MAX_STARTED {
                    return;
                } else if !started.contains(&line) {
                    started.push(line);
                }
            }
            pause = (pause * 3 / 2).min(SLOWEST_CENSUS);
        }
    }

    /// Keeps all further output, for as long as anything holds the pipes.
    fn keep_output(&self) {
        for tap in [self.stdout.clone(), self.stderr.clone()] {
            spawn_local(async move {
                while let Some(bytes) = tap.next().await {
                    tap.output.borrow_mut().push(&bytes);
                    tokio::task::yield_now().await;
                }
            });
        }
    }

    async fn relay(&self, tx: &mut wire::Sender) -> Result<(), wire::Error> {
        while self.live_leader().is_some() {
            tokio::select! {
                Some(bytes) = self.stdout.next() => tx.send(&Reply::Stdout(bytes.into())).await?,
                Some(bytes) = self.stderr.next() => tx.send(&Reply::Stderr(bytes.into())).await?,
                () = self.ended() => {}
            }
        }
        for (tap, reply) in [(&self.stdout, Reply::Stdout as fn(_) -> _), (&self.stderr, Reply::Stderr)] {
            for bytes in tap.take_waiting().chunks(READ_SIZE) {
                tx.send(&reply(bytes.to_vec().into())).await?;
            }
        }
        Ok(())
    }
}

impl Tap {
    /// The next bytes, or `None` once nothing holds the pipe open.
    async fn next(&self) -> Option<Vec<u8>> {
        loop {
            self.pipe.readable().await.ok()?;
            let mut bytes = Vec::with_capacity(READ_SIZE);
            match self.pipe.try_read_buf(&mut bytes) {
                Ok(1..) => return Some(bytes),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => return None,
            }
        }
    }

    /// What is in the pipe at this moment, and no more: a child that never stops writing cannot hold
    /// up the report of its parent's exit.
    fn take_waiting(&self) -> Vec<u8> {
        let waiting = rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0);
        let mut bytes = vec![0; usize::try_from(waiting).unwrap_or(0)];
        let read = if bytes.is_empty() { 0 } else { rustix::io::read(&self.pipe, &mut bytes).unwrap_or(0) };
        bytes.truncate(read);
        bytes
    }
}
