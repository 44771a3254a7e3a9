//! Mounting the layer into a running sandbox, from a child of the shim.
//!
//! Each overlay is put together in a mount namespace of this process's own, with all that covers a part of it. Only then
//! is it moved into the sandbox, so nothing that is hidden is ever in view. This process acts as the sandbox's user.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, ResolveFlags};
use rustix::mount::{MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags};
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use rustix::time::ClockId;

use super::seed::{self, Seed};
use crate::jail::mount::{NOSUID_NODEV, attach, detach, is_inaccessible};
use crate::jail::mount_point::{self, path_of};
use crate::jail::overlay::{OpenOverlay, open_folder};
use crate::jail::plan::{Mount, Overlay, Plan, Root};
use crate::jail::system_request::{FAILED, FOLDER, MOUNTED, Mounted, TOPS};
use crate::jail::{MappedFolders, enter};
use crate::wire::{self, SetupError, Step};
use crate::{disk, sys};

/// Any folder does, since the mount namespace is private. The layer's seed is in this memory, hence the limits.
const STAGING: &str = "/tmp";
const STAGING_OPTIONS: &std::ffi::CStr = c"mode=755,size=256m,nr_inodes=200k";
/// The sandbox's root, as it is without the layer. Here its own files can be written.
const VIEW: &str = "/tmp/view";
const SEED: &str = "/tmp/seed";
/// The root in which the overlays are put together.
const NEW: &str = "/tmp/new";
/// dpkg cannot upgrade `base-files` without these. They stay read-only.
const EMPTY_FOLDERS: [&str; 6] = ["/boot", "/home", "/media", "/mnt", "/root", "/sys"];

/// The sandbox's mount namespace, and this process's own.
struct Namespaces {
    sandbox: File,
    own: File,
}

/// Mounts the layer, and tells the sandbox how that went.
pub fn and_answer(plan: &Plan, guest: Pid) -> io::Result<()> {
    let layer = plan.root.system.as_ref().ok_or(io::ErrorKind::NotFound)?;
    let is_root = rustix::process::geteuid().is_root();
    let namespaces = Namespaces::open(guest, is_root)?;
    // These are opened as the host's user, who can reach them.
    let upper = open_folder(&layer.upper)?;
    let shared = layer.shared.as_deref().and_then(|shared| open_folder(shared).ok());
    enter::change_user(&plan.account, is_root)?;
    namespaces.stage()?;
    let answers = open_folder(&within(VIEW, FOLDER))?;
    let mounted = check_host(&plan.root).and_then(|()| {
        let (mounted, trees) = assemble(&plan.root, &upper, shared.as_ref()).map_err(explain)?;
        namespaces.hand_over(trees).step("move the layer into the sandbox").map_err(explain)?;
        Ok(mounted)
    });
    let (name, content) = match mounted {
        Ok(mounted) => (MOUNTED, wire::encode(&mounted).map_err(io::Error::other)?),
        Err(cause) => {
            let remedy = "Create a sandbox from the template `base`, where apt-get works.";
            (FAILED, format!("E: this `host` sandbox cannot install packages: {cause}. {remedy}\n").into())
        }
    };
    let draft = path_of(&answers).join("draft");
    fs::write(&draft, content)?;
    fs::rename(draft, path_of(&answers).join(name))
}

fn within(root: &str, path: impl AsRef<Path>) -> PathBuf {
    Path::new(root).join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

impl Namespaces {
    fn open(guest: Pid, is_root: bool) -> io::Result<Self> {
        let sandbox = File::open(format!("/proc/{guest}/ns/mnt"))?;
        // An ordinary user's shim is in the sandbox's user namespace already.
        if is_root {
            let users = File::open(format!("/proc/{guest}/ns/user"))?;
            rustix::thread::move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
        }
        sys::unshare(UnshareFlags::NEWNS)?;
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        Ok(Self { sandbox, own: File::open("/proc/self/ns/mnt")? })
    }

    fn in_sandbox<T>(&self, act: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let enter =
            |to: &File| rustix::thread::move_into_link_name_space(to.as_fd(), Some(LinkNameSpaceType::Mount));
        enter(&self.sandbox)?;
        let result = act();
        enter(&self.own)?;
        result
    }

    fn stage(&self) -> io::Result<()> {
        let view =
            self.in_sandbox(|| detach("/".as_ref(), MountAttrFlags::empty()).map_err(io::Error::other))?;
        rustix::mount::mount("tmpfs", STAGING, "tmpfs", NOSUID_NODEV, STAGING_OPTIONS)?;
        [VIEW, SEED, NEW].into_iter().try_for_each(fs::create_dir)?;
        move_to(&view, VIEW.as_ref())?;
        Ok(rustix::mount::mount_remount(VIEW, MountFlags::BIND | NOSUID_NODEV, "")?)
    }

    fn hand_over(&self, trees: Vec<(PathBuf, OwnedFd)>) -> io::Result<()> {
        trees.iter().try_for_each(|(at, _)| fs::create_dir_all(within(VIEW, at)))?;
        for at in EMPTY_FOLDERS {
            // The sandbox may have something of its own there.
            let _ = fs::create_dir(within(VIEW, at));
        }
        self.in_sandbox(|| trees.iter().try_for_each(|(at, tree)| move_to(tree, at)))
    }
}

fn move_to(tree: &OwnedFd, at: &Path) -> io::Result<()> {
    Ok(rustix::mount::move_mount(tree, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Fails with the reason why this host, or this view of it, can have no layer.
fn check_host(root: &Root) -> Result<(), String> {
    if !["/usr/bin/apt-get", "/var/lib/dpkg/status"].iter().all(|file| Path::new(file).exists()) {
        return Err("the host's system is not Debian or Ubuntu, and has no apt".into());
    }
    if let Some(folder) = ["/bin", "/sbin", "/lib"].iter().find(|folder| !Path::new(folder).is_symlink()) {
        return Err(format!("the host's {folder} is not a link into /usr"));
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    if let Some(mount) =
        mounts.lines().filter_map(|line| line.split(' ').nth(4)).find(|at| at.starts_with("/usr/"))
    {
        return Err(format!("the host has a mount at {mount}, and so allows no overlay on /usr"));
    }
    let at_usr = Vec::from_iter(root.mounts.iter().filter(|mount| mount.at() == Path::new("/usr")));
    if !matches!(at_usr[..], [Mount::ReadOnly { .. }]) {
        return Err("it does not have the host's /usr".into());
    }
    let is_taken = |at: &&str| mount_points(root).any(|mount| mount == Path::new(at));
    ["/etc", "/var", "/var/lib", "/var/lib/dpkg", "/var/cache"]
        .into_iter()
        .find(is_taken)
        .map_or(Ok(()), |at| Err(format!("it has the host's own {at}")))
}

fn explain(error: SetupError) -> String {
    match error.errno {
        Some(libc::ENOSPC) if error.step.starts_with("copy") => {
            "the host has over 200,000 folders in /usr, or shows over 256 MB of /etc".into()
        }
        _ => error.to_string(),
    }
}

fn mount_points(root: &Root) -> impl Iterator<Item = &Path> {
    let mounted =
        root.mounts.iter().filter(|mount| !matches!(mount, Mount::Link { .. } | Mount::File { .. }));
    mounted.map(Mount::at).chain(root.workdir.as_deref())
}

/// Lists the outermost mounts that must stay in view within the overlays. What /etc shows read-only is copied instead.
fn kept_mounts(root: &Root, tops: &[PathBuf]) -> Vec<PathBuf> {
    let is_copied = |at: &Path| {
        let mut mounts = root.mounts.iter().filter(|mount| mount.at() == at);
        at.starts_with("/etc")
            && root.workdir.as_deref() != Some(at)
            && mounts.all(|mount| matches!(mount, Mount::ReadOnly { .. }))
    };
    let is_inner = |at: &Path| tops.iter().any(|top| at.starts_with(top) && at != top);
    let mut kept =
        Vec::from_iter(mount_points(root).filter(|at| is_inner(at) && !is_copied(at)).map(PathBuf::from));
    kept.sort();
    kept.dedup_by(|inner, outer| inner.starts_with(outer));
    kept
}

/// Builds the overlays, and returns each as a detached tree with its place in the sandbox.
fn assemble(
    root: &Root,
    upper: &OwnedFd,
    shared: Option<&OwnedFd>,
) -> Result<(Mounted, Vec<(PathBuf, OwnedFd)>), SetupError> {
    let is_free = |top: &PathBuf| {
        top == Path::new("/usr") || !within(VIEW, top).is_symlink() && mount_points(root).all(|at| at != top)
    };
    let tops = Vec::from_iter(TOPS.iter().map(|top| Path::new("/").join(top)).filter(is_free));
    let kept_mounts = kept_mounts(root, &tops);

    let begun = disk::coarse_now();
    let seed = Seed { view: VIEW.as_ref(), root: SEED.as_ref(), kept_mounts: &kept_mounts };
    tops.iter().try_for_each(|top| seed.add_top(top).step(format_args!("copy {}", top.display())))?;
    seed.add_package_manager().step("copy the state of apt and dpkg")?;
    let now = rustix::time::clock_gettime(ClockId::Realtime);
    let seeded = [begun, (now.tv_sec, now.tv_nsec)];
    // Files are dated by a coarse clock, and what the sandbox writes must be younger than the seed.
    while disk::coarse_now() <= seeded[1] {
        std::thread::sleep(Duration::from_millis(1));
    }

    std::env::set_current_dir(NEW).step("enter the new root")?;
    for top in &tops {
        mount_overlay(top, upper, shared).step(format_args!("mount an overlay on {}", top.display()))?;
    }
    for at in &kept_mounts {
        // A path that was out of reach at the start has no cover.
        if !within(VIEW, at).symlink_metadata().is_err_and(|error| is_inaccessible(&error)) {
            let tree = detach(&within(VIEW, at), MountAttrFlags::empty())?;
            attach(tree, at).step(format_args!("mount {}", at.display()))?;
        }
    }
    let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV;
    let mut trees = vec![(seed::HOST_INFO.into(), detach(seed::DPKG_INFO.as_ref(), read_only)?)];
    for top in &tops {
        trees.push((top.clone(), detach(&within(NEW, top), MountAttrFlags::empty())?));
    }
    Ok((Mounted { tops, kept_mounts, seeded }, trees))
}

fn mount_overlay(top: &Path, upper: &OwnedFd, shared: Option<&OwnedFd>) -> io::Result<()> {
    let name = top.file_name().unwrap_or_default();
    let host = (name == "usr").then(|| top.to_owned());
    let shared = shared.map(|shared| path_of(shared).join(name)).filter(|folder| folder.exists());
    let layers = host.into_iter().chain([within(SEED, top)]).chain(shared).collect();
    let own = path_of(upper).join(name);
    // An overlay that skips syncs cannot be mounted again with its old work folder.
    let work = own.with_extension("work");
    disk::remove(&work)?;
    [&own, &work].into_iter().try_for_each(fs::create_dir_all)?;
    let overlay = Overlay::new(layers, own, work);
    let overlay = OpenOverlay::of(&overlay, ResolveFlags::empty(), &mut MappedFolders::default())?;
    // With `xino` all files have the overlay's device, by which the disk limit finds those that are deleted but open.
    overlay.mount_with("xino=on,", &path_of(&mount_point::folder(top)?))
}
