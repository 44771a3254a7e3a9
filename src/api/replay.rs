//! What `fumehood replay` finds.

use serde::{Deserialize, Serialize};

use super::SandboxId;

#[derive(Debug, Serialize, Deserialize)]
pub struct Replayed {
    pub sandbox_id: SandboxId,
    /// Some step was compared, and no step and no file differs.
    pub is_same: bool,
    pub steps: Vec<ReplayedStep>,
    /// `None` if the original's last files are not known.
    pub files: Option<Vec<FileDifference>>,
    /// What makes the comparison less than whole.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReplayedStep {
    /// A command, or `write_file` or `signal` and its subject.
    pub what: String,
    /// Exit codes. A command that never ended has none.
    pub recorded: Option<i32>,
    pub replayed: Option<i32>,
    pub outcome: StepOutcome,
    /// Where it differs: what was refused, and the end of its output.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepOutcome {
    Same,
    Differs,
    /// It tried to change something outside, which a replay never does. Or it differs, and needed approval.
    HeldBack,
    /// The original ended with its sandbox, so there is nothing to compare.
    Unfinished,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct FileDifference {
    pub path: String,
    pub difference: Difference,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    Content,
    OnlyRecorded,
    OnlyReplayed,
}
