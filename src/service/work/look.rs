//! Finding how a sandbox's workspace differs from its base, a level of folders at a time.
//!
//! Ignored folders are never entered, and a file is fetched only if its stamp is not known.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::fetch::{BATCH, Fetcher, Got};
use super::{State, Work};
use crate::api::{Error, Result};
use crate::service::guest;
use crate::service::sandbox::Sandbox;
use crate::util::blocking;
use crate::wire::{Child, Stamp};
use crate::workspace::{Differences, Edit, Leaf, MAX_DEPTH, Node, Sieve, Tree, is_same, remark};

const PATIENCE: Duration = Duration::from_secs(600);
const MAX_CHANGED: usize = 200_000;
/// A new folder whose name ends in one of these, or that holds one of the marks, is nobody's work.
const CACHES: [&str; 3] = ["__pycache__", "node_modules", ".egg-info"];
const MARKS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
/// Bytes of the sandbox's own ignore files that are obeyed, since they are slow to compile.
const MAX_RULES: usize = 256 << 10;
const IGNORE_FILE: &str = ".gitignore";

type Children = Vec<(OsString, Child)>;

struct Folder {
    path: PathBuf,
    /// It, or one above it, was touched.
    may_have_moved: bool,
    base: Option<Tree>,
    sieve: Sieve,
}

struct Look<'a> {
    state: &'a State,
    fetcher: Fetcher<'a>,
    found: Differences,
    known: HashMap<PathBuf, (Stamp, Leaf)>,
    unknown: Vec<PathBuf>,
    room_for_rules: usize,
    hook_folders: Vec<PathBuf>,
    caches: Vec<PathBuf>,
    unreadable: Vec<PathBuf>,
}

/// What a look has left out, as notes.
pub struct Passed {
    pub hooks: Option<String>,
    pub caches: Option<String>,
    pub unreadable: Option<String>,
}

impl State {
    fn began_with(&self, path: &Path, folder: &Tree) -> bool {
        self.first.get(path).and_then(Node::folder).is_some_and(|first| first.is(folder))
    }

    /// Whether the sandbox began with another file that has this one's name and stamp, and could be in its place now.
    fn has_twin(&self, name: &OsStr, leaf: &Leaf) -> bool {
        let twins = self.twins.get_or_init(|| {
            let (mut seen, mut twins) = (HashSet::new(), HashSet::new());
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

pub async fn look(sandbox: &Sandbox, work: &Work, state: &mut State) -> Result<(Differences, Passed)> {
    let (fetcher, found, known) = (Fetcher::new(sandbox, work), Differences::default(), HashMap::new());
    let mut look = Look {
        state,
        fetcher,
        found,
        known,
        unknown: Vec::new(),
        room_for_rules: MAX_RULES,
        hook_folders: Vec::new(),
        caches: Vec::new(),
        unreadable: Vec::new(),
    };
    let hooks = guest::within(PATIENCE, look.run()).await?;
    let Look { mut found, mut known, caches, unreadable, .. } = look;
    let passed = Passed {
        hooks: remark(
            &hooks,
            "these git hooks stay in the sandbox",
            "Nothing in a .git folder is ever applied",
        ),
        caches: remark(&caches, "left out as caches", "Nothing in them is applied"),
        unreadable: remark(
            &unreadable,
            "left out because they cannot be read, or lie too deep",
            "Check their modes",
        ),
    };
    (found, state.known) = blocking(move || {
        found.edits.retain(|Edit { path, old, new }| {
            let is_moot = is_same(old.as_ref(), new.as_ref());
            // So that its second copy is freed, and the next comparison reads nothing.
            if let Some(((_, fetched), old)) = known.get_mut(path).zip(old.as_ref()).filter(|_| is_moot) {
                fetched.content = old.content.clone();
            }
            !is_moot && !old.as_ref().is_some_and(|old| old.is_ignored)
        });
        Ok((found, known))
    })
    .await?;
    Ok((found, passed))
}

impl Look<'_> {
    /// Returns the git hooks that it saw.
    async fn run(&mut self) -> Result<Vec<PathBuf>> {
        let top = Folder {
            path: PathBuf::new(),
            may_have_moved: false,
            base: Some(self.state.base.clone()),
            sieve: self.state.view.sieve(),
        };
        let mut pending = vec![top];
        while !pending.is_empty() {
            let mut folders = pending.split_off(pending.len().saturating_sub(BATCH));
            let listings =
                self.fetcher.list(&Vec::from_iter(folders.iter().map(|folder| &*folder.path))).await?;
            self.obey_ignore_files(&mut folders, &listings).await?;
            for (folder, children) in folders.into_iter().zip(listings) {
                match children {
                    Some(children) => self.compare(&folder, children, &mut pending),
                    None => self.unreadable.push(Path::new(".").join(folder.path)),
                }
            }
            if self.unknown.len() + self.known.len() > MAX_CHANGED {
                return Err(Error::limit(format!(
                    "over {MAX_CHANGED} files have changed. Delete some, or name them in .gitignore"
                )));
            }
        }
        let unknown = std::mem::take(&mut self.unknown);
        for (got, path) in self.fetcher.fetch(&unknown).await?.into_iter().zip(unknown) {
            match got {
                Got::Unreadable => self.unreadable.push(path),
                Got::Nothing => self.add(path, None),
                Got::Leaf { leaf, stamp, is_settled } => {
                    self.known.extend(is_settled.then(|| (path.clone(), (stamp, leaf.clone()))));
                    self.add(path, Some(leaf));
                }
            }
        }
        self.hooks().await
    }

    fn add(&mut self, path: PathBuf, new: Option<Leaf>) {
        self.found.edits.push(Edit { old: self.state.base.leaf(&path).cloned(), path, new });
    }

    /// Those that the sandbox has written.
    async fn obey_ignore_files(
        &mut self,
        folders: &mut [Folder],
        listings: &[Option<Children>],
    ) -> Result<()> {
        let is_changed = |folder: &Folder, children: &Option<Children>| {
            let base = folder
                .base
                .as_ref()
                .and_then(|base| base.leaf(IGNORE_FILE.as_ref()))
                .map(Leaf::pristine_stamp);
            matches!(children.as_ref().and_then(|children| find(children, IGNORE_FILE.as_ref())), Some(Child::Leaf(stamp)) if Some(stamp) != base)
        };
        let changed = Vec::from_iter(
            folders.iter_mut().zip(listings).filter(|(folder, children)| is_changed(folder, children)),
        );
        let paths = Vec::from_iter(changed.iter().map(|(folder, _)| folder.path.join(IGNORE_FILE)));
        for ((folder, _), got) in changed.into_iter().zip(self.fetcher.fetch(&paths).await?) {
            if let Got::Leaf { leaf: Leaf { content, is_link: false, .. }, .. } = got
                && let Some(room) = usize::try_from(content.size())
                    .ok()
                    .and_then(|size| self.room_for_rules.checked_sub(size))
            {
                self.room_for_rules = room;
                folder.sieve.add_ignore_file(&content.start()?);
            }
        }
        Ok(())
    }

    fn compare(&mut self, folder: &Folder, children: Children, pending: &mut Vec<Folder>) {
        if folder.base.is_none() && MARKS.iter().any(|mark| find(&children, mark.as_ref()).is_some()) {
            // Most of them tell git to ignore them, and need no word.
            self.caches
                .extend((!folder.sieve.ignores(MARKS[0].as_ref(), false)).then(|| folder.path.clone()));
            return;
        }
        let mut base = folder.base.iter().flat_map(|base| &base.nodes).peekable();
        for (name, child) in children {
            while let Some((gone, node)) = base.next_if(|(other, _)| **other < name) {
                self.remove(folder.path.join(gone), node);
            }
            let (old, path) = (base.next_if(|(other, _)| **other == name).map(|(_, node)| node), || {
                folder.path.join(&name)
            });
            let is_folder = !matches!(child, Child::Leaf(_));
            let (old, replaced) = if old.is_some_and(|old| old.folder().is_some() == is_folder) {
                (old, None)
            } else {
                (None, old)
            };
            replaced.inspect(|node| self.remove(path(), node));
            match (child, old) {
                (_, Some(Node::Leaf(old))) if old.is_ignored => {}
                (Child::Leaf(stamp), Some(Node::Leaf(old))) if stamp == old.pristine_stamp() => {
                    self.unknown
                        .extend((folder.may_have_moved && self.state.has_twin(&name, old)).then(path));
                }
                (Child::UnwrittenFolder, Some(Node::Folder(old))) if self.state.began_with(&path(), old) => {}
                _ if name == ".git" => self.hook_folders.push(path().join("hooks")),
                (_, None) if folder.sieve.ignores(&name, is_folder) => {}
                (Child::Leaf(stamp), _) => {
                    match self.state.known.get(&path()).filter(|(known, _)| *known == stamp) {
                        Some(known) => {
                            self.known.insert(path(), known.clone());
                            self.add(path(), Some(known.1.clone()));
                        }
                        None => self.unknown.push(path()),
                    }
                }
                (_, None)
                    if CACHES.iter().any(|cache| name.as_encoded_bytes().ends_with(cache.as_bytes())) =>
                {
                    self.caches.extend((name != CACHES[0]).then(path))
                }
                _ if folder.path.iter().count() >= MAX_DEPTH => self.unreadable.push(path()),
                (_, old) => {
                    let is_touched = matches!(child, Child::Folder { is_touched: true });
                    pending.push(Folder {
                        path: path(),
                        may_have_moved: is_touched || folder.may_have_moved,
                        base: old.and_then(Node::folder).cloned(),
                        sieve: folder.sieve.enter(&name),
                    });
                }
            }
        }
        base.for_each(|(gone, node)| self.remove(folder.path.join(gone), node));
    }

    fn remove(&mut self, path: PathBuf, node: &Node) {
        match node {
            Node::Leaf(_) => self.add(path, None),
            Node::Folder(tree) => self.found.add(&path, Some(tree), None),
        }
    }

    async fn hooks(&mut self) -> Result<Vec<PathBuf>> {
        let folders = Vec::from_iter(self.hook_folders.iter().take(BATCH).map(PathBuf::as_path));
        let listings = if folders.is_empty() { Vec::new() } else { self.fetcher.list(&folders).await? };
        let each = folders
            .iter()
            .zip(listings)
            .flat_map(|(folder, hooks)| hooks.into_iter().flatten().map(|(name, _)| folder.join(name)));
        Ok(each.filter(|hook| hook.extension() != Some("sample".as_ref())).collect())
    }
}

fn find(children: &Children, name: &OsStr) -> Option<Child> {
    children.binary_search_by(|(other, _)| other.as_os_str().cmp(name)).ok().map(|place| children[place].1)
}
