//! The audit log: JSON Lines, each chained to the one before by a SHA-256.
//!
//! A chain cannot show that its end was cut off, so the last record that is safely on disk is noted in a
//! file of its own, the head. Nothing here ever mends a log that was tampered with: the fault stays.

mod additions;
mod read;
mod redact;
mod sanitize;
#[cfg(test)]
mod tests;
mod write;

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

pub use self::read::Log;
pub use self::redact::Redactor;
pub use self::sanitize::Sanitizer;
pub use self::write::{Audit, Written};
use crate::api::Digest;

const FORMAT: u32 = 1;
pub const CURRENT: &str = "current.jsonl";
const HEAD: &str = "head.json";
const SEAL: &[u8] = br#","hash":""#;

/// A place in the chain. The default is before the first record.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Tip {
    seq: u64,
    hash: String,
}

/// What the chain needs of a record.
#[derive(Deserialize)]
struct Link {
    v: u32,
    seq: u64,
    prev: String,
    hash: String,
}

impl Link {
    fn tip(self) -> Tip {
        Tip { seq: self.seq, hash: self.hash }
    }
}

/// Ends a JSON object with the hash of all its bytes before that, and a newline.
fn seal(object: &mut Vec<u8>) -> String {
    object.pop();
    let hash = Digest::of(object).hex().to_owned();
    object.extend([SEAL, hash.as_bytes(), b"\"}\n"].concat());
    hash
}

/// A line's link, and whether the line is as it was sealed.
fn unseal(line: &[u8]) -> Option<(Link, bool)> {
    let link: Link = serde_json::from_slice(line).ok()?;
    let sealed = line.strip_suffix(&[SEAL, link.hash.as_bytes(), b"\"}\n"].concat()[..]);
    let is_intact = sealed.is_some_and(|sealed| Digest::of(sealed).hex() == link.hash);
    Some((link, is_intact))
}

/// `None` if it is gone or garbled.
fn read_head(folder: &Path) -> io::Result<Option<Tip>> {
    match fs::read(folder.join(HEAD)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => Ok(serde_json::from_slice(&bytes?).ok()),
    }
}
