//! The sandbox's file system: an empty root or an image, and only what the plan adds to it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::ResolveFlags;
use rustix::mount::{MountAttrFlags, MountFlags, MountPropagationFlags, UnmountFlags};

use super::idmap::MappedFolders;
use super::mount::{NOSUID_NODEV, attach, detach, hide, is_inaccessible};
use super::mount_point::{self, path_of};
use super::overlay::OpenOverlay;
use super::plan::{Mount, Root};
use super::system_request;
use crate::sys;
use crate::wire::{SetupError, Step, WORKDIR};

/// Where the new root is put together. Any folder does: this mount namespace is private.
const STAGING_FOLDER: &str = "/tmp";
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
/// An image's root is writable, so these folders get a small file system of their own, which is then made read-only.
const OWN_FOLDERS: [&str; 2] = ["dev", "sys"];

const NOSUID_NODEV_TREE: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY_TREE: MountAttrFlags = NOSUID_NODEV_TREE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// All that comes from the host, opened as the host's user. The trees are detached, and already restricted.
pub struct Sources {
    /// One source for each mount of the plan, in the plan's order.
    mounts: Vec<Source>,
    devices: Vec<OwnedFd>,
    shared: Option<OwnedFd>,
    image: Option<OpenOverlay>,
}

/// Whether a sandbox's commands may run as its root user.
#[derive(Clone, Copy, PartialEq)]
pub enum CommandUser {
    MaybeRoot,
    Unprivileged,
}

enum Source {
    Nothing,
    Tree(OwnedFd),
    Overlay(OpenOverlay),
    Cache { overlay: io::Result<OpenOverlay>, read_only: OwnedFd },
}

impl Sources {
    pub fn open(plan: &Root, mut mapped: MappedFolders) -> Result<Self, SetupError> {
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .step("make mounts private")?;
        let shared = plan.shared.as_ref().map(|shared| match mapped.take(&shared.folder) {
            Some(tree) => tree
                .step("give the sandbox's user the folder, which needs a file system with idmapped mounts"),
            None => detach(&shared.folder, NOSUID_NODEV_TREE),
        });
        let mut open_layers = |overlay, resolve| OpenOverlay::of(overlay, resolve, &mut mapped);
        let image = plan.overlay.as_ref().map(|overlay| open_layers(overlay, ResolveFlags::empty()));
        let mounts = plan.mounts.iter().map(|mount| {
            Ok(match mount {
                Mount::ReadOnly { host, .. } => Source::Tree(detach(host, READ_ONLY_TREE)?),
                Mount::Writable { host, .. } => Source::Tree(detach(host, NOSUID_NODEV_TREE)?),
                Mount::Layered { overlay, .. } => {
                    Source::Overlay(open_layers(overlay, ResolveFlags::empty()).step("open the layers")?)
                }
                Mount::Cache { overlay, .. } => Source::Cache {
                    read_only: detach(&overlay.layers[0], READ_ONLY_TREE)?,
                    // A higher layer lies in a folder that a sandbox has written.
                    overlay: open_layers(overlay, ResolveFlags::NO_SYMLINKS),
                },
                Mount::Hide { .. } | Mount::Link { .. } | Mount::File { .. } => Source::Nothing,
            })
        });
        Ok(Self {
            shared: shared.transpose()?,
            image: image.transpose().step("open the layers")?,
            mounts: mounts.collect::<Result<_, _>>()?,
            // A device can be written through a read-only mount; its times and mode cannot.
            devices: DEVICES
                .iter()
                .map(|device| detach(device.as_ref(), MountAttrFlags::MOUNT_ATTR_RDONLY))
                .collect::<Result<_, _>>()?,
        })
    }
}

/// Builds the root file system and pivots into it. Returns the caches that could only be mounted read-only.
pub fn build(
    plan: &Root,
    commands_run_as: CommandUser,
    sources: Sources,
) -> Result<Vec<PathBuf>, SetupError> {
    match &sources.image {
        Some(image) => image.mount(STAGING_FOLDER.as_ref()).step("mount the image")?,
        None => mount_tmpfs(STAGING_FOLDER).step("mount the root")?,
    }
    std::env::set_current_dir(STAGING_FOLDER).step("enter the root")?;
    let read_only = if sources.image.is_some() { &OWN_FOLDERS[..] } else { &["."] };
    if sources.image.is_some() {
        OWN_FOLDERS.into_iter().try_for_each(mount_tmpfs).step("cover the image's /dev and /sys")?;
    }
    if let Some((shared, tree)) = plan.shared.as_ref().zip(sources.shared) {
        let protect = || shared.protect(&path_of(&mount_point::existing(WORKDIR.as_ref())?));
        attach(tree, WORKDIR.as_ref()).and_then(|()| protect()).step("share the folder")?;
    }
    let mut added = AddedMounts::default();
    for (mount, source) in plan.mounts.iter().zip(sources.mounts) {
        added.add(mount, source).step(format_args!("mount {}", mount.at().display()))?;
    }
    if let Some(workdir) = &plan.workdir {
        let workspace = detach(WORKDIR.trim_start_matches('/').as_ref(), NOSUID_NODEV_TREE)?;
        attach(workspace, workdir).step(format_args!("mount the workspace at {}", workdir.display()))?;
    }
    if plan.system.is_some() {
        system_request::offer().step("offer the system layer")?;
    }
    add_devices(sources.devices, plan.shm_bytes).step("make /dev")?;
    add_proc(commands_run_as).step("mount /proc")?;
    added.covers.iter().try_for_each(make_mount_read_only).step("seal the hidden folders")?;
    read_only.iter().copied().try_for_each(make_read_only).step("seal the root")?;
    pivot().step("leave the host's root")?;
    Ok(added.read_only_caches)
}

fn mount_tmpfs(at: &str) -> io::Result<()> {
    Ok(rustix::mount::mount("tmpfs", at, "tmpfs", NOSUID_NODEV, c"mode=755")?)
}

/// Makes one mount read-only, and not those beneath it.
fn make_read_only(at: &str) -> io::Result<()> {
    make_mount_read_only(&File::open(at)?.into())
}

fn make_mount_read_only(mount: &OwnedFd) -> io::Result<()> {
    sys::restrict_mount(mount.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits(), sys::MountScope::Single)
}

/// The result of the plan's mounts so far.
#[derive(Default)]
struct AddedMounts {
    /// The empty folders over hidden ones. They stay writable until they have the mount points that they need.
    covers: Vec<OwnedFd>,
    read_only_caches: Vec<PathBuf>,
}

impl AddedMounts {
    fn add(&mut self, mount: &Mount, source: Source) -> io::Result<()> {
        let at = mount.at();
        match (mount, source) {
            (_, Source::Tree(tree)) => attach(tree, at),
            (_, Source::Overlay(overlay)) => overlay.mount(&path_of(&mount_point::folder(at)?)),
            (_, Source::Cache { overlay, read_only }) => {
                let place = mount_point::folder(at)?;
                overlay.and_then(|overlay| overlay.mount(&path_of(&place))).or_else(|_| {
                    self.read_only_caches.push(at.into());
                    attach(read_only, at)
                })
            }
            (Mount::Link { target, .. }, _) => {
                let (parent, name) = mount_point::parent(at)?;
                let link = path_of(&parent).join(name);
                if link.is_symlink() {
                    fs::remove_file(&link)?;
                }
                ignore_existing(symlink(target, link))
            }
            (Mount::File { content, .. }, _) => {
                let (parent, name) = mount_point::parent(at)?;
                let file = File::create_new(path_of(&parent).join(name));
                ignore_existing(file.and_then(|mut file| file.write_all(content.as_bytes())))
            }
            _ => self.cover(at),
        }
    }

    fn cover(&mut self, at: &Path) -> io::Result<()> {
        let place = match mount_point::existing(at) {
            Err(error) if is_inaccessible(&error) => return Ok(()),
            place => place?,
        };
        hide(&path_of(&place), MountFlags::empty())?;
        self.covers.push(mount_point::existing(at)?);
        Ok(())
    }
}

fn ignore_existing(made: io::Result<()>) -> io::Result<()> {
    made.or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

fn add_devices(devices: Vec<OwnedFd>, shm_bytes: u64) -> io::Result<()> {
    for (tree, at) in devices.into_iter().zip(DEVICES) {
        attach(tree, at.as_ref())?;
    }
    DEVICE_LINKS.iter().try_for_each(|(at, target)| symlink(target, at))?;
    fs::create_dir("dev/pts")?;
    let options = c"newinstance,ptmxmode=666,mode=620,max=256";
    rustix::mount::mount("devpts", "dev/pts", "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
    fs::create_dir("dev/shm")?;
    let options = CString::new(format!("mode=1777,size={shm_bytes},nr_inodes=64k"))?;
    Ok(rustix::mount::mount("tmpfs", "dev/shm", "tmpfs", NOSUID_NODEV, options.as_c_str())?)
}

fn add_proc(commands_run_as: CommandUser) -> io::Result<()> {
    fs::create_dir_all("proc")?;
    rustix::mount::mount("proc", "proc", "proc", NOSUID_NODEV | MountFlags::NOEXEC, None)?;
    // The settings of the sandbox's own namespaces belong to its root.
    if commands_run_as == CommandUser::MaybeRoot {
        rustix::mount::mount_bind("proc/sys", "proc/sys")?;
        make_read_only("proc/sys")?;
    }
    HIDDEN_IN_PROC.iter().try_for_each(|at| hide(at.as_ref(), MountFlags::RDONLY))
}

fn pivot() -> io::Result<()> {
    // Pivoting onto itself stacks the old root on top of the new, from where it is detached.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}
