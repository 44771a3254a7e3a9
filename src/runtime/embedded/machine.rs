//! The daemon's handle on one shim, and through the shim on one embedded sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use async_trait::async_trait;
use rustix::net::RecvFlags;

use crate::api::{Error, Result, SandboxId};
use crate::guest::{Counters, control_socket};
use crate::jail::{self, Plan};
use crate::runtime::Jail;
use crate::runtime::machine::{DISK_LIMIT_EXCEEDED, Machine};
use crate::runtime::shim::{Shim, Shims, into_tokio};
use crate::wire::{Incident, SetupError, Transport};

pub struct JailedMachine {
    shim: Shim,
    /// Each new connection is passed to the guest over this socket.
    connection_socket: UnixStream,
    counters: Counters,
    /// The folder that holds what the sandbox writes, unless that is persistent.
    folder: Option<PathBuf>,
    jail: Jail,
}

impl JailedMachine {
    /// Starts a shim and sends it the plan. `prepare` creates what the plan refers to, and runs while the shim loads.
    ///
    /// The inner result has the caches that are read-only, or the step that the shim failed at.
    pub async fn start(
        shims: &Shims,
        id: &SandboxId,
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
            let (connection_socket, guest_end) = UnixStream::pair()?;
            let guest_end = OwnedFd::from(guest_end).into();
            let shim = shims.spawn(jail::MODE, plan.folder.clone(), guest_end, Stdio::inherit())?;
            let folder = plan.persistent_folder.is_none().then(|| plan.folder.clone());
            let jail = Jail {
                id: id.clone(),
                pid: 0,
                ids: (plan.account.uid, plan.account.gid),
                cores: plan.cores.clone(),
            };
            prepare().map(|()| Self { shim, connection_socket, counters, folder, jail })
        };
        let mut jailed = spawn().map_err(|error| failed(&error))?;
        let outcome = jailed.shim.send_plan(plan).await.map_err(|error| failed(&error))?;
        Ok(outcome.map(|(pid, read_only_caches)| {
            jailed.jail.pid = pid;
            (jailed, read_only_caches)
        }))
    }
}

#[async_trait]
impl Machine for JailedMachine {
    async fn dial(&self) -> Result<Box<dyn Transport>> {
        let connect = || {
            let (near, far) = UnixStream::pair()?;
            control_socket::send_connection(&self.connection_socket, far.as_fd())
                .and_then(|()| into_tokio(near))
        };
        let connection = connect()
            .map_err(|error| Error::unavailable(format!("the sandbox cannot be reached: {error}")))?;
        Ok(Box::new(connection))
    }

    fn incidents(&self) -> Vec<Incident> {
        let mut incidents = self.counters.incidents();
        let mut events = [0; 1024];
        // The read fails when the shim has reported nothing new.
        let _ = rustix::net::recv(&self.shim.control_socket, &mut events, RecvFlags::DONTWAIT);
        let kinds = [(jail::OUT_OF_MEMORY, Incident::OutOfMemory), (jail::DISK_FULL, Incident::DiskFull)];
        incidents.extend(
            kinds.into_iter().filter_map(|(byte, incident)| events.contains(&byte).then_some(incident)),
        );
        incidents
    }

    fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    fn jail(&self) -> Option<&Jail> {
        Some(&self.jail)
    }

    fn kill(&self) {
        self.shim.stop();
    }

    async fn ended(&self) {
        self.shim.ended.cancelled().await;
    }

    fn exit_cause(&self) -> Option<String> {
        if !self.shim.ended.is_cancelled() {
            None
        } else if self.incidents().contains(&Incident::DiskFull) {
            Some(DISK_LIMIT_EXCEEDED.into())
        } else {
            Some("its first process was killed, most likely for lack of memory".into())
        }
    }
}
