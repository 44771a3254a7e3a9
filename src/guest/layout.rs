//! Where this sandbox writes, and how to tell that from its template.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use super::shared::SharedFiles;
use crate::confine::powers::Power;
use crate::disk::{Epoch, Usage};
use crate::wire::{Area, WORKDIR};

pub struct Layout {
    /// The folders that hold all that the sandbox can write. No walk of one enters another mount.
    pub writable: Vec<PathBuf>,
    /// `None` if those folders began empty.
    pub epoch: Option<Epoch>,
    /// The workspace is on another file system, and may be older than the image.
    pub has_volume: bool,
    home: PathBuf,
    /// Commands can mount nothing, so this stays true.
    mounts: HashSet<PathBuf>,
    /// If all that is written goes to a file system of the sandbox's own: how much that used at first.
    own_disk: Option<u64>,
    /// Where the host's files go into the workspace. It differs from [`WORKDIR`] if that is sealed.
    hatch: PathBuf,
    /// Set if one user owns the image and all that the sandbox writes.
    sole_owner: Option<u32>,
    pub grafts: Grafts,
    pub shared: SharedFiles,
    /// The folders behind the writable ones, without any lower layer. Only the embedded runtime has these.
    pub written: Vec<OwnedFd>,
}

/// What a `/` that the agent has made has in place of the image's entries.
#[derive(Default)]
pub struct Grafts {
    /// They hold the image's own files, but are mount points, and so cannot be removed.
    pub bound: Vec<PathBuf>,
    /// With their targets.
    pub links: HashMap<PathBuf, PathBuf>,
}

impl Grafts {
    /// Such a link is new, yet no work of the sandbox's.
    pub fn is_untouched_link(&self, path: &Path) -> bool {
        self.links.get(path).is_some_and(|target| fs::read_link(path).is_ok_and(|found| found == *target))
    }

    pub fn is_bound(&self, path: &Path) -> bool {
        self.bound.iter().any(|bound| bound == path)
    }
}

/// When a file last changed in any way.
pub fn change_time(metadata: &fs::Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

impl Layout {
    pub fn new(writable: Vec<PathBuf>, start: Option<(i64, i64)>, home: &Path) -> io::Result<Self> {
        const OVERLAY: rustix::fs::FsWord = 0x794c_7630;
        let is_overlay = rustix::fs::statfs("/")?.f_type == OVERLAY;
        let places = mount_points()?.into_iter().chain([super::furnish::RESOLVER.into()]);
        let mounts = places.filter(|place| !writable.contains(place)).collect();
        let epoch = start.map(|start| Epoch { start, is_overlay });
        let own_disk = is_gvisors_file_system().then_some(0);
        Ok(Self {
            writable,
            epoch,
            has_volume: false,
            home: home.canonicalize()?,
            mounts,
            own_disk,
            hatch: WORKDIR.into(),
            sole_owner: None,
            grafts: Grafts::default(),
            shared: SharedFiles::default(),
            written: Vec::new(),
        })
    }

    pub fn on_own_disk(self) -> Self {
        Self { own_disk: disk_usage("/").ok(), ..self }
    }

    /// `hatch` leads to the workspace by way of the agent's descriptors or its working folder, which no command can follow.
    pub fn with_hatch(self, hatch: PathBuf) -> Self {
        Self { hatch, ..self }
    }

    pub fn with_grafts(mut self, grafts: Grafts) -> Self {
        self.mounts.retain(|mount| !grafts.bound.contains(mount));
        Self { grafts, ..self }
    }

    /// For when the runtime has mounted the workspace.
    pub fn with_volume(mut self) -> Self {
        self.writable.extend(self.mounts.take(Path::new(WORKDIR)));
        Self { has_volume: true, ..self }
    }

    pub fn with_one_owner(self) -> Self {
        Self { sole_owner: Some(rustix::process::geteuid().as_raw()), ..self }
    }

    /// Whether it is another's than that owner's, and so was put there by the runtime, and cannot be changed.
    pub fn is_foreign(&self, path: &Path) -> bool {
        let is_anothers = |owner| fs::symlink_metadata(path).is_ok_and(|found| found.uid() != owner);
        self.sole_owner.is_some_and(|owner| !path.starts_with(WORKDIR) && is_anothers(owner))
    }

    /// An engine mounts this one file, yet it is the sandbox's own to change.
    pub fn is_own_hosts(&self, path: &Path) -> bool {
        path == Path::new(super::furnish::HOSTS) && !self.is_foreign(path)
    }

    /// Whether a path that a caller names might go through the hatch.
    pub fn may_use_hatch(&self, path: &Path) -> bool {
        let (flags, how) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_MAGICLINKS);
        self.hatch != Path::new(WORKDIR)
            && rustix::fs::openat2(CWD, path, flags, Mode::empty(), how).err()
                == Some(rustix::io::Errno::LOOP)
    }

    /// Where the host writes an area.
    pub fn entrance_to(&self, area: Area) -> &Path {
        if area == Area::Workspace { &self.hatch } else { self.folder_of(area) }
    }

    /// Whether the runtime mounted or wrote something of its own there.
    pub fn is_mount(&self, path: &Path) -> bool {
        self.mounts.contains(path)
    }

    /// Whether the path lies in such a mount, and not in a writable folder that is mounted within that.
    pub fn is_in_mount(&self, path: &Path) -> bool {
        let is_writable = |above: &Path| self.writable.iter().any(|top| top == above);
        path.ancestors().take_while(|above| !is_writable(above)).any(|above| self.is_mount(above))
    }

    /// Whether any mount is there or beneath.
    pub fn holds_mount(&self, path: &Path) -> bool {
        self.mounts.iter().chain(&self.writable).any(|mount| mount.starts_with(path))
    }

    fn folder_of(&self, area: Area) -> &Path {
        match area {
            Area::Workspace => Path::new(WORKDIR),
            Area::Home => &self.home,
            Area::System => Path::new("/"),
        }
    }

    /// The area of an absolute path, and the rest of that path.
    pub fn place_of<'a>(&self, path: &'a Path) -> (Area, &'a Path) {
        let within = |area| Some((area, path.strip_prefix(self.folder_of(area)).ok()?));
        [Area::Workspace, Area::Home, Area::System]
            .into_iter()
            .find_map(within)
            .unwrap_or((Area::System, path))
    }

    pub fn expand(&self, path: &str) -> PathBuf {
        match path.strip_prefix('~') {
            Some(rest) => self.home.join(rest.trim_start_matches('/')),
            None => path.into(),
        }
    }

    /// Whether a write through a new mapping moves a file's change time. Under gVisor and in memory it does not.
    pub fn dates_every_write(&self) -> bool {
        const TMPFS: rustix::fs::FsWord = 0x0102_1994;
        let is_on_disk =
            |folder: &PathBuf| rustix::fs::statfs(folder).is_ok_and(|found| found.f_type != TMPFS);
        !is_gvisors_file_system()
            && !Path::new("/proc/sentry-meminfo").exists()
            && self.writable.iter().all(is_on_disk)
    }

    pub fn usage(&self) -> Usage {
        if !self.written.is_empty() {
            return self.measure_written();
        }
        let (own, volume) = self.writable.split_at(self.writable.len() - usize::from(self.has_volume));
        let mut usage = self.measure(volume, None);
        if let Some((at_first, now)) =
            self.own_disk.and_then(|at_first| Some((at_first, disk_usage("/").ok()?)))
        {
            usage.bytes += now.saturating_sub(at_first);
        } else {
            let Usage { bytes, too_deep, .. } = self.measure(own, self.epoch);
            usage.bytes += bytes;
            usage.too_deep |= too_deep;
        }
        usage
    }

    fn measure_written(&self) -> Usage {
        let (_power, mut usage) = (Power::raise(), Usage::default());
        self.written.iter().for_each(|folder| usage.add_folder(folder.as_fd()));
        let devices =
            Vec::from_iter(self.writable.iter().flat_map(rustix::fs::lstat).map(|stat| stat.st_dev));
        add_deleted_files(&mut usage, &devices);
        usage
    }

    fn measure(&self, paths: &[PathBuf], epoch: Option<Epoch>) -> Usage {
        let _power = Power::raise();
        let mut usage = Usage::default().unlocking(self.sole_owner.is_some());
        // The workspace under its other name may be mounted in a folder that is measured.
        let inner = self.mounts.iter().chain(&self.writable).filter(|_| epoch.is_none());
        usage.stop_at(inner.filter(|mount| paths.iter().any(|top| mount.starts_with(top))));
        usage.epoch = epoch;
        let devices = Vec::from_iter(paths.iter().filter_map(|path| usage.add_path(path)));
        add_deleted_files(&mut usage, &devices);
        usage
    }
}

fn add_deleted_files(usage: &mut Usage, devices: &[u64]) {
    if !devices.is_empty()
        && let Ok(proc) = File::open("/proc")
    {
        usage.add_deleted_files(&proc.into(), devices);
    }
}

/// gVisor keeps what is written in a file system of its own, which has an absurd size and an exact count
/// of its use. A walk would do worse there, since it reports sparse files at their full length.
fn is_gvisors_file_system() -> bool {
    rustix::fs::statvfs("/").is_ok_and(|status| status.f_blocks.saturating_mul(status.f_frsize) > 1 << 62)
}

/// Of the whole file system that has this path.
pub fn disk_usage(path: &str) -> io::Result<u64> {
    let status = rustix::fs::statvfs(path)?;
    Ok(status.f_blocks.saturating_sub(status.f_bfree).saturating_mul(status.f_frsize))
}

pub fn mount_points() -> io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let lines = table.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(|line| line.split(|&byte| byte == b' ').nth(4)).map(unescape).collect())
}

/// The mount table writes a space as `\040`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let octal = rest.get(..3).and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        let (byte, taken) = octal.filter(|_| first == b'\\').map_or((first, 0), |byte| (byte, 3));
        path.push(byte);
        field = &rest[taken..];
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_may_hold_a_space() {
        assert_eq!(unescape(br"/my\040sdk/101\134"), Path::new(r"/my sdk/101\"));
    }
}
