//! What the host knows about a workspace: its base, the user's edits, what the agent has read, and the open conflicts.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use super::git_state::{Following, Known};
use super::guards::MountGuards;
use crate::api::{Digest, WorkspaceMode};
use crate::gate::ProjectFileKeeper;
use crate::policy::Policy;
use crate::wire::Stamp;
use crate::workspace::commits::{Checkout, CheckoutReader, Followed, Id};
use crate::workspace::{Edit, Leaf, Materialized, Mirror, Node, Tree, UserEdits, View, committed, is_same};

/// The host folder, as a new sandbox begins with it.
pub struct WorkspaceBinding {
    pub mode: WorkspaceMode,
    pub mirror: Arc<Mirror>,
    pub view: View,
    pub base: Tree,
    /// The sandbox has run before, and the user's edits since its base are still to come in.
    pub is_behind: bool,
    /// The branch and commit that a new copy has. A stored base has its own.
    pub followed: Option<Followed>,
    /// What the layers beneath the workspace have of the base, if that is not all of it.
    pub in_layers: Option<Tree>,
}

impl WorkspaceBinding {
    /// Returns the base without what a stored base has besides files.
    pub fn first_base(&self) -> Tree {
        let mut base = self.base.clone();
        base.set(UserEdits::FOLDER.as_ref(), None);
        base
    }

    /// Returns what keeps the project's settings as they are while the user has another checkout.
    pub fn project_file_keeper(&self, project: &Path) -> Option<ProjectFileKeeper> {
        let start =
            self.followed.clone().or_else(|| UserEdits::take_from(&mut self.base.clone()).followed)?.start;
        let reader = CheckoutReader::of(&self.view).filter(|reader| reader.holds(project))?;
        Some(ProjectFileKeeper::new(move || {
            let is_changing = reader.is_changing();
            let is_away = reader.absence_from(&start).is_some();
            (is_away || !is_changing).then_some(is_away)
        }))
    }
}

pub struct SyncState {
    pub mirror: Arc<Mirror>,
    /// The policy that chose the mirror.
    pub policy: Arc<Policy>,
    pub view: View,
    /// What the sandbox's files are compared with: each file as it last was on both sides.
    pub base: Tree,
    /// The base at the start.
    first: Tree,
    /// The keys of the files in `first` that a name and a stamp do not tell apart.
    twins: OnceLock<HashSet<u64>>,
    pub user_edits: UserEdits,
    pub last_reads: HashMap<PathBuf, LastRead>,
    /// The host's files, as far as their edits have been dealt with.
    pub seen: Tree,
    /// The host's latest files and the `seen` that they gave, where some files are held back.
    pub settled: Option<[Tree; 2]>,
    pub following: Following,
    pub git: Known,
    /// The sandbox's files that have been fetched.
    pub known: HashMap<PathBuf, (Stamp, Leaf)>,
    pub conflicts: BTreeMap<PathBuf, OpenConflict>,
    /// The digest of the changes that the user has on a branch, and the commit that holds them.
    pub on_branch: Option<(Digest, Id)>,
    /// In `read_only` mode, the files that the sandbox sees, unless they are sent to it.
    pub read_only_copy: Option<Arc<Mutex<Materialized>>>,
    /// In `mount` mode, the paths that are guarded.
    pub guards: Arc<MountGuards>,
    /// In `mount` mode, the flagged paths that the user knows of.
    pub reported: BTreeSet<PathBuf>,
}

/// A file that both sides have changed, and that cannot be merged.
pub struct OpenConflict {
    /// The host's latest version.
    pub theirs: Option<Leaf>,
    /// The version that the sandbox has a copy of. That copy is never replaced, or it could be deleted unread.
    pub offered: Option<Option<Leaf>>,
}

/// The user's version of a file at the time when the agent read it. The inner `None` is no file.
#[derive(Default)]
pub struct LastRead {
    pub whole: Option<Option<Leaf>>,
    /// The version at the start of a read whose last page is still to come.
    pub begun: Option<Option<Leaf>>,
}

impl SyncState {
    pub fn new(
        binding: WorkspaceBinding,
        policy: Arc<Policy>,
        guards: MountGuards,
        read_only_copy: Option<Materialized>,
    ) -> Self {
        let WorkspaceBinding { mirror, view, mut base, is_behind, followed, in_layers, .. } = binding;
        let mut user_edits = UserEdits::take_from(&mut base);
        user_edits.start = user_edits.start.or_else(|| committed::head(&view));
        user_edits.followed = user_edits.followed.or(followed);
        let following = Following::of(user_edits.followed.as_ref().and_then(|_| CheckoutReader::of(&view)));
        let mut seen = if is_behind { &base } else { view.tree() }.clone();
        if is_behind {
            // No stored base has the ignored files.
            view.tree().walk(&mut |path, node| {
                if let Some(leaf) = node.leaf().filter(|leaf| leaf.is_ignored) {
                    seen.set_leaf(path, Some(leaf.clone()));
                }
                true
            });
        }
        Self {
            mirror,
            policy,
            view,
            first: in_layers.unwrap_or_else(|| base.clone()),
            twins: OnceLock::new(),
            user_edits,
            last_reads: HashMap::new(),
            base,
            seen,
            settled: None,
            following,
            git: Known::default(),
            known: HashMap::new(),
            conflicts: BTreeMap::new(),
            on_branch: None,
            read_only_copy: read_only_copy.map(|copy| Arc::new(copy.into())),
            reported: guards.sealed.iter().cloned().collect(),
            guards: guards.into(),
        }
    }

    /// Reads the user's checkout, if the sandbox follows one.
    pub fn checkout(&self) -> Option<Checkout> {
        let followed = self.user_edits.followed.as_ref()?;
        let names = followed.branches.iter().map(|(name, _)| name).chain(&followed.start.name);
        Some(self.following.reader.as_ref()?.read(&Vec::from_iter(names.map(String::as_str))))
    }

    /// Returns where the user is now, if their folder does not show the start branch.
    pub fn absence(&self) -> Option<String> {
        self.checkout()?.absence_from(&self.user_edits.followed.as_ref()?.start)
    }

    /// Returns whether all of the edits in this view have been dealt with.
    pub fn has_seen(&self, view: &View) -> bool {
        match &self.settled {
            _ if self.following.held.is_empty() => view.tree().ptr_eq(&self.seen),
            Some([files, seen]) => files.ptr_eq(view.tree()) && seen.ptr_eq(&self.seen),
            None => false,
        }
    }

    /// Makes this version of a file the one that both sides are known to have had.
    pub fn set_common_version(&mut self, path: &Path, leaf: Option<Leaf>) {
        self.seen.set_leaf(path, leaf.clone());
        self.base.set_leaf(path, leaf);
    }

    /// Notes that the user's file has changed, or has turned out to be as it was.
    pub fn set_users_version(&mut self, path: &Path, leaf: Option<Leaf>) {
        if !is_same(self.base.leaf(path), leaf.as_ref()) {
            self.user_edits.record_edit(path, self.base.leaf(path), leaf.as_ref());
        }
        self.base.set_leaf(path, leaf);
    }

    /// Notes an edit that was applied. Its lines are the agent's own, though they are in the user's file now.
    pub fn note_applied(&mut self, edit: &Edit) {
        self.user_edits.record_applied(&edit.path, edit.old.as_ref(), edit.new.as_ref());
        self.conflicts.remove(&edit.path);
        self.follow_own_edit(edit);
    }

    /// Notes an edit of an undo. The sandbox keeps its work, which is a change again.
    pub fn note_undone(&mut self, edit: &Edit) {
        self.user_edits.forget_deliberate(&edit.path, edit.old.as_ref(), edit.new.as_ref());
        self.follow_own_edit(edit);
    }

    /// Moves the base past an edit that Fumehood has made in the user's file, which is no news to the agent.
    fn follow_own_edit(&mut self, Edit { path, old, new }: &Edit) {
        let read = self.last_reads.get_mut(path).and_then(|read| read.whole.as_mut());
        if let Some(read) = read.filter(|read| is_same(read.as_ref(), old.as_ref())) {
            *read = new.clone();
        }
        self.set_common_version(path, new.clone());
    }

    pub fn began_with(&self, path: &Path, folder: &Tree) -> bool {
        self.first.get(path).and_then(Node::folder).is_some_and(|first| first.ptr_eq(folder))
    }

    /// Returns whether the sandbox began with another file that has this one's name and stamp, and could be in its place now.
    pub fn has_twin(&self, name: &OsStr, leaf: &Leaf) -> bool {
        let twins = self.twins.get_or_init(|| {
            let mut seen = HashSet::new();
            let mut twins = HashSet::new();
            self.first.walk(&mut |path, node| {
                let key = node.leaf().zip(path.file_name()).map(|(leaf, name)| twin_key(name, leaf));
                twins.extend(key.filter(|key| !seen.insert(*key)));
                true
            });
            twins
        });
        !twins.is_empty() && leaf.content.size() > 0 && twins.contains(&twin_key(name, leaf))
    }
}

fn twin_key(name: &OsStr, leaf: &Leaf) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one((name, leaf.pristine_stamp()))
}
