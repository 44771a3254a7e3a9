//! Which user's program made a TCP connection on loopback. The kernel is asked, so a client needs no token.
//!
//! A connection whose owner cannot be found is refused.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(test, not(target_os = "linux")))]
mod lsof;

use std::net::SocketAddr;

#[cfg(target_os = "linux")]
use self::linux::owner;
#[cfg(not(target_os = "linux"))]
use self::lsof::owner;
use crate::threads::blocking;

/// Holds the id of the user who ran `sudo`.
pub const SUDO_VARIABLE: &str = "SUDO_UID";

#[derive(Debug, PartialEq)]
enum Owner {
    User(u32),
    /// A program on the Windows side of WSL, which can read the Linux user's files too.
    #[cfg(target_os = "linux")]
    Windows,
    Unknown,
}

/// This process's user, root, and the user who became root to start this process.
#[derive(Clone, Copy)]
pub struct Users([u32; 2]);

impl Users {
    /// `sudo_user` is the value of [`SUDO_VARIABLE`].
    pub fn with_sudo_user(sudo_user: Option<&str>) -> Self {
        match rustix::process::geteuid().as_raw() {
            0 => Self([0, sudo_user.and_then(|id| id.parse().ok()).unwrap_or(0)]),
            own => Self([0, own]),
        }
    }

    /// Whether one of these users owns the client's end of a connection.
    pub async fn own_client(self, client: SocketAddr, server: SocketAddr) -> bool {
        match blocking(move || Ok(owner(canonical(client), canonical(server)))).await {
            Ok(Owner::User(user)) => self.0.contains(&user),
            #[cfg(target_os = "linux")]
            Ok(Owner::Windows) => true,
            Ok(Owner::Unknown) | Err(_) => false,
        }
    }
}

/// An IPv6 socket reaches an IPv4 server through a mapped address.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
