//! The daemon's hold on one keeper, and through it on one sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;

use async_trait::async_trait;
use rustix::net::RecvFlags;

use crate::api::{Error, Result};
use crate::guest::{Counters, door};
use crate::jail::{self, Plan};
use crate::runtime::keeper::{Keeper, Keepers, asynchronous};
use crate::runtime::{Machine, RUNAWAY};
use crate::wire::{Incident, SetupError, Transport};

pub struct Jailed {
    keeper: Keeper,
    /// Each new connection is passed to the agent over this.
    door: UnixStream,
    counters: Counters,
}

impl Jailed {
    /// `prepare` makes what the plan refers to. It runs while the keeper loads.
    ///
    /// The inner result has the caches that are read-only, or the step that the keeper failed at.
    pub async fn start(
        keepers: &Keepers,
        plan: &Plan,
        prepare: impl FnOnce() -> io::Result<()>,
        counters: Counters,
    ) -> Result<std::result::Result<(Self, Vec<PathBuf>), SetupError>> {
        let failed = |error: &dyn std::fmt::Display| {
            Error::unavailable(format!(
                "the embedded runtime cannot start a sandbox: {error}. Run `fumehood doctor` on the host"
            ))
        };
        let spawn = || -> io::Result<Self> {
            let (door, far_door) = UnixStream::pair()?;
            let far_door = OwnedFd::from(far_door).into();
            let keeper = keepers.spawn(jail::MODE, plan.folder.clone(), far_door, Stdio::inherit())?;
            prepare().map(|()| Self { keeper, door, counters })
        };
        let jailed = spawn().map_err(|error| failed(&error))?;
        let outcome: jail::Outcome = jailed.keeper.hand_over(plan).await.map_err(|error| failed(&error))?;
        Ok(outcome.map(|read_only_caches| (jailed, read_only_caches)))
    }
}

#[async_trait]
impl Machine for Jailed {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let connect = || {
            let (near, far) = UnixStream::pair()?;
            door::hand_in(&self.door, far.as_fd()).and_then(|()| asynchronous(near))
        };
        let connection = connect()
            .map_err(|error| Error::unavailable(format!("the sandbox cannot be reached: {error}")))?;
        Ok(Box::new(connection))
    }

    fn incidents(&self) -> Vec<Incident> {
        let mut incidents = self.counters.incidents();
        let mut news = [0; 1024];
        let _ = rustix::net::recv(&self.keeper.lifeline, &mut news, RecvFlags::DONTWAIT);
        let kinds = [(jail::OUT_OF_MEMORY, Incident::OutOfMemory), (jail::DISK_FULL, Incident::DiskFull)];
        incidents.extend(
            kinds.into_iter().filter_map(|(byte, incident)| news.contains(&byte).then_some(incident)),
        );
        incidents
    }

    fn kill(&self) {
        self.keeper.let_go();
    }

    async fn ended(&self) {
        self.keeper.ended.cancelled().await;
    }

    fn fate(&self) -> Option<String> {
        self.keeper.ended.is_cancelled().then(|| match self.incidents().contains(&Incident::DiskFull) {
            true => RUNAWAY.into(),
            false => "its first process was killed, most likely for lack of memory".into(),
        })
    }
}
