//! The space that a sandbox has used.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, FileType, Mode, Stat};
use rustix::path::Arg;

use super::{Epoch, MAX_DEPTH, names, open_folder};
use crate::wire::ENTRY_COST;

/// A running total of disk use.
#[derive(Default)]
pub struct Usage {
    pub bytes: u64,
    /// Something could not be measured, so `bytes` is too low.
    pub too_deep: bool,
    /// With an epoch, the total leaves out what is older, and what is mounted on the way.
    pub epoch: Option<Epoch>,
    unlocks: bool,
    /// The device and inode of each folder that no walk enters from above.
    stops: HashSet<(u64, u64)>,
    counted: HashSet<u64>,
}

impl Usage {
    /// Keeps every walk from entering these folders from above.
    pub fn stop_at<'a>(&mut self, folders: impl Iterator<Item = &'a PathBuf>) {
        self.stops.extend(folders.flat_map(rustix::fs::lstat).map(|stat| (stat.st_dev, stat.st_ino)));
    }

    /// Sets whether a walk makes an unreadable folder readable for a moment. A guest needs this if it has no more
    /// rights than its commands.
    pub fn unlocking(self, unlocks: bool) -> Self {
        Self { unlocks, ..self }
    }

    /// Adds all that is beneath an open folder.
    pub fn add_folder(&mut self, folder: BorrowedFd<'_>) {
        if let Ok(stat) = rustix::fs::fstat(folder) {
            self.descend(folder, stat.st_dev, 0);
        }
    }

    /// Adds all that is beneath the folder at a path, and returns the folder's device.
    pub fn add_path(&mut self, folder: &Path) -> Option<u64> {
        let stat = rustix::fs::lstat(folder).ok()?;
        let name = folder.as_cow_c_str().ok()?;
        self.enter(CWD, &name, &stat, 0);
        Some(stat.st_dev)
    }

    /// Adds the files on these devices that have no name any more, but that a command holds open.
    pub fn add_deleted_files(&mut self, proc: &OwnedFd, devices: &[u64]) {
        for descriptors in commands(proc).filter_map(|(_, process)| open_folder(process, "fd").ok()) {
            for name in names(&descriptors) {
                if let Ok(stat) = rustix::fs::statat(&descriptors, name, AtFlags::empty())
                    && stat.st_nlink == 0
                    && devices.contains(&stat.st_dev)
                {
                    self.add_file(&stat);
                }
            }
        }
    }

    fn add_file(&mut self, stat: &Stat) {
        if stat.st_nlink == 1 || self.counted.insert(stat.st_ino) {
            self.bytes += (stat.st_blocks.cast_unsigned() * 512).max(ENTRY_COST);
        }
    }

    fn descend(&mut self, folder: BorrowedFd<'_>, device: u64, depth: usize) {
        for name in names(folder) {
            let Ok(stat) = rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            let changed = (stat.st_ctime, stat.st_ctime_nsec.try_into().unwrap_or_default());
            if self.epoch.is_none_or(|epoch| epoch.is_new(changed)) {
                self.add_file(&stat);
            }
            let is_skipped = |epoch: Epoch| stat.st_dev != device || !epoch.may_hold_new(changed);
            if FileType::from_raw_mode(stat.st_mode) != FileType::Directory
                || self.epoch.is_some_and(is_skipped)
                || self.stops.contains(&(stat.st_dev, stat.st_ino))
            {
                continue;
            }
            if depth == MAX_DEPTH {
                self.too_deep = true;
            } else {
                self.enter(folder, name.as_c_str(), &stat, depth + 1);
            }
        }
    }

    fn enter(&mut self, parent: BorrowedFd<'_>, name: &CStr, stat: &Stat, depth: usize) {
        let unlocked = stat.st_mode | 0o500;
        let needed = Access::READ_OK | Access::EXEC_OK;
        let set_mode = |mode| rustix::fs::chmodat(parent, name, Mode::from_raw_mode(mode), AtFlags::empty());
        let is_unlocked = self.unlocks
            && stat.st_mode != unlocked
            && rustix::fs::accessat(parent, name, needed, AtFlags::EACCESS).is_err()
            && set_mode(unlocked).is_ok();
        if let Ok(folder) = open_folder(parent, name) {
            self.descend(folder.as_fd(), stat.st_dev, depth);
        }
        // A command may have set another mode meanwhile, or removed the folder.
        if is_unlocked
            && rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|now| now.st_mode == unlocked)
        {
            let _ = set_mode(stat.st_mode);
        }
    }
}

/// Lists the name and folder of each process in a sandbox's /proc, except for the guest.
pub fn commands(proc: &OwnedFd) -> impl Iterator<Item = (CString, OwnedFd)> {
    names(proc)
        .filter(|name| name.as_bytes() != b"1" && name.as_bytes().iter().all(u8::is_ascii_digit))
        .filter_map(move |name| open_folder(proc, &name).ok().map(|process| (name, process)))
}
