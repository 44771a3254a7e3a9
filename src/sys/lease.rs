//! File leases, by which the kernel tells whether another process has a file open.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

const F_SETSIG: libc::c_int = 10;
/// NFS, CIFS and SMB2 refuse a lease that their server has not granted, whether or not the file is open.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

#[derive(Clone, Copy)]
pub enum Lease {
    /// A read lease is refused while any process has the file open for writing.
    Read,
    /// A write lease is refused while any other descriptor of the file is open.
    Write,
}

/// Takes a lease, which makes a conflicting `open` wait until this descriptor is closed. A refusal is `WouldBlock`.
pub fn take(file: impl AsFd, lease: Lease) -> io::Result<()> {
    if NETWORK_FILE_SYSTEMS.map(Into::into).contains(&rustix::fs::fstatfs(&file)?.f_type) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let kind = match lease {
        Lease::Read => libc::F_RDLCK,
        Lease::Write => libc::F_WRLCK,
    };
    // The kernel announces such an `open` by a signal. The default, SIGIO, would end this process, and SIGURG is
    // ignored.
    for (command, value) in [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, kind)] {
        // SAFETY: both commands take an integer, and the descriptor is open.
        super::check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, value) }.into())?;
    }
    Ok(())
}
