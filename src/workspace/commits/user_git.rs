//! The user's own git, in the repository of a view.

use std::collections::BTreeSet;
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;

use super::Id;
use crate::api::{Caller, Error, Result};
use crate::workspace::View;
use crate::workspace::blob::storage_error;
use crate::workspace::git::{self, Repository};

/// The times of files come from a coarser clock.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);

/// Every method blocks.
#[derive(Clone)]
pub struct UserGit {
    pub view: View,
    pub(super) repository: Arc<Repository>,
    caller: Caller,
    /// A folder of the daemon's own, for temporary files.
    pub(super) scratch: PathBuf,
}

impl UserGit {
    pub(in crate::workspace) fn of(view: &View, caller: &Caller, scratch: &Path) -> Option<Self> {
        let repository = view.repository()?.clone();
        Some(Self { view: view.clone(), repository, caller: caller.clone(), scratch: scratch.into() })
    }

    /// Takes git's settings from a newer view of the same folder.
    pub fn with_settings_of(self, view: &View) -> Self {
        Self { repository: view.repository().cloned().unwrap_or(self.repository), ..self }
    }

    /// Returns whether the sandbox has the whole repository, and so the same commit ids.
    pub fn is_whole(&self) -> bool {
        self.view.prefix().as_os_str().is_empty()
    }

    pub(super) fn is_sha256(&self) -> bool {
        self.repository.config.get("extensions.objectformat") == Some("sha256")
    }

    /// Returns the repository's owner, if root works for another user.
    fn other_owner(&self) -> Option<(u32, u32)> {
        let owner = self.repository.top.metadata().ok().filter(|_| rustix::process::geteuid().is_root())?;
        (owner.uid() != 0).then(|| (owner.uid(), owner.gid()))
    }

    /// Returns a command that only reads the repository, and may use the daemon's own folders.
    pub(super) fn reader(&self) -> Command {
        let mut git = self.repository.git(&self.caller);
        git.env("GIT_NO_REPLACE_OBJECTS", "1").current_dir(&self.repository.top);
        git
    }

    /// Returns a command that may write to the repository, or run the user's filters and signer.
    pub(super) fn writer(&self) -> Command {
        let mut git = self.reader();
        // The daemon's own umask would hide the new objects from the user's other tools.
        let sharing = self.repository.config.get("core.sharedrepository").unwrap_or("0644");
        git.envs(&self.caller.variables).args(["-c", &format!("core.sharedRepository={sharing}")]);
        if let Some((user, group)) = self.other_owner() {
            git.uid(user).gid(group);
        }
        git
    }

    pub(super) fn run(&self, git: &mut Command, input: impl AsRef<[u8]>) -> Result<Vec<u8>> {
        if !input.as_ref().is_empty() {
            let mut file = tempfile::tempfile_in(&self.scratch).map_err(storage_error)?;
            file.write_all(input.as_ref()).and_then(|()| file.rewind()).map_err(storage_error)?;
            git.stdin(file);
        }
        git::stdout(git).map_err(Error::unavailable)
    }

    /// Runs a command that adds objects. If that fails, as on a full disk, its temporary files are removed.
    pub(super) fn add_objects(&self, git: &mut Command, input: impl AsRef<[u8]>) -> Result<()> {
        let began = SystemTime::now() - FILE_CLOCK_LAG;
        self.run(git, input).map(drop).map_err(|error| {
            let list = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten();
            for file in list(self.repository.shared.join("objects")).flat_map(|folder| list(folder.path())) {
                let is_new =
                    || file.metadata().and_then(|file| file.modified()).is_ok_and(|time| time >= began);
                if file.file_name().as_encoded_bytes().starts_with(b"tmp_") && is_new() {
                    // A file that stays only takes up space.
                    std::fs::remove_file(file.path()).ok();
                }
            }
            Error::unavailable(format!(
                "nothing was committed, since {}. Correct that, or check the space on that disk",
                error.message
            ))
        })
    }

    /// Returns false too if the repository lacks either commit.
    pub fn is_ancestor(&self, older: Id, newer: Id) -> bool {
        let question = ["merge-base", "--is-ancestor", &older.to_string(), &newer.to_string()];
        older == newer || git::stdout(self.reader().args(question)).is_ok()
    }

    /// Returns those of the objects that the repository has, or none if git fails.
    pub fn existing(&self, ids: impl Iterator<Item = Id>) -> BTreeSet<Id> {
        let question = revisions(ids, []);
        let ask = || {
            self.run(self.reader().args(["cat-file", "--buffer", "--batch-check=%(objectname)"]), &question)
                .ok()
        };
        let answer = (!question.is_empty()).then(ask).flatten().unwrap_or_default();
        answer.split(|&byte| byte == b'\n').filter_map(Id::parse).collect()
    }

    /// Returns whether any ref reaches a commit.
    pub fn has_ref_to(&self, commit: Id) -> bool {
        let question = ["for-each-ref", "--count=1", "--contains", &commit.to_string()];
        git::stdout(self.reader().args(question)).is_ok_and(|found| !found.is_empty())
    }

    /// Returns whether each file of this name, in whichever folder, is the same in a commit and on a branch.
    pub fn agrees_on(&self, name: &str, commit: Id, branch: &str) -> bool {
        let sides = [commit.to_string(), format!("refs/heads/{branch}")];
        let files = ["--".into(), format!(":(glob)**/{name}")];
        git::stdout(self.reader().args(["diff-tree", "-r", "--quiet"]).args(sides).args(files)).is_ok()
    }

    /// Returns the remote-tracking ref that a branch pulls from.
    pub fn upstream_of(&self, branch: &str) -> Option<String> {
        let setting = |name| self.repository.config.get(&format!("branch.{branch}.{name}"));
        Some(format!(
            "refs/remotes/{}/{}",
            setting("remote")?,
            setting("merge")?.strip_prefix("refs/heads/")?
        ))
    }

    /// Makes a temporary folder that a [`Self::writer`] can reach, once it is given to the owner.
    pub(super) fn shared_folder(&self) -> Result<TempDir> {
        let place = if self.other_owner().is_some() { std::env::temp_dir() } else { self.scratch.clone() };
        tempfile::tempdir_in(place).map_err(storage_error)
    }

    /// Gives a file that the daemon has made, or a folder with all that it holds, to the repository's owner.
    pub(super) fn give_to_owner(&self, path: &Path) -> io::Result<()> {
        let Some((user, group)) = self.other_owner() else { return Ok(()) };
        if path.symlink_metadata()?.is_dir() {
            path.read_dir()?.try_for_each(|entry| self.give_to_owner(&entry?.path()))?;
        }
        std::os::unix::fs::lchown(path, Some(user), Some(group))
    }
}

/// Returns the ids at the start of each line of git's output.
pub fn ids_in(output: &[u8]) -> impl Iterator<Item = Id> {
    output.split(|&byte| byte == b'\n').filter_map(|line| Id::parse(line.split(|&byte| byte == b' ').next()?))
}

/// Returns the input for `git rev-list --stdin` that asks for what `wanted` reach and `known` do not.
pub fn revisions(wanted: impl IntoIterator<Item = Id>, known: impl IntoIterator<Item = Id>) -> String {
    let wanted = wanted.into_iter().map(|id| format!("{id}\n"));
    wanted.chain(known.into_iter().map(|id| format!("^{id}\n"))).collect()
}
