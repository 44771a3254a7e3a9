//! What a `machine` snapshot has besides its files: memory and processes, in a folder of its own.
//!
//! The store says which snapshots exist. A folder is whole before its snapshot is, and goes after it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::processes::Saved;
use super::sandbox::Sandbox;
use crate::api::{Create, Error, Result, RuntimeChoice, SnapshotId};
use crate::store::{Shape, SnapshotRecord, Store};
use crate::util::{self, blocking};

const PROCESSES: &str = "processes.json";

pub struct Machines(PathBuf);

/// The folder of a snapshot that is not finished. Dropped, it is removed.
pub struct Unfinished(Option<PathBuf>);

impl Machines {
    /// Removes each folder that no snapshot has.
    pub fn open(folder: PathBuf, store: &Store) -> Result<Self> {
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if store.snapshots(None, Some(&entry.file_name().to_string_lossy()))?.is_empty() {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(Self(folder))
    }

    pub fn folder_of(&self, id: &SnapshotId) -> PathBuf {
        self.0.join(&**id)
    }

    pub async fn save(&self, sandbox: &Arc<Sandbox>, id: &SnapshotId) -> Result<Unfinished> {
        let (folder, all) = (self.folder_of(id), self.0.clone());
        let failed = |error| {
            Error::unavailable(format!(
                "cannot save the machine: {error}. Check the space in the state folder"
            ))
        };
        fs::create_dir_all(&folder).map_err(failed)?;
        let (unfinished, sandbox, place) =
            (Unfinished(Some(folder.clone())), sandbox.clone(), folder.clone());
        // The sandbox goes on only once it is dialled again, so that must not hang on the caller's staying.
        let saving = util::spawn(async move {
            let quiet = sandbox.guest.cut().await?;
            let processes = sandbox.processes.save();
            let saved = sandbox.guest.machine().save(&place).await;
            let dialled = sandbox.guest.connect().await;
            drop(quiet);
            saved.and(dialled).map(|_| (processes, unfinished))
        });
        let (processes, unfinished) = saving.await.map_err(Error::internal)??;
        let write = move || -> io::Result<()> {
            let mut file = File::create_new(folder.join(PROCESSES))?;
            file.write_all(&serde_json::to_vec(&processes)?)?;
            [file, File::open(folder)?, File::open(all)?].iter().try_for_each(File::sync_all)
        };
        blocking(move || write().map_err(failed)).await.map(|()| unfinished)
    }

    /// The bytes that its memory and disk take up.
    pub fn size_of(&self, id: &SnapshotId) -> u64 {
        let files = fs::read_dir(self.folder_of(id)).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
    }

    pub fn processes_of(&self, id: &SnapshotId) -> Result<Saved> {
        let file = self.folder_of(id).join(PROCESSES);
        let read = || -> io::Result<Saved> { Ok(serde_json::from_slice(&fs::read(&file)?)?) };
        read().map_err(|error| {
            Error::unavailable(format!(
                "the snapshot is damaged: {}: {error}. To restore its files alone, give `template` too",
                file.display()
            ))
        })
    }

    pub async fn remove(&self, id: &SnapshotId) {
        let _ = tokio::fs::remove_dir_all(self.folder_of(id)).await;
    }
}

impl Unfinished {
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(|folder| drop(fs::remove_dir_all(folder)));
    }
}

/// Gives a request the runtime and limits that its snapshot's machine has. False, with nothing changed, if
/// there is no machine, or the request asks for what only the snapshot's files can be given.
pub fn fit(request: &mut Create, snapshot: &SnapshotRecord) -> Result<bool> {
    let Some(Shape { runtime, limits }) = snapshot.machine else { return Ok(false) };
    let is_elsewhere = request.runtime.is_some_and(|named| ![RuntimeChoice::Auto, runtime].contains(&named));
    if is_elsewhere
        || request.template.is_some()
        || request.compose.is_some()
        || request.setup.iter().flatten().next().is_some()
    {
        return Ok(false);
    }
    request.runtime = Some(runtime);
    settle("cpus", &mut request.cpus, limits.cpus)?;
    settle("memory_mb", &mut request.memory_mb, limits.memory_mb)?;
    settle("disk_mb", &mut request.disk_mb, limits.disk_mb)?;
    settle("pids", &mut request.pids, limits.pids).map(|()| true)
}

fn settle<T: Copy + PartialEq + std::fmt::Display>(
    name: &str,
    asked: &mut Option<T>,
    saved: T,
) -> Result<()> {
    if *asked.get_or_insert(saved) == saved {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the snapshot's machine has a {name} of {saved}, which cannot change. Leave that out, or give `template` too, to restore its files alone"
    )))
}
