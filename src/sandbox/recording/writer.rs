//! Appends masked lines to one recording.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use sha2::{Digest as _, Sha256};

use super::format::{RecordingHeader, Step, TimedStep};
use super::placeholders::{self, Placeholders};
use crate::api::{Digest, ProcessId, Secrets};
use crate::util::atomic_file::AtomicFile;

const MAX_SIZE: usize = 256 << 20;
/// The most of an unfinished line of input that waits for its end.
const MAX_HELD_INPUT: usize = 4096;

pub struct Writer {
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

impl Writer {
    pub fn create(path: &Path, header: &RecordingHeader, placeholders: Placeholders) -> io::Result<Self> {
        let mut writer = Self {
            file: File::create_new(path)?,
            hash: Sha256::new(),
            size: 0,
            steps: 0,
            is_over: false,
            masked_at: placeholders.generation(),
            placeholders,
            held_input: BTreeMap::new(),
            input_sizes: HashMap::new(),
        };
        writer.write(header).map(|()| writer)
    }

    /// Adds a step, after any input that was held back for a command that this step ends.
    pub fn add_step(&mut self, at_ms: u64, step: Step) {
        let has_ended = |process: &ProcessId, _: &mut Vec<u8>| match &step {
            Step::Exit { process: ended, .. } => ended == process,
            step => matches!(step, Step::Files { .. } | Step::Cut),
        };
        for (process, bytes) in Vec::from_iter(self.held_input.extract_if(.., has_ended)) {
            self.add_input(at_ms, process, &bytes);
        }
        self.add(at_ms, step);
    }

    /// Adds what is streamed to a command, and holds an unfinished line back.
    pub fn stream_input(&mut self, at_ms: u64, process: ProcessId, bytes: &[u8]) {
        let mut input = self.held_input.remove(&process).unwrap_or_default();
        input.extend(bytes);
        let unfinished =
            input.iter().rev().take_while(|byte| !b"\r\n".contains(byte)).take(MAX_HELD_INPUT).count();
        let held = input.split_off(input.len() - unfinished % MAX_HELD_INPUT);
        self.held_input.insert(process, held);
        self.add_input(at_ms, process, &input);
    }

    pub fn secrets(&self) -> &Secrets {
        &self.placeholders.values
    }

    pub fn awaits_files(&self) -> bool {
        self.steps > 0 && !self.is_over
    }

    /// Ends the recording and returns its digest. Returns `None` if it has no step, or a secret could not be taken out of it.
    pub fn close(&mut self, path: &Path) -> Option<Digest> {
        self.is_over = true;
        let is_stale = self.masked_at != self.placeholders.generation();
        let is_kept = self.steps > 0 && (!is_stale || self.mask_again(path).is_ok());
        is_kept.then(|| Digest::from_sha256(self.hash.clone().finalize().into()))
    }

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
            let written = match (TimedStep { at_ms, step }) {
                // `add_input` has masked it.
                input @ TimedStep { step: Step::Input { .. }, .. } => serde_json::to_vec(&input)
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
        let draft = AtomicFile::create(path)?;
        self.file = draft.file().try_clone()?;
        self.hash = Sha256::new();
        for line in BufReader::new(File::open(path)?).lines() {
            let line = line?;
            let mut value = serde_json::from_str(&line)?;
            if self.placeholders.is_stale(&mut value) {
                let Placeholders { prefix, values, .. } = &self.placeholders;
                placeholders::restore(&mut value, prefix, values, &mut BTreeMap::new());
                self.write(&value)?;
            } else {
                self.write_masked(line.into_bytes())?;
            }
        }
        draft.commit().map(drop)
    }
}
