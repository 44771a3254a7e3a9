//! A repository's `.git`, rebuilt from a list of what is safe: history, refs and the index.
//!
//! Hooks stay behind, and so do the reflogs and `FETCH_HEAD`, where a URL with a token may stand. A linked
//! worktree or a submodule becomes a repository of its own, since the folder that it shares is not there.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use super::Source;
use super::git_config::GitConfig;
use super::sink::{self, MAX_DEPTH, Opened, Sink};
use crate::api::{Caller, Error, Result};

pub const FOLDER: &str = ".git";

/// What all worktrees of a repository share.
#[rustfmt::skip]
const SHARED: [&str; 10] = [
    "objects", "refs", "packed-refs", "reftable", "shallow", "lfs/objects", "info/exclude", "info/attributes",
    "logs/refs/stash", "rr-cache",
];
/// What each worktree has for itself, an operation in progress included.
#[rustfmt::skip]
const OWN: [&str; 13] = [
    "HEAD", "index", "ORIG_HEAD", "info/sparse-checkout", "MERGE_HEAD", "MERGE_MODE", "MERGE_MSG",
    "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "rebase-merge", "rebase-apply", "sequencer",
];
const ALTERNATES: &str = "objects/info/alternates";

pub fn has_repository(folder: &Path) -> bool {
    folder.join(FOLDER).symlink_metadata().is_ok()
}

/// By its shape, as git itself tells: a bare repository has no telling name.
pub fn is_git_folder(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir() && folder.join("refs").is_dir()
}

pub struct Repository {
    own: PathBuf,
    shared: PathBuf,
    config: GitConfig,
    global_ignores: PathBuf,
    /// Relative to the top of the working tree.
    pub tracked: Vec<PathBuf>,
}

impl Repository {
    /// The repository whose working tree begins at `top`, or why it cannot be used.
    pub fn open(top: &Path, source: &Source) -> std::result::Result<Self, String> {
        let caller = &source.caller;
        let dot_git = top.join(FOLDER);
        let is_folder = fs::symlink_metadata(&dot_git).is_ok_and(|found| found.is_dir());
        let own = if is_folder { Some(dot_git.clone()) } else { follow(&dot_git, "gitdir: ") };
        let own = own.ok_or("it does not lead to a git folder")?;
        let shared = follow(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
        let git = |arguments: &[&str]| ask_git(&own, top, caller, arguments);
        let config = GitConfig::parse(&git(&["config", "--list", "-z"])?);

        // Whoever can edit the project can point these files at any repository of the user's. A real
        // worktree or submodule lies inside its repository's folder, and is pointed back at from there.
        let is_worktree = || {
            own.parent() == Some(&shared.join("worktrees"))
                && follow(&own.join("gitdir"), "").as_ref() == Some(&dot_git)
        };
        let is_submodule = || {
            config.get("core.worktree").and_then(|tree| own.join(tree).canonicalize().ok()).as_deref()
                == Some(top)
        };
        let is_allowed = |folder: &Path| source.roots.iter().any(|root| folder.starts_with(root));
        let belongs_here = if shared == own { is_folder || is_submodule() } else { is_worktree() };
        if !(belongs_here || is_allowed(&own) && is_allowed(&shared)) {
            return Err(format!(
                "it leads to {}, which does not point back. The user can add that folder to workspace.roots",
                shared.display()
            ));
        }

        let listed = git(&["ls-files", "-z"])?;
        let tracked = listed
            .split(|&byte| byte == 0)
            .filter(|file| !file.is_empty())
            .map(|file| OsStr::from_bytes(file).into());
        let settings =
            caller.variable("XDG_CONFIG_HOME").map_or_else(|| caller.home.join(".config"), PathBuf::from);
        let global_ignores = config
            .get("core.excludesfile")
            .map_or_else(|| settings.join("git/ignore"), |file| caller.expand(file));
        Ok(Self { own, shared, config, global_ignores, tracked: tracked.collect() })
    }

    /// The ignore files that lie outside the working tree, weakest first.
    pub fn ignore_files(&self) -> impl Iterator<Item = Vec<u8>> {
        [self.global_ignores.clone(), self.shared.join("info/exclude")]
            .into_iter()
            .filter_map(|file| read_small(&file).ok())
    }

    /// Sends the repository to `at`, and returns a warning if its history is incomplete.
    pub fn copy(&self, at: &Path, sink: &mut Sink<'_>) -> Result<Option<String>> {
        let open = |folder| {
            Dir::open_ambient_dir(folder, cap_std::ambient_authority())
                .map_err(|error| unreadable(at, &error))
        };
        let (shared, own) = (open(&self.shared)?, open(&self.own)?);
        sink.folder(at, &own.dir_metadata().map_err(|error| unreadable(at, &error))?)?;
        let split_indexes = sink::children(&own).into_iter().flatten().map(|(name, _)| PathBuf::from(name));
        let split_indexes = split_indexes.filter(|name| name.file_stem() == Some("sharedindex".as_ref()));
        let parts = (SHARED.iter().map(|part| (&shared, PathBuf::from(part))))
            .chain(OWN.iter().map(PathBuf::from).chain(split_indexes).map(|part| (&own, part)));
        for (folder, part) in parts {
            copy_part(folder, &part, &at.join(&part), sink)?;
        }
        sink.text(&at.join("config"), self.config.sanitized())?;
        Ok(shared.exists(ALTERNATES).then(|| {
            format!("{} borrows history from another repository, which is not copied. Run `git repack -a` on the host", at.display())
        }))
    }
}

/// Copies a file or a whole folder, if it is there, with the folders on the way to it. Links stay behind.
fn copy_part(parent: &Dir, part: &Path, at: &Path, sink: &mut Sink<'_>) -> Result<()> {
    let mut names = part.iter();
    let (name, rest) = (names.next().unwrap_or_default(), names.as_path());
    let here = at.ancestors().nth(rest.iter().count()).unwrap_or(at);
    let mut copy = || -> io::Result<Result<()>> {
        let metadata = parent.symlink_metadata(name)?;
        if metadata.is_file() && here == at && !at.ends_with(ALTERNATES) {
            return Ok(sink.file(at, Opened::new(parent, name)?));
        } else if !metadata.is_dir() || at.iter().count() > 2 * MAX_DEPTH {
            return Ok(Ok(()));
        }
        let folder = parent.open_dir_nofollow(name)?;
        let wanted = if here == at {
            sink::children(&folder)?.into_iter().map(|(name, _)| name.into()).collect()
        } else {
            vec![rest.to_owned()]
        };
        Ok(sink.folder(here, &metadata).and_then(|()| {
            wanted.iter().try_for_each(|part| copy_part(&folder, part, &here.join(part), sink))
        }))
    };
    match copy() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        copied => copied.map_err(|error| unreadable(here, &error))?,
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::denied(format!("cannot read {} of the workspace: {error}. Check its permissions", path.display()))
}

pub fn read_small(file: &Path) -> io::Result<Vec<u8>> {
    let file = file.canonicalize()?;
    let folder = Dir::open_ambient_dir(file.parent().unwrap_or(&file), cap_std::ambient_authority())?;
    Ok(Opened::new(&folder, file.file_name().unwrap_or_default())?.start)
}

/// The path that a one-line file of git's holds, resolved.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let content = read_small(file).ok()?;
    let target = content.strip_prefix(prefix.as_bytes())?.trim_ascii_end();
    file.parent()?.join(OsStr::from_bytes(target)).canonicalize().ok()
}

/// Runs a command of git's that only reads, with the settings that could make it run something turned off.
fn ask_git(
    folder: &Path,
    top: &Path,
    caller: &Caller,
    arguments: &[&str],
) -> std::result::Result<Vec<u8>, String> {
    let inherited =
        ["PATH", "XDG_CONFIG_HOME"].into_iter().filter_map(|name| Some((name, caller.variable(name)?)));
    let output = Command::new("git")
        .args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"])
        .args(arguments)
        .envs(inherited)
        .envs([("HOME", caller.home.as_path()), ("GIT_DIR", folder), ("GIT_WORK_TREE", top)])
        .envs([("GIT_OPTIONAL_LOCKS", "0"), ("GIT_NO_LAZY_FETCH", "1"), ("GIT_ALLOW_PROTOCOL", "")])
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("git cannot be run on the host ({error}). Install it"))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(format!(
        "the host's git says: {}",
        crate::api::abridged(String::from_utf8_lossy(&output.stderr).trim(), 300)
    ))
}
