//! How the host detects changes in a sandbox's workspace, and brings its own edits there.
//!
//! The guest keeps no index. It gives each file a stamp, and the host fetches those whose stamp it does not know.
//! Paths are relative to the workspace, and not always UTF-8.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Timestamp;

/// Where the host's version of a file waits, when both sides have changed it.
pub const CONFLICT_FOLDER: &str = "/tmp/.fumehood/host";

/// A hash of a file's metadata, which differs once the file has changed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Stamp(#[serde(with = "postcard::fixint::le")] u64);

impl Stamp {
    /// Returns the stamp of a file that nothing has touched since the sandbox was filled. The host can compute this
    /// stamp by itself.
    pub fn pristine(size: u64, is_executable: bool, modified: Timestamp) -> Self {
        Self(size).with([is_executable.into(), modified.seconds, modified.nanos])
    }

    /// Returns the stamp of a file that has been touched since. No program can set `changed`.
    pub fn touched(self, inode: u64, changed: Timestamp) -> Self {
        self.with([inode.cast_signed(), changed.seconds, changed.nanos])
    }

    fn with(self, values: [i64; 3]) -> Self {
        let mix = |state: u64| (state ^ state >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(values.into_iter().fold(mix(self.0), |state, value| mix(state ^ value.cast_unsigned())))
    }

    /// Returns whether the clock has moved on since a change, so that a further change would give another stamp.
    pub fn is_stable(changed: Timestamp) -> bool {
        let now = Timestamp::now();
        let tick = if changed.nanos == 0 { 2_000_000_000 } else { 20_000_000 };
        let seconds = now.seconds.saturating_sub(changed.seconds);
        seconds.saturating_mul(1_000_000_000).saturating_add(now.nanos - changed.nanos) > tick
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Listing {
    /// Some of a folder's entries. Any number of these come before one `Complete` or `Unreadable`.
    Children(Vec<(ByteBuf, Child)>),
    Complete,
    Unreadable,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Child {
    /// A folder. A touched folder may have been renamed, which changes no stamp beneath it.
    Folder { is_touched: bool },
    /// A file or a link.
    Leaf(Stamp),
    /// A folder that is as the sandbox began with it, at every depth.
    UnwrittenFolder,
}

/// What was at a path. A file's content has come before it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Fetched {
    /// Neither a file nor a link is at the path.
    Nothing,
    Unreadable,
    Leaf {
        stamp: Stamp,
        #[serde(rename = "is_settled")]
        is_stable: bool,
        mode: u32,
        target: Option<ByteBuf>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename = "Amendment")]
pub enum WorkspaceEdit {
    /// The next bytes of the file that the next `Put` writes.
    Data(ByteBuf),
    /// Changes one path. An absolute path is outside the workspace.
    Put {
        path: ByteBuf,
        expect: Expect,
        what: Put,
    },
    End,
}

/// What must be at a path, or the edit is refused.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Expect {
    Anything,
    Nothing,
    Leaf(Stamp),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Put {
    File {
        mode: u32,
    },
    Link(ByteBuf),
    NoLeaf,
    Folder,
    /// Removes a folder, unless the folder is not empty.
    NoFolder,
}
