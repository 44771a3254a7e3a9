//! Catching connections to any port without listening on it, so that servers in the sandbox can have them all.
//!
//! Each name gets a number, and an address behind a tun device. A packet to that address is handed straight
//! back to the kernel, now addressed to the agent's one listener, and from an address that spells out the
//! number and the port. Replies are turned back the same way. So there is no table, and the kernel does TCP.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe;

/// All of 240.0.0.0/4, which no real network uses: twelve bits for the number, and sixteen for the port.
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 0);
pub const OWN: Ipv4Addr = address(0);
pub const NAME_SERVER: Ipv4Addr = address(1);
/// The numbers that names may have.
pub const NUMBERS: std::ops::Range<u16> = 2..4095;

const TCP: u8 = 6;
const UDP: u8 = 17;

/// Where the agent listens, on [`OWN`].
#[derive(Clone, Copy)]
pub struct Listeners {
    pub tcp: u16,
    pub dns: u16,
}

pub const fn address(number: u16) -> Ipv4Addr {
    spell(number, 1)
}

const fn spell(number: u16, port: u16) -> Ipv4Addr {
    Ipv4Addr::from_bits(NETMASK.to_bits() | (number as u32) << 16 | port as u32)
}

/// The number and the port that a connection from this address was made to.
pub fn read(spelled: Ipv4Addr) -> (u16, u16) {
    let [a, b, c, d] = spelled.octets();
    (u16::from_be_bytes([a & 0x0f, b]), u16::from_be_bytes([c, d]))
}

pub async fn run(device: OwnedFd, listeners: Listeners) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&device, true)?;
    let (device, mut packet) = (pipe::Receiver::from_owned_fd_unchecked(device)?, vec![0; 1 << 16]);
    loop {
        device.readable().await?;
        // Each read is one packet, so a short one does not mean that no more are waiting.
        while let Ok(size) = device.try_read(&mut packet) {
            if turn(&mut packet[..size], listeners).is_some() {
                // A lost packet is sent again.
                let _ = rustix::io::write(&device, &packet[..size]);
            }
            tokio::task::consume_budget().await;
        }
    }
}

/// `None` for a packet to drop: all but whole IPv4 packets of TCP, and of UDP for the name server.
fn turn(packet: &mut [u8], listeners: Listeners) -> Option<()> {
    let head: [u8; 28] = *packet.first_chunk()?;
    let word = |at: usize| u16::from_be_bytes([head[at], head[at + 1]]);
    let end = |at: usize, port| {
        SocketAddrV4::new([head[at], head[at + 1], head[at + 2], head[at + 3]].into(), word(port))
    };
    let (from, to) = (end(12, 20), end(16, 22));
    let (listener, checksum) = match head[9] {
        _ if head[0] != 0x45 || word(6) & 0x3fff != 0 || *from.ip() != OWN => return None,
        TCP if packet.len() >= 40 => (listeners.tcp, 36),
        UDP if from.port() == listeners.dns || to == SocketAddrV4::new(NAME_SERVER, 53) => {
            (listeners.dns, 26)
        }
        _ => return None,
    };
    let (number, port) = read(*to.ip());
    let (source, ports) = match from.port() == listener {
        true => (address(number), [port, to.port()]),
        false => (spell(number, to.port()), [from.port(), listener]),
    };
    packet[12..20].copy_from_slice(&[source.octets(), OWN.octets()].concat());
    packet[20..24].copy_from_slice(&ports.map(u16::to_be_bytes).concat());
    let turned: [u8; 24] = *packet.first_chunk()?;
    mend(&mut packet[10..12], &head[12..20], &turned[12..20]);
    mend(&mut packet[checksum..][..2], &head[12..24], &turned[12..24]);
    Some(())
}

/// Corrects a checksum for a change to the bytes that it covers, as RFC 1624 has it.
fn mend(checksum: &mut [u8], old: &[u8], new: &[u8]) {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], pair[1]]);
    let words = old.chunks(2).chain([&*checksum]).map(|pair| !word(pair)).chain(new.chunks(2).map(word));
    // To UDP a zero means no checksum, so it takes its other spelling.
    checksum.copy_from_slice(&Some(!sum(words)).filter(|&sum| sum != 0).unwrap_or(0xffff).to_be_bytes());
}

fn sum(words: impl Iterator<Item = u16>) -> u16 {
    words.fold(0, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LISTENERS: Listeners = Listeners { tcp: 7, dns: 8 };

    fn segment(from: (Ipv4Addr, u16), to: (Ipv4Addr, u16), data: u16) -> Vec<u8> {
        let checksum = |bytes: &[u8]| {
            let sum = !sum(bytes.chunks(2).map(|pair| u16::from_be_bytes([pair[0], pair[1]])));
            (if sum == 0 { 0xffff } else { sum }).to_be_bytes()
        };
        let start = [0x45, 0, 0, 42, 0, 0, 0x40, 0, 64, TCP, 0, 0];
        let ports = [from.1, to.1].map(u16::to_be_bytes).concat();
        let mut packet =
            [&start[..], &from.0.octets(), &to.0.octets(), &ports, &[0; 16], &data.to_be_bytes()].concat();
        let sums = (checksum(&packet[..20]), checksum(&[&packet[12..], &[0, TCP, 0, 22]].concat()));
        packet[10..12].copy_from_slice(&sums.0);
        packet[36..38].copy_from_slice(&sums.1);
        packet
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_packet_reaches_the_listener_and_its_reply_comes_from_the_name(number in NUMBERS, port: u16, own in 9u16.., data: u16) {
            let mut out = segment((OWN, own), (address(number), port), data);
            turn(&mut out, LISTENERS).unwrap();
            prop_assert_eq!(out, segment((spell(number, port), own), (OWN, LISTENERS.tcp), data));
            prop_assert_eq!(read(spell(number, port)), (number, port));
            let mut back = segment((OWN, LISTENERS.tcp), (spell(number, port), own), data);
            turn(&mut back, LISTENERS).unwrap();
            prop_assert_eq!(back, segment((address(number), port), (OWN, own), data));
        }

        #[test]
        fn a_damaged_packet_is_dropped_or_stays_inside(length in 0..42usize, at in 0..42usize, byte: u8) {
            let mut packet = segment((OWN, 9), (address(2), 80), 0);
            packet[at] = byte;
            prop_assert!(turn(&mut packet[..length], LISTENERS).is_none() || packet[16..20] == OWN.octets());
        }
    }
}
