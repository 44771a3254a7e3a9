//! The daemon's own copy of a host folder, which all the sandboxes on that folder share.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::dependencies::Listings;
use super::filter::{Start, UserFilter};
use super::history::Histories;
use super::intake::{Intake, check_size};
use super::objects::SavedGraph;
use super::scan::{Place, Scan, Stop};
use super::watch::{Stale, Watcher};
use super::{Audience, Copy, Dependencies, Laid, Layers, Packer, Source, Tree, View};
use crate::api::{Error, Result};
use crate::util::lock;

/// How long, and how many, stay with no sandbox.
const KEPT_FOR: Duration = Duration::from_secs(600);
const KEPT: usize = 4;
/// From this weight on, a copy is slow enough for the daemon to stay.
const LARGE: u64 = 4 << 20;

/// What a set of layers holds. Each has its own, so that sandboxes of several kinds can take turns.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Layered {
    Files,
    FilesAndDependencies,
    Dependencies,
}

pub struct Mirrors {
    shelf: Arc<Shelf>,
    /// Each with when it was last known to be in use. The latest comes first.
    all: Mutex<Vec<(Arc<Mirror>, Instant)>>,
}

struct Shelf {
    folder: PathBuf,
    /// Beside `folder`, for what is known of long git histories.
    graphs: PathBuf,
    /// No scan sees half an apply.
    landing: RwLock<()>,
}

impl Mirrors {
    /// What an earlier daemon left in `folder` is removed.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        fs::read_dir(&folder)?.flatten().for_each(|entry| super::lay::discard(entry.path()));
        let graphs = folder.with_file_name("histories");
        SavedGraph::prune(&graphs);
        Ok(Self {
            shelf: Arc::new(Shelf { folder, graphs, landing: RwLock::default() }),
            all: Mutex::default(),
        })
    }

    pub fn of(&self, source: Source) -> Arc<Mirror> {
        let mut all = lock(&self.all);
        let known = all.iter().position(|(mirror, _)| mirror.source.is_like(&source));
        let mirror = known
            .map_or_else(|| Arc::new(Mirror::new(source, self.shelf.clone())), |known| all.remove(known).0);
        all.insert(0, (mirror.clone(), Instant::now()));
        mirror
    }

    pub fn packer(&self) -> Packer {
        Packer::new(&self.shelf.folder)
    }

    /// To be held while a host folder is written.
    pub fn landing(&self) -> RwLockWriteGuard<'_, ()> {
        self.shelf.landing.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops those that have been idle for too long, or else all. It blocks.
    pub fn prune(&self, is_last: bool) {
        let mut idle = 0;
        let is_spent = |(mirror, used): &mut (Arc<Mirror>, Instant)| {
            if Arc::strong_count(mirror) > 1 {
                *used = Instant::now();
                return is_last;
            }
            idle += 1;
            is_last || idle > KEPT || used.elapsed() > KEPT_FOR
        };
        let spent = Vec::from_iter(lock(&self.all).extract_if(.., is_spent));
        for (mirror, _) in spent {
            std::mem::take(&mut *lock(&mirror.layers)).into_values().for_each(Layers::remove);
        }
    }

    /// Whether the next `create` would be much slower without them.
    pub fn are_worth_keeping(&self) -> bool {
        let is_large = |state: &State| {
            state.view.as_ref().is_some_and(|view| view.tree().weight() + state.histories.weight() >= LARGE)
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
    shelf: Arc<Shelf>,
    filter: UserFilter,
    watcher: Watcher,
    state: Mutex<State>,
    dependencies: Mutex<Listings>,
    layers: Mutex<HashMap<Layered, Layers>>,
}

#[derive(Default)]
struct State {
    view: Option<View>,
    stale: Stale,
    histories: Histories,
}

impl Mirror {
    fn new(source: Source, shelf: Arc<Shelf>) -> Self {
        let (filter, watcher) = (UserFilter::new(&source), Watcher::new());
        Self {
            source: source.into(),
            shelf,
            filter,
            watcher,
            state: Mutex::default(),
            dependencies: Mutex::new(Listings::new()),
            layers: Mutex::default(),
        }
    }

    /// The latest view, if it is known at once that the folder has not changed.
    pub fn unchanged(&self) -> Option<View> {
        let mut state = self.state.try_lock().ok()?;
        self.watcher.drain(&mut state.stale);
        state.view.clone().filter(|_| !state.stale.reaches("".as_ref()))
    }

    /// The folder as it is now. It blocks, as do all the rest.
    pub fn view(&self, max_bytes: u64) -> Result<View> {
        self.scan(&mut lock(&self.state), false, max_bytes)
    }

    /// As [`Self::view`], with git's index and settings and the ignore files above read afresh.
    pub fn fresh_view(&self, max_bytes: u64) -> Result<View> {
        let mut state = lock(&self.state);
        let is_fresh = !state.view.as_ref().is_some_and(View::has_current_rules);
        state.stale.folders.insert(PathBuf::new());
        self.scan(&mut state, is_fresh, max_bytes)
    }

    pub fn copy(&self, max_bytes: u64) -> Result<Copy> {
        self.look_for_unreported_writes();
        let (view, mut state) = (self.fresh_view(max_bytes)?, lock(&self.state));
        let intake = Intake::new(Packer::new(&self.shelf.folder), max_bytes);
        let copied =
            state.histories.add_to(&view, &self.filter, &intake, &self.shelf.folder, &self.shelf.graphs)?;
        check_size(copied.tree.weight(), max_bytes).map(|()| view.copy(copied))
    }

    /// The kernel reports no write through a memory map, so each file's times are compared.
    fn look_for_unreported_writes(&self) {
        let state = &mut *lock(&self.state);
        self.watcher.drain(&mut state.stale);
        if let Some(view) = state.view.as_ref().filter(|_| !state.stale.is_all) {
            state.stale.folders.extend(view.folders_with_changed_files());
        }
    }

    fn scan(&self, state: &mut State, is_fresh: bool, max_bytes: u64) -> Result<View> {
        let (source, _no_apply) =
            (&self.source, self.shelf.landing.read().unwrap_or_else(PoisonError::into_inner));
        self.watcher.drain(&mut state.stale);
        let known = state.view.as_ref().filter(|_| !is_fresh);
        if let Some(view) = known.filter(|_| !state.stale.reaches("".as_ref())) {
            return Ok(view.clone());
        }
        let start = known
            .map_or_else(|| Start::of(source, &self.filter).map(Arc::new), |view| Ok(view.start.clone()))?;
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::denied(format!("cannot read {}: {cause}. Check its permissions", source.folder.display()))
        };
        let folder = &super::host::open(&source.folder).map_err(|error| unreadable(&error))?;
        let scan = Scan {
            source,
            filter: &self.filter,
            intake: &Intake::new(Packer::new(&self.shelf.folder), max_bytes),
            watcher: &self.watcher,
            stale: &state.stale,
            opens_repositories: known.is_none(),
        };
        let old = state.view.as_ref().map(|view| &view.top);
        let top = Place {
            folder,
            path: Path::new(""),
            scope: &start.scope,
            is_ignored: start.ignored,
            old,
            is_forced: known.is_none(),
        };
        let top = scan.folder(top).map_err(|stop| {
            if let Stop::Fatal(error) = stop { error } else { unreadable(&"it cannot be listed") }
        })?;
        check_size(top.tree.weight(), max_bytes)?;
        state.stale = Stale::default();
        Ok(state.view.insert(View { source: source.clone(), start, top }).clone())
    }

    /// The dependencies among what a view of this folder ignores.
    pub fn dependencies(&self, view: &View) -> Dependencies {
        lock(&self.dependencies).refresh(view, &self.filter)
    }

    /// The tree as real files, for one sandbox.
    pub fn lay(&self, tree: &Tree, audience: Audience) -> Result<Laid> {
        let mut laid = Laid::new(&self.shelf.folder, audience)?;
        laid.update(tree).map(|()| laid)
    }

    /// The tree as the lower layers of an overlay.
    pub fn layers(&self, tree: &Tree, holding: Layered) -> Result<Layers> {
        // Root shares the files of the project's owner. Any other user can mount only their own.
        let user = rustix::process::geteuid();
        let owner = self.source.folder.metadata().ok().filter(|_| user.is_root());
        let audience = match owner {
            Some(owner) => Audience::Overlay(owner.uid(), owner.gid()),
            None => Audience::Overlay(user.as_raw(), rustix::process::getegid().as_raw()),
        };
        let mut all = lock(&self.layers);
        let layers = all.entry(holding).or_default();
        layers.update(tree, &self.shelf.folder, audience).map(|()| layers.clone())
    }
}
