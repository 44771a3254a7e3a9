//! Finds a socket's owner on macOS, with the system's `lsof`. An ordinary user is shown only their own sockets.

use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};
use std::time::Duration;

use super::socket::Owner;
use crate::util::program;

#[cfg_attr(target_os = "linux", expect(dead_code))]
pub(super) fn owner(client: SocketAddr, server: SocketAddr) -> Owner {
    const LSOF_TIMEOUT: Duration = Duration::from_secs(60);
    let mut lsof = Command::new("/usr/sbin/lsof");
    lsof.args(["-nPwb", "-Fun", &format!("-iTCP:{}", client.port())]).env_clear();
    program::output(lsof.stdin(Stdio::null()), LSOF_TIMEOUT)
        .map_or(Owner::Unknown, |output| find(&String::from_utf8_lossy(&output.stdout), client, server))
}

/// Each line is one field, named by its first letter: a process, its user, or the name of one of its sockets.
fn find(fields: &str, client: SocketAddr, server: SocketAddr) -> Owner {
    let is_clients = |name: &str| {
        name.split_once("->").is_some_and(|(near, far)| is_at(near, client) && is_at(far, server))
    };
    let mut user = None;
    for (letter, value) in fields.lines().filter_map(|line| line.split_at_checked(1)) {
        match letter {
            "p" => user = None,
            "u" => user = value.parse().ok(),
            "n" if is_clients(value) => return user.map_or(Owner::Unknown, Owner::User),
            _ => {}
        }
    }
    Owner::Unknown
}

/// An IPv6 socket's IPv4 address is printed in the mapped form or in the compatible one.
fn is_at(text: &str, end: SocketAddr) -> bool {
    text.parse().is_ok_and(|found: SocketAddr| {
        let is_same_host = match (found.ip(), end.ip()) {
            (IpAddr::V6(found), IpAddr::V4(wanted)) => found.to_ipv4() == Some(wanted),
            (found, wanted) => found == wanted,
        };
        is_same_host && found.port() == end.port()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_end_is_told_from_the_servers() {
        let client = ([127, 0, 0, 1], 50).into();
        let server = ([127, 0, 0, 1], 60).into();
        let servers = "p1\nu501\nf9\nn127.0.0.1:60->127.0.0.1:50\n";
        assert_eq!(find(servers, client, server), Owner::Unknown);
        for host in ["127.0.0.1", "[::127.0.0.1]", "[::ffff:127.0.0.1]"] {
            let both = format!("{servers}p2\nu502\nf3\nn{host}:50->{host}:60\n");
            assert_eq!(find(&both, client, server), Owner::User(502));
        }
    }
}
