//! Named tokens: a JSON file for each, named by the token's SHA-256. The token itself is kept nowhere.
//!
//! A server reads the one file for each request, so a revocation holds at once, with no daemon in between.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use crate::api::{Digest, TokenInfo};

#[derive(Clone)]
pub struct Tokens(pub PathBuf);

impl Tokens {
    /// So that a scanner for secrets knows one.
    pub const PREFIX: &str = "fumehood_key_";

    pub fn find(&self, digest: &Digest) -> Option<TokenInfo> {
        serde_json::from_slice(&fs::read(self.0.join(digest.hex())).ok()?).ok()
    }

    /// By their names.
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
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        serde_json::to_writer(&mut draft, info)?;
        draft.as_file().sync_all()?;
        draft.persist(self.0.join(digest.hex()))?;
        File::open(&self.0)?.sync_all()
    }

    pub fn remove(&self, digest: &Digest) -> io::Result<()> {
        fs::remove_file(self.0.join(digest.hex()))?;
        File::open(&self.0)?.sync_all()
    }
}
