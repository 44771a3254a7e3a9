//! A tree as real files in the state folder, for a sandbox to take or to read. No sandbox has written there.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid};

use super::blob::unstored;
use super::{Differences, Edit, Leaf, Tree};
use crate::api::Result;
use crate::wire::Timestamp;

/// Files for each thread that is worth starting.
const SHARE: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    /// The user and group that a sandbox runs as, on the host.
    Owner(u32, u32),
    /// Whatever user a sandbox has. The state folder keeps the host's other users out.
    Readers,
}

/// Dropped, it is removed, unless a sandbox has taken it away.
pub struct Laid {
    pub path: PathBuf,
    pub audience: Audience,
    pub tree: Tree,
    /// `None` if that is this process's own user.
    owner: Option<(u32, u32)>,
}

impl Laid {
    pub fn new(folder: &Path, audience: Audience) -> Result<Self> {
        let owner = match audience {
            Audience::Owner(user, group) if user != rustix::process::geteuid().as_raw() => {
                Some((user, group))
            }
            _ => None,
        };
        let path = tempfile::tempdir_in(folder).map_err(unstored)?.keep();
        let laid = Self { path, audience, tree: Tree::default(), owner };
        File::open(&laid.path).and_then(|top| laid.finish(&top, 0o755)).map(|()| laid).map_err(unstored)
    }

    /// After an error, it may be called again.
    pub fn update(&mut self, tree: &Tree) -> Result<()> {
        self.write(&self.tree.differences(tree), tree).map_err(unstored)?;
        self.tree = tree.clone();
        Ok(())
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
        in_parallel(&folders, edits.len() / SHARE, |edits| {
            let leaves =
                Vec::from_iter(edits.iter().filter_map(|edit| edit.path.file_name().zip(edit.new.as_ref())));
            let parent = edits[0].path.parent().filter(|_| !leaves.is_empty());
            let folder = parent.map(|parent| File::open(self.path.join(parent))).transpose()?;
            folder.map_or(Ok(()), |folder| {
                leaves.into_iter().try_for_each(|(name, leaf)| self.write_leaf(&folder, name, leaf))
            })
        })?;
        in_parallel(made, made.len() / SHARE, |(path, mode)| {
            let (folder, modified) = (
                File::open(self.path.join(path))?,
                tree.get(path).and_then(|node| Some(node.folder()?.modified)),
            );
            self.finish(&folder, *mode)?;
            Ok(rustix::fs::futimens(folder, &times(modified.unwrap_or_default()))?)
        })
    }

    fn write_leaf(&self, folder: &File, name: &OsStr, leaf: &Leaf) -> io::Result<()> {
        let make = || {
            if leaf.is_link {
                rustix::fs::symlinkat(leaf.target().map_err(io::Error::other)?, folder, name)?;
                if let Some((user, group)) = self.owner {
                    let (user, group) = (Some(Uid::from_raw(user)), Some(Gid::from_raw(group)));
                    rustix::fs::chownat(folder, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
                }
                return Ok(rustix::fs::utimensat(
                    folder,
                    name,
                    &times(leaf.modified),
                    AtFlags::SYMLINK_NOFOLLOW,
                )?);
            }
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::openat(folder, name, flags, Mode::RUSR)?);
            leaf.content.write_to(&file)?;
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

    fn finish(&self, file: &File, mode: u32) -> io::Result<()> {
        let for_all = if self.audience == Audience::Readers { (mode >> 6 & 0o5) * 0o11 } else { 0 };
        file.set_permissions(Permissions::from_mode(mode | for_all))?;
        self.owner.map_or(Ok(()), |(user, group)| fchown(file, Some(user), Some(group)))
    }

    /// It blocks, where a drop does not.
    pub fn remove(self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl Drop for Laid {
    fn drop(&mut self) {
        discard(std::mem::take(&mut self.path));
    }
}

/// In the background. If the daemon leaves first, the next one does it.
pub fn discard(folder: PathBuf) {
    if folder.exists() {
        let _ = std::thread::Builder::new().spawn(|| fs::remove_dir_all(folder));
    }
}

fn times(Timestamp { seconds, nanos }: Timestamp) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanos };
    Timestamps { last_access: time, last_modification: time }
}

/// On threads of its own, so that no scan queues behind a spare.
fn in_parallel<T: Sync>(
    items: &[T],
    helpers: usize,
    work: impl Fn(&T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let next = AtomicUsize::new(0);
    let run = || std::iter::from_fn(|| items.get(next.fetch_add(1, Ordering::Relaxed))).try_for_each(&work);
    std::thread::scope(|scope| {
        let helpers = Vec::from_iter(
            (0..helpers.min(rayon::current_num_threads().min(8) - 1)).map(|_| scope.spawn(run)),
        );
        let joined = |helper: std::thread::ScopedJoinHandle<'_, _>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        let own = run();
        helpers.into_iter().map(joined).fold(own, io::Result::and)
    })
}
