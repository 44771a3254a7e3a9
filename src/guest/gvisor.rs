//! Where gVisor differs from Linux in ways that matter to a sandbox.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::mount::MountFlags;
use rustix::process::WaitOptions;
use rustix::thread::UnshareFlags;

use crate::sys;
use crate::wire::Boot;

/// Fails unless the kernel is gVisor. An engine runs whatever its settings call `runsc`, and some engines ignore the
/// choice of runtime.
pub fn verify() -> io::Result<()> {
    let says_so =
        sys::kernel_log().is_ok_and(|log| String::from_utf8_lossy(&log).contains("Starting gVisor"));
    if says_so || Path::new("/proc/sentry-meminfo").exists() {
        return Ok(());
    }
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    Err(io::Error::other(format!("the container was started on Linux {release}")))
}

/// Gains the right to mount, so that the container need not be given it: a user namespace with every id
/// mapped to itself, and a mount namespace that belongs to that. Both exist only inside gVisor.
pub fn unshare_mounts() -> io::Result<()> {
    let (mut unshared, mut tell) = io::pipe()?;
    // Only a process that stays outside may write such a map.
    let Some(mapper) = sys::fork_into(0, None)? else {
        drop(tell);
        let write = |file| fs::File::options().write(true).open(file)?.write_all(b"0 0 4294967295");
        let mapped = unshared
            .read_exact(&mut [0])
            .and_then(|()| write("/proc/1/uid_map").and(write("/proc/1/gid_map")));
        std::process::exit(mapped.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0));
    };
    sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    tell.write_all(&[0])?;
    match rustix::process::waitpid(Some(mapper), WaitOptions::empty())?.and_then(|(_, end)| end.exit_status())
    {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EIO))),
    }
}

/// Covers or restricts the parts of /proc, /dev and /sys that are unsafe or misleading under gVisor.
pub fn adjust_mounts(boot: &Boot) -> io::Result<()> {
    // gVisor lets anyone open an undumpable process's descriptors, and two of the guest's are the wire.
    // What `ps` reads stays.
    let harmless = ["cmdline", "comm", "stat", "statm", "status"];
    cover(
        "/proc/1",
        harmless.map(|name| (name, fs::read(Path::new("/proc/1").join(name)).unwrap_or_default())),
    )?;
    // What is written there would be memory that no kill frees. Here a device too needs a writable mount.
    for device in fs::read_dir("/dev")?
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_char_device()))
    {
        rustix::mount::mount_bind(device.path(), device.path())?;
    }
    rustix::mount::mount_remount("/dev", MountFlags::BIND | MountFlags::RDONLY, c"")?;
    // gVisor's cgroups are for show and name no limit. Runtimes size their heaps by this file.
    if Path::new("/sys/fs/cgroup/memory").exists() {
        cover(
            "/sys/fs/cgroup/memory",
            [("memory.limit_in_bytes", format!("{}\n", boot.memory_bytes).into())],
        )?;
    }
    Ok(())
}

/// Hides a folder under a read-only one that holds just these files.
fn cover<const N: usize>(folder: &str, files: [(&str, Vec<u8>); N]) -> io::Result<()> {
    rustix::mount::mount("tmpfs", folder, "tmpfs", MountFlags::empty(), c"mode=555")?;
    files.into_iter().try_for_each(|(name, content)| fs::write(Path::new(folder).join(name), content))?;
    Ok(rustix::mount::mount_remount(folder, MountFlags::RDONLY, c"")?)
}
