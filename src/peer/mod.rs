//! Finds which user's program made a TCP connection on loopback. The kernel is asked, so a client needs no token.
//!
//! A connection whose owner cannot be found is refused.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(test, not(target_os = "linux")))]
mod lsof;
mod socket;

use std::net::SocketAddr;
use std::sync::LazyLock;

#[cfg(target_os = "linux")]
use self::linux::owner;
#[cfg(not(target_os = "linux"))]
use self::lsof::owner;
use self::socket::{Owner, canonical};
use crate::util::blocking;

/// Holds the id of the user who ran `sudo`.
pub const SUDO_VARIABLE: &str = "SUDO_UID";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Client {
    Own,
    /// Under WSL, the client may be a program of any Windows user, and has to show a secret.
    OnWindows,
    Other,
}

pub fn is_wsl() -> bool {
    static IS_WSL: LazyLock<bool> = LazyLock::new(|| {
        rustix::system::uname().release().to_string_lossy().to_lowercase().contains("microsoft")
    });
    *IS_WSL
}

/// The users who may connect: this process's user, root, and the user who became root to start this process.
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

    /// Identifies a client by the owner of its end of the connection.
    pub async fn identify(self, client: SocketAddr, server: SocketAddr) -> Client {
        let owner = blocking(move || Ok(owner(canonical(client), canonical(server)))).await;
        self.classify(&owner.unwrap_or(Owner::Unknown), is_wsl())
    }

    /// WSL relays a connection from Windows as root, or with mirrored networking gives it no socket on this side.
    fn classify(self, owner: &Owner, is_wsl: bool) -> Client {
        match owner {
            Owner::User(0) | Owner::Absent if is_wsl => Client::OnWindows,
            Owner::User(user) if self.0.contains(user) => Client::Own,
            _ => Client::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_wsl_what_may_come_from_windows_is_not_taken_for_the_user() {
        let owners = [Owner::User(1000), Owner::User(0), Owner::Absent, Owner::User(1001), Owner::Unknown];
        let on = |is_wsl| owners.each_ref().map(|owner| Users([0, 1000]).classify(owner, is_wsl));
        assert_eq!(on(false), [Client::Own, Client::Own, Client::Other, Client::Other, Client::Other]);
        assert_eq!(
            on(true),
            [Client::Own, Client::OnWindows, Client::OnWindows, Client::Other, Client::Other]
        );
    }
}
