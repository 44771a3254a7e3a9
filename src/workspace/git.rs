//! A repository's `.git`, rebuilt from a list of what is safe: refs and the index. `objects` adds the history.
//!
//! Hooks stay behind, and so do the reflogs and `FETCH_HEAD`, where a URL with a token may stand. A linked
//! worktree or a submodule becomes a repository of its own, since the folder that it shares is not there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;
use std::{fs, io};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, MetadataExt};
use rayon::prelude::*;

use super::attributes::Attributes;
use super::git_config::GitConfig;
use super::host_file::{self, CachedStat, FileReader, MAX_DEPTH, OpenedFile};
use super::{Blob, Leaf, Node, Source, Tree, host};
use crate::api::{Caller, Error, Result};
use crate::util::program::{self, Program};

pub const FOLDER: &str = ".git";
pub const OBJECTS: &str = "objects";

/// What all worktrees of a repository share, besides the objects.
#[rustfmt::skip]
const SHARED: [&str; 7] = [
    "refs", "packed-refs", "reftable", "shallow", "lfs/objects", "info/attributes",
    "logs/refs/stash",
];
/// What each worktree has for itself, an operation in progress included.
#[rustfmt::skip]
const OWN: [&str; 13] = [
    "HEAD", "index", "ORIG_HEAD", "info/sparse-checkout", "MERGE_HEAD", "MERGE_MODE", "MERGE_MSG",
    "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "rebase-merge", "rebase-apply", "sequencer",
];
/// Where a linked worktree's own reftable, which has its `HEAD`, is put beside the shared one.
pub const WORKTREE_REFTABLE: &str = "worktree-reftable";
const EXCLUDE: &str = "info/exclude";
/// The attributes from outside the copy. In `info/attributes` they would overrule the copy's own.
pub const OUTER_ATTRIBUTES: &str = "info/outer-attributes";
pub const ALTERNATES: &str = "objects/info/alternates";
/// An object file of this size is kept open, and not copied. Git never changes one.
pub const KEEP_OPEN_SIZE: u64 = 8 << 20;
pub const MAX_COMMITTED: u64 = 256 << 10;
/// How long one git command may run. Some commands read or pack the whole history of a huge repository.
const GIT_TIMEOUT: Duration = Duration::from_mins(30);

pub fn outer_attributes_setting() -> String {
    format!("[core]\n\tattributesFile = {FOLDER}/{OUTER_ATTRIBUTES}\n")
}

pub fn has_repository(folder: &Path) -> bool {
    folder.join(FOLDER).symlink_metadata().is_ok()
}

/// Returns whether a folder is a git folder. Like git, this goes by its contents, since a bare repository may have any
/// name.
pub fn is_git_folder(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir() && folder.join("refs").is_dir()
}

/// Where a working tree's `.git` leads.
pub struct GitFolders {
    /// This folder holds what the working tree has for itself.
    pub own: PathBuf,
    /// This folder holds what all worktrees of the repository share.
    pub shared: PathBuf,
}

impl GitFolders {
    pub fn of(top: &Path) -> Option<Self> {
        let dot_git = top.join(FOLDER);
        let is_folder = fs::symlink_metadata(&dot_git).is_ok_and(|found| found.is_dir());
        let own = if is_folder { dot_git } else { follow(&dot_git, "gitdir: ")? };
        let shared = follow(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
        Some(Self { own, shared })
    }

    /// Returns whether `top` is a real linked worktree, which has a folder inside its repository's, and is pointed back
    /// at from there.
    pub fn is_linked_worktree_at(&self, top: &Path) -> bool {
        self.own.parent() == Some(&self.shared.join("worktrees"))
            && follow(&self.own.join("gitdir"), "") == Some(top.join(FOLDER))
    }
}

/// Returns the path that a one-line file of git's holds, resolved.
fn follow(file: &Path, prefix: &str) -> Option<PathBuf> {
    let content = host_file::read_small(file).ok()?;
    let target = content.strip_prefix(prefix.as_bytes())?.trim_ascii_end();
    file.parent()?.join(OsStr::from_bytes(target)).canonicalize().ok()
}

pub struct Repository {
    pub own: PathBuf,
    pub shared: PathBuf,
    /// The top of the working tree.
    pub top: PathBuf,
    pub config: GitConfig,
    /// The ignore files that lie outside the working tree, weakest first.
    pub ignore_files: Vec<Vec<u8>>,
    /// The attributes from files outside the working tree.
    pub attributes: Attributes,
    /// The content of the user's own attributes file.
    pub users_attributes: Vec<u8>,
    /// The tracked files, relative to the top and sorted.
    tracked: Vec<Box<[u8]>>,
    pub cached_stats: Vec<CachedStat>,
}

impl Repository {
    /// Opens the repository whose working tree begins at `top`. The error says why it cannot be used.
    pub fn open(top: &Path, source: &Source) -> std::result::Result<Self, String> {
        let caller = &source.caller;
        let folders = GitFolders::of(top).ok_or("it does not lead to a git folder")?;
        let is_worktree = folders.is_linked_worktree_at(top);
        let GitFolders { own, shared } = folders;
        let is_folder = own == top.join(FOLDER);
        let settings = caller.settings_folder().join("git");
        let watched = [
            own.join("index"),
            shared.join("config"),
            caller.home.join(".gitconfig"),
            settings.join("config"),
        ];
        let mut cached_stats = Vec::from(watched.map(CachedStat::of));
        let config =
            GitConfig::parse(&stdout(as_configured(&own, top, caller).args(["config", "--list", "-z"]))?);

        // Whoever can edit the project can point these files at any repository of the user's. A real
        // worktree or submodule lies inside its repository's folder, and is pointed back at from there.
        let is_submodule = || {
            config.get("core.worktree").and_then(|tree| own.join(tree).canonicalize().ok()).as_deref()
                == Some(top)
        };
        let is_allowed = |folder: &Path| source.roots.iter().any(|root| folder.starts_with(root));
        let belongs_here = if shared == own { is_folder || is_submodule() } else { is_worktree };
        if !(belongs_here || is_allowed(&own) && is_allowed(&shared)) {
            return Err(format!(
                "it leads to {}, which does not point back. The user can add that folder to workspace.roots",
                shared.display()
            ));
        }

        let listed = stdout(command(&own, top, caller).args(["ls-files", "-z"]))?;
        let mut tracked =
            Vec::from_iter(listed.split(|&byte| byte == 0).filter(|file| !file.is_empty()).map(Box::from));
        tracked.sort();
        let global_ignores = config
            .get("core.excludesfile")
            .map_or_else(|| settings.join("ignore"), |file| caller.expand(file));
        let ignore_files = [global_ignores, shared.join(EXCLUDE)];
        cached_stats.extend(ignore_files.iter().map(CachedStat::of));
        let ignore_files = ignore_files.iter().filter_map(|file| host_file::read_rules(file).ok()).collect();
        let global_attributes = config
            .get("core.attributesfile")
            .map_or_else(|| settings.join("attributes"), |file| top.join(caller.expand(file)));
        let [global, overrides] = [global_attributes, shared.join("info/attributes")].map(|file| {
            cached_stats.push(CachedStat::of(&file));
            host_file::read_rules(&file).unwrap_or_default()
        });
        let attributes = Attributes::new(top, &global, &overrides);
        Ok(Self {
            own,
            shared,
            top: top.into(),
            config,
            ignore_files,
            attributes,
            users_attributes: global,
            tracked,
            cached_stats,
        })
    }

    pub fn is_current(&self) -> bool {
        self.cached_stats.iter().all(CachedStat::is_current)
    }

    /// Returns the tracked files at or beneath a host path, relative to the top.
    pub fn tracked_under<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        path.strip_prefix(&self.top).into_iter().flat_map(|path| {
            let start = path.as_os_str().as_bytes();
            let later = &self.tracked[self.tracked.partition_point(|file| **file < *start)..];
            let alike = later.iter().take_while(move |file| file.starts_with(start));
            alike.map(|file| Path::new(OsStr::from_bytes(file))).filter(move |file| file.starts_with(path))
        })
    }

    /// Returns the content of a host path's blob in `HEAD`, with no filter applied. There is none if `HEAD` has no such
    /// file, or if the file is larger than 256 KiB.
    pub fn committed(&self, path: &Path, caller: &Caller) -> Option<Vec<u8>> {
        let mut name = OsString::from("HEAD:");
        name.push(path.strip_prefix(&self.top).ok()?);
        let mut git = self.git(caller);
        git.args(["cat-file", "blob"]).arg(name);
        // The pipe closes at the limit, which ends a git that has more to write.
        let output = Program::spawn(&mut git, GIT_TIMEOUT).ok()?.finish(&[], MAX_COMMITTED + 1).ok()?;
        (output.status.success() && output.stdout.len() as u64 <= MAX_COMMITTED).then_some(output.stdout)
    }

    /// Returns the host paths that git runs or obeys: its hooks, the settings that it includes, and any file that those
    /// name.
    pub fn hook_and_config_paths(&self, caller: &Caller) -> Vec<PathBuf> {
        let hooks = self
            .config
            .get("core.hookspath")
            .map_or_else(|| self.shared.join("hooks"), |path| self.top.join(caller.expand(path)));
        let mut paths =
            Vec::from_iter(fs::read_dir(&hooks).into_iter().flatten().flatten().map(|hook| hook.path()));
        for (key, value) in self.config.entries() {
            let words = value.split([' ', '!', '"', '\'']).filter(|word| word.contains(['/', '.']));
            paths.extend(words.map(|word| self.top.join(caller.expand(word))).filter(|file| file.is_file()));
            paths.extend(
                (key.starts_with("include") && key.ends_with(".path"))
                    .then(|| self.shared.join(caller.expand(value))),
            );
        }
        paths.into_iter().chain([hooks]).collect()
    }

    /// Returns whether the repository borrows objects from another repository.
    pub fn has_alternates(&self) -> bool {
        self.shared.join(ALTERNATES).exists()
    }

    pub fn git(&self, caller: &Caller) -> Command {
        command(&self.own, &self.top, caller)
    }

    /// Builds a sandbox's `.git`, without objects. What is the same in `old` is not read again.
    pub fn history_without_objects(&self, old: Option<&Tree>, reader: &FileReader) -> Result<Tree> {
        let open = |folder| host::open(folder).map_err(|error| unreadable(folder, &error));
        let shared = open(&self.shared)?;
        let own = open(&self.own)?;
        let split_indexes = host::children(&own).into_iter().flatten().map(|(name, _)| PathBuf::from(name));
        let split_indexes = split_indexes.filter(|name| name.file_stem() == Some("sharedindex".as_ref()));
        let parts = (SHARED.iter().map(|part| (&shared, PathBuf::from(part))))
            .chain(OWN.iter().map(PathBuf::from).chain(split_indexes).map(|part| (&own, part)));
        let mut tree = Tree::default();
        for (folder, part) in parts {
            if let Ok((parent, _)) = host::parent(folder, &part) {
                tree.set(&part, read_part(&parent, &part, old.and_then(|old| old.get(&part)), reader)?);
            }
        }
        if self.own != self.shared {
            let old = old.and_then(|old| old.get(WORKTREE_REFTABLE.as_ref()));
            tree.set(WORKTREE_REFTABLE.as_ref(), read_part(&own, "reftable".as_ref(), old, reader)?);
        }
        // `ORIG_HEAD` keeps a commit that the user has dropped with `git reset`. Only `git am --abort` needs it.
        if tree.get("rebase-apply".as_ref()).is_none() {
            tree.set("ORIG_HEAD".as_ref(), None);
        }
        // The sandbox lacks the user's global ignore file, and its git would take what that ignores for work.
        let mut set = |path: &str, content: &[u8]| {
            let leaf = Leaf::file(Blob::of(content), 0o644);
            let known =
                old.and_then(|old| old.leaf(path.as_ref())).filter(|old| old.content.equals(&leaf.content));
            tree.set_leaf(path.as_ref(), Some(known.cloned().unwrap_or(leaf)));
        };
        set(EXCLUDE, &self.ignore_files.join(&b'\n'));
        let mut config = self.config.sanitized();
        // Without the user's attributes, it would commit other line endings.
        if !self.users_attributes.is_empty() {
            set(OUTER_ATTRIBUTES, &self.users_attributes);
            config += &outer_attributes_setting();
        }
        let config = Leaf::file(Blob::of(config), 0o644);
        // A stash that is newer than the config is taken for the sandbox's own work.
        let logs = ["logs/refs/stash", "reftable/tables.list"];
        let stashed = logs.iter().find_map(|log| tree.leaf(log.as_ref())).map(|log| log.modified);
        let is_current = |old: &&Leaf| old.content.equals(&config.content) && stashed < Some(old.modified);
        let known = old.and_then(|old| old.leaf("config".as_ref())).filter(is_current);
        tree.set_leaf("config".as_ref(), Some(known.cloned().unwrap_or(config)));
        Ok(tree)
    }
}

/// Reads a file or a whole folder of `parent`, if it is there. Links stay behind.
fn read_part(parent: &Dir, path: &Path, old: Option<&Node>, reader: &FileReader) -> Result<Option<Node>> {
    let name = path.file_name().unwrap_or_default();
    let depth = path.iter().count();
    let read = || -> io::Result<Result<Option<Node>>> {
        if let Some(leaf) = host_file::unchanged(parent, name, old.and_then(Node::leaf)) {
            return Ok(Ok(Some(Node::Leaf(leaf.clone()))));
        }
        let metadata = parent.symlink_metadata(name)?;
        if metadata.is_file() {
            let leaf = reader.file(OpenedFile::new(parent, name)?);
            return leaf.map_or_else(|fatal| Ok(Err(fatal)), |leaf| Ok(Ok(Some(Node::Leaf(leaf?)))));
        } else if !metadata.is_dir() || depth > MAX_DEPTH {
            return Ok(Ok(None));
        }
        let modified = host::modified(&metadata);
        let old = old.and_then(Node::folder);
        let folder = parent.open_dir_nofollow(name)?;
        let nodes = host::children(&folder)?.into_par_iter().with_min_len(4).filter_map(|(name, _)| {
            let node =
                read_part(&folder, &path.join(&name), old.and_then(|old| old.nodes.get(&name)), reader);
            node.transpose().map(|node| Ok((name, node?)))
        });
        Ok(nodes
            .collect::<Result<_>>()
            .map(|nodes| Some(Node::Folder(Tree::new(nodes, metadata.mode(), modified)))))
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        node => node.map_err(|error| unreadable(&Path::new(FOLDER).join(path), &error))?,
    }
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    Error::denied(format!("cannot read {} of the workspace: {error}. Check its permissions", path.display()))
}

/// Returns a command for the host's git, with the settings that could make it run something turned off.
fn command(folder: &Path, top: &Path, caller: &Caller) -> Command {
    let mut git = as_configured(folder, top, caller);
    git.args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
    git
}

fn as_configured(folder: &Path, top: &Path, caller: &Caller) -> Command {
    let inherited =
        ["PATH", "XDG_CONFIG_HOME"].into_iter().filter_map(|name| Some((name, caller.variable(name)?)));
    let mut git = Command::new("git");
    git.envs(inherited)
        .envs([("HOME", caller.home.as_path()), ("GIT_DIR", folder), ("GIT_WORK_TREE", top)])
        .envs([("GIT_OPTIONAL_LOCKS", "0"), ("GIT_NO_LAZY_FETCH", "1"), ("GIT_ALLOW_PROTOCOL", "")])
        .stdin(Stdio::null());
    git
}

/// Runs a git command for at most [`GIT_TIMEOUT`], and returns its standard output.
pub fn stdout(git: &mut Command) -> std::result::Result<Vec<u8>, String> {
    stdout_of(run(git)?)
}

/// Runs a git command that exits with 1, and says nothing, if what it is asked for does not exist.
pub fn optional_stdout(git: &mut Command) -> std::result::Result<Option<Vec<u8>>, String> {
    let output = run(git)?;
    let is_absent = output.status.code() == Some(1) && output.stderr.is_empty();
    (!is_absent).then(|| stdout_of(output)).transpose()
}

fn run(git: &mut Command) -> std::result::Result<Output, String> {
    program::output(git, GIT_TIMEOUT).map_err(|error| match error.kind() {
        io::ErrorKind::TimedOut => format!("the host's git was stopped: {error}"),
        _ => format!("git cannot be run on the host ({error}). Install it"),
    })
}

fn stdout_of(output: Output) -> std::result::Result<Vec<u8>, String> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(format!(
        "the host's git says: {}",
        crate::api::abridged(String::from_utf8_lossy(&output.stderr).trim(), 300)
    ))
}
