//! Lists what dependency folders hold. Only the folders that have changed are listed again.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, Metadata, MetadataExt};
use rayon::prelude::*;

use super::Dependencies;
use super::find::{self, PrivatePaths};
use super::inlined::InlinedSecrets;
use crate::api::note_about_paths;
use crate::policy::secrets;
use crate::wire::Stamp;
use crate::workspace::blob::HostFile;
use crate::workspace::dependency_kind::{self, Kind};
use crate::workspace::filter::UserFilter;
use crate::workspace::host_file::{self, MAX_DEPTH, OpenedFile};
use crate::workspace::watch::{Stale, Watcher};
use crate::workspace::{Blob, Leaf, Node, Source, Tree, View, git, host};

/// The most files and folders in all of a project's dependencies. The daemon holds some 300 bytes for each.
const MAX_ENTRIES: usize = 2_000_000;
/// With this many entries, a new listing is slow enough that the daemon keeps running to avoid it.
const MANY_ENTRIES: usize = 2000;
/// In the `.git` of a dependency, these may hold a URL with a login.
const PRIVATE_IN_GIT: [&str; 3] = ["config", "FETCH_HEAD", "logs"];

/// The latest listing of each dependency of one host folder.
pub struct Listings {
    /// This watcher is separate from the source's, so that a build on the host costs a running sandbox nothing.
    watcher: Watcher,
    roots: HashMap<PathBuf, Listed>,
    private_names: PrivatePaths,
    inlined: InlinedSecrets,
}

#[derive(Clone)]
enum Listed {
    Leaf(Leaf),
    Folder(Arc<Folder>),
    Secret,
}

#[derive(Default)]
struct Folder {
    tree: Tree,
    identity: (u64, u64),
    folders: BTreeMap<OsString, Arc<Folder>>,
    /// `secrets` and `entries` cover every depth.
    secrets: Vec<PathBuf>,
    entries: usize,
}

impl Listings {
    pub fn new() -> Self {
        Self {
            watcher: Watcher::with_folder_limit(),
            roots: HashMap::new(),
            private_names: PrivatePaths::new(),
            inlined: InlinedSecrets::default(),
        }
    }

    pub fn are_many(&self) -> bool {
        self.roots.values().map(Listed::entries).sum::<usize>() >= MANY_ENTRIES
    }

    /// Lists again what has changed, and returns the view's dependencies. This blocks.
    pub fn refresh(&mut self, view: &View, filter: &UserFilter) -> Dependencies {
        let mut stale = Stale::default();
        self.watcher.drain(&mut stale);
        let source = &*view.source;
        let found = find::find(view);
        let private_names = find::private_names(view, &found);
        if private_names != self.private_names {
            for (path, _) in found.iter().filter(|(_, kind)| *kind == Kind::Build) {
                self.roots.remove(path);
            }
            self.private_names = private_names;
        }
        let Self { watcher, private_names, .. } = &*self;
        let scan =
            Scan { source, filter, watcher, private_names, stale: &stale, listed: AtomicUsize::new(0) };
        let by_folder = found.par_chunk_by(|(one, _), (next, _)| one.parent() == next.parent());
        let listed = by_folder.flat_map_iter(|roots| {
            let host: Arc<Path> = source.folder.join(roots[0].0.parent().unwrap_or(Path::new(""))).into();
            let parent = host::open(&host).ok();
            Vec::from_iter(roots.iter().filter_map(|(path, kind)| {
                let cursor =
                    Cursor { folder: parent.as_ref()?, host: &host, kind: *kind, depth: 0, is_moved: false };
                Some((path, *kind, scan.entry(cursor, path, self.roots.get(path).cloned())?))
            }))
        });
        let listed: Vec<_> = listed.collect();
        // A listing that was cut short may lack anything.
        let mut budget = if scan.listed.into_inner() > MAX_ENTRIES { 0 } else { MAX_ENTRIES };

        let mut roots = Vec::new();
        let mut secrets = Vec::new();
        let mut too_many = Vec::new();
        self.roots.clear();
        for (path, kind, listed) in listed {
            let Some(left) = budget.checked_sub(listed.entries()) else {
                too_many.push(path);
                continue;
            };
            budget = left;
            secrets.extend(listed.secrets(path));
            roots.extend(listed.node().map(|node| (path.clone(), kind, node)));
            self.roots.insert(path.clone(), listed);
        }
        secrets.extend(self.inlined.remove_from(&mut roots, view, filter));
        let dependencies = Dependencies { roots, warnings: Vec::new() };
        let warnings = [
            note_about_paths(
                &dependencies.links_out(&source.folder),
                "links to packages outside the project, which the sandbox lacks",
                "Set `workspace` to a folder that holds both",
            ),
            note_about_paths(
                &secrets,
                "left out of the dependencies as secrets",
                "The user can name any of them in workspace.include",
            ),
            note_about_paths(
                &too_many,
                &format!("left out, because the dependencies have over {MAX_ENTRIES} files"),
                "The user can name the largest in workspace.exclude",
            ),
        ];
        Dependencies { warnings: warnings.into_iter().flatten().collect(), ..dependencies }
    }
}

impl Listed {
    fn entries(&self) -> usize {
        1 + if let Self::Folder(folder) = self { folder.entries } else { 0 }
    }

    fn node(&self) -> Option<Node> {
        match self {
            Self::Leaf(leaf) => Some(Node::Leaf(leaf.clone())),
            Self::Folder(folder) => Some(Node::Folder(folder.tree.clone())),
            Self::Secret => None,
        }
    }

    fn secrets(&self, path: &Path) -> Vec<PathBuf> {
        match self {
            Self::Leaf(_) => Vec::new(),
            Self::Folder(folder) => folder.secrets.clone(),
            Self::Secret => vec![path.into()],
        }
    }
}

struct Scan<'a> {
    source: &'a Source,
    filter: &'a UserFilter,
    watcher: &'a Watcher,
    private_names: &'a PrivatePaths,
    stale: &'a Stale,
    listed: AtomicUsize,
}

/// The folder whose entries are being listed.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    folder: &'a Dir,
    host: &'a Arc<Path>,
    kind: Kind,
    /// The depth is 0 for the dependency itself.
    depth: usize,
    /// A folder above has been replaced, which no watch beneath it reports.
    is_moved: bool,
}

impl Cursor<'_> {
    /// Returns whether the folder's files came with a package, where samples and test keys are common and none is the
    /// user's.
    fn is_inside_package(&self) -> bool {
        self.kind == Kind::Packages && self.depth > 1
    }
}

impl Scan<'_> {
    /// Returns whether an entry may hold a secret, and is made anew by whatever needs it.
    fn is_private(&self, cursor: Cursor<'_>, name: &OsStr) -> bool {
        let module = || Path::new(Path::new(name).file_prefix().unwrap_or_default()).with_extension("py");
        PRIVATE_IN_GIT.map(OsStr::new).contains(&name) && cursor.host.ends_with(git::FOLDER)
            || name == "configuration-cache" && cursor.host.ends_with(".gradle")
            || cursor.kind == Kind::Build
                && cursor.host.ends_with("__pycache__")
                && self.private_names.contains_key(module().as_os_str())
    }

    /// Returns whether a build's file has the name of a private file, or its place in a folder that has a private
    /// folder's name.
    fn is_copy_of_private(&self, cursor: Cursor<'_>, path: &Path) -> bool {
        let with_same_name = |path: &Path| path.file_name().and_then(|name| self.private_names.get(name));
        // Builds have files of their own with such bare names as `output`.
        let by_name = || path.extension().is_some() && with_same_name(path).is_some();
        let by_folder = |folder: &Path| {
            let Ok(rest) = path.strip_prefix(folder) else { return false };
            with_same_name(folder).into_iter().flatten().any(|private| private.join(rest).is_file())
        };
        cursor.kind == Kind::Build
            && cursor.depth > 0
            && (by_name() || path.ancestors().take(cursor.depth).skip(1).any(by_folder))
    }

    /// Returns `None` for what is gone, unreadable, excluded, or neither file, link nor folder.
    fn entry(&self, cursor: Cursor<'_>, path: &Path, old: Option<Listed>) -> Option<Listed> {
        let is_current = || cursor.depth > 0 && !cursor.is_moved && !self.stale.reaches(path);
        if matches!(old, Some(Listed::Folder(_))) && is_current() {
            return old;
        }
        let name = path.file_name()?;
        let host = cursor.host.join(name);
        let metadata = cursor.folder.symlink_metadata(name).ok()?;
        if self.is_private(cursor, name)
            || self.source.own_paths.contains(&host)
            || self.filter.excludes(&host, metadata.is_dir())
        {
            return None;
        } else if metadata.is_dir() {
            return self.folder(cursor, path, &metadata, old);
        }
        // The stamp leaves out the change time, because each new hard link updates that.
        let modified = host::modified(&metadata);
        let stamp = Stamp::pristine(metadata.len(), false, modified).touched(metadata.ino(), modified);
        if matches!(&old, Some(Listed::Leaf(old)) if old.stamp == Some(stamp) && old.mode == metadata.mode() & 0o777)
        {
            return old;
        }
        let leaf = if metadata.is_symlink() {
            host_file::read_link(cursor.folder, name).ok()?
        } else if !metadata.is_file() {
            return None;
        } else if (self.is_copy_of_private(cursor, path) || is_secret(cursor, name))
            && !self.filter.names(&host, false)
        {
            return (!cursor.is_inside_package() || cursor.host.ends_with("bin")).then_some(Listed::Secret);
        } else {
            let file = HostFile {
                folder: cursor.host.clone(),
                name: name.into(),
                size: metadata.len(),
                owner: (metadata.uid(), metadata.gid()),
                may_be_linked: cursor.is_inside_package() && !cursor.host.ends_with("bin")
                    || dependency_kind::is_replaced_whole(path, metadata.mode(), metadata.len()),
            };
            Leaf::file(Blob::Host(file.into()), metadata.mode())
        };
        let stamp = Stamp::is_stable(modified).then_some(stamp);
        Some(Listed::Leaf(Leaf { modified, is_ignored: true, stamp, ..leaf }))
    }

    fn folder(
        &self,
        cursor: Cursor<'_>,
        path: &Path,
        metadata: &Metadata,
        old: Option<Listed>,
    ) -> Option<Listed> {
        let name = path.file_name()?;
        let identity = (metadata.dev(), metadata.ino());
        let old = if let Some(Listed::Folder(old)) = old { Some(old) } else { None };
        let is_moved = cursor.is_moved || old.as_ref().is_none_or(|old| old.identity != identity);
        if !is_moved && !self.stale.reaches(path) {
            return old.map(Listed::Folder);
        } else if name.as_encoded_bytes().starts_with(b".") && secrets::has_secret_name(path, true) {
            return (!cursor.is_inside_package()).then_some(Listed::Secret);
        } else if path.iter().count() > MAX_DEPTH || self.listed.load(Ordering::Relaxed) > MAX_ENTRIES {
            return None;
        }
        let folder = &cursor.folder.open_dir_nofollow(name).ok()?;
        self.watcher.add(folder, path);
        let children = host::children(folder).ok()?;
        self.listed.fetch_add(children.len(), Ordering::Relaxed);
        let host = &cursor.host.join(name).into();
        let within = Cursor { folder, host, depth: cursor.depth + 1, is_moved, ..cursor };
        let earlier = |name: &OsStr| {
            let old = old.as_ref()?;
            let folder = old.folders.get(name).cloned().map(Listed::Folder);
            folder.or_else(|| old.tree.nodes.get(name)?.leaf().cloned().map(Listed::Leaf))
        };
        let found = children.into_par_iter().with_min_len(8).filter_map(|(name, _)| {
            self.entry(within, &path.join(&name), earlier(&name)).map(|listed| (name, listed))
        });
        let mut nodes = Vec::new();
        let mut made = Folder { identity, ..Folder::default() };
        for (name, listed) in found.collect::<Vec<_>>() {
            made.entries += listed.entries();
            made.secrets.extend(listed.secrets(&path.join(&name)));
            nodes.extend(listed.node().map(|node| (name.clone(), node)));
            if let Listed::Folder(inner) = listed {
                made.folders.insert(name, inner);
            }
        }
        made.tree = Tree::new(nodes.into_iter().collect(), metadata.mode(), host::modified(metadata));
        Some(Listed::Folder(made.into()))
    }
}

/// Returns whether a file is a secret. A build copies the project's secrets to any depth. Among packages, only what the
/// user may have put there counts.
fn is_secret(cursor: Cursor<'_>, name: &OsStr) -> bool {
    let file = Path::new(name);
    let content = || OpenedFile::new(cursor.folder, name).map(|file| file.start).unwrap_or_default();
    let by_name = || {
        secrets::has_secret_name(file, false)
            || secrets::may_hold_secret(file) && secrets::has_secret_content(file, &content())
    };
    if (name == "activate" || name == "postactivate") && cursor.host.ends_with("bin") {
        secrets::script_holds_secret(&content())
    } else if cursor.is_inside_package() {
        [&b"."[..], b"id_"].iter().any(|start| name.as_encoded_bytes().starts_with(start)) && by_name()
    } else if cursor.kind == Kind::Packages {
        by_name() || secrets::has_login(&String::from_utf8_lossy(&content()))
    } else {
        by_name()
            || file.extension().is_some_and(|found| found == "json")
                && secrets::has_secret_content(file, &content())
    }
}
