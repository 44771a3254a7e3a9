//! Where a persistent sandbox's files are, so that it can start again after any end but `destroy`.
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

use crate::api::{Error, Name, Result, SandboxId, SandboxInfo, Volumes};
use crate::runtime::{self, VolumeClaims};
use crate::sandbox::SandboxSpec;
use crate::store::{SnapshotStore, StateFolder};
use crate::util::{atomic_file, blocking};

/// A file in the folder of a sandbox whose `create` succeeded. The folder then stays, even if the store has lost its record.
const MARK: &str = "kept";

/// What a checkpoint holds besides files. It is a stored format.
#[derive(Serialize, Deserialize)]
pub struct SandboxRecord {
    pub info: SandboxInfo,
    #[serde(rename = "makeup")]
    pub spec: SandboxSpec,
    pub volumes: Volumes,
    pub has_folder: bool,
    /// Where the sandbox's volume claim is, if it has one.
    pub claim_at: Option<String>,
}

/// What has a persistent sandbox's files, besides its checkpoint.
pub enum Backing {
    CheckpointOnly,
    Folder,
    Claim(Arc<dyn VolumeClaims>),
}

pub struct Persistence {
    id: SandboxId,
    pub backing: Backing,
    /// It holds the [`MARK`]. With [`Backing::Folder`] it also holds a folder for the sandbox, and one for each sidecar.
    home: PathBuf,
    /// The sandbox is in the store. Until then, dropping this removes its folder or its claim.
    is_stored: AtomicBool,
    /// Asks for a checkpoint in the background.
    pub checkpoint_wanted: Notify,
    /// How long the last checkpoint took.
    pub checkpoint_time: Mutex<Duration>,
}

impl Persistence {
    /// Returns the persistence of a sandbox that has no checkpoint yet.
    pub fn new(id: SandboxId, state: &StateFolder, backing: Backing) -> Self {
        Self {
            home: state.persistent().join(&*id),
            id,
            backing,
            is_stored: false.into(),
            checkpoint_wanted: Notify::new(),
            checkpoint_time: Mutex::default(),
        }
    }

    /// Returns the persistence of a sandbox that is in the store.
    pub fn stored(id: SandboxId, state: &StateFolder, backing: Backing) -> Self {
        let persistence = Self::new(id, state, backing);
        persistence.is_stored.store(true, Ordering::Relaxed);
        persistence
    }

    pub fn folder(&self) -> Option<PathBuf> {
        self.has_folder().then(|| self.home.join("sandbox"))
    }

    pub fn folder_of_sidecar(&self, service: &Name) -> Option<PathBuf> {
        self.has_folder().then(|| self.home.join(format!("service-{service}")))
    }

    pub fn has_folder(&self) -> bool {
        matches!(self.backing, Backing::Folder)
    }

    pub fn claims(&self) -> Option<&Arc<dyn VolumeClaims>> {
        if let Backing::Claim(claims) = &self.backing { Some(claims) } else { None }
    }

    pub fn is_stored(&self) -> bool {
        self.is_stored.load(Ordering::Relaxed)
    }

    /// Notes that the first checkpoint is in the store.
    pub fn mark_stored(&self) -> Result<()> {
        if !matches!(self.backing, Backing::CheckpointOnly) {
            atomic_file::write(&self.home.join(MARK), b"")
                .map_err(|error| Error::unavailable(format!("{}: {error}", self.home.display())))?;
        }
        self.is_stored.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Deletes the checkpoint, the folder and the claim, once the sandbox's machines have ended.
    pub async fn delete(&self, store: &SnapshotStore) {
        let store = store.clone();
        let id = self.id.clone();
        let home = self.home.clone();
        if let Err(error) = blocking(move || delete_stored(&store, &id, &home)).await {
            tracing::warn!(sandbox = %self.id, %error, "a destroyed sandbox is still stored");
        } else if let Some(claims) = self.claims() {
            claims.release(&self.id).await;
        }
    }
}

impl Drop for Persistence {
    fn drop(&mut self) {
        if self.is_stored() {
            return;
        }
        // The sandbox's start has failed, or was cancelled.
        let id = self.id.clone();
        let home = self.home.clone();
        match (
            std::mem::replace(&mut self.backing, Backing::CheckpointOnly),
            tokio::runtime::Handle::try_current(),
        ) {
            (Backing::Folder, _) if home.exists() => drop(std::thread::spawn(move || remove_folder(&home))),
            (Backing::Claim(claims), Ok(tasks)) => {
                drop(tasks.spawn(async move { claims.release(&id).await }))
            }
            _ => {}
        }
    }
}

/// Deletes a sandbox's checkpoints and its folder. It blocks.
pub fn delete_stored(store: &SnapshotStore, id: &SandboxId, home: &Path) -> Result<()> {
    // A sandbox that has only a checkpoint has no mark.
    fs::remove_file(home.join(MARK)).ok();
    store.remove_checkpoints(id)?;
    remove_folder(home);
    Ok(())
}

pub fn is_marked(folder: &Path) -> bool {
    folder.join(MARK).exists()
}

/// Removes a sandbox's folder, and blocks. The next daemon sweeps whatever stays.
pub fn remove_folder(folder: &Path) {
    for inner in fs::read_dir(folder).into_iter().flatten().flatten() {
        runtime::remove_writable_layer(&inner.path()).ok();
    }
    fs::remove_dir(folder).ok();
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_record_of_the_first_version_opens() {
        crate::assert_opens::<super::SandboxRecord>(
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
