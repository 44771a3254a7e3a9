//! Describes a socket and its owner in the same way on every operating system.

use std::net::SocketAddr;

#[derive(Debug, PartialEq)]
pub(super) enum Owner {
    User(u32),
    /// The client has no socket on this machine.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Absent,
    Unknown,
}

/// Unmaps an address. An IPv6 socket reaches an IPv4 server through a mapped address.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
