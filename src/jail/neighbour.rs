//! Mounts files of a running sandbox into a new one, which runs a container for it.
//!
//! A path is resolved in the running sandbox's own mount namespace, as its user, so it leads only to what that sandbox sees.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::DupFlags;
use rustix::mount::{MountAttrFlags, OpenTreeFlags};
use rustix::process::{Gid, Pid, PidfdFlags, Uid, WaitOptions};
use rustix::thread::ThreadNameSpaceType;
use serde::{Deserialize, Serialize};

use super::mount::attach;
use super::mount_point::{self, path_of};
use crate::sys;
use crate::wire::{SPOOL_FOLDER, SetupError, Step};

/// A running sandbox, whose cgroups the new one joins.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Neighbour {
    /// Its PID 1, as the host numbers it.
    pub pid: i32,
    /// Its user and group, as it numbers them.
    pub ids: (u32, u32),
    /// The new sandbox's host name.
    pub hostname: String,
    pub binds: Vec<Bind>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_read_only: bool,
    /// If the source is empty, it first gets what the image has at the target.
    pub is_filled: bool,
}

impl Neighbour {
    /// Returns a detached mount for each bind.
    pub fn detach_all(&self) -> io::Result<Vec<OwnedFd>> {
        if self.binds.is_empty() {
            return Ok(Vec::new());
        }
        let placeholder = |_| File::open("/dev/null").map(OwnedFd::from);
        let mut trees = self.binds.iter().map(placeholder).collect::<io::Result<Vec<_>>>()?;
        let (mut report, mut failure) = io::pipe()?;
        // There is no way back from a user namespace, so a child enters it. The two share their descriptors.
        let Some(child) = sys::fork_into(libc::CLONE_FILES, None)? else {
            let detached = self.detach_onto(&mut trees).inspect_err(|error| drop(write!(failure, "{error}")));
            std::process::exit(detached.is_err().into());
        };
        let status = rustix::process::waitpid(Some(child), WaitOptions::empty())?;
        drop(failure);
        let mut cause = String::new();
        report.read_to_string(&mut cause)?;
        if status.and_then(|(_, end)| end.exit_status()) == Some(0) {
            Ok(trees)
        } else {
            Err(io::Error::other(cause))
        }
    }

    /// Mounts the detached trees, and returns where they are. The files there are not the new sandbox's to capture or replace.
    pub fn attach_all(&self, trees: Vec<OwnedFd>) -> Result<Vec<PathBuf>, SetupError> {
        let mut places = Vec::new();
        for (bind, tree) in self.binds.iter().zip(trees) {
            let attach_bind = || {
                // The running sandbox has a spool folder too, with another authority.
                let hides_spool = Path::new(SPOOL_FOLDER).parent() == Some(&bind.target);
                let spool = hides_spool.then(detach_spool).transpose()?;
                bind.attach(tree)?;
                spool.map_or(Ok(()), |spool| attach(spool, SPOOL_FOLDER.as_ref()))?;
                bind.target.canonicalize()
            };
            places.push(attach_bind().step(format_args!("mount {}", bind.target.display()))?);
        }
        Ok(places)
    }

    fn detach_onto(&self, trees: &mut [OwnedFd]) -> io::Result<()> {
        let init = rustix::process::pidfd_open(
            Pid::from_raw(self.pid).ok_or(io::ErrorKind::NotFound)?,
            PidfdFlags::empty(),
        )?;
        if rustix::process::geteuid().is_root() {
            rustix::thread::set_thread_groups(&[])?;
        }
        rustix::thread::move_into_thread_name_spaces(
            init.as_fd(),
            ThreadNameSpaceType::USER | ThreadNameSpaceType::MOUNT,
        )?;
        drop(init);
        let (user, group) = (Uid::from_raw(self.ids.0), Gid::from_raw(self.ids.1));
        rustix::thread::set_thread_res_gid(group, group, group)?;
        rustix::thread::set_thread_res_uid(user, user, user)?;
        for (Bind { source, .. }, place) in self.binds.iter().zip(trees) {
            let failed =
                |error| io::Error::other(format!("{}: {}", source.display(), io::Error::from(error)));
            // The guest's descriptors lead to folders of the host's.
            let found = rustix::fs::openat2(
                CWD,
                source,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::NO_MAGICLINKS,
            );
            let flags =
                OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH;
            let tree = found.and_then(|found| rustix::mount::open_tree(found, "", flags)).map_err(failed)?;
            rustix::io::dup3(tree, place, DupFlags::CLOEXEC)?;
        }
        Ok(())
    }
}

impl Bind {
    /// Mounts the detached tree. The new root must be `/` already, so that no link of the image's leads anywhere else.
    fn attach(&self, tree: OwnedFd) -> io::Result<()> {
        if let Ok(of_image) = mount_point::existing(&self.target).map(File::from)
            && self.is_filled
            && is_images(&of_image)?
            && fs::read_dir(path_of(&tree))?.next().is_none()
        {
            copy_contents(&path_of(&of_image), &tree)?;
        }
        if self.is_read_only {
            sys::restrict_mount(
                tree.as_fd(),
                MountAttrFlags::MOUNT_ATTR_RDONLY.bits(),
                sys::MountScope::Recursive,
            )?;
        }
        attach(tree, &self.target)
    }
}

fn detach_spool() -> io::Result<OwnedFd> {
    fs::create_dir_all(SPOOL_FOLDER)?;
    Ok(rustix::mount::open_tree(
        CWD,
        SPOOL_FOLDER,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?)
}

/// Returns whether this is a folder of the image's, which nothing can change while it is read.
fn is_images(found: &File) -> io::Result<bool> {
    let found = found.metadata()?;
    Ok(found.is_dir() && found.dev() == fs::metadata("/")?.dev())
}

/// The running sandbox may put links into `to` meanwhile, and this process still has descriptors of the host's. So no link is followed.
fn copy_contents(from: &Path, to: &OwnedFd) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, new) = (entry.file_type()?, path_of(to).join(entry.file_name()));
        if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, new)?;
        } else if kind.is_dir() && is_images(&File::open(entry.path())?)? {
            fs::create_dir(&new)?;
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            copy_contents(&entry.path(), &rustix::fs::open(new, flags, Mode::empty())?)?;
        } else if kind.is_file() {
            let mut copy = File::create_new(new)?;
            io::copy(&mut File::open(entry.path())?, &mut copy)?;
            copy.set_permissions(entry.metadata()?.permissions())?;
        }
    }
    fs::set_permissions(path_of(to), fs::metadata(from)?.permissions())
}
