//! Making the renames work that the kernel would refuse only because of how the sandbox is mounted.
//!
//! An overlay that is mounted without privileges cannot rename a folder of its lower layers. A seccomp filter
//! therefore holds each rename while this thread copies such a folder up, and then lets the call go on. The
//! workspace is also mounted under two names, so a rename from one to the other is made here, under one name.
//!
//! This is a convenience, and not a security boundary. The thread has the rights that commands have, and follows no
//! magic link.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Stat, Timespec, Timestamps,
};
use rustix::io::{Errno, Result};

use crate::disk;
use crate::sys::notify::{self, Call, rename_unsupervised};
use crate::wire::WORKDIR;

/// The deepest folder that is copied up. It bounds the stack and the open descriptors.
const MAX_DEPTH: usize = 256;

/// Starts the thread that answers `listener`. `workdir` is the workspace's other name, if it has one.
pub fn supervise(listener: OwnedFd, workdir: Option<PathBuf>) -> io::Result<()> {
    let serve = move || {
        notify::prepare_thread(listener.as_fd());
        loop {
            match notify::receive(listener.as_fd()) {
                Ok(call) => {
                    let outcome = Rename::of(&call).and_then(|rename| rename.assist(workdir.as_deref()));
                    notify::answer(listener.as_fd(), &call, outcome);
                }
                // The caller was interrupted or killed.
                Err(Errno::NOENT | Errno::INTR) => {}
                Err(_) => return,
            }
        }
    };
    std::thread::Builder::new().spawn(serve).map(drop)
}

/// One side of a rename.
struct Entry {
    parent: OwnedFd,
    name: CString,
}

struct Rename {
    from: Entry,
    to: Entry,
    flags: RenameFlags,
}

impl Entry {
    /// Finds the path that a call names by a folder's descriptor and an address in the caller's memory.
    fn of(call: &Call, folder: u64, address: u64) -> Option<Self> {
        let text = call.read_path(address)?;
        let path = Path::new(OsStr::from_bytes(text.to_bytes()));
        let start = match folder & u64::from(u32::MAX) {
            _ if path.is_absolute() => "/".into(),
            number if number == u64::from(libc::AT_FDCWD.cast_unsigned()) => {
                format!("/proc/{}/cwd", call.pid)
            }
            number => format!("/proc/{}/fd/{number}", call.pid),
        };
        let start = rustix::fs::open(start, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let parent = open_path(start, &Path::new(".").join(path.parent()?)).ok()?;
        Some(Self { parent, name: CString::new(path.file_name()?.as_bytes()).ok()? })
    }

    fn stat(&self) -> Result<Stat> {
        rustix::fs::statat(&self.parent, &self.name, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn parent_path(&self) -> Option<PathBuf> {
        std::fs::read_link(format!("/proc/self/fd/{}", self.parent.as_raw_fd())).ok()
    }

    /// Makes the overlay keep this entry wholly in its upper layer, if it is a folder.
    fn make_movable(&self) -> Result<()> {
        if !self.stat().is_ok_and(|found| is_folder(&found)) {
            return Ok(());
        }
        let Self { parent, name } = self;
        let spare = c".fumehood-rename";
        // Only trying tells whether the folder has a part in a lower layer.
        match rename_unsupervised(parent, name, parent, spare, RenameFlags::NOREPLACE) {
            Err(Errno::XDEV) => {
                copy_up(parent, name, 0)?;
                move_folder(parent, name, parent, spare)?;
            }
            Ok(()) => {}
            // The caller's own rename will meet the same cause.
            Err(_) => return Ok(()),
        }
        rename_unsupervised(parent, spare, parent, name, RenameFlags::NOREPLACE)
    }
}

impl Rename {
    /// Reads a held call's arguments. Returns `None` for a call that the kernel will refuse, or that cannot be read.
    fn of(call: &Call) -> Option<Self> {
        let working_folder = libc::AT_FDCWD.cast_unsigned().into();
        let [from_folder, from, to_folder, to, flags] = match call.arguments {
            [a, b, c, d, flags, _] if call.number == libc::SYS_renameat2 => [a, b, c, d, flags],
            [a, b, c, d, ..] if call.number == notify::RENAMEAT => [a, b, c, d, 0],
            [from, to, ..] => [working_folder, from, working_folder, to, 0],
        };
        Some(Self {
            from: Entry::of(call, from_folder, from)?,
            to: Entry::of(call, to_folder, to)?,
            flags: RenameFlags::from_bits((flags & u64::from(u32::MAX)).try_into().ok()?)?,
        })
    }

    /// Returns the call's outcome, or `None` if the kernel is to carry the call out.
    fn assist(&self, workdir: Option<&Path>) -> Option<Result<()>> {
        let Self { from, to, flags } = self;
        let mount_of = |entry: &Entry| {
            let found =
                rustix::fs::statx(&entry.parent, c"", AtFlags::EMPTY_PATH, rustix::fs::StatxFlags::MNT_ID);
            found.ok().map(|found| found.stx_mnt_id)
        };
        let under_one_name = if mount_of(from)? == mount_of(to)? {
            None
        } else {
            Some((parent_in_workspace(from, workdir?)?, parent_in_workspace(to, workdir?)?))
        };
        let moved = [Some(from), flags.contains(RenameFlags::EXCHANGE).then_some(to)];
        if let Err(error) = moved.into_iter().flatten().try_for_each(Entry::make_movable) {
            return Some(Err(error));
        }
        let (from_parent, to_parent) = under_one_name?;
        Some(rename_unsupervised(&from_parent, &from.name, &to_parent, &to.name, *flags))
    }
}

fn open_path(start: impl AsFd, path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
}

/// Opens an entry's parent through [`WORKDIR`], if it lies in the workspace.
fn parent_in_workspace(entry: &Entry, workdir: &Path) -> Option<OwnedFd> {
    let path = entry.parent_path()?;
    let rest = path.strip_prefix(workdir).or_else(|_| path.strip_prefix(WORKDIR)).ok()?;
    open_path(CWD, &Path::new(WORKDIR).join(rest)).ok()
}

fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

fn times_of(stat: &Stat) -> Timestamps {
    let time = |tv_sec, nanos: u64| Timespec { tv_sec, tv_nsec: nanos.cast_signed() };
    Timestamps {
        last_access: time(stat.st_atime, stat.st_atime_nsec),
        last_modification: time(stat.st_mtime, stat.st_mtime_nsec),
    }
}

/// Copies all of an entry to the upper layer, in place. If the disk fills, nothing has moved yet.
fn copy_up(parent: &OwnedFd, name: &CStr, depth: usize) -> Result<()> {
    let stat = rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
    rustix::fs::utimensat(parent, name, &times_of(&stat), AtFlags::SYMLINK_NOFOLLOW)?;
    if !is_folder(&stat) {
        return Ok(());
    } else if depth == MAX_DEPTH {
        return Err(Errno::XDEV);
    }
    let folder = disk::open_folder(parent, name)?;
    Vec::from_iter(disk::names(&folder)).iter().try_for_each(|child| copy_up(&folder, child, depth + 1))
}

/// Moves what a folder holds into a new folder, and removes the old one. After an error, all is moved back.
fn move_folder(from_parent: &OwnedFd, from: &CStr, to_parent: &OwnedFd, to: &CStr) -> Result<()> {
    let old = disk::open_folder(from_parent, from)?;
    let stat = rustix::fs::fstat(&old)?;
    let mode = Mode::from_raw_mode(stat.st_mode);
    rustix::fs::mkdirat(to_parent, to, Mode::RWXU)?;
    let new = disk::open_folder(to_parent, to)?;
    let moved = rustix::fs::fchmod(&old, mode | Mode::RWXU)
        .and_then(|()| move_children(&old, &new))
        .and_then(|()| rustix::fs::unlinkat(from_parent, from, AtFlags::REMOVEDIR));
    if moved.is_err() {
        move_children(&new, &old)?;
        rustix::fs::unlinkat(to_parent, to, AtFlags::REMOVEDIR)?;
        return rustix::fs::fchmod(&old, mode).and(moved);
    }
    rustix::fs::fchmod(&new, mode)?;
    rustix::fs::futimens(&new, &times_of(&stat))
}

fn move_children(from: &OwnedFd, to: &OwnedFd) -> Result<()> {
    Vec::from_iter(disk::names(from)).iter().try_for_each(|child| {
        match rename_unsupervised(from, child, to, child, RenameFlags::NOREPLACE) {
            // A folder that is not writable cannot get a new parent either.
            Err(Errno::XDEV | Errno::ACCESS) => move_folder(from, child, to, child),
            moved => moved,
        }
    })
}
