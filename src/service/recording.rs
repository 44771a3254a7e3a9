//! What `replay` reads: how a sandbox began, and each step that could change it, in order.
//!
//! Unlike the audit log it holds whole commands, variables and files, so it is kept only for a while. It is
//! a stored format, of JSON Lines. A recording that fails never fails its sandbox: it is cut, and says so.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio_util::task::TaskTracker;

use super::content::Withheld;
use super::processes::millis;
use crate::api::{
    Allowance, Digest, Env, Error, Exec, Limits, Name, ProcessId, Result, RuntimeChoice, SandboxId, Signal,
    SnapshotId, WriteFile,
};
use crate::store::{Basis, SnapshotRecord, Store};
use crate::threads::{blocking, lock};
use crate::wire::{self, Piece};

const MAX_SIZE: usize = 256 << 20;
const KEPT: usize = 200;
/// Pieces that go into the store in one transaction. Most are far less than a whole chunk.
const BATCH: usize = 128;

/// The first line.
#[derive(Serialize, Deserialize)]
pub struct Beginning {
    pub project: String,
    pub name: Option<Name>,
    pub template: String,
    pub basis: Option<Basis>,
    pub runtime: RuntimeChoice,
    pub limits: Limits,
    pub allow_hosts: Option<Vec<Allowance>>,
    pub env: Env,
    /// The snapshot that it was filled from, and the host folder that went over that, as the store keeps them.
    pub snapshot: Option<SnapshotId>,
    pub folder: Option<SnapshotId>,
    pub withheld: Withheld,
}

/// Each later line.
#[derive(Serialize, Deserialize)]
pub struct Timed {
    pub at_ms: u64,
    #[serde(flatten)]
    pub step: Step,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    Exec {
        process: ProcessId,
        request: Exec,
    },
    /// Streamed to a command.
    Input {
        process: ProcessId,
        base64: String,
    },
    Signal {
        process: ProcessId,
        signal: Signal,
    },
    Exit {
        process: ProcessId,
        exit_code: i32,
        /// Meanwhile something that the sandbox sent was the user's to decide.
        met_approval: bool,
    },
    Write {
        request: WriteFile,
    },
    /// The workspace at the end, which is the last step.
    Files {
        files: Files,
    },
    /// Later steps are missing.
    Cut,
}

/// A file with no digest is as it was at the beginning.
pub type Files = BTreeMap<String, Option<Digest>>;

pub struct Recordings {
    folder: PathBuf,
    store: Arc<Store>,
    chores: TaskTracker,
    live: Mutex<HashSet<SandboxId>>,
    /// Held by whoever stores or removes a beginning, so that one processor at most is spent on that.
    filing: tokio::sync::Mutex<()>,
}

/// A copy of the pieces that a sandbox is filled with. It is quicker to write than the store.
pub struct Spool(io::Result<BufWriter<File>>);

impl Spool {
    pub fn add(&mut self, piece: &Piece) {
        let write =
            |file: &mut BufWriter<File>| file.write_all(&wire::encode(piece).map_err(io::Error::other)?);
        if let Ok(Err(error)) = self.0.as_mut().map(write) {
            self.0 = Err(error);
        }
    }
}

impl Recordings {
    pub fn open(folder: PathBuf, store: Arc<Store>, chores: TaskTracker) -> io::Result<Arc<Self>> {
        fs::create_dir_all(&folder)?;
        Ok(Arc::new(Self { folder, store, chores, live: Mutex::default(), filing: Default::default() }))
    }

    pub fn path(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(format!("{id}.jsonl"))
    }

    /// Newest first.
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

    pub fn spool(&self) -> Spool {
        Spool(tempfile::tempfile_in(&self.folder).map(|file| BufWriter::with_capacity(wire::CHUNK, file)))
    }

    /// Waits until all the beginnings so far are in the store.
    pub async fn settled(&self) {
        drop(self.filing.lock().await);
    }

    /// `snapshot` is the original of the beginning's own, and `folder` what its other is to be made from.
    pub fn begin(
        self: &Arc<Self>,
        id: &SandboxId,
        beginning: &Beginning,
        snapshot: Option<SnapshotId>,
        folder: Option<(SnapshotRecord, Spool)>,
    ) -> Result<Recorder> {
        let unkept = |error: io::Error| {
            Error::unavailable(format!("cannot write in {}: {error}", self.folder.display()))
        };
        let folder =
            folder.map(|(record, spool)| Ok((record, spool.0?.into_inner()?))).transpose().map_err(unkept)?;
        let mut tape = Tape {
            file: File::create_new(self.path(id)).map_err(unkept)?,
            hash: Sha256::new(),
            size: 0,
            steps: 0,
            is_over: false,
        };
        tape.write(beginning).map_err(unkept)?;
        lock(&self.live).insert(id.clone());
        let (owner, copy) = (id.clone(), snapshot.zip(beginning.snapshot.clone()));
        if copy.is_some() || folder.is_some() {
            self.file(move |this| {
                copy.map(|(original, copy)| this.store.copy_for(&owner, &original, &copy)).transpose()?;
                folder.map_or(Ok(()), |(record, spool)| this.store_folder(&owner, &record, spool))
            });
        }
        Ok(Recorder {
            id: id.clone(),
            recordings: self.clone(),
            began: Instant::now(),
            tape: Mutex::new(tape),
        })
    }

    fn file(self: &Arc<Self>, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        let (this, worker) = (self.clone(), self.clone());
        self.chores.spawn(async move {
            let _turn = this.filing.lock().await;
            // A beginning that is missing is told by `replay`, and what was not removed is tried again.
            let _ = blocking(move || work(&worker)).await;
        });
    }

    fn store_folder(&self, id: &SandboxId, record: &SnapshotRecord, mut spool: File) -> Result<()> {
        let end =
            spool.stream_position().and_then(|end| spool.rewind().map(|()| end)).map_err(Error::internal)?;
        let (mut draft, mut spool, mut batch) =
            (self.store.begin_for(Some(id), record)?, BufReader::new(spool), Vec::new());
        while spool.stream_position().map_err(Error::internal)? < end {
            batch.push(wire::decode(&mut spool, wire::REQUEST_LIMIT)?);
            if batch.len() == BATCH {
                draft.add(std::mem::take(&mut batch))?;
                // A sandbox that has ended with no step needs no beginning.
                if !self.path(id).exists() {
                    return Ok(());
                }
            }
        }
        batch.push(Piece::End);
        Ok(draft.add(batch)?)
    }

    fn prune(&self, kept_for: Duration) -> Result<()> {
        for (rank, (changed, id)) in self.list().into_iter().enumerate() {
            if (rank >= KEPT || changed.elapsed().is_ok_and(|age| age > kept_for))
                && !lock(&self.live).contains(&id)
            {
                let _ = fs::remove_file(self.path(&id));
            }
        }
        let orphans = self.store.starts()?.into_iter().filter(|(id, _)| !self.path(id).exists());
        orphans.into_iter().try_for_each(|(_, start)| Ok(self.store.remove(&start)?))
    }
}

pub struct Recorder {
    id: SandboxId,
    recordings: Arc<Recordings>,
    began: Instant,
    tape: Mutex<Tape>,
}

struct Tape {
    file: File,
    hash: Sha256,
    size: usize,
    steps: usize,
    is_over: bool,
}

impl Tape {
    fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        self.hash.update(&line);
        self.size += line.len();
        self.file.write_all(&line)
    }
}

impl Recorder {
    pub fn add(&self, step: Step) {
        let mut tape = lock(&self.tape);
        if !tape.is_over {
            let step = if tape.size < MAX_SIZE { step } else { Step::Cut };
            let is_last = matches!(step, Step::Files { .. } | Step::Cut);
            tape.is_over =
                tape.write(&Timed { at_ms: millis(self.began.elapsed()), step }).is_err() || is_last;
            tape.steps += 1;
        }
    }

    pub fn awaits_files(&self) -> bool {
        let tape = lock(&self.tape);
        tape.steps > 0 && !tape.is_over
    }

    /// Returns its digest, unless it had no step and so is not kept.
    pub fn close(&self, days: u64) -> Option<Digest> {
        let (mut tape, Self { id, recordings, .. }) = (lock(&self.tape), self);
        tape.is_over = true;
        lock(&recordings.live).remove(id);
        if tape.steps == 0 {
            let _ = fs::remove_file(recordings.path(id));
        }
        recordings.file(move |this| this.prune(Duration::from_secs(days * 24 * 3600)));
        (tape.steps > 0).then(|| Digest::from_sha256(tape.hash.clone().finalize().into()))
    }
}
