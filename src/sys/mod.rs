//! The only `unsafe` code: system calls that have no safe wrapper.
//!
//! All but `lease` runs in a small process of its own: the shim, the guest, or the daemon's launcher.
#![allow(unsafe_code)]

mod credentials;
pub mod landlock;
pub mod lease;
pub mod notify;
mod spawn;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Pid;
use rustix::thread::UnshareFlags;

pub use self::credentials::Credentials;
pub use self::spawn::{Program, RunAs};

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Keeps every descriptor above stderr from the next program, whoever leaked it to this one.
pub fn close_inherited_on_exec() -> io::Result<()> {
    // SAFETY: this only sets a flag; no descriptor is closed under its owner.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }).map(drop)
}

/// Removes a System V segment of this process's IPC namespace, as soon as nothing has it attached.
pub fn remove_shared_segment(id: i32) -> io::Result<()> {
    // SAFETY: this command reads and writes no buffer.
    check(unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) }.into()).map(drop)
}

/// Forks into new namespaces, and into a v2 cgroup if one is given. Returns the child's id, or `None` in the child.
pub fn fork_into(namespaces: libc::c_int, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("only a single-threaded process may fork"));
    }
    let flags = u64::from(namespaces.cast_unsigned());
    let exit_signal = u64::from(libc::SIGCHLD.cast_unsigned());
    let pid = match cgroup {
        // Moving a process afterwards waits for an RCU grace period, which takes longer than all the rest.
        Some(cgroup) => {
            let cgroup = u64::from(cgroup.as_raw_fd().cast_unsigned());
            let clone_args: [u64; 11] =
                [flags | CLONE_INTO_CGROUP, 0, 0, 0, exit_signal, 0, 0, 0, 0, 0, cgroup];
            // SAFETY: the array has the layout of `struct clone_args`. With no new stack and no shared
            // memory this is a fork, and no other thread can hold a lock.
            unsafe { libc::syscall(libc::SYS_clone3, clone_args.as_ptr(), size_of_val(&clone_args)) }
        }
        // SAFETY: as above. Every pointer argument is null, so their order on this CPU does not matter.
        None => unsafe {
            libc::syscall(libc::SYS_clone, flags | exit_signal, 0usize, 0usize, 0usize, 0usize)
        },
    };
    Ok(Pid::from_raw(i32::try_from(check(pid)?).map_err(io::Error::other)?))
}

/// Whether a change applies to one mount, or to the mounts beneath it too.
#[derive(Clone, Copy, PartialEq)]
pub enum MountScope {
    Single,
    Recursive,
}

/// Sets `MOUNT_ATTR_*` flags on a mount.
pub fn restrict_mount(mount: BorrowedFd<'_>, attributes: u32, scope: MountScope) -> io::Result<()> {
    set_mount(mount, [attributes.into(), 0, 0, 0], scope)
}

/// Makes a detached tree show its owners through a user namespace's map. The tree also becomes nosuid, nodev and
/// private.
pub fn map_mount(mount: BorrowedFd<'_>, users: BorrowedFd<'_>) -> io::Result<()> {
    let attributes = libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
    set_mount(
        mount,
        [attributes, 0, libc::MS_PRIVATE, users.as_raw_fd().cast_unsigned().into()],
        MountScope::Recursive,
    )
}

fn set_mount(mount: BorrowedFd<'_>, mount_attr: [u64; 4], scope: MountScope) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if scope == MountScope::Recursive { libc::AT_RECURSIVE } else { 0 };
    let fd = mount.as_raw_fd();
    let size = size_of_val(&mount_attr);
    // SAFETY: the array has the layout of `struct mount_attr`, and both pointers outlive the call.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, mount_attr.as_ptr(), size)
    })
    .map(drop)
}

/// Makes a request about an interface, in the network namespace that `target` belongs to. `value` is the
/// start of the union in `struct ifreq`.
pub fn set_interface(target: BorrowedFd<'_>, name: &str, setting: Interface, value: &[u8]) -> io::Result<()> {
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: each of these requests reads, and may write, exactly one `struct ifreq`.
    check(unsafe {
        libc::syscall(libc::SYS_ioctl, target.as_raw_fd(), setting as usize, request.as_mut_ptr())
    })
    .map(drop)
}

/// The `ioctl` requests about an interface. Their numbers are the same on every CPU that Fumehood runs on.
#[derive(Clone, Copy)]
pub enum Interface {
    Flags = 0x8914,
    Address = 0x8916,
    Netmask = 0x891c,
    Mtu = 0x8922,
    CreateTun = 0x4004_54ca,
}

/// Makes a tun device persistent, so that it goes with its network namespace. Otherwise its last holder would wait for
/// the kernel.
pub fn keep_tun(device: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the request takes a number, and no pointer.
    check(unsafe { libc::syscall(libc::SYS_ioctl, device.as_raw_fd(), libc::TUNSETPERSIST, 1usize) })
        .map(drop)
}

/// Binds a vsock socket to this port, on whatever address the machine has now or is given later.
pub fn bind_vsock(socket: BorrowedFd<'_>, port: u32) -> io::Result<()> {
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK.try_into().map_err(io::Error::other)?,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    // SAFETY: the kernel reads no more than the length that it is given.
    check(unsafe {
        libc::syscall(libc::SYS_bind, socket.as_raw_fd(), &raw const address, size_of_val(&address))
    })
    .map(drop)
}

/// Makes the kernel draw every later random number from this seed too. `device` is /dev/urandom.
pub fn reseed(device: BorrowedFd<'_>, seed: &[u8; 32]) -> io::Result<()> {
    const ADD_ENTROPY: usize = 0x4008_5203;
    const RESEED: usize = 0x5207;
    let pool_info = [&256i32.to_ne_bytes()[..], &32i32.to_ne_bytes(), seed].concat();
    // SAFETY: the bytes have the layout of `struct rand_pool_info`, with as much data as they announce.
    check(unsafe { libc::syscall(libc::SYS_ioctl, device.as_raw_fd(), ADD_ENTROPY, pool_info.as_ptr()) })?;
    // SAFETY: the request takes no argument.
    check(unsafe { libc::syscall(libc::SYS_ioctl, device.as_raw_fd(), RESEED) }).map(drop)
}

/// Moves this process into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only `CLONE_FILES` makes unsharing unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Kills every process in this PID namespace but its first, which alone may call this.
pub fn kill_all_others() {
    if rustix::process::getpid().is_init() {
        // SAFETY: the call takes no pointer.
        unsafe { libc::kill(-1, libc::SIGKILL) };
    }
}

/// Returns the end of the kernel's log, as `dmesg` prints it.
pub fn kernel_log() -> io::Result<Vec<u8>> {
    const READ_ALL: libc::c_int = 3;
    let mut log = vec![0u8; 4096];
    // SAFETY: the kernel writes no more than the length that it is given.
    let read = check(unsafe { libc::syscall(libc::SYS_syslog, READ_ALL, log.as_mut_ptr(), log.len()) })?;
    log.truncate(read.try_into().unwrap_or(0));
    Ok(log)
}

/// Gives every signal but `SIGPIPE` its default action, and blocks none.
pub fn reset_signals() {
    // These are direct system calls, because libc will not reset the two signals that its own `posix_spawn` ignores.
    let zeros = [0u64; 4];
    let unwanted = std::ptr::null_mut::<u64>();
    let set_size = size_of::<u64>();
    for signal in (1..=64).filter(|&signal| signal != libc::SIGPIPE) {
        // SAFETY: the kernel's `struct sigaction` fits in the array, and all zeros is the default action.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, zeros.as_ptr(), unwanted, set_size) };
    }
    block_signals(0);
}

/// Blocks exactly the signals whose bits are set.
fn block_signals(set: u64) {
    let unwanted = std::ptr::null_mut::<u64>();
    // SAFETY: the kernel reads no more than the size that it is given.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const set, unwanted, size_of::<u64>())
    };
}
