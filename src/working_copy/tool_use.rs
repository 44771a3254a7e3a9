//! What the file tools show of an agent's knowledge: which of the user's versions of a file it has read, and which
//! lines it has changed on purpose.

use std::path::PathBuf;

use tokio::sync::MutexGuard;

use super::copy::WorkingCopy;
use super::state::SyncState;
use crate::api::{GuestPath, WORKDIR, WorkspaceMode};
use crate::workspace::{Leaf, is_same};

/// Returns a path in a sandbox as a path in its workspace, by either of the workspace's names.
pub fn in_workspace(path: &GuestPath, host_folder: Option<&str>) -> Option<PathBuf> {
    let respelled = host_folder.and_then(|folder| path.replace_prefix(folder, WORKDIR));
    path.in_workspace().or_else(|| respelled.as_ref()?.in_workspace()).map(PathBuf::from)
}

/// One call of a file tool on a file of the workspace. No edit of the user's comes in while it lasts.
pub struct ToolUse<'a> {
    state: MutexGuard<'a, SyncState>,
    path: PathBuf,
}

impl<'a> ToolUse<'a> {
    /// Returns `None` for a file that cannot be applied. Call this before taking the write lock.
    pub async fn begin(
        copy: Option<&'a WorkingCopy>,
        path: &GuestPath,
        host_folder: Option<&str>,
    ) -> Option<Self> {
        let copy = copy.filter(|copy| copy.mode == WorkspaceMode::Copy)?;
        let path = in_workspace(path, host_folder)?;
        Some(Self { state: copy.state.lock().await, path })
    }

    /// Notes that the agent has read a page of the file.
    pub fn read_page(&mut self, is_first: bool, is_last: bool) {
        let version = self.state.base.leaf(&self.path).cloned();
        let read = self.state.last_reads.entry(self.path.clone()).or_default();
        if is_first {
            read.begun = Some(version);
        }
        if is_last && read.begun.is_some() {
            read.whole = read.begun.take();
        }
    }

    /// Returns the user's version that the agent read and the user's latest version, if those differ. A file that the user has
    /// deleted since is left to the `reverts` flag, since it cannot be read again.
    pub fn unread_edit(&self) -> Option<[Option<&Leaf>; 2]> {
        let read = self.state.last_reads.get(&self.path)?.whole.as_ref()?.as_ref();
        let latest = self.state.base.leaf(&self.path).filter(|leaf| !leaf.is_link)?;
        (!is_same(read, Some(latest))).then_some([read, Some(latest)])
    }

    pub fn edited(&mut self, old: &[u8], new: &[u8]) {
        self.state.user_edits.record_deliberate(&self.path, old, new);
    }

    /// Replacing a whole file changes its lines on purpose only if the agent has read them.
    pub fn wrote(&mut self, old: &[u8], new: &[u8]) {
        let has_read = self.state.last_reads.get(&self.path).is_some_and(|read| read.whole.is_some());
        if has_read && self.unread_edit().is_none() {
            self.edited(old, new);
        } else if old.is_empty() {
            self.read_page(true, true);
        }
    }
}
