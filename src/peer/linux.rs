//! Finds a socket's owner on Linux: by `sock_diag`, or from the slower tables in /proc where the kernel lacks that.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::socket::{Owner, canonical};

/// What the kernel says of one socket.
#[derive(Debug, PartialEq)]
struct Socket {
    user: u32,
    inode: u64,
}

pub(super) fn owner(client: SocketAddr, server: SocketAddr) -> Owner {
    let in_tables = || {
        let table = |name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
        ["tcp", "tcp6"].into_iter().find_map(|name| find_in_table(&table(name), client, server))
    };
    match ask_kernel(client, server).or_else(in_tables) {
        // A socket that its program has closed is listed as root's, whoever had it.
        Some(Socket { inode: 0, .. }) => Owner::Unknown,
        Some(Socket { user, .. }) => Owner::User(user),
        None => Owner::Absent,
    }
}

/// The request is an `inet_diag_req_v2`, and the answer an `inet_diag_msg`. Each follows a header of 16 bytes.
fn ask_kernel(client: SocketAddr, server: SocketAddr) -> Option<Socket> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const IPPROTO_TCP: u8 = 6;
    const LENGTH: u32 = 72;
    const EVERY_STATE: [u8; 4] = [0xff; 4];
    const NO_COOKIE: [u8; 8] = [0xff; 8];
    let padded = |end: SocketAddr| match end.ip() {
        IpAddr::V4(address) => [&address.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(address) => address.octets().into(),
    };
    let family = if client.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let ports = [client.port().to_be_bytes(), server.port().to_be_bytes()].concat();
    let header = [
        &LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
    ];
    let selection = [u8::try_from(family.as_raw()).ok()?, IPPROTO_TCP, 0, 0];
    let id = [&ports[..], &padded(client), &padded(server), &[0; 4], &NO_COOKIE];
    let request = [&header.concat()[..], &selection, &EVERY_STATE, &id.concat()].concat();

    let kernel = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )
    .ok()?;
    rustix::net::send(&kernel, &request, SendFlags::empty()).ok()?;
    let mut answer = [0; 512];
    let (length, _) = rustix::net::recv(&kernel, &mut answer, RecvFlags::DONTWAIT).ok()?;
    let number = |at: usize| Some(u32::from_ne_bytes(*answer[..length].get(at..)?.first_chunk()?));
    // If the connection is gone, the kernel answers with any listener on the client's port.
    let is_that_socket = answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() && answer[20..24] == ports;
    is_that_socket.then_some(Socket { user: number(80)?, inode: number(84)?.into() })
}

fn find_in_table(table: &str, client: SocketAddr, server: SocketAddr) -> Option<Socket> {
    table.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, near, far, _, _, _, _, user, _, inode, ..]
            if (address(near)?, address(far)?) == (client, server) =>
        {
            Some(Socket { user: user.parse().ok()?, inode: inode.parse().ok()? })
        }
        _ => None,
    })
}

/// The tables give an address as words of 32 bits, each in the machine's byte order.
fn address(field: &str) -> Option<SocketAddr> {
    let (words, port) = field.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(canonical(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?)))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_sources_name_the_owner_until_it_closes_its_socket() {
        let own = Owner::User(rustix::process::geteuid().as_raw());
        let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
        let ways = [
            ("127.0.0.1", "127.0.0.1", "tcp"),
            ("127.0.0.1", "::ffff:127.0.0.1", "tcp6"),
            ("::1", "::1", "tcp6"),
        ];
        for (bound, dialled, table) in ways.into_iter().filter(|(.., table)| has_ipv6 || *table == "tcp") {
            let listener = TcpListener::bind((bound, 0)).unwrap();
            let server = listener.local_addr().unwrap();
            let stream = TcpStream::connect((dialled, server.port())).unwrap();
            let (_accepted, client) = listener.accept().unwrap();
            let table = fs::read_to_string(format!("/proc/net/{table}")).unwrap();
            let expected = Socket {
                user: rustix::process::geteuid().as_raw(),
                inode: rustix::fs::fstat(&stream).unwrap().st_ino,
            };
            assert_eq!(ask_kernel(client, server).as_ref(), Some(&expected));
            assert_eq!(find_in_table(&table, client, server), Some(expected));
            // The listener is not taken for a client that has its port.
            assert_eq!(ask_kernel(server, SocketAddr::new(server.ip(), 1)), None);
            stream.shutdown(Shutdown::Write).unwrap();
            assert_eq!(owner(client, server), own);
        }
    }

    #[test]
    fn a_closed_socket_is_not_taken_for_roots() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        drop(TcpStream::connect(server).unwrap());
        let (mut accepted, client) = listener.accept().unwrap();
        std::io::Read::read_to_end(&mut accepted, &mut Vec::new()).unwrap();
        assert_eq!(owner(client, server), Owner::Unknown);
    }
}
