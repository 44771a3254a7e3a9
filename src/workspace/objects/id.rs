//! A git object's id, in either hash format.

use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::ByteArray;

const EMPTY_BLOBS: [&str; 2] = [
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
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

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..if self.is_sha256 { 32 } else { 20 }]
    }

    pub fn abbreviated(&self) -> String {
        self.digits().take(12).map(char::from).collect()
    }

    pub fn digits(&self) -> impl Iterator<Item = u8> {
        self.as_bytes()
            .iter()
            .flat_map(|byte| [byte >> 4, byte & 15])
            .map(|half| b"0123456789abcdef"[usize::from(half)])
    }

    pub fn empty_blobs() -> impl Iterator<Item = Self> {
        EMPTY_BLOBS.into_iter().filter_map(Self::parse)
    }
}

/// JSON has the hex digits, and a saved graph the bytes.
impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_str(self);
        }
        (ByteArray::new(self.bytes), self.is_sha256).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Self::parse(String::deserialize(deserializer)?)
                .ok_or_else(|| de::Error::custom("not an object id"));
        }
        let (bytes, is_sha256) = <(ByteArray<32>, bool)>::deserialize(deserializer)?;
        Ok(Self { bytes: bytes.into_array(), is_sha256 })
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
