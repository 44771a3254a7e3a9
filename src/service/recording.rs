//! What `replay` reads: how a sandbox began, and each step that could change it, in order.
//!
//! Unlike the audit log it holds whole commands and files, so it is kept only for a while. A placeholder stands for
//! each secret that is known or recognised. It is a stored format, of JSON Lines. A recording that fails never fails its sandbox: it is cut, and
//! says so.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::makeup::Makeup;
use super::placeholders::{self, Placeholders};
use super::processes::millis;
use super::work::Amended;
use crate::api::{
    Digest, EditFile, Error, Exec, Name, ProcessId, Result, RunCode, SandboxId, Secrets, Signal, SnapshotId,
    WriteFile,
};
use crate::store::{Purpose, SnapshotRecord, Store};
use crate::util::{BackgroundTasks, blocking, lock};
use crate::workspace::{Tree, Withheld};

const MAX_SIZE: usize = 256 << 20;
const KEPT: usize = 200;
/// The most of an unfinished line of input that waits for its end.
const MAX_HELD_INPUT: usize = 4096;

/// The first line.
#[derive(Serialize, Deserialize)]
pub struct Beginning {
    pub project: String,
    pub name: Option<Name>,
    #[serde(flatten)]
    pub makeup: Makeup,
    /// The snapshot that it was filled from, and the host folder that went over that, as the store keeps them.
    pub snapshot: Option<SnapshotId>,
    pub folder: Option<SnapshotId>,
    pub withheld: Withheld,
    /// How each placeholder begins. An older recording has none, and holds the values themselves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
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
    /// Written to a command. With no text, its input was ended.
    Typed {
        process: ProcessId,
        text: Option<String>,
    },
    Code {
        request: RunCode,
        has_failed: bool,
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
    Edit {
        request: EditFile,
    },
    /// The host's edits, as they came in.
    Amend {
        files: Vec<Amended>,
    },
    /// The workspace at the end, which is the last step.
    Files {
        files: Files,
    },
    /// Later steps are missing.
    Cut,
}

/// A file with no digest is as it was at the beginning, as is all of a folder whose path ends in `/`.
pub type Files = BTreeMap<String, Option<Digest>>;

pub struct Recordings {
    folder: PathBuf,
    store: Arc<Store>,
    chores: BackgroundTasks,
    live: Mutex<HashSet<SandboxId>>,
    /// Host folders that sandboxes began with. Storing one is slow, so that waits until its sandbox ends.
    unfiled: Mutex<HashMap<SandboxId, (SnapshotRecord, Tree)>>,
    /// The host folder that the latest sandbox began with. Those that begin with the same files share its snapshot.
    latest: Mutex<Option<(SnapshotRecord, Tree)>>,
    /// Held by whoever stores or removes a beginning, so that one processor at most is spent on that.
    filing: tokio::sync::Mutex<()>,
}

impl Recordings {
    pub fn open(folder: PathBuf, store: Arc<Store>, chores: BackgroundTasks) -> io::Result<Arc<Self>> {
        fs::create_dir_all(&folder)?;
        Ok(Arc::new(Self {
            folder,
            store,
            chores,
            live: Mutex::default(),
            unfiled: Mutex::default(),
            latest: Mutex::default(),
            filing: Default::default(),
        }))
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

    /// Waits until this sandbox's beginning is in the store, or else until all are.
    pub async fn settle(self: &Arc<Self>, id: Option<SandboxId>) {
        let (_turn, this) = (self.filing.lock().await, self.clone());
        let ids = id.map_or_else(|| lock(&self.unfiled).keys().cloned().collect(), |id| vec![id]);
        let _ = blocking(move || ids.iter().try_for_each(|id| this.file_folder(id))).await;
    }

    /// Returns the snapshot that a recording of these files is to begin from. It is `record` unless there is one already.
    pub fn start_for(&self, record: SnapshotRecord, files: &Tree) -> (SnapshotRecord, Tree) {
        let mut latest = lock(&self.latest);
        latest.take_if(|(known, tree)| {
            let likeness = |one: &SnapshotRecord| (one.workspace.clone(), one.dependencies_at.is_some());
            likeness(known) != likeness(&record) || !tree.differences(files).is_empty()
        });
        latest.get_or_insert_with(|| (record, files.clone())).clone()
    }

    /// Lets go of the latest sandbox's files, once no sandbox is being recorded.
    pub fn forget_start_if_idle(&self) {
        lock(&self.latest).take_if(|_| lock(&self.live).is_empty());
    }

    /// `snapshot` is the original of the beginning's own, and `folder` what its other is to be made from.
    pub fn begin(
        self: &Arc<Self>,
        id: &SandboxId,
        beginning: &Beginning,
        placeholders: Placeholders,
        snapshot: Option<SnapshotId>,
        folder: Option<(SnapshotRecord, Tree)>,
    ) -> Result<Recorder> {
        let unkept = |error: io::Error| {
            Error::unavailable(format!("cannot write in {}: {error}", self.folder.display()))
        };
        let mut tape = Tape {
            file: File::create_new(self.path(id)).map_err(unkept)?,
            hash: Sha256::new(),
            size: 0,
            steps: 0,
            is_over: false,
            masked_at: placeholders.generation(),
            placeholders,
            held_input: BTreeMap::new(),
            input_sizes: HashMap::new(),
        };
        tape.write(beginning).map_err(unkept)?;
        lock(&self.live).insert(id.clone());
        lock(&self.unfiled).extend(folder.map(|folder| (id.clone(), folder)));
        if let (owner, Some((original, copy))) = (id.clone(), snapshot.zip(beginning.snapshot.clone())) {
            self.file(move |this| Ok(this.store.copy_for(&owner, &original, &copy)?));
        }
        Ok(Recorder {
            id: id.clone(),
            recordings: self.clone(),
            began: Instant::now(),
            tape: Mutex::new(tape),
        })
    }

    /// Removes those that are older than this, now.
    pub async fn tidy(self: &Arc<Self>, days: u64) -> Result<()> {
        let (_turn, this) = (self.filing.lock().await, self.clone());
        blocking(move || this.prune(days)).await
    }

    fn file(self: &Arc<Self>, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        let (this, worker) = (self.clone(), self.clone());
        self.chores.spawn(async move {
            let _turn = this.filing.lock().await;
            // A beginning that is missing is told by `replay`, and what was not removed is tried again.
            let _ = blocking(move || work(&worker)).await;
        });
    }

    fn file_folder(&self, id: &SandboxId) -> Result<()> {
        let unfiled = lock(&self.unfiled).remove(id);
        // A sandbox that has ended with no step needs no beginning.
        let needed = unfiled.filter(|_| self.path(id).exists());
        match needed {
            Some((record, tree)) if !self.store.pass_start_on(&record.info.snapshot_id, id)? => {
                self.store.save(&Purpose::StartOf(id.clone()), &record, |send| tree.send(send))
            }
            _ => Ok(()),
        }
    }

    fn prune(&self, days: u64) -> Result<()> {
        let kept_for = Duration::from_secs(days * 24 * 3600);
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
    placeholders: Placeholders,
    /// The placeholders' generation when the first line was written.
    masked_at: u64,
    /// Input comes a key at a time, and a secret is found only in a whole line.
    held_input: BTreeMap<ProcessId, Vec<u8>>,
    input_sizes: HashMap<ProcessId, usize>,
}

impl Tape {
    fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        let mut value = serde_json::to_value(value)?;
        self.placeholders.mask(&mut value);
        self.write_masked(serde_json::to_vec(&value)?)
    }

    fn write_masked(&mut self, mut line: Vec<u8>) -> io::Result<()> {
        line.push(b'\n');
        self.hash.update(&line);
        self.size += line.len();
        self.file.write_all(&line)
    }

    fn add(&mut self, at_ms: u64, step: Step) {
        if !self.is_over {
            let step = if self.size < MAX_SIZE { step } else { Step::Cut };
            let is_last = matches!(step, Step::Files { .. } | Step::Cut);
            let written = match (Timed { at_ms, step }) {
                // `add_input` has masked it.
                input @ Timed { step: Step::Input { .. }, .. } => serde_json::to_vec(&input)
                    .map_err(io::Error::from)
                    .and_then(|line| self.write_masked(line)),
                other => self.write(&other),
            };
            self.is_over = written.is_err() || is_last;
            self.steps += 1;
        }
    }

    fn add_input(&mut self, at_ms: u64, process: ProcessId, bytes: &[u8]) {
        if !bytes.is_empty() && !self.is_over {
            let size = self.input_sizes.entry(process).or_default();
            let masked = self.placeholders.mask_input(bytes, *size);
            *size += bytes.len();
            let base64 = BASE64_STANDARD.encode(masked.as_deref().unwrap_or(bytes));
            self.add(at_ms, Step::Input { process, base64 });
        }
    }

    /// Writes every line again, without what has since turned out to be a secret.
    fn mask_again(&mut self, path: &Path) -> io::Result<()> {
        let (file, draft) = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?.into_parts();
        (self.file, self.hash) = (file, Sha256::new());
        for line in BufReader::new(File::open(path)?).lines() {
            let line = line?;
            let (mut value, Placeholders { prefix, values, .. }) =
                (serde_json::from_str(&line)?, &self.placeholders);
            if self.placeholders.is_stale(&mut value) {
                placeholders::restore(&mut value, prefix, values, &mut BTreeMap::new());
                self.write(&value)?;
            } else {
                self.write_masked(line.into_bytes())?;
            }
        }
        Ok(draft.persist(path)?)
    }
}

impl Recorder {
    pub fn add(&self, step: Step) {
        let (mut tape, at_ms) = (lock(&self.tape), millis(self.began.elapsed()));
        let has_ended = |process: &ProcessId, _: &mut Vec<u8>| match &step {
            Step::Exit { process: ended, .. } => ended == process,
            step => matches!(step, Step::Files { .. } | Step::Cut),
        };
        for (process, bytes) in Vec::from_iter(tape.held_input.extract_if(.., has_ended)) {
            tape.add_input(at_ms, process, &bytes);
        }
        tape.add(at_ms, step);
    }

    /// For what is streamed to a command.
    pub fn add_input(&self, process: ProcessId, bytes: &[u8]) {
        let mut tape = lock(&self.tape);
        let mut input = tape.held_input.remove(&process).unwrap_or_default();
        input.extend(bytes);
        let unfinished =
            input.iter().rev().take_while(|byte| !b"\r\n".contains(byte)).take(MAX_HELD_INPUT).count();
        let held = input.split_off(input.len() - unfinished % MAX_HELD_INPUT);
        tape.held_input.insert(process, held);
        tape.add_input(millis(self.began.elapsed()), process, &input);
    }

    /// What its placeholders stand for.
    pub fn values(&self) -> Secrets {
        lock(&self.tape).placeholders.values.clone()
    }

    pub fn awaits_files(&self) -> bool {
        let tape = lock(&self.tape);
        tape.steps > 0 && !tape.is_over
    }

    /// Returns its digest, unless it is not kept: it had no step, or a secret could not be taken out of it.
    pub fn close(&self, days: u64) -> Option<Digest> {
        let (mut tape, Self { id, recordings, .. }) = (lock(&self.tape), self);
        tape.is_over = true;
        lock(&recordings.live).remove(id);
        let is_stale = tape.masked_at != tape.placeholders.generation();
        let is_kept = tape.steps > 0 && (!is_stale || tape.mask_again(&recordings.path(id)).is_ok());
        if !is_kept {
            let _ = fs::remove_file(recordings.path(id));
        }
        let id = id.clone();
        recordings.file(move |this| this.file_folder(&id).and(this.prune(days)));
        is_kept.then(|| Digest::from_sha256(tape.hash.clone().finalize().into()))
    }
}
