//! As much of DNS as it takes to tell a program a name's stand-in address. No query is passed on.

use std::net::Ipv4Addr;

const HEADER: usize = 12;
const A_IN: [u8; 4] = [0, 1, 0, 1];
const HTTPS_IN: [u8; 4] = [0, 65, 0, 1];
const NO_SUCH_NAME: u8 = 3;

pub struct Query {
    pub name: String,
    /// The header and the question, as they came.
    start: Vec<u8>,
}

impl Query {
    /// Parses a packet. Returns `None` for all but a standard query with one question.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let [_, _, flags, _, 0, 1, ..] = *packet.first_chunk::<HEADER>()? else { return None };
        let mut labels: Vec<&str> = Vec::new();
        let mut at = HEADER;
        while let length @ 1.. = usize::from(*packet.get(at)?) {
            let label = packet.get(at + 1..at + 1 + length).filter(|_| length < 64 && at < 255)?;
            let is_plain = |byte: &u8| byte.is_ascii_graphic() && *byte != b'.';
            labels.push(str::from_utf8(label).ok().filter(|_| label.iter().all(is_plain))?);
            at += 1 + length;
        }
        let start = packet.get(..at + 1 + A_IN.len()).filter(|_| flags & 0xf8 == 0)?.to_vec();
        // A browser asks about `host:8443` under the name `_8443._https.host`.
        if start.ends_with(&HTTPS_IN)
            && matches!(labels[..], [port, "_https", _, ..] if port.starts_with('_'))
        {
            labels.drain(..2);
        }
        Some(Self { name: labels.join(".").to_ascii_lowercase(), start })
    }

    /// Builds the answer, which may be cached for a second. A name with an address has no record of any other type.
    pub fn answer(mut self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let record = address.filter(|_| self.start.ends_with(&A_IN));
        let flags = [0x84 | self.start[2] & 1, 0x80 | if address.is_some() { 0 } else { NO_SUCH_NAME }];
        self.start[2..HEADER].copy_from_slice(&[
            flags[0],
            flags[1],
            0,
            1,
            0,
            record.is_some().into(),
            0,
            0,
            0,
            0,
        ]);
        if let Some(address) = record {
            self.start.extend([&[0xc0, 12][..], &A_IN, &[0, 0, 0, 1, 0, 4], &address.octets()].concat());
        }
        self.start
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\x01\x01A\x04test\0\0\x01\0\x01EDNS";

    #[test]
    fn a_name_gets_its_address_or_does_not_exist() {
        let query = || Query::parse(QUERY).unwrap();
        assert_eq!(query().name, "a.test");
        let found = b"id\x85\x80\0\x01\0\x01\0\0\0\0\x01A\x04test\0\0\x01\0\x01\xc0\x0c\0\x01\0\x01\0\0\0\x01\0\x04\x01\x02\x03\x04";
        assert_eq!(query().answer(Some([1, 2, 3, 4].into())), found);
        assert_eq!(query().answer(None), b"id\x85\x83\0\x01\0\0\0\0\0\0\x01A\x04test\0\0\x01\0\x01");
    }

    #[test]
    fn a_question_about_a_hosts_https_port_is_about_that_host() {
        let name = |kind: &[u8]| {
            let question = b"\x05_8443\x06_https\x01a\x04test\0";
            Query::parse(&[&QUERY[..HEADER], question, kind].concat()).unwrap().name
        };
        assert_eq!([name(&HTTPS_IN), name(&A_IN)], ["a.test", "_8443._https.a.test"]);
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 4096, ..crate::seeded() })]

        #[test]
        fn any_damage_gives_no_answer_or_a_short_one(
            changes in prop::collection::vec((0..QUERY.len(), any::<u8>()), 0..4),
            rest in prop::collection::vec(0x20..0x41u8, 0..600),
            cut in 0..700usize,
        ) {
            let mut packet = [QUERY, &rest].concat();
            changes.into_iter().for_each(|(at, byte)| packet[at] = byte);
            packet.truncate(cut);
            if let Some(query) = Query::parse(&packet) {
                prop_assert!(query.name.bytes().all(|byte| byte.is_ascii_graphic()));
                let answer = query.answer(Some(Ipv4Addr::LOCALHOST));
                prop_assert!(answer.len() <= 512 && answer[..2] == packet[..2] && Query::parse(&answer).is_none());
            }
        }
    }
}
