//! Builds the certificate database from which Chromium, through NSS, learns to trust a sandbox's authority.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use md5::{Digest, Md5};
use rusqlite::{Connection, MAIN_DB};

use crate::api::{Error, Result};

/// NSS keeps a PKCS #11 object in each row, and names each column after an attribute's number.
///
/// The first row is the certificate: class (a0), token (a1), private (a2), label (a3), issuer (a81), serial number (a82),
/// value (a11), type (a80), subject (a101) and id (a102). The second says that it may sign for servers (ace536358), and
/// not for clients, code or mail. It names the certificate by its SHA-1 (ace5363b4) and its MD5 (ace5363b5).
const TABLE: &str = "PRAGMA page_size = 1024;
    CREATE TABLE nssPublic (id, a0, a1, a2, a3, a81, a82, a11, a80, a101, a102,
        ace536358, ace536359, ace53635a, ace53635b, ace536360, ace5363b4, ace5363b5)";
const ROWS: &str = "INSERT INTO nssPublic VALUES
    (1, x'00000001', x'01', x'00', ?1, ?2, ?3, ?4, x'00000000', ?2, ?5, NULL, NULL, NULL, NULL, NULL, NULL, NULL),
    (2, x'ce534353', x'01', x'00', ?1, ?2, ?3, NULL, NULL, NULL, NULL,
        x'ce534352', x'ce534353', x'ce534353', x'ce534353', x'00', ?5, ?6)";

/// Returns the content of a `cert9.db` that trusts one self-signed certificate.
pub fn database(certificate: &[u8]) -> Result<Vec<u8>> {
    let (serial, name) =
        serial_and_issuer(certificate).ok_or_else(|| Error::internal("the certificate is not in DER"))?;
    let sha1 = digest(&SHA1_FOR_LEGACY_USE_ONLY, certificate);
    let md5 = Md5::digest(certificate);
    let values: [&[u8]; 6] = [b"Fumehood", name, serial, certificate, sha1.as_ref(), &md5];
    let build = || -> rusqlite::Result<Vec<u8>> {
        let mut connection = Connection::open_in_memory()?;
        connection.execute_batch(TABLE)?;
        connection.execute(ROWS, values)?;
        connection.serialize(MAIN_DB).map(|content| content.to_vec())
    };
    build().map_err(Error::internal)
}

fn serial_and_issuer(certificate: &[u8]) -> Option<(&[u8], &[u8])> {
    let signed = Element::first(Element::first(certificate)?.content)?;
    let version = Element::first(signed.content)?;
    let serial = Element::first(version.rest)?;
    let algorithm = Element::first(serial.rest)?;
    Some((serial.whole, Element::first(algorithm.rest)?.whole))
}

/// One element of DER.
struct Element<'a> {
    whole: &'a [u8],
    content: &'a [u8],
    /// The bytes that follow the element.
    rest: &'a [u8],
}

impl<'a> Element<'a> {
    fn first(bytes: &'a [u8]) -> Option<Self> {
        let (header, length) = match *bytes {
            [_, length @ ..=0x7f, ..] => (2, length.into()),
            [_, 0x81, length, ..] => (3, length.into()),
            [_, 0x82, high, low, ..] => (4, u16::from_be_bytes([high, low])),
            _ => return None,
        };
        let (whole, rest) = bytes.split_at_checked(header + usize::from(length))?;
        Some(Self { whole, content: &whole[header..], rest })
    }
}
