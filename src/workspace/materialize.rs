//! Materializes a tree as real files in the state folder, for a sandbox to take or to read. No sandbox has written
//! there.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid};

use super::blob::storage_error;
use super::host::open_regular;
use super::{Blob, Differences, Edit, Leaf, Tree, host};
use crate::api::Result;
use crate::wire::Timestamp;

/// How many files make it worth starting another thread.
const FILES_PER_THREAD: usize = 256;

/// Who will use a materialized tree, which decides the owner and the modes of its files.
#[derive(Clone, Copy, PartialEq)]
pub enum FileAccess {
    /// The user and group that a sandbox runs as, on the host.
    Owner(u32, u32),
    /// Whatever user a sandbox has. The state folder keeps the host's other users out.
    Readers,
    /// An overlay, which never writes to its lower layers. All in the layer is this user's and group's.
    Overlay(u32, u32),
}

impl FileAccess {
    /// Returns whether a host file with this owner and mode can be shared by a hard link, with no write ever reaching
    /// it.
    fn can_share(self, owner: (u32, u32), mode: u32) -> bool {
        match self {
            Self::Owner(..) => false,
            Self::Readers => mode & 0o004 != 0,
            Self::Overlay(user, group) => owner == (user, group),
        }
    }
}

/// A tree that has been written to a folder. Dropping it removes the folder, unless a sandbox has moved that away.
pub struct Materialized {
    pub path: PathBuf,
    pub access: FileAccess,
    pub tree: Tree,
    /// The owner of the files, or `None` if that is this process's own user.
    owner: Option<(u32, u32)>,
}

impl Materialized {
    pub fn new(folder: &Path, access: FileAccess) -> Result<Self> {
        let owner = match access {
            FileAccess::Owner(user, group) | FileAccess::Overlay(user, group)
                if user != rustix::process::geteuid().as_raw() =>
            {
                Some((user, group))
            }
            _ => None,
        };
        let path = tempfile::tempdir_in(folder).map_err(storage_error)?.keep();
        let materialized = Self { path, access, tree: Tree::default(), owner };
        File::open(&materialized.path)
            .and_then(|top| materialized.finish(&top, 0o755))
            .map(|()| materialized)
            .map_err(storage_error)
    }

    /// Makes the folder match `tree`. After an error, this may be called again.
    pub fn update(&mut self, tree: &Tree) -> Result<()> {
        self.write(&self.tree.differences(tree), tree).map_err(storage_error)?;
        self.tree = tree.clone();
        Ok(())
    }

    /// Makes an empty folder the overlay layer that turns the layers beneath it into `tree`.
    pub fn write_changes(&mut self, differences: &Differences, tree: &Tree) -> Result<()> {
        let gone = HashSet::<&Path>::from_iter(differences.gone.iter().map(|(path, _)| path.as_path()));
        let (edits, removed): (Vec<_>, Vec<_>) =
            differences.edits.iter().partition(|edit| edit.new.is_some());
        let whiteouts = Vec::from_iter(
            (removed.iter().map(|edit| edit.path.as_path()).chain(gone.iter().copied())).filter(|path| {
                tree.get(path).is_none() && path.parent().is_some_and(|parent| !gone.contains(parent))
            }),
        );
        let changed = edits.iter().map(|edit| edit.path.as_path()).chain(whiteouts.iter().copied());
        let deepest =
            changed.filter_map(Path::parent).chain(differences.made.iter().map(|(path, _)| path.as_path()));
        let mode_of = |path: &Path| Some((path.to_owned(), tree.get(path)?.folder()?.mode));
        let made = BTreeMap::from_iter(deepest.flat_map(Path::ancestors).filter_map(mode_of));
        let added = Differences {
            edits: edits.into_iter().cloned().collect(),
            made: made.into_iter().collect(),
            gone: Vec::new(),
        };
        self.write(&added, tree).map_err(storage_error)?;
        whiteouts.into_iter().try_for_each(|path| whiteout(&self.path.join(path))).map_err(storage_error)
    }

    fn write(&self, Differences { edits, made, gone }: &Differences, tree: &Tree) -> io::Result<()> {
        let unless = |kind, result: io::Result<()>| {
            result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
        };
        for Edit { path, .. } in edits.iter().filter(|edit| edit.new.is_none()) {
            unless(io::ErrorKind::NotFound, fs::remove_file(self.path.join(path)))?;
        }
        for (folder, _) in gone.iter().rev() {
            unless(io::ErrorKind::NotFound, fs::remove_dir(self.path.join(folder)))?;
        }
        for (folder, _) in made {
            unless(io::ErrorKind::AlreadyExists, fs::create_dir(self.path.join(folder)))?;
        }
        // The kernel makes one folder's files one at a time, so each thread takes whole folders.
        let folders = Vec::from_iter(edits.chunk_by(|one, next| one.path.parent() == next.path.parent()));
        in_parallel(&folders, edits.len() / FILES_PER_THREAD, |edits| {
            let leaves =
                Vec::from_iter(edits.iter().filter_map(|edit| edit.path.file_name().zip(edit.new.as_ref())));
            let Some(parent) = edits[0].path.parent().filter(|_| !leaves.is_empty()) else { return Ok(()) };
            let folder = File::open(self.path.join(parent))?;
            let on_host = OnceCell::new();
            leaves.into_iter().try_for_each(|(name, leaf)| self.write_leaf(&folder, name, leaf, &on_host))
        })?;
        in_parallel(made, made.len() / FILES_PER_THREAD, |(path, mode)| {
            let folder = File::open(self.path.join(path))?;
            let modified = tree.get(path).and_then(|node| Some(node.folder()?.modified));
            self.finish(&folder, *mode)?;
            Ok(rustix::fs::futimens(folder, &times(modified.unwrap_or_default()))?)
        })
    }

    /// Writes one file or link. `on_host` keeps the host's folder open from one dependency's file to the next.
    fn write_leaf(
        &self,
        folder: &File,
        name: &OsStr,
        leaf: &Leaf,
        on_host: &OnceCell<Option<Dir>>,
    ) -> io::Result<()> {
        let make = || {
            if leaf.is_link {
                rustix::fs::symlinkat(leaf.target().map_err(io::Error::other)?, folder, name)?;
                if let Some((user, group)) = self.owner {
                    let user = Some(Uid::from_raw(user));
                    let group = Some(Gid::from_raw(group));
                    rustix::fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
                }
                return Ok(rustix::fs::utimensat(
                    folder,
                    name,
                    &times(leaf.modified),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?);
            }
            let create = || {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                rustix::fs::openat(folder, name, flags, Mode::RUSR).map(File::from)
            };
            let file = if let Blob::Host(original) = &leaf.content {
                // A dependency that the user is removing meanwhile is as incomplete in the copy.
                let Some(on_host) = on_host.get_or_init(|| host::open(&original.folder).ok()) else {
                    return Ok(());
                };
                let can_share = original.may_be_linked && self.access.can_share(original.owner, leaf.mode);
                if can_share && rustix::fs::linkat(on_host, name, folder, name, AtFlags::empty()).is_ok() {
                    return Ok(());
                }
                let Ok((original, _)) = open_regular(on_host, name) else { return Ok(()) };
                let mut file = create()?;
                // The file system shares the blocks if it can.
                io::copy(&mut original.into_std(), &mut file)?;
                file
            } else if leaf.content.open_file().is_some_and(|original| self.link(original, folder, name)) {
                return Ok(());
            } else {
                let file = create()?;
                leaf.content.write_to(&file)?;
                file
            };
            self.finish(&file, leaf.mode)?;
            io::Result::Ok(rustix::fs::futimens(file, &times(leaf.modified))?)
        };
        make().or_else(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                rustix::fs::unlinkat(folder, name, AtFlags::empty()).map_err(Into::into).and_then(|()| make())
            }
            _ => Err(error),
        })
    }

    /// Shares a file that never changes, such as a pack of git's. Returns false if it must be copied.
    fn link(&self, original: &File, folder: &File, name: &OsStr) -> bool {
        let path = format!("/proc/self/fd/{}", original.as_raw_fd());
        original.metadata().is_ok_and(|found| self.access.can_share((found.uid(), found.gid()), found.mode()))
            && rustix::fs::linkat(CWD, path, folder, name, AtFlags::SYMLINK_FOLLOW).is_ok()
    }

    fn finish(&self, file: &File, mode: u32) -> io::Result<()> {
        let for_all = if self.access == FileAccess::Readers { (mode >> 6 & 0o5) * 0o11 } else { 0 };
        file.set_permissions(Permissions::from_mode(mode | for_all))?;
        self.owner.map_or(Ok(()), |(user, group)| fchown(file, Some(user), Some(group)))
    }

    /// Removes the folder and waits for that, which a drop does not.
    pub fn remove(self) {
        // The drop tries again, and so does the next daemon.
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl Drop for Materialized {
    fn drop(&mut self) {
        discard(std::mem::take(&mut self.path));
    }
}

/// Removes a folder in the background. If the daemon exits first, the next daemon removes it.
pub fn discard(folder: PathBuf) {
    if folder.exists() {
        let _ = std::thread::Builder::new().spawn(|| fs::remove_dir_all(folder));
    }
}

/// Marks a path of the layers beneath as deleted.
fn whiteout(path: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::fs::mknodat(CWD, path, rustix::fs::FileType::CharacterDevice, Mode::empty(), 0)?);
    #[cfg(not(target_os = "linux"))]
    Err(io::Error::other(format!("only Linux can delete {} in a layer", path.display())))
}

fn times(Timestamp { seconds, nanos }: Timestamp) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanos };
    Timestamps { last_access: time, last_modification: time }
}

/// Runs `work` on each item. This starts its own threads, so that no scan queues behind a copy.
fn in_parallel<T: Sync>(
    items: &[T],
    extra_threads: usize,
    work: impl Fn(&T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let next = AtomicUsize::new(0);
    let run = || std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).try_for_each(&work);
    std::thread::scope(|scope| {
        let extra_threads = Vec::from_iter(
            (0..extra_threads.min(rayon::current_num_threads().min(8) - 1)).map(|_| scope.spawn(run)),
        );
        let joined = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let own = run();
        extra_threads.into_iter().map(joined).fold(own, io::Result::and)
    })
}
