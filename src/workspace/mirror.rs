//! The daemon's own copy of a host folder, which all the sandboxes on that folder share.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::commits::{News, UserGit, Wanted};
use super::dependencies::Listings;
use super::filter::{InheritedRules, UserFilter};
use super::history::Histories;
use super::host_file::{FileReader, check_size};
use super::objects::SavedGraph;
use super::scan::{Cursor, Scan, ScanError};
use super::scratch_repository::GitEnvironment;
use super::watch::{Stale, Watcher};
use super::{BlobWriter, Dependencies, FileAccess, Layers, Materialized, Source, Tree, View, WorkspaceCopy};
use crate::api::{Caller, Error, Result};
use crate::util::lock;

/// How long a mirror stays with no sandbox, and how many such mirrors stay.
const KEPT_FOR: Duration = Duration::from_secs(600);
const KEPT: usize = 4;
/// From this size on, a copy is slow enough that the daemon keeps running to avoid another.
const LARGE: u64 = 4 << 20;

/// What a set of layers holds. Each kind has its own layers, so that sandboxes of several kinds can take turns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum LayerContents {
    Files,
    FilesAndDependencies,
    Dependencies,
    /// The base of a sandbox whose files lie over no layers that have it.
    Base,
}

/// The daemon's mirrors, one for each source.
pub struct Mirrors {
    storage: Arc<Storage>,
    /// Each mirror, with when it was last known to be in use. The latest comes first.
    all: Mutex<Vec<(Arc<Mirror>, Instant)>>,
}

struct Storage {
    folder: PathBuf,
    /// The folder beside `folder` for the saved graphs of long git histories.
    graphs: PathBuf,
    /// An apply holds this lock for writing, so that no scan sees half an apply.
    apply_lock: RwLock<()>,
}

impl Mirrors {
    /// Opens the mirrors' folder. What an earlier daemon left in `folder` is removed, but for the `spared`.
    pub fn open(folder: PathBuf, spared: &[PathBuf]) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(&folder)?.flatten().filter(|entry| !spared.contains(&entry.path())) {
            super::materialize::discard(entry.path());
        }
        let graphs = folder.with_file_name("histories");
        SavedGraph::prune(&graphs);
        Ok(Self {
            storage: Arc::new(Storage { folder, graphs, apply_lock: RwLock::default() }),
            all: Mutex::default(),
        })
    }

    pub fn of(&self, source: Source) -> Arc<Mirror> {
        let mut all = lock(&self.all);
        let known = all.iter().position(|(mirror, _)| mirror.source.gives_same_copy(&source));
        let mirror = known
            .map_or_else(|| Arc::new(Mirror::new(source, self.storage.clone())), |known| all.remove(known).0);
        all.insert(0, (mirror.clone(), Instant::now()));
        mirror
    }

    pub fn blob_writer(&self) -> BlobWriter {
        BlobWriter::new(&self.storage.folder)
    }

    /// Returns the user's git, if the view is in a repository.
    pub fn git(&self, view: &View, caller: &Caller) -> Option<UserGit> {
        UserGit::of(view, caller, &self.storage.folder)
    }

    /// Takes the lock that must be held while a host folder is written.
    pub fn lock_for_apply(&self) -> RwLockWriteGuard<'_, ()> {
        self.storage.apply_lock.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops the mirrors that have been idle for too long, or all of them if `is_last`. This blocks.
    pub fn prune(&self, is_last: bool) {
        let mut idle = 0;
        let is_expired = |(mirror, used): &mut (Arc<Mirror>, Instant)| {
            if Arc::strong_count(mirror) > 1 {
                *used = Instant::now();
                return is_last;
            }
            idle += 1;
            is_last || idle > KEPT || used.elapsed() > KEPT_FOR
        };
        let expired = Vec::from_iter(lock(&self.all).extract_if(.., is_expired));
        for (mirror, _) in expired {
            for layers in std::mem::take(&mut *lock(&mirror.layers)).into_values() {
                layers.remove();
            }
        }
    }

    /// Returns whether the next `create` would be much slower without the mirrors.
    pub fn are_worth_keeping(&self) -> bool {
        let is_large = |state: &MirrorState| {
            state
                .view
                .as_ref()
                .is_some_and(|view| view.tree().disk_usage() + state.histories.disk_usage() >= LARGE)
        };
        let is_kept = |mirror: &Mirror| {
            let has_many_dependencies =
                mirror.dependencies.try_lock().map_or(true, |listings| listings.are_many());
            (mirror.state.try_lock().map_or(true, |state| is_large(&state)) || has_many_dependencies)
                && mirror.source.folder.exists()
        };
        lock(&self.all).iter().any(|(mirror, _)| is_kept(mirror))
    }
}

pub struct Mirror {
    pub source: Arc<Source>,
    storage: Arc<Storage>,
    filter: UserFilter,
    watcher: Watcher,
    state: Mutex<MirrorState>,
    dependencies: Mutex<Listings>,
    layers: Mutex<HashMap<LayerContents, Layers>>,
}

#[derive(Default)]
struct MirrorState {
    view: Option<View>,
    stale: Stale,
    histories: Histories,
}

/// What a scan does about git's index and settings, and about the ignore files above the folder.
#[derive(Clone, Copy, PartialEq)]
enum RuleFiles {
    Reuse,
    Reread,
}

impl Mirror {
    fn new(source: Source, storage: Arc<Storage>) -> Self {
        let filter = UserFilter::new(&source);
        let watcher = Watcher::new();
        Self {
            source: source.into(),
            storage,
            filter,
            watcher,
            state: Mutex::default(),
            dependencies: Mutex::new(Listings::new()),
            layers: Mutex::default(),
        }
    }

    /// Returns the latest view, if it is known at once that the folder has not changed.
    pub fn unchanged(&self) -> Option<View> {
        let mut state = self.state.try_lock().ok()?;
        self.watcher.drain(&mut state.stale);
        state.view.clone().filter(|_| !state.stale.reaches("".as_ref()))
    }

    /// Scans the folder as it is now. This blocks, as do all the methods below.
    pub fn view(&self, max_bytes: u64) -> Result<View> {
        self.scan(&mut lock(&self.state), RuleFiles::Reuse, max_bytes)
    }

    /// Does as [`Self::view`], with git's index and settings and the ignore files above read afresh.
    pub fn fresh_view(&self, max_bytes: u64) -> Result<View> {
        let mut state = lock(&self.state);
        let is_current = state.view.as_ref().is_some_and(View::has_current_rules);
        let rule_files = if is_current { RuleFiles::Reuse } else { RuleFiles::Reread };
        state.stale.folders.insert(PathBuf::new());
        self.scan(&mut state, rule_files, max_bytes)
    }

    /// Returns what a new sandbox gets: the folder's files and their git history.
    pub fn copy(&self, max_bytes: u64) -> Result<WorkspaceCopy> {
        self.detect_unreported_writes();
        self.with_copy(max_bytes, |copy, _, _| Ok(copy))
    }

    /// Returns what a running sandbox needs of the user's newer commits.
    pub fn news(&self, max_bytes: u64, wanted: &Wanted) -> Result<News> {
        self.with_copy(max_bytes, |copy, histories, environment| histories.news(copy, environment, wanted))
    }

    fn with_copy<T>(
        &self,
        max_bytes: u64,
        finish: impl FnOnce(WorkspaceCopy, &Histories, GitEnvironment<'_>) -> Result<T>,
    ) -> Result<T> {
        let view = self.fresh_view(max_bytes)?;
        let histories = &mut lock(&self.state).histories;
        let Storage { folder: scratch, graphs, .. } = &*self.storage;
        let reader = &FileReader::new(BlobWriter::new(scratch), max_bytes);
        let copied = histories.add_to(&view, &self.filter, reader, scratch, graphs)?;
        check_size(copied.tree.disk_usage(), max_bytes)?;
        finish(
            copied.into_copy(&view),
            histories,
            GitEnvironment { caller: &self.source.caller, reader, scratch },
        )
    }

    /// The kernel reports no write through a memory map, so each file's times are compared.
    fn detect_unreported_writes(&self) {
        let state = &mut *lock(&self.state);
        self.watcher.drain(&mut state.stale);
        if let Some(view) = state.view.as_ref().filter(|_| !state.stale.is_all) {
            state.stale.folders.extend(view.folders_with_changed_files());
        }
    }

    fn scan(&self, state: &mut MirrorState, rule_files: RuleFiles, max_bytes: u64) -> Result<View> {
        let source = &self.source;
        let _no_apply = self.storage.apply_lock.read().unwrap_or_else(PoisonError::into_inner);
        self.watcher.drain(&mut state.stale);
        let known = state.view.as_ref().filter(|_| rule_files == RuleFiles::Reuse);
        if let Some(view) = known.filter(|_| !state.stale.reaches("".as_ref())) {
            return Ok(view.clone());
        }
        let inherited = known.map_or_else(
            || InheritedRules::of(source, &self.filter).map(Arc::new),
            |view| Ok(view.inherited.clone()),
        )?;
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::denied(format!("cannot read {}: {cause}. Check its permissions", source.folder.display()))
        };
        let folder = &super::host::open(&source.folder).map_err(|error| unreadable(&error))?;
        let scan = Scan {
            source,
            filter: &self.filter,
            reader: &FileReader::new(BlobWriter::new(&self.storage.folder), max_bytes),
            watcher: &self.watcher,
            stale: &state.stale,
            opens_repositories: known.is_none(),
        };
        let old = state.view.as_ref().map(|view| &view.top);
        let top = Cursor {
            folder,
            path: Path::new(""),
            scope: &inherited.scope,
            is_ignored: inherited.ignored,
            old,
            is_forced: known.is_none(),
        };
        let top = scan.folder(top).map_err(|stop| {
            if let ScanError::Fatal(error) = stop { error } else { unreadable(&"it cannot be listed") }
        })?;
        check_size(top.tree.disk_usage(), max_bytes)?;
        state.stale = Stale::default();
        Ok(state.view.insert(View { source: source.clone(), inherited, top }).clone())
    }

    /// Returns the dependencies among what a view of this folder ignores.
    pub fn dependencies(&self, view: &View) -> Dependencies {
        lock(&self.dependencies).refresh(view, &self.filter)
    }

    /// Writes the tree as real files, for one sandbox.
    pub fn materialize(&self, tree: &Tree, access: FileAccess) -> Result<Materialized> {
        let mut materialized = Materialized::new(&self.storage.folder, access)?;
        materialized.update(tree).map(|()| materialized)
    }

    /// Writes the tree as the lower layers of an overlay.
    pub fn layers(&self, tree: &Tree, holding: LayerContents) -> Result<Layers> {
        // Root shares the files of the project's owner. Any other user can mount only their own.
        let user = rustix::process::geteuid();
        let owner = self.source.folder.metadata().ok().filter(|_| user.is_root());
        let access = match owner {
            Some(owner) => FileAccess::Overlay(owner.uid(), owner.gid()),
            None => FileAccess::Overlay(user.as_raw(), rustix::process::getegid().as_raw()),
        };
        let mut all = lock(&self.layers);
        let layers = all.entry(holding).or_default();
        layers.update(tree, &self.storage.folder, access).map(|()| layers.clone())
    }
}
