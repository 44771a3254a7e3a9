//! Tracks which host folders have changed, as the kernel tells it.
//!
//! An event is queued before the write that caused it returns, so reading the queue misses no finished edit.
//! Where that does not hold, on macOS and on network file systems, every folder counts as changed.
//! A folder's watch misses a write through a hard link in another folder, so files have watches of their own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

#[cfg(target_os = "linux")]
pub use self::linux::Watcher;

/// The folders to list again.
#[derive(Default)]
pub struct Stale {
    pub is_all: bool,
    pub folders: BTreeSet<PathBuf>,
}

impl Stale {
    /// Returns whether this folder, or any folder beneath it, is stale.
    pub fn reaches(&self, folder: &Path) -> bool {
        self.is_all
            || self.folders.range(folder.to_owned()..).next().is_some_and(|next| next.starts_with(folder))
    }
}

#[cfg(not(target_os = "linux"))]
pub struct Watcher;

#[cfg(not(target_os = "linux"))]
impl Watcher {
    pub fn new() -> Self {
        Self
    }

    pub fn with_folder_limit() -> Self {
        Self
    }

    pub fn add(&self, _: &cap_std::fs::Dir, _: &Path) {}

    pub fn add_file(&self, _: &cap_std::fs::Dir, _: &std::ffi::OsStr, _: &Path) {}

    pub fn drain(&self, stale: &mut Stale) {
        stale.is_all = true;
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::HashMap;
    use std::ffi::OsStr;
    use std::mem::MaybeUninit;
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::os::unix::ffi::OsStrExt;
    use std::path::{Path, PathBuf};
    use std::sync::Mutex;

    use cap_std::fs::MetadataExt;
    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

    use super::Stale;
    use crate::util::lock;

    /// ext4, XFS, Btrfs, tmpfs, F2FS, ZFS, bcachefs, overlay and eCryptfs, which no other machine writes.
    #[rustfmt::skip]
    const LOCAL: [u32; 9] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, 0x794c_7630, 0xf15f];

    /// An inotify queue. It is closed once any folder could not be watched, which gives the user's other programs the
    /// watches back.
    pub struct Watcher {
        watches: Mutex<Option<Watches>>,
        max_folders: usize,
        /// Beyond this many, only files that already have another link are watched.
        max_files: usize,
    }

    struct Watches {
        queue: OwnedFd,
        folders: HashMap<i32, PathBuf>,
        /// The folders that each file has been seen in.
        files: HashMap<i32, Vec<PathBuf>>,
    }

    /// Returns how many watches the user may have, in all programs.
    fn allowed() -> usize {
        let allowed = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        allowed.trim().parse().unwrap_or(0)
    }

    impl Watcher {
        pub fn new() -> Self {
            let queue = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok();
            let watches =
                queue.map(|queue| Watches { queue, folders: HashMap::new(), files: HashMap::new() });
            Self { watches: Mutex::new(watches), max_folders: usize::MAX, max_files: allowed() / 8 }
        }

        /// Returns a watcher that takes at most a quarter of the watches that the user may have.
        pub fn with_folder_limit() -> Self {
            Self { max_folders: allowed() / 4, ..Self::new() }
        }

        /// Watches a file. Call this before reading the file. `path` is the path of its folder.
        pub fn add_file(&self, folder: &cap_std::fs::Dir, name: &OsStr, path: &Path) {
            let has_room = lock(&self.watches).as_ref().map(|watches| watches.files.len() < self.max_files);
            let has_other_link = || folder.symlink_metadata(name).is_ok_and(|found| found.nlink() > 1);
            if !has_room.is_some_and(|has_room| has_room || has_other_link()) {
                return;
            }
            let file = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
            let events = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE;
            let mut watches = lock(&self.watches);
            let Some(Watches { queue, files, .. }) = &mut *watches else { return };
            match inotify::add_watch(&*queue, file, events | WatchFlags::DONT_FOLLOW | WatchFlags::MASK_ADD) {
                Ok(watch) => {
                    let folders = files.entry(watch).or_default();
                    if !folders.iter().any(|known| known == path) {
                        folders.push(path.into());
                    }
                }
                Err(rustix::io::Errno::NOSPC) => *watches = None,
                // The file is gone or unreadable, as opening it will show.
                Err(_) => {}
            }
        }

        /// Watches a folder. Call this before listing the folder.
        pub fn add(&self, folder: &cap_std::fs::Dir, path: &Path) {
            let is_local =
                rustix::fs::fstatfs(folder).is_ok_and(|found| LOCAL.map(Into::into).contains(&found.f_type));
            let events =
                WatchFlags::ALL_EVENTS - WatchFlags::ACCESS - WatchFlags::OPEN - WatchFlags::CLOSE_NOWRITE;
            let mut watches = lock(&self.watches);
            let Some(Watches { queue, folders, .. }) = &mut *watches else { return };
            match inotify::add_watch(&*queue, format!("/proc/self/fd/{}", folder.as_raw_fd()), events) {
                Ok(watch) if is_local && folders.len() < self.max_folders => {
                    drop(folders.insert(watch, path.into()))
                }
                _ => *watches = None,
            }
        }

        pub fn drain(&self, stale: &mut Stale) {
            let mut watches = lock(&self.watches);
            let Some(Watches { queue, folders, files }) = &mut *watches else { return stale.is_all = true };
            let mut buffer = [MaybeUninit::uninit(); 8192];
            let mut reader = inotify::Reader::new(&*queue, &mut buffer);
            // A program that never stops writing must not hold this up.
            for _ in 0..1 << 16 {
                let event = match reader.next() {
                    Ok(event) => event,
                    Err(error) => return stale.is_all |= error != rustix::io::Errno::AGAIN,
                };
                stale.is_all |= event.events().intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT);
                stale.folders.extend(files.get(&event.wd()).into_iter().flatten().cloned());
                if let Some(folder) = folders.get(&event.wd()) {
                    let inner = event.file_name().filter(|_| event.events().contains(ReadFlags::ISDIR));
                    stale.folders.insert(
                        inner.map_or(folder.clone(), |name| folder.join(OsStr::from_bytes(name.to_bytes()))),
                    );
                }
                if event.events().contains(ReadFlags::IGNORED) {
                    folders.remove(&event.wd());
                    files.remove(&event.wd());
                }
            }
            stale.is_all = true;
        }
    }
}
