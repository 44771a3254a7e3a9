//! Decides, file by file, what of a host folder goes in. Only what may have changed is read again.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::sync::Arc;

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, FileType, MetadataExt};
use rayon::prelude::*;

use super::filter::{Scope, UserFilter};
use super::git::{self, Repository};
use super::host_file::{self, FileReader, MAX_DEPTH, OpenedFile};
use super::watch::{Stale, Watcher};
use super::{Leaf, Node, Source, Tree, apply, attributes, dependency_kind, host};
use crate::api::Error;
use crate::policy::secrets;

const IGNORE_FILE: &str = ".gitignore";

/// One host folder, and why it was copied as it was.
pub struct ScannedFolder {
    pub tree: Tree,
    /// The rules that hold within the folder.
    pub scope: Scope,
    /// If the folder is ignored, only what is tracked or included goes in.
    pub is_ignored: bool,
    pub history: GitFolderState,
    pub left_out: BTreeMap<OsString, SkipReason>,
    pub folders: BTreeMap<OsString, Arc<ScannedFolder>>,
    identity: (u64, u64),
    /// The folder's own ignore file and attributes file.
    rule_files: [Option<Vec<u8>>; 2],
}

/// The state of a folder's `.git`.
#[derive(Clone)]
pub enum GitFolderState {
    Absent,
    /// The `.git` appeared after the latest `create`, and may be the work of a sandbox that has the folder mounted.
    Unopened,
    Unusable(String),
    Open(Arc<Repository>),
}

/// Why an entry stays out.
#[derive(Clone, Copy, PartialEq)]
pub enum SkipReason {
    Ignored,
    Excluded,
    Secret,
    Unreadable,
}

impl SkipReason {
    /// Returns whether the entry stays out even if git tracks it.
    pub fn is_kept_out(self) -> bool {
        matches!(self, Self::Excluded | Self::Secret | Self::Unreadable)
    }
}

pub enum ScanError {
    Skip(SkipReason),
    Gone,
    /// The whole copy has failed.
    Fatal(Error),
}

impl From<io::Error> for ScanError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::Gone } else { Self::Skip(SkipReason::Unreadable) }
    }
}

pub struct Scan<'a> {
    pub source: &'a Source,
    pub filter: &'a UserFilter,
    pub reader: &'a FileReader,
    pub watcher: &'a Watcher,
    pub stale: &'a Stale,
    pub opens_repositories: bool,
}

/// The folder that a scan has reached, and the rules that hold there.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub folder: &'a Dir,
    pub path: &'a Path,
    pub scope: &'a Scope,
    pub is_ignored: bool,
    pub old: Option<&'a Arc<ScannedFolder>>,
    /// The rules have changed, or the folder is another, so nothing beneath can be passed over.
    pub is_forced: bool,
}

enum Found {
    Leaf(Leaf),
    Folder(Arc<ScannedFolder>),
}

impl Scan<'_> {
    pub fn folder(&self, cursor: Cursor<'_>) -> Result<Arc<ScannedFolder>, ScanError> {
        let Cursor { folder, path, old, .. } = cursor;
        self.watcher.add(folder, path);
        let metadata = folder.dir_metadata()?;
        let mut children = host::children(folder)?;
        let host = self.source.folder.join(path);
        let has = |wanted| children.iter().any(|(name, _)| name == wanted);
        let history = match old.map(|old| &old.history) {
            _ if !has(git::FOLDER) => GitFolderState::Absent,
            _ if self.opens_repositories => Repository::open(&host, self.source)
                .map_or_else(GitFolderState::Unusable, |found| GitFolderState::Open(found.into())),
            None | Some(GitFolderState::Absent) => GitFolderState::Unopened,
            Some(known) => known.clone(),
        };
        let (mut scope, is_ignored) = match &history {
            GitFolderState::Open(repository) => (Scope::of(repository), false),
            _ => (cursor.scope.clone(), cursor.is_ignored),
        };
        let rule_files = [IGNORE_FILE, attributes::FILE].map(|name| {
            has(name).then(|| OpenedFile::new(folder, name).and_then(OpenedFile::read_list).ok()).flatten()
        });
        let [ignore_file, attributes_file] = &rule_files;
        if let Some(content) = attributes_file {
            scope.attributes.add_file(&host, content);
        }
        if let Some(content) = ignore_file {
            scope.add_ignore_file(&host, content);
        }
        // A virtual environment or a cache may be ignored by nothing but its own ignore file.
        let ignores_itself =
            ignore_file.is_some() && !is_ignored && scope.ignores(&host.join(IGNORE_FILE), false);
        // A virtual environment that is not ignored at all is not source either.
        let is_environment =
            dependency_kind::is_environment(children.iter().map(|(name, _)| name.as_os_str()));
        if (ignores_itself || is_environment)
            && path != Path::new("")
            && scope.tracked_under(&host).next().is_none()
            && !self.filter.includes(&host, true)
            && !self.filter.includes_under(&host)
            && dependency_kind::of_folder(&host).is_some()
        {
            return Err(ScanError::Skip(SkipReason::Ignored));
        }
        let identity = (metadata.dev(), metadata.ino());
        let is_forced = cursor.is_forced
            || old.is_none_or(|old| (old.identity, &old.rule_files) != (identity, &rule_files));

        children.retain(|(name, _)| name != git::FOLDER && !apply::is_staging(name));
        let within = Cursor { scope: &scope, is_ignored, is_forced, ..cursor };
        let found: Vec<_> = children
            .into_par_iter()
            .with_min_len(4)
            .map(|(name, kind)| (self.child(within, &name, kind), name))
            .collect();
        let mut nodes = BTreeMap::new();
        let mut folders = BTreeMap::new();
        let mut left_out = BTreeMap::new();
        for (found, name) in found {
            match found {
                Ok(Found::Leaf(leaf)) => drop(nodes.insert(name, Node::Leaf(leaf))),
                Ok(Found::Folder(inner)) => {
                    nodes.insert(name.clone(), Node::Folder(inner.tree.clone()));
                    folders.insert(name, inner);
                }
                Err(ScanError::Skip(skip)) => drop(left_out.insert(name, skip)),
                Err(ScanError::Gone) => {}
                Err(fatal) => return Err(fatal),
            }
        }
        let tree = Tree::new(nodes, metadata.mode(), host::modified(&metadata));
        Ok(Arc::new(ScannedFolder {
            tree,
            scope,
            is_ignored,
            history,
            left_out,
            folders,
            identity,
            rule_files,
        }))
    }

    /// Returns whether a file that looks like a secret is test data or harmless defaults, exactly as everyone's
    /// checkout has it.
    fn is_committed_for_all(&self, scope: &Scope, host: &Path, file: &OpenedFile) -> bool {
        let Some(repository) = &scope.repository else { return false };
        let without_returns =
            |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|&byte| byte != b'\r'));
        file.metadata.len() == file.start.len() as u64
            && host
                .strip_prefix(&repository.top)
                .is_ok_and(|path| secrets::is_test_data_or_defaults(path, &file.start))
            && (repository.committed(host, &self.source.caller))
                .is_some_and(|committed| without_returns(&committed) == without_returns(&file.start))
    }

    fn child(&self, cursor: Cursor<'_>, name: &OsStr, kind: FileType) -> Result<Found, ScanError> {
        let Cursor { folder, scope, .. } = cursor;
        let filter = self.filter;
        let path = cursor.path.join(name);
        let host = self.source.folder.join(&path);
        let is_folder = kind.is_dir();
        let old_folder = cursor.old.and_then(|old| old.folders.get(name));
        if let Some(old) = old_folder.filter(|_| is_folder && !cursor.is_forced && !self.stale.reaches(&path))
        {
            return Ok(Found::Folder(old.clone()));
        } else if self.source.own_paths.contains(&host) || filter.excludes(&host, is_folder) {
            return Err(ScanError::Skip(SkipReason::Excluded));
        }
        let is_ignored = cursor.is_ignored || scope.ignores(&host, is_folder);
        let is_tracked = || scope.tracked_under(&host).next().is_some();
        let is_unwanted = is_ignored && !is_tracked();
        // Without the ignore file, the sandbox's git would take the folder's new files for work.
        let is_in_force = name == IGNORE_FILE && !cursor.is_ignored && !is_folder;
        let is_included = || filter.includes(&host, is_folder) || is_folder && filter.includes_under(&host);
        if is_unwanted && !is_in_force && !is_included() {
            return Err(ScanError::Skip(SkipReason::Ignored));
        }
        // Including a folder does not bring the secrets in it: each must be named itself.
        let is_named = filter.names(&host, is_folder);
        // A git folder under another name has its logins and hooks all the same. A tracked one is test data.
        let is_stray_repository = is_folder && git::is_git_folder(&host) && !is_tracked();
        let has_secret_name = !is_named && secrets::has_secret_name(&path, is_folder);
        let is_encrypted = kind.is_file() && scope.is_decrypted(&host);
        if !is_named && (is_stray_repository || is_encrypted)
            || has_secret_name && !(kind.is_file() && is_tracked())
        {
            return Err(ScanError::Skip(SkipReason::Secret));
        } else if is_folder && path.components().count() > MAX_DEPTH {
            return Err(ScanError::Skip(SkipReason::Unreadable));
        } else if is_folder {
            let folder = &folder.open_dir_nofollow(name)?;
            return self
                .folder(Cursor { folder, path: &path, is_ignored, old: old_folder, ..cursor })
                .map(Found::Folder);
        }

        let old = cursor.old.and_then(|old| old.tree.nodes.get(name)?.leaf());
        let leaf = match host_file::unchanged(folder, name, old) {
            Some(old) => old.clone(),
            None if kind.is_symlink() => host_file::read_link(folder, name)?,
            None if kind.is_file() => {
                self.watcher.add_file(folder, name, cursor.path);
                let file = OpenedFile::new(folder, name)?;
                let looks_secret =
                    has_secret_name || !is_named && secrets::has_secret_content(&host, &file.start);
                if looks_secret && !(is_tracked() && self.is_committed_for_all(scope, &host, &file)) {
                    return Err(ScanError::Skip(SkipReason::Secret));
                }
                self.reader.file(file).map_err(ScanError::Fatal)??
            }
            None => return Err(ScanError::Gone),
        };
        let known = old.filter(|old| old.is_link == leaf.is_link && old.content.equals(&leaf.content));
        Ok(Found::Leaf(Leaf {
            content: known.unwrap_or(&leaf).content.clone(),
            is_ignored: is_unwanted,
            ..leaf
        }))
    }
}
