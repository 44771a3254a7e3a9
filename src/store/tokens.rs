//! Named tokens: a JSON file for each, named by the token's SHA-256. The token itself is kept nowhere.
//!
//! A server reads the one file for each request, so a revocation holds at once, with no daemon in between.

use std::path::PathBuf;
use std::{fs, io};

use crate::api::{Digest, TokenInfo};
use crate::util::atomic_file;

#[derive(Clone)]
pub struct Tokens(pub PathBuf);

impl Tokens {
    /// Every token begins with this, so that a scanner for secrets can find it.
    pub const PREFIX: &str = "fumehood_key_";

    pub fn find(&self, digest: &Digest) -> Option<TokenInfo> {
        serde_json::from_slice(&fs::read(self.0.join(digest.hex())).ok()?).ok()
    }

    /// Returns all tokens, sorted by name.
    pub fn all(&self) -> io::Result<Vec<(Digest, TokenInfo)>> {
        let mut all = Vec::new();
        for file in fs::create_dir_all(&self.0).and_then(|()| fs::read_dir(&self.0))? {
            let digest = format!("sha256:{}", file?.file_name().display()).parse().ok();
            all.extend(digest.and_then(|digest| self.find(&digest).map(|info| (digest, info))));
        }
        all.sort_by(|(_, one), (_, other)| one.name.cmp(&other.name));
        Ok(all)
    }

    pub fn add(&self, digest: &Digest, info: &TokenInfo) -> io::Result<()> {
        atomic_file::write(&self.0.join(digest.hex()), &serde_json::to_vec(info)?)
    }

    pub fn remove(&self, digest: &Digest) -> io::Result<()> {
        fs::remove_file(self.0.join(digest.hex()))?;
        atomic_file::sync_folder(&self.0)
    }
}
