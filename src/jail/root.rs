//! The sandbox's file system: an empty root or an image, and only what the plan adds to it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::{CWD, FileType};
use rustix::mount::{
    MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::{Mount, Overlay, Root};
use crate::sys;
use crate::wire::{SetupError, Step, WORKDIR};

/// Where the new root is put together. Any folder does: this mount namespace is private.
const STAGE: &str = "/tmp";
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
    ("dev/ptmx", "pts/ptmx"),
];
/// What a fresh /proc would still tell about the host and its user, or let a real root do to it.
const HIDDEN_IN_PROC: [&str; 4] = ["proc/cmdline", "proc/keys", "proc/key-users", "proc/sysrq-trigger"];
/// An image's root is writable, so these get a small file system of their own, which is then sealed.
const OWN_FOLDERS: [&str; 2] = ["dev", "sys"];

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Detached copies of all that comes from the host, already restricted, in the plan's order.
pub struct Sources {
    mounts: std::vec::IntoIter<OwnedFd>,
    devices: Vec<OwnedFd>,
    shared: Option<OwnedFd>,
    /// The root's comes first.
    overlays: std::vec::IntoIter<OpenOverlay>,
}

struct OpenOverlay {
    /// Its work folder, its upper folder, and its layers from the top down.
    folders: Vec<File>,
    is_durable: bool,
}

impl OpenOverlay {
    fn of(Overlay { layers, upper, work, is_durable }: &Overlay) -> io::Result<Self> {
        let folders = [work, upper].into_iter().chain(layers.iter().rev()).map(File::open);
        Ok(Self { folders: folders.collect::<io::Result<_>>()?, is_durable: *is_durable })
    }

    /// Descriptors keep the options short and free of commas.
    fn mount(&self, at: &Path) -> io::Result<()> {
        let paths =
            Vec::from_iter(self.folders.iter().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd())));
        let [work, upper, layers @ ..] = &paths[..] else { return Err(io::ErrorKind::InvalidInput.into()) };
        let volatile = if self.is_durable { "" } else { "volatile," };
        let options =
            format!("userxattr,{volatile}workdir={work},upperdir={upper},lowerdir={}", layers.join(":"));
        fs::create_dir_all(at)?;
        Ok(rustix::mount::mount("overlay", at, "overlay", INERT, CString::new(options)?.as_c_str())?)
    }
}

impl Sources {
    pub fn open(plan: &Root, lent: Option<OwnedFd>) -> Result<Self, SetupError> {
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .step("make mounts private")?;
        let inert = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY;
        let sources = plan.mounts.iter().filter_map(|mount| match mount {
            Mount::ReadOnly { host, .. } => Some(detach(host, inert | read_only)),
            Mount::Writable { host, .. } => Some(detach(host, inert)),
            Mount::Layered { .. } | Mount::Hide { .. } | Mount::Link { .. } | Mount::File { .. } => None,
        });
        let layered = plan.mounts.iter().filter_map(|mount| match mount {
            Mount::Layered { overlay, .. } => Some(overlay),
            _ => None,
        });
        let overlays =
            plan.overlay.iter().chain(layered).map(OpenOverlay::of).collect::<io::Result<Vec<_>>>();
        let shared =
            plan.shared.as_ref().map(|shared| lent.map_or_else(|| detach(&shared.folder, inert), Ok));
        Ok(Self {
            shared: shared.transpose()?,
            overlays: overlays.step("open the layers")?.into_iter(),
            mounts: sources.collect::<Result<Vec<_>, _>>()?.into_iter(),
            // A device can be written through a read-only mount; its times and mode cannot.
            devices: DEVICES
                .iter()
                .map(|device| detach(device.as_ref(), read_only))
                .collect::<Result<_, _>>()?,
        })
    }
}

pub fn detach(host: &Path, attributes: MountAttrFlags) -> Result<OwnedFd, SetupError> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(CWD, host, flags).step(format_args!("open {}", host.display()))?;
    sys::restrict_mount(tree.as_fd(), attributes.bits(), true)
        .step(format_args!("restrict {}", host.display()))?;
    Ok(tree)
}

/// `for_root` says that commands may run as root.
pub fn build(plan: &Root, for_root: bool, mut sources: Sources) -> Result<(), SetupError> {
    let overlay = plan.overlay.as_ref().and_then(|_| sources.overlays.next());
    match &overlay {
        Some(overlay) => overlay.mount(STAGE.as_ref()).step("mount the image")?,
        None => mount_tmpfs(STAGE).step("mount the root")?,
    }
    std::env::set_current_dir(STAGE).step("enter the root")?;
    let sealed = if overlay.is_some() { &OWN_FOLDERS[..] } else { &["."] };
    overlay
        .iter()
        .flat_map(|_| OWN_FOLDERS)
        .try_for_each(mount_tmpfs)
        .step("cover the image's /dev and /sys")?;
    if let Some((shared, tree)) = plan.shared.as_ref().zip(sources.shared.take()) {
        let at = staged(WORKDIR.as_ref());
        attach(tree, at).and_then(|()| shared.guard(at)).step("share the folder")?;
    }
    for mount in &plan.mounts {
        add(mount, &mut sources).step(format_args!("add {mount:?}"))?;
    }
    add_devices(sources.devices, plan.shm_bytes).step("make /dev")?;
    add_proc(for_root).step("mount /proc")?;
    sealed.iter().copied().try_for_each(seal).step("seal the root")?;
    pivot().step("leave the host's root")
}

fn mount_tmpfs(at: &str) -> io::Result<()> {
    Ok(rustix::mount::mount("tmpfs", at, "tmpfs", INERT, c"mode=755")?)
}

/// Makes one mount read-only, and not those beneath it.
fn seal(at: &str) -> io::Result<()> {
    sys::restrict_mount(File::open(at)?.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits(), false)
}

fn add(mount: &Mount, sources: &mut Sources) -> io::Result<()> {
    match mount {
        Mount::ReadOnly { at, .. } | Mount::Writable { at, .. } => {
            attach(sources.mounts.next().ok_or(io::ErrorKind::NotFound)?, place(at)?)
        }
        Mount::Layered { at, .. } => {
            sources.overlays.next().ok_or(io::ErrorKind::NotFound)?.mount(staged(at))
        }
        Mount::Hide { at } => hide(staged(at)),
        Mount::Link { at, target } => symlink(target, place(at)?),
        Mount::File { at, content } => fs::write(place(at)?, content),
    }
}

fn staged(at: &Path) -> &Path {
    at.strip_prefix("/").unwrap_or(at)
}

/// The staged path, with its parents made.
fn place(at: &Path) -> io::Result<&Path> {
    let at = staged(at);
    at.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(at)
}

pub(super) fn attach(tree: OwnedFd, at: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode) == FileType::Directory {
        fs::create_dir_all(at)?;
    } else if !at.exists() {
        File::create(at)?;
    }
    Ok(rustix::mount::move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

pub fn hide(at: &Path) -> io::Result<()> {
    match fs::metadata(at) {
        Ok(found) if found.is_dir() => {
            Ok(rustix::mount::mount("tmpfs", at, "tmpfs", INERT | MountFlags::RDONLY, c"mode=755")?)
        }
        Ok(_) => Ok(rustix::mount::mount_bind("/dev/null", at)?),
        // What this user cannot find now, with every capability, it never will.
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            Ok(())
        }
        Err(error) => Err(error),
    }
}

fn add_devices(devices: Vec<OwnedFd>, shm_bytes: u64) -> io::Result<()> {
    for (tree, at) in devices.into_iter().zip(DEVICES) {
        attach(tree, place(at.as_ref())?)?;
    }
    DEVICE_LINKS.iter().try_for_each(|(at, target)| symlink(target, at))?;
    fs::create_dir("dev/pts")?;
    let options = c"newinstance,ptmxmode=666,mode=620,max=256";
    rustix::mount::mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
    fs::create_dir("dev/shm")?;
    let options = CString::new(format!("mode=1777,size={shm_bytes},nr_inodes=64k"))?;
    Ok(rustix::mount::mount("tmpfs", "dev/shm", "tmpfs", INERT, options.as_c_str())?)
}

fn add_proc(for_root: bool) -> io::Result<()> {
    fs::create_dir_all("proc")?;
    rustix::mount::mount("proc", "proc", "proc", INERT | MountFlags::NOEXEC, None)?;
    // The settings of the sandbox's own namespaces belong to its root.
    if for_root {
        rustix::mount::mount_bind("proc/sys", "proc/sys")?;
        seal("proc/sys")?;
    }
    HIDDEN_IN_PROC.iter().try_for_each(|at| hide(at.as_ref()))
}

fn pivot() -> io::Result<()> {
    // Pivoting onto itself stacks the old root on top of the new, from where it is detached.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}
