//! The TCP ports that commands listen on.
//!
//! To list a namespace's sockets, Linux walks the whole host's table, which takes several times as long as a short
//! command. Counting them is quick.

use std::cell::RefCell;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::process::Pid;

use crate::guest::process_tree::commands;

const MAX_PORTS: usize = 64;
/// The longest that a listener goes unseen, if another socket has closed as it opened.
pub const MAX_CACHE_AGE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Ports {
    /// The guest's listeners, which are left out.
    own: RefCell<Vec<SocketAddr>>,
    last: RefCell<Option<Reading>>,
}

struct Reading {
    at: Instant,
    counts: Option<[usize; 2]>,
    ports: Vec<u16>,
}

impl Ports {
    pub fn exclude(&self, own: SocketAddr) {
        self.own.borrow_mut().push(own);
    }

    /// Returns the ports that commands listen on. While the number of sockets stays the same, an earlier answer is
    /// reused up to `max_age`.
    pub fn listening(&self, max_age: Duration) -> Vec<u16> {
        let commands = commands();
        let mut last = self.last.borrow_mut();
        let counts = if commands.is_empty() { None } else { count_sockets() };
        let still_holds =
            |last: &Reading| counts.is_some() && last.counts == counts && last.at.elapsed() < max_age;
        let reading = last.take().filter(still_holds).unwrap_or_else(|| Reading {
            at: Instant::now(),
            counts,
            ports: self.read(&commands, counts),
        });
        last.insert(reading).ports.clone()
    }

    fn read(&self, commands: &[Pid], counts: Option<[usize; 2]>) -> Vec<u16> {
        let own = self.own.borrow();
        // Under gVisor the guest's own folder is covered.
        let table =
            |name| commands.iter().find_map(|pid| fs::read_to_string(format!("/proc/{pid}/net/{name}")).ok());
        let [has_ipv4, has_ipv6] = counts.map_or([true; 2], |[ipv4, ipv6]| [ipv4 != own.len(), ipv6 != 0]);
        let tables = [has_ipv4.then_some("tcp"), has_ipv6.then_some("tcp6")];
        let tables = Vec::from_iter(tables.into_iter().flatten().filter_map(table));
        let addresses = tables.iter().flat_map(|table| table.lines()).filter_map(listener);
        let mut ports = Vec::from_iter(addresses.filter(|at| !own.contains(at)).map(|at| at.port()));
        ports.sort_unstable();
        ports.dedup();
        ports.truncate(MAX_PORTS);
        ports
    }
}

/// Counts the TCP sockets that listen or are connected, for IPv4 and for IPv6. gVisor counts none, not even the
/// guest's.
fn count_sockets() -> Option<[usize; 2]> {
    let count = |file, label| {
        let text = fs::read_to_string(format!("/proc/self/net/{file}")).ok()?;
        text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
    };
    let first = count("sockstat", "TCP: inuse").filter(|&count| count > 0)?;
    Some([first, count("sockstat6", "TCP6: inuse").unwrap_or(0)])
}

/// Parses a line of /proc/net/tcp or tcp6, if its socket listens. Of an IPv6 address only the port is kept.
fn listener(line: &str) -> Option<SocketAddr> {
    const LISTEN: &str = "0A";
    let mut fields = line.split_whitespace().skip(1);
    let (address, port) = fields.next()?.split_once(':').filter(|_| fields.nth(1) == Some(LISTEN))?;
    let address = u32::from_str_radix(address, 16).ok().filter(|_| address.len() == 8).unwrap_or(0);
    Some((Ipv4Addr::from(address.to_ne_bytes()), u16::from_str_radix(port, 16).ok()?).into())
}
