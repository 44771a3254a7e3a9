//! Landlock, for the one thing that a read-only mount does not stop: connecting to a socket file in it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::check;

const QUERY_VERSION: u32 = 1;
/// The first version that can refuse a connection to a socket file.
const VERSION_WITH_SOCKETS: libc::c_long = 9;
const REFER: u64 = 1 << 13;
const RESOLVE_UNIX: u64 = 1 << 16;
const RULE_PATH_BENEATH: libc::c_int = 1;

/// From now on this process and its children can connect only to socket files that one of them has bound. It does
/// nothing on a kernel that lacks this. The process must have set `no_new_privs`.
pub fn refuse_outside_sockets() -> io::Result<()> {
    // SAFETY: with this flag the kernel reads no attributes.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, QUERY_VERSION) };
    if version < VERSION_WITH_SOCKETS {
        return Ok(());
    }
    // Any rule set forbids moving a file to another folder, unless it allows that by name.
    let handled = RESOLVE_UNIX | REFER;
    // SAFETY: the number is the first field of `struct landlock_ruleset_attr`, and the kernel reads no more.
    let rules = check(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, &raw const handled, size_of_val(&handled), 0)
    })?;
    // SAFETY: the call has returned a new descriptor, which nothing else owns.
    let rules = unsafe { OwnedFd::from_raw_fd(rules.try_into().map_err(io::Error::other)?) };
    let root = File::open("/")?;
    let rule = [&REFER.to_ne_bytes()[..], &root.as_raw_fd().to_ne_bytes()].concat();
    // SAFETY: the bytes have the layout of the packed `struct landlock_path_beneath_attr`.
    check(unsafe {
        libc::syscall(libc::SYS_landlock_add_rule, rules.as_raw_fd(), RULE_PATH_BENEATH, rule.as_ptr(), 0)
    })?;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, rules.as_raw_fd(), 0) }).map(drop)
}
