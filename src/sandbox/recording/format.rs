//! The lines of a recording.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::api::{Digest, EditFile, Exec, Name, ProcessId, RunCode, Signal, SnapshotId, WriteFile};
use crate::sandbox::spec::SandboxSpec;
use crate::working_copy::RecordedUpdate;
use crate::workspace::Withheld;

/// The first line.
#[derive(Serialize, Deserialize)]
pub struct RecordingHeader {
    pub project: String,
    pub name: Option<Name>,
    #[serde(flatten)]
    pub spec: SandboxSpec,
    /// The snapshot that the sandbox was filled from, and the host folder that went over the snapshot, as the store keeps them.
    pub snapshot: Option<SnapshotId>,
    pub folder: Option<SnapshotId>,
    pub withheld: Withheld,
    /// How each placeholder begins. An older recording has none, and holds the values themselves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
}

/// Each later line.
#[derive(Serialize, Deserialize)]
pub struct TimedStep {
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
    /// Bytes that were streamed to a command.
    Input {
        process: ProcessId,
        base64: String,
    },
    /// Text that was written to a command. With no text, the command's input was ended.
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
        files: Vec<RecordedUpdate>,
    },
    /// The workspace at the end, which is the last step.
    Files {
        files: FileDigests,
    },
    /// Later steps are missing.
    Cut,
}

/// A file with no digest is as it was at the beginning, as is all of a folder whose path ends in `/`.
pub type FileDigests = BTreeMap<String, Option<Digest>>;
