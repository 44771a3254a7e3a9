//! Deciding, file by file, what of a host folder goes in. Only what may have changed is read again.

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
use super::intake::{self, Intake, MAX_DEPTH, Opened};
use super::watch::{Stale, Watcher};
use super::{Leaf, Node, Source, Tree, attributes, dependencies, land};
use crate::api::Error;
use crate::policy::secrets;

const IGNORE_FILE: &str = ".gitignore";

/// One host folder, and why it was copied as it was.
pub struct Scanned {
    pub tree: Tree,
    /// The rules that hold within it.
    pub scope: Scope,
    /// If so, only what is tracked or included goes in.
    pub is_ignored: bool,
    pub history: History,
    pub left_out: BTreeMap<OsString, Skip>,
    pub folders: BTreeMap<OsString, Arc<Scanned>>,
    identity: (u64, u64),
    /// Its own ignore file and attributes file.
    rule_files: [Option<Vec<u8>>; 2],
}

/// What its `.git` is.
#[derive(Clone)]
pub enum History {
    Absent,
    /// It appeared after the latest `create`, and may be the work of a sandbox that has the folder mounted.
    Unopened,
    Unusable(String),
    Open(Arc<Repository>),
}

/// Why an entry stays out.
#[derive(Clone, Copy, PartialEq)]
pub enum Skip {
    Ignored,
    Excluded,
    Secret,
    Unreadable,
}

impl Skip {
    /// Whether the entry stays out even if git tracks it.
    pub fn is_kept_out(self) -> bool {
        matches!(self, Self::Excluded | Self::Secret | Self::Unreadable)
    }
}

pub enum Stop {
    Skip(Skip),
    Gone,
    /// The whole copy has failed.
    Fatal(Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::NotFound { Self::Gone } else { Self::Skip(Skip::Unreadable) }
    }
}

pub struct Scan<'a> {
    pub source: &'a Source,
    pub filter: &'a UserFilter,
    pub intake: &'a Intake,
    pub watcher: &'a Watcher,
    pub stale: &'a Stale,
    pub opens_repositories: bool,
}

/// Where a scan has come to.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub folder: &'a Dir,
    pub path: &'a Path,
    pub scope: &'a Scope,
    pub is_ignored: bool,
    pub old: Option<&'a Arc<Scanned>>,
    /// The rules have changed, or the folder is another, so nothing beneath can be passed over.
    pub is_forced: bool,
}

enum Found {
    Leaf(Leaf),
    Folder(Arc<Scanned>),
}

impl Scan<'_> {
    pub fn folder(&self, place: Place<'_>) -> Result<Arc<Scanned>, Stop> {
        let Place { folder, path, old, .. } = place;
        self.watcher.add(folder, path);
        let (metadata, mut children) = (folder.dir_metadata()?, intake::children(folder)?);
        let (host, has) =
            (self.source.folder.join(path), |wanted| children.iter().any(|(name, _)| name == wanted));
        let history = match old.map(|old| &old.history) {
            _ if !has(git::FOLDER) => History::Absent,
            _ if self.opens_repositories => Repository::open(&host, self.source)
                .map_or_else(History::Unusable, |found| History::Open(found.into())),
            None | Some(History::Absent) => History::Unopened,
            Some(known) => known.clone(),
        };
        let (mut scope, is_ignored) = match &history {
            History::Open(repository) => (Scope::of(repository), false),
            _ => (place.scope.clone(), place.is_ignored),
        };
        let rule_files = [IGNORE_FILE, attributes::FILE]
            .map(|name| has(name).then(|| Opened::new(folder, name).and_then(Opened::list).ok()).flatten());
        let [ignore_file, attributes_file] = &rule_files;
        attributes_file.iter().for_each(|content| scope.attributes.add_file(&host, content));
        ignore_file.iter().for_each(|content| scope.add_ignore_file(&host, content));
        // A virtual environment or a cache may be ignored by nothing but its own ignore file.
        let ignores_itself =
            ignore_file.is_some() && !is_ignored && scope.ignores(&host.join(IGNORE_FILE), false);
        // One that is not ignored at all is no source either.
        let is_environment = dependencies::is_environment(children.iter().map(|(name, _)| name.as_os_str()));
        if (ignores_itself || is_environment)
            && path != Path::new("")
            && scope.tracked_under(&host).next().is_none()
            && !self.filter.includes(&host, true)
            && !self.filter.includes_under(&host)
            && dependencies::of_folder(&host).is_some()
        {
            return Err(Stop::Skip(Skip::Ignored));
        }
        let identity = (metadata.dev(), metadata.ino());
        let is_forced = place.is_forced
            || old.is_none_or(|old| (old.identity, &old.rule_files) != (identity, &rule_files));

        children.retain(|(name, _)| name != git::FOLDER && !land::is_staging(name));
        let within = Place { scope: &scope, is_ignored, is_forced, ..place };
        let found: Vec<_> = children
            .into_par_iter()
            .with_min_len(4)
            .map(|(name, kind)| (self.child(within, &name, kind), name))
            .collect();
        let (mut nodes, mut folders, mut left_out) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        for (found, name) in found {
            match found {
                Ok(Found::Leaf(leaf)) => drop(nodes.insert(name, Node::Leaf(leaf))),
                Ok(Found::Folder(inner)) => {
                    nodes.insert(name.clone(), Node::Folder(inner.tree.clone()));
                    folders.insert(name, inner);
                }
                Err(Stop::Skip(skip)) => drop(left_out.insert(name, skip)),
                Err(Stop::Gone) => {}
                Err(fatal) => return Err(fatal),
            }
        }
        let tree = Tree::new(nodes, metadata.mode(), intake::modified(&metadata));
        Ok(Arc::new(Scanned { tree, scope, is_ignored, history, left_out, folders, identity, rule_files }))
    }

    /// Whether a file that looks like a secret is test data or harmless defaults, exactly as everyone's checkout has it.
    fn is_committed_for_all(&self, scope: &Scope, host: &Path, file: &Opened) -> bool {
        let Some(repository) = &scope.repository else { return false };
        let without_returns =
            |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|&byte| byte != b'\r'));
        file.metadata.len() == file.start.len() as u64
            && host
                .strip_prefix(&repository.top)
                .is_ok_and(|path| secrets::is_meant_for_all(path, &file.start))
            && (repository.committed(host, &self.source.caller))
                .is_some_and(|committed| without_returns(&committed) == without_returns(&file.start))
    }

    fn child(&self, place: Place<'_>, name: &OsStr, kind: FileType) -> Result<Found, Stop> {
        let (Place { folder, scope, .. }, filter, path) = (place, self.filter, place.path.join(name));
        let (host, is_folder) = (self.source.folder.join(&path), kind.is_dir());
        let old_folder = place.old.and_then(|old| old.folders.get(name));
        if let Some(old) = old_folder.filter(|_| is_folder && !place.is_forced && !self.stale.reaches(&path))
        {
            return Ok(Found::Folder(old.clone()));
        } else if self.source.own_paths.contains(&host) || filter.excludes(&host, is_folder) {
            return Err(Stop::Skip(Skip::Excluded));
        }
        let is_ignored = place.is_ignored || scope.ignores(&host, is_folder);
        let is_tracked = || scope.tracked_under(&host).next().is_some();
        let is_unwanted = is_ignored && !is_tracked();
        // Without it, the sandbox's git would take the folder's new files for work.
        let is_in_force = name == IGNORE_FILE && !place.is_ignored && !is_folder;
        let is_included = || filter.includes(&host, is_folder) || is_folder && filter.includes_under(&host);
        if is_unwanted && !is_in_force && !is_included() {
            return Err(Stop::Skip(Skip::Ignored));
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
            return Err(Stop::Skip(Skip::Secret));
        } else if is_folder && path.components().count() > MAX_DEPTH {
            return Err(Stop::Skip(Skip::Unreadable));
        } else if is_folder {
            let folder = &folder.open_dir_nofollow(name)?;
            return self
                .folder(Place { folder, path: &path, is_ignored, old: old_folder, ..place })
                .map(Found::Folder);
        }

        let old = place.old.and_then(|old| old.tree.nodes.get(name)?.leaf());
        let leaf = match intake::unchanged(folder, name, old) {
            Some(old) => old.clone(),
            None if kind.is_symlink() => intake::link(folder, name)?,
            None if kind.is_file() => {
                self.watcher.add_file(folder, name, place.path);
                let file = Opened::new(folder, name)?;
                let looks_secret =
                    has_secret_name || !is_named && secrets::has_secret_content(&host, &file.start);
                if looks_secret && !(is_tracked() && self.is_committed_for_all(scope, &host, &file)) {
                    return Err(Stop::Skip(Skip::Secret));
                }
                self.intake.file(file).map_err(Stop::Fatal)??
            }
            None => return Err(Stop::Gone),
        };
        let known = old.filter(|old| old.is_link == leaf.is_link && old.content.equals(&leaf.content));
        Ok(Found::Leaf(Leaf {
            content: known.unwrap_or(&leaf).content.clone(),
            is_ignored: is_unwanted,
            ..leaf
        }))
    }
}
