//! From a bare initramfs to a machine with its drivers loaded and its two disks mounted.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::mount::MountFlags;

use crate::wire::machine::MODULES_PATH;
use crate::wire::{SetupError, Step};

/// The template's image, which every machine shares.
pub const IMAGE: &str = "/image";
/// The disk that takes all that the sandbox writes.
pub const DISK: &str = "/disk";

#[derive(PartialEq)]
enum Access {
    ReadOnly,
    Writable,
}

pub fn bring_up() -> Result<(), SetupError> {
    leave_first_root().step("leave the kernel's own root")?;
    for (kind, at) in
        [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup")]
    {
        mount(kind.as_ref(), at, kind, MountFlags::empty(), c"")?;
    }
    load_modules().step("load the kernel's modules")?;
    let image = find_disk(Access::ReadOnly).step("find the virtio disks");
    let disk = find_disk(Access::Writable).step("find the virtio disks");
    mount(&image?, IMAGE, "squashfs", MountFlags::RDONLY, c"")?;
    // The disk is a sparse file, so its tables are zeros already.
    mount(&disk?, DISK, "ext4", MountFlags::NOATIME, c"noinit_itable")
}

/// Moves to a bind mount of the initramfs. The guest will pivot, and no process can pivot away from the initramfs
/// itself.
fn leave_first_root() -> io::Result<()> {
    fs::create_dir("/again")?;
    rustix::mount::mount_bind("/", "/again")?;
    std::env::set_current_dir("/again")?;
    rustix::mount::mount_move(".", "/")?;
    Ok(rustix::process::chroot(".")?)
}

pub fn mount(
    source: &Path,
    at: &str,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<(), SetupError> {
    let mount = || -> io::Result<()> {
        fs::create_dir_all(at)?;
        Ok(rustix::mount::mount(source, at, kind, flags, options)?)
    };
    mount().step(format_args!("mount {kind}"))
}

fn load_modules() -> io::Result<()> {
    let mut modules =
        fs::read_dir(MODULES_PATH)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        // Some modules suit only some CPUs. If a needed module fails to load, a later step fails.
        if let Err(error) = rustix::system::finit_module(File::open(&module)?, c"", 0) {
            eprintln!("fumehood-guest: {}: {error}", module.display());
        }
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Finds a virtio disk by whether it is writable, since the order of the disks is up to the monitor.
fn find_disk(access: Access) -> io::Result<PathBuf> {
    let is_read_only = access == Access::ReadOnly;
    let fits = |name: &&str| {
        fs::read(format!("/sys/block/{name}/ro")).is_ok_and(|flag| flag.starts_with(b"1") == is_read_only)
    };
    ["vda", "vdb"]
        .into_iter()
        .find(fits)
        .map(|name| Path::new("/dev").join(name))
        .ok_or(io::ErrorKind::NotFound.into())
}
