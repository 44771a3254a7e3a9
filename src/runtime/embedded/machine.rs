//! The daemon's hold on one keeper, and through it on one sandbox.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use async_trait::async_trait;
use rustix::fs::{CWD, RenameFlags};
use rustix::net::{RecvFlags, SendFlags};

use super::{layout, remedy};
use crate::api::{Error, Result};
use crate::guest::{Counters, door};
use crate::jail::{self, Plan};
use crate::runtime::keeper::{Keeper, Keepers, asynchronous};
use crate::runtime::{Machine, RUNAWAY};
use crate::wire::{Incident, Transport};

/// With more at a folder's top, a new start is quicker than moving them one by one.
const MAX_MOVES: usize = 256;

pub struct Jailed {
    keeper: Keeper,
    workspace: PathBuf,
    /// Each new connection is passed to the agent over this.
    door: UnixStream,
    counters: Counters,
}

impl Jailed {
    /// `prepare` makes what the plan refers to. It runs while the keeper loads.
    pub async fn start(
        keepers: &Keepers,
        plan: &Plan,
        prepare: impl FnOnce() -> io::Result<()>,
        counters: Counters,
    ) -> Result<Self> {
        let failed = |error: &dyn std::fmt::Display| {
            Error::unavailable(format!(
                "the embedded runtime cannot start a sandbox: {error}. Run `fumehood doctor` on the host"
            ))
        };
        let spawn = || -> io::Result<Self> {
            let (door, far_door) = UnixStream::pair()?;
            let far_door = OwnedFd::from(far_door).into();
            let keeper = keepers.spawn(jail::MODE, plan.folder.clone(), far_door, Stdio::inherit())?;
            let workspace = plan.folder.join(layout::WORKSPACE);
            prepare().map(|()| Self { keeper, workspace, door, counters })
        };
        let jailed = spawn().map_err(|error| failed(&error))?;
        match jailed.keeper.hand_over(plan).await.map_err(|error| failed(&error))? {
            Ok(()) => Ok(jailed),
            Err(error) => Err(Error::unavailable(remedy::for_setup(&error))),
        }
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

    fn adopt(&self, folder: &Path, bytes: u64) -> Result<bool> {
        let move_in = || -> io::Result<bool> {
            let entries = fs::read_dir(folder)?.take(MAX_MOVES + 1).collect::<io::Result<Vec<_>>>()?;
            // Moving a folder writes its `..`.
            let is_movable = |entry: &fs::DirEntry| {
                entry.metadata().is_ok_and(|found| !found.is_dir() || found.mode() & 0o200 != 0)
            };
            let is_bare = fs::read_dir(&self.workspace).is_ok_and(|mut own| own.next().is_none());
            if !is_bare || entries.len() > MAX_MOVES || !entries.iter().all(is_movable) {
                return Ok(false);
            }
            for entry in entries {
                let place = self.workspace.join(entry.file_name());
                rustix::fs::renameat_with(CWD, entry.path(), CWD, place, RenameFlags::NOREPLACE)?;
            }
            rustix::net::send(&self.keeper.lifeline, &bytes.to_le_bytes(), SendFlags::NOSIGNAL)?;
            fs::remove_dir(folder).map(|()| true)
        };
        move_in()
            .map_err(|error| Error::unavailable(format!("cannot move the workspace in: {error}. Try again")))
    }

    fn incidents(&self) -> Vec<Incident> {
        let mut incidents = self.counters.incidents();
        let mut news = [0; 64];
        if rustix::net::recv(&self.keeper.lifeline, &mut news, RecvFlags::DONTWAIT).is_ok()
            && news.contains(&jail::DISK_FULL)
        {
            incidents.push(Incident::DiskFull);
        }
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
