//! PID 1 of every sandbox: runs commands and moves files for the host.
//!
//! It decides nothing, and holds no secret and no privilege that its commands lack. It has one thread,
//! so it keeps answering when commands have used up the process limit.

mod export;
mod family;
mod files;
mod import;
mod output;
mod process;

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::DumpableBehavior;
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};

use self::process::Processes;
use crate::wire::{self, Area, Channel, Failure, Offsets, Reply, Request};

/// The argument that makes the guest binary an agent.
pub const MODE: &str = "agent";

/// Serves each connection that is passed in over stdin, a Unix socket, until that socket closes.
pub fn main() -> io::Result<()> {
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
        let processes = Rc::new(Processes::new());
        let reaper = processes.clone();
        spawn_local(async move {
            while exits.recv().await.is_some() {
                reaper.reap();
            }
        });
        let door = socket(io::stdin().as_fd().try_clone_to_owned()?)?;
        while let Some(connection) =
            door.async_io(tokio::io::Interest::READABLE, || next_connection(&door)).await?
        {
            let processes = processes.clone();
            spawn_local(wire::serve(socket(connection)?, wire::REQUEST_LIMIT, move |channel| {
                spawn_local(answer(processes.clone(), channel));
            }));
        }
        Ok(())
    })
}

fn socket(descriptor: OwnedFd) -> io::Result<UnixStream> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    UnixStream::from_std(descriptor.into())
}

fn next_connection(door: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(door, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}

async fn answer(processes: Rc<Processes>, mut channel: Channel) {
    let reply = carry_out(&processes, &mut channel).await.unwrap_or_else(Reply::Failed);
    // If the host has gone, there is nobody to tell.
    let _ = channel.tx.send(&reply).await;
}

async fn carry_out(processes: &Processes, channel: &mut Channel) -> Result<Reply, Failure> {
    let watch = async |channel: &mut Channel, pid, from, wait_ms| {
        let process = processes.get(pid)?;
        tokio::select! {
            biased;
            () = process.ended() => {}
            () = channel.rx.hung_up() => {}
            () = tokio::time::sleep(Duration::from_millis(wait_ms)) => {}
        }
        Ok(Reply::Report(process.report(from)))
    };
    match channel.rx.receive().await? {
        Request::Start { command, stdin, wait_ms } => {
            processes.start(&command, stdin.into_vec())?;
            watch(channel, command.pid, Offsets::default(), wait_ms).await
        }
        Request::Attach(command) => processes.attach(&command, channel).await.map(Reply::Report),
        Request::Watch { pid, from, wait_ms } => watch(channel, pid, from, wait_ms).await,
        Request::Signal { pid, signal } => processes.get(pid)?.signal(signal).map(|()| Reply::Done),
        Request::Forget(pids) => {
            pids.into_iter().for_each(|pid| processes.forget(pid));
            Ok(Reply::Done)
        }
        Request::Read { path, range, max_bytes } => {
            files::read(&expand(&path), range, max_bytes, &mut channel.tx).await
        }
        Request::Write { path, content, append } => files::write(&expand(&path), &content, append),
        Request::Import => import::receive(&mut channel.rx).await.map(|()| Reply::Done),
        Request::Export(folders) => export::send(&folders, &mut channel.tx).await,
    }
}

/// The runtime makes the sandbox's disk limit the limit on each file's size too.
fn disk_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}

fn folder_of(area: Area) -> PathBuf {
    match area {
        Area::Workspace => wire::WORKDIR.into(),
        Area::Home => std::env::var_os("HOME").map_or_else(|| "/root".into(), PathBuf::from),
        Area::System => "/".into(),
    }
}

fn expand(path: &str) -> PathBuf {
    match path.strip_prefix('~') {
        Some(rest) => folder_of(Area::Home).join(rest.trim_start_matches('/')),
        None => path.into(),
    }
}
