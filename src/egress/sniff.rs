//! Detects a program's protocol from its first bytes, which are kept to be read again.

use std::io::{self, Cursor};

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;

use crate::wire::Transport;

/// The most bytes that are read to detect a protocol.
const MAX_SNIFFED: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 0x16;
const METHODS: [&str; 10] =
    ["GET ", "HEAD ", "POST ", "PUT ", "PATCH ", "DELETE ", "OPTIONS ", "TRACE ", "CONNECT ", "PRI "];

#[derive(Debug, PartialEq)]
pub enum Protocol {
    Http,
    Tls(ClientHello),
    /// The bytes began as TLS or HTTP, and were broken or endless.
    Malformed,
    Other,
}

#[derive(Debug, PartialEq)]
pub struct ClientHello {
    pub server_name: Option<String>,
    pub protocols: Vec<Vec<u8>>,
}

pub struct Sniffer {
    stream: Box<dyn Transport>,
    seen: Vec<u8>,
}

impl Sniffer {
    pub fn new(stream: impl Transport) -> Self {
        Self { stream: Box::new(stream), seen: Vec::new() }
    }

    /// Reads until the protocol is known. Returns `None` if the program ends without sending a byte. This is
    /// cancel-safe.
    pub async fn detect(&mut self) -> io::Result<Option<Protocol>> {
        loop {
            if let Some(protocol) = classify(&self.seen) {
                return Ok(Some(protocol));
            }
            self.seen.reserve(4096);
            if self.stream.read_buf(&mut self.seen).await? == 0 {
                return Ok(self.seen.first().map(|&first| {
                    if first == TLS_HANDSHAKE { Protocol::Malformed } else { Protocol::Other }
                }));
            }
        }
    }

    pub fn seen(&self) -> &[u8] {
        &self.seen
    }

    /// Returns the connection, to be read from its first byte.
    pub fn rewind(self) -> impl Transport {
        let (reader, writer) = tokio::io::split(self.stream);
        tokio::io::join(Cursor::new(self.seen).chain(reader), writer)
    }
}

/// Returns `None` until there are enough bytes. No pause within a request line makes it pass for another protocol.
fn classify(seen: &[u8]) -> Option<Protocol> {
    let protocol =
        if seen.first() == Some(&TLS_HANDSHAKE) { as_tls(seen) } else { as_text(seen.trim_ascii_start()) };
    protocol.or((seen.len() >= MAX_SNIFFED).then_some(Protocol::Malformed))
}

fn as_tls(mut seen: &[u8]) -> Option<Protocol> {
    let mut acceptor = Acceptor::default();
    while !seen.is_empty() {
        let accepted = acceptor.read_tls(&mut seen).ok().and_then(|_| acceptor.accept().ok());
        let Some(accepted) = accepted else { return Some(Protocol::Malformed) };
        if let Some(hello) = accepted.as_ref().map(|accepted| accepted.client_hello()) {
            let protocols = hello.alpn().into_iter().flatten().map(<[u8]>::to_vec).collect();
            return Some(Protocol::Tls(ClientHello {
                server_name: hello.server_name().map(Into::into),
                protocols,
            }));
        }
    }
    None
}

fn as_text(text: &[u8]) -> Option<Protocol> {
    let line = text.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let has_version =
        line.windows(6).any(|part| part[0].is_ascii_whitespace() && part[1..].eq_ignore_ascii_case(b"HTTP/"));
    if has_version && line.first().is_some_and(u8::is_ascii_alphabetic) {
        return Some(Protocol::Http);
    }
    let may_begin =
        |method: &&str| method.bytes().zip(line).all(|(wanted, found)| wanted.eq_ignore_ascii_case(found));
    (line.len() < text.len() || !METHODS.iter().any(may_begin)).then_some(Protocol::Other)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, LazyLock};

    use proptest::prelude::*;

    use super::*;

    static HELLO: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let config = crate::egress::roots::client(Vec::new()).unwrap();
        let mut client =
            rustls::ClientConnection::new(Arc::new(config), "a.test".try_into().unwrap()).unwrap();
        let mut hello = Vec::new();
        client.write_tls(&mut hello).unwrap();
        hello
    });

    #[test]
    fn other_protocols_are_detected_at_once() {
        for other in
            [&b"SSH-2.0-OpenSSH\r\n"[..], b"\0\0\0\x08\x04\xd2\x16\x2f", b"GET key\r\n", b"ping", b"*1\r\n"]
        {
            assert_eq!(classify(other), Some(Protocol::Other), "{other:?}");
        }
        assert_eq!(classify(&[b'\n'; MAX_SNIFFED]), Some(Protocol::Malformed));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_cut_makes_a_request_pass_for_something_else(line in r"[\r\n]{0,3}(GET|post|PRI) /[ -~]{0,9} HTTP/1\.1\r\n") {
            prop_assert_eq!(classify(line.as_bytes()), Some(Protocol::Http));
            prop_assert!((0..line.len()).all(|cut| classify(&line.as_bytes()[..cut]).is_none_or(|found| found == Protocol::Http)));
        }

        #[test]
        fn a_cut_or_damaged_hello_is_never_another_protocol(at: prop::sample::Index, byte: u8) {
            let mut hello = HELLO.clone();
            let at = 1 + at.index(HELLO.len() - 1);
            prop_assert_eq!(classify(&hello), Some(Protocol::Tls(ClientHello { server_name: Some("a.test".into()), protocols: vec![] })));
            prop_assert_eq!(classify(&hello[..at]), None);
            hello[at] = byte;
            prop_assert!(!matches!(classify(&hello), Some(Protocol::Http | Protocol::Other)));
        }
    }
}
