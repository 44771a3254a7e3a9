//! The daemon's hold on one keeper, and through it on one sandbox.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use async_trait::async_trait;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown};
use tokio::process::Child;
use tokio_util::sync::CancellationToken;

use super::remedy;
use crate::api::{Error, Result};
use crate::guest::Counters;
use crate::jail::{self, Plan};
use crate::runtime::{Machine, RUNAWAY};
use crate::wire::{self, Incident, SetupError, Transport};

pub struct Keeper {
    /// The sandbox lives exactly as long as this is open. The kernel closes it if the daemon is killed.
    lifeline: UnixStream,
    /// Each new connection is passed to the agent over this.
    door: UnixStream,
    counters: Counters,
    ended: CancellationToken,
}

impl Keeper {
    /// `prepare` makes what the plan refers to. It runs while the keeper loads.
    pub async fn start(
        guest: &File,
        plan: &Plan,
        prepare: impl FnOnce() -> io::Result<()>,
        counters: Counters,
    ) -> Result<Self> {
        let failed = |error: &dyn std::fmt::Display| {
            Error::unavailable(format!(
                "the embedded runtime cannot start a sandbox: {error}. Run `fumehood doctor` on the host"
            ))
        };
        let keeper = Self::spawn(guest, plan.folder.clone(), counters).map_err(|error| failed(&error))?;
        prepare().map_err(|error| failed(&error))?;
        match keeper.hand_over(plan).await.map_err(|error| failed(&error))? {
            Ok(()) => Ok(keeper),
            Err(error) => Err(Error::unavailable(remedy::for_setup(&error))),
        }
    }

    fn spawn(guest: &File, folder: PathBuf, counters: Counters) -> io::Result<Self> {
        let (lifeline, far_lifeline) = UnixStream::pair()?;
        let (door, far_door) = UnixStream::pair()?;
        let child = tokio::process::Command::new(format!("/proc/self/fd/{}", guest.as_raw_fd()))
            .arg0("fumehood-guest")
            .arg(jail::MODE)
            .env_clear()
            .stdin(OwnedFd::from(far_lifeline))
            .stdout(OwnedFd::from(far_door))
            .spawn()?;
        let ended = CancellationToken::new();
        tokio::spawn(outlive(child, folder, ended.clone()));
        Ok(Self { lifeline, door, counters, ended })
    }

    async fn hand_over(
        &self,
        plan: &Plan,
    ) -> std::result::Result<std::result::Result<(), SetupError>, wire::Error> {
        let mut lifeline = asynchronous(self.lifeline.try_clone()?)?;
        wire::send(&mut lifeline, plan).await?;
        wire::receive(&mut lifeline, wire::REPLY_LIMIT).await
    }
}

/// Waits for the keeper, and finishes its work if it could not.
async fn outlive(mut keeper: Child, folder: PathBuf, ended: CancellationToken) {
    if !keeper.wait().await.is_ok_and(|status| status.success()) {
        let _ = tokio::task::spawn_blocking(move || super::clean_up(&folder)).await;
    }
    ended.cancel();
}

fn asynchronous(socket: UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

#[async_trait]
impl Machine for Keeper {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let connect = || {
            let (near, far) = UnixStream::pair()?;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let descriptors = [far.as_fd()];
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            rustix::net::sendmsg(
                &self.door,
                &[IoSlice::new(&[0])],
                &mut control,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            )?;
            asynchronous(near)
        };
        let connection = connect()
            .map_err(|error| Error::unavailable(format!("the sandbox cannot be reached: {error}")))?;
        Ok(Box::new(connection))
    }

    fn incidents(&self) -> Vec<Incident> {
        let mut incidents = self.counters.incidents();
        let mut news = [0; 64];
        if rustix::net::recv(&self.lifeline, &mut news, RecvFlags::DONTWAIT).is_ok()
            && news.contains(&jail::DISK_FULL)
        {
            incidents.push(Incident::DiskFull);
        }
        incidents
    }

    fn kill(&self) {
        let _ = rustix::net::shutdown(&self.lifeline, Shutdown::Write);
    }

    async fn ended(&self) {
        self.ended.cancelled().await;
    }

    fn fate(&self) -> Option<String> {
        self.ended.is_cancelled().then(|| match self.incidents().contains(&Incident::DiskFull) {
            true => RUNAWAY.into(),
            false => "its first process was killed, most likely for lack of memory".into(),
        })
    }
}
