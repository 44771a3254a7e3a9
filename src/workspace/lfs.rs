//! The pointers that git holds in place of the files of Git LFS.

use std::path::PathBuf;

use sha2::{Digest as _, Sha256};

use super::Blob;
use crate::api::{Digest, Result};

/// The format allows no larger pointer.
pub const MAX_POINTER: u64 = 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pointer {
    /// The file's SHA-256, in lower-case hex digits.
    hash: String,
}

impl Pointer {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let is_pointer = text.starts_with(b"version https://git-lfs") && text.len() as u64 <= MAX_POINTER;
        let hash = str::from_utf8(text).ok()?.lines().find_map(|line| line.strip_prefix("oid sha256:"))?;
        let is_hash =
            hash.len() == 64 && hash.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        (is_pointer && is_hash).then(|| Self { hash: hash.into() })
    }

    pub fn of(blob: &Blob) -> Option<Self> {
        Self::parse(&(blob.size() <= MAX_POINTER).then(|| blob.read_start())?.ok()?)
    }

    pub fn stands_for(&self, content: &Blob) -> Result<bool> {
        let mut hash = Sha256::new();
        content.chunks().try_for_each(|chunk| chunk.map(|chunk| hash.update(chunk)))?;
        Ok(Digest::from_sha256(hash.finalize().into()).hex() == self.hash)
    }

    /// Returns the file's place in a store.
    pub fn path(&self) -> PathBuf {
        ["objects", &self.hash[..2], &self.hash[2..4], &self.hash].iter().collect()
    }
}
