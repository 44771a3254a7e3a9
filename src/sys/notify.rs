//! Seccomp's user notification: a filter holds a system call until a supervisor answers it.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::fs::RenameFlags;
use rustix::io::Errno;
use seccompiler::sock_filter;

use super::{block_signals, check};

/// A `renameat2` with this as its unused sixth argument is the supervisor's own, and the filter lets it pass.
pub const UNSUPERVISED: u32 = 0x756e_6e6f;
#[cfg(target_arch = "x86_64")]
pub const RENAMEAT: libc::c_long = libc::SYS_renameat;
/// `libc` does not name this system call on this CPU.
#[cfg(target_arch = "aarch64")]
pub const RENAMEAT: libc::c_long = 38;

const RECEIVE: usize = 0xc050_2100;
const SEND: usize = 0xc018_2101;
const SET_FLAGS: usize = 0x4008_2104;
const SYNC_WAKE_UP: usize = 1;
const NEW_LISTENER: usize = 1 << 3;
const WAIT_KILLABLE: usize = 1 << 5;
const CONTINUE: u32 = 1;

/// A system call that is being held.
pub struct Call {
    id: u64,
    pub pid: u32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

impl Call {
    /// Reads a path from the caller's memory.
    pub fn read_path(&self, address: u64) -> Option<CString> {
        let mut bytes = [0u8; libc::PATH_MAX as usize];
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: usize::try_from(address).ok()? as *mut _, iov_len: bytes.len() };
        // SAFETY: the kernel writes no more than the local length, and only it follows the remote address.
        let read = unsafe {
            libc::process_vm_readv(self.pid.cast_signed(), &raw const local, 1, &raw const remote, 1, 0)
        };
        CStr::from_bytes_until_nul(&bytes[..usize::try_from(read).ok()?]).ok().map(CString::from)
    }
}

/// Installs a filter, and returns the descriptor on which its held calls arrive.
pub fn listen(filter: &[sock_filter]) -> io::Result<OwnedFd> {
    let length = filter.len().try_into().map_err(io::Error::other)?;
    let program = libc::sock_fprog { len: length, filter: filter.as_ptr().cast_mut().cast() };
    let install = |flags: usize| {
        // SAFETY: both kinds of `sock_filter` have the kernel's layout, and the kernel only reads the program.
        check(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        })
    };
    // From Linux 5.19, a signal no longer interrupts a call that the supervisor has taken up.
    let listener = install(NEW_LISTENER | WAIT_KILLABLE).or_else(|_| install(NEW_LISTENER))?;
    Ok(inherited(listener.try_into().map_err(io::Error::other)?))
}

/// Takes over a descriptor that nothing else in this process owns.
pub fn inherited(number: RawFd) -> OwnedFd {
    // SAFETY: the callers pass a number that the kernel has just returned, or that was left open across an exec.
    unsafe { OwnedFd::from_raw_fd(number) }
}

/// Leaves all signals to the other thread, and from Linux 6.6 has the supervisor run on the caller's CPU.
pub fn prepare_thread(listener: BorrowedFd<'_>) {
    block_signals(u64::MAX);
    // SAFETY: the request takes a number, and no pointer.
    unsafe { libc::syscall(libc::SYS_ioctl, listener.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
}

/// Waits for the next held call.
pub fn receive(listener: BorrowedFd<'_>) -> rustix::io::Result<Call> {
    // SAFETY: the structure holds only integers, and the kernel wants all of them zero.
    let mut held: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: the request writes exactly one such structure.
    errno_of(unsafe { libc::syscall(libc::SYS_ioctl, listener.as_raw_fd(), RECEIVE, &raw mut held) })?;
    Ok(Call { id: held.id, pid: held.pid, number: held.data.nr.into(), arguments: held.data.args })
}

/// Ends a held call with this outcome, or with `None` lets the kernel carry it out.
pub fn answer(listener: BorrowedFd<'_>, call: &Call, outcome: Option<rustix::io::Result<()>>) {
    let error = outcome.and_then(Result::err).map_or(0, |errno| -errno.raw_os_error());
    let flags = if outcome.is_none() { CONTINUE } else { 0 };
    let response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
    // SAFETY: the request reads exactly one such structure. It fails only if the caller has gone.
    unsafe { libc::syscall(libc::SYS_ioctl, listener.as_raw_fd(), SEND, &raw const response) };
}

/// Makes a `renameat2` call that the filter does not hold.
pub fn rename_unsupervised(
    from_parent: &impl AsFd,
    from: &CStr,
    to_parent: &impl AsFd,
    to: &CStr,
    flags: RenameFlags,
) -> rustix::io::Result<()> {
    // SAFETY: both strings end with a null, and outlive the call.
    errno_of(unsafe {
        libc::syscall(
            libc::SYS_renameat2,
            from_parent.as_fd().as_raw_fd(),
            from.as_ptr(),
            to_parent.as_fd().as_raw_fd(),
            to.as_ptr(),
            flags.bits(),
            u64::from(UNSUPERVISED),
        )
    })
}

fn errno_of(result: libc::c_long) -> rustix::io::Result<()> {
    check(result).map(drop).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}
