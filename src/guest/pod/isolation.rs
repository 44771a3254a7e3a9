//! Keeping commands from the pod's network, or else finding out whether the cluster does.

use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use rustix::thread::UnshareFlags;

use crate::jail::account::Account;
use crate::jail::network;
use crate::sys;
use crate::wire::pod::{NODE_VARIABLE, NetworkIsolation, USER};
use crate::wire::{SetupError, Step};

const KUBELET_PORT: u16 = 10250;
/// How long a probe waits, which is long enough for a lost packet to be sent again.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1200);
/// A network plugin may apply its policies to a new pod a moment late.
const PROBE_RETRIES: u32 = 10;
const PROBE_RETRY_DELAY: Duration = Duration::from_millis(300);

/// Isolates the network if it can, and returns what keeps commands from it. If this process gets namespaces of its own,
/// it becomes `account` there.
pub fn isolate_network(account: &Account) -> Result<NetworkIsolation, SetupError> {
    // The usual system call filter forbids this. gVisor and Kata do not apply it.
    if sys::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET).is_ok() {
        map_ids(account).step("map the user")?;
        match network::bring_up_loopback() {
            // gVisor's loopback is up from the start, and takes no flags.
            Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => {}
            raised => raised.step("set up the loopback network")?,
        }
        return if has_only_loopback()? {
            Ok(NetworkIsolation::Namespace)
        } else {
            Ok(NetworkIsolation::Missing("an interface".into()))
        };
    } else if has_only_loopback()? {
        return Ok(NetworkIsolation::NoInterface);
    }
    let targets = probe_targets().ok_or(io::ErrorKind::NotFound).step("learn the cluster's addresses")?;
    let mut answering = first_to_answer(&targets);
    for _ in 0..PROBE_RETRIES {
        if answering.is_none() {
            break;
        }
        std::thread::sleep(PROBE_RETRY_DELAY);
        answering = first_to_answer(&targets);
    }
    Ok(answering.map_or(NetworkIsolation::Unreachable, NetworkIsolation::Missing))
}

fn map_ids(account: &Account) -> io::Result<()> {
    // gVisor has no such file.
    let _ = fs::write("/proc/self/setgroups", "deny");
    fs::write("/proc/self/uid_map", format!("{} {USER} 1", account.uid))?;
    fs::write("/proc/self/gid_map", format!("{} {USER} 1", account.gid))
}

fn has_only_loopback() -> Result<bool, SetupError> {
    let table = fs::read_to_string("/proc/self/net/dev").step("list the network's interfaces")?;
    Ok(is_only_loopback(&table))
}

/// Returns whether /proc/net/dev lists no usable interface but loopback. Where a tunnel's driver is loaded, every
/// namespace has an idle device of its kind, which only root could set up.
fn is_only_loopback(table: &str) -> bool {
    const IDLE: [&str; 10] =
        ["lo", "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"];
    table.lines().filter_map(|line| line.rsplit_once(':')).all(|(name, _)| IDLE.contains(&name.trim()))
}

/// Returns the two servers that are known to be up, since the host has just connected through both.
fn probe_targets() -> Option<[(&'static str, SocketAddr); 2]> {
    let address = |name| std::env::var(name).ok()?.parse::<IpAddr>().ok();
    let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?.parse().ok()?;
    Some([
        ("the API server", (address("KUBERNETES_SERVICE_HOST")?, port).into()),
        ("the node's kubelet", (address(NODE_VARIABLE)?, KUBELET_PORT).into()),
    ])
}

fn first_to_answer(targets: &[(&str, SocketAddr); 2]) -> Option<String> {
    std::thread::scope(|scope| {
        let tries = targets.map(|(name, address)| {
            scope.spawn(move || {
                TcpStream::connect_timeout(&address, PROBE_TIMEOUT)
                    .ok()
                    .map(|_| format!("{name} at {address}"))
            })
        });
        tries.into_iter().find_map(|one| one.join().unwrap_or_else(|_| Some("a server".into())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_interface_but_the_idle_ones_is_a_way_out() {
        let table = "Inter-|   Receive\n face |bytes\n    lo: 0 0\n tunl0: 0 0\n";
        assert!(is_only_loopback(table));
        assert!(
            ["eth0", "lo0", "lo:1"].iter().all(|name| !is_only_loopback(&format!("{table} {name}: 0 0\n")))
        );
    }
}
