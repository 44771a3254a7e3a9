//! What a `machine` snapshot has besides its files: memory and processes, in a folder of its own.
//!
//! The store says which snapshots exist. A folder is whole before its snapshot is, and goes after it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Error, Result, SnapshotId};
use crate::guest_client::GuestClient;
use crate::store::SnapshotStore;
use crate::util::{self, atomic_file, blocking};

const PROCESSES: &str = "processes.json";

pub struct MemorySnapshots(PathBuf);

/// The folder of a snapshot that is not finished. Dropping this removes the folder.
pub struct UnfinishedFolder(Option<PathBuf>);

impl MemorySnapshots {
    /// Removes each folder that no snapshot has.
    pub fn open(folder: PathBuf, store: &SnapshotStore) -> Result<Self> {
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if store.listed(None, Some(&entry.file_name().to_string_lossy()))?.is_empty() {
                // The next start tries again.
                fs::remove_dir_all(entry.path()).ok();
            }
        }
        Ok(Self(folder))
    }

    pub fn folder_of(&self, id: &SnapshotId) -> PathBuf {
        self.0.join(&**id)
    }

    /// Saves a machine's memory and disk. `processes` is called while no request can reach the guest.
    pub async fn save<P: Serialize + Send + 'static>(
        &self,
        guest: Arc<GuestClient>,
        id: &SnapshotId,
        processes: impl FnOnce() -> P + Send + 'static,
    ) -> Result<UnfinishedFolder> {
        let folder = self.folder_of(id);
        let failed = |error| {
            Error::unavailable(format!(
                "cannot save the machine: {error}. Check the space in the state folder"
            ))
        };
        fs::create_dir_all(&folder).map_err(failed)?;
        let unfinished = UnfinishedFolder(Some(folder.clone()));
        let file = folder.join(PROCESSES);
        // The sandbox goes on only once it is dialled again, so that must happen even if the caller leaves.
        let saving = util::spawn(async move {
            let disconnected = guest.connection().disconnect().await?;
            let processes = processes();
            let saved = guest.machine().save(&folder).await;
            let dialled = guest.connection().connect().await;
            drop(disconnected);
            saved.and(dialled).map(|_| (processes, unfinished))
        });
        let (processes, unfinished) = saving.await.map_err(Error::internal)??;
        let parent = self.0.clone();
        let write = move || -> io::Result<()> {
            atomic_file::write(&file, &serde_json::to_vec(&processes)?)?;
            atomic_file::sync_folder(&parent)
        };
        blocking(move || write().map_err(failed)).await.map(|()| unfinished)
    }

    /// Returns the bytes that a snapshot's memory and disk take up.
    pub fn size_of(&self, id: &SnapshotId) -> u64 {
        let files = fs::read_dir(self.folder_of(id)).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    pub fn processes_of<P: DeserializeOwned>(&self, id: &SnapshotId) -> Result<P> {
        let file = self.folder_of(id).join(PROCESSES);
        let read = || -> io::Result<P> { Ok(serde_json::from_slice(&fs::read(&file)?)?) };
        read().map_err(|error| {
            Error::unavailable(format!(
                "the snapshot is damaged: {}: {error}. To restore its files alone, give `template` too",
                file.display()
            ))
        })
    }

    pub async fn remove(&self, id: &SnapshotId) {
        // Most snapshots have no folder, and the next start sweeps any that stays.
        tokio::fs::remove_dir_all(self.folder_of(id)).await.ok();
    }
}

impl UnfinishedFolder {
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for UnfinishedFolder {
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
    }
}
