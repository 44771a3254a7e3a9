//! Commands: starting them, collecting their output, and reaping them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Notify, mpsc, watch};
use tokio::task::spawn_local;

use super::family::{self, Family};
use super::output::{Budget, Output};
use super::plumbing::{Ends, Inlet};
use super::tap::{READ_SIZE, Tap};
use crate::sys::Program;
use crate::wire::{self, Channel, Command, Failure, FailureKind, Input, Offsets, Plumbing, Reply, Report};

const SHELLS: [&str; 5] = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/busybox/sh"];
/// Inputs that may wait for a command to read them.
const QUEUED: usize = 4;
/// How long output must rest before the command is taken to be waiting.
const LULL: Duration = Duration::from_millis(200);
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
    inbox: mpsc::Sender<Input>,
    dialogue: Option<Mutex<UnixStream>>,
    started: RefCell<Vec<String>>,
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

    pub fn roll(&self) -> Vec<wire::Pid> {
        self.by_id.borrow().keys().copied().collect()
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
        let ends_with_input = command.plumbing == Plumbing::Closed && !input.is_empty();
        let process =
            self.spawn(command, cwd, if ends_with_input { Plumbing::Open } else { command.plumbing })?;
        process.keep_output();
        let data = (!input.is_empty()).then(|| Input::Data(input.into()));
        data.into_iter()
            .chain(ends_with_input.then_some(Input::End))
            .try_for_each(|input| process.feed(input))
    }

    /// Runs a command joined to `channel`, at the pace of whoever reads the other end.
    pub async fn attach(
        &self,
        command: &Command,
        cwd: &Path,
        channel: &mut Channel,
    ) -> Result<Report, Failure> {
        let process = self.spawn(command, cwd, command.plumbing)?;
        let feed = async {
            while let Ok(input) = channel.rx.receive().await {
                let _ = process.inbox.send(input).await;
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

    fn spawn(&self, command: &Command, cwd: &Path, plumbing: Plumbing) -> Result<Rc<Process>, Failure> {
        self.make_room_for_output();
        let shell = SHELLS.into_iter().find(|shell| Path::new(shell).exists()).ok_or_else(|| {
            Failure::new(
                FailureKind::Invalid,
                "this sandbox has no /bin/sh to run commands. Use a template that has",
            )
        })?;
        let family = Family::of(command.pid);
        let has_terminal = matches!(plumbing, Plumbing::Terminal(_));
        let start = || {
            let (ends, streams) = Ends::connect(plumbing)?;
            let variables =
                BTreeMap::from_iter(self.env.iter().chain(&command.env).map(|(name, value)| (name, value)));
            let program = Program {
                arguments: [shell, "-c", "--", &command.line]
                    .map(CString::new)
                    .into_iter()
                    .collect::<Result<_, _>>()?,
                variables: variables
                    .into_iter()
                    .map(|(name, value)| CString::new([name, "=", value].concat()))
                    .collect::<Result<_, _>>()?,
                folder: CString::new(cwd.as_os_str().as_encoded_bytes())?,
                streams,
                has_terminal,
                limit: family.surname(),
            };
            io::Result::Ok((program.start()?, ends))
        };
        let failed = |error| Failure::io(format_args!("cannot start a command in {}", cwd.display()), error);
        let (leader, Ends { stdin, stdout, stderr, dialogue }) = start().map_err(failed)?;
        self.started.notify_one();
        super::family::offer_up(leader);

        let tap = |source, name| {
            let output = Output::new(wire::spool_path(command.pid, name).into(), self.spools.clone());
            Rc::new(Tap { source, is_terminal: has_terminal, output: output.into(), moved: Notify::new() })
        };
        let (inbox, inputs) = mpsc::channel(QUEUED);
        let process = Rc::new(Process {
            leader,
            family,
            exit_code: watch::Sender::new(None),
            stdout: tap(Some(stdout), "stdout"),
            stderr: tap(stderr, "stderr"),
            inbox,
            dialogue: dialogue.map(Mutex::new),
            started: RefCell::default(),
        });
        stdin.map(|stdin| spawn_local(process.clone().pass_input(inputs, stdin)));
        spawn_local(process.clone().take_census(format!("{shell} -c -- ")));
        // Only one of Fumehood's own is ever replaced, and nobody waits for that any longer.
        let replaced = self.by_id.borrow_mut().insert(command.pid, process.clone());
        if let Some(abandoned) = replaced.filter(|old| old.live_leader().is_some()) {
            let _ = rustix::process::kill_process_group(abandoned.leader, Signal::KILL);
            abandoned.exit_code.send_replace(Some(128 + libc::SIGKILL));
        }
        Ok(process)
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

    /// Resolves once it has written something beyond `from`, and rests. On a terminal, where what is typed is
    /// output too, it must rest within a line.
    pub async fn prompted(&self, from: Offsets) {
        let written = || Offsets {
            stdout: self.stdout.output.borrow().total(),
            stderr: self.stderr.output.borrow().total(),
        };
        loop {
            let before = written();
            tokio::time::sleep(LULL).await;
            let may_ask = !self.stdout.is_terminal || self.stdout.output.borrow().ends_within_line();
            if before != from && before == written() && may_ask {
                return;
            }
        }
    }

    pub fn feed(&self, input: Input) -> Result<(), Failure> {
        self.inbox.try_send(input).map_err(|refused| {
            let cause = match refused {
                mpsc::error::TrySendError::Full(_) => "it has yet to read its earlier input. Wait, or signal it",
                mpsc::error::TrySendError::Closed(_) => {
                    "its input is closed. Only a running command with `tty`, or `background` and no `stdin`, takes more"
                }
            };
            Failure::new(FailureKind::Invalid, format!("the command takes no input: {cause}"))
        })
    }

    /// Until the input or the command ends. A child that it left still gets what has been queued for a pipe.
    async fn pass_input(self: Rc<Self>, mut inputs: mpsc::Receiver<Input>, mut stdin: Inlet) {
        let pass = async {
            loop {
                let next = tokio::select! { biased; next = inputs.recv() => next, () = self.ended() => None };
                let Some(input) = next else { return };
                if !stdin.take(input).await {
                    return;
                }
            }
        };
        tokio::select! {
            () = pass => {}
            () = self.ended(), if self.stdout.is_terminal => {}
        }
    }

    /// Passes on what it says, until it ends or the host has heard enough.
    pub async fn converse(&self, said: &[u8], channel: &mut Channel) -> Result<Reply, Failure> {
        let dialogue =
            self.dialogue.as_ref().ok_or(Failure::new(FailureKind::Invalid, "it has no dialogue"))?;
        let talk = async {
            let (mut socket, mut heard) = (dialogue.lock().await, Vec::with_capacity(READ_SIZE));
            socket.write_all(said).await?;
            while socket.read_buf(&mut heard).await? > 0 {
                channel.tx.send(&Reply::Data(heard.clone().into())).await.map_err(io::Error::other)?;
                heard.clear();
            }
            io::Result::Ok(())
        };
        tokio::select! {
            biased;
            _ = talk => {}
            () = self.ended() => {}
            () = channel.rx.hung_up() => {}
        }
        Ok(Reply::Done)
    }

    pub fn signal(&self, number: i32) -> Result<(), Failure> {
        let signal =
            Signal::from_named_raw(number).ok_or(Failure::new(FailureKind::Invalid, "no such signal"))?;
        self.family.signal(self.live_leader(), signal);
        Ok(())
    }

    pub fn report(&self, from: Offsets) -> Report {
        let excerpt = |tap: &Tap, from| {
            // Whoever wants no output must not take it from under an attached reader.
            if from != u64::MAX {
                tap.catch_up();
            }
            tap.output.borrow().excerpt(from)
        };
        Report {
            exit_code: *self.exit_code.borrow(),
            stdout: excerpt(&self.stdout, from.stdout),
            stderr: excerpt(&self.stderr, from.stderr),
            started: if self.live_leader().is_none() { self.started.borrow().clone() } else { Vec::new() },
            ..Report::default()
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

    fn keep_output(&self) {
        for tap in [&self.stdout, &self.stderr] {
            spawn_local(tap.clone().keep_all());
        }
    }

    /// Sends its output, up to where that stands when it ends.
    pub async fn follow(&self, from: Offsets, channel: &mut Channel) -> Result<(), wire::Error> {
        let (stdout, stderr) = (&self.stdout, &self.stderr);
        let (cursors, mut ends) = ([stdout.follow(from.stdout), stderr.follow(from.stderr)], None);
        channel.tx.send(&Reply::Done).await?;
        loop {
            if ends.is_none() && self.live_leader().is_none() {
                ends = Some([stdout.catch_up(), stderr.catch_up()]);
            }
            let mut has_sent = false;
            for (index, cursor) in cursors.iter().enumerate() {
                if let Some((offset, bytes)) = cursor.advance(ends.map_or(u64::MAX, |ends| ends[index])) {
                    let output = Reply::Output { is_stderr: index == 1, offset, bytes: bytes.into() };
                    has_sent = channel.tx.send(&output).await.map(|()| true)?;
                }
            }
            match (has_sent, ends) {
                (true, _) => {}
                (false, Some(_)) => return Ok(()),
                (false, None) => tokio::select! {
                    () = stdout.moved.notified() => {}
                    () = stderr.moved.notified() => {}
                    () = self.ended() => {}
                    () = channel.rx.hung_up() => return Err(wire::Error::Closed),
                },
            }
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
