//! Keeping commands from the pod's network, or else finding out whether the cluster does.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use rustix::thread::UnshareFlags;

use crate::guest::Account;
use crate::jail::network;
use crate::sys;
use crate::wire::pod::{NODE_VARIABLE, USER, Wall};
use crate::wire::{SetupError, Step};

const KUBELET_PORT: u16 = 10250;
/// Long enough for a lost packet to be sent again.
const SILENCE: Duration = Duration::from_millis(1200);
/// A network plugin may apply its policies to a new pod a moment late.
const TRIES: (u32, Duration) = (10, Duration::from_millis(300));

/// In namespaces of its own, this process becomes `account`.
pub fn raise(account: &Account) -> Result<Wall, SetupError> {
    // The usual system call filter forbids this. gVisor and Kata do not apply it.
    if sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET).is_ok() {
        map(account).step("map the user")?;
        match network::raise_loopback() {
            // gVisor's is up from the start, and takes no flags.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {}
            raised => raised.step("set up the loopback network")?,
        }
        return if has_only_loopback()? {
            Ok(Wall::Namespace)
        } else {
            Ok(Wall::Missing("an interface".into()))
        };
    } else if has_only_loopback()? {
        return Ok(Wall::NoInterface);
    }
    let neighbours = neighbours().ok_or(io::ErrorKind::NotFound).step("learn the cluster's addresses")?;
    let mut answering = first_to_answer(&neighbours);
    for _ in 0..TRIES.0 {
        if answering.is_none() {
            break;
        }
        std::thread::sleep(TRIES.1);
        answering = first_to_answer(&neighbours);
    }
    Ok(answering.map_or(Wall::Silence, Wall::Missing))
}

fn map(account: &Account) -> io::Result<()> {
    // gVisor has no such file.
    let _ = fs::write("/proc/self/setgroups", "deny");
    fs::write("/proc/self/uid_map", format!("{} {USER} 1", account.uid))?;
    fs::write("/proc/self/gid_map", format!("{} {USER} 1", account.gid))
}

fn has_only_loopback() -> Result<bool, SetupError> {
    let table = fs::read_to_string("/proc/self/net/dev").step("list the network's interfaces")?;
    Ok(is_only_loopback(&table))
}

/// Where a tunnel's driver is loaded, every namespace has an idle device of its kind, which only root could set up.
fn is_only_loopback(table: &str) -> bool {
    const IDLE: [&str; 10] =
        ["lo", "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"];
    table.lines().filter_map(|line| line.rsplit_once(':')).all(|(name, _)| IDLE.contains(&name.trim()))
}

/// The two servers that are known to be up, since the host has just spoken through both.
fn neighbours() -> Option<[(&'static str, SocketAddr); 2]> {
    let address = |name| std::env::var(name).ok()?.parse::<IpAddr>().ok();
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?.parse().ok()?;
    Some([
        ("the API server", (address("KUBERNETES_SERVICE_HOST")?, port).into()),
        ("the node's kubelet", (address(NODE_VARIABLE)?, KUBELET_PORT).into()),
    ])
}

fn first_to_answer(neighbours: &[(&str, SocketAddr); 2]) -> Option<String> {
    std::thread::scope(|scope| {
        let tries = neighbours.map(|(name, address)| {
            scope.spawn(move || {
                TcpStream::connect_timeout(&address, SILENCE).ok().map(|_| format!("{name} at {address}"))
            })
        });
        tries.into_iter().find_map(|one| one.join().unwrap_or_else(|_| Some("a server".into())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_interface_but_the_idle_ones_is_a_road() {
        let table = "Inter-|   Receive\n face |bytes\n    lo: 0 0\n tunl0: 0 0\n";
        assert!(is_only_loopback(table));
        assert!(
            ["eth0", "lo0", "lo:1"].iter().all(|name| !is_only_loopback(&format!("{table} {name}: 0 0\n")))
        );
    }
}
