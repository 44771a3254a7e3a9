//! A sandbox's tie to the host folder that it was made from: edits going in, and changes coming out.
//!
//! The guest is only asked what its files are. What differs, and what that means, is worked out here.

mod apply;
mod copy;
mod dispute;
mod fetch;
mod follow;
mod keep;
mod look;
mod mounted;
mod review;
mod seat;
mod source;
mod sync;
mod tool_use;
mod undo;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use self::dispute::Dispute;
pub use self::fetch::{Amended, remove_untouched, replay};
pub use self::keep::{Legacy, kept_edits, restore, wind_up};
use self::mounted::Seals;
pub use self::review::Form;
pub use self::seat::Seating;
pub use self::source::{resolved, secret_files, workspace_at};
use self::tool_use::LastRead;
pub use self::tool_use::ToolUse;
use super::sandbox::Lease;
use super::streams::Downloaded;
use super::{Context, Service, job, lasting, network};
use crate::api::{
    CodeResult, CommandResult, Digest, Error, FileContent, FileEdited, FileWritten, Reference, Result,
    Uploaded, WorkTask, WorkspaceMode,
};
use crate::gate::{Act, Permit};
use crate::policy::Policy;
use crate::store::Store;
use crate::util::lock;
use crate::wire::Stamp;
use crate::workspace::{Laid, Leaf, Mirror, Mirrors, Tree, UserEdits, View, committed, is_same};

pub struct Work {
    pub mode: WorkspaceMode,
    state: tokio::sync::Mutex<State>,
    /// What no caller has been told yet.
    notes: Mutex<Vec<String>>,
    /// Whether anything has run or been written in the sandbox.
    is_used: AtomicBool,
    /// The same, since it was last asked.
    has_acted: AtomicBool,
    mirrors: Arc<Mirrors>,
    store: Arc<Store>,
}

struct State {
    mirror: Arc<Mirror>,
    /// The one that chose the mirror.
    policy: Arc<Policy>,
    view: View,
    /// What the sandbox's files are compared with: each as it last was on both sides.
    base: Tree,
    /// The base at the start, and the keys of its files that a stamp does not tell apart.
    first: Tree,
    twins: OnceLock<HashSet<u64>>,
    user_edits: UserEdits,
    last_reads: HashMap<PathBuf, LastRead>,
    /// The host's files, as far as their edits have been dealt with.
    seen: Tree,
    /// The sandbox's files that have been fetched.
    known: HashMap<PathBuf, (Stamp, Leaf)>,
    disputes: BTreeMap<PathBuf, Dispute>,
    /// Of changes that the user has on a branch.
    delivered: Option<Digest>,
    /// In `read_only`: the files that the sandbox sees, unless they are sent to it.
    laid: Option<Arc<Mutex<Laid>>>,
    /// In `mount`.
    seals: Arc<Seals>,
    /// The flagged paths there that the user knows of.
    reported: BTreeSet<PathBuf>,
}

/// The host folder, as a new sandbox begins with it.
pub struct Tie {
    pub mode: WorkspaceMode,
    pub mirror: Arc<Mirror>,
    pub view: View,
    pub base: Tree,
    /// The sandbox has had a life before, and the user's edits since its base are still to come in.
    pub is_behind: bool,
}

impl Work {
    pub fn new(service: &Service, context: &Context, tie: Tie, seating: Seating) -> Self {
        let (laid, seals) = match seating {
            Seating::ReadOnly(laid) => (Some(Arc::new(laid.into())), Seals::default()),
            Seating::Shared(seals) => (None, seals),
            Seating::Empty | Seating::Sealed | Seating::Adopted(_) | Seating::Layered(_) => {
                (None, Seals::default())
            }
        };
        let Tie { mode, mirror, view, mut base, is_behind } = tie;
        let mut user_edits = UserEdits::take_from(&mut base);
        user_edits.start = user_edits.start.or_else(|| committed::head(&view));
        let (policy, mut seen) =
            (context.policy.clone(), if is_behind { &base } else { view.tree() }.clone());
        if is_behind {
            // No stored base has these.
            view.tree().walk(&mut |path, node| {
                node.leaf()
                    .filter(|leaf| leaf.is_ignored)
                    .inspect(|&leaf| seen.set_leaf(path, Some(leaf.clone())));
                true
            });
        }
        let state = State {
            mirror,
            policy,
            view,
            first: base.clone(),
            twins: OnceLock::new(),
            user_edits,
            last_reads: HashMap::new(),
            base,
            seen,
            known: HashMap::new(),
            disputes: BTreeMap::new(),
            delivered: None,
            laid,
            reported: seals.sealed.iter().cloned().collect(),
            seals: seals.into(),
        };
        let (mirrors, store) = (service.mirrors.clone(), service.store.clone());
        Self {
            mode,
            state: state.into(),
            notes: Mutex::default(),
            is_used: is_behind.into(),
            has_acted: false.into(),
            mirrors,
            store,
        }
    }

    fn note(&self, note: Option<String>) {
        const KEPT: usize = 20;
        let mut notes = lock(&self.notes);
        if let Some(note) = note.filter(|note| notes.len() < KEPT && !notes.contains(note)) {
            notes.push(note);
        }
    }

    pub fn take_notes(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notes))
    }

    pub fn take_has_acted(&self) -> bool {
        self.has_acted.swap(false, Ordering::Relaxed)
    }

    /// What a snapshot's files are to be compared with.
    pub async fn base(&self) -> Tree {
        self.state.lock().await.base.clone()
    }

    /// What is stored with that base.
    pub async fn user_edits(&self) -> UserEdits {
        self.state.lock().await.user_edits.clone()
    }
}

impl State {
    /// For when the user's file has changed, or has turned out to be as it was.
    fn set_users_version(&mut self, path: &Path, leaf: Option<Leaf>) {
        if !is_same(self.base.leaf(path), leaf.as_ref()) {
            self.user_edits.note_edit(path, self.base.leaf(path), leaf.as_ref());
        }
        self.base.set_leaf(path, leaf);
    }
}

/// A result that can tell of the workspace.
pub trait Noted {
    const ALTERS: bool;

    fn notes(&mut self) -> &mut Vec<String>;
}

macro_rules! noted {
    ($($result:ty: $alters:literal),*) => {$(
        impl Noted for $result {
            const ALTERS: bool = $alters;

            fn notes(&mut self) -> &mut Vec<String> {
                &mut self.notes
            }
        }
    )*};
}

noted!(CommandResult: true, CodeResult: true, FileWritten: true, FileEdited: true, FileContent: false);
noted!(Uploaded: true, Downloaded: false);

impl Service {
    /// As [`Self::in_sandbox`], once the host's edits have come in.
    pub(super) async fn in_workspace<A: Act, T: Noted, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        context: &Context,
        reference: &Reference,
        act: A,
        carry_out: impl FnOnce((Lease, Permit<A>)) -> F,
    ) -> Result<T> {
        let synced = async |(lease, permit): (Lease, Permit<A>)| {
            let (sandbox, is_mount) =
                (Lease::new(lease.clone()), |work: &Work| work.mode == WorkspaceMode::Mount);
            self.sync(context, &sandbox).await;
            if let Some(cause) = sandbox.cause_of_end() {
                return Err(Error::unavailable(format!("the sandbox has ended: {cause}. Create a new one")));
            }
            network::update_presets_or_remark(&sandbox).await;
            sandbox.work.iter().for_each(|work| _ = work.is_used.fetch_or(T::ALTERS, Ordering::Relaxed));
            if let Some(work) = sandbox.work.as_ref().filter(|_| T::ALTERS) {
                work.has_acted.store(true, Ordering::Relaxed);
                let mentions = &mut work.state.lock().await.user_edits.mentions;
                mentions.add_script(permit.script().unwrap_or_default());
                permit.facts().path.inspect(|path| mentions.add_path(Path::new(&***path)));
            }
            let mut result = carry_out((lease, permit)).await?;
            if sandbox.work.as_ref().is_some_and(is_mount) {
                self.sync(context, &sandbox).await;
            }
            if T::ALTERS {
                lasting::note_change(&sandbox.head()).await;
            }
            result.notes().extend(
                sandbox.take_remarks().into_iter().chain(sandbox.work.iter().flat_map(Work::take_notes)),
            );
            Ok(result)
        };
        self.in_sandbox(context, reference, act, synced).await
    }

    pub async fn work_task(self: &Arc<Self>, context: &Context, task: WorkTask) -> Result<String> {
        context.insist_on_user()?;
        let work = match task {
            WorkTask::Diff(request) => job(self.changes(context, request, Form::Whole)),
            WorkTask::Patch(request) => job(self.changes(context, request, Form::Patch)),
            WorkTask::Undo(id) => job(self.undo(context, id)),
            WorkTask::Copy(transfer) => job(self.copy(context, transfer)),
        };
        self.with_questions(context, None, work).await
    }
}
