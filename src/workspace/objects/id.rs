//! A git object's id, in either hash format.

use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

const EMPTY_BLOBS: [&str; 2] = [
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    #[serde(with = "serde_bytes")]
    bytes: [u8; 32],
    is_sha256: bool,
}

impl Id {
    pub fn from_bytes(raw: &[u8]) -> Option<Self> {
        let mut bytes = [0; 32];
        bytes.get_mut(..raw.len())?.copy_from_slice(raw);
        matches!(raw.len(), 20 | 32).then_some(Self { bytes, is_sha256: raw.len() == 32 })
    }

    /// Parses a whole id. A shorter id could be a guess at an object of another repository.
    pub fn parse(digits: impl AsRef<[u8]>) -> Option<Self> {
        let digits = digits.as_ref();
        let mut bytes = [0; 32];
        if !matches!(digits.len(), 40 | 64) {
            return None;
        }
        for (position, digit) in digits.iter().enumerate() {
            let value = match digit {
                b'0'..=b'9' => digit - b'0',
                b'a'..=b'f' => digit - b'a' + 10,
                _ => return None,
            };
            bytes[position / 2] = bytes[position / 2] << 4 | value;
        }
        Some(Self { bytes, is_sha256: digits.len() == 64 })
    }

    pub fn digits(&self) -> impl Iterator<Item = u8> {
        let bytes = &self.bytes[..if self.is_sha256 { 32 } else { 20 }];
        bytes
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15])
            .map(|half| b"0123456789abcdef"[usize::from(half)])
    }

    pub fn empty_blobs() -> impl Iterator<Item = Self> {
        EMPTY_BLOBS.into_iter().filter_map(Self::parse)
    }
}

impl Hash for Id {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let [a, b, c, d, e, f, g, h, ..] = self.bytes;
        state.write_u64(u64::from_ne_bytes([a, b, c, d, e, f, g, h]));
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&String::from_iter(self.digits().map(char::from)))
    }
}

/// Returns one line of input for each id.
pub fn lines<'a>(ids: impl IntoIterator<Item = &'a Id>) -> Vec<u8> {
    let mut text = Vec::new();
    for id in ids {
        text.extend(id.digits().chain([b'\n']));
    }
    text
}
