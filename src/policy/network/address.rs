//! The address guard's table, which tells the addresses of the user's own machine or network from those of the
//! internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const NON_PUBLIC_V4: [([u8; 4], u32, &str); 13] = [
    ([0, 0, 0, 0], 8, "a loopback"),
    ([127, 0, 0, 0], 8, "a loopback"),
    ([10, 0, 0, 0], 8, "a private"),
    ([172, 16, 0, 0], 12, "a private"),
    ([192, 168, 0, 0], 16, "a private"),
    ([100, 64, 0, 0], 10, "a carrier's private"),
    ([169, 254, 0, 0], 16, "a link-local or metadata"),
    // Azure's agent for its virtual machines has a public-looking address.
    ([168, 63, 129, 16], 32, "a metadata"),
    ([192, 0, 0, 0], 24, "a reserved"),
    ([192, 88, 99, 0], 24, "a reserved"),
    ([198, 18, 0, 0], 15, "a reserved"),
    ([224, 0, 0, 0], 4, "a multicast"),
    ([240, 0, 0, 0], 4, "a reserved"),
];

/// Returns the kind of the address with its article, such as "a private", or `None` for a public address.
pub fn non_public_kind(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => kind_of_v4(address),
        IpAddr::V6(address) => kind_of_v6(address),
    }
}

fn kind_of_v4(address: Ipv4Addr) -> Option<&'static str> {
    let is_in =
        |network, length: u32| (address.to_bits() ^ u32::from_be_bytes(network)) >> (32 - length) == 0;
    NON_PUBLIC_V4.iter().find(|(network, length, _)| is_in(*network, *length)).map(|(.., kind)| *kind)
}

fn kind_of_v6(address: Ipv6Addr) -> Option<&'static str> {
    let embedded =
        |high: u16, low: u16| kind_of_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)));
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => Some("a loopback"),
        // NAT64, 6to4 and ISATAP each carry an IPv4 address.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..]
        | [0x2003..=0x3fff, _, _, _, 0 | 0x200, 0x5efe, high, low] => embedded(high, low),
        [0xfc00..=0xfdff, ..] => Some("a private"),
        [0xfe80..=0xfebf, ..] => Some("a link-local"),
        // Teredo is among these addresses.
        [0x2001, 0..0x200, ..] => Some("a reserved"),
        [0x2000..=0x3fff, ..] => None,
        _ => Some("a reserved"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::Host;

    #[test]
    fn each_range_ends_where_it_should() {
        let inner = "0.0.0.0 9.255.255.255/ 10.0.0.0 100.63.255.255/ 100.64.0.0 100.100.100.200 100.128.0.0/ 127.255.0.1 \
            169.254.169.254 168.63.129.16 168.63.129.17/ 172.15.255.255/ 172.31.255.255 172.32.0.0/ 192.0.0.192 192.168.0.1 \
            223.255.255.255/ 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:0:a00:1 fd00:ec2::254 fe80::1 fec0::1 ff02::1 \
            2001::1 64:ff9b:1::1 2001:db8::1/ 64:ff9b::c000:201/";
        for word in inner.split_whitespace() {
            let address = word.trim_end_matches('/').parse().unwrap();
            assert_eq!(non_public_kind(address).is_none(), word.ends_with('/'), "{word}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_spelling_of_an_address_gets_the_same_answer(
            a in prop::sample::select(&[0u8, 9, 10, 100, 127, 169, 172, 192][..]),
            b in prop_oneof![Just(254u8), Just(168), any::<u8>()], c: u8, d: u8,
        ) {
            let address = Ipv4Addr::new(a, b, c, d);
            let (whole, high, low) = (address.to_bits(), u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
            prop_assert!(!(address.is_private() || address.is_loopback() || address.is_link_local()) || kind_of_v4(address).is_some());
            let spellings = [
                format!("{whole}"), format!("0x{whole:X}"), format!("0{a:o}.0x{b:x}.{low}"), format!("[::ffff:{address}]"),
                format!("[64:ff9b::{address}]"), format!("[2002:{high:x}:{low:x}::1]"), format!("[2600::5efe:{address}]"),
            ];
            for spelling in spellings {
                let Ok(Host::Address(parsed)) = spelling.parse() else { panic!("{spelling} is an address") };
                prop_assert_eq!(non_public_kind(parsed), kind_of_v4(address), "{}", spelling);
            }
        }
    }
}
