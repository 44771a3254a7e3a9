//! Catching connections to any port without listening on it, so that servers in the sandbox can have them all.
//!
//! Each name gets a number, and an address behind a tun device. A packet to that address is handed straight back to the
//! kernel, now addressed to the guest's one listener, and from an address that encodes the number and the port. Replies
//! are rewritten the same way. So there is no table, and the kernel does TCP.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe;

use crate::jail::network::{TUN_ADDRESS, TUN_NAME_SERVER, TUN_NETMASK};

/// The numbers that names may have.
pub const NUMBERS: std::ops::Range<u16> = 2..4095;

const TCP: u8 = 6;
const UDP: u8 = 17;

/// The ports on which the guest listens, at [`TUN_ADDRESS`].
#[derive(Clone, Copy)]
pub struct Listeners {
    pub tcp: u16,
    pub dns: u16,
}

pub const fn address(number: u16) -> Ipv4Addr {
    encode_address(number, 1)
}

const fn encode_address(number: u16, port: u16) -> Ipv4Addr {
    Ipv4Addr::from_bits(TUN_NETMASK.to_bits() | (number as u32) << 16 | port as u32)
}

/// Returns the number and the port that a connection from this address was made to.
pub fn decode_address(address: Ipv4Addr) -> (u16, u16) {
    let [a, b, c, d] = address.octets();
    (u16::from_be_bytes([a & 0x0f, b]), u16::from_be_bytes([c, d]))
}

pub async fn run(device: OwnedFd, listeners: Listeners) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&device, true)?;
    let device = pipe::Receiver::from_owned_fd_unchecked(device)?;
    let mut packet = vec![0; 1 << 16];
    loop {
        device.readable().await?;
        // Each read is one packet, so a short one does not mean that no more are waiting.
        while let Ok(size) = device.try_read(&mut packet) {
            if rewrite(&mut packet[..size], listeners).is_some() {
                // A lost packet is sent again.
                let _ = rustix::io::write(&device, &packet[..size]);
            }
            tokio::task::consume_budget().await;
        }
    }
}

/// Rewrites a packet's addresses and ports in place. Returns `None` for a packet to drop, which is any but a whole IPv4
/// packet of TCP, or of UDP for the name server.
fn rewrite(packet: &mut [u8], listeners: Listeners) -> Option<()> {
    let head: [u8; 28] = *packet.first_chunk()?;
    let word = |at: usize| u16::from_be_bytes([head[at], head[at + 1]]);
    let end = |at: usize, port| {
        SocketAddrV4::new([head[at], head[at + 1], head[at + 2], head[at + 3]].into(), word(port))
    };
    let from = end(12, 20);
    let to = end(16, 22);
    let (listener, checksum) = match head[9] {
        _ if head[0] != 0x45 || word(6) & 0x3fff != 0 || *from.ip() != TUN_ADDRESS => return None,
        TCP if packet.len() >= 40 => (listeners.tcp, 36),
        UDP if from.port() == listeners.dns || to == SocketAddrV4::new(TUN_NAME_SERVER, 53) => {
            (listeners.dns, 26)
        }
        _ => return None,
    };
    let (number, port) = decode_address(*to.ip());
    let (source, ports) = if from.port() == listener {
        (address(number), [port, to.port()])
    } else {
        (encode_address(number, to.port()), [from.port(), listener])
    };
    packet[12..20].copy_from_slice(&[source.octets(), TUN_ADDRESS.octets()].concat());
    packet[20..24].copy_from_slice(&ports.map(u16::to_be_bytes).concat());
    let rewritten: [u8; 24] = *packet.first_chunk()?;
    update_checksum(&mut packet[10..12], &head[12..20], &rewritten[12..20]);
    update_checksum(&mut packet[checksum..][..2], &head[12..24], &rewritten[12..24]);
    Some(())
}

/// Corrects a checksum for a change to the bytes that it covers, as RFC 1624 has it.
fn update_checksum(checksum: &mut [u8], old: &[u8], new: &[u8]) {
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

    #[test]
    fn the_device_and_the_name_server_have_the_reserved_numbers() {
        assert_eq!([TUN_ADDRESS, TUN_NAME_SERVER], [address(0), address(1)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_packet_reaches_the_listener_and_its_reply_comes_from_the_name(number in NUMBERS, port: u16, own in 9u16.., data: u16) {
            let mut out = segment((TUN_ADDRESS, own), (address(number), port), data);
            rewrite(&mut out, LISTENERS).unwrap();
            prop_assert_eq!(out, segment((encode_address(number, port), own), (TUN_ADDRESS, LISTENERS.tcp), data));
            prop_assert_eq!(decode_address(encode_address(number, port)), (number, port));
            let mut back = segment((TUN_ADDRESS, LISTENERS.tcp), (encode_address(number, port), own), data);
            rewrite(&mut back, LISTENERS).unwrap();
            prop_assert_eq!(back, segment((address(number), port), (TUN_ADDRESS, own), data));
        }

        #[test]
        fn a_damaged_packet_is_dropped_or_stays_inside(length in 0..42usize, at in 0..42usize, byte: u8) {
            let mut packet = segment((TUN_ADDRESS, 9), (address(2), 80), 0);
            packet[at] = byte;
            prop_assert!(rewrite(&mut packet[..length], LISTENERS).is_none() || packet[16..20] == TUN_ADDRESS.octets());
        }
    }
}
