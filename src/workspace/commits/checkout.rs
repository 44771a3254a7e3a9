//! What the user has checked out, read from git's own files. Only a reftable needs a process.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Id;
use crate::api::{Caller, quoted};
use crate::util::lock;
use crate::workspace::git::{self, Repository};
use crate::workspace::host_file::{self, CachedStat};
use crate::workspace::{Source, View};

/// Each operation, with the file that shows it and tells it from the next of its kind.
const OPERATIONS: [(&str, &str); 7] = [
    ("a rebase", "rebase-merge/orig-head"),
    ("a rebase", "rebase-apply/orig-head"),
    ("`git am`", "rebase-apply/applying"),
    ("a merge", "MERGE_HEAD"),
    ("a cherry-pick", "CHERRY_PICK_HEAD"),
    ("a revert", "REVERT_HEAD"),
    ("a bisect", "BISECT_START"),
];
/// Git writes the files and the index first, and `HEAD` within this time.
const HEAD_DELAY: Duration = Duration::from_millis(40);
/// The index's lock is empty while git writes files. An older one is left over.
const LOCK_LIFETIME: Duration = Duration::from_mins(5);

/// The branch that a sandbox began on. This is a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StartBranch {
    /// There is none for a detached `HEAD`.
    pub name: Option<String>,
    /// The operation that was in progress then, which the sandbox may be there to finish.
    operation: Option<(String, String)>,
}

#[derive(Clone, PartialEq)]
pub struct Checkout {
    /// During a rebase or a bisect, this has the branch that the operation began on.
    pub current: StartBranch,
    pub head: Option<Id>,
    /// The tip of each branch that was asked for.
    pub tips: BTreeMap<String, Option<Id>>,
}

impl Checkout {
    /// Returns where the user is, if their folder does not show the start branch. The words follow "the user is". Any
    /// branch takes the place of a start branch that has been deleted or renamed.
    pub fn absence_from(&self, start: &StartBranch) -> Option<String> {
        let is_gone = start.name.as_ref().is_some_and(|name| self.tips.get(name) == Some(&None));
        match (&self.current.operation, &self.current.name) {
            (Some((name, _)), _) if self.current.operation != start.operation => Some(format!("in {name}")),
            (_, name) if *name == start.name || is_gone => None,
            (_, Some(name)) => Some(format!("on the branch {}", quoted(name))),
            (_, None) => Some("on a detached HEAD".into()),
        }
    }

    pub fn is_in_operation(&self) -> bool {
        self.current.operation.is_some()
    }
}

/// Reads a repository's checkout again only when one of git's files has changed.
pub struct CheckoutReader {
    repository: Arc<Repository>,
    source: Arc<Source>,
    latest: Mutex<Option<(Vec<CachedStat>, Checkout)>>,
}

impl CheckoutReader {
    pub fn of(view: &View) -> Option<Self> {
        let repository = view.repository().filter(|_| !view.inherited.is_ignored_by_git)?.clone();
        Some(Self { repository, source: view.source.clone(), latest: Mutex::default() })
    }

    /// Reads the checkout, and the tips of these branches.
    pub fn read(&self, branches: &[&str]) -> Checkout {
        let mut latest = lock(&self.latest);
        if let Some((stats, checkout)) = &*latest
            && branches.iter().all(|name| checkout.tips.contains_key(*name))
            && stats.iter().all(CachedStat::is_current)
        {
            return checkout.clone();
        }
        let Repository { own, shared, .. } = &*self.repository;
        let tables = "reftable/tables.list";
        let watched = [own.clone(), shared.clone(), own.join(tables), shared.join(tables)];
        let mut stats = Vec::from(watched.map(CachedStat::of));
        let current = self.current();
        let mut tips = BTreeMap::new();
        for name in branches.iter().copied().chain(current.name.as_deref()) {
            let reference = format!("refs/heads/{name}");
            stats.push(CachedStat::of(shared.join(&reference)));
            tips.insert(name.to_owned(), tip_of(&self.repository, &self.source.caller, &reference));
        }
        let head = tip_of(&self.repository, &self.source.caller, "HEAD");
        latest.insert((stats, Checkout { current, head, tips })).1.clone()
    }

    /// Does as [`Checkout::absence_from`].
    pub fn absence_from(&self, start: &StartBranch) -> Option<String> {
        self.read(start.name.as_deref().as_slice()).absence_from(start)
    }

    fn current(&self) -> StartBranch {
        let read = |name| text_of(&self.repository.own, name);
        let operation = OPERATIONS.iter().find_map(|(name, file)| Some(((*name).to_owned(), read(file)?)));
        let head = match uses_reftable(&self.repository) {
            true => ask(&self.repository, &self.source.caller, &["symbolic-ref", "--quiet", "HEAD"]),
            false => read("HEAD").and_then(|text| Some(text.strip_prefix("ref: ")?.to_owned())),
        };
        let head =
            head.or_else(|| ["rebase-merge/head-name", "rebase-apply/head-name"].into_iter().find_map(read));
        let name = head.and_then(|name| Some(name.strip_prefix("refs/heads/")?.to_owned()));
        StartBranch {
            name: name.or_else(|| read("BISECT_START").filter(|name| Id::parse(name).is_none())),
            operation,
        }
    }

    /// Returns whether a git command may be between two checkouts, so that the files cannot be judged yet.
    pub fn is_changing(&self) -> bool {
        ["index.lock", "index"].iter().filter_map(|name| self.repository.own.join(name).metadata().ok()).any(
            |file| {
                let age = file.modified().ok().and_then(|time| time.elapsed().ok());
                age.is_some_and(|age| age < if file.len() == 0 { LOCK_LIFETIME } else { HEAD_DELAY })
            },
        )
    }

    /// Returns whether a folder is in the repository's working tree.
    pub fn holds(&self, folder: &Path) -> bool {
        folder.starts_with(&self.repository.top)
    }
}

/// Returns the commit that is checked out now in each repository of a view, by its folder.
pub fn inner_heads(view: &View) -> impl Iterator<Item = (String, Id)> {
    view.repositories().into_iter().filter_map(|(top, repository)| {
        Some((top.to_str()?.into(), tip_of(repository, &view.source.caller, "HEAD")?))
    })
}

fn uses_reftable(repository: &Repository) -> bool {
    repository.config.get("extensions.refstorage") == Some("reftable")
}

fn text_of(folder: &Path, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&host_file::read_start(folder, name).ok()?).trim().to_owned())
}

fn ask(repository: &Repository, caller: &Caller, question: &[&str]) -> Option<String> {
    Some(String::from_utf8_lossy(&git::stdout(repository.git(caller).args(question)).ok()?).trim().to_owned())
}

/// Returns the commit of `HEAD` or of a branch's ref.
pub fn tip_of(repository: &Repository, caller: &Caller, reference: &str) -> Option<Id> {
    if uses_reftable(repository) {
        return Id::parse(ask(repository, caller, &["rev-parse", "--quiet", "--verify", reference])?);
    }
    let is_head = reference == "HEAD";
    let Some(text) = text_of(if is_head { &repository.own } else { &repository.shared }, reference) else {
        let packed = host_file::read_list(&repository.shared, "packed-refs").ok()?;
        let packed = String::from_utf8_lossy(&packed);
        return packed.lines().find_map(|line| Id::parse(line.strip_suffix(reference)?.strip_suffix(' ')?));
    };
    match text.strip_prefix("ref: ").filter(|name| is_head && name.starts_with("refs/heads/")) {
        Some(branch) => tip_of(repository, caller, branch),
        None => Id::parse(text),
    }
}
