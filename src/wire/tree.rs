//! A tree of files as a stream. Workspaces go in and snapshots go both ways in this one form.

use serde::{Deserialize, Serialize};

/// The most bytes in one [`Piece::Data`]. Snapshots store each such chunk once.
pub const CHUNK: usize = 256 << 10;
/// The least that any entry counts for, so that empty files cannot use up the host's inodes for free.
pub const ENTRY_COST: u64 = 1024;

/// Where a path starts. Naming the area lets a tree be imported into a sandbox whose home is elsewhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Area {
    Workspace,
    Home,
    System,
}

/// What an import does with the files that are in its way.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename = "Manner")]
pub enum ImportMode {
    /// Each entry takes the place of whatever has its name.
    #[serde(rename = "Over")]
    Overwrite,
    /// Overwrites too. The tree came from this very template, so whatever it does not name in its folders is deleted.
    Exact,
    /// Only the entries whose names are free are added.
    #[serde(rename = "Around")]
    KeepExisting,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Piece {
    /// A file, folder or link. A folder comes before what it holds.
    Entry(Entry),
    /// The next bytes of the latest file.
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The latest file has the bytes of an earlier tree's entry. Entries are counted from one.
    #[serde(rename = "Again")]
    Reuse { entry: u32, size: u64 },
    /// Something that a tree cannot carry, and why.
    Omitted(String),
    /// A stream that closes without this is incomplete.
    End,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub area: Area,
    /// The path is relative to the area, and empty for the area itself. It is not always UTF-8.
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    pub kind: EntryKind,
    pub mode: u32,
    /// The user and group, unless they are those that commands run as.
    pub owner: Option<(u32, u32)>,
    pub modified: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    Folder,
    File,
    Symlink(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Another name for an earlier file of the same area.
    HardLink(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The entry is as the template has it. It is named only to show that it was not deleted.
    Unchanged,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanos: i64,
}

impl Timestamp {
    pub fn now() -> Self {
        std::time::SystemTime::now().into()
    }
}

impl From<std::time::SystemTime> for Timestamp {
    fn from(time: std::time::SystemTime) -> Self {
        let elapsed = time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
        Self { seconds: elapsed.as_secs().cast_signed(), nanos: elapsed.subsec_nanos().into() }
    }
}

/// The times of a file that only the kernel sets.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Times {
    pub changed: Timestamp,
    pub born: Timestamp,
}

impl Times {
    /// Where the file system keeps no birth time, the change time stands for it.
    pub fn of(metadata: &std::fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let changed = Timestamp { seconds: metadata.ctime(), nanos: metadata.ctime_nsec() };
        Self { changed, born: metadata.created().map_or(changed, Timestamp::from) }
    }
}
