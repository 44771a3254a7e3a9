//! Requests and results for reviewing a sandbox's changes, and for applying them to the user's folder.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::display_as_serialized;
use super::{Branch, Digest, GuestPath, Reference, UndoId, Whole};

/// Show how /workspace differs from the user's folder: each file, a unified diff, and your new commits.
/// Ignored files are left out. A file with `flags` needs the user's approval at `apply`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    pub sandbox_id: Reference,
    /// Only these files and folders.
    pub paths: Option<Vec<GuestPath>>,
    /// From `next_page`.
    pub page: Option<Whole<1, { 1 << 20 }>>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChangeList {
    pub files: Vec<ChangedFile>,
    /// Those that the user lacks, oldest first.
    #[serde(default)]
    pub commits: Vec<CommitSummary>,
    pub diff: String,
    /// Of the changes on all pages. Give it to `apply`.
    pub digest: Digest,
    pub total_files: usize,
    /// Present while `files`, `commits` or `diff` goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_page: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChangedFile {
    pub path: String,
    pub status: Status,
    /// Its path before it was renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// A file that is `refused` can never be applied.
    pub flags: Vec<Flag>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CommitSummary {
    pub id: String,
    pub subject: String,
    pub author: String,
    pub flags: Vec<Flag>,
    /// Its first 10 flagged paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flagged: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Added,
    Modified,
    Deleted,
    Renamed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    Refused,
    RunsOnHost,
    Executable,
    Symlink,
    Secret,
    Unignores,
    Dependencies,
    License,
    InvisibleUnicode,
    Reverts,
    HardLink,
}

display_as_serialized!(Status, Flag);

/// Formats flags as ` [runs_on_host, executable]`. Returns an empty string if there are none.
fn labels(flags: &[Flag]) -> String {
    let names = Vec::from_iter(flags.iter().map(Flag::to_string));
    if names.is_empty() { String::new() } else { format!(" [{}]", names.join(", ")) }
}

impl ChangedFile {
    pub fn labels(&self) -> String {
        labels(&self.flags)
    }
}

impl CommitSummary {
    pub fn labels(&self) -> String {
        labels(&self.flags)
    }
}

/// Write the sandbox's changes into the user's folder, merged with their own edits, all or nothing. Call
/// `changes` first. If there are `conflicts`, nothing was written. The user can undo it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    pub sandbox_id: Reference,
    /// Only these files and folders.
    pub paths: Option<Vec<GuestPath>>,
    /// From `changes`: apply exactly what it showed, or nothing.
    pub digest: Option<Digest>,
    /// Put your commits and uncommitted work on this branch instead, leaving the user's files alone.
    pub branch: Option<Branch>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    /// The first 200 paths.
    pub applied: Vec<String>,
    #[serde(default)]
    pub total_files: usize,
    pub conflicts: Vec<Conflict>,
    /// For `fumehood undo`. Absent if nothing was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo_id: Option<UndoId>,
    /// The branch's new tip.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conflict {
    pub path: String,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkspaceMode {
    #[default]
    Copy,
    Mount,
    ReadOnly,
}

display_as_serialized!(WorkspaceMode);

/// The request behind `fumehood cp`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Transfer {
    pub sandbox_id: Reference,
    pub inside: GuestPath,
    /// The absolute path on the host.
    pub outside: PathBuf,
    pub is_inward: bool,
    /// The source ends in `.`, so the folder's contents are copied, and not the folder itself.
    pub is_contents: bool,
    /// The destination ends in `/`, so it is a folder.
    pub is_into_folder: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Copied {
    /// The path of the copy.
    pub path: String,
    pub files: u64,
    pub bytes: u64,
    pub omitted: Vec<String>,
}
