//! Volumes, and the user's own work on what lasts: `pause`, `resume` and `gc`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GuestPath, Name, Reference};

/// Each one's folder in the sandbox.
pub type Volumes = BTreeMap<Name, GuestPath>;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct VolumeInfo {
    pub name: Name,
    /// Absent if the user lets all projects share it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    pub size: u64,
    pub saved_at: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pause {
    pub sandbox_id: Reference,
    /// The state that the sandbox is to have. It is false for `resume`.
    pub is_paused: bool,
}

/// What `gc` is to remove besides what has expired.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collect {
    /// Snapshots and volumes that are older than this many days.
    pub days: Option<u32>,
    /// These volumes of this project, or shared ones.
    pub volumes: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Collected {
    /// The ids of snapshots, and the names of volumes.
    pub removed: Vec<String>,
    pub freed: u64,
    pub storage: Storage,
}

/// In bytes.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Storage {
    /// With volumes, checkpoints, and what recordings begin from.
    pub snapshots: u64,
    /// The folders of persistent sandboxes.
    pub persistent: u64,
    /// What those two may come to.
    pub quota: u64,
    pub images: u64,
    /// The audit log, recordings, and the records of applies.
    pub history: u64,
}
