//! The sandbox's file system: an empty root, and only what the plan adds to it.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::{CWD, FileType};
use rustix::mount::{
    MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::{Mount, Plan, SetupError, Step};
use crate::sys;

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
/// What a fresh /proc would still tell about the host and its user.
const HIDDEN_IN_PROC: [&str; 3] = ["proc/cmdline", "proc/keys", "proc/key-users"];

const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Detached copies of all that comes from the host, already restricted, in the plan's order.
pub struct Sources {
    mounts: std::vec::IntoIter<OwnedFd>,
    devices: Vec<OwnedFd>,
}

impl Sources {
    pub fn open(mounts: &[Mount]) -> Result<Self, SetupError> {
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .step("make mounts private")?;
        let inert = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY;
        let sources = mounts.iter().filter_map(|mount| match mount {
            Mount::ReadOnly { host, .. } => Some(detach(host, inert | read_only)),
            Mount::Writable { host, .. } => Some(detach(host, inert)),
            Mount::Hide { .. } | Mount::Link { .. } | Mount::File { .. } => None,
        });
        Ok(Self {
            mounts: sources.collect::<Result<Vec<_>, _>>()?.into_iter(),
            // A device can be written through a read-only mount; its times and mode cannot.
            devices: DEVICES
                .iter()
                .map(|device| detach(device.as_ref(), read_only))
                .collect::<Result<_, _>>()?,
        })
    }
}

fn detach(host: &Path, attributes: MountAttrFlags) -> Result<OwnedFd, SetupError> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(CWD, host, flags).step(format_args!("open {}", host.display()))?;
    sys::restrict_mount(tree.as_fd(), attributes.bits(), true)
        .step(format_args!("restrict {}", host.display()))?;
    Ok(tree)
}

pub fn build(plan: &Plan, mut sources: Sources) -> Result<(), SetupError> {
    rustix::mount::mount("tmpfs", STAGE, "tmpfs", INERT, c"mode=755").step("mount the root")?;
    std::env::set_current_dir(STAGE).step("enter the root")?;
    for mount in &plan.mounts {
        add(mount, &mut sources).step(format_args!("add {mount:?}"))?;
    }
    add_devices(sources.devices, plan.shm_bytes).step("make /dev")?;
    add_proc().step("mount /proc")?;
    pivot().step("leave the host's root")
}

fn add(mount: &Mount, sources: &mut Sources) -> io::Result<()> {
    match mount {
        Mount::ReadOnly { at, .. } | Mount::Writable { at, .. } => {
            attach(sources.mounts.next().ok_or(io::ErrorKind::NotFound)?, place(at)?)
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

fn attach(tree: OwnedFd, at: &Path) -> io::Result<()> {
    if FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode) == FileType::Directory {
        fs::create_dir_all(at)?;
    } else if !at.exists() {
        File::create(at)?;
    }
    Ok(rustix::mount::move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn hide(at: &Path) -> io::Result<()> {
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

fn add_proc() -> io::Result<()> {
    fs::create_dir("proc")?;
    rustix::mount::mount("proc", "proc", "proc", INERT | MountFlags::NOEXEC, None)?;
    HIDDEN_IN_PROC.iter().try_for_each(|at| hide(at.as_ref()))
}

fn pivot() -> io::Result<()> {
    // Pivoting onto itself stacks the old root on top of the new, from where it is detached.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;
    sys::restrict_mount(File::open("/")?.as_fd(), MountAttrFlags::MOUNT_ATTR_RDONLY.bits(), false)
}
