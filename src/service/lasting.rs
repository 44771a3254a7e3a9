//! Keeping a persistent sandbox, so that it can start again after any end but `destroy`.
//!
//! Its checkpoint in the store says that it exists. Where the runtime can keep a folder, its files are there,
//! and nothing that was written is ever lost. Elsewhere they are in the checkpoint, which is renewed as they change.
//! In a cluster its workspace is on a volume claim as well, which is never behind.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::capture::{self, Depth};
use super::makeup::Makeup;
use super::processes::Role;
use super::sandbox::{Origin, Sandbox};
use super::{guest, snapshots, tether};
use crate::api::audit::Event;
use crate::api::{Error, Name, Result, SandboxId, SandboxInfo, Signal, Volumes};
use crate::runtime::{self, Claims};
use crate::store::{Purpose, StateFolder, Store};
use crate::util::{blocking, lock};
use crate::wire::Request;

/// A call waits for its checkpoint if the last one took no longer.
const QUICK: Duration = Duration::from_millis(500);
/// Between checkpoints that no call has asked for, and at least so many times as long as one takes.
const INTERVAL: (Duration, u32) = (Duration::from_secs(60), 20);
/// After a slow one, this many times as long passes before the next.
const REST: u32 = 4;
/// How long services get to end by themselves, and the last checkpoint to be taken.
const GRACE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(600);

/// A file in a folder whose `create` succeeded. The folder then stays, even if the store has lost its record.
const MARK: &str = "kept";

/// What a checkpoint holds besides files. It is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Resident {
    pub info: SandboxInfo,
    pub makeup: Makeup,
    pub volumes: Volumes,
    pub has_folder: bool,
    /// Where its volume claim is, if it has one.
    pub claim_at: Option<String>,
}

/// What has a persistent sandbox's files, besides its checkpoint.
pub enum Keeper {
    Nothing,
    Folder,
    Claim(Arc<dyn Claims>),
}

pub struct Lasting {
    id: SandboxId,
    pub store: Arc<Store>,
    keeper: Keeper,
    /// Holds its [`MARK`]. For a [`Keeper::Folder`], also a folder for it, and one for each sidecar.
    home: PathBuf,
    /// False until its `create` has succeeded, and again once it is destroyed.
    is_kept: AtomicBool,
    /// It is being destroyed, but not at the cost of its unapplied work.
    may_stay: AtomicBool,
    wanted: Notify,
    /// The last checkpoint's time.
    took: Mutex<Duration>,
}

impl Lasting {
    pub fn new(id: SandboxId, store: Arc<Store>, state: &StateFolder, keeper: Keeper, is_kept: bool) -> Self {
        Self {
            home: state.persistent().join(&*id),
            id,
            store,
            keeper,
            is_kept: is_kept.into(),
            may_stay: false.into(),
            wanted: Notify::new(),
            took: Mutex::default(),
        }
    }

    /// Its own, or a service's.
    pub fn folder_of(&self, service: Option<&Name>) -> Option<PathBuf> {
        self.has_folder()
            .then(|| self.home.join(service.map_or("sandbox".into(), |name| format!("service-{name}"))))
    }

    fn has_folder(&self) -> bool {
        matches!(self.keeper, Keeper::Folder)
    }

    pub fn has_claim(&self) -> bool {
        matches!(self.keeper, Keeper::Claim(_))
    }

    pub fn is_kept(&self) -> bool {
        self.is_kept.load(Ordering::Relaxed)
    }

    /// Nothing of it is to outlive its machine.
    pub fn give_up(&self, is_forced: bool) {
        self.may_stay.store(!is_forced, Ordering::Relaxed);
        self.is_kept.store(false, Ordering::Relaxed);
    }

    /// Takes that back, unless it was forced. Returns whether it stays.
    pub fn reprieve(&self) -> bool {
        self.is_kept.fetch_or(self.may_stay.load(Ordering::Relaxed), Ordering::Relaxed);
        self.is_kept()
    }

    /// For when its machines have ended.
    pub async fn let_go(&self) {
        if !self.is_kept() {
            let (store, id, home) = (self.store.clone(), self.id.clone(), self.home.clone());
            match (blocking(move || forget(&store, &id, Some(&home))).await, &self.keeper) {
                (Err(error), _) => {
                    tracing::warn!(sandbox = %self.id, %error, "a destroyed sandbox is still stored")
                }
                (_, Keeper::Claim(claims)) => claims.release(&self.id).await,
                _ => {}
            }
        }
    }

    /// The first makes it persistent.
    pub async fn checkpoint(&self, sandbox: &Sandbox, is_first: bool) -> Result<()> {
        let depth = if self.has_folder() { Depth::WithoutFiles } else { Depth::Whole };
        if !is_first && depth == Depth::WithoutFiles && !capture::lags(sandbox).await {
            return Ok(());
        }
        let (store, began) = (self.store.clone(), Instant::now());
        let saved = save(&self.store, sandbox, depth).await;
        *lock(&self.took) = began.elapsed();
        saved?;
        if is_first && !matches!(self.keeper, Keeper::Nothing) {
            fs::create_dir_all(&self.home)
                .and_then(|()| fs::write(self.home.join(MARK), ""))
                .map_err(|error| Error::unavailable(format!("{}: {error}", self.home.display())))?;
        }
        self.is_kept.fetch_or(is_first, Ordering::Relaxed);
        blocking(move || Ok(store.remove_replaced()?)).await
    }

    async fn renew_soon(&self, sandbox: &Sandbox) {
        let is_quick = *lock(&self.took) <= QUICK;
        if !is_quick || tokio::time::timeout(2 * QUICK, self.renew(sandbox)).await.is_err() {
            self.wanted.notify_one();
        }
    }

    async fn renew(&self, sandbox: &Sandbox) {
        if let Err(error) = self.checkpoint(sandbox, false).await {
            sandbox.remark(format!("its latest changes would not outlive the daemon: {}", error.message));
        }
    }
}

impl Drop for Lasting {
    fn drop(&mut self) {
        // Its start has failed, or was called off.
        let (id, home) = (self.id.clone(), self.home.clone());
        match (std::mem::replace(&mut self.keeper, Keeper::Nothing), tokio::runtime::Handle::try_current()) {
            _ if self.is_kept() => {}
            (Keeper::Folder, _) if home.exists() => drop(std::thread::spawn(move || remove_folder(&home))),
            (Keeper::Claim(claims), Ok(tasks)) => drop(tasks.spawn(async move { claims.release(&id).await })),
            _ => {}
        }
    }
}

/// Puts a new checkpoint in the store.
pub async fn save(store: &Arc<Store>, sandbox: &Sandbox, depth: Depth) -> Result<()> {
    let Origin { makeup, volumes, lasting, .. } = &sandbox.origin;
    let resident = Resident {
        info: sandbox.info.clone(),
        makeup: makeup.clone(),
        volumes: volumes.as_ref().map(|attached| attached.volumes.clone()).unwrap_or_default(),
        has_folder: lasting.as_ref().is_some_and(Lasting::has_folder),
        claim_at: lasting.as_ref().and_then(|lasting| match &lasting.keeper {
            Keeper::Claim(claims) => Some(claims.place()),
            _ => None,
        }),
    };
    let purpose =
        Purpose::Checkpoint(sandbox.id().clone(), serde_json::to_string(&resident).map_err(Error::internal)?);
    capture::save(store, sandbox, (snapshots::record_with_origin(sandbox, None)?, purpose), depth)
        .await
        .map(drop)
}

fn of(sandbox: &Sandbox) -> Option<&Lasting> {
    sandbox.origin.lasting.as_ref().filter(|lasting| lasting.is_kept())
}

/// For the end of a call that may have written something.
pub async fn note_change(sandbox: &Sandbox) {
    if let Some(lasting) = of(sandbox).filter(|lasting| !lasting.has_folder()) {
        lasting.renew_soon(sandbox).await;
    }
}

/// For when files may have passed to or from the host. A kept folder, or a machine that outlives the daemon, has
/// them already, so its base must not lag.
pub async fn note_exchange(sandbox: &Sandbox) {
    if let Err(error) = tether::record(sandbox, false).await {
        sandbox.remark(format!(
            "after a restart of the daemon its changes would be misjudged: {}",
            error.message
        ));
    }
    match of(sandbox) {
        Some(lasting) if lasting.has_folder() => lasting.renew_soon(sandbox).await,
        Some(lasting) if sandbox.origin.tether.is_some() && capture::lags(sandbox).await => {
            lasting.renew(sandbox).await
        }
        _ => {}
    }
}

/// Renews the checkpoint for as long as the sandbox lives.
pub async fn keep_current(sandbox: &Sandbox) {
    let Some(lasting) = &sandbox.origin.lasting else { return };
    let took = || *lock(&lasting.took);
    loop {
        let is_wanted = tokio::time::timeout(INTERVAL.0.max(took() * INTERVAL.1), lasting.wanted.notified())
            .await
            .is_ok();
        if lasting.is_kept() && (is_wanted || lasting.has_folder() || !sandbox.is_paused()) {
            capture::note_agents_edits(sandbox).await;
            lasting.renew(sandbox).await;
            tokio::time::sleep(took() * REST).await;
        }
    }
}

/// Makes it ready to be killed and started again. False if it is not to be.
pub async fn stop(sandbox: &Sandbox) -> bool {
    let Some(lasting) = of(sandbox) else { return false };
    capture::note_agents_edits(sandbox).await;
    let _ = tokio::time::timeout(GRACE, end_services(sandbox)).await;
    if let Err(error) = guest::within(PATIENCE, lasting.checkpoint(sandbox, false)).await {
        sandbox.journal.note(Event::Lost { cause: error.message });
    }
    true
}

/// So that those which keep their data in memory write it out.
async fn end_services(sandbox: &Sandbox) {
    let (_, mut ending) = (sandbox.pause_if(|| false).await, Vec::new());
    for name in sandbox.origin.makeup.stack.services.keys() {
        let sidecar = sandbox.origin.household.sidecar(name);
        let home = sidecar.as_deref().unwrap_or(sandbox);
        if let Some(process) = home.processes.latest(&Role::Service(name.clone())) {
            let _ =
                home.guest.ask(&Request::Signal { pid: process.id.0, signal: Signal::TERM.number() }).await;
            ending.push(process);
        }
    }
    for process in ending {
        process.ended().await;
    }
}

/// Blocks.
pub fn forget(store: &Store, id: &SandboxId, folder: Option<&Path>) -> Result<()> {
    let _ = folder.map(|folder| fs::remove_file(folder.join(MARK)));
    store.remove_checkpoints(id)?;
    folder.into_iter().for_each(remove_folder);
    Ok(())
}

pub fn is_marked(folder: &Path) -> bool {
    folder.join(MARK).exists()
}

/// Blocks. What stays is swept by the next daemon.
pub fn remove_folder(folder: &Path) {
    for inner in fs::read_dir(folder).into_iter().flatten().flatten() {
        let _ = runtime::remove_footing(&inner.path());
    }
    let _ = fs::remove_dir(folder);
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_resident_of_the_first_version_opens() {
        crate::assert_opens::<super::Resident>(
            r#"{"volumes": {}, "has_folder": false, "claim_at": "2e7834a7241052a9",
            "info": {"sandbox_id": "sb_c70eb740b971", "name": "dev", "project": "/project", "workspace": "/project",
                "template": "example.com/debian:12", "runtime": "kubernetes", "isolation": "shared-kernel",
                "created_at": "2026-12-29T20:32:44Z", "expires_in_seconds": 3600, "state": "running", "persistent": true},
            "makeup": {"template": "example.com/debian:12", "runtime": "kubernetes", "allow_hosts": null, "env": {},
                "basis": {"user": null, "env": {},
                    "image": "sha256:b64bfb032d1765cb9d6d7948cb4bdf8c38ade66ce7cde954990971640bcdef9f"},
                "limits": {"cpus": 2.0, "memory_mb": 4096, "disk_mb": 10240, "pids": 1024, "ttl_seconds": 3600},
                "stack": {"forwarded": [], "services": {"web": {"command": "serve", "port": 80, "health": null,
                    "once": false, "after": [], "wait_seconds": null, "env": {}, "cwd": null, "arguments": null,
                    "image": "example.com/web:1", "user": null, "publish": [], "files": []}}}}}"#,
        );
    }
}
