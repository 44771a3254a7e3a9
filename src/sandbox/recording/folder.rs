//! The folder of recordings, and the snapshots that they begin from.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};
use std::{fs, io};

use super::format::{RecordingHeader, Step};
use super::placeholders::Placeholders;
use super::writer::Writer;
use crate::api::{Digest, Error, ProcessId, Result, SandboxId, SandboxInfo, Secrets, SnapshotId};
use crate::gate::AuditLog;
use crate::policy::Policy;
use crate::sandbox::spec::SandboxSpec;
use crate::snapshots::{capture, retention};
use crate::store::{SnapshotRecord, SnapshotStore, StoredKind};
use crate::util::{BackgroundTasks, blocking, lock, millis};
use crate::working_copy::InitialFiles;
use crate::workspace::Tree;

/// A host folder's files, and the record that they are to be stored under.
type FolderStart = (SnapshotRecord, Tree);

pub struct Recordings {
    folder: PathBuf,
    store: SnapshotStore,
    audit_log: Arc<AuditLog>,
    background: BackgroundTasks,
    live: Mutex<HashSet<SandboxId>>,
    /// The host folders that sandboxes began with. Storing a folder is slow, so that waits until its sandbox ends.
    unstored: Mutex<HashMap<SandboxId, FolderStart>>,
    /// The host folder that the latest sandbox began with. Sandboxes that begin with the same files share its snapshot.
    latest: Mutex<Option<FolderStart>>,
    /// Whoever stores or removes a start holds this, so that one processor at most is spent on that.
    storing: tokio::sync::Mutex<()>,
}

impl Recordings {
    pub fn open(
        folder: PathBuf,
        store: SnapshotStore,
        audit_log: Arc<AuditLog>,
        background: BackgroundTasks,
    ) -> io::Result<Arc<Self>> {
        fs::create_dir_all(&folder)?;
        Ok(Arc::new(Self {
            folder,
            store,
            audit_log,
            background,
            live: Mutex::default(),
            unstored: Mutex::default(),
            latest: Mutex::default(),
            storing: Default::default(),
        }))
    }

    pub fn path(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{id}.jsonl"))
    }

    /// Returns when each recording was last written, and its sandbox, newest first.
    pub fn list(&self) -> Vec<(SystemTime, SandboxId)> {
        let of = |entry: fs::DirEntry| {
            let id = entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
            Some((entry.metadata().ok()?.modified().ok()?, id))
        };
        let mut all: Vec<_> =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(of).collect();
        all.sort_by_key(|(changed, _)| std::cmp::Reverse(*changed));
        all
    }

    /// Begins the recording of a sandbox that was filled with these files.
    pub fn begin(
        self: &Arc<Self>,
        policy: &Policy,
        info: &SandboxInfo,
        spec: &SandboxSpec,
        files: &InitialFiles,
    ) -> Result<Recorder> {
        let id = &info.sandbox_id;
        let kind = StoredKind::RecordingStart(id.clone());
        let dependencies_at = files.dependencies.as_ref().map(|found| found.at);
        let record = SnapshotRecord { dependencies_at, ..capture::bare_record(info, kind.clone())? };
        let folder = files.folder().map(|folder| self.shared_start(record, &folder.tree));
        let placeholders = Placeholders::new(self.audit_log.clone(), info.project.clone(), policy)?;
        let header = RecordingHeader {
            placeholder: Some(placeholders.prefix.clone()),
            project: info.project.clone(),
            name: info.name.clone(),
            spec: spec.clone(),
            snapshot: files.snapshot.as_ref().map(|_| SnapshotId::random()).transpose()?,
            folder: folder.as_ref().map(|(record, _)| record.id().clone()),
            withheld: files.withheld.clone(),
        };
        let writer = Writer::create(&self.path(id), &header, placeholders).map_err(|error| {
            Error::unavailable(format!("cannot write in {}: {error}", self.folder.display()))
        })?;
        lock(&self.live).insert(id.clone());
        lock(&self.unstored).extend(folder.map(|folder| (id.clone(), folder)));
        if let Some((original, copy)) = files.snapshot.clone().zip(header.snapshot) {
            // The copy stays when the original is destroyed. No content is copied.
            self.in_background(move |this| {
                Ok(this.store.begin(&original.derive(copy, kind))?.copy(original.id())?)
            });
        }
        Ok(Recorder {
            id: id.clone(),
            recordings: self.clone(),
            began: Instant::now(),
            writer: Mutex::new(writer),
        })
    }

    /// Returns the snapshot that a recording of these files is to begin from. It is `record` unless there is one already.
    fn shared_start(&self, record: SnapshotRecord, files: &Tree) -> FolderStart {
        let mut latest = lock(&self.latest);
        latest.take_if(|(known, tree)| {
            let origin = |one: &SnapshotRecord| (one.workspace.clone(), one.dependencies_at.is_some());
            origin(known) != origin(&record) || !tree.differences(files).is_empty()
        });
        latest.get_or_insert_with(|| (record, files.clone())).clone()
    }

    /// Lets go of the latest sandbox's files, once no sandbox is being recorded.
    pub fn forget_start_if_idle(&self) {
        lock(&self.latest).take_if(|_| lock(&self.live).is_empty());
    }

    /// Waits until this sandbox's start is in the store, or else until every start is.
    pub async fn flush(self: &Arc<Self>, id: Option<SandboxId>) {
        let ids = id.map_or_else(|| lock(&self.unstored).keys().cloned().collect(), |id| vec![id]);
        if let Err(error) =
            self.exclusively(move |this| ids.iter().try_for_each(|id| this.store_start(id))).await
        {
            tracing::warn!(%error, "a recording's start was not stored");
        }
    }

    /// Removes the recordings that are older than this many days.
    pub async fn expire(self: &Arc<Self>, replay_days: u64) -> Result<()> {
        self.exclusively(move |this| this.remove_spent(replay_days)).await
    }

    async fn exclusively(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let _only_worker = self.storing.lock().await;
        let this = self.clone();
        blocking(move || work(&this)).await
    }

    /// A failure is harmless: `replay` tells of a start that is missing, and what was not removed is tried again.
    fn in_background(self: &Arc<Self>, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        let this = self.clone();
        self.background.spawn(async move { this.exclusively(work).await });
    }

    fn store_start(&self, id: &SandboxId) -> Result<()> {
        let unstored = lock(&self.unstored).remove(id);
        // A sandbox that has ended with no step needs no start.
        match unstored.filter(|_| self.path(id).exists()) {
            Some((record, tree)) if !self.store.pass_recording_start_on(record.id(), id)? => {
                let record = SnapshotRecord { kind: StoredKind::RecordingStart(id.clone()), ..record };
                self.store.save(&record, |send| tree.send(send))
            }
            _ => Ok(()),
        }
    }

    fn remove_spent(&self, replay_days: u64) -> Result<()> {
        for (newer, (written, id)) in self.list().into_iter().enumerate() {
            if retention::is_recording_spent(written, newer, replay_days) && !lock(&self.live).contains(&id) {
                self.remove(&id);
            }
        }
        for start in self.store.recording_starts()? {
            if matches!(&start.kind, StoredKind::RecordingStart(id) if !self.path(id).exists()) {
                self.store.remove(start.id())?;
            }
        }
        Ok(())
    }

    fn remove(&self, id: &SandboxId) {
        if let Err(error) = fs::remove_file(self.path(id)) {
            tracing::warn!(sandbox = %id, %error, "a recording was not removed");
        }
    }
}

/// The recording of one sandbox that runs.
pub struct Recorder {
    id: SandboxId,
    recordings: Arc<Recordings>,
    began: Instant,
    writer: Mutex<Writer>,
}

impl Recorder {
    pub fn add(&self, step: Step) {
        lock(&self.writer).add_step(millis(self.began.elapsed()), step);
    }

    /// Adds what is streamed to a command.
    pub fn add_input(&self, process: ProcessId, bytes: &[u8]) {
        lock(&self.writer).stream_input(millis(self.began.elapsed()), process, bytes);
    }

    /// Returns the values that the recording's placeholders stand for.
    pub fn secrets(&self) -> Secrets {
        lock(&self.writer).secrets().clone()
    }

    /// Returns whether the recording has steps, and lacks the list of files that ends it.
    pub fn awaits_files(&self) -> bool {
        lock(&self.writer).awaits_files()
    }

    /// Ends the recording, and returns its digest if it is kept.
    pub fn close(&self, replay_days: u64) -> Option<Digest> {
        let Self { id, recordings, .. } = self;
        let digest = lock(&self.writer).close(&recordings.path(id));
        if digest.is_none() {
            recordings.remove(id);
        }
        lock(&recordings.live).remove(id);
        let id = id.clone();
        recordings.in_background(move |this| this.store_start(&id).and(this.remove_spent(replay_days)));
        digest
    }
}
